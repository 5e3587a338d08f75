"""What people had, in order: each page's history, and then its positives. Co-occurrence is counted from these."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from slaterank.config import Config
from slaterank.features.derived.counts import CountTable
from slaterank.features.hashing import combine
from slaterank.features.kinds import FeatureSet
from slaterank.io.atomic import replacing
from slaterank.io.storage import Place
from slaterank.io.string_views import array_of
from slaterank.logs.labels import Targets, row_weights
from slaterank.logs.pages import TIME, Pages, page_of_rows
from slaterank.preparation.runs import DAY

SLICES = 64  # of the shoppers. A shard's file has a batch for each, so that a task reads only its own shoppers
_LONGEST_HISTORY = 50  # of a page's history, the latest so many items count


class Sequences(NamedTuple):
    """One per page and history column."""

    units: np.ndarray  # as `Pages.units`
    owners: np.ndarray  # a hash of the shopper and the column, or 0 for a guest without an id
    times: np.ndarray
    days: np.ndarray
    history_lengths: np.ndarray
    lengths: np.ndarray  # with the positives
    items: np.ndarray  # the hashes of all of them, one after another, oldest first

    @classmethod
    def concatenate(cls, parts: list["Sequences"]) -> "Sequences":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def item_counts(self) -> CountTable:
        items, counts = np.unique(self.items, return_counts=True)
        return CountTable(items, counts[:, None].astype(np.float32))


def sequences_of(pages: Pages, config: Config, features: FeatureSet, item_hashes: np.ndarray) -> list[Sequences]:
    is_positive = (Targets(config).positives(pages)[:, 0] > 0) & (row_weights(pages, config) > 0)
    page_of_positive = page_of_rows(pages.lengths)[is_positive]
    shoppers = pages.shoppers(config)
    units = pages.units(config)[pages.starts]
    times = np.nan_to_num(pages.per_page(TIME))
    found = []
    for at, feature in enumerate(features.that_are("history")):
        column = pages.frame[feature.column.key].gather(pages.starts)
        oldest_first = feature.code(feature.from_array(array_of(column)))[:, :_LONGEST_HISTORY][:, ::-1]
        page_of_past, _ = oldest_first.nonzero()
        page_of_entry = np.append(page_of_past, page_of_positive)
        entries = np.append(oldest_first[oldest_first != 0], item_hashes[is_positive])
        sequences = Sequences(
            units=units,
            owners=combine(shoppers, np.array(at)),
            times=times,
            days=pages.per_page(DAY).astype(np.int64),
            history_lengths=np.bincount(page_of_past, minlength=len(pages)),
            lengths=np.bincount(page_of_entry, minlength=len(pages)),
            items=entries[page_of_entry.argsort(kind="stable")],
        )
        found.append(sequences)
    return found


def write_sequences(file: Place, sequences: Sequences) -> None:
    columns = sequences._asdict()
    columns["items"] = pa.LargeListArray.from_arrays(np.append(0, sequences.lengths.cumsum()), sequences.items)
    table = pa.record_batch(columns)
    slices = sequences.units % SLICES
    with replacing(file) as path, pa.ipc.new_file(str(path), table.schema) as writer:
        for at in range(SLICES):
            writer.write_batch(table.filter(slices == at))


def read_sequences(file: Place, slices: range) -> Sequences:
    with file.open("rb") as opened:
        reader = pa.ipc.open_file(opened)
        batch = pa.concat_batches([reader.get_batch(at) for at in slices])
    per_sequence = {name: batch[name].to_numpy() for name in Sequences._fields if name != "items"}
    return Sequences(**per_sequence, items=batch["items"].flatten().to_numpy())
