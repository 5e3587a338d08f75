"""Finding the values that rules and their conditions name, and that nothing has. Such a rule is silently off."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import islice
from typing import Any

import polars as pl

from slaterank.decoding.rules.matching import Selector, as_number
from slaterank.errors import BadValue, shown
from slaterank.features.columns import RuleColumn
from slaterank.features.encoder import Encoder
from slaterank.features.kinds.category import Category
from slaterank.model.terms import RuleBook

_MOST_VALUES = 200_000  # of a column, that are looked at
_OFFERED_FROM = 5_000  # values, among which the nearest is sought
_FLAGS = {"0", "1"}  # a flag that no item has today is usual
_LISTED = 3  # unmatched values in one sentence


@dataclass
class _Watched:
    """One column."""

    parser: RuleColumn
    unmatched: set[str] = field(default_factory=set)
    has_range: bool = False
    seen: set[str] = field(default_factory=set)  # the first few
    unreadable: set[str] = field(default_factory=set)  # by a range


class RuleWatch:
    def __init__(self, book: RuleBook) -> None:
        self._columns: dict[str, _Watched] = {}
        selectors = [(bound.rule.column, bound.selector) for bound in book.rules if bound.selector]
        selectors += [entry for condition in book.conditions for entry in condition.selectors.items()]
        for name, selector in selectors:
            self._watch(self._columns.setdefault(name, _Watched(RuleColumn(book.config, name))), selector)

    @property
    def columns(self) -> list[str]:
        """Those that are still worth a look."""
        return [name for name, watched in self._columns.items() if watched.unmatched or watched.has_range]

    @property
    def unmatched_count(self) -> int:
        return sum(len(watched.unmatched) for watched in self._columns.values() if watched.seen)

    def unmatched(self, name: str) -> list[str]:
        return list(self._columns[name].unmatched) if name in self._columns else []

    def see(self, name: str, texts: Iterable[str]) -> None:
        """`texts` are spelled as rules compare them."""
        watched = self._columns[name]
        texts = set(texts)
        if texts and texts <= _FLAGS:
            texts = set(_FLAGS)
        # No set is changed in place, since another thread may be reading it.
        if not watched.unmatched.isdisjoint(texts):
            watched.unmatched = watched.unmatched - texts
        if len(watched.seen) < _OFFERED_FROM and not texts <= watched.seen:
            if watched.has_range:
                unreadable = {text for text in texts - watched.seen if as_number(text) is None}
                watched.unreadable = watched.unreadable | unreadable
            watched.seen = watched.seen | set(islice(texts, _OFFERED_FROM))

    def see_values(self, name: str, values: Iterable[Any]) -> None:
        texts: list[str] = []
        for value in values:
            try:
                texts += self._columns[name].parser.parse(value) or ()
            except BadValue:
                continue
        self.see(name, texts)

    def see_frame(self, frame: pl.DataFrame) -> None:
        """Of a file that was read with the rules' columns."""
        for name in self.columns:
            if (cells := frame.get_column(self._columns[name].parser.column.key, default=None)) is not None:
                self.see(name, cells.explode().drop_nulls().unique().to_list())

    def see_model(self, encoder: Encoder) -> None:
        for name in self.columns:
            feature = encoder.features.all.get(name)
            sources = []
            if catalogue := encoder.catalogue:
                key = catalogue.item_key if name == encoder.config.columns.item else catalogue.key_of(name)
                sources += [catalogue.column(key)] if key else []
            if isinstance(feature, Category) and feature.spec.kind != "text":
                sources.append(feature.vocabulary.table["id"].combine_chunks())
            for array in sources:
                values = pl.Series(array.flatten() if hasattr(array, "offsets") else array).unique()
                if len(values) > _MOST_VALUES:
                    wanted = values.cast(pl.String).is_in(self.unmatched(name))
                    values = pl.concat([values.head(_OFFERED_FROM), values.filter(wanted)])
                self.see_values(name, values.to_list())

    def sentences(self, of_unseen_columns: bool = True) -> list[str]:
        found = []
        for name, watched in self._columns.items():
            if watched.unreadable:
                example = shown(min(watched.unreadable))
                examples = f"{len(watched.unreadable):,} of its values are no numbers, such as {example}"
                found.append(f"A rule has a range on '{name}', but {examples}. No range holds those.")
            if watched.unmatched and watched.seen:
                found.append(_mismatch(name, watched))
            elif not watched.seen and of_unseen_columns:
                found.append(f"Nothing has had a value in '{name}' so far, which a rule names.")
        return found

    @staticmethod
    def _watch(column: _Watched, selector: Selector) -> None:
        column.has_range |= selector.is_range
        column.unmatched |= {text for text in selector.wanted if text is not None}


def _mismatch(name: str, column: _Watched) -> str:
    unmatched = sorted(column.unmatched)
    listed = ", ".join(map(shown, unmatched[:_LISTED]))
    more = f" and {len(unmatched) - _LISTED:,} more" if len(unmatched) > _LISTED else ""
    sentence = f"Nothing has {listed}{more} in '{name}', which a rule names."
    for text in sorted(column.seen):
        if not column.unmatched.isdisjoint(piece.strip() for piece in text.replace(";", ",").split(",")):
            remedy = "If it is a list, separate its entries by |, or declare the column as tags."
            return f"{sentence} {shown(text)} is one value. {remedy}"
    (close,) = get_close_matches(unmatched[0][:200], column.seen, n=1, cutoff=0)
    return f"{sentence} The nearest value is {shown(close)}."
