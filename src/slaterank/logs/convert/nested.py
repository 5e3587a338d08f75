"""A page per row, with its items nested: a list of objects, parallel lists, or delimited cells.

Which lists run parallel to the items is judged on a file's first rows, and then holds for all of them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from slaterank import limits
from slaterank.errors import BadValue, DataError, shown
from slaterank.io.cells import split_joined, split_list, to_id
from slaterank.io.formats.raw import RawBatch
from slaterank.io.notation import Notation, to_number
from slaterank.io.reading import Split, read_raw
from slaterank.io.storage import Place
from slaterank.logs.convert.tables import Record, RowNumber, moment
from slaterank.logs.guess.features import NAMES_A_HISTORY
from slaterank.logs.guess.labels import names_a_label
from slaterank.logs.guess.roles import named
from slaterank.logs.guess.sample import words

_ITEM_LISTS = re.compile(
    r"(shown_)?(items?|products?|skus?|docs?|results?|hits|impressions?|candidates?|listings?|slate)(_?ids?)?(_list)?"
)
_WITH_LABEL = re.compile(r"(.+)[-:](\d)")  # as in MIND's N123-1
_JUDGED_ROWS = 1_000
_ROLE_COLUMNS = {"page": "page_id", "item": "item_id", "position": "position", "user": "user_id", "time": "time"}


def read(file: Place) -> Iterator[Record]:
    layout = None
    for batch in read_raw(Split(file), lambda name: True, lambda header: any(map(_ITEM_LISTS.fullmatch, header))):
        columns = [series.to_list() for series in batch.columns.values()]
        rows = [dict(zip(batch.columns, cells, strict=True)) for cells in zip(*columns, strict=True)]
        try:
            layout = layout or _Layout.of(rows[:_JUDGED_ROWS], batch)
        except BadValue as error:
            raise DataError(f"{file}: a cell {error}.") from None
        for at, row in enumerate(rows):
            try:
                yield from layout.records(row, batch.where(at), RowNumber(batch.start + at + 1))
            except BadValue as error:
                raise DataError(f"{batch.where(at)}: a cell {error}.") from None


@dataclass
class _Layout:
    items: str
    parallel: list[str]
    id_lists: list[str]  # such as the clicked ids, which become labels
    has_label_suffix: bool

    @classmethod
    def of(cls, rows: list[dict[str, Any]], batch: RawBatch) -> "_Layout":
        names = list(batch.columns)
        entries_of = {name: [entry for row in rows for entry in _entries(row[name], quiet=True)] for name in names}
        of_objects = [name for name in names if any(isinstance(entry, dict) for entry in entries_of[name])]
        by_name = [name for name in names if _ITEM_LISTS.fullmatch(words(name))]
        if not (candidates := [*(name for name in by_name if name in of_objects), *by_name, *of_objects]):
            raise DataError(
                f"{batch.origin}: no column holds the items. The file needs a header that calls it `items`."
            )
        item_lists = [_entries(row[candidates[0]]) for row in rows]
        layout = cls(candidates[0], [], [], False)
        layout.has_label_suffix = all(_has_label_suffix(entry) for entries in item_lists for entry in entries)
        for name in (name for name in names if name != layout.items):
            lists = [_entries(row[name], quiet=True) for row in rows]
            pairs = [(entries, items) for entries, items in zip(lists, item_lists, strict=True) if entries]
            telling = [(entries, items) for entries, items in pairs if len(items) > 1]
            is_parallel = sum(len(entries) == len(items) for entries, items in telling) > len(telling) / 2
            is_label = names_a_label(_label_name(name))
            if is_parallel and (is_label or not NAMES_A_HISTORY.search(words(name))) and not _is_sentence(name, rows):
                layout.parallel.append(name)
            elif is_label and all(set(map(_item_id, ids)) <= set(map(_item_id, items)) for ids, items in pairs):
                layout.id_lists.append(name)
        if layout.id_lists or any(names_a_label(_singular(name)) for name in layout.parallel):
            layout.has_label_suffix = False
        return layout

    def records(self, row: dict[str, Any], where: str, default_page: RowNumber) -> Iterator[Record]:
        entries = _entries(row.get(self.items))
        if len(entries) > limits.PAGE_ITEMS:
            raise DataError(f"{where}: the page has {len(entries):,} items, over the limit of {limits.PAGE_ITEMS:,}.")
        lists = {name: _entries(row.get(name)) or [None] * len(entries) for name in self.parallel}
        for name, values in lists.items():
            if len(values) != len(entries):
                raise DataError(
                    f"{where}, column '{name}': {shown(row[name])} has {len(values)} entries for {len(entries)}"
                    " items. Give each item one."
                )
        chosen = {_label_name(name): set(map(_item_id, _entries(row.get(name)))) for name in self.id_lists}
        nested = (self.items, *self.parallel, *self.id_lists)
        of_page = {name: value for name, value in row.items() if name not in nested}
        page = _with_role_names(of_page, ("page", "user", "time"))
        page |= {"time": moment(page["time"], where)} if "time" in page else {}
        for at, entry in enumerate(entries):
            item_fields = self._item(entry)
            item_fields |= {_singular(name): _typed(name, values[at]) for name, values in lists.items()}
            item_fields = _with_role_names(item_fields, ("position",))
            labels = {name: int(to_id(item_fields.get("item_id")) in ids) for name, ids in chosen.items()}
            defaults = {"page_id": default_page, "item_id": None, "position": at + 1}
            yield Record("shown", defaults | page | item_fields | labels, where)

    def _item(self, entry: Any) -> dict[str, Any]:
        if isinstance(entry, dict):
            fields = _with_role_names(entry, ("item",))
            id_name = "item_id" if "item_id" in fields else "id"
            return {"item_id" if name == id_name else name: value for name, value in fields.items()}
        parts = _WITH_LABEL.fullmatch(entry) if self.has_label_suffix and isinstance(entry, str) else None
        return {"item_id": parts[1], "click": int(parts[2])} if parts else {"item_id": entry}


def _entries(cell: Any, quiet: bool = False) -> list[Any]:
    try:
        entries = split_list(cell) or []
    except BadValue:
        if not quiet:
            raise
        return []
    is_one_text = len(entries) == 1 and isinstance(cell, str) and entries[0] == cell.strip()
    return next(split_joined(cell), entries) if is_one_text else entries


def _has_label_suffix(entry: Any) -> bool:
    return isinstance(entry, str) and bool(_WITH_LABEL.fullmatch(entry)) and entry[-1] in "01"


def _is_sentence(name: str, rows: list[dict[str, Any]]) -> bool:
    """A query or a time can have as many words as a short page has items."""
    is_named = named("time", [name]) or re.search("query|keyword|search", words(name))
    return bool(is_named) and isinstance(rows[0][name], str)


def _item_id(entry: Any) -> str | None:
    return to_id(
        _with_role_names(entry, ("item",)).get("item_id", entry.get("id")) if isinstance(entry, dict) else entry
    )


def _typed(name: str, value: Any) -> Any:
    """Entries of a delimited cell are text. Labels and positions among them become numbers."""
    is_number = isinstance(value, str) and (names_a_label(_singular(name)) or named("position", [_singular(name)]))
    return to_number(value, Notation()) if is_number else value


def _with_role_names(values: dict[str, Any], roles: tuple[str, ...]) -> dict[str, Any]:
    """`query` names a page only as an id, so it keeps its name."""
    found = ((role, [name for name in named(role, values) if words(name) != "query"]) for role in roles)
    renamed = {names[0]: _ROLE_COLUMNS[role] for role, names in found if names}
    return {renamed.get(name, name): value for name, value in values.items()}


def _singular(name: str) -> str:
    return re.sub(r"ies$", "y", name) if name.endswith("ies") else re.sub(r"(?<![su])s$|_list$", "", name)


def _label_name(name: str) -> str:
    return _singular(re.sub(r"_(items?|products?|docs?)?_?(ids?|list)?$", "", name))
