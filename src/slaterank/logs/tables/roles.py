"""Which column of a table of pages, events, items or users has which role.

`--column` wins. After it come the config's name, the pages' own name, and the usual names. Where several columns are
left, the values decide: a time must have a time of day, and an event's ids must be found among the pages'.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from slaterank import clock
from slaterank.config import Config, Csv
from slaterank.errors import ConfigError, DataError, nearest
from slaterank.io.cast import id_column, raw_column, time_column
from slaterank.io.columns import Column
from slaterank.io.formats.in_memory import PostedRows
from slaterank.io.formats.raw import find_name, fold
from slaterank.io.reading import Source, column_names, describe
from slaterank.io.typed import TypedReader
from slaterank.logs.guess.roles import NAMES_A_TRACKERS_TIME, has_time_of_day, named, page_fault
from slaterank.logs.guess.sample import words

log = logging.getLogger(__name__)

PAGES = "pages"  # these name their tables in `--column`, as each label does its events
ITEMS = "items"
USERS = "users"
ROLES = ("page", "item", "user", "time", "position", "price", "visitor", "product", "order_id", "quantity")
_ROLES_OF = {  # in the order in which they claim their columns
    PAGES: ("product", "visitor", "item", "position", "page", "user", "time", "price"),
    ITEMS: ("product", "item", "time", "price"),
    USERS: ("user", "time"),
}
_ROLES_OF_EVENTS = ("product", "visitor", "item", "page", "user", "time", "price")
_WIDER_THAN_A_PAGE = re.compile(r"session|visit|query|q_?id|group|list|view")
NO_COLUMN = "none"  # as a name in `--column`
_POSTED_DAYS_LATE = 3
_CANDIDATES = 4  # per role
_TIME_ENDING = r"\w+_(time|timestamp|ts|datetime|date|at)"
_NAMES_A_LOAD = re.compile(r"_?(load|ingest|import|export|insert|sync|extract|etl|process|fivetran|airbyte)\w*")
_NAMES_A_VERSION = re.compile(
    r"(valid|effective)_(from|since|at|date|time)|as_of(_date|_time)?"
    r"|(last_)?(snapshot|updated?|changed?|modified|exported?)(_(at|on|date|day|dt|time|timestamp|ts))?"
)


@dataclass
class Naming:
    """What the user has said of the columns."""

    config: Config | None = None
    columns: Mapping[str, str | Sequence[str]] = field(default_factory=dict)  # by ROLE or TABLE.ROLE

    @property
    def csv(self) -> Csv:
        return self.config.data.csv if self.config else Csv()

    def given(self, key: str) -> list[str]:
        names = self.columns.get(key, [])
        return [names] if isinstance(names, str) else list(names)


class Table:
    """`choices` has each role's possible columns, the likeliest first."""

    def __init__(self, name: str, source: Source, naming: Naming, pages: "Table | None" = None) -> None:
        self.name = name
        self.source = source
        self.origin = describe(source)
        self.naming = naming
        self._pages = pages
        self.choices: dict[str, list[str]] = {}
        for role in _ROLES_OF.get(name, _ROLES_OF_EVENTS):
            given = self.given(role)
            if found := self._guessed(role) if given is None else given:
                self.choices[role] = found

    @cached_property
    def names(self) -> list[str]:
        return column_names(self.source, self._is_header, every_row=True)

    @property
    def roles(self) -> dict[str, str]:
        return {role: names[0] for role, names in self.choices.items()}

    @cached_property
    def writes_bare_dates(self) -> bool:
        times = self._first_values(raw_column(self.roles["time"], optional=True))
        longest = times.cast(pl.String).str.len_chars().max()
        return isinstance(longest, int) and longest <= len("2026-01-31")

    def is_certain(self, role: str) -> bool:
        """Whether the user named the column, or the pages call theirs the same."""
        expected = [*self.naming.given(role), *self.naming.given(f"{self.name}.{role}"), *self._expected(role)]
        return fold(self.roles[role]) in map(fold, expected)

    def report(self, **more: str | None) -> None:
        taken = ", ".join(f"{role} = {name}" for role, name in (self.roles | more).items() if name)
        log.info(f"{self.name} ({self.origin}): {taken}.")

    def require(self, role: str) -> str:
        if role not in self.roles:
            problem = f"{self.origin} has no {role} column under a usual name. {nearest(f'{role}_id', self.names)}"
            raise DataError(f"{problem} Name it in the config, or with --column {self.name}.{role}=NAME.")
        return self.roles[role]

    def _is_header(self, cells: set[str]) -> bool:
        key = "user" if self.name == USERS else "item"
        known = [*self.naming.given(key), *self.naming.given(f"{self.name}.{key}"), *self._expected(key)]
        return bool(named(key, cells)) or not cells.isdisjoint(map(fold, known))

    def given(self, role: str) -> list[str] | None:
        """None if nothing was said of this table. A role alone holds for each table that has the column."""
        table_setting = self.naming.given(f"{self.name}.{role}")
        found = self._spelled(table_setting or self.naming.given(role))
        if found or table_setting == [NO_COLUMN]:
            return found[:1]
        if table_setting and self.names:
            problem = f"{self.origin} has no such column. {nearest(table_setting[0], self.names)}"
            raise ConfigError(f"--column {self.name}.{role}={table_setting[0]}: {problem}")
        event = self.naming.config.events.get(self.name) if self.naming.config else None
        configured = event.columns if event and event.columns else {}
        return self._spelled([name for its_role, name in configured.items() if its_role == role]) or None

    def _expected(self, role: str) -> list[str]:
        config = self.naming.config
        names = [config and getattr(config.columns, role), self._pages and self._pages.roles.get(role)]
        return [name for name in names if name]

    def _guessed(self, role: str) -> list[str]:
        configured = self._spelled([getattr(self.naming.config.columns, role) or ""]) if self.naming.config else []
        usual = self._usual(role)
        if role == "page" and self.name != PAGES and not self._pages:  # no values can speak for a session's id
            usual = [name for name in usual if not _WIDER_THAN_A_PAGE.match(words(name))]
        likely = [name for name in dict.fromkeys([*self._spelled(self._expected(role)), *usual]) if self._is_free(name)]
        if self._pages and self.name != ITEMS and role in ("item", "page", "user"):  # `join` tries them on the pages
            others = [name for name in self._pages.names if name != self._pages.roles.get(role)]
            return [name for name in likely if name in configured or not find_name(name, others)][:_CANDIDATES]
        if configured or len(likely) < 2:
            return configured or likely
        if role == "time":
            return [next((name for name in likely if self._has_time_of_day(name)), likely[0])]
        return [min(likely, key=self._page_fault)] if role == "page" and self.name == PAGES else likely[:1]

    def _usual(self, role: str) -> list[str]:
        """A visitor is found as `init` finds it: beside a user, and only where no config has settled the roles."""
        match role:
            case "time":
                return self._usual_times()
            case "product":
                return []
            case "visitor":
                is_unsettled = self.name == PAGES and not self.naming.config
                has_one = "visitor" in self._pages.roles if self._pages else is_unsettled
                given = [*self.naming.given("user"), *self.naming.given(f"{self.name}.user")]
                user = (given or named("user", self.names))[:1]
                is_beside_a_user = bool(self._pages or user)
                others = [name for name in named(role, self.names) if self._pages or name not in user]
                return others if has_one and is_beside_a_user else []
        return named(role, self.names)

    def _is_free(self, name: str) -> bool:
        return name not in self.roles.values()

    def _usual_times(self) -> list[str]:
        """An event's may be named after its label, or be a file's only one."""
        usual = named("time", self.names)
        if self.name in (ITEMS, USERS):
            return [*(name for name in self.names if _NAMES_A_VERSION.fullmatch(words(name))), *usual]
        times = [name for name in self.names if re.fullmatch(_TIME_ENDING, words(name))]
        times = [name for name in times if not _NAMES_A_LOAD.fullmatch(words(name))]
        named_times = [name for name in times if words(name).startswith((words(self.name), "created_"))]
        named_times.sort(key=lambda name: words(name).startswith("created_"))
        if self.name == PAGES:
            return usual or [name for name in self.names if NAMES_A_TRACKERS_TIME.fullmatch(words(name))]
        return [*usual, *named_times] or (times if len(times) == 1 and self._may_be_the_time(times[0]) else [])

    def _may_be_the_time(self, name: str) -> bool:
        """A posted event needs no time, so its only one may be another, such as when its user signed up."""
        if not isinstance(self.source, PostedRows):
            return True
        with suppress(DataError):
            days = self._first_values(time_column(name))
            return has_time_of_day(days) and bool((days > clock.today() - _POSTED_DAYS_LATE).all())
        return False

    def _has_time_of_day(self, name: str) -> bool:
        with suppress(DataError):
            return has_time_of_day(self._first_values(time_column(name, optional=True)))
        return False

    def _page_fault(self, name: str) -> int:
        within = self.roles.get("position") or self.roles.get("item") or name
        pages, places = (self._first_values(id_column(each, optional=True)) for each in (name, within))
        return page_fault(pages, places)

    def _first_values(self, column: Column) -> pl.Series:
        key = raw_column(self.roles.get("user" if self.name == USERS else "item", column.name))  # marks the header
        return next(iter(TypedReader(self.source, [key, column], self.naming.csv)))[column.key]

    def _spelled(self, names: list[str]) -> list[str]:
        by_words = {words(name): name for name in self.names}
        return [found for name in names if (found := find_name(name, self.names) or by_words.get(words(name)))]


def check_given_columns(naming: Naming, tables: list[Table]) -> None:
    keys = [*ROLES, *(f"{table.name}.{role}" for table in tables for role in ROLES)]
    for key in naming.columns:
        if key not in keys:
            raise ConfigError(f"--column {key}=...: that is no ROLE or TABLE.ROLE. {nearest(key, keys)}")
    names = list(dict.fromkeys(name for table in tables for name in table.names))
    for role in ROLES:
        for name in naming.given(role):
            if not any(find_name(name, table.names) for table in tables):
                raise ConfigError(f"--column {role}={name}: no table has such a column. {nearest(name, names)}")
