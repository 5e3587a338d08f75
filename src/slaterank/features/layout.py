"""Where each input stands in the encoded arrays. The encoder and the network both follow it."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from slaterank.config import Config, Feature

Form = Literal["piecewise", "linear", "bucket", "category", "tags", "history", "vector", "derived"]
OWN_MATCHES = ("length", "whether", "count", "recency")
MATCHES = {
    "category": ("any", "share"),
    "tags": ("any", "share"),
    "vector": ("mean", "max", "last"),
    "number": ("gap",),
}


class Inputs(NamedTuple):
    """What the network reads, one row per item."""

    numbers: np.ndarray  # float32: from 0 to 1 between a number's knots; -1 is missing
    ids: np.ndarray  # int32: embedding rows; 0 is missing or padding
    dense: np.ndarray  # float32: vectors and derived inputs
    keys: np.ndarray  # float32: equal where raw categories are equal; 0 is missing

    def take(self, rows: np.ndarray | slice) -> "Inputs":
        return Inputs(*(array[rows] for array in self))


class Statistics(BaseModel):
    """What training learned about the columns, vocabularies aside."""

    knots: dict[str, list[float]] = {}
    centres: dict[str, list[float]] = {}
    scales: dict[str, float] = {}
    varying: list[str] = []  # features that differ within a page
    listed: list[str] = []  # features that the catalogue supplies
    priors: list[float] = []  # each label's rate
    slot_rates: list[list[float]] = []  # [slots, labels]
    order_leaks: bool = False  # the row order gave the label away, so it is ignored in scoring too
    half_life: float = 0  # days
    last_day: int | None = None  # that the rates have counted

    @property
    def widths(self) -> dict[str, int]:
        return {name: len(centre) for name, centre in self.centres.items()}


@dataclass(frozen=True)
class Field:
    """One feature, or the inputs derived from one. It reads `size` columns from `start`, and yields `width`."""

    group: str
    name: str
    form: Form
    start: int
    size: int
    width: int
    table: str | None = None

    @property
    def array(self) -> str:
        return _array(self.form)

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.size)


def _array(form: Form) -> str:
    if form in ("piecewise", "linear", "bucket"):
        return "numbers"
    return "dense" if form in ("vector", "derived") else "ids"


def id_specs(config: Config) -> dict[str, Feature]:
    """The columns that have a vocabulary. Histories share the item's."""
    features = config.features
    histories = [spec for spec in features.values() if spec.kind == "history"]
    item = histories[0] if histories else Feature(kind="category")
    return {config.columns.item: item} | {n: s for n, s in features.items() if s.kind in ("category", "tags")}


class Layout:
    def __init__(self, config: Config, statistics: Statistics, table_sizes: dict[str, int]) -> None:
        self.config, self.slots, self.item = config, len(statistics.slot_rates), config.columns.item
        self.fields: list[Field] = []
        self.sizes = Counter({"ids": 1})  # the first id is always the item's, which attends over the histories
        features, derived, specs = config.features, config.model.derived, id_specs(config)
        self.histories = [name for name, spec in features.items() if spec.kind == "history"]
        varying = [name for name in features if name in statistics.varying]
        for group, members in config.groups.items():
            for name, spec in members.items():
                self._add_feature(group, name, spec, statistics.widths.get(name, 0), specs[self.item].dim)
        self.tables = {
            field.table: (table_sizes[field.table], specs[field.table].dim) for field in self.fields if field.table
        }
        self.first_derived = self.sizes["dense"]

        self.matched = [name for name in features if name in statistics.listed]
        for history in self.histories if "matches" in derived else []:
            self._add("@matches", history, "derived", len(OWN_MATCHES))
            for name in self.matched:
                self._add("@matches", f"{history}: {name}", "derived", len(MATCHES[features[name].kind]))
        self.rated = [name for name, spec in specs.items() if spec.kind != "tags" and "rates" in derived]
        for name in self.rated:
            self._add("@rates", name, "derived", 1 + len(config.labels))
        self.relative = [name for name in varying if features[name].kind == "number" and "relative" in derived]
        for name in self.relative:
            self._add("@relative", name, "derived", 1)

        compared = varying if "above" in derived and config.model.layers else []
        declared = [field for field in self.fields if field.name in compared and field.form != "derived"]
        self.above_keys = [field.name for field in declared if field.form == "category" and field.name != self.item]
        self.above_numbers = [field for field in declared if field.array == "numbers"]
        self.above_vectors = [field for field in declared if field.form == "vector"]
        self.sizes["keys"] = len(self.above_keys)

    @property
    def groups(self) -> dict[str, int]:
        """Each group's width, after embedding."""
        widths: Counter[str] = Counter()
        for field in self.fields:
            widths[field.group] += field.width
        return dict(widths)

    def blank(self, rows: int) -> Inputs:
        """Zeros to fill in. No array is narrower than 1, which spares ONNX the empty ones."""
        shapes = ((rows, max(1, self.sizes[name])) for name in Inputs._fields)
        return Inputs(*map(np.zeros, shapes, (np.float32, np.int32, np.float32, np.float32)))

    def _add_feature(self, group: str, name: str, spec: Feature, length: int, item_dim: int) -> None:
        match spec.kind:
            case "number":
                width = {"piecewise": spec.bins + 1, "linear": 2, "bucket": spec.dim}[spec.encoding]
                self._add(group, name, spec.encoding, 1, width)
            case "category":
                self._add(group, name, "category", 1, spec.dim, name)
            case "tags":
                self._add(group, name, "tags", spec.max_length, spec.dim, name)
            case "history":
                self._add(group, name, "history", spec.max_length, 2 * item_dim, self.item)
            case "vector":
                self._add(group, name, "vector", length + 1)

    def _add(self, group: str, name: str, form: Form, size: int, width: int = 0, table: str | None = None) -> None:
        self.fields.append(Field(group, name, form, self.sizes[_array(form)], size, width or size, table))
        self.sizes[_array(form)] += size
