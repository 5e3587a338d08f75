"""The commands. Each imports what it needs, so that none pays for PyTorch or the server without using it."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from slaterank.cli import show
from slaterank.config import Config
from slaterank.errors import ConfigError
from slaterank.evaluation.evaluate import evaluate_log
from slaterank.io.files import list_files
from slaterank.io.output import replacing, write_table
from slaterank.model.folder import check_target
from slaterank.model.model import load
from slaterank.simulation.world import Preset

log = logging.getLogger(__name__)

app = typer.Typer(
    help="Learn from an impression log, and build the page that earns most.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A trained or exported model folder.")]
ConfigPath = Annotated[Path, Argument(metavar="CONFIG", help="A config, as `init` writes it.")]
LogPath = Annotated[Path, Argument(metavar="LOG", help="A file, folder or glob: Parquet, CSV, TSV or JSON Lines.")]
OutFile = Annotated[Path, Option(help="The file to write: .parquet, .csv, .tsv or .jsonl.")]
OutFolder = Annotated[Path, Option(help="The folder to write.")]
Items = Annotated[Path | None, Option(help="A newer item catalogue, in place of the model's own.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a config key.")]
Beam = Annotated[int, Option(help="Partial pages to keep. 1 is greedy.")]
Shortlist = Annotated[int, Option(help="Candidates to score again at each slot. 0 is all, and exact.")]
By = Annotated[str | None, Option(help="A column to slice by, such as country.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON only.")]
Role = Annotated[str | None, Option(help="The column in this role, if the guess is wrong.")]


@app.command()
def demo(out: OutFolder = Path("slaterank-demo")) -> None:
    """Simulate a shop, train on it, and show what the new pages earn."""
    from slaterank.cli.demo import run_demo

    run_demo(out)


@app.command()
def simulate(
    out: OutFolder,
    pages: Annotated[int, Option(min=1, help="Logged pages to train on.")] = 50_000,
    days: Annotated[int, Option(min=1, max=999, help="Days that they span.")] = 30,
    preset: Annotated[Preset, Option(help="`reference` has 1,187 inputs and 100 candidates.")] = "shop",
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Write the logs, candidates, catalogue and config of a simulated shop."""
    from slaterank.simulation.simulate import simulate

    simulate(out, pages, days, preset, seed)
    log.info(f"Wrote {out}. Next: slaterank train {out / 'config.yaml'} --out model")


@app.command()
def init(
    source: LogPath,
    out: Annotated[Path, Option(help="The config to write.")],
    valid: Annotated[Path | None, Option(help="A validation log.")] = None,
    items: Annotated[Path | None, Option(help="An item catalogue.")] = None,
    label: Annotated[list[str] | None, Option(help="A label column. Repeat it, in funnel order.")] = None,
    page: Role = None,
    item: Role = None,
    position: Role = None,
    user: Role = None,
    time: Role = None,
    price: Role = None,
) -> None:
    """Look at a log, and write a config that trains on it."""
    from slaterank.logs.guess.draft import draft_config

    sources = {"train": source, "valid": valid, "items": items}
    roles = {"page": page, "item": item, "position": position, "user": user, "time": time, "price": price}
    _spare(out, *sources.values())
    draft = draft_config({k: v for k, v in sources.items() if v}, {k: v for k, v in roles.items() if v}, label or [])
    text = draft.to_yaml(out.parent).encode()
    with replacing(out) as partial:
        partial.write_bytes(text)
        if out.is_file() and out.read_bytes() != text:
            backups = (out.with_name(f"{out.name}.{at}.bak") for at in range(1, 10**6))
            log.warning(f"The earlier config is now {out.rename(next(path for path in backups if not path.exists()))}.")
    show.draft(draft)
    log.info(f"Wrote {out}. Next: slaterank train {out} --out model")


@app.command()
def train(
    config: ConfigPath,
    out: OutFolder,
    overrides: Overrides = None,
    start: Annotated[Path | None, Option("--from", metavar="MODEL", help="Continue from this model.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue an interrupted run from its checkpoint.")] = False,
) -> None:
    """Train a model."""
    loaded = Config.load(config, overrides or [])
    from slaterank.training.run import Sources, run

    run(loaded, Sources.of(loaded), load(start) if start else None, out, resume)
    log.info(f"Wrote {out}.")


@app.command()
def predict(model: ModelPath, source: LogPath, out: OutFile, items: Items = None) -> None:
    """Write each label's probability for pages as they were shown."""
    _spare(out, source, items, model)
    write_table(load(model, items)._predict(source), out)


