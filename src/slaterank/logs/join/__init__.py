"""Shown pages and event files to a labelled log. DuckDB does the joins, so neither need fit in memory."""

import logging
from contextlib import ExitStack

from slaterank.errors import ConfigError
from slaterank.io.atomic import check_writable, locked_folder
from slaterank.io.database import Database, open_database
from slaterank.io.formats.raw import find_name
from slaterank.io.output import write_table
from slaterank.io.reading import Fetched, Source, fetched
from slaterank.io.storage import Place, locate
from slaterank.logs.join import attribution, checks, money
from slaterank.logs.join.catalogue import dated_by_path, load_catalogue
from slaterank.logs.join.columns import Table, check_given_columns
from slaterank.logs.join.events import clock_slack, load_events
from slaterank.logs.join.labelled import labelled_rows
from slaterank.logs.join.plan import ITEMS, PAGES, JoinPlan
from slaterank.logs.join.shown import ShownRows
from slaterank.logs.join.windows import hold_back_open_pages

log = logging.getLogger(__name__)

LOG_FILE = "log.parquet"


def join_events(source: Source, plan: JoinPlan, out: Place) -> dict[str, int]:
    check_writable(out, is_folder=True)
    with ExitStack() as stack:

        def opened(source: Source) -> Source:
            files = stack.enter_context(fetched(source))
            _refuse_overwriting(files, out)
            return files

        pages = Table(PAGES, opened(source), plan)
        events = [Table(label, opened(own), plan, pages) for label, own in plan.events.items()]
        items = None if plan.items is None else Table(ITEMS, dated_by_path(opened(plan.items)), plan, pages)
        check_given_columns(plan, [pages, *events, *([items] if items else [])])
        stack.enter_context(locked_folder(out))
        database = stack.enter_context(open_database())

        shown = ShownRows(pages, plan)
        counts = _load_pages(database, shown, pages)
        slacks = []
        for at, table in enumerate(events):
            load_events(database, at, table, pages, plan)
            slacks.append(clock_slack(database, at, table, pages))
        item_columns = load_catalogue(database, items, pages, plan) if items else {}
        counts |= _attribute(database, plan, slacks)
        _check_amounts(plan, pages, items)

        price = pages.roles.get("price") or (items.roles.get("price") if items else None)
        write_table(shown.with_labels(labelled_rows(database, plan, slacks, item_columns), price), out / LOG_FILE)
    return dict(shown.counts) | counts


def _load_pages(database: Database, shown: ShownRows, pages: Table) -> dict[str, int]:
    pages.report()
    database.load("shown", shown.key_frames())
    attribution.find_shared_positions(database)
    retried = attribution.replace_earlier_answers(database)
    repeated = attribution.drop_repeated_rows(database)
    attribution.list_pages(database)
    unshown = database.value("SELECT if(count(position) > 0, count(*) - count(position), 0) FROM shown")
    if retried:
        log.warning(
            f"{retried:,} pages were answered more than once under one '{pages.roles['page']}', and the later answer"
            " replaces the positions that it repeats. If that column names no page view, give --column page=NAME."
        )
    if repeated:
        log.warning(f"{repeated:,} shown rows were there twice, and are kept once.")
    if unshown:
        log.warning(
            f"{unshown:,} rows have no position, so they seem to have been retrieved and not shown. They are kept,"
            " and data.skip_unshown, which `init` sets, leaves them out of training."
        )
    return {"repeated_rows": repeated, "retried_pages": retried, "unshown_rows": unshown}


def _attribute(database: Database, plan: JoinPlan, slacks: list[float]) -> dict[str, int]:
    counts: dict[str, int] = {}
    last = len(plan.labels) - 1
    if plan.amount:
        money.set_refunds_apart(database, last)
    for at, label in enumerate(plan.labels):
        found = attribution.attribute(database, at, plan.window_days.get(label), slacks[at])
        counts |= {f"{label}_{outcome}": count for outcome, count in found.items()}
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in found.items())
        if elsewhere := database.value(f"SELECT count(*) FROM joined_{at} WHERE row IS NULL AND is_elsewhere"):
            outcomes += f" ({elsewhere:,} of those belong to other pages or times)"
        log.info(f"{label}: {sum(found.values()):,} events; {outcomes}.")
    if plan.amount:
        counts |= money.sum_amounts(database, last, plan.labels[last], slacks[last])
        log.info(f"{counts['refunds']:,} refunds are taken off their orders.")

    window = plan.longest_window
    counts["open_pages"] = 0 if window is None else hold_back_open_pages(database, len(plan.labels), window)
    if held := counts["open_pages"]:
        log.info(f"{held:,} pages are held back, since their window is still open. A later join takes them.")
    for finding in checks.findings(database, plan.labels):
        log.warning(finding)
    return counts


def _check_amounts(plan: JoinPlan, pages: Table, items: Table | None) -> None:
    for name, column in plan.amounts.items():
        if f"earned_{name}" in pages.names:
            log.warning(f"{pages.origin} has a column 'earned_{name}' already, which stays as it is.")
        elif not any(table and find_name(column, table.names) for table in (pages, items)):
            log.warning(f"No earned_{name} is written, since the pages lack '{column}'. --items can bring it.")


def _refuse_overwriting(source: Source, out: Place) -> None:
    if not isinstance(source, Fetched):
        return
    files = [split.source.resolve() for split in source.splits]
    if (out / LOG_FILE).resolve() in files or f"{out.resolve()}/".startswith(f"{locate(source.origin).resolve()}/"):
        raise ConfigError(
            f"{out} lies in the input {source.origin}, and would be read or lost. Write to another place."
        )
