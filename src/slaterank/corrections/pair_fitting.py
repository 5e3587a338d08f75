"""Estimating `PairEffects` from what the trained network leaves unexplained.

For each pair of categories, the positives observed are compared with those expected. Most pairs have no effect, so the
ratios are shrunk by an empirical Bayes prior, and a table is used only if the evidence for it is strong.
"""

import numpy as np

from slaterank.corrections.fading import EarlierSums
from slaterank.corrections.scored_log import ScoredRows
from slaterank.features.layout import Layout
from slaterank.features.vocabulary import RESERVED
from slaterank.io.arrays import Arrays
from slaterank.logs.positions import add_padded

REACH = 3  # slots above that count
CATEGORIES = 256  # embedding rows per column that have pair effects. Rows are given out by frequency
_EFFECTS = np.linspace(-2, 2, 17)  # the prior is a distribution over these logits
_NO_EFFECT = 8  # the index of 0 among them
_EM_ROUNDS = 60
_EVIDENCE = 8.0  # the gain in log likelihood that a table needs. Fitting the prior to noise alone gains about 1
_SIGNIFICANT = 3.0  # standard errors
_REPEAT_EVIDENCE = 12.0  # as `_EVIDENCE`. Noise gains more once in a thousand times
_REPEAT_PRIOR = 30.0  # the prior's weight, in expected positives


