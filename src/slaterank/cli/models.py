"""The commands that train, judge and export models."""

import logging
import os
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import slaterank
from slaterank.api.models import under_one_policy
from slaterank.cli import options, show
from slaterank.config import Config
from slaterank.deployment.opening import open_model
from slaterank.io.output import output, write_table
from slaterank.io.storage import locate
from slaterank.model.batch import predict_frames, rank_frames
from slaterank.workers import open_workers

log = logging.getLogger(__name__)


def prepare(
    config: options.ConfigPath,
    out: options.OutFolder,
    workers: Annotated[int | None, Option(min=1, help="Processes. By default one per core, up to 8.")] = None,
    cluster: options.Cluster = None,
    overrides: options.Overrides = None,
    start: options.Start = None,
) -> None:
    """Turn the logs into encoded shards. Run it again to add new files, or to finish a run that was killed."""
    count = workers or (None if cluster else min(os.cpu_count() or 1, 8))
    slaterank.prepare(Config.load(config, overrides or []), out, workers=count, cluster=cluster, start=start)
    continued = f" --from {start}" if start else ""
    log.info(f"Wrote {out}. Next: slaterank train {config} --prepared {out}{continued} --out model")


def train(
    config: options.ConfigPath,
    out: options.OutFolder,
    overrides: options.Overrides = None,
    start: options.Start = None,
    resume: Annotated[bool, Option("--resume", help="Do nothing if this very run has finished already.")] = False,
    prepared: options.PreparedFolder = None,
    workers: Annotated[int | None, Option(min=1, help="Processes that prepare the logs.")] = None,
    device: options.Device = "auto",
    track: Annotated[Literal["tensorboard", "mlflow"] | None, Option(help="Where to send the curves.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Train a model."""
    loaded = Config.load(config, overrides or [])
    from slaterank.training.run import Options, run

    earlier = open_model(start, trained=True) if start else None
    shards = locate(prepared) if prepared else None
    ranker = run(loaded, None, Options(earlier, locate(out), resume, shards, workers, device, track))
    log.info(f"Wrote {out}.")
    if as_json and os.environ.get("RANK", "0") == "0":
        show.training(ranker, out)


def predict(
    model: options.ModelPath,
    source: options.LogPath,
    out: options.OutFile,
    items: options.Items = None,
    workers: options.WorkerCount = None,
    cluster: options.Cluster = None,
) -> None:
    """Write each label's probability for pages as they were shown."""
    place = output(out, source, items, model)
    ranker = open_model(model, items)
    with open_workers(workers, cluster) as pool:
        write_table(predict_frames(ranker, source, pool), place)


def rank(
    model: options.ModelPath,
    candidates: Annotated[str, Argument(help="Like a log, but it needs no labels and no position.")],
    out: options.OutFile,
    page_size: Annotated[int | None, Option(help="Slots to fill. Without it, all candidates are ordered.")] = None,
    beam: options.Beam = 1,
    shortlist: options.Shortlist = 0,
    items: options.Items = None,
    explain: Annotated[bool, Option("--explain", help="Split each value into its parts, as why_ columns.")] = False,
    workers: options.WorkerCount = None,
    cluster: options.Cluster = None,
    policy: options.Policy = None,
) -> None:
    """Build a page from each page id's candidates."""
    place = output(out, candidates, items, model)
    ranker, _ = under_one_policy(open_model(model, items), None, policy)
    search = ranker.search(page_size, beam, shortlist)
    with open_workers(workers, cluster) as pool:
        write_table(rank_frames(ranker, candidates, search, explain, pool), place)


def evaluate(
    model: options.ModelPath,
    source: options.LogPath,
    baseline: Annotated[str | None, Option(help="Another model, for paired differences.")] = None,
    by: options.By = None,
    as_json: options.AsJson = False,
    report: Annotated[str | None, Option(help="An HTML report to write.")] = None,
    items: options.Items = None,
    baseline_score: Annotated[str | None, Option(help="A column of your own scores, as the baseline.")] = None,
    shuffled: Annotated[str | None, Option(help="The column that marks shuffled rows, for the lift.")] = None,
    fail_if_worse: Annotated[
        bool,
        Option(
            "--fail-if-worse", help="Run the gate. Exit 3 if the model must not go live, and 4 if this log cannot tell."
        ),
    ] = False,
    workers: options.WorkerCount = None,
    cluster: options.Cluster = None,
    policy: options.Policy = None,
    details: Annotated[
        bool, Option("--details", help="Print every metric and note, and not only the verdict.")
    ] = False,
) -> None:
    """Judge a model on a log, and estimate its lift, with 95% intervals."""
    from slaterank.evaluation.evaluate import Question, evaluate_log
    from slaterank.evaluation.gate import exit_code, run_gate, verdict_of

    report_place = output(report, source, items) if report else None
    rival = open_model(baseline, items, trained=True) if baseline else None
    ranker, rival = under_one_policy(open_model(model, items, trained=True), rival, policy)
    question = Question(rival, baseline_score, by, shuffled, for_gate=fail_if_worse)
    with open_workers(workers, cluster) as pool:
        evaluation = evaluate_log(ranker, source, question, pool)
    findings = run_gate(evaluation) if fail_if_worse else []
    show.evaluation(evaluation, ranker, as_json, findings, details or bool(by))
    if report_place:
        from slaterank.evaluation.report import write_report

        write_report(report_place, ranker, model, evaluation, gate=findings)
        log.info(f"Wrote {report}.")
    if code := exit_code(findings):
        outcome = verdict_of(findings)
        log.error(
            f"The gate {outcome}. {' '.join(finding.sentence for finding in findings if finding.outcome == outcome)}"
        )
        raise typer.Exit(code)


def ablate(
    config: options.ConfigPath,
    out: options.OutFolder,
    groups: Annotated[bool, Option("--groups", help="Leave out each group in turn, in place of the ladder.")] = False,
    seeds: Annotated[int, Option(min=1, help="Runs per variant.")] = 3,
    overrides: options.Overrides = None,
    prepared: options.PreparedFolder = None,
) -> None:
    """Retrain variants, to learn which part earns what. Run it again to continue."""
    loaded = Config.load(config, overrides or [])
    place = output(out, is_folder=True)
    from slaterank.training.ablate import ablate

    show.ablation(ablate(loaded, place, groups, seeds, locate(prepared) if prepared else None), loaded.labels[-1])
    if seeds == 1:
        log.warning("With one seed, the intervals leave out the luck of training, and are too narrow.")
    log.info(f"Wrote {place / 'report.html'} and {place / 'ablation.json'}.")


def export(
    model: options.ModelPath,
    out: options.OutFolder,
    int8: Annotated[bool, Option("--int8", help="Faster, and slightly less exact.")] = False,
    items: options.Items = None,
) -> None:
    """Write a model as ONNX graphs, which run without PyTorch."""
    slaterank.export(model, out, int8=int8, items=items)
    log.info(f"Wrote {out}. Next: slaterank serve {out}")
