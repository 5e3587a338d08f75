"""The commands as Python functions. Each imports what it needs, so that `import slaterank` brings no torch."""

import logging
import os
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

import polars as pl

from slaterank.config import Config, parse_config, resolve, with_sizes_of
from slaterank.config.events import AmountPer
from slaterank.deployment.configs import config_in_force
from slaterank.deployment.layout import Deployment
from slaterank.deployment.opening import open_model
from slaterank.errors import ConfigError, nearest
from slaterank.io.output import output
from slaterank.io.reading import Source, is_stored
from slaterank.io.settings_files import load_policy
from slaterank.io.storage import locate
from slaterank.model.folder import check_target
from slaterank.model.model import Model
from slaterank.model.ranker import Ranker
from slaterank.model.storing import read_newer_catalogue, save_ranker, use_catalogue
from slaterank.workers import open_workers

if TYPE_CHECKING:
    from slaterank.evaluation.abtest import Design, ReadOut

logger = logging.getLogger(__name__)
ConfigOrPath = Config | str | Path
ModelOrPath = Model | str | Path


def load(path: str | Path, items: Source = None) -> Model:
    """Open a model folder, or a deployment's live version under its policy. `items` replaces its catalogue."""
    return Model(open_model(path, items))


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
    from slaterank.preparation.sources import Sources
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
    config = _config(config)
    resolved = resolve(with_sizes_of(earlier.config.model, config) if earlier else config)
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
    gate: bool = False,
    importances: bool = False,
) -> pl.DataFrame:
    """One row per label, metric and slice, with a 95% interval. A baseline adds paired differences from it.

    `gate` adds a row of the metric `gate`, whose `slice` is the verdict and whose `value` is the command's exit code.
    `importances` adds a row of the metric `importance` per group: the log loss that shuffling the group adds.
    """
    from slaterank.evaluation.evaluate import Question, evaluate_log
    from slaterank.evaluation.gate import exit_code, run_gate, verdict_of
    from slaterank.evaluation.insight import look_closer

    ranker, rival = under_one_policy(_ranker(model), _ranker(baseline), policy)
    with open_workers(workers, cluster) as pool:
        evaluation = evaluate_log(ranker, log, Question(rival, baseline_score, by, shuffled, gate), pool)
    rows = evaluation.rows()
    last = ranker.config.labels[-1]
    if gate:
        findings = run_gate(evaluation)
        for finding in findings:
            logger.info(f"Gate, {finding.outcome}: {finding.sentence}")
        rows.append(
            {"label": evaluation.goal, "metric": "gate", "slice": verdict_of(findings), "value": exit_code(findings)}
        )
    for contribution in look_closer(ranker, evaluation.sample).contributions if importances else ():
        rows.append({"label": last, "metric": "importance", "slice": contribution.group, "value": contribution.logloss})
    return _figures(rows, text_columns=3)


def under_one_policy(
    ranker: Ranker | None, baseline: Ranker | None, policy: str | Path | None
) -> tuple[Ranker, Ranker | None]:
    """The one that is named, or else that of a deployment among the two."""
    assert ranker
    rules = load_policy(policy) if policy else ranker.policy or (baseline.policy if baseline else None)
    return ranker.under(rules), baseline.under(rules) if baseline else None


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
    ranker = copy(_ranker(model))
    assert ranker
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
    unit: str = "",
    bucket: str = "",
    control: str | int | Sequence[str | int] = (),
    treatment: str | int | Sequence[str | int] = (),
    metrics: str | Sequence[str] = (),
    *,
    before: Mapping[str, str] | None = None,
    by: str | None = None,
    shares: tuple[float, float] | None = None,
) -> pl.DataFrame:
    """One row per metric and slice, with the relative lift and its 95% interval. A failed check is a logged warning."""
    from slaterank.evaluation import abtest as reading_out

    arms = _names(control), _names(treatment)
    design = reading_out.Design(unit, bucket, *arms, _names(metrics), dict(before or {}), by, shares)
    found = read_out(source, design)
    for passed, sentence in found.checks:
        logger.log(logging.INFO if passed else logging.WARNING, sentence)
    return _figures(found.rows, text_columns=2)


def read_out(source: Source, design: "Design") -> "ReadOut":
    from slaterank.deployment.experiments import abtest as of_deployment
    from slaterank.evaluation import abtest as of_file

    deployment = Deployment.find(source) if is_stored(source) else None
    return of_deployment.abtest(deployment, design) if deployment else of_file.abtest(source, design)


def deploy(
    model: ModelOrPath, deployment: str | Path, *, store: str | None = None, challenger: bool = False
) -> dict[str, Any]:
    """Make the deployment, or make the model its live version. A `challenger` is only added, for an arm to name."""
    from slaterank.deployment import deploying

    ranker = _ranker(model)
    assert ranker
    return deploying.deploy(ranker, locate(deployment), store and str(store), challenger)


