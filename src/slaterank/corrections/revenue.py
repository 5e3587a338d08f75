"""Ours: how an order's revenue departs from its price, as through quantities and refunds.

It is a product of factors, one for each input that tells something. They are fitted on the ordered rows by empirical
Bayes, and most inputs get none.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from slaterank.corrections.fading import EarlierSums
from slaterank.corrections.protocol import Correction, Valuation
from slaterank.corrections.scored_log import ScoredLog
from slaterank.features.encoder import Encoded, Encoder
from slaterank.features.layout import Examples, Field, Inputs, Layout
from slaterank.features.vocabulary import RESERVED
from slaterank.io.arrays import Arrays
from slaterank.logs.labels import row_weights
from slaterank.logs.pages import Pages

log = logging.getLogger(__name__)

_KEPT_ORDERS = 200_000  # the latest, over all warm starts
_CAP_QUANTILE = 0.99  # of revenue over price. An order counts for at most twice that
_SIGNIFICANT = 3.0  # standard errors
_LEAST_NOISE = 1e-3  # of the orders' variance, that is taken to lie within a class
_SMALLEST_FACTOR = 0.02
_RATIOS = "revenue/@ratio"
_BINS = 8  # of a number
MEAN = "@mean"


@dataclass
class RevenueFactors(Correction):
    tables: Arrays = field(default_factory=dict)  # per feature, a factor for each of its `classes`; and `MEAN`
    reads_logged_pages: ClassVar[bool] = True

    @classmethod
    def gather(cls, so_far: list[Arrays] | None, pages: Pages, examples: Examples, log: ScoredLog) -> list[Arrays]:
        orders = so_far or []
        if log.encoder.config.columns.revenue and not has_enough_orders(orders):
            orders.append(orders_of(log.encoder, pages, examples.inputs))
        return orders

    @classmethod
    def fit(cls, log: ScoredLog, gathered: list[Any], earlier: EarlierSums) -> tuple[Self, Arrays]:
        parts = [part for of_process in gathered for part in of_process or ()]
        tables, orders = fit_orders(log.encoder.layout, parts, earlier) if parts else ({}, {})
        return cls(tables), orders

    def to_arrays(self) -> dict[str, Arrays]:
        return {"revenue": self.tables}

    @classmethod
    def of_arrays(cls, read: Callable[[str], Arrays]) -> Self:
        return cls(dict(sorted(read("revenue").items())))

    def adjust(self, valuation: Valuation, encoded: Encoded, layout: Layout) -> None:
        if "gmv" in valuation.money and self.tables:
            valuation.money["gmv"] = valuation.money["gmv"] * self.of(encoded.inputs, layout)

    def of(self, inputs: Inputs, layout: Layout) -> np.ndarray:
        """[rows]: the expected revenue of an order, over its price."""
        factors = np.ones(len(inputs.ids))
        for name, table in self.tables.items():
            factors *= table if name == MEAN else table.take(classes(inputs, layout.declared[name]), mode="clip")
        return factors


def classes(inputs: Inputs, feature: Field) -> np.ndarray:
    """[rows]: a category's embedding row, or a number's bin. 0 is missing."""
    if feature.array == "ids":
        return inputs.ids[:, feature.start]
    numbers = inputs.numbers[:, feature.start]
    return np.where(numbers < 0, 0, np.minimum(1 + (numbers * _BINS).astype(np.int32), _BINS))


def fit_orders(layout: Layout, parts: list[Arrays], earlier: EarlierSums) -> tuple[Arrays, Arrays]:
    """The tables, and the orders behind them. `parts` are from `orders_of`, the newest first."""
    fields = _telling_fields(layout)
    if (earlier_ratios := earlier.sample(_RATIOS)) is not None:
        unknown = np.zeros(len(earlier_ratios), np.int32)
        parts = [*parts, {name: unknown if (old := earlier.sample(name)) is None else old for name in parts[0]}]
    orders = {name: np.concatenate([part[name] for part in parts])[:_KEPT_ORDERS] for name in parts[0]}
    ratios = orders[_RATIOS].astype(np.float64)
    if not (ratios > 0).any():
        log.warning(f"No ordered row has a revenue in '{layout.config.columns.revenue}', so gmv goes by the price.")
        return {}, {}

    ratios = ratios.clip(0, 2 * np.quantile(ratios[ratios > 0], _CAP_QUANTILE, method="lower"))
    tables = _factors(ratios, {field.name: orders[f"revenue/{field.name}"] for field in fields}, layout)
    telling = [f"'{name}'" for name in tables if name != MEAN]
    detail = f" It differs by {', '.join(telling)}, and items are valued for that." if telling else ""
    log.info(f"Over {len(ratios):,} orders, the revenue is {ratios.mean():.2f} times the price.{detail}")
    return tables, orders


def orders_of(encoder: Encoder, pages: Pages, inputs: Inputs | None = None) -> Arrays:
    """Each order's revenue over its price, and its class in each field."""
    config = encoder.config
    targets = encoder.layout.targets
    prices = encoder.money(pages).amounts["gmv"]
    revenue = pages.numbers(config.columns.revenue)
    is_order = targets.positives(pages)[:, targets.last] & (row_weights(pages, config) > 0)
    rows = np.flatnonzero(is_order & (prices > 0) & ~np.isnan(revenue))
    ordered = (inputs or encoder.encode_pages(pages).inputs).take(rows)
    telling_fields = _telling_fields(encoder.layout)
    part = {f"revenue/{field.name}": classes(ordered, field).astype(np.int32) for field in telling_fields}
    return part | {_RATIOS: (revenue[rows] / prices[rows]).clip(-1e6, 1e6).astype(np.float32)}


