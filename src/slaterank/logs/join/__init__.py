"""Shown pages and event files to a labelled log. DuckDB does the joins, so neither need fit in memory."""

import logging
from contextlib import ExitStack

from slaterank.errors import ConfigError, DataError
from slaterank.io.atomic import check_writable, locked_folder
from slaterank.io.database import Database, open_database
from slaterank.io.formats.raw import find_name
from slaterank.io.output import write_table
from slaterank.io.reading import Fetched, Source, fetched
from slaterank.io.storage import Place, locate
from slaterank.logs.join import attribution, checks, money
from slaterank.logs.join.catalogue import add_products, dated_by_path, load_catalogue
from slaterank.logs.join.events import clock_slack, load_events
from slaterank.logs.join.labelled import labelled_rows
from slaterank.logs.join.plan import JoinPlan
from slaterank.logs.join.shown import ShownRows
from slaterank.logs.join.windows import hold_back_open_pages
from slaterank.logs.tables.events import EventReader
from slaterank.logs.tables.roles import ITEMS, PAGES, Table, check_given_columns
from slaterank.logs.tables.statuses import UNKNOWN

log = logging.getLogger(__name__)

LOG_FILE = "log.parquet"


def join_events(source: Source, plan: JoinPlan, out: Place) -> dict[str, int]:
    check_writable(out, is_folder=True)
    with ExitStack() as stack:

        def opened(source: Source) -> Source:
            files = stack.enter_context(fetched(source))
            _refuse_overwriting(files, out)
            return files

        pages = Table(PAGES, opened(source), plan.naming)
        tables = [Table(label, opened(source), plan.naming, pages) for label, source in plan.sources.items()]
        items = None if plan.items is None else Table(ITEMS, dated_by_path(opened(plan.items)), plan.naming, pages)
        check_given_columns(plan.naming, [pages, *tables, *([items] if items else [])])
        readers = [EventReader(table, plan.events[table.name]) for table in tables]
        stack.enter_context(locked_folder(out))
        database = stack.enter_context(open_database())

        shown = ShownRows(pages, plan)
        counts = shown.load(database)
        slacks = []
        for at, reader in enumerate(readers):
            load_events(database, at, reader, pages, plan, shown.guest)
            slacks.append(clock_slack(database, at, reader.table, pages))
        item_columns = load_catalogue(database, items, pages, plan) if items else {}
        links = attribution.Links(has_later_pages=plan.is_closed or bool(plan.later_pages))
        if "visitor" in pages.roles:
            links.shoppers += ("visitor",)
        if add_products(database, len(readers), pages, items):
            links.goods += ("product",)
        counts |= _attribute(database, plan, readers, links, slacks, shown.counts["rows"])
        _check_amounts(plan, pages, items)

        has_amounts = readers[-1].amount is not None
        price = pages.roles.get("price") or (items.roles.get("price") if items else None)
        labelled = labelled_rows(database, plan, slacks, item_columns, has_amounts)
        write_table(shown.with_labels(labelled, price), out / LOG_FILE)
    return dict(shown.counts) | counts


def _attribute(
    database: Database,
    plan: JoinPlan,
    readers: list[EventReader],
    links: attribution.Links,
    slacks: list[float],
    rows: int,
) -> dict[str, int]:
    """Rows from 0 to `rows` are these pages' own. The others are other days', and leave once they have their events."""
    last = len(readers) - 1
    for at, label in enumerate(plan.labels):
        money.set_refunds_apart(database, at)
        attribution.attribute(database, at, links, plan.windows.get(label), slacks[at])
        _refuse_unknown_statuses(database, at, readers[at], rows)
    if readers[last].amount:
        money.settle_amounts(database, last, readers[last], plan.events[plan.labels[last]].amount_per, rows)
    window = None if plan.is_closed else max(plan.windows.values(), default=None)
    is_foreign = f"row NOT BETWEEN 0 AND {rows - 1}"
    for at in range(len(readers)):
        database.run(f"UPDATE joined_{at} SET row = NULL, in_time = false WHERE {is_foreign}")
    database.run(f"DELETE FROM shown WHERE {is_foreign}")
    database.run("CREATE TABLE other_pages AS FROM pages ANTI JOIN shown USING (page)")
    database.run("DELETE FROM pages WHERE page IN (SELECT page FROM other_pages)")

    counts: dict[str, int] = {}
    for at, label in enumerate(plan.labels):
        found = attribution.count_outcomes(database, at)
        counts |= {f"{label}_{outcome}": count for outcome, count in found.items()}
        elsewhere = f" {count:,} more belong to other days." if (count := found.pop("elsewhere")) else ""
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in found.items())
        log.info(f"{label}: {sum(found.values()):,} events; {outcomes}.{elsewhere}")
    if readers[last].amount:
        counts |= money.sum_amounts(database, last, plan.labels[last], slacks[last])
        log.info(f"{counts['refunds']:,} refunds are taken off their orders.")
    counts["open_pages"] = 0 if window is None else hold_back_open_pages(database, len(readers), window)
    if held := counts["open_pages"]:
        log.info(f"{held:,} pages are held back, since their window is still open. A later join takes them.")
    for finding in checks.findings(database, plan.labels):
        log.warning(finding)
    return counts


def _refuse_unknown_statuses(database: Database, at: int, reader: EventReader, rows: int) -> None:
    """Only where it matters to these pages, so that one day's odd export does not stop the days beside it."""
    is_ours = f"in_time AND row BETWEEN 0 AND {rows - 1}"
    matters = f"""SELECT count(*) FROM joined_{at} WHERE status = '{UNKNOWN}'
                  AND ({is_ours} OR order_id IN (SELECT order_id FROM joined_{at} WHERE {is_ours}))"""
    if (doubt := reader.statuses.doubt()) and database.value(matters):
        raise DataError(f"{reader.table.origin}, {doubt}")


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