@app.command()
def rank(
    model: ModelPath,
    candidates: Annotated[Path, Argument(help="Like a log, but it needs no labels and no position.")],
    out: OutFile,
    page_size: Annotated[int | None, Option(help="Slots to fill. Without it, all candidates are ordered.")] = None,
    beam: Beam = 1,
    shortlist: Shortlist = 0,
    items: Items = None,
) -> None:
    """Build a page from each page id's candidates."""
    _spare(out, candidates, items, model)
    write_table(load(model, items)._rank(candidates, page_size, beam, shortlist), out)


@app.command()
def evaluate(
    model: ModelPath,
    source: LogPath,
    baseline: Annotated[Path | None, Option(help="Another model, for paired differences.")] = None,
    by: By = None,
    as_json: AsJson = False,
    report: Annotated[Path | None, Option(help="An HTML report to write.")] = None,
    items: Items = None,
) -> None:
    """Judge a model on a log, with 95% intervals."""
    _spare(report, source, items)
    loaded = load(model, items)
    evaluation = evaluate_log(loaded, source, load(baseline, items) if baseline else None, by)
    show.evaluation(evaluation, as_json)
    if report:
        from slaterank.evaluation.report import write_report

        write_report(report, loaded, evaluation)
        log.info(f"Wrote {report}.")


@app.command()
def ablate(
    config: ConfigPath,
    out: OutFolder,
    groups: Annotated[bool, Option("--groups", help="Leave out each group in turn, in place of the ladder.")] = False,
    seeds: Annotated[int, Option(min=1, help="Runs per variant.")] = 3,
    overrides: Overrides = None,
) -> None:
    """Retrain variants, to learn which part earns what. Run it again to continue."""
    loaded = Config.load(config, overrides or [])
    from slaterank.training.ablate import ablate

    show.ablation(ablate(loaded, out, groups, seeds), loaded.labels[-1])
    if seeds == 1:
        log.warning("With one seed, the intervals leave out the luck of training, and are too narrow.")
    log.info(f"Wrote {out / 'report.html'} and {out / 'ablation.json'}.")


@app.command()
def export(
    model: ModelPath,
    out: OutFolder,
    int8: Annotated[bool, Option("--int8", help="Faster, and slightly less exact.")] = False,
    items: Items = None,
) -> None:
    """Write a model as ONNX graphs, which run without PyTorch."""
    _spare(out, model)
    check_target(out)
    from slaterank.model.export import export

    export(load(model, items), int8).save(out)
    log.info(f"Wrote {out}. Next: slaterank serve {out}")


@app.command()
def serve(
    model: ModelPath,
    host: Annotated[str, Option(help="Set SLATERANK_API_KEY before you open it to others.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65_535)] = 8000,
    workers: Annotated[int, Option(min=1, help="Processes. One per core gives the most throughput.")] = 1,
    threads: Annotated[int, Option(min=1, help="Threads per request.")] = 1,
    beam: Beam = 1,
    shortlist: Shortlist = 0,
    items: Items = None,
) -> None:
    """Answer POST /rank, and take up each new model that is written to the folder."""
    from slaterank.serving.run import Settings, serve

    serve(Settings(model, items, threads, beam, shortlist), host, port, workers)


@app.command()
def abtest(
    file: Annotated[Path, Argument(help="One row per user, or per user and day.")],
    unit: Annotated[str, Option(help="The column that was randomised, such as user_id.")],
    bucket: Annotated[str, Option(help="The column with each unit's bucket.")],
    control: Annotated[str, Option(help="The control's buckets, such as 0,1.")],
    treatment: Annotated[str, Option(help="The treatment's buckets, such as 6,7.")],
    metric: Annotated[list[str], Option(help="A column to compare. Repeat it for more.")],
    before: Annotated[list[str] | None, Option(metavar="METRIC=COLUMN", help="Its value before the test.")] = None,
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Read out an A/B test: relative lifts with intervals, and checks of the split."""
    from slaterank.evaluation.abtest import Design, abtest

    if wrong := [pair for pair in before or [] if "=" not in pair]:
        raise ConfigError(f"--before {wrong[0]}: write METRIC=COLUMN, such as gmv=gmv_before.")
    covariates = dict(pair.split("=", 1) for pair in before or [])
    show.read_out(
        abtest(file, Design(unit, bucket, control.split(","), treatment.split(","), metric, covariates, by)), as_json
    )


def _spare(out: Path | None, *inputs: Path | None) -> None:
    """Refuse to write over an input, or over a file of an input folder or glob."""
    for source in inputs:
        if (
            out
            and source
            and out.exists()
            and any(map(out.samefile, [*[source] * source.exists(), *list_files(source)]))
        ):
            raise ConfigError(f"{out} is also an input, and would be lost. Write to another place.")
