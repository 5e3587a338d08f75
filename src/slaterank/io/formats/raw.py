"""What the readers of all formats share."""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import polars as pl
import pyarrow as pa
from pydantic_core import to_json

from slaterank.io.discovery import COMPRESSIONS
from slaterank.io.storage import Place

Wanted = Callable[[str], bool]  # whether a column of this name is to be read
IsHeader = Callable[[set[str]], bool]  # judges the folded names on one line

BATCH_ROWS = 32_768
TEXT_BATCH_CHARACTERS = 16 << 20


@dataclass
class RawBatch:
    """Consecutive rows of one file. `columns` holds the wanted ones; `names` lists all that there are."""

    origin: str
    names: list[str]
    columns: dict[str, pl.Series]
    rows: int
    start: int = 0
    lines: Sequence[int] = ()
    sparse: bool = False  # JSON leaves out the keys of missing values, so a batch may lack a column
    places: Sequence[int] = ()  # of posted rows, in their request

    def where(self, index: int) -> str:
        line = f" (line {self.lines[index]:,})" if self.lines else ""
        return f"{self.origin}, row {self.start + index + 1:,}{line}"

    def cell(self, index: int, name: str) -> str:
        return f"{self.origin}[{self.places[index]}].{name}" if self.places else f"{self.where(index)}, column '{name}'"


@lru_cache(maxsize=8_192)  # each batch looks every column up among all the headers
def fold(name: str) -> str:
    """A header, less the differences that spreadsheets introduce."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find_name(name: str, names: Sequence[str]) -> str | None:
    """The source's spelling of a column: the exact one, or the only one that differs in case or spacing."""
    if name in names:
        return name
    alike = [other for other in names if fold(other) == fold(name)]
    return alike[0] if len(alike) == 1 else None


def open_text(file: Place) -> IO[str]:
    stream = pa.input_stream(file.open("rb"), compression=COMPRESSIONS.get(file.suffix.lower()))
    return io.TextIOWrapper(stream, encoding="utf-8-sig", newline="")


def series_of_objects(values: list[Any]) -> pl.Series:
    """One type where the values share it. Otherwise JSON text, which loses nothing."""
    types = set(map(type, values)) - {type(None)}
    if types == {int, float} and not any(isinstance(value, int) and abs(value) >= 2**53 for value in values):
        return pl.Series([value if value is None else float(value) for value in values])
    if types in ({float}, {bool}) or (types == {int} and all(abs(value or 0) < 2**63 for value in values)):
        return pl.Series(values)
    if not types:
        return pl.repeat(None, len(values), eager=True)
    return pl.Series([_as_text(value) for value in values], dtype=pl.String)


def _as_text(value: Any) -> str | None:
    if value is None or (isinstance(value, float) and value != value):
        return None
    return value if isinstance(value, str) else to_json(value, fallback=lambda array: array.tolist()).decode()
