"""Where each input stands in the encoded arrays. The encoder and the network both follow it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from slaterank.config import Config
from slaterank.features.derived.family import DerivedField
from slaterank.features.kernels import add_row_hashes
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.protocol import InputArray, InputShape
from slaterank.features.statistics import Statistics
from slaterank.logs.labels import Targets

MISSING_NUMBER = -1
PAGE_RUN = 32  # rows. A longer page counts as several, so that a grid of pages has little padding
FACTORS = "@factors"

# What a field depends on: the page alone, the item alone, or both.
Scope = Literal["page", "item", "pair"]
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


def factor_table(feature: str) -> str:
    """The name of a feature's table in the product term, and of its lookup."""
    return f"{feature}{FACTORS}"


class _RowHashes:
    """One hash per row, of some of the inputs' columns."""

    def __init__(self, columns: dict[str, list[int]]) -> None:
        rng = np.random.default_rng(0)
        self._columns = [
            (array, np.array(indexes), rng.integers(2**63, size=len(indexes)) | 1)
            for array, indexes in columns.items()
            if indexes and array != "keys"  # those only repeat the categories
        ]

    def __call__(self, inputs: Inputs) -> np.ndarray:
        hashes = np.zeros(len(inputs.ids), np.int64)
        for array, indexes, multipliers in self._columns:
            add_row_hashes(getattr(inputs, array), indexes, multipliers, hashes)
        return hashes


class Examples(NamedTuple):
    """Whole pages with their outcomes."""

    inputs: Inputs
    lengths: np.ndarray
    slots: np.ndarray
    positives: np.ndarray  # [rows, targets]
    weights: np.ndarray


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
        self.surface = self.declared.get(config.columns.surface or "")
        self.first_derived = self.sizes["dense"]
        for field in derived:
            self._add(field.group, field.name, InputShape("derived", "dense", field.size, field.size))

        # In search, rates remember which items earlier queries were about. That misleads if new ones are about others.
        rates = [field for field in self.fields if field.group == "@rates" and statistics.query_features]
        self.optional_rates = slice(rates[0].start, rates[-1].columns.stop) if rates else None

        # What a candidate is compared on with the items above it. The upstream rank is left out: in a log in that
        # order, the ranks above only repeat the slot, and on a re-ranked page they would mislead.
        compared = statistics.varying_features if "above" in config.model.derived and config.model.layers else []
        compared = [name for name in compared if name not in (self.item, config.columns.upstream_rank)]
        self.above_keys, self.above_numbers, self.above_vectors = (
            [self.declared[feature.name] for feature in features.that_are(nature) if feature.name in compared]
            for nature in ("id", "number", "vector")
        )
        self.paired = [field for field in self.above_keys if field.name in statistics.pair_effect_features]
        self.sizes["keys"] = len(self.above_keys)

        # Only under the linear mixer is an item's vector a sum, to which each group adds a term of its own.
        self.is_additive = (config.model.tokenizer, config.model.mixer) == ("group", "linear")
        self.scopes = {field: self._scope_of(field, statistics) for field in self.fields}
        self.lookups = {field.name: self._lookup_of(field) for field in self.declared.values() if field.table}
        if self.item in self.tables:  # histories need the item's embedding, even if it is no feature
            self.lookups[self.item] = Lookup(self.item, slice(0, 1), per_page=False)
        self.page_factors, self.item_factors = self._factor_fields(statistics)
        for name in (field.name for field in (*self.page_factors, *self.item_factors)):
            self.tables[factor_table(name)] = self.tables[name][0], config.model.factors
            self.lookups[factor_table(name)] = self.lookups[name]._replace(table=factor_table(name))
        histories = [field for field in self.fields if field.form == "history"]
        self._hash_page_fields = _RowHashes(self.columns_of([*self.fields_of("page"), *histories]))
        self.hash_item_fields = _RowHashes(self.columns_of(self.fields_of("item")))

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
        return [field for field in self.fields if self.scopes[field] == scope]

    def page_bounds(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Each page's first row, and each row's page. A page here is a run of rows with equal page inputs.

        It goes by the values, since a request or an explanation may give one item a page field of its own.
        """
        hashes = self._hash_page_fields(inputs)
        rows = np.arange(len(hashes))
        run_starts = rows.copy()
        run_starts[1:] *= hashes[1:] != hashes[:-1]
        opens_page = (rows - np.maximum.accumulate(run_starts)) % PAGE_RUN == 0
        return rows[opens_page], opens_page.cumsum() - 1

    def looked_up_ids(self, inputs: Inputs, first_rows: np.ndarray) -> dict[str, np.ndarray]:
        """Per lookup, [rows or pages, ids]."""
        page_ids = inputs.ids[first_rows]
        return {
            name: (page_ids if lookup.per_page else inputs.ids)[:, lookup.columns]
            for name, lookup in self.lookups.items()
        }

    def surfaces(self, inputs: Inputs) -> np.ndarray | None:
        """[rows]: the embedding row of each one's surface, if the config has that role."""
        return inputs.ids[..., self.surface.start] if self.surface else None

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

    def _scope_of(self, field: Field, statistics: Statistics) -> Scope:
        if not self.is_additive or field.is_derived or field.form == "history":
            return "pair"
        if field.name == self.item:
            return "item" if statistics.catalogue_features else "pair"  # alone, its embedding is not worth a cache
        if field.name in statistics.catalogue_features:
            return "item"
        return "pair" if field.name in statistics.varying_features else "page"

    def _factor_fields(self, statistics: Statistics) -> tuple[list[Field], list[Field]]:
        """The two sides of the product term. There is none unless both have a field."""
        model = self.config.model
        fields = [field for field in self.declared.values() if field.name in statistics.factor_features]
        of_items = {self.item, *statistics.catalogue_features, *statistics.varying_features}
        page_side = [field for field in fields if field.name not in of_items]
        item_side = [field for field in fields if field.name in of_items]
        return (page_side, item_side) if page_side and item_side and model.factors and model.residual else ([], [])

    def _lookup_of(self, field: Field) -> Lookup:
        assert field.table
        return Lookup(field.table, field.columns, field.form == "history" or self.scopes[field] == "page")

    def _add(self, group: str, name: str, shape: InputShape) -> None:
        start = self.sizes[shape.array]
        self.fields.append(Field(group, name, shape.form, shape.array, start, shape.size, shape.width, shape.table))
        self.sizes[shape.array] += shape.size
        if shape.table:
            self.tables[shape.table] = shape.table_shape
