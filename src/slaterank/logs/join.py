"""Shown pages and event files to a labelled log. DuckDB does the joins, so neither need fit in memory."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from slaterank.config import Config, Csv
from slaterank.errors import ConfigError, DataError, nearest
from slaterank.io.atomic import check_writable, locked_folder
from slaterank.io.cast import id_column, number_column, raw_column, time_column
from slaterank.io.columns import Column
from slaterank.io.database import Database, open_database
from slaterank.io.external_sort import KEY, ExternalSort
from slaterank.io.formats.raw import find_name
from slaterank.io.output import write_table
from slaterank.io.reading import Source, column_names, describe, is_stored, whole_files
from slaterank.io.storage import Place, locate
from slaterank.io.typed import TypedReader
from slaterank.logs import attribution, join_checks
from slaterank.logs.guess.roles import named
from slaterank.logs.guess.sample import words

log = logging.getLogger(__name__)

LOG_FILE = "log.parquet"
_ROLES = ("page", "item", "user", "time", "price")
_UNIT_DAYS = {"s": 1 / 86_400, "m": 1 / 1_440, "h": 1 / 24, "d": 1, "w": 7}
_HISTORY_LENGTH = 50


@dataclass
class JoinPlan:
    events: dict[str, Source]  # by label, in funnel order
    windows: dict[str, float]  # in days
    histories: dict[str, str]  # column: label
    config: Config | None

    @classmethod
    def of(
        cls,
        events: Mapping[str, Source],
        windows: Mapping[str, str],
        histories: Mapping[str, str],
        config: Config | None,
    ) -> "JoinPlan":
        if not events:
            raise ConfigError("There is nothing to join. Give at least one --event LABEL=FILE.")
        for flag, label in (
            *(("window", label) for label in windows),
            *(("history", label) for label in histories.values()),
        ):
            if label not in events:
                raise ConfigError(f"--{flag}: '{label}' is not an --event. {nearest(label, events)}")
        in_config = config is not None and set(events) <= set(config.labels)
        labels = sorted(events, key=config.labels.index) if config and in_config else list(events)
        days = {label: _days(label, text) for label, text in windows.items()}
        return cls({label: events[label] for label in labels}, days, dict(histories), config)

    @property
    def csv(self) -> Csv:
        return self.config.data.csv if self.config else Csv()

    @property
    def longest_window(self) -> float | None:
        return max(self.windows.values(), default=None)

    def roles_in(self, source: Source, label: str = "") -> dict[str, str]:
        """The config's name for each role if the source has it, and else the usual one."""
        configured = {role: getattr(self.config.columns, role) for role in _ROLES} if self.config else {}
        names = column_names(
            source, lambda header: bool(named("item", header) or find_name(configured.get("item") or "", list(header)))
        )
        found = {
            role: find_name(configured.get(role) or "", names) or next(iter(named(role, names)), None)
            for role in _ROLES
        }
        found["time"] = found["time"] or (_event_time(names, label) if label else None)
        return {role: name for role, name in found.items() if name}


def join_events(pages: Source, plan: JoinPlan, out: Place) -> dict[str, int]:
    check_writable(out, is_folder=True)
    _refuse_overwriting([pages, *plan.events.values()], out)
    with locked_folder(out), open_database() as database:
        shown = _ShownRows(pages, plan)
        database.load("shown", shown.key_frames())
        counts = {"rows": shown.rows}
        for at, (label, source) in enumerate(plan.events.items()):
            attribution.create_events(database, at)
            database.load(f"events_{at}", _event_frames(source, label, plan, shown.roles))
        counts |= _attribute(database, plan, shown.roles)
        warnings = list(join_checks.findings(database, list(plan.events), plan.longest_window))
        lengths = {column: _history_length(plan.config, column) for column in plan.histories}
        histories = {
            column: (list(plan.events).index(label), lengths[column]) for column, label in plan.histories.items()
        }
        labelled = attribution.labelled_rows(database, list(plan.events), histories)
        write_table(shown.with_labels(labelled, counts), out / LOG_FILE)
    _report(counts, plan)
    for warning in warnings:
        log.warning(warning)
    return counts


def _attribute(database: Database, plan: JoinPlan, roles: dict[str, str]) -> dict[str, int]:
    needs = {"time": plan.windows or plan.histories, "user": plan.histories}
    for role in (role for role, needed in needs.items() if needed and role not in roles):
        raise DataError(f"The pages have no {role} column, which --window and --history need. Name it in a --config.")
    counts = {"repeated_rows": attribution.drop_repeated_rows(database)}
    for at, label in enumerate(plan.events):
        found = attribution.attribute(database, at, plan.windows.get(label))
        counts |= {f"{label}_{what}": count for what, count in found.items()}
    return counts | {"open_pages": attribution.hold_back_open_pages(database, len(plan.events), plan.longest_window)}


