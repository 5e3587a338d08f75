"""The metrics' formulas, per row or per page. docs/guides/evaluation.md defines them."""

from collections.abc import Callable

import numpy as np

from slaterank.decoding.search import Candidates, Placed
from slaterank.features.layout import Inputs, Layout
from slaterank.logs.pages import page_of_rows, page_starts, slots_of_rows

TOP = 10
NDCG = f"ndcg@{TOP}"


def log_loss(probabilities: np.ndarray, positives: np.ndarray) -> np.ndarray:
    return -np.log(np.where(positives, probabilities, 1 - probabilities).clip(1e-15))


def weight_below(groups: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row, the `weights` [rows, n] of its group's rows with a lower score, plus half of those tied with it."""
    order = np.lexsort((scores, groups))
    groups = groups[order]
    scores = scores[order]
    new_group = np.append(True, groups[1:] != groups[:-1])
    new_tie = new_group | np.append(True, scores[1:] != scores[:-1])
    running = np.vstack([np.zeros(weights.shape[1]), weights[order].cumsum(axis=0, dtype=np.float64)])
    ties = np.append(np.flatnonzero(new_tie), len(order))
    middle = (running[ties[:-1]] + running[ties[1:]]) / 2
    result = np.empty(weights.shape)
    result[order] = middle[new_tie.cumsum() - 1] - running[np.flatnonzero(new_group)][new_group.cumsum() - 1]
    return result


def auc_per_page(scores: np.ndarray, positives: np.ndarray, weights: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """NaN for a page with no positive, or no negative."""
    page = page_of_rows(lengths)
    positive = weights * positives
    negative = weights * ~positives
    wins = np.bincount(page, positive * weight_below(page, scores, negative[:, None])[:, 0])
    return _divide(wins, np.bincount(page, positive) * np.bincount(page, negative))


def auc(scores: np.ndarray, positives: np.ndarray, weights: np.ndarray) -> float:
    return float(auc_per_page(scores, positives, weights, np.array([len(scores)]))[0])


def ndcg_per_page(
    slots: np.ndarray, gains: np.ndarray, lengths: np.ndarray, ties: np.ndarray | None = None
) -> np.ndarray:
    """`slots` says where each row was placed. NaN for a page with no gain. A negative gain counts as a loss.

    Rows of one page with equal `ties` cannot be told apart by the ranker. They count as the mean over their orders.
    """
    page = page_of_rows(lengths)
    discounts = _discount(slots)
    if ties is not None:
        order = np.lexsort((ties, page))
        group = np.empty(len(page), int)
        group[order] = np.append(True, (np.diff(ties[order]) != 0) | (np.diff(page) != 0)).cumsum() - 1
        discounts = (np.bincount(group, discounts) / np.bincount(group))[group]
    sizes = np.abs(gains)
    ideal = np.bincount(page, sizes[np.lexsort((-sizes, page))] * _discount(slots_of_rows(lengths)))
    return _divide(np.bincount(page, gains * discounts), ideal)


def slots_by_score(scores: np.ndarray, lengths: np.ndarray, tie_break: np.ndarray) -> np.ndarray:
    slots = np.empty(len(scores), int)
    slots[np.lexsort((tie_break, -scores, page_of_rows(lengths)))] = slots_of_rows(lengths)
    return slots


def reranked_slots(
    build: Callable[[Candidates, np.ndarray], Placed], candidates: Candidates, order: np.ndarray, gains: np.ndarray
) -> np.ndarray:
    """The slot that each row gets when pages are rebuilt from their rows in `order`, which hides the logged one.

    `build` gets those candidates, and their rows, and fills `TOP` slots. The other rows get the slot `TOP`.
    Pages without a gain have no NDCG, and are not rebuilt.
    """
    has_gain = np.logical_or.reduceat(gains != 0, page_starts(candidates.lengths))
    rows = order[has_gain.repeat(candidates.lengths)]
    placed = build(candidates.take(rows, candidates.lengths[has_gain]), rows)
    slots = np.full(len(gains), TOP)
    slots[rows[placed.row]] = placed.slot
    return slots


def input_digests(inputs: Inputs, layout: Layout) -> np.ndarray:
    """Equal for rows that look the same to the network. It reads the first id only if the item has an embedding."""
    arrays = (inputs.numbers, inputs.ids[:, layout.item not in layout.tables :], inputs.dense, inputs.keys)
    bits = np.hstack([array.view(np.int32) for array in arrays])
    return np.einsum("ij,j->i", bits, np.random.default_rng(0).integers(2**62, size=bits.shape[1]) | 1)


def _discount(slots: np.ndarray) -> np.ndarray:
    return (slots < TOP) / np.log2(slots + 2)


def _divide(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    return numerators / np.where(denominators > 0, denominators, np.nan)
