"""One request's JSON as a block, with no data frame on the way."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slaterank.errors import DataError, shown
from slaterank.features.block import Block, Ids
from slaterank.io import values
from slaterank.io.schema import Column
from slaterank.io.values import BadValue, Style

Fields = dict[str, Any]


def convert(value: Any, where: str, to: Callable[[Any], Any]) -> Any:
    try:
        return to(value)
    except BadValue as error:
        raise DataError(f"{where}: {shown(value)} {error}.") from None


def from_request(context: Fields, items: dict[int, Fields], columns: Sequence[Column], style: Style) -> Block:
    """`items` go by their index in the request. An item's own value wins over the context's."""
    block = Block(np.array([len(items)]), {}, {})
    own = set().union(*items.values())
    for column in columns:
        name = column.name
        if name not in own and context.get(name) is None:
            continue
        to = _converter(column, style)
        cells = [convert(context.get(name), f"context.{name}", to)]
        if name in own:
            given = [item.get(name) for item in items.values()]
            if column.type == "number" and set(map(type, given)) == {float}:
                cells = given
            else:
                cells = [
                    cells[0] if value is None else convert(value, f"items[{at}].{name}", to)
                    for at, value in zip(items, given, strict=True)
                ]
        _add(block, column, cells, np.arange(len(items)) % len(cells))
    return block


def _converter(column: Column, style: Style) -> Callable[[Any], Any]:
    def vector(value: Any) -> list[float] | None:
        if (numbers := values.to_vector(value, style)) is not None:
            values.check_width(len(numbers), column.size)
        return numbers

    match column.type:
        case "id":
            return lambda value: None if (text := values.to_id(value)) is None else [text]
        case "tags":
            return lambda value: (ids := values.to_ids(value)) and ids[: column.size]
        case "history":
            return lambda value: (ids := values.to_ids(value)) and ids[::-1][: column.size]
        case "vector":
            return vector
        case _:
            return lambda value: values.to_number(value, style)


def _add(block: Block, column: Column, cells: list[Any], rows: np.ndarray) -> None:
    if column.type == "number":
        numbers = np.array(cells, np.float64)
        block.floats[column.key] = np.where(np.isfinite(numbers), numbers, np.nan)[rows]
    elif column.type == "vector":
        if column.size:
            with np.errstate(over="ignore"):
                matrix = np.array([cell or [np.nan] * column.size for cell in cells], np.float32)
            block.floats[column.key] = matrix[rows]
    else:
        index: dict[str, int] = {}
        width = max(1, *(len(cell or ()) for cell in cells))
        coded = [[index.setdefault(text, len(index) + 1) for text in cell or ()] for cell in cells]
        codes = np.array([row + [0] * (width - len(row)) for row in coded], np.int32)
        block.ids[column.key] = Ids(list(index), codes[rows], np.array([cell is not None for cell in cells])[rows])
