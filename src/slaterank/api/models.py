"""Training, using and judging a model."""

import logging
from copy import copy
from pathlib import Path
from typing import Literal

import polars as pl

from slaterank.api.arguments import ConfigOrPath, ModelOrPath, as_config, as_frame, as_model, as_ranker
from slaterank.config import resolve, with_sizes_of
from slaterank.deployment.opening import open_model
from slaterank.errors import ConfigError
from slaterank.io.output import output
from slaterank.io.reading import Source
from slaterank.io.settings_files import load_policy
from slaterank.io.storage import locate
from slaterank.model.folder import check_target
from slaterank.model.model import Model
from slaterank.model.ranker import Ranker
from slaterank.model.storing import read_newer_catalogue, save_ranker, use_catalogue
from slaterank.workers import open_workers

logger = logging.getLogger(__name__)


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
    config = as_config(config)
    shards = locate(prepared) if prepared else None
    options = Options(as_ranker(start), prepared=shards, workers=workers, device=device, track=track)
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

    earlier = as_ranker(start)
    config = as_config(config)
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

    ranker, rival = under_one_policy(as_ranker(model), as_ranker(baseline), policy)
    with open_workers(workers, cluster) as pool:
        evaluation = evaluate_log(ranker, log, Question(rival, baseline_score, by, shuffled, gate), pool)
    rows = evaluation.rows()
    last = ranker.config.labels[-1]
    if gate:
        findings = run_gate(evaluation)
        for finding in findings:
            logger.info(f"Gate, {finding.outcome}: {finding.sentence}")
        verdict = verdict_of(findings)
        rows.append({"label": evaluation.goal, "metric": "gate", "slice": verdict, "value": exit_code(findings)})
    for contribution in look_closer(ranker, evaluation.sample).contributions if importances else ():
        rows.append({"label": last, "metric": "importance", "slice": contribution.group, "value": contribution.logloss})
    return as_frame(rows, text_columns=3)


def under_one_policy(
    ranker: Ranker | None, baseline: Ranker | None, policy: str | Path | None
) -> tuple[Ranker, Ranker | None]:
    """The one that is named, or else that of a deployment among the two."""
    assert ranker
    rules = load_policy(policy) if policy else ranker.policy or (baseline.policy if baseline else None)
    return ranker.under(rules), baseline.under(rules) if baseline else None


def predict(model: ModelOrPath, log: Source, *, workers: int | None = None, cluster: str | None = None) -> pl.DataFrame:
    """As `Model.predict`."""
    return as_model(model).predict(log, workers=workers, cluster=cluster)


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
    return as_model(model).rank(
        candidates, page_size, beam, shortlist, explain=explain, workers=workers, cluster=cluster, policy=policy
    )


def export(model: ModelOrPath, out: str | Path | None = None, *, int8: bool = False, items: Source = None) -> Model:
    """The model as graphs that run without PyTorch. With `out` it is also written, and edits made there are kept."""
    place = None if out is None else output(out, None if isinstance(model, Model) else str(model), is_folder=True)
    if place:
        check_target(place)
    ranker = copy(as_ranker(model))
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
    rows = ablation.ablate(as_config(config), output(out, is_folder=True), groups, seeds, shards)
    return pl.DataFrame(rows, infer_schema_length=None)
