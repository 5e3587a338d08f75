"""The model as users hold it."""

from pathlib import Path

import polars as pl

from slaterank.config import Config
from slaterank.io.reading import Source
from slaterank.io.settings_files import load_policy
from slaterank.io.storage import locate
from slaterank.model.batch import predict_frames, rank_frames
from slaterank.model.forking import check_polars_runs
from slaterank.model.ranker import Ranker
from slaterank.model.storing import save_ranker
from slaterank.workers import open_workers


class Model:
    """A trained or exported re-ranker. Get one from `train` or `load`. Its attribute `internal` is not public."""

    def __init__(self, internal: Ranker) -> None:
        self.internal = internal

    @property
    def config(self) -> Config:
        """A copy of the config, with every default written out."""
        return self.internal.config.model_copy(deep=True)

    @property
    def curves(self) -> pl.DataFrame:
        """The last run's learning curves, of the last label. `split` is training, validation or next_day."""
        record = self.internal.record
        points = [{"split": "training", **point} for point in record.steps]
        points += [{"split": "next_day" if "day" in point else "validation", **point} for point in record.rounds]
        counters = ("step", "epoch", "day")
        numbers = dict.fromkeys((*counters, "logloss", "auc", "ndcg@10"), pl.Float64)
        return pl.DataFrame(points, {"split": pl.String, **numbers}).with_columns(pl.col(*counters).cast(pl.Int64))

    def predict(self, log: Source, *, workers: int | None = None, cluster: str | None = None) -> pl.DataFrame:
        """Each label's probability for pages as they were shown: one row per input row, in input order."""
        check_polars_runs()
        with open_workers(workers, cluster) as pool:
            return pl.concat(predict_frames(self.internal, log, pool))

    def rank(
        self,
        candidates: Source,
        page_size: int | None = None,
        beam: int = 1,
        shortlist: int = 0,
        *,
        explain: bool = False,
        workers: int | None = None,
        cluster: str | None = None,
        policy: str | Path | None = None,
    ) -> pl.DataFrame:
        """Build a page from each page id's candidates. Without a page size, all of them are ordered."""
        check_polars_runs()
        search = self.internal.search(page_size, beam, shortlist)
        ranker = self.internal.under(load_policy(policy)) if policy else self.internal
        with open_workers(workers, cluster) as pool:
            return pl.concat(rank_frames(ranker, candidates, search, explain, pool))

    def save(self, path: str | Path) -> None:
        """Write the model folder. A model that is already there is replaced; anything else is refused."""
        save_ranker(self.internal, locate(path))
