"""Blocks to arrays. Training, files and HTTP all pass through here, so they cannot drift apart."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import polars as pl

from slaterank.config import Config
from slaterank.features.block import Block, Ids, from_frame
from slaterank.features.coding import ENTRY, KEY, code_ids, code_number, code_vector
from slaterank.features.layout import Inputs, Layout, Statistics
from slaterank.features.matches import History
from slaterank.features.rates import Entries, rate_inputs
from slaterank.features.relative import page_ranks
from slaterank.features.vocabulary import UNKNOWN, Vocabulary
from slaterank.io.schema import Column, feature_columns, merge, value_columns
from slaterank.logs.catalogue import item_columns

_LARGEST_FACTOR = 1e30  # of a price or a boost, so that a page's value stays finite


@dataclass
class Encoded:
    """Whole pages, ready to be scored or ranked."""

    inputs: Inputs
    lengths: np.ndarray
    value_weights: np.ndarray  # [rows, labels]: a slot's value is this, dotted with the probabilities
    rule_keys: np.ndarray  # [rows, rules]; 0 is missing
    gaps: Counter[tuple[str, str]]  # rows per (missing | unknown | unlisted | unpriced, column)


class Encoder:
    def __init__(
        self,
        config: Config,
        statistics: Statistics,
        vocabularies: dict[str, Vocabulary],
        catalogue: pl.DataFrame | None,
    ) -> None:
        self.config, self.statistics, self.vocabularies, self.catalogue = config, statistics, vocabularies, catalogue
        self.layout = Layout(config, statistics, {name: known.table_size for name, known in vocabularies.items()})
        self.features = {column.name: column for column in feature_columns(config, statistics.widths)}
        self.item = Column("id", config.columns.item)
        self.columns = merge([self.item, *self.features.values(), *value_columns(config)])
        self._specs = config.features
        self._knots = {name: np.array(knots) for name, knots in statistics.knots.items()}
        self._centres = {name: np.array(centre, np.float32) for name, centre in statistics.centres.items()}
        self._catalogue_rows: dict[str, int] = {}
        self._listed: dict[tuple[str, bool], np.ndarray] = {}
        if catalogue is not None:
            self._code_catalogue(catalogue)
        self._matched_numbers = [name for name in self.layout.matched if self._specs[name].kind == "number"]
        self._listed_numbers = np.array([self._listed[self.features[n].key, False] for n in self._matched_numbers])

    def encode(self, block: Block, tallies: dict[str, np.ndarray] | None = None) -> Encoded:
        """Training passes `tallies`, per rated column and row, that leave out the row's own label."""
        layout, listed = self.layout, self._find(block.ids[self.item.key])[:, 0]
        coded = {name: self._gather(block, listed, column) for name, column in self.features.items()}
        if layout.item not in coded:
            coded[layout.item] = self._code(block, self.item)
        inputs, gaps = self._declared(coded, block.rows)
        derived = []
        for name in layout.histories if "matches" in self.config.model.derived else []:
            derived += self._matches(self._history(block, name, coded[name]), coded)
        for name in layout.rated:
            seen = tallies[name] if tallies else self.vocabularies[name].tallies[coded[name][:, 0, ENTRY]]
            derived.append(rate_inputs(seen, np.array(self.statistics.priors)))
        if layout.relative:
            derived.append(page_ranks(np.stack([coded[name] for name in layout.relative], axis=1), block.lengths))
        if derived:
            inputs.dense[:, layout.first_derived :] = np.column_stack(derived)
        if self.catalogue is not None:
            gaps["unlisted", layout.item] = int((listed < 0).sum())
        rule_keys = np.zeros((block.rows, len(self.config.rank.rules)), np.int32)
        for at, rule in enumerate(self.config.rank.rules):
            rule_keys[:, at] = self._gather(block, listed, Column("id", rule.column), raw=True)[:, 0, KEY]
            gaps["missing", rule.column] = int(np.count_nonzero(rule_keys[:, at] == 0))
        return Encoded(inputs, block.lengths, self._worth(block, listed, gaps), rule_keys, gaps)

    def entries(self, block: Block) -> Entries:
        listed = self._find(block.ids[self.item.key])[:, 0]
        return {name: self._gather(block, listed, Column("id", name))[:, 0, ENTRY] for name in self.layout.rated}

    def _declared(self, coded: dict[str, np.ndarray], rows: int) -> tuple[Inputs, Counter[tuple[str, str]]]:
        layout, inputs = self.layout, self.layout.blank(rows)
        gaps: Counter[tuple[str, str]] = Counter()
        items = coded[layout.item][:, 0, ENTRY]
        inputs.ids[:, 0] = self.vocabularies[layout.item].rows[items]
        gaps["unknown", layout.item] = int(np.count_nonzero(items == UNKNOWN))
        for field in layout.fields[: len(self.features)]:
            values = coded[field.name]
            if field.table:
                entries = values[..., ENTRY]
                rows_of = self.vocabularies[field.table].rows
                inputs.ids[:, field.start : field.start + entries.shape[1]] = rows_of[entries]
                gaps["unknown", field.name] = int(np.count_nonzero((entries == UNKNOWN).any(axis=1)))
                missing = entries[:, 0] == 0
            elif field.form == "vector":
                inputs.dense[:, field.columns], missing = values, values[:, -1]
            else:
                inputs.numbers[:, field.start], missing = values, np.isnan(values)
            gaps["missing", field.name] = int(np.count_nonzero(missing))
        inputs.numbers[np.isnan(inputs.numbers)] = -1
        for at, name in enumerate(layout.above_keys):
            keys = coded[name][:, 0, KEY]
            inputs.keys[:, at] = (keys % 0xFFFFFF + 1) * (keys > 0)  # as many bits as a float32 holds exactly
        return inputs, gaps

    def _worth(self, block: Block, listed: np.ndarray, gaps: Counter[tuple[str, str]]) -> np.ndarray:
        roles, value = self.config.columns, self.config.value
        value_weights = np.tile([value.get(label, 0.0) for label in self.config.labels], (block.rows, 1))
        if roles.price and "gmv" in value:
            price = self._gather(block, listed, Column("number", roles.price), raw=True)
            gaps["unpriced", roles.price] = int((~(price >= 0)).sum())
            value_weights[:, -1] += value["gmv"] * np.where(price >= 0, price, 0).clip(0, _LARGEST_FACTOR)
        if roles.boost:
            boost = self._gather(block, listed, Column("number", roles.boost), raw=True)
            value_weights *= np.where(np.isnan(boost), 1, boost).clip(-_LARGEST_FACTOR, _LARGEST_FACTOR)[:, None]
        return value_weights

    def _matches(self, history: History, coded: dict[str, np.ndarray]) -> list[np.ndarray]:
        columns, gaps = history.own(coded[self.layout.item][:, 0, KEY]), {}
        if numbers := self._matched_numbers:  # all at once, since there may be hundreds
            found = history.gaps(np.array([coded[name] for name in numbers]), self._listed_numbers)
            gaps = dict(zip(numbers, found, strict=True))
        for name in self.layout.matched:
            catalogue = self._listed[self.features[name].key, False]
            columns += [gaps[name]] if name in gaps else history.match(self._specs[name].kind, coded[name], catalogue)
        return columns

    def _history(self, block: Block, name: str, coded: np.ndarray) -> History:
        ids = block.ids.get(self.features[name].key) or _no_ids(block.rows)
        changes = np.append(True, (ids.codes[1:] != ids.codes[:-1]).any(axis=1))
        listed = self._find(Ids(ids.values, ids.codes[changes], ids.given[changes]))
        return History(coded[changes, :, KEY], listed, changes.cumsum() - 1)

    def _find(self, items: Ids) -> np.ndarray:
        """Catalogue rows. -1 is the last, where everything is missing."""
        return np.array([-1, *(self._catalogue_rows.get(text, -1) for text in items.values)])[items.codes]

    def _gather(self, block: Block, listed: np.ndarray, column: Column, raw: bool = False) -> np.ndarray:
        """The block's value where it has one, else the catalogue's."""
        if (stored := self._listed.get((column.key, raw))) is None:
            return self._code(block, column, raw)
        values = stored.take(listed, axis=0)
        if column.key in block.ids:
            own, given = self._code(block, column, raw), block.ids[column.key].given
            length = max(own.shape[1], values.shape[1])
            own, values = (np.pad(ids, ((0, 0), (0, length - ids.shape[1]), (0, 0))) for ids in (own, values))
            values[given] = own[given]
        elif column.key in block.floats:
            given = ~np.isnan(block.floats[column.key]).reshape(len(values), -1).all(axis=1)
            values[given] = self._code(block, column, raw)[given]
        return values

    def _code(self, block: Block, column: Column, raw: bool = False) -> np.ndarray:
        """`raw` serves prices, boosts and rules, which take no statistics."""
        name, values = column.name, block.floats.get(column.key)
        if column.type == "number":
            values = np.full(block.rows, np.nan) if values is None else values
            return values if raw else code_number(values, self._knots[name])
        if column.type == "vector":
            centre = self._centres[name]
            if values is None or not len(centre):
                values = np.full((block.rows, len(centre)), np.nan, np.float32)
            return code_vector(values, centre, self.statistics.scales[name])
        vocabulary = None if raw else self.vocabularies[self.layout.item if column.type == "history" else name]
        return code_ids(block.ids.get(column.key) or _no_ids(block.rows), vocabulary)

    def _code_catalogue(self, catalogue: pl.DataFrame) -> None:
        self._catalogue_rows = {text: row for row, text in enumerate(catalogue.to_series(0).to_list())}
        padded = pl.concat([catalogue, catalogue.clear(1)])
        block = from_frame(padded, np.array([len(padded)]), merge(item_columns(self.config, self.statistics.widths)))
        for columns, raw in ((list(self.features.values()), False), (value_columns(self.config), True)):
            for column in columns:
                if column.key in catalogue.columns[1:]:
                    self._listed[column.key, raw] = self._code(block, column, raw)


def _no_ids(rows: int) -> Ids:
    return Ids([], np.zeros((rows, 1), np.int32), np.zeros(rows, bool))
