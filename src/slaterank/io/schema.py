"""Which columns each job reads, and as what."""

from dataclasses import dataclass, field
from typing import Literal

from slaterank.config import Config, Kind

Type = Literal["raw", "id", "number", "time", "label", "tags", "history", "vector"]


@dataclass(frozen=True)
class Column:
    """A user's column read as one type. The same name may be read as two."""

    type: Type
    name: str
    optional: bool = field(default=False, compare=False)  # the source may lack the column
    filled: bool = field(default=False, compare=False)  # no value may be missing
    size: int | None = field(default=None, compare=False)  # a vector's length, or how many ids of a list are used

    @property
    def key(self) -> str:
        """Its name inside the library, which Polars cannot take for a pattern."""
        return f"{self.type}:{self.name}"


def feature_type(kind: Kind) -> Type:
    return "id" if kind == "category" else kind


def key_columns(config: Config) -> list[Column]:
    return [Column("id", config.columns.page, filled=True), Column("id", config.columns.item, filled=True)]


def echo_columns(config: Config) -> list[Column]:
    """The page and item ids as they came in, to be handed back."""
    return [Column("raw", config.columns.page), Column("raw", config.columns.item)]


def feature_columns(config: Config, widths: dict[str, int]) -> list[Column]:
    return [
        Column(feature_type(spec.kind), name, size=widths.get(name) if spec.kind == "vector" else spec.max_length)
        for name, spec in config.features.items()
    ]


def order_columns(config: Config) -> list[Column]:
    return [Column("number", config.columns.position, filled=True)] if config.columns.position else []


def outcome_columns(config: Config) -> list[Column]:
    weight = [Column("label", config.columns.weight, filled=True)] if config.columns.weight else []
    return [Column("label", label, filled=True) for label in config.labels] + weight


def value_columns(config: Config) -> list[Column]:
    """What building a page needs besides the features."""
    price = config.columns.price if "gmv" in config.value else None
    numbers = [Column("number", name) for name in (price, config.columns.boost) if name]
    return numbers + [Column("id", rule.column) for rule in config.rank.rules]


def merge(columns: list[Column]) -> list[Column]:
    """Each column once, under the strictest of its demands."""
    merged: dict[Column, Column] = {}
    for new in columns:
        old = merged.get(new, new)
        size = max(old.size or 0, new.size or 0) or None
        merged[new] = Column(new.type, new.name, old.optional and new.optional, old.filled or new.filled, size)
    return list(merged.values())
