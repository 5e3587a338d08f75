"""The commands. Each imports what it needs, so that none pays for PyTorch or the server without using it."""

import logging
import os
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import slaterank
from slaterank import limits
from slaterank.cli import options, show
from slaterank.cli.options import output, pairs
from slaterank.config import Config
from slaterank.config.policy import load_policy
from slaterank.errors import ConfigError
from slaterank.io.atomic import replacing
from slaterank.io.output import write_table
from slaterank.io.storage import locate
from slaterank.model.batch import predict_frames, rank_frames
from slaterank.model.folder import check_target
from slaterank.model.storing import open_ranker, save_ranker
from slaterank.simulation.world import Preset
from slaterank.workers import open_workers

log = logging.getLogger(__name__)


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"slaterank {slaterank.__version__}")
        raise typer.Exit


@app.callback()
def common(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Learn from an impression log, and build the page that earns most."""


@app.command()
def demo(out: Annotated[Path, Option(help="The folder to write.")] = Path("slaterank-demo")) -> None:
    """Simulate a shop, train on it, and show what the new pages earn."""
    from slaterank.cli.demo import run_demo

    run_demo(out)


@app.command()
def simulate(
    out: options.OutFolder,
    pages: Annotated[int, Option(min=1, help="Logged pages to train on.")] = 50_000,
    days: Annotated[int, Option(min=1, max=999, help="Days that they span.")] = 30,
    preset: Annotated[Preset, Option(help="Which shop. docs/simulated-shops.md describes them.")] = "shop",
    seed: Annotated[int, Option(min=0)] = 0,
    shuffled: Annotated[float, Option(min=0, max=1, help="The share of pages shown in a random order.")] = 0,
) -> None:
    """Write the logs, candidates, catalogue and config of a simulated shop."""
    from slaterank.simulation.simulate import simulate

    simulate(place := output(out, is_folder=True), pages, days, preset, seed, shuffled)
    log.info(f"Wrote {out}. Next: slaterank train {place / 'config.yaml'} --out model")


@app.command()
def convert(
    source: Annotated[str, Argument(help="A file, folder or glob.")],
    layout: Annotated[Literal["svmlight", "nested", "metarank", "ubi"], Option("--format", help="Its layout.")],
    out: options.OutFolder,
) -> None:
    """Turn another tool's data into a log and a catalogue."""
    counts = slaterank.convert(source, layout, out)
    folder = locate(out)
    items = f" --items {folder / 'items.parquet'}" if "items" in counts else ""
    log.info(f"Wrote {out}. Next: slaterank init {folder / 'log.parquet'}{items} --out config.yaml")


@app.command()
def join(
    pages: Annotated[str, Argument(help="The shown pages, a row per item, such as `serve --log` writes.")],
    event: Annotated[list[str], Option(metavar="LABEL=FILE", help="A label's events. Repeat it, in funnel order.")],
    out: options.OutFolder,
    window: Annotated[list[str] | None, Option(metavar="LABEL=24h", help="How late such an event may come.")] = None,
    history: options.Histories = None,
    config: Annotated[Path | None, Option(help="A config that names the columns.")] = None,
) -> None:
    """Label shown pages with their events, and write a log to train on."""
    events = pairs("--event", event, "LABEL=FILE, such as click=clicks.parquet")
    windows = pairs("--window", window, "LABEL=TIME, such as order=24h")
    histories = pairs("--history", history, "COLUMN=LABEL, such as clicked_before=click")
    counts = slaterank.join(pages, events, out, windows=windows, histories=histories, config=config)
    log.info(f"Wrote {counts['written_rows']:,} rows to {locate(out) / 'log.parquet'}.")


@app.command()
def init(
    source: options.LogPath,
    out: Annotated[Path, Option(help="The config to write.")],
    valid: Annotated[str | None, Option(help="A validation log.")] = None,
    items: Annotated[str | None, Option(help="An item catalogue.")] = None,
    label: Annotated[list[str] | None, Option(help="A label column. Repeat it, in funnel order.")] = None,
    page: options.Role = None,
    item: options.Role = None,
    position: options.Role = None,
    user: options.Role = None,
    time: options.Role = None,
    price: options.Role = None,
    upstream_rank: Annotated[str | None, Option(help="The column with the live ranker's rank.")] = None,
    shuffled: Annotated[str | None, Option(help="The column that marks rows shown in a random order.")] = None,
) -> None:
    """Look at a log, and write a config that trains on it."""
    from slaterank.logs.guess.draft import draft_config

    output(out, source, valid, items)
    sources = {"train": source, "valid": valid, "items": items}
    roles = {"page": page, "item": item, "position": position, "user": user, "time": time, "price": price}
    roles |= {"upstream_rank": upstream_rank, "shuffled": shuffled}
    places = {key: locate(where) for key, where in sources.items() if where}
    draft = draft_config(places, {role: name for role, name in roles.items() if name}, label or [])
    text = draft.to_yaml(out.parent).encode()
    with replacing(out) as partial:
        partial.write_bytes(text)
        if out.is_file() and out.read_bytes() != text:
            backups = (out.with_name(f"{out.name}.{at}.bak") for at in range(1, 10**6))
            backup = out.rename(next(path for path in backups if not path.exists()))
            log.warning(f"The earlier config is now {backup}.")
    show.draft(draft)
    log.info(f"Wrote {out}. Next: slaterank train {out} --out model")


@app.command()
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


@app.command()
def train(
    config: options.ConfigPath,
    out: options.OutFolder,
    overrides: options.Overrides = None,
    start: options.Start = None,
    resume: Annotated[bool, Option("--resume", help="Continue an interrupted run from its checkpoint.")] = False,
    prepared: options.PreparedFolder = None,
    workers: Annotated[int | None, Option(min=1, help="Processes that prepare the logs.")] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"], Option(help="`auto` takes a GPU if there is one.")] = "auto",
    track: Annotated[Literal["tensorboard", "mlflow"] | None, Option(help="Where to send the curves.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Train a model."""
    loaded = Config.load(config, overrides or [])
    from slaterank.training.run import Options, run

    earlier = open_ranker(locate(start)) if start else None
    shards = locate(prepared) if prepared else None
    ranker = run(loaded, None, Options(earlier, locate(out), resume, shards, workers, device, track))
    log.info(f"Wrote {out}.")
    if as_json and os.environ.get("RANK", "0") == "0":
        show.training(ranker, out)


@app.command()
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
    ranker = open_ranker(locate(model), items)
    with open_workers(workers, cluster) as pool:
        write_table(predict_frames(ranker, source, pool), place)


@app.command()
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
    ranker = open_ranker(locate(model), items)
    ranker = ranker.under(load_policy(policy) if policy else None)
    search = ranker.search(page_size, beam, shortlist)
    with open_workers(workers, cluster) as pool:
        write_table(rank_frames(ranker, candidates, search, explain, pool), place)


@app.command()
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
) -> None:
    """Judge a model on a log, and estimate its lift, with 95% intervals."""
    from slaterank.evaluation.evaluate import Question, evaluate_log
    from slaterank.evaluation.gate import FAILS, exit_code, run_gate

    report_place = output(report, source, items) if report else None
    rules = load_policy(policy) if policy else None
    ranker = open_ranker(locate(model), items).under(rules)
    rival = open_ranker(locate(baseline), items).under(rules) if baseline else None
    question = Question(rival, baseline_score, by, shuffled, for_gate=fail_if_worse)
    with open_workers(workers, cluster) as pool:
        evaluation = evaluate_log(ranker, source, question, pool)
    findings = run_gate(evaluation) if fail_if_worse else []
    show.evaluation(evaluation, ranker, as_json, findings)
    if report_place:
        from slaterank.evaluation.report import write_report

        write_report(report_place, ranker, model, evaluation)
        log.info(f"Wrote {report}.")
    if code := exit_code(findings):
        outcome = "fails" if code == FAILS else "cannot tell"
        log.error(f"The gate {outcome}. {' '.join(own.sentence for own in findings if own.outcome == outcome)}")
        raise typer.Exit(code)


@app.command()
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


@app.command()
def export(
    model: options.ModelPath,
    out: options.OutFolder,
    int8: Annotated[bool, Option("--int8", help="Faster, and slightly less exact.")] = False,
    items: options.Items = None,
) -> None:
    """Write a model as ONNX graphs, which run without PyTorch."""
    check_target(place := output(out, model, is_folder=True))
    ranker = open_ranker(locate(model), items)

    from slaterank.model.export import export

    save_ranker(export(ranker, int8), place, keeps_edits=True)
    log.info(f"Wrote {out}. Next: slaterank serve {out}")


@app.command()
def serve(
    model: options.ModelPath,
    host: Annotated[str, Option(help="Set SLATERANK_API_KEY before you open it to others.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65_535)] = 8000,
    workers: Annotated[int, Option(min=1, help="Processes. One per core gives the most throughput.")] = 1,
    threads: Annotated[int, Option(min=1, help="Threads per request.")] = 1,
    beam: options.Beam = 1,
    shortlist: options.Shortlist = 0,
    items: options.Items = None,
    arm: Annotated[
        list[str] | None, Option(metavar="NAME=MODEL:SHARE", help="Send a share of users to a model, or `upstream`.")
    ] = None,
    salt: Annotated[str, Option(help="Change it to draw the users' arms anew.")] = "",
    explore: Annotated[float, Option(metavar="SHARE", help="Shuffle this share of the pages.")] = 0,
    explore_top: Annotated[int | None, Option(min=2, help="Shuffle only so many first slots.")] = None,
    log_folder: Annotated[str | None, Option("--log", metavar="DIR", help="Write the served pages there.")] = None,
    deadline_ms: Annotated[float | None, Option(min=1, help="Answer 503 at once if a page would be later.")] = None,
    policy: options.Policy = None,
    store: Annotated[
        str | None, Option(metavar="FILE|URL", envvar="SLATERANK_STORE", help="An SQLite file or redis://HOST.")
    ] = None,
    history: options.Histories = None,
    event_log: Annotated[str | None, Option(metavar="DIR", help="Write the posted events there, for `join`.")] = None,
    keep_alive: Annotated[
        int, Option(min=1, metavar="S", help="Seconds that an idle connection stays open.")
    ] = limits.KEEP_ALIVE_SECONDS,
    drain: Annotated[
        int, Option(min=0, metavar="S", help="Seconds to go on answering after SIGTERM, while /ready says 503.")
    ] = limits.DRAIN_SECONDS,
) -> None:
    """Answer POST /rank, and take up each new model that is written to the folder."""
    from slaterank.serving.run import serve
    from slaterank.serving.settings import Arm, Settings

    arms = [Arm.parse(text) for text in arm or []]
    settings = Settings(
        model=model,
        items=items,
        threads=threads,
        beam=beam,
        shortlist=shortlist,
        arms=arms,
        salt=salt,
        explore=explore,
        explore_top=explore_top,
        log=log_folder,
        deadline_ms=deadline_ms,
        policy=policy,
        store=store,
        histories=pairs("--history", history, "COLUMN=LABEL, such as clicked_before=click"),
        event_log=event_log,
        keep_alive=keep_alive,
        drain=drain,
    )
    serve(settings, host, port, workers)


@app.command()
def abtest(
    file: Annotated[str, Argument(help="A joined log, or any table with one or more rows per user.")],
    unit: Annotated[str, Option(help="The column that was randomised, such as user_id.")],
    bucket: Annotated[str, Option(help="The column with each unit's bucket, such as arm.")],
    control: Annotated[str, Option(help="The control's buckets, such as 0,1.")],
    treatment: Annotated[str, Option(help="The treatment's buckets, such as 6,7.")],
    metric: Annotated[list[str], Option(help="A column to compare, or a ratio such as order/click. Repeat it.")],
    before: Annotated[list[str] | None, Option(metavar="METRIC=COLUMN", help="Its value before the test.")] = None,
    by: options.By = None,
    as_json: options.AsJson = False,
    shares: Annotated[str | None, Option(metavar="CONTROL,TREATMENT", help="Of the traffic, if unequal.")] = None,
) -> None:
    """Read out an A/B test: relative lifts with intervals, and checks of the split."""
    from slaterank.evaluation.abtest import Design, abtest

    covariates = pairs("--before", before, "METRIC=COLUMN, such as gmv=gmv_before")
    design = Design(unit, bucket, control.split(","), treatment.split(","), metric, covariates, by, _shares(shares))
    show.read_out(abtest(file, design), as_json)


def _shares(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        control, treatment = map(float, text.split(","))
    except ValueError:
        control = treatment = 0
    if not (0 < control < float("inf") and 0 < treatment < float("inf")):
        raise ConfigError(f"--shares {text}: write two numbers above 0, such as 0.8,0.2.")
    return control, treatment