def repeat_patterns(keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Per row of whole pages, a number whose n-th bit says that the item n + 1 slots above has the same key."""
    patterns = np.zeros(len(keys), np.int64)
    for distance in range(1, REACH + 1):
        is_repeat = (slots >= distance) & (keys != 0) & (keys == np.roll(keys, distance))
        patterns |= is_repeat << (distance - 1)
    return patterns


def pair_logits(table: np.ndarray, categories: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """[rows, targets], for rows of whole pages."""
    logits = np.zeros((len(slots), 1), np.float32)
    for distance in range(1, REACH + 1):
        above = np.where(slots >= distance, np.roll(categories, distance), 0)
        logits = logits + table[distance - 1, above, categories]
    return logits


def fit_pairs_and_repeats(layout: Layout, rows: ScoredRows, earlier: EarlierSums) -> tuple[Arrays, Arrays, Arrays]:
    """The tables of pairs, those of repeats, and the sums behind them.

    Repeats go first, and then the pairs of coarse columns, so that a fine table adds only the rest.
    """
    tables: Arrays = {}
    repeats, sums, logits = _fit_repeats(layout, rows, earlier)
    sizes = [min(layout.tables[field.name][0], CATEGORIES) for field in layout.paired]
    for at in np.argsort(sizes, kind="stable"):
        name = layout.paired[at].name
        size = sizes[at]
        has_own_row = (rows.categories[:, at] >= RESERVED) & (rows.categories[:, at] < size)
        categories = np.where(has_own_row, rows.categories[:, at], 0)
        total = _pair_sums(*rows._replace(logits=logits).scores(layout.targets), categories, rows.places, size)
        if (old := earlier.sums(f"pairs/{name}")) is not None and old.shape[-1] == total.shape[-1]:
            total = add_padded(total, old[:, :, :size, :size])
        sums[f"pairs/{name}"] = total.astype(np.float32)
        table = np.stack([_effects(*total[..., target]) for target in range(total.shape[-1])], axis=-1)
        if table.any():
            tables[name] = table.astype(np.float32)
            logits = logits + pair_logits(table, categories, rows.places)
    return dict(sorted(tables.items())), dict(sorted(repeats.items())), sums


def _fit_repeats(layout: Layout, rows: ScoredRows, earlier: EarlierSums) -> tuple[Arrays, Arrays, np.ndarray]:
    """The tables, their sums, and the rows' logits with them. The column with the strongest evidence goes first."""
    patterns = {
        field.name: repeat_patterns(rows.keys[:, at], rows.places) for at, field in enumerate(layout.above_keys)
    }
    tables: Arrays = {}
    sums: Arrays = {}
    logits = rows.logits
    while patterns:
        scores = rows._replace(logits=logits).scores(layout.targets)
        fits = {}
        for name, pattern in patterns.items():
            total = np.array([[np.bincount(pattern, column, 2**REACH) for column in values.T] for values in scores])
            total = sums[f"repeats/{name}"] = earlier.added_to(f"repeats/{name}", total)
            fits[name] = _repeat_effects(*total)
        name = max(fits, key=lambda candidate: fits[candidate][0])
        if not (table := fits[name][1]).any():
            break
        tables[name] = table.astype(np.float32)
        logits = logits + table[patterns.pop(name)]
    return tables, sums, logits


def _repeat_effects(gradient: np.ndarray, information: np.ndarray) -> tuple[float, np.ndarray]:
    """From sums [targets, patterns]: the evidence, and the logits [patterns, targets]. They leave the mean as it is."""
    information = information.clip(1e-9)
    gradient = gradient - information * gradient.sum(axis=1, keepdims=True) / information.sum(axis=1, keepdims=True)
    evidence = (gradient**2 / (information + _REPEAT_PRIOR)).sum(axis=1) / 2
    repeats = np.bitwise_count(np.arange(2**REACH)).clip(max=2)
    is_alike = repeats[:, None] == repeats  # a rare pattern is shrunk towards those with none, one or several repeats
    of_kind = (gradient @ is_alike) / (information @ is_alike + _REPEAT_PRIOR)
    effects = np.log1p(((gradient + _REPEAT_PRIOR * of_kind) / (information + _REPEAT_PRIOR)).clip(-0.9))
    return float(evidence.sum()), (effects * (evidence[:, None] > _REPEAT_EVIDENCE)).T


def _pair_sums(
    gradient: np.ndarray, information: np.ndarray, categories: np.ndarray, places: np.ndarray, size: int
) -> np.ndarray:
    """[2, distance - 1, above, own, targets]"""
    sums = np.zeros((2, REACH, size, size, gradient.shape[1]))
    for distance in range(1, REACH + 1):
        above = np.where(places >= distance, np.roll(categories, distance), 0)
        for kind, values in enumerate((gradient, information)):
            for target in range(values.shape[1]):
                by_pair = np.bincount(above * size + categories, values[:, target], size**2)
                sums[kind, distance - 1, ..., target] = by_pair.reshape(size, size)
    sums[:, :, 0] = sums[:, :, :, 0] = 0
    return sums


def _effects(gradient: np.ndarray, information: np.ndarray) -> np.ndarray:
    """[distance - 1, above, own]. Further above, the effect is a fitted share of the neighbour's."""
    neighbour = np.zeros(gradient.shape[1:])
    is_seen = information[0] > 0
    if is_seen.any():
        expected = information[0][is_seen]
        neighbour[is_seen] = _posterior_means(np.maximum(expected + gradient[0][is_seen], 0), expected)
    shares = [1.0]
    for distance in range(1, REACH):
        slope = (gradient[distance] * neighbour).sum()
        precision = (information[distance] * neighbour**2).sum()
        shares.append(min(1.0, slope / precision) if slope > _SIGNIFICANT * np.sqrt(precision) else 0.0)
    return np.array(shares)[:, None, None] * neighbour


def _posterior_means(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each count is Poisson, with mean expected × exp(effect). The effects' prior is fitted by EM."""
    log_likelihood = observed[:, None] * _EFFECTS - expected[:, None] * np.expm1(_EFFECTS)  # relative to no effect
    peak = log_likelihood.max(axis=1, keepdims=True)
    likelihood = np.exp(log_likelihood - peak)
    prior = np.where(np.arange(len(_EFFECTS)) == _NO_EFFECT, 0.9, 0.1 / (len(_EFFECTS) - 1))
    for _ in range(_EM_ROUNDS):
        prior = prior * (likelihood.T @ (1 / (likelihood @ prior))) / len(observed) + 1e-12
    if (np.log(likelihood @ prior) + peak[:, 0]).sum() < _EVIDENCE:
        return np.zeros(len(observed))
    return likelihood @ (prior * _EFFECTS) / (likelihood @ prior)
