"""Recognising the layouts that `convert` reads, so that `init` can name the command."""

import re
from contextlib import suppress
from itertools import islice

import polars as pl
from pydantic_core import from_json

from slaterank.errors import DataError
from slaterank.io.discovery import format_of, list_files
from slaterank.io.formats.raw import open_text
from slaterank.io.reading import reading
from slaterank.io.storage import Place
from slaterank.logs.guess.roles import NAMES, named
from slaterank.logs.guess.sample import Sample, words

_SVMLIGHT = re.compile(r"\s*[-+\d.eE]+\s+(qid:\S+\s*|\d+:[-+\d.eE]+(\s|$))")
_IN_METARANK_ARRAY = re.compile(r'\s*(\[.*?)?"event"\s*:\s*"(item|metadata|user|ranking|interaction)"')
_DESCRIPTIONS = {
    "svmlight": "is in the SVMlight (LETOR) layout",
    "metarank": "holds Metarank events",
    "ubi": "holds OpenSearch UBI queries or events",
    "nested": "seems to have a page per row, with its items nested",
}
_LINES = 20
_LINE_CHARACTERS = 1 << 20


def refuse_other_text_layouts(source: Place) -> None:
    file = list_files(source)[0]
    with reading(str(file)):
        if format_of(file) == "parquet":
            return
        with open_text(file) as text:
            lines = list(islice(iter(lambda: text.readline(_LINE_CHARACTERS), ""), _LINES))
    if layout := next(filter(None, map(_layout_of_line, lines)), None):
        raise _error(source, layout)


def refuse_nested(source: Place | str, log: Sample) -> None:
    """For a log in which no item column was found, or whose every row is a page."""
    plural = [name for name in log.columns if words(name).endswith(("s", "_list"))]
    names_items = re.compile("|".join([*NAMES["item"], "(results|impressions|hits)$"]))
    of_items = [name for name in plural if names_items.match(words(name))]
    has_objects = any(isinstance(raw.dtype, pl.List) and raw.dtype.inner == pl.Struct for raw in log.raw.values())
    has_item_lists = any(log.columns[name].kind in ("tags", None) for name in named("item", log.columns))
    if of_items or has_objects or has_item_lists:
        raise _error(source, "nested")


def _layout_of_line(line: str) -> str | None:
    if _SVMLIGHT.match(line):
        return "svmlight"
    if _IN_METARANK_ARRAY.match(line):
        return "metarank"
    with suppress(ValueError):
        if isinstance(record := from_json(line), dict):
            record = record["_source"] if isinstance(record.get("_source"), dict) else record
            is_an_event = record.get("event") in ("item", "metadata", "user", "ranking", "interaction")
            if is_an_event and record.keys() & {"fields", "items", "ranking"}:
                return "metarank"
            if record.keys() & {"event_attributes", "query_response_hit_ids"}:
                return "ubi"
    return None


def _error(source: Place | str, layout: str) -> DataError:
    return DataError(
        f"{source} {_DESCRIPTIONS[layout]}. First run: slaterank convert --format {layout} {source} --out converted"
    )
