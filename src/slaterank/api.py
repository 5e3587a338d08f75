"""The commands as Python functions. Each imports what it needs, so that `import slaterank` brings no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import polars as pl

from slaterank.config import Config
from slaterank.config.policy import load_policy
from slaterank.errors import ConfigError
from slaterank.io.reading import Source
from slaterank.io.storage import locate
from slaterank.model.model import Model, load
from slaterank.model.ranker import Ranker
from slaterank.workers import open_workers

ConfigOrPath = Config | str | Path
ModelOrPath = Model | str | Path


def train(
    config: ConfigOrPath,
    train: Source = None,
    valid: Source = None,
    items: Source = None,
    *,
    start: ModelOrPath | None = None,
    prepared: str | Path | None = None,
    workers: int | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    track: Literal["tensorboard", "mlflow"] | None = None,
) -> Model:
    """Train a model. A path or table given here replaces the config's own. `start` continues from an earlier model."""
    from slaterank.preparation.prepare import Sources
    from slaterank.training.run import Options, run

    if prepared and any(source is not None for source in (train, valid, items)):
        raise ConfigError("`prepared` already holds the data. Leave out train, valid and items.")
    config = _config(config)
    options = Options(
        _ranker(start), prepared=locate(prepared) if prepared else None, workers=workers, device=device, track=track
    )
    return Model(run(config, None if prepared else Sources.of(config, train, valid, items), options))


def prepare(
    config: ConfigOrPath,
    out: str | Path,
    *,
    workers: int | None = None,
    cluster: str | None = None,
    start: ModelOrPath | None = None,
) -> None:
    """Turn the config's logs into statistics and encoded shards, for `train(..., prepared=out)`."""
    from slaterank.preparation import prepare as stages

    earlier = _ranker(start)
    resolved = stages.following(_config(config), earlier.config.model.residual if earlier else True)
    with open_workers(workers, cluster) as pool:
        stages.prepare(resolved, stages.Sources.of(resolved), locate(out), pool, earlier)


def evaluate(
    model: ModelOrPath,
    log: Source,
    baseline: ModelOrPath | None = None,
    by: str | None = None,
    *,
    baseline_score: str | None = None,
    shuffled: str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    policy: str | Path | None = None,
) -> pl.DataFrame:
    """One row per label, metric and slice, with a 95% interval. A baseline adds paired differences from it."""
    from slaterank.evaluation.evaluate import Question, evaluate_log

    rules = load_policy(policy) if policy else None
    ranker, rival = (own and own.under(rules) for own in map(_ranker, (model, baseline)))
    assert ranker
    with open_workers(workers, cluster) as pool:
        rows = evaluate_log(ranker, log, Question(rival, baseline_score, by, shuffled), pool).rows()
    return pl.DataFrame(rows, {name: pl.String if at < 3 else pl.Float64 for at, name in enumerate(rows[0])})


def convert(
    source: str | Path, format: Literal["svmlight", "nested", "metarank", "ubi"], out: str | Path
) -> dict[str, int]:
    """Write `log.parquet`, and `items.parquet` where the source describes items, to the folder `out`.

    Returns counts.
    """
    from slaterank.logs.convert import convert_log

    return convert_log(source, format, locate(out))


def join(
    pages: Source,
    events: Mapping[str, Source],
    out: str | Path,
    *,
    windows: Mapping[str, str] | None = None,
    histories: Mapping[str, str] | None = None,
    config: ConfigOrPath | None = None,
) -> dict[str, int]:
    """Write shown pages, with a label per kind of event, to the folder `out`. Returns what was counted."""
    from slaterank.logs.join import JoinPlan, join_events

    plan = JoinPlan.of(events, windows or {}, histories or {}, _config(config) if config else None)
    return join_events(pages, plan, locate(out))


def _config(config: ConfigOrPath) -> Config:
    return config if isinstance(config, Config) else Config.load(config)


def _ranker(model: ModelOrPath | None) -> Ranker | None:
    if model is None:
        return None
    return (model if isinstance(model, Model) else load(model)).internal
