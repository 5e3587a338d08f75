"""Where each input stands in the encoded arrays. The encoder and the network both follow it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from slaterank.config import Config
from slaterank.features.derived.family import DerivedField
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.protocol import InputArray, InputShape
from slaterank.features.statistics import Statistics
from slaterank.logs.labels import Targets

MISSING_NUMBER = -1

# How often a group's token must be computed: once for a page, once for a catalogue item, or for every row.
Scope = Literal["page", "catalogue", "row"]
SCOPES: tuple[Scope, ...] = get_args(Scope)


class Inputs(NamedTuple):
    """What the network reads, one row per item."""

    numbers: np.ndarray  # float32: from 0 to 1 between a number's knots, or MISSING_NUMBER
    ids: np.ndarray  # int32: embedding rows. The first column is always the item's, which attends over the histories
    dense: np.ndarray  # float32: vectors, then derived inputs
    keys: np.ndarray  # float32: equal where the raw categories are equal; 0 is missing

    def take(self, rows: np.ndarray | slice) -> "Inputs":
        return Inputs(*(array[rows] for array in self))

    @classmethod
    def concatenate(cls, parts: Iterable["Inputs"]) -> "Inputs":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Field:
    """One feature, or some derived inputs.

    It has `size` columns of `array` from `start`, and is embedded to `width`.
    """

    group: str
    name: str
    form: str
    array: InputArray
    start: int
    size: int
    width: int
    table: str | None = None

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.size)

    @property
    def is_derived(self) -> bool:
        return self.form == "derived"


class Lookup(NamedTuple):
    """Columns of `Inputs.ids` whose rows are gathered from an id table."""

    table: str
    columns: slice
    per_page: bool


class Layout:
    def __init__(
        self, config: Config, statistics: Statistics, features: FeatureSet, derived: Iterable[DerivedField] = ()
    ) -> None:
        self.config = config
        self.item = config.columns.item
        self.targets = Targets(config)
        self.slots = len(statistics.slot_rates)
        self.priors = statistics.priors
        self.fields: list[Field] = []
        self.sizes: Counter[str] = Counter({"ids": 1})
        self.tables: dict[str, tuple[int, int]] = {}
        for name, feature in features.declared.items():
            self._add(features.group_of[name], name, feature.shape)
        self.declared = {field.name: field for field in self.fields}
        rank = self.declared.get(config.columns.upstream_rank or "")
        self.upstream_rank = rank if rank and rank.array == "numbers" else None
        self.first_derived = self.sizes["dense"]
        for field in derived:
            self._add(field.group, field.name, InputShape("derived", "dense", field.size, field.size))

        # In search, rates remember which items earlier queries were about. That misleads if new ones are about others.
        rates = [field for field in self.fields if field.group == "@rates" and statistics.queries]
        self.optional_rates = slice(rates[0].start, rates[-1].columns.stop) if rates else None

        # What a candidate is compared on with the items above it. The upstream rank is left out: in a log in that
        # order, the ranks above only repeat the slot, and on a re-ranked page they would mislead.
        compared = statistics.varying if "above" in config.model.derived and config.model.layers else []
        compared = [name for name in compared if name not in (self.item, config.columns.upstream_rank)]
        self.above_keys, self.above_numbers, self.above_vectors = (
            [self.declared[feature.name] for feature in features.that_are(nature) if feature.name in compared]
            for nature in ("id", "number", "vector")
        )
        self.paired = [field for field in self.above_keys if field.name in statistics.paired]
        self.sizes["keys"] = len(self.above_keys)

        self.scopes = {group: self._scope_of(group, statistics) for group in self.groups}
        self.lookups = {field.name: self._lookup_of(field) for field in self.declared.values() if field.table}
        if self.item in self.tables:  # histories need the item's embedding, even if it is no feature
            self.lookups[self.item] = Lookup(self.item, slice(0, 1), per_page=False)
        histories = [field for field in self.fields if field.form == "history"]
        page_columns = self.columns_of([*self.fields_of("page"), *histories])
        self._page_columns = {array: np.array(columns) for array, columns in page_columns.items() if columns}

    @property
    def groups(self) -> dict[str, int]:
        """Each group's width, after embedding."""
        widths: Counter[str] = Counter()
        for field in self.fields:
            widths[field.group] += field.width
        return dict(widths)

    @property
    def has_relations(self) -> bool:
        return bool(self.above_keys or self.above_numbers or self.above_vectors)

    def fields_of(self, scope: Scope) -> list[Field]:
        return [field for field in self.fields if self.scopes[field.group] == scope]

    def page_bounds(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Each page's first row, and each row's page. A page here is a run of rows with equal page inputs."""
        opens_page = np.zeros(len(inputs.ids), bool)
        opens_page[0] = True
        for array, columns in self._page_columns.items():
            shared = getattr(inputs, array).take(columns, axis=1)
            opens_page[1:] |= (shared[1:] != shared[:-1]).any(axis=1)
        return np.flatnonzero(opens_page), opens_page.cumsum() - 1

    def blank(self, rows: int) -> Inputs:
        """Zeros to fill in. No array is narrower than 1, which spares ONNX the empty ones."""
        shapes = ((rows, max(1, self.sizes[name])) for name in Inputs._fields)
        return Inputs(*map(np.zeros, shapes, (np.float32, np.int32, np.float32, np.float32)))

    def columns_of(self, fields: Iterable[Field]) -> dict[str, list[int]]:
        """Per input array, every column that holds something of these fields."""
        columns: dict[str, list[int]] = {name: [] for name in Inputs._fields}
        for field in fields:
            columns[field.array] += range(field.start, field.start + field.size)
            if field in self.above_keys:
                columns["keys"].append(self.above_keys.index(field))
            if field.form == "category" and field.name == self.item:
                columns["ids"].append(0)
        return columns

    def _scope_of(self, group: str, statistics: Statistics) -> Scope:
        """Only under the linear mixer does each group add a term of its own to the item's vector."""
        model = self.config.model
        fields = [field for field in self.fields if field.group == group]
        depends_on_both = any(field.is_derived or field.form == "history" for field in fields)
        if (model.tokenizer, model.mixer) != ("group", "linear") or depends_on_both:
            return "row"
        names = {field.name for field in fields}
        of_catalogue = {*statistics.listed, self.item}
        if names <= of_catalogue and names != {self.item}:
            return "catalogue"
        return "page" if names.isdisjoint({*of_catalogue, *statistics.varying}) else "row"

    def _lookup_of(self, field: Field) -> Lookup:
        assert field.table
        return Lookup(field.table, field.columns, field.form == "history" or self.scopes[field.group] == "page")

    def _add(self, group: str, name: str, shape: InputShape) -> None:
        start = self.sizes[shape.array]
        self.fields.append(Field(group, name, shape.form, shape.array, start, shape.size, shape.width, shape.table))
        self.sizes[shape.array] += shape.size
        if shape.table:
            self.tables[shape.table] = shape.table_shape
