"""The files of a server's journal. Each line is a JSON list of records, unless a crash has torn it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

JOURNALS = ".journals"  # their folder, inside a local log
UNSHIPPED = ".bad"  # the ending of a segment that could not be made a table

Record = Any  # whatever JSON can hold


def line_of(records: list[Record]) -> bytes:
    """It starts with a line break too, so that it never continues a torn line."""
    return b"\n" + to_json(records) + b"\n"


def records_in(lines: Iterable[bytes]) -> Iterator[Record]:
    for line in lines:
        with suppress(ValueError):
            yield from from_json(line)
