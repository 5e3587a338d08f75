"""A user's column, and the type that it is read as."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import polars as pl

from slaterank.io.notation import Notation


class StandIn(NamedTuple):
    """The column that is read where a table lacks the wanted one, `unless` it has that third."""

    name: str
    unless: str


@dataclass(frozen=True)
class Column:
    """One name may be read as two types, such as a price that is both a number and a rule's column."""

    type: str
    name: str
    cast: "Cast" = field(compare=False)
    optional: bool = field(default=False, compare=False)  # the source may lack the column
    filled: bool = field(default=False, compare=False)  # no value may be missing
    size: int | None = field(default=None, compare=False)  # a vector's length, or how many ids of a list are kept
    stand_in: StandIn | None = field(default=None, compare=False)
    may_be_number: bool = field(default=False, compare=False)  # nobody has declared what it holds

    @cached_property
    def key(self) -> str:
        """Its name inside the library, which Polars cannot take for a pattern."""
        return f"{self.type}:{self.name}"


Cast = Callable[[pl.Series, Column, Notation], pl.Series]


def merge_columns(columns: Iterable[Column]) -> list[Column]:
    """Each column once, under the strictest of its demands."""
    merged: dict[Column, Column] = {}
    for new in columns:
        old = merged.get(new, new)
        size = max(old.size or 0, new.size or 0) or None
        merged[new] = replace(
            old,
            optional=old.optional and new.optional,
            filled=old.filled or new.filled,
            size=size,
            stand_in=old.stand_in or new.stand_in,
        )
    return list(merged.values())
