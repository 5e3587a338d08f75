"""JSON Lines: one object per line."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from pydantic_core import from_json

from slaterank.errors import DataError
from slaterank.io.formats.raw import TEXT_BATCH_CHARACTERS, RawBatch, Wanted, open_text, series_of_objects
from slaterank.io.storage import Place


def read_objects(file: Place) -> Iterator[dict[int, dict[str, Any]]]:
    """Batches of objects, by line number."""
    with open_text(file) as text:
        lines_before = 0
        while lines := text.readlines(TEXT_BATCH_CHARACTERS // 4):
            numbered = enumerate(lines, lines_before + 1)
            yield {number: _parse(line, file, number) for number, line in numbered if line.strip()}
            lines_before += len(lines)


def read_json_lines(file: Place, wanted: Wanted) -> Iterator[RawBatch]:
    start = 0
    for objects in read_objects(file):
        rows = list(objects.values())
        names = list(dict.fromkeys(chain.from_iterable(rows)))
        columns = {name: series_of_objects([row.get(name) for row in rows]) for name in names if wanted(name)}
        yield RawBatch(str(file), names, columns, len(rows), start, list(objects), sparse=True)
        start += len(rows)


def _parse(line: str, file: Place, number: int) -> dict[str, Any]:
    try:
        row = from_json(line)
        if not isinstance(row, dict):
            raise ValueError("not an object")
    except ValueError as error:
        raise DataError(f"{file}, line {number:,}: {error}. Write one JSON object per line.") from None
    return row
