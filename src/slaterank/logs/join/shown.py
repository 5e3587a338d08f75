"""The pages' rows. Only their keys enter the database. The rest waits on disk, and meets its labels by row number."""

import logging
from collections import Counter
from collections.abc import Iterator

import polars as pl

from slaterank.errors import DataError
from slaterank.io.cast import id_column, id_lists, number_column, raw_column, time_column
from slaterank.io.columns import Column
from slaterank.io.database import Database
from slaterank.io.external_sort import KEY, ExternalSort
from slaterank.io.formats.raw import find_name
from slaterank.io.reading import Source, fetched
from slaterank.io.typed import TypedReader
from slaterank.logs.guess.roles import NAMES_A_PAGE_NUMBER, named
from slaterank.logs.guess.sample import words
from slaterank.logs.join import attribution, retries
from slaterank.logs.join.labelled import AMOUNT, IS_GUEST, LIST, SHIFT, UNPRICED_ORDERS
from slaterank.logs.join.plan import JoinPlan
from slaterank.logs.pages import key_column
from slaterank.logs.tables.guests import shared_guest_id
from slaterank.logs.tables.roles import PAGES, Table

log = logging.getLogger(__name__)

_SCHEMA = pl.Schema(
    dict.fromkeys(("page", "item", "user", "visitor", "product", "page_number", "list"), pl.String)
    | dict.fromkeys(("time", "position", "price", "shift"), pl.Float64)
)
_FIRST_EARLIER_ROW = -(2**50)  # rows are numbered in the order of their days, and the written ones from 0
_REUSED_SHARE = 0.05  # of the page ids, beyond which they cannot name page views


