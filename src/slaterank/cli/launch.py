"""The commands of a launch: the server, its store and the A/B read-out."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import slaterank
from slaterank import limits
from slaterank.api.deployments import read_out
from slaterank.cli import options, show
from slaterank.cli.options import pairs
from slaterank.errors import ConfigError

log = logging.getLogger(__name__)


def serve(
    model: options.ModelPath,
    host: Annotated[str, Option(help="Any but loopback needs SLATERANK_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65_535)] = 8000,
    workers: Annotated[int, Option(min=1, help="Processes. One per core gives the most throughput.")] = 1,
    threads: Annotated[int, Option(min=1, help="Threads per request.")] = 1,
    beam: options.Beam = 1,
    shortlist: Annotated[int | None, Option(help="Candidates to score again at each slot. 0 is all.")] = None,
    items: options.Items = None,
    arm: Annotated[
        list[str] | None, Option(metavar="NAME=MODEL:SHARE", help="Send a share of users to a model, or `upstream`.")
    ] = None,
    salt: Annotated[str, Option(help="Change it to draw the users' arms anew.")] = "",
    explore: Annotated[float | None, Option(metavar="SHARE", help="Shuffle this share of the pages.")] = None,
    explore_top: Annotated[int | None, Option(min=2, help="Shuffle only so many first slots.")] = None,
    log_folder: Annotated[str | None, Option("--log", metavar="DIR", help="Write the served pages there.")] = None,
    deadline_ms: Annotated[float | None, Option(min=1, help="Answer 503 at once if a page would be later.")] = None,
    policy: options.Policy = None,
    store: options.Store = None,
    history: options.Histories = None,
    event_log: Annotated[str | None, Option(metavar="DIR", help="Write the posted events there, for `join`.")] = None,
    keep_alive: Annotated[
        int, Option(min=1, metavar="S", help="Seconds that an idle connection stays open.")
    ] = limits.KEEP_ALIVE_SECONDS,
    drain: Annotated[
        int, Option(min=0, metavar="S", help="Seconds to go on answering after SIGTERM, while /ready says 503.")
    ] = limits.DRAIN_SECONDS,
    journal: Annotated[
        Path | None, Option(metavar="DIR", help="A local folder where logs wait, which outlives the server.")
    ] = None,
) -> None:
    """Answer POST /rank, and take up each new model and policy. A deployment needs no flags."""
    from slaterank.serving.run import serve
    from slaterank.serving.settings import Settings, parse_arms

    settings = Settings(
        model=model,
        items=items,
        threads=threads,
        beam=beam,
        shortlist=shortlist,
        arms=parse_arms(arm or []),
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
        journal=journal,
    )
    serve(settings, host, port, workers)


def push(
    store: Annotated[str, Argument(envvar="SLATERANK_STORE", help="A deployment, an SQLite file or redis://HOST.")],
    items: Annotated[str | None, Option(help="A table of items' fields.")] = None,
    users: Annotated[str | None, Option(help="A table of users' fields.")] = None,
    event: Annotated[list[str] | None, Option(metavar="LABEL=FILE", help="A label's events, for histories.")] = None,
    config: Annotated[Path | None, Option(help="A config, which names the columns and checks their values.")] = None,
    column: options.Columns = None,
) -> None:
    """Load files into a server's store, while it runs."""
    events = pairs("--event", event, "LABEL=FILE, such as click=clicks.parquet")
    roles = options.columns(column)
    counts = slaterank.push(store, items=items, users=users, events=events, config=config, columns=roles)
    log.info(f"Pushed {', '.join(f'{count:,} ' + name.replace('_', ' ') for name, count in counts.items())}.")


def abtest(
    file: Annotated[
        str, Argument(help="A deployment, which needs no flags; or a table with one or more rows per user.")
    ],
    unit: Annotated[str, Option(help="The column that was randomised, such as user_id.")] = "",
    bucket: Annotated[str, Option(help="The column with each unit's bucket, such as arm.")] = "",
    control: Annotated[str, Option(help="The control's buckets, such as 0,1.")] = "",
    treatment: Annotated[str, Option(help="The treatment's buckets, such as 6,7.")] = "",
    metric: Annotated[list[str] | None, Option(help="A column, or a ratio such as order/click. Repeat it.")] = None,
    before: Annotated[list[str] | None, Option(metavar="METRIC=COLUMN", help="Its value before the test.")] = None,
    by: options.By = None,
    as_json: options.AsJson = False,
    shares: Annotated[str | None, Option(metavar="CONTROL,TREATMENT", help="Of the traffic, if unequal.")] = None,
) -> None:
    """Read out an A/B test: relative lifts with intervals, and checks of the split."""
    from slaterank.evaluation.abtest import Design

    covariates = pairs("--before", before, "METRIC=COLUMN, such as gmv=gmv_before")
    controls, treatments = (text.split(",") if text else [] for text in (control, treatment))
    design = Design(unit, bucket, controls, treatments, metric or [], covariates, by, _shares(shares))
    show.read_out(read_out(file, design), as_json)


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
