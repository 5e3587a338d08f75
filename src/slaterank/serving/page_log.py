"""The log of served pages: dated Parquet parts that are whole or absent. A request only appends to a list."""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from slaterank.config import Config
from slaterank.errors import BadValue
from slaterank.features.block import Fields, plain_numbers
from slaterank.io import cells
from slaterank.io.arrays import table_to_bytes
from slaterank.io.atomic import write_bytes
from slaterank.io.cast import BadRow, time_column
from slaterank.io.formats.raw import series_of_objects
from slaterank.io.notation import DAY_SECONDS, Notation, to_number
from slaterank.io.storage import Place
from slaterank.model.answer import Answer
from slaterank.model.ranker import Ranker

log = logging.getLogger(__name__)

FLUSH_SECONDS = 3  # so `kill -9` loses about so much
_WAITING_ROWS = 100_000  # beyond them, as when the disk hangs, rows are dropped
_OTHER_FIELDS = 256  # that no model uses, and that are logged for a later one
_IDS = pa.list_(pa.string())
_ARROW_TYPES = {
    "id": pa.string(),
    "text": pa.string(),
    "number": pa.float64(),
    "tags": _IDS,
    "history": _IDS,
    "vector": pa.list_(pa.float32()),
}


class ServedPage(NamedTuple):
    page_id: str
    user: str | None
    time: float  # in seconds
    arm: str
    model: str
    context: Fields
    answer: Answer


class PageLog:
    def __init__(
        self, folder: Place, rankers: Callable[[], Sequence[Ranker]], count: Callable[[str, int], None]
    ) -> None:
        """`rankers` gives the arms' models, the main one first. `count` is told of rows `written` and `dropped`."""
        self._folder = folder
        self._rankers = rankers
        self._count = count
        self._waiting: deque[ServedPage] = deque()
        self._rows_added = self._rows_taken = 0
        self._flushing = threading.Lock()
        self._is_failing = False

    def add(self, page: ServedPage) -> None:
        if self._rows_added - self._rows_taken > _WAITING_ROWS:
            self._count("dropped", len(page.answer.items))
        elif page.answer.items:
            self._rows_added += len(page.answer.items)
            self._waiting.append(page)

    def keep_flushing(self, stop: threading.Event) -> None:
        while not stop.wait(FLUSH_SECONDS):
            self.flush()

    def flush(self) -> None:
        with self._flushing:
            pages = [self._waiting.popleft() for _ in range(len(self._waiting))]
            rows = sum(len(page.answer.items) for page in pages)
            if pages:
                self._count("written" if self._write(pages) else "dropped", rows)
            self._rows_taken += rows

    def _write(self, pages: list[ServedPage]) -> bool:
        now = datetime.fromtimestamp(time.time(), UTC)
        try:
            name = f"{now:%Y-%m-%d}/{now:%H%M%S}-{uuid.uuid4().hex[:12]}.parquet"
            write_bytes(self._folder / name, table_to_bytes(to_table(pages, self._rankers())))
        except Exception as error:  # a full disk above all; whatever it is, serving must go on
            if not self._is_failing:
                log.warning(f"Served pages cannot be logged to {self._folder}, and are dropped until they can: {error}")
            self._is_failing = True
        else:
            self._is_failing = False
        return not self._is_failing