class ShownRows:
    def __init__(self, table: Table, plan: JoinPlan) -> None:
        self._table = table
        self._plan = plan
        self._waiting = ExternalSort()
        self.counts: Counter[str] = Counter()
        self._has_scrolled = False
        self._has_second_lists = False
        self.guest: str | None = None  # the id that this shop gives all its guests
        if not table.names:
            raise DataError(f"{table.origin} has no rows. Give a table with a header and at least one row.")
        needed = {"page": True, "item": True, "time": plan.windows or plan.histories, "user": plan.histories}
        for role in (role for role, is_needed in needed.items() if is_needed and role not in table.roles):
            purpose = "" if role in ("page", "item") else ", which --window and --history need"
            raise DataError(
                f"{table.origin} has no {role} column under a usual name{purpose}. Name it with --column {role}=NAME."
            )

    def load(self, database: Database) -> dict[str, int]:
        """Make `shown` and `pages`, with the neighbouring days' rows. Gives what was counted."""
        table = self._table
        table.report()
        database.load("shown", self._own_keys())
        self._load_other_days(database, self._plan.earlier_pages, _FIRST_EARLIER_ROW)
        self._load_other_days(database, self._plan.later_pages, self.counts["rows"])
        retries.find_shared_positions(database)
        reused = retries.count_reused_ids(database)
        retries.name_second_lists(database)
        self._has_second_lists = bool(database.value("SELECT count(list) FROM shared"))
        if scrolled := retries.run_positions_on(database):
            self._has_scrolled = True
            log.info(f"{scrolled:,} pages start their positions again with other items, as in scrolling. Those run on.")
        retried = retries.replace_earlier_answers(database)
        repeated = retries.drop_repeated_rows(database)
        attribution.list_pages(database)
        if reused > max(1, _REUSED_SHARE * database.value("SELECT count(*) FROM pages")):
            raise DataError(
                f"{table.origin}, column '{table.roles['page']}': {reused:,} ids come again on other days, for other"
                " page views. Make them unique, such as by adding the date, or name another with --column page=NAME."
            )
        self.guest = shared_guest_id(database, "FROM pages", table.origin)
        for name in ("shown", "pages") if self.guest else ():
            database.run(f"UPDATE {name} SET user = NULL WHERE user = $guest", guest=self.guest)
        unshown = database.value(
            "SELECT if(count(position) > 0, count(*) - count(position), 0) FROM shown WHERE row BETWEEN 0 AND $last",
            last=self.counts["rows"] - 1,
        )
        _warn(table, retried, repeated, unshown)
        return {"repeated_rows": repeated, "retried_pages": retried, "unshown_rows": unshown}

    def with_labels(self, labelled: Iterator[pl.DataFrame], price: str | None) -> Iterator[pl.DataFrame]:
        """`labelled` has the rows that are kept, in order."""
        pending = next(labelled)
        for rows in self._waiting:
            last = rows[KEY][-1]
            while (not len(pending) or pending[KEY][-1] < last) and (more := next(labelled, None)) is not None:
                pending = pl.concat([pending, more], how="vertical_relaxed")
            taken = int(pending[KEY].search_sorted(last, "right"))
            added = pending.head(taken)
            pending = pending.slice(taken)
            self.counts["written_rows"] += taken
            yield self._finished(rows[added[KEY] - rows[KEY][0]], added, price)

    def _own_keys(self) -> Iterator[pl.DataFrame]:
        table = self._table
        keys = self._key_columns(table)
        kept = [raw_column(name, optional=True) for name in table.names]
        kept += [number_column(name, optional=True) for name in self._number_names()]
        for typed in TypedReader(table.source, [*keys.values(), *kept], table.naming.csv):
            frame = _numbered_keys(typed, keys, self.counts["rows"])
            cells = [typed[column.key] for column in dict.fromkeys(kept)]
            self._waiting.add(typed.select(*cells, frame["row"].alias(KEY)))
            self.counts["rows"] += len(typed)
            yield frame

    def _load_other_days(self, database: Database, sources: list[Source], row: int) -> None:
        """One that cannot be read is left out, since it must not stop this day."""
        for source in sources:
            try:
                with fetched(source) as files:
                    table = Table(PAGES, files, self._plan.naming)
                    keys = self._key_columns(table)
                    for typed in TypedReader(files, keys.values(), table.naming.csv):
                        database.load("shown", [_numbered_keys(typed, keys, row)])
                        row += len(typed)
            except DataError as error:
                log.warning(f"A neighbouring day is left out, so an event near midnight may miss its page: {error}")

    def _key_columns(self, table: Table) -> dict[str, Column]:
        roles = table.roles
        keys = {"page": key_column(table.require("page"), filled=True)}
        keys["item"] = id_column(table.require("item"), filled=True)
        keys |= {role: key_column(roles[role], True) for role in ("user", "visitor", "product") if role in roles}
        keys |= {role: number_column(roles[role], True) for role in ("position", "price") if role in roles}
        if "time" in roles:
            keys["time"] = time_column(roles["time"], filled=bool(self._plan.windows))
        for name in table.names:
            if NAMES_A_PAGE_NUMBER.fullmatch(words(name)) and name != roles["page"]:
                keys["page_number"] = id_column(name, optional=True)
        config = self._plan.config
        configured = find_name(config.columns.surface or "", table.names) if config else None
        for at, name in enumerate([configured] if configured else named("surface", table.names)):
            keys[f"list {at}"] = id_column(name, optional=True)
        return keys

    def _number_names(self) -> list[str]:
        names = (self._table.roles.get("price"), self._table.roles.get("position"), *self._plan.amounts.values())
        return [name for name in names if name and find_name(name, self._table.names)]

    def _finished(self, rows: pl.DataFrame, added: pl.DataFrame, price: str | None) -> pl.DataFrame:
        """A row's own value wins over the catalogue's, and a history that was logged over one that is built."""
        plan = self._plan
        typed = {series.name: series for series in rows}
        for series in added:
            if series.name.startswith(("raw:", "number:")):
                kind, _, name = series.name.partition(":")
                key = f"{kind}:{find_name(name, self._table.names) or name}"
                typed[key] = _own_or(typed.get(key), series)
        columns = {key.removeprefix("raw:"): series for key, series in typed.items() if key.startswith("raw:")}
        for label in plan.labels:
            columns[label] = added[f"label:{label}"]
        for name in plan.histories:
            logged = id_lists(columns[name]) if name in columns else None
            columns[name] = _own_or(logged, added[f"history:{name}"])

        ordered = added[f"label:{plan.labels[-1]}"]
        prices = typed.get(f"number:{price}", pl.repeat(None, len(rows), dtype=pl.Float64, eager=True))
        prices = prices.fill_null(0).clip(0)
        if AMOUNT in added:
            columns["gmv"] = added[AMOUNT] + prices * added[UNPRICED_ORDERS]
        elif price and "gmv" not in plan.sources:
            columns["gmv"] = prices * ordered
        for name, column in plan.amounts.items():
            if f"number:{column}" in typed and f"earned_{name}" not in columns:
                columns[f"earned_{name}"] = typed[f"number:{column}"].fill_null(0) * ordered + 0.0
        columns |= self._changed_keys(typed, added)
        return pl.DataFrame(columns | self._under_the_configs_names(columns))

    def _changed_keys(self, typed: dict[str, pl.Series], added: pl.DataFrame) -> dict[str, pl.Series]:
        """Positions that run on, a second list's own page id, and no user for a guest."""
        roles = self._table.roles
        changed = {}
        if self._has_scrolled:
            changed["position"] = (typed[f"number:{roles['position']}"] + added[SHIFT].fill_null(0)).cast(pl.Int64)
        if self._has_second_lists:
            parts = [typed[f"raw:{roles['page']}"].cast(pl.String), added[LIST]]
            changed["page"] = pl.select(pl.concat_str(parts, separator="/", ignore_nulls=True)).to_series()
        if self.guest:
            changed["user"] = pl.select(pl.when(~added[IS_GUEST]).then(typed[f"raw:{roles['user']}"])).to_series()
        return {roles[role]: series for role, series in changed.items()}

    def _under_the_configs_names(self, columns: dict[str, pl.Series]) -> dict[str, pl.Series]:
        """So that the log trains with that config."""
        config = self._plan.config
        found = self._table.roles | ({"revenue": "gmv"} if "gmv" in columns else {})
        wanted = {getattr(config.columns, role): name for role, name in found.items()} if config else {}
        lacking = [name for name in wanted if name and not find_name(name, list(columns))]
        return {name: columns[wanted[name]] for name in lacking}


