"""The commands as Python functions. Each imports what it needs, so that `import slaterank` brings no torch."""

import logging
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, Literal, cast, get_args

import polars as pl

from slaterank.config import Config, parse_config
from slaterank.config.policy import load_policy
from slaterank.errors import ConfigError, nearest
from slaterank.io.output import output
from slaterank.io.reading import Source
from slaterank.io.storage import locate
from slaterank.model.folder import check_target
from slaterank.model.model import Model, load
from slaterank.model.ranker import Ranker
from slaterank.model.storing import read_newer_catalogue, save_ranker, use_catalogue
from slaterank.workers import open_workers

logger = logging.getLogger(__name__)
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
    return _figures(rows, text_columns=3)


def predict(model: ModelOrPath, log: Source, *, workers: int | None = None, cluster: str | None = None) -> pl.DataFrame:
    """As `Model.predict`."""
    return _model(model).predict(log, workers=workers, cluster=cluster)


def rank(
    model: ModelOrPath,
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
    """As `Model.rank`."""
    return _model(model).rank(
        candidates, page_size, beam, shortlist, explain=explain, workers=workers, cluster=cluster, policy=policy
    )


def export(model: ModelOrPath, out: str | Path | None = None, *, int8: bool = False, items: Source = None) -> Model:
    """The model as graphs that run without PyTorch. With `out` it is also written, and edits made there are kept."""
    place = None if out is None else output(out, None if isinstance(model, Model) else str(model), is_folder=True)
    if place:
        check_target(place)
    ranker = copy(_model(model).internal)
    if items is not None:
        use_catalogue(ranker, read_newer_catalogue(ranker, items))

    from slaterank.model import export as exporting

    exported = exporting.export(ranker, int8)
    if place:
        exported.version = save_ranker(exported, place, keeps_edits=True)
    return Model(exported)


def ablate(
    config: ConfigOrPath, out: str | Path, *, groups: bool = False, seeds: int = 3, prepared: str | Path | None = None
) -> pl.DataFrame:
    """Retrain variants in the folder `out`. One row per variant, label and metric, with its paired difference."""
    from slaterank.training import ablate as ablation

    if seeds < 1:
        raise ConfigError(f"seeds must be 1 or more, not {seeds}.")
    shards = locate(prepared) if prepared else None
    rows = ablation.ablate(_config(config), output(out, is_folder=True), groups, seeds, shards)
    return pl.DataFrame(rows, infer_schema_length=None)


def abtest(
    source: Source,
    unit: str,
    bucket: str,
    control: str | int | Sequence[str | int],
    treatment: str | int | Sequence[str | int],
    metrics: str | Sequence[str],
    *,
    before: Mapping[str, str] | None = None,
    by: str | None = None,
    shares: tuple[float, float] | None = None,
) -> pl.DataFrame:
    """One row per metric and slice, with the relative lift and its 95% interval. A failed check is a logged warning."""
    from slaterank.evaluation import abtest as reading_out

    arms = _names(control), _names(treatment)
    design = reading_out.Design(unit, bucket, *arms, _names(metrics), dict(before or {}), by, shares)
    found = reading_out.abtest(source, design)
    for passed, sentence in found.checks:
        logger.log(logging.INFO if passed else logging.WARNING, sentence)
    return _figures(found.rows, text_columns=2)


def init(
    source: Source,
    out: str | Path | None = None,
    *,
    valid: Source = None,
    items: Source = None,
    labels: str | Sequence[str] = (),
    page: str | None = None,
    item: str | None = None,
    position: str | None = None,
    user: str | None = None,
    time: str | None = None,
    price: str | None = None,
    upstream_rank: str | None = None,
    shuffled: str | None = None,
    revenue: str | None = None,
) -> Config:
    """Look at a log, and give a config that trains on it. With `out`, it is also written there, with comments."""
    from slaterank.logs.guess.draft import draft_config, write_draft

    roles = {"page": page, "item": item, "position": position, "user": user, "time": time, "price": price}
    roles |= {"upstream_rank": upstream_rank, "shuffled": shuffled, "revenue": revenue}
    draft = draft_config({"train": source, "valid": valid, "items": items}, roles, _names(labels))
    if out:
        write_draft(draft, Path(out))
    for warning in draft.warnings:
        logger.warning(warning)
    return Config.load(out) if out else parse_config(draft.to_yaml(Path()), "the config")


def simulate(
    out: str | Path, *, pages: int = 50_000, days: int = 30, preset: str = "shop", seed: int = 0, shuffled: float = 0
) -> Config:
    """Write the logs, candidates, catalogue and config of a simulated shop to a local folder. Gives that config."""
    from slaterank.simulation import simulate as simulation
    from slaterank.simulation.world import Preset

    if preset not in get_args(Preset):
        raise ConfigError(f"There is no preset '{preset}'. {nearest(preset, get_args(Preset))}")
    simulation.simulate(output(Path(out), is_folder=True), pages, days, cast(Preset, preset), seed, shuffled)
    return Config.load(Path(out) / "config.yaml")


def push(
    store: str | Path,
    *,
    items: Source = None,
    users: Source = None,
    events: Mapping[str, Source] | None = None,
    config: ConfigOrPath | None = None,
) -> dict[str, int]:
    """Load items' and users' fields, and each label's events, into a server's store. Gives the rows written."""
    from slaterank.store import open_store
    from slaterank.store import push as pushing

    tables: dict[Any, Source] = {"items": items, "users": users}
    given = {kind: source for kind, source in tables.items() if source is not None}
    return pushing.push(open_store(str(store)), given, events or {}, _config(config) if config else None)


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
    amount: str | None = None,
    items: Source = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
) -> dict[str, int]:
    """Write shown pages, with a label per kind of event, to the folder `out`. Returns what was counted."""
    from slaterank.logs.join import join_events
    from slaterank.logs.join.plan import JoinPlan

    plan = JoinPlan(
        events=dict(events),
        windows=dict(windows or {}),
        histories=dict(histories or {}),
        config=_config(config) if config else None,
        amount=amount,
        items=items,
        columns=columns or {},
    )
    return join_events(pages, plan, locate(out))


def _config(config: ConfigOrPath) -> Config:
    return config if isinstance(config, Config) else Config.load(config)


def _model(model: ModelOrPath) -> Model:
    return model if isinstance(model, Model) else load(model)


def _ranker(model: ModelOrPath | None) -> Ranker | None:
    return None if model is None else _model(model).internal


def _names(given: str | int | Sequence[str | int]) -> list[str]:
    return [str(given)] if isinstance(given, str | int) else list(map(str, given))


def _figures(rows: list[dict[str, Any]], text_columns: int) -> pl.DataFrame:
    return pl.DataFrame(rows, {name: pl.String if at < text_columns else pl.Float64 for at, name in enumerate(rows[0])})
