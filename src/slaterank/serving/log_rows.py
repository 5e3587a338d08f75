"""Served pages as the rows of a log."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from slaterank.errors import BadValue, printable
from slaterank.features.block import Fields, field_names
from slaterank.features.kernels import read_fields
from slaterank.io import cells
from slaterank.io.formats.raw import fold, series_of_objects
from slaterank.io.merging import GROUP_BYTES
from slaterank.io.notation import Notation, to_number
from slaterank.logs.pages import page_of_rows
from slaterank.logs.roles import ARM, SHUFFLE_CHANCE, SHUFFLE_SET
from slaterank.model.request import RequestItems
from slaterank.serving.arms import Arms
from slaterank.serving.times import milliseconds

_FAST_CLOCK_MS = 3_600_000

_NAME_CHARACTERS = 200
_IDS = pa.list_(pa.string())
_ARROW_TYPES = {
    "id": pa.string(),
    "text": pa.string(),
    "number": pa.float64(),
    "tags": _IDS,
    "history": _IDS,
    "vector": pa.list_(pa.float32()),
}
_TYPES = {"category": "id"} | {kind: kind for kind in _ARROW_TYPES}  # of each kind of feature


class ServedPage(NamedTuple):
    page_id: str
    user: str | None
    time: int  # the server's, in milliseconds
    arm: str
    model: str
    policy: str | None
    shuffle_chance: float
    candidates: int
    context: Fields
    entries: list[Fields]  # the answer's. The rest says more of each
    sources: list[Fields]  # the request's own items, with the store's values
    places: list[int]  # in the caller's order, from 0
    money: dict[str, list[float]]  # by column, with the catalogue's values filled in

    def with_only(self, names: Collection[str]) -> "ServedPage":
        """A request may hold anything, such as an email address. Only what is used or named is logged."""

        def kept(fields: Fields) -> Fields:
            return {name: value for name, value in fields.items() if name in names}

        sources = self.sources if field_names(self.sources).issubset(names) else list(map(kept, self.sources))
        return self._replace(context=kept(self.context), sources=sources)

    def with_unplaced(self, listed: RequestItems) -> "ServedPage":
        """The whole request, in the caller's order. A candidate that was not placed has no position."""
        entry_at = dict(zip(self.places, self.entries, strict=True))
        source_at = dict(sorted(zip(listed.places.tolist(), listed.fields, strict=True)))
        entries = [entry_at.get(place, {}) for place in source_at]
        return self._replace(entries=entries, sources=list(source_at.values()), places=list(source_at), money={})


class _Column(NamedTuple):
    """What a page's rows share is held once, and repeated only for the few rows that are being written."""

    values: pa.Array
    of_row: np.ndarray | None = None

    def rows(self, start: int, stop: int) -> pa.Array:
        return self.values[start:stop] if self.of_row is None else self.values.take(self.of_row[start:stop])


def to_parquet(pages: list[ServedPage], arms: Arms) -> bytes:
    """Every column of the arms' models is there, with one type. Other fields take the type of their values here."""
    columns = _Rows(pages, arms).columns()
    schema = pa.schema({name: column.values.type for name, column in columns.items()})
    lengths = [len(page.entries) for page in pages]
    row_bytes = sum(column.values.nbytes / max(len(column.values), 1) for column in columns.values())
    step = max(1, int(GROUP_BYTES / row_bytes))
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        for start in range(0, sum(lengths), step):
            group = [column.rows(start, start + step) for column in columns.values()]
            writer.write_table(pa.table(group, schema=schema))
    return sink.getvalue().to_pybytes()