def _numbered_keys(typed: pl.DataFrame, keys: dict[str, Column], first_row: int) -> pl.DataFrame:
    absent = pl.repeat(None, len(typed), eager=True)
    frame = pl.DataFrame({role: typed[keys[role].key] if role in keys else absent for role in _SCHEMA})
    if lists := [typed[column.key] for role, column in keys.items() if role.startswith("list ")]:
        frame = frame.with_columns(list=pl.concat_str(lists, separator="/", ignore_nulls=True).replace("", None))
    return frame.cast(_SCHEMA).with_columns(row=pl.int_range(first_row, first_row + len(typed), eager=True))


def _warn(table: Table, retried: int, repeated: int, unshown: int) -> None:
    if retried:
        log.warning(
            f"{retried:,} pages were answered more than once under one '{table.roles['page']}', and the later answer"
            " replaces the positions that it repeats. If that column names no page view, give --column page=NAME."
            " If a page has several lists, name the column that tells them apart in columns.surface."
        )
    if repeated:
        log.warning(f"{repeated:,} shown rows were there twice, and are kept once.")
    if unshown:
        log.warning(
            f"{unshown:,} rows have no position, so they seem to have been retrieved and not shown. They are kept,"
            " and data.skip_unshown, which `init` sets, leaves them out of training."
        )


def _own_or(preferred: pl.Series | None, other: pl.Series) -> pl.Series:
    if preferred is None or preferred.dtype == pl.Null:
        return other
    if preferred.dtype == pl.String:
        preferred = preferred.replace("", None)
    both = pl.concat([preferred.to_frame("cell"), other.to_frame("cell")], how="vertical_relaxed").to_series()
    return both.head(len(preferred)).zip_with(preferred.is_not_null(), both.slice(len(preferred)))
