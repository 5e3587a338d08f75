"""Blocks to arrays. Training, files and HTTP all pass through here, so they cannot drift apart."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from slaterank.config import Config
from slaterank.features.block import Block, ColumnParser, block_of_frame
from slaterank.features.catalogue import UNLISTED, Catalogue, CodedRows, View
from slaterank.features.columns import raw_number_view, value_views
from slaterank.features.derived.cooccurrence import Cooccurrence
from slaterank.features.derived.counts import CountTables
from slaterank.features.derived.family import Context, CooccurrenceSources, Family
from slaterank.features.derived.history_matches import HistoryMatches
from slaterank.features.derived.rates import Rates
from slaterank.features.derived.relative import Feedback, Relative
from slaterank.features.derived.text_matches import TextGaps, TextMatches
from slaterank.features.derived.vector_pairs import VectorPairs
from slaterank.features.kernels.reference import SMALLEST_WEIGHT
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.number import UpstreamRank
from slaterank.features.layout import MISSING_NUMBER, Field, Inputs, Layout
from slaterank.features.numbers import NumberRows, Numbers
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
    given_numbers: np.ndarray  # as in `NumberRows`
    money_issues: DataIssues
    count_input_issues: Callable[[], DataIssues]

    @cached_property
    def issues(self) -> DataIssues:
        """They are counted when they are first asked for, which a server does after it has answered."""
        issues = self.count_input_issues()
        issues.update(self.money_issues)
        return issues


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
        self._numbers = Numbers(features)
        self._views = {name: View.of(feature) for name, feature in features.declared.items()}
        self.views = [*self._views.values(), *self.value_views.values(), *(v for f in self.families for v in f.views)]
        self._other_fields = [field for field in self.layout.declared.values() if field.array != "numbers"]
        self._key_views = [self._views[field.name] for field in self.layout.above_keys]
        self._money_columns = config.money
        self._valued_money = config.value.keys() & config.money.keys()
        parsers = (features.item, *(view.parser for view in self.views))
        self.parsers: list[ColumnParser] = list({parser.column.key: parser for parser in parsers}.values())

    def encode_pages(self, pages: Pages) -> Encoded:
        return self.encode(block_of_frame(pages.frame, pages.lengths, self.parsers))

    def encode(
        self,
        block: Block,
        counts: CountTables | None = None,
        periods: np.ndarray | None = None,
        cooccurrence: CooccurrenceSources = (),
    ) -> Encoded:
        """Training passes each row's period, and `counts` and `cooccurrence` that leave the row's own label out."""
        rows = CodedRows(block, self.features.item, self.catalogue)
        inputs = self.layout.blank(rows.count)
        inputs.ids[:, :1] = self.features.item.to_inputs(rows.item_hashes)
        for field in self._other_fields:
            values = self.features.declared[field.name].to_inputs(rows.compact(self._views[field.name]))
            getattr(inputs, field.array)[:, field.start : field.start + values.shape[1]] = values
        for at, view in enumerate(self._key_views):
            hashes = rows.compact(view)[:, 0]
            inputs.keys[:, at] = (hashes % _FLOAT32_INTEGERS + 1) * (hashes != 0)
        is_unseen = inputs.ids == UNSEEN
        inputs.ids[is_unseen] = UNKNOWN
        numbers = self._numbers.of(rows)
        inputs.numbers[:, : len(numbers.coded)] = np.fmax(numbers.coded, MISSING_NUMBER).T

        reference = self._apply_rank_prior(inputs, rows, numbers)
        context = Context(rows, numbers.coded, self.counts | (counts or {}), periods, reference, cooccurrence)
        derived = [column.reshape(rows.count, -1) for family in self.families for column in family.compute(context)]
        if derived:
            np.concatenate(derived, axis=1, out=inputs.dense[:, self.layout.first_derived :])
        money_issues = DataIssues()
        return Encoded(
            inputs=inputs,
            lengths=block.lengths,
            money=self._money(rows, money_issues),
            boosts=self._boosts(rows),
            item_hashes=rows.item_hashes[:, 0],
            catalogue_rows=rows.catalogue_rows,
            given_numbers=numbers.given,
            money_issues=money_issues,
            count_input_issues=partial(self._count_issues, inputs, numbers.coded, is_unseen, rows.catalogue_rows),
        )

    def encode_money(self, block: Block) -> Encoded:
        """With blank inputs."""
        rows = CodedRows(block, self.features.item, self.catalogue)
        issues = DataIssues()
        return Encoded(
            inputs=self.layout.blank(rows.count),
            lengths=block.lengths,
            money=self._money(rows, issues),
            boosts=np.ones(rows.count),
            item_hashes=rows.item_hashes[:, 0],
            catalogue_rows=rows.catalogue_rows,
            given_numbers=np.full((len(self._numbers.index), rows.count), np.nan),
            money_issues=issues,
            count_input_issues=DataIssues,
        )

    def money(self, pages: Pages) -> Money:
        parsers = [self.features.item, *(view.parser for view in self.value_views.values())]
        block = block_of_frame(pages.frame, pages.lengths, parsers)
        rows = CodedRows(block, self.features.item, self.catalogue)
        return Money(self._money(rows, DataIssues()), rows.item_hashes[:, 0])

    def count_outliers(self, encoded: Encoded) -> DataIssues:
        """Per number, the rows outside its training range. Of the catalogue's, only prices are kept uncoded."""
        given = encoded.given_numbers.copy()
        if (price := self.config.columns.price) in self._numbers.index:
            given[self._numbers.index[price]] = np.where(encoded.money["gmv"] > 0, encoded.money["gmv"], np.nan)
        return DataIssues({("outside", name): count for name, count in self._numbers.count_outside(given).items()})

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

    def _apply_rank_prior(self, inputs: Inputs, rows: CodedRows, numbers: NumberRows) -> np.ndarray | None:
        """Deepen the coded ranks that the log cannot speak for, and give the reference weights."""
        prior = self.statistics.rank_prior
        field = self.layout.upstream_rank
        weights = None
        if prior and field:
            if rows.lengths.max() > prior.page_length:
                rank = self.features.declared[field.name]
                assert isinstance(rank, UpstreamRank)
                depths = rank.depth_of(rows[raw_number_view(field.name)])
                inputs.numbers[:, field.start] += prior.steepening(depths, rows.lengths)
                weights = prior.reference_weights(depths, rows.lengths)
        elif regression := self.statistics.slot_regression:
            by_name = dict(zip(self._numbers.index, numbers.coded, strict=True))
            weights = regression.reference_weights(by_name, rows.lengths)
        return None if weights is None else np.maximum(weights, SMALLEST_WEIGHT)

    def _count_issues(
        self, inputs: Inputs, numbers: np.ndarray, is_unseen: np.ndarray, catalogue_rows: np.ndarray
    ) -> DataIssues:
        missing_numbers = np.isnan(numbers).sum(axis=1).tolist()
        missing_ids = (inputs.ids == MISSING).sum(axis=0).tolist()
        any_unseen = np.any(is_unseen, axis=0).tolist()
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
            issues["unlisted", self.layout.item] = int((catalogue_rows == UNLISTED).sum())
        return issues

    def _money(self, rows: CodedRows, issues: DataIssues) -> dict[str, np.ndarray]:
        money = {}
        for name, column in self._money_columns.items():
            amounts = rows[self.value_views[column]]
            is_usable = amounts >= 0 if name == "gmv" else ~np.isnan(amounts)
            money[name] = np.maximum(np.minimum(np.where(is_usable, amounts, 0), _LARGEST_FACTOR), -_LARGEST_FACTOR)
            if name in self._valued_money:
                issues["unpriced" if name == "gmv" else "no amount", column] = int(np.count_nonzero(~is_usable))
        return money

    def _boosts(self, rows: CodedRows) -> np.ndarray:
        if not self.config.columns.boost:
            return np.ones(rows.count)
        boosts = rows[self.value_views[self.config.columns.boost]]
        return np.where(np.isnan(boosts), 1, boosts).clip(-_LARGEST_FACTOR, _LARGEST_FACTOR)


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
    if "crosses" in switched_on:
        families += [Cooccurrence(features, statistics), VectorPairs(features, statistics)]
    return families