def safe_names(names: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """A column name for each of a request's own fields. One that would be mistaken for another gets `request_`."""
    used = set(map(fold, taken))
    safe = {}
    for name in sorted(names):
        logged_name = printable(name)[:_NAME_CHARACTERS]
        while fold(logged_name) in used or not fold(logged_name) or logged_name[0] in "@*^":
            logged_name = f"request_{logged_name}"
        used.add(fold(logged_name))
        safe[name] = logged_name
    return safe


class _Rows:
    def __init__(self, pages: list[ServedPage], arms: Arms) -> None:
        rankers = list(arms.rankers.values())
        self._pages = pages
        self._config = arms.config
        self._rankers_money = rankers[0].config.money.values()
        self._notation = rankers[0].notation
        self._labels = dict.fromkeys(label for ranker in rankers for label in ranker.config.labels)
        self._types = {name: _TYPES[spec.kind] for name, spec in self._config.features.items()}
        self._types |= {each.column.name: each.column.type for ranker in rankers for each in ranker.encoder.parsers}
        self._sources = [source for page in pages for source in page.sources]
        self._items = [item for page in pages for item in page.entries]
        self._page_of_row = page_of_rows(np.array([len(page.entries) for page in pages]))
        self._of_items = field_names(self._sources)

    def columns(self) -> dict[str, _Column]:
        ranks = (self._config.columns.upstream_rank or "upstream_rank", "upstream_rank")
        types = dict.fromkeys(ranks, "number") | self._types
        number_names = [name for name, kind in types.items() if kind == "number" and name in self._of_items]
        read = read_fields(self._sources, {name: at for at, name in enumerate(number_names)})
        are_whole = read.are_plain & ~np.isnan(read.numbers).any(axis=1)  # or else the context may fill a gap
        numbers = {number_names[at]: read.numbers[at] for at in np.flatnonzero(are_whole)}
        used = {
            name: _Column(pa.array(numbers[name])) if name in numbers else self._field(name, types[name])
            for name in types
        }
        columns = self._roles(used)
        columns |= {name: column for name, column in used.items() if name not in columns}
        for name, column in self._monitored().items():  # a model's own column keeps its name
            columns[f"served_{name}" if name in columns else name] = column

        roles = self._config.columns
        logged = {*types, roles.visitor, roles.page, roles.user or "user_id", roles.time or "time"}
        others = (self._of_items | field_names(page.context for page in self._pages)) - logged
        names = safe_names(others, [*columns, *self._labels])
        return columns | {safe: self._field(name, None) for name, safe in names.items()}

    def _field(self, name: str, kind: str | None) -> _Column:
        """An item's own value, or else its context's."""
        values = [page.context.get(name) for page in self._pages]
        of_row = self._page_of_row
        if name in self._of_items:
            of_sources = [source.get(name) for source in self._sources]
            has_own = np.array([value is not None for value in of_sources])
            of_row = np.where(has_own, len(values) + np.arange(len(of_sources)), of_row)
            values += of_sources
        return _Column(_array(values, kind, self._notation), of_row)

    def _per_page(self, values: list[Any], kind: pa.DataType = _ARROW_TYPES["id"]) -> _Column:
        return _Column(pa.array(values, kind), self._page_of_row)

    def _of_answers(self, key: str, kind: pa.DataType) -> _Column:
        return _Column(pa.array([item.get(key) for item in self._items], kind))

    def _roles(self, used: dict[str, _Column]) -> dict[str, _Column]:
        roles = self._config.columns
        pages = self._pages
        count = len(self._items)
        time_name = roles.time or "time"
        given_times = milliseconds([page.context.get(time_name) for page in pages], self._notation)
        times = [_logged_time(given, page.time) for given, page in zip(given_times, pages, strict=True)]

        ranks = used[roles.upstream_rank or "upstream_rank"].rows(0, count)
        if roles.upstream_rank is None:  # with that role, each request had its ranks filled in, and a null one is meant
            ranks = ranks.fill_null(pa.array([at + 1 for page in pages for at in page.places], pa.float64()))
        is_position = roles.upstream_rank in ("position", roles.position)
        columns = {
            roles.page: self._per_page([page.page_id for page in pages]),
            roles.item: used[roles.item],
            roles.user or "user_id": self._per_page([page.user for page in pages]),
            time_name: self._per_page(times, pa.timestamp("ms", "UTC")),
            "upstream_rank" if is_position else roles.upstream_rank or "upstream_rank": _Column(ranks),
            **dict.fromkeys(("position", roles.position or "position"), self._of_answers("rank", pa.int32())),
            **dict.fromkeys(("shuffled", roles.shuffled or "shuffled"), self._of_answers("shuffled", pa.bool_())),
            ARM: self._per_page([page.arm for page in pages]),
            "model": self._per_page([page.model for page in pages]),
        }
        if roles.visitor:
            columns[roles.visitor] = self._field(roles.visitor, "id")
        for name in self._rankers_money:  # the catalogue's amount of that moment, where the request had none
            listed = [amount or None for page in pages for amount in page.money.get(name, [0] * len(page.entries))]
            sent = used[name].rows(0, count).cast(pa.float64())
            columns[name] = _Column(sent.fill_null(pa.array(listed, pa.float64())))
        return columns

    def _monitored(self) -> dict[str, _Column]:
        pages = self._pages
        return {
            **{f"p_{label}": self._of_answers(f"p_{label}", pa.float32()) for label in self._labels},
            "served_value": self._of_answers("value", pa.float64()),
            "policy": self._per_page([page.policy for page in pages]),
            "candidates": self._per_page([page.candidates for page in pages], pa.int32()),
            SHUFFLE_CHANCE: self._per_page([page.shuffle_chance for page in pages], pa.float64()),
            SHUFFLE_SET: self._per_page(
                [min(entry.get("rank", 1) for entry in page.entries) for page in pages], pa.int32()
            ),
        }


def _array(values: list[Any], kind: str | None, notation: Notation) -> pa.Array:
    if kind == "number":
        with suppress(pa.ArrowException, OverflowError):  # such as for a number that was sent as text
            return pa.array(values, pa.float64())
    if kind not in _ARROW_TYPES:
        return series_of_objects(values).to_arrow()
    converters: dict[str, Callable[[Any], Any]] = {
        "id": cells.to_id,
        "text": cells.to_text,
        "tags": cells.to_ids,
        "history": cells.to_ids,
        "number": lambda value: to_number(value, notation),
        "vector": lambda value: cells.to_vector(value, notation),
    }

    def convert(value: Any) -> Any:
        with suppress(BadValue):  # another arm's model may have no use for the field, and so never checked it
            return converters[kind](value)

    return pa.array(map(convert, values), _ARROW_TYPES[kind], from_pandas=True)


def _logged_time(given: int | None, arrival: int) -> int:
    """A fast clock must not put a page after its own events, which are never later than their arrival."""
    return arrival if given is None or 0 < given - arrival < _FAST_CLOCK_MS else given