def has_enough_orders(parts: list[Arrays]) -> bool:
    return sum(len(part[_RATIOS]) for part in parts) >= _KEPT_ORDERS


def _telling_fields(layout: Layout) -> list[Field]:
    return [field for field in layout.declared.values() if field.form == "category" or field.array == "numbers"]


def _factors(ratios: np.ndarray, classes_of: Arrays, layout: Layout) -> Arrays:
    """The input with the strongest evidence goes first, and each later one explains only what is left."""
    tables: Arrays = {MEAN: np.array([ratios.mean()])}
    expected = np.full(len(ratios), ratios.mean())
    while left := classes_of.keys() - tables.keys():
        fits = {name: _shrunk(ratios / expected - 1, classes_of[name]) for name in sorted(left)}
        name = max(fits, key=lambda name: fits[name][0])
        evidence, table = fits[name]
        if evidence < _SIGNIFICANT:
            break
        if layout.declared[name].array == "ids":
            table[:RESERVED] = 1  # rare ids have nothing in common
        tables[name] = np.append(table, 1).astype(np.float32)  # the last holds for ids without an order
        expected *= table[classes_of[name]]
    return tables


def _shrunk(residuals: np.ndarray, row_classes: np.ndarray) -> tuple[float, np.ndarray]:
    """How clearly the classes' mean residuals differ, in standard errors; and each class's factor."""
    counts = np.bincount(row_classes)
    sums = np.bincount(row_classes, residuals - residuals.mean())
    pairs = float((counts * (counts - 1.0)).sum())
    if not pairs or not residuals.any():
        return 0.0, np.ones(len(counts))
    variance = residuals.var()
    between = (np.square(sums).sum() - len(residuals) * variance) / pairs  # the covariance of two orders of one class
    if between <= 0:
        return 0.0, np.ones(len(counts))
    effects = sums / (counts + max(variance - between, _LEAST_NOISE * variance) / between)
    degrees = pairs**2 / np.square(counts * (counts - 1.0)).sum()
    return _normal_score(between / variance * np.sqrt(pairs / 2), degrees), np.maximum(1 + effects, _SMALLEST_FACTOR)


def _normal_score(standardised: float, degrees: float) -> float:
    """Of a chi-squared statistic, by Wilson and Hilferty's cube root.

    With few classes its tail is long: among eight, chance alone is three standard errors high once in a hundred.
    """
    spread = np.sqrt(2 / (9 * degrees))
    return float((np.cbrt(1 + standardised * np.sqrt(2 / degrees)) - 1 + spread**2) / spread)
