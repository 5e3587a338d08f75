"""Which pages of a log are trained on, which are held out, and which an earlier model has seen."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from slaterank.errors import DataError
from slaterank.logs.pages import HASH, TIME
from slaterank.model.seen import UNKNOWN, SeenPages
from slaterank.preparation.regroup import FINGERPRINT, Regrouped, page_positives, read_index
from slaterank.preparation.workspace import Workspace

log = logging.getLogger(__name__)

_CHANGED_SHARE = 0.2
_CHANGED_COUNT = 10
_HELD_OUT_SHARE = 0.1
_HELD_OUT_PAGES = 20_000


@dataclass
class Selection:
    """A rule that any task can apply to its own pages."""

    seen: SeenPages = field(default_factory=SeenPages)
    skips_seen: bool = False
    replays: bool = False  # some seen pages are trained on again
    cut: tuple[float, int] | None = None  # the time and hash of the first held-out page

    def is_seen(self, index: pl.DataFrame) -> np.ndarray:
        return self.seen.covers(index[FINGERPRINT].to_numpy(), index[TIME].to_numpy())

    def is_chosen(self, index: pl.DataFrame) -> np.ndarray:
        return ~(self.is_seen(index) & self.skips_seen)

    def is_held_out(self, index: pl.DataFrame) -> np.ndarray:
        if self.cut is None:
            return np.zeros(len(index), bool)
        times = np.nan_to_num(index[TIME].to_numpy())
        hashes = index[HASH].to_numpy()
        return self.is_chosen(index) & ((times > self.cut[0]) | ((times == self.cut[0]) & (hashes >= self.cut[1])))

    def is_trained_on(self, index: pl.DataFrame) -> np.ndarray:
        return self.is_chosen(index) & ~self.is_held_out(index)

    def cut_for(self, shard: Regrouped) -> tuple[float, int] | None:
        """None for a shard of earlier days, so that its work stays valid when the cut moves."""
        return self.cut if self.cut and shard.days[-1] >= np.floor(self.cut[0]) else None


def select_pages(
    workspace: Workspace, shards: list[Regrouped], seen: SeenPages, may_skip: bool, holds_out: bool, origin: str
) -> Selection | None:
    """None if there is nothing new to train on."""
    selection = Selection(seen)
    pages = sum(shard.pages for shard in shards)
    if holds_out:
        selection.cut = _cut(workspace, shards, selection, pages)
    seen_pages = agreeing = 0
    positives = np.zeros((2, 2), int)  # of the seen pages, as they were learned and as they are now
    for index in (read_index(workspace, shard.key) for shard in shards if len(seen.fingerprints)):
        is_seen = selection.is_seen(index)
        seen_pages += int(is_seen.sum())
        learned = seen.positives_of(index[FINGERPRINT].to_numpy())
        is_known = learned[:, 0] != UNKNOWN
        positives += [learned[is_known].sum(axis=0), page_positives(index)[is_known].sum(axis=0)]
        agreeing += int((is_seen != selection.is_held_out(index)).sum())
    if not seen_pages or not may_skip:
        return replace(selection, replays=seen_pages > 0)
    _refuse_changed_labels(positives[0], positives[1], origin)
    log.warning(f"{origin}: {seen_pages:,} pages are skipped, since the model was trained on them before.")
    if pages in (seen_pages, agreeing):  # all were seen, or it is the very same log with the same pages held out
        return None
    selection.skips_seen = True
    return replace(selection, cut=_cut(workspace, shards, selection, pages - seen_pages) if holds_out else None)


def _refuse_changed_labels(learned: np.ndarray, now: np.ndarray, origin: str) -> None:
    """Skipping such pages would keep what the model learned from their wrong labels."""
    for which, before, after in zip(("first", "last"), learned, now, strict=True):
        if abs(after - before) > max(_CHANGED_SHARE * before, _CHANGED_COUNT):
            raise DataError(
                f"{origin}: pages that the earlier model learned with {before:,} positives of the {which} label now"
                f" have {after:,}. Go on --from a model that has not seen them, as `daily` does by itself; or, to keep"
                " what was learned, leave those days out of the log."
            )


def _cut(workspace: Workspace, shards: list[Regrouped], selection: Selection, pages: int) -> tuple[float, int] | None:
    """A tenth of the chosen pages is held out: the latest, where there is a time."""
    wanted = min(int(pages * _HELD_OUT_SHARE), _HELD_OUT_PAGES)
    latest = pl.DataFrame(schema={TIME: pl.Float64, HASH: pl.Int64})
    for shard in reversed(shards) if wanted else ():
        if len(latest) == wanted and shard.days[-1] + 1 <= latest[TIME][0]:
            break
        index = read_index(workspace, shard.key)
        chosen = index.filter(selection.is_chosen(index)).select(pl.col(TIME).fill_nan(0), HASH)
        latest = pl.concat([latest, chosen]).sort(TIME, HASH).tail(wanted)
    return latest.row(0) if wanted else None
