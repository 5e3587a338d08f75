"""The commands of a launch: the server, its store and the A/B read-out."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import slaterank
from slaterank import limits
from slaterank.cli import options, show
from slaterank.cli.options import pairs
from slaterank.errors import ConfigError

log = logging.getLogger(__name__)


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


def push(
    store: Annotated[str, Argument(envvar="SLATERANK_STORE", help="An SQLite file or redis://HOST, as for `serve`.")],
    items: Annotated[str | None, Option(help="A table of items' fields.")] = None,
    users: Annotated[str | None, Option(help="A table of users' fields.")] = None,
    event: Annotated[list[str] | None, Option(metavar="LABEL=FILE", help="A label's events, for histories.")] = None,
    config: Annotated[Path | None, Option(help="A config, which names the columns and checks their values.")] = None,
) -> None:
    """Load files into a server's store, while it runs."""
    events = pairs("--event", event, "LABEL=FILE, such as click=clicks.parquet")
    counts = slaterank.push(store, items=items, users=users, events=events, config=config)
    log.info(f"Pushed {', '.join(f'{count:,} ' + name.replace('_', ' ') for name, count in counts.items())}.")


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