def to_table(pages: list[ServedPage], rankers: Sequence[Ranker]) -> pa.Table:
    """Every column of the arms' models is there, with one type.

    Other fields take the type of their values in this part.
    """
    config = rankers[0].config
    notation = Notation(config.data.csv.decimal, config.data.csv.date_format)
    types = {parser.column.name: parser.column.type for ranker in rankers for parser in ranker.encoder.parsers}
    sources = [source for page in pages for source in page.answer.sources]
    of_items = set().union(*sources)
    of_contexts = set().union(*(page.context for page in pages))
    types.setdefault("upstream_rank", "number")
    others = sorted((of_items | of_contexts) - types.keys())[:_OTHER_FIELDS]
    page_of_row = pa.array([at for at, page in enumerate(pages) for _ in page.answer.items], pa.int32())
    numbers = plain_numbers(sources, [name for name, kind in types.items() if kind == "number" and name in of_items])
    columns = {}
    for name in (*types, *others):
        if name in numbers:
            columns[name] = pa.array(numbers[name])
        elif name in of_items:
            values = [source.get(name) for source in sources]
            if name in of_contexts:
                shared = [page.context.get(name) for page in pages for _ in page.answer.sources]
                values = [fallback if own is None else own for own, fallback in zip(values, shared, strict=True)]
            columns[name] = _array(values, types.get(name), notation)
        else:
            per_page = _array([page.context.get(name) for page in pages], types.get(name), notation)
            columns[name] = per_page.take(page_of_row)
    own_columns = _own_columns(pages, config, columns, page_of_row, notation)
    return pa.table(own_columns | {name: array for name, array in columns.items() if name not in own_columns})


def _own_columns(
    pages: list[ServedPage], config: Config, given: dict[str, pa.Array], page_of_row: pa.Array, notation: Notation
) -> dict[str, pa.Array]:
    roles = config.columns
    time_name = config.columns.time or "time"
    items = [item for page in pages for item in page.answer.items]

    def per_page(values: list[Any], kind: pa.DataType = _ARROW_TYPES["id"]) -> pa.Array:
        return pa.array(values, kind).take(page_of_row)

    positions = pa.array([item["rank"] for item in items], pa.int32())
    shuffled = pa.array([item["shuffled"] for item in items])
    request_order = pa.array([at + 1 for page in pages for at in page.answer.request_indexes], pa.float64())
    sent_ranks = given.get(roles.upstream_rank or "upstream_rank", request_order)
    has_role = roles.upstream_rank is not None  # then each request had its ranks filled in, and a null one is meant
    rank = sent_ranks if has_role else sent_ranks.cast(pa.float64()).fill_null(request_order)
    rank_name = (
        roles.upstream_rank if roles.upstream_rank not in (None, "position", roles.position) else "upstream_rank"
    )
    columns = {
        roles.page: per_page([page.page_id for page in pages]),
        roles.item: given[roles.item],
        roles.user or "user_id": per_page([page.user for page in pages]),
        time_name: per_page(_milliseconds(pages, time_name, notation), pa.timestamp("ms", "UTC")),
        rank_name: rank,
        **dict.fromkeys(("position", roles.position or "position"), positions),
        **dict.fromkeys(("shuffled", roles.shuffled or "shuffled"), shuffled),
        "arm": per_page([page.arm for page in pages]),
        "model": per_page([page.model for page in pages]),
    }
    if roles.price:  # the catalogue's price of that moment, where the request had none
        listed = pa.array([price or None for page in pages for price in page.answer.prices], pa.float64())
        columns[roles.price] = given[roles.price].cast(pa.float64()).fill_null(listed)
    return columns


def _milliseconds(pages: list[ServedPage], name: str, notation: Notation) -> list[int]:
    """Each request's own time, read as a log's is. Where it gives none that can be read, the server's."""
    column = time_column(name)
    given = [page.context.get(name) for page in pages]
    try:
        days = column.cast(
            pl.Series([own and str(own) for own in given], dtype=pl.String, strict=False), column, notation
        )
    except BadRow:
        if len(pages) > 1:
            return [own for page in pages for own in _milliseconds([page], name, notation)]
        days = pl.Series([None])
    return [round(1000 * (day * DAY_SECONDS if day else page.time)) for day, page in zip(days, pages, strict=True)]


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
    }
    converters |= {
        "number": lambda value: to_number(value, notation),
        "vector": lambda value: cells.to_vector(value, notation),
    }

    def convert(value: Any) -> Any:
        with suppress(BadValue):  # another arm's model may have no use for the field, and so never checked it
            return converters[kind](value)

    return pa.array(map(convert, values), _ARROW_TYPES[kind], from_pandas=True)