def apply(file: str | Path, deployment: str | Path, *, dry_run: bool = False) -> dict[str, Any]:
    """Check a policy or a config, say what it changes, and put it in place."""
    from slaterank.deployment import applying

    return applying.apply(locate(file), Deployment.open(deployment), dry_run)


def daily(
    deployment: str | Path,
    *,
    until: str | None = None,
    accept: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    workers: int | None = None,
    cluster: str | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
) -> dict[str, Any]:
    """Bring a deployment up to date. A version that is held back, or a day that is set aside, raises no error."""
    from slaterank.deployment.daily import Request, run_daily

    return run_daily(
        Deployment.open(deployment), Request(until, _names(accept), _names(skip), workers, cluster, device)
    )


def status(deployment: str | Path) -> dict[str, Any]:
    """Its health, its live version, its latest days, and what its arms earn."""
    from slaterank.deployment.status import status

    return status(Deployment.open(deployment))


def rollback(deployment: str | Path, *, to: str | None = None) -> dict[str, Any]:
    """Make an earlier version live, and set aside the days that this undoes."""
    from slaterank.deployment.rollback import roll_back

    return roll_back(Deployment.open(deployment), to)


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
    product: str | None = None,
    visitor: str | None = None,
    surface: str | None = None,
) -> Config:
    """Look at a log, and give a config that trains on it. With `out`, it is also written there, with comments."""
    from slaterank.logs.guess.config_file import to_yaml, write_draft
    from slaterank.logs.guess.draft import draft_config

    roles = {"page": page, "item": item, "position": position, "user": user, "time": time, "price": price}
    roles |= {
        "upstream_rank": upstream_rank,
        "shuffled": shuffled,
        "revenue": revenue,
        "product": product,
        "visitor": visitor,
        "surface": surface,
    }
    draft = draft_config({"train": source, "valid": valid, "items": items}, roles, _names(labels))
    if out:
        write_draft(draft, Path(out))
    for warning in draft.warnings:
        logger.warning(warning)
    return Config.load(out) if out else parse_config(to_yaml(draft, Path()), "the config")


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
    columns: Mapping[str, str | Sequence[str]] | None = None,
) -> dict[str, int]:
    """Load items' and users' fields, and each label's events, into a store. Gives the rows written."""
    from slaterank.logs.tables.roles import Naming
    from slaterank.store import open_store
    from slaterank.store import push as pushing

    tables: dict[Any, Source] = {"items": items, "users": users}
    given = {kind: source for kind, source in tables.items() if source is not None}
    naming = Naming(_config(config) if config else None, columns or {})
    where = str(store)
    if not where.startswith("redis") and (deployment := Deployment.find(store)):
        naming.config = naming.config or config_in_force(deployment, deployment.state()).config
        where = os.environ.get("SLATERANK_STORE") or deployment.store(deployment.state()) or ""
        if not where or where == str(store):
            raise ConfigError(f"{store} has no store. Name one with `slaterank deploy MODEL {store} --store URL`.")
    return pushing.push(open_store(where), given, events or {}, naming)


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
    amount_per: AmountPer | None = None,
) -> dict[str, int]:
    """Write shown pages, with a label per kind of event, to the folder `out`. Returns what was counted."""
    from slaterank.logs.join import join_events
    from slaterank.logs.join.neighbours import neighbouring_days
    from slaterank.logs.join.plan import JoinPlan
    from slaterank.logs.tables.roles import Naming

    if amount_per not in (None, *get_args(AmountPer)):
        raise ConfigError(f"amount_per is line, order or unit, and not {amount_per!r}.")
    naming = Naming(_config(config) if config else None, columns or {})
    plan = JoinPlan.of(events, naming, windows or {}, histories or {}, amount, amount_per)
    plan.items = items
    plan.earlier_pages, plan.later_pages = neighbouring_days(pages, max(plan.windows.values(), default=None))
    return join_events(pages, plan, locate(out))


def _config(config: ConfigOrPath) -> Config:
    return config if isinstance(config, Config) else Config.load(config)


def _model(model: ModelOrPath) -> Model:
    return model if isinstance(model, Model) else load(model)


def _ranker(model: ModelOrPath | None) -> Ranker | None:
    """With its PyTorch weights, where it has them."""
    if model is None or isinstance(model, Model):
        return model.internal if model else None
    return open_model(model, trained=True)


def _names(given: str | int | Sequence[str | int]) -> list[str]:
    return [str(given)] if isinstance(given, str | int) else list(map(str, given))


def _figures(rows: list[dict[str, Any]], text_columns: int) -> pl.DataFrame:
    return pl.DataFrame(rows, {name: pl.String if at < text_columns else pl.Float64 for at, name in enumerate(rows[0])})
