"""Blocks to arrays. Training, files and HTTP all pass through here, so they cannot drift apart."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slaterank.config import Config
from slaterank.features.block import Block, ColumnParser, block_of_frame
from slaterank.features.catalogue import UNLISTED, Catalogue, CodedRows, View
from slaterank.features.columns import raw_number_view, value_views
from slaterank.features.derived.counts import CountTables
from slaterank.features.derived.family import Context, Family
from slaterank.features.derived.history_matches import HistoryMatches
from slaterank.features.derived.rates import Rates
from slaterank.features.derived.relative import Feedback, RegressedWeights, Relative
from slaterank.features.derived.text_matches import TextGaps, TextMatches
from slaterank.features.kernels.reference import SMALLEST_WEIGHT
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.number import Number, UpstreamRank
from slaterank.features.layout import MISSING_NUMBER, Field, Inputs, Layout
from slaterank.features.statistics import Statistics
from slaterank.features.vocabulary import MISSING, UNKNOWN, UNSEEN
from slaterank.logs.pages import Pages

DataIssues = Counter[tuple[str, str]]  # rows per (missing | unknown | unlisted | unpriced | ..., column)
_LARGEST_FACTOR = 1e30  # of a price or a boost, so that a page's value stays finite
_FLOAT32_INTEGERS = 2**24 - 1  # that a float32 holds exactly


class Money(NamedTuple):
    amounts: dict[str, np.ndarray]  # as in `Encoded.money`
    item_hashes: np.ndarray


@dataclass
class Encoded:
    """Whole pages, ready to be scored or ranked."""

    inputs: Inputs
    lengths: np.ndarray
    money: dict[str, np.ndarray]  # as in `Config.money`. It is 0 where it is missing, and for a negative price
    boosts: np.ndarray
    item_hashes: np.ndarray
    catalogue_rows: np.ndarray
    issues: DataIssues


class Encoder:
    def __init__(
        self,
        config: Config,
        statistics: Statistics,
        features: FeatureSet,
        counts: CountTables,
        catalogue: Catalogue | None,
    ) -> None:
        self.config = config
        self.statistics = statistics
        self.features = features
        self.counts = counts
        self.catalogue = catalogue
        self.families = [family for family in _families(config, features, statistics) if family.fields]
        self.layout = Layout(config, statistics, features, [f for family in self.families for f in family.fields])
        self.value_views = value_views(config)
        self._regressed_weights = RegressedWeights(features, statistics.shown_order)
        self._views = {name: View.of(feature) for name, feature in features.declared.items()}
        self.views = [*self._views.values(), *self.value_views.values(), *(v for f in self.families for v in f.views)]
        ranged = [feature for feature in features.declared.values() if type(feature) is Number and len(feature.knots)]
        self._ranged_keys = {feature.name: feature.column.key for feature in ranged}
        self._ranges = np.array([feature.knots[[0, -1]] for feature in ranged]).reshape(-1, 2)
        parsers = (features.item, *(view.parser for view in self.views))
        self.parsers: list[ColumnParser] = list({parser.column.key: parser for parser in parsers}.values())

    def encode_pages(self, pages: Pages) -> Encoded:
        return self.encode(block_of_frame(pages.frame, pages.lengths, self.parsers))

    def encode(self, block: Block, counts: CountTables | None = None, periods: np.ndarray | None = None) -> Encoded:
        """Training passes each row's period, and `counts` that leave that period's labels out."""
        rows = CodedRows(block, self.features.item, self.catalogue)
        inputs = self.layout.blank(rows.count)
        inputs.ids[:, :1] = self.features.item.to_inputs(rows.item_hashes)
        for name, view in self._views.items():
            self._write(inputs, self.layout.declared[name], rows.compact(view))
        for at, field in enumerate(self.layout.above_keys):
            hashes = rows.compact(self._views[field.name])[:, 0]
            inputs.keys[:, at] = (hashes % _FLOAT32_INTEGERS + 1) * (hashes != 0)
        issues = self._count_issues(inputs, rows)
        _mark_missing(inputs)

        context = Context(rows, self.counts | (counts or {}), periods, self._apply_rank_prior(inputs, rows))
        derived = [column.reshape(rows.count, -1) for family in self.families for column in family.compute(context)]
        if derived:
            np.concatenate(derived, axis=1, out=inputs.dense[:, self.layout.first_derived :])
        money = self._money(rows, issues)
        boosts = self._boosts(rows)
        return Encoded(inputs, block.lengths, money, boosts, rows.item_hashes[:, 0], rows.catalogue_rows, issues)

    def money(self, pages: Pages) -> Money:
        parsers = [self.features.item, *(view.parser for view in self.value_views.values())]
        block = block_of_frame(pages.frame, pages.lengths, parsers)
        rows = CodedRows(block, self.features.item, self.catalogue)
        return Money(self._money(rows, DataIssues()), rows.item_hashes[:, 0])

    def count_outliers(self, block: Block, encoded: Encoded) -> DataIssues:
        """Per number, the rows outside its training range. Of the catalogue's, only prices are kept uncoded."""
        values = {name: block.columns.get(key) for name, key in self._ranged_keys.items()}
        if (price := self.config.columns.price) in values:
            values[price] = np.where(encoded.money["gmv"] > 0, encoded.money["gmv"], np.nan)
        table = np.full((len(values), block.rows), np.nan)
        for at, numbers in enumerate(values.values()):
            if numbers is not None:
                table[at] = numbers
        counts = ((table < self._ranges[:, :1]) | (table > self._ranges[:, 1:])).sum(axis=1)
        return DataIssues(
            {("outside", name): count for name, count in zip(values, counts.tolist(), strict=True) if count}
        )

    def catalogue_inputs(self, field: Field) -> np.ndarray:
        """One feature's inputs for every catalogue row, and a last row for unlisted items."""
        assert self.catalogue
        values = self.features.declared[field.name].to_inputs(self.catalogue.coded(self._views[field.name]))
        if field.array == "numbers":
            return np.where(np.isnan(values), np.float32(MISSING_NUMBER), values)
        return np.where(values == UNSEEN, UNKNOWN, values) if field.array == "ids" else values

    def changed(self, config: Config, statistics: Statistics | None = None) -> "Encoder":
        """For a config with the same features or fewer. Their fitted state is shared."""
        features = self.features.subset(config)
        return Encoder(config, statistics or self.statistics, features, self.counts, self.catalogue)

    def _apply_rank_prior(self, inputs: Inputs, rows: CodedRows) -> np.ndarray | None:
        """Deepen the coded ranks that the log cannot speak for, and give the reference weights."""
        prior = self.statistics.rank_prior
        field = self.layout.upstream_rank
        if prior is None or field is None:
            return self._regressed_weights(rows)
        if rows.lengths.max() <= prior.page_length:
            return None
        rank = self.features.declared[field.name]
        assert isinstance(rank, UpstreamRank)
        depths = rank.depth_of(rows[raw_number_view(field.name)])
        inputs.numbers[:, field.start] += prior.steepening(depths, rows.lengths)
        return np.maximum(prior.reference_weights(depths, rows.lengths), SMALLEST_WEIGHT)

    def _write(self, inputs: Inputs, field: Field, coded: np.ndarray) -> None:
        values = self.features.declared[field.name].to_inputs(coded)
        getattr(inputs, field.array)[:, field.start : field.start + values.shape[1]] = values

    def _count_issues(self, inputs: Inputs, rows: CodedRows) -> DataIssues:
        missing_numbers = np.isnan(inputs.numbers).sum(axis=0).tolist()
        missing_ids = (inputs.ids == MISSING).sum(axis=0).tolist()
        is_unseen = inputs.ids == UNSEEN
        any_unseen = is_unseen.any(axis=0).tolist()
        issues = DataIssues({("unknown", self.layout.item): int(is_unseen[:, 0].sum())})
        for name, field in self.layout.declared.items():
            if field.array == "numbers":
                issues["missing", name] = missing_numbers[field.start]
            elif field.array == "dense":
                issues["missing", name] = int(inputs.dense[:, field.columns.stop - 1].sum())
            else:
                issues["missing", name] = missing_ids[field.start]
                has_unseen = any(any_unseen[field.columns])
                issues["unknown", name] = int(is_unseen[:, field.columns].any(axis=1).sum()) if has_unseen else 0
        if self.catalogue:
            issues["unlisted", self.layout.item] = int((rows.catalogue_rows == UNLISTED).sum())
        return issues

    def _money(self, rows: CodedRows, issues: DataIssues) -> dict[str, np.ndarray]:
        money = {}
        for name, column in self.config.money.items():
            amounts = rows[self.value_views[column]]
            is_usable = amounts >= 0 if name == "gmv" else ~np.isnan(amounts)
            money[name] = np.where(is_usable, amounts, 0).clip(-_LARGEST_FACTOR, _LARGEST_FACTOR)
            if name in self.config.value:
                issues["unpriced" if name == "gmv" else "no amount", column] = int((~is_usable).sum())
        return money

    def _boosts(self, rows: CodedRows) -> np.ndarray:
        if not self.config.columns.boost:
            return np.ones(rows.count)
        boosts = rows[self.value_views[self.config.columns.boost]]
        return np.where(np.isnan(boosts), 1, boosts).clip(-_LARGEST_FACTOR, _LARGEST_FACTOR)


def _mark_missing(inputs: Inputs) -> None:
    inputs.numbers[np.isnan(inputs.numbers)] = MISSING_NUMBER
    inputs.ids[inputs.ids == UNSEEN] = UNKNOWN


def _families(config: Config, features: FeatureSet, statistics: Statistics) -> list[Family]:
    """In the order of their groups, since a group's inputs stand together."""
    switched_on = config.model.derived
    text = TextMatches(features, statistics)
    families: list[Family] = []
    if "matches" in switched_on:
        families += [HistoryMatches(features, statistics), text]
    if "rates" in switched_on:
        families.append(Rates(features, statistics))
    if "relative" in switched_on:
        families.append(Relative(features, statistics))
    if "relative" in switched_on and "matches" in switched_on:
        families += [TextGaps(text), Feedback(features, statistics)]
    return families
