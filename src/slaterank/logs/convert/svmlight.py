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


def read(file: Place) -> Iterator[Record]:
    page_of_line = _pages_by_group_file(file)
    with open_text(file) as text:
        for number, line in enumerate(text, 1):
            data, _, comment = line.partition("#")
            if data.strip():
                where = f"{file}, line {number:,}"
                values = _parse(data.split(), where)
                page = values.pop("qid") if "qid" in values else next(page_of_line, None)
                if page is None:
                    raise DataError(
                        f"{where}: it has no qid, and no {file.name}.query file gives its page. Add either."
                    )
                yield Record(
                    "shown", {"page_id": page, "item_id": _item(comment) or f"{page}-{number}", **values}, where
                )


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


def _item(comment: str) -> str | None:
    """LETOR writes `docid = X`, and the Elasticsearch plugins the id first."""
    named = _DOCUMENT.search(comment)
    return named[1] if named else next(iter(comment.split()), None)


def _pages_by_group_file(file: Place) -> Iterator[object]:
    """LightGBM and XGBoost keep each page's size in a file beside the data."""
    for sizes in (file.with_name(file.name + ending) for ending in (".query", ".group")):
        if sizes.is_file():
            counts = sizes.read_bytes().split()
            if not all(count.isdigit() and len(count) < 10 for count in counts):
                raise DataError(f"{sizes} must hold one page size per line.")
            return chain.from_iterable(repeat(page, int(count)) for page, count in enumerate(counts, 1))
    return iter(())