class _ShownRows:
    """The pages' own columns never enter the database. They wait on disk, and meet their labels by row number."""

    def __init__(self, source: Source, plan: JoinPlan) -> None:
        self._source = source
        self._plan = plan
        self._waiting = ExternalSort()
        self.rows = 0
        self.roles = plan.roles_in(source)
        for role in ("page", "item"):
            if role not in self.roles:
                raise DataError(f"{describe(source)} has no {role} column under a usual name. Name it in a --config.")

    def key_frames(self) -> Iterator[pl.DataFrame]:
        keys = _key_columns(self.roles, filled=("page", "item", *(["time"] if self._plan.windows else [])))
        wanted = {self.roles["page"], self.roles["item"]}
        names = column_names(
            self._source, lambda header: all(find_name(name, list(header)) for name in wanted), every_row=True
        )
        raw = [raw_column(name, optional=True) for name in names]
        positions = [number_column(name, optional=True) for name in named("position", names)[:1]]
        price = [number_column(self.roles["price"], optional=True)] if "price" in self.roles else []
        for typed in TypedReader(self._source, [*keys.values(), *raw, *price, *positions], self._plan.csv):
            rows = pl.int_range(self.rows, self.rows + len(typed), eager=True)
            self._waiting.add(typed.select(*(typed[column.key] for column in (*raw, *price)), rows.alias(KEY)))
            self.rows += len(typed)
            position = typed[positions[0].key] if positions else pl.lit(None, pl.Float64)
            yield _key_frame(typed, keys).with_columns(row=rows, position=position)

    def with_labels(self, labelled: Iterator[pl.DataFrame], counts: dict[str, int]) -> Iterator[pl.DataFrame]:
        """`labelled` has the rows that are kept, in order."""
        pending = next(labelled)
        last_label = list(self._plan.events)[-1]
        for rows in self._waiting:
            while (not len(pending) or pending[KEY][-1] < rows[KEY][-1]) and (more := next(labelled, None)) is not None:
                pending = pl.concat([pending, more])
            taken = int(pending[KEY].search_sorted(rows[KEY][-1], "right"))
            labels = pending.head(taken)
            pending = pending.slice(taken)
            rows = rows[labels[KEY] - rows[KEY][0]]
            columns = {series.name.removeprefix("raw:"): series for series in rows if series.name.startswith("raw:")}
            columns |= {series.name: series for series in labels.drop(KEY)}
            if "price" in self.roles and "gmv" not in self._plan.events:
                columns["gmv"] = rows[f"number:{self.roles['price']}"].fill_null(0).clip(0) * labels[last_label]
            counts["written_rows"] = counts.get("written_rows", 0) + len(rows)
            yield pl.DataFrame(columns)


def _event_frames(source: Source, label: str, plan: JoinPlan, shown_roles: dict[str, str]) -> Iterator[pl.DataFrame]:
    roles = plan.roles_in(source, label)
    if not roles and not column_names(source, bool):
        log.warning(f"{describe(source)} has no rows, so no row gets a {label}.")
        return
    has_user_and_time = {"user", "time"} <= roles.keys() & shown_roles.keys()
    if "item" not in roles or not ("page" in roles or has_user_and_time):
        raise DataError(
            f"{describe(source)}: an event needs the item, and either the page,"
            " or a user and a time that the pages have"
            f" too. Found: {', '.join(roles.values()) or 'none of them'}. Name the columns in a --config."
        )
    if "time" not in roles and (label in plan.windows or label in plan.histories.values()):
        raise DataError(
            f"{describe(source)} has no one time column, which --window and --history need."
            " Call it `time`, or name it in a --config."
        )
    keys = _key_columns(roles, filled=())
    yield from (_key_frame(typed, keys) for typed in TypedReader(source, keys.values(), plan.csv))


def _event_time(names: list[str], label: str) -> str | None:
    """An event table's only time, such as `created_at`, or the only one that is named after the label."""
    times = [name for name in names if re.fullmatch(r"\w+_(time|timestamp|ts|datetime|date|at)", words(name))]
    own = [name for name in times if words(name).startswith(words(label))] or times
    return own[0] if len(own) == 1 else None


def _key_columns(roles: dict[str, str], filled: tuple[str, ...]) -> dict[str, Column]:
    makers: dict[str, Any] = {"page": id_column, "item": id_column, "user": id_column, "time": time_column}
    return {role: make(roles[role], filled=role in filled) for role, make in makers.items() if role in roles}


def _key_frame(typed: pl.DataFrame, keys: dict[str, Column]) -> pl.DataFrame:
    absent = pl.repeat(None, len(typed), eager=True)
    frame = pl.DataFrame({role: typed[keys[role].key] if role in keys else absent for role in attribution.KEY_SCHEMA})
    return frame.cast(attribution.KEY_SCHEMA)  # type: ignore[arg-type]


def _history_length(config: Config | None, column: str) -> int:
    return config.features[column].max_length if config and column in config.features else _HISTORY_LENGTH


def _days(label: str, text: str) -> float:
    if not (parts := re.fullmatch(r"(\d+\.?\d*)\s*([smhdw])", str(text).strip())):
        raise ConfigError(f"--window {label}={text}: write a number and a unit, such as 30m, 24h or 7d.")
    return float(parts[1]) * _UNIT_DAYS[parts[2]]


def _refuse_overwriting(sources: list[Source], out: Place) -> None:
    for source in filter(is_stored, sources):
        files = [split.source.resolve() for split in whole_files(source)]
        if (out / LOG_FILE).resolve() in files or f"{out.resolve()}/".startswith(f"{locate(source).resolve()}/"):
            raise ConfigError(f"{out} lies in the input {source}, and would be read or lost. Write to another place.")


def _report(counts: dict[str, int], plan: JoinPlan) -> None:
    for label in plan.events:
        own = {what: counts[f"{label}_{what}"] for what in attribution.OUTCOMES}
        fates = ", ".join(f"{count:,} {what}" for what, count in own.items())
        log.info(f"{label}: {sum(own.values()):,} events; {fates}.")
    if counts["repeated_rows"]:
        log.warning(f"{counts['repeated_rows']:,} shown rows were there twice, and are kept once.")
    if counts["open_pages"]:
        log.info(
            f"{counts['open_pages']:,} pages are held back, since their window is still open. A later join takes them."
        )
