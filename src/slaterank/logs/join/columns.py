"""Which column of each of a join's tables has which role.

`--column` wins. After it come the config's name, the pages' own name, and the usual names. Where several columns are
left, the values decide: a time must have a time of day, and an event's ids must be found among the pages'.
"""

import logging
import re
from contextlib import suppress
from functools import cached_property

import polars as pl

from slaterank.errors import ConfigError, DataError, nearest
from slaterank.io.cast import id_column, raw_column, time_column
from slaterank.io.columns import Column
from slaterank.io.formats.raw import find_name, fold
from slaterank.io.reading import Source, column_names, describe
from slaterank.io.typed import TypedReader
from slaterank.logs.guess.roles import has_time_of_day, named, page_fault
from slaterank.logs.guess.sample import words
from slaterank.logs.join.plan import ITEMS, PAGES, ROLES, JoinPlan

log = logging.getLogger(__name__)

_NO_COLUMN = "none"  # as a name in `--column`
_CANDIDATES = 4  # per role
_TIME_ENDING = r"\w+_(time|timestamp|ts|datetime|date|at)"
_NAMES_A_VERSION = re.compile(
    r"(valid|effective)_(from|since|at|date|time)|as_of(_date|_time)?"
    r"|(last_)?(snapshot|updated?|changed?|modified|exported?)(_(at|on|date|day|dt|time|timestamp|ts))?"
)


class Table:
    """`choices` has each role's possible columns, the likeliest first."""

    def __init__(self, name: str, source: Source, plan: JoinPlan, pages: "Table | None" = None) -> None:
        self.name = name
        self.source = source
        self.origin = describe(source)
        self._plan = plan
        self._pages = pages
        self.choices: dict[str, list[str]] = {}
        for role in self._roles_to_find():
            given = self._given(role)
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
        longest = (
            self._first_values(raw_column(self.roles["time"], optional=True)).cast(pl.String).str.len_chars().max()
        )
        return isinstance(longest, int) and longest <= len("2026-01-31")

    def is_certain(self, role: str) -> bool:
        """Whether the user named the column, or the pages call theirs the same."""
        expected = [*self._plan.given(role), *self._plan.given(f"{self.name}.{role}"), *self._expected(role)]
        return fold(self.roles[role]) in map(fold, expected)

    def report(self, **more: str | None) -> None:
        taken = ", ".join(f"{role} = {name}" for role, name in (self.roles | more).items() if name)
        log.info(f"{self.name} ({self.origin}): {taken}.")

    def _roles_to_find(self) -> tuple[str, ...]:
        if self._pages is None:
            return "item", "position", "page", "user", "time", "price"
        return ("item", "time", "price") if self.name == ITEMS else ("item", "page", "user", "time")

    def _is_header(self, cells: set[str]) -> bool:
        known = [*self._plan.given("item"), *self._plan.given(f"{self.name}.item"), *self._expected("item")]
        return bool(named("item", cells)) or not cells.isdisjoint(map(fold, known))

    def _given(self, role: str) -> list[str] | None:
        """None if `--column` says nothing of this table. A role alone holds for each table that has the column."""
        own = self._plan.given(f"{self.name}.{role}")
        found = self._spelled(own or self._plan.given(role))
        if found or own == [_NO_COLUMN]:
            return found[:1]
        if own and self.names:
            problem = f"{self.origin} has no such column. {nearest(own[0], self.names)}"
            raise ConfigError(f"--column {self.name}.{role}={own[0]}: {problem}")
        return None

    def _expected(self, role: str) -> list[str]:
        config = self._plan.config
        names = [config and getattr(config.columns, role), self._pages and self._pages.roles.get(role)]
        return [name for name in names if name]

    def _guessed(self, role: str) -> list[str]:
        configured = self._spelled([getattr(self._plan.config.columns, role) or ""]) if self._plan.config else []
        usual = self._usual_times() if role == "time" else named(role, self.names)
        likely = [name for name in dict.fromkeys([*self._spelled(self._expected(role)), *usual]) if self._is_free(name)]
        if self._pages and self.name != ITEMS and role != "time":  # `events.py` tries them against the pages
            others = [name for name in self._pages.names if name != self._pages.roles.get(role)]
            return [name for name in likely if name in configured or not find_name(name, others)][:_CANDIDATES]
        if configured or len(likely) < 2:
            return configured or likely
        if role == "time":
            return [next((name for name in likely if self._has_time_of_day(name)), likely[0])]
        return [min(likely, key=self._page_fault)] if role == "page" else likely[:1]

    def _is_free(self, name: str) -> bool:
        return name not in self.roles.values()

    def _usual_times(self) -> list[str]:
        """An event's may be named after its label, or be its table's only one, such as `created_at`."""
        usual = named("time", self.names)
        if self.name == ITEMS:
            return [*(name for name in self.names if _NAMES_A_VERSION.fullmatch(words(name))), *usual]
        times = [name for name in self.names if re.fullmatch(_TIME_ENDING, words(name))]
        own = [name for name in times if words(name).startswith((words(self.name), "created_"))]
        own.sort(key=lambda name: words(name).startswith("created_"))
        if self.name == PAGES:
            return usual
        return [*usual, *own] or (times if len(times) == 1 else [])

    def _has_time_of_day(self, name: str) -> bool:
        with suppress(DataError):
            return has_time_of_day(self._first_values(time_column(name, optional=True)))
        return False

    def _page_fault(self, name: str) -> int:
        within = self.roles.get("position") or self.roles.get("item") or name
        return page_fault(*(self._first_values(id_column(own, optional=True)) for own in (name, within)))

    def _first_values(self, column: Column) -> pl.Series:
        item = id_column(self.roles.get("item", column.name))
        return next(iter(TypedReader(self.source, [item, column], self._plan.csv)))[column.key]

    def _spelled(self, names: list[str]) -> list[str]:
        return [found for name in names if (found := find_name(name, self.names))]


def check_given_columns(plan: JoinPlan, tables: list[Table]) -> None:
    names = list(dict.fromkeys(name for table in tables for name in table.names))
    for role in ROLES:
        for name in plan.given(role):
            if not any(find_name(name, table.names) for table in tables):
                raise ConfigError(f"--column {role}={name}: no table has such a column. {nearest(name, names)}")
