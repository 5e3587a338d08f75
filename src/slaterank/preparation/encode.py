"""Stage 5: a shard's pages as the network's inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from zlib import crc32

import numpy as np
from pydantic import BaseModel

from slaterank.config import Config, changed
from slaterank.features.block import block_of_frame
from slaterank.features.derived.counts import CountTables, tables_of_arrays
from slaterank.features.derived.family import CooccurrenceSources
from slaterank.features.encoder import Encoder
from slaterank.features.layout import Examples
from slaterank.features.saving import encoder_of_files
from slaterank.io.arrays import arrays_of
from slaterank.logs.labels import row_weights
from slaterank.logs.pages import Pages
from slaterank.logs.positions import first_slots
from slaterank.model.migrations.encoders import upgrade_encoder_files
from slaterank.preparation.cooccurrence import source_file
from slaterank.preparation.count import CountJob, page_index
from slaterank.preparation.merge import Merged
from slaterank.preparation.regroup import FINGERPRINT, read_pages
from slaterank.preparation.runs import DAY
from slaterank.preparation.shards import RecordFormat, Segment, write_shard
from slaterank.preparation.workspace import Workspace

_CHUNK_ROWS = 4_096  # small enough for the processor's cache


class EncodedShard(BaseModel):
    key: str
    pages_key: str
    segments: list[Segment] = []
    moments: list[list[float]] = []  # of the derived inputs: their sums, and their sums of squares
    issues: list[tuple[str, str, int]] = []
    left_out: list[int] = []  # the fingerprints of validation pages that are also trained on
    digest: int = 0  # of all but the dense inputs, whose last bits may differ between machines


@dataclass
class EncodeJob:
    counting: CountJob
    merged: Merged
    from_catalogue: list[str]  # features that only the catalogue has, and that the shards leave out
    _sources: dict[int, CountTables] = field(default_factory=dict)

    @cached_property
    def encoder(self) -> Encoder:
        return read_encoder(self.counting.workspace, self.counting.config, self.merged)

    def cooccurrence(self, pages: Pages, are_trained_on: bool) -> CooccurrenceSources:
        plan = self.merged.cooccurrence
        if plan is None:
            return ()
        units = pages.units(self.counting.config)
        days = pages.frame[DAY].to_numpy()
        sources = plan.of_training_rows(units, days) if are_trained_on else plan.of_validation_rows(units)
        return [] if sources is None else [(self._source(at), sources == at) for at in np.unique(sources).tolist()]

    def _source(self, source: int) -> CountTables:
        if source not in self._sources:
            file = source_file(self.counting.workspace, self.merged.key, source)
            self._sources[source] = tables_of_arrays(arrays_of(file.read_bytes()))
        return self._sources[source]


@dataclass
class EncodeTask:
    key: str
    pages_key: str
    counts_key: str | None  # None for validation pages, which see the model's own counts
    is_held_out: bool = False
    left_out: Sequence[int] = ()


def read_encoder(workspace: Workspace, config: Config, merged: Merged) -> Encoder:
    """With a decoder layer whatever the config says, so that the shards suit every `model.layers`."""
    files = {name: workspace.file("encoder", merged.key, name).read_bytes() for name in merged.files}
    return encoder_of_files(changed(config, model={"layers": 1}), upgrade_encoder_files(files))


def encode_shard(job: EncodeJob, task: EncodeTask) -> EncodedShard:
    workspace = job.counting.workspace
    selection = job.counting.selection
    pages = read_pages(workspace, task.pages_key)
    counts = None
    if task.counts_key:
        pages = pages.select(selection.is_trained_on(page_index(pages)))
        rates_file = workspace.file("rates", job.merged.key, f"{task.counts_key}.safetensors")
        counts = tables_of_arrays(arrays_of(rates_file.read_bytes()))
    elif task.is_held_out:
        pages = pages.select(selection.is_held_out(page_index(pages)))
    else:
        pages = pages.select(~np.isin(pages.per_page(FINGERPRINT), task.left_out))
    result = EncodedShard(key=task.key, pages_key=task.pages_key, left_out=list(task.left_out))
    if len(pages.frame):
        days = pages.per_page(DAY)
        record_format = RecordFormat(job.encoder, job.from_catalogue)
        records = np.concatenate([record_format.pack(*part) for part in _examples(job, pages, counts, result)])
        result.segments = write_shard(workspace.file("shards", task.key, "arrow"), records, pages.lengths, days)
    return workspace.finish("shards", task.key, result)


def _examples(
    job: EncodeJob, pages: Pages, counts: CountTables | None, result: EncodedShard
) -> Iterator[tuple[Examples, np.ndarray]]:
    """With each row's place in the catalogue. It fills in the sums of `result`."""
    encoder = job.encoder
    config = job.counting.config
    moments = np.zeros((2, encoder.layout.sizes["dense"] - encoder.layout.first_derived))
    issues = None
    for chunk in pages.chunks(_CHUNK_ROWS):
        block = block_of_frame(chunk.frame, chunk.lengths, encoder.parsers)
        periods = None if counts is None else job.counting.periods(chunk)
        encoded = encoder.encode(block, counts, periods, job.cooccurrence(chunk, are_trained_on=counts is not None))
        slots = chunk.slots + chunk.spread(first_slots(chunk, config, encoder.statistics.position_base))
        positives = encoder.layout.targets.positives(chunk)
        weights = row_weights(chunk, config).astype(np.float32)
        derived_columns = slice(encoder.layout.first_derived, encoder.layout.sizes["dense"])
        derived = encoded.inputs.dense[:, derived_columns].astype(np.float64)
        moments += [derived.sum(axis=0), np.einsum("ij,ij->j", derived, derived)]
        issues = encoded.issues if issues is None else issues + encoded.issues
        for array in (encoded.inputs.numbers, encoded.inputs.ids, positives, weights):
            result.digest = crc32(array.tobytes(), result.digest)
        yield Examples(encoded.inputs, chunk.lengths, slots, positives, weights), encoded.catalogue_rows
    result.moments = moments.tolist()
    result.issues = [(what, name, rows) for (what, name), rows in (issues or {}).items()]
