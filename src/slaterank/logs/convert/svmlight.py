"""SVMlight and LETOR: `grade qid:Q 1:0.5 2:3 # comment`. A feature that a line leaves out is 0."""

import re
from collections.abc import Iterator
from itertools import chain, repeat

from slaterank import limits
from slaterank.errors import DataError, shown
from slaterank.io.formats.raw import open_text
from slaterank.io.storage import Place
from slaterank.logs.convert.tables import Record

_DOCUMENT = re.compile(r"doc_?id\s*[=:]\s*(\S+)", re.I)
SIDE_FILES = (".query", ".group", ".position", ".weight", ".init")


def read(file: Place) -> Iterator[Record]:
    page_of_line = _pages_by_group_file(file)
    position_of_line = _side_file(file, ".position")
    with open_text(file) as text:
        for number, line in enumerate(text, 1):
            data, _, comment = line.partition("#")
            if not data.strip():
                continue
            where = f"{file}, line {number:,}"
            values = _parse(data.split(), where)
            page = values.pop("qid", next(page_of_line, None))
            if page is None:
                raise DataError(f"{where}: it has no qid, and no {file.name}.query file gives its page. Add either.")
            if position_of_line is not None:
                values["position"] = _next_position(position_of_line, where)
            item, query = _item_and_query(comment)
            values |= {"query": query} if query else {}
            yield Record("shown", {"page_id": page, "item_id": item or f"{page}-{number}", **values}, where)
    for ending, rest in (("query or .group", page_of_line), ("position", position_of_line or iter(()))):
        if next(rest, None) is not None:
            raise DataError(f"{file}: its .{ending} file counts more rows than it has. Export them together again.")


def _parse(tokens: list[str], where: str) -> dict[str, object]:
    token = tokens[0]
    try:
        grade = float(token)
        values: dict[str, object] = {"grade": int(grade) if grade.is_integer() and abs(grade) < 2**53 else grade}
        for token in tokens[1:]:
            index, value = token.split(":")
            if index == "qid":
                values["qid"] = value
            elif 0 <= int(index) <= limits.VECTOR_WIDTH:
                values[f"f{int(index)}"] = float("nan" if value == "NULL" else value)
            else:
                raise DataError(
                    f"{where}: the feature number {shown(index)} is over the limit of {limits.VECTOR_WIDTH:,}."
                )
    except DataError:
        raise
    except ValueError:
        raise DataError(f"{where}: {shown(token)} cannot be read. A line is `grade qid:1 1:0.5 2:3`.") from None
    return values


def _item_and_query(comment: str) -> tuple[str | None, str | None]:
    """LETOR writes `docid = X`. The Elasticsearch and OpenSearch plugins write the id, and then the query."""
    if named := _DOCUMENT.search(comment):
        return named[1], None
    item, query = (*comment.strip().split(maxsplit=1), None, None)[:2]
    return item, query


def _next_position(positions: Iterator[str], where: str) -> int:
    text = next(positions, "")
    if not text.isdecimal() or len(text) > 9:
        raise DataError(f"{where}: the .position file must have a whole number for this row, and has {shown(text)}.")
    return int(text)


def _side_file(file: Place, ending: str) -> Iterator[str] | None:
    side = file.with_name(file.name + ending)
    return iter(side.read_bytes().decode("utf-8-sig").split()) if side.is_file() else None


def _pages_by_group_file(file: Place) -> Iterator[object]:
    """LightGBM and XGBoost keep each page's size in a file beside the data."""
    counts = list(_side_file(file, ".query") or _side_file(file, ".group") or ())
    if not all(count.isdecimal() and len(count) < 10 for count in counts):
        raise DataError(f"{file}: its .query or .group file must hold one page size per line.")
    return chain.from_iterable(repeat(page, int(count)) for page, count in enumerate(counts, 1))
