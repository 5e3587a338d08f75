"""The commands that make logs and configs."""

import logging
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import slaterank
from slaterank.cli import options, show
from slaterank.cli.options import pairs
from slaterank.config.events import AmountPer
from slaterank.io.output import output
from slaterank.io.storage import locate
from slaterank.simulation.world import Preset

log = logging.getLogger(__name__)


def simulate(
    out: options.OutFolder,
    pages: Annotated[int, Option(min=1, help="Logged pages to train on.")] = 50_000,
    days: Annotated[int, Option(min=1, max=999, help="Days that they span.")] = 30,
    preset: Annotated[Preset, Option(help="Which shop. docs/reference/simulated-shops.md describes them.")] = "shop",
    seed: Annotated[int, Option(min=0)] = 0,
    shuffled: Annotated[float, Option(min=0, max=1, help="The share of pages shown in a random order.")] = 0,
) -> None:
    """Write the logs, candidates, catalogue and config of a simulated shop."""
    from slaterank.simulation.simulate import simulate

    simulate(place := output(out, is_folder=True), pages, days, preset, seed, shuffled)
    log.info(f"Wrote {out}. Next: slaterank train {place / 'config.yaml'} --out model")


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


def join(
    pages: Annotated[str, Argument(help="The shown pages, a row per item, such as `serve --log` writes.")],
    out: options.OutFolder,
    event: Annotated[
        list[str] | None, Option(metavar="LABEL=FILE", help="A label's events. Repeat it, in funnel order.")
    ] = None,
    window: Annotated[list[str] | None, Option(metavar="LABEL=24h", help="How late such an event may come.")] = None,
    history: options.Histories = None,
    config: Annotated[Path | None, Option(help="A config that names the columns, the events and the amounts.")] = None,
    amount: Annotated[
        str | None, Option(help="The last label's column with what was paid. Refunds are negative.")
    ] = None,
    items: Annotated[str | None, Option(help="Dated snapshots or changes of the catalogue.")] = None,
    column: options.Columns = None,
    amount_per: Annotated[AmountPer | None, Option(help="What the amount is of, where the prices cannot tell.")] = None,
) -> None:
    """Label shown pages with their events, and write a log to train on."""
    events = pairs("--event", event, "LABEL=FILE, such as click=clicks.parquet")
    windows = pairs("--window", window, "LABEL=TIME, such as order=24h")
    histories = pairs("--history", history, "COLUMN=LABEL, such as clicked_before=click")
    counts = slaterank.join(
        pages,
        events,
        out,
        windows=windows,
        histories=histories,
        config=config,
        amount=amount,
        items=items,
        columns=options.columns(column),
        amount_per=amount_per,
    )
    log.info(f"Wrote {counts['written_rows']:,} rows to {locate(out) / 'log.parquet'}.")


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
    revenue: Annotated[str | None, Option(help="The column with what each row really earned.")] = None,
    product: Annotated[str | None, Option(help="The column that the variants of one product share.")] = None,
    visitor: Annotated[str | None, Option(help="The column that also names guests, such as a cookie.")] = None,
    surface: Annotated[str | None, Option(help="The column that tells a grid from a list, say.")] = None,
) -> None:
    """Look at a log, and write a config that trains on it."""
    from slaterank.logs.guess.config_file import write_draft
    from slaterank.logs.guess.draft import draft_config

    roles = {"page": page, "item": item, "position": position, "user": user, "time": time, "price": price}
    roles |= {"upstream_rank": upstream_rank, "shuffled": shuffled, "revenue": revenue}
    roles |= {"product": product, "visitor": visitor, "surface": surface}
    draft = draft_config({"train": source, "valid": valid, "items": items}, roles, label or [])
    write_draft(draft, out)
    show.draft(draft)
    log.info(f"Wrote {out}. Next: slaterank train {out} --out model")
