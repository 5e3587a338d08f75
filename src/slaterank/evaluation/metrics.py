"""The metrics' formulas, per row or per page. docs/evaluating.md defines them."""

from dataclasses import replace

import numpy as np

from slaterank.decoding.backend import Backend
from slaterank.decoding.search import Search, build_pages
from slaterank.features.encoder import Encoded

TOP = 10
NDCG = f"ndcg@{TOP}"


def log_loss(predicted: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    return -np.log(np.where(is_positive, predicted, 1 - predicted).clip(1e-15))


def below(groups: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row, the `weights` [rows, n] of its group's rows with a lower score, plus half of those tied with it."""
    order = np.lexsort((scores, groups))
    groups, scores = groups[order], scores[order]
    new_group = np.append(True, groups[1:] != groups[:-1])
    new_tie = new_group | np.append(True, scores[1:] != scores[:-1])
    running = np.vstack([np.zeros(weights.shape[1]), weights[order].cumsum(axis=0, dtype=np.float64)])
    ties = np.append(np.flatnonzero(new_tie), len(order))
    middle = (running[ties[:-1]] + running[ties[1:]]) / 2
    result = np.empty(weights.shape)
    result[order] = middle[new_tie.cumsum() - 1] - running[np.flatnonzero(new_group)][new_group.cumsum() - 1]
    return result


def auc_per_page(
    predicted: np.ndarray, is_positive: np.ndarray, weights: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """NaN for a page with no positive, or no negative."""
    page, positive, negative = (
        np.repeat(np.arange(len(lengths)), lengths),
        weights * is_positive,
        weights * ~is_positive,
    )
    wins = np.bincount(page, positive * below(page, predicted, negative[:, None])[:, 0])
    return _divide(wins, np.bincount(page, positive) * np.bincount(page, negative))


def auc(predicted: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    return float(auc_per_page(predicted, is_positive, weights, np.array([len(predicted)]))[0])


def ndcg_per_page(slots: np.ndarray, gains: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`slots` says where each row was placed. NaN for a page with no gain."""
    page = np.repeat(np.arange(len(lengths)), lengths)
    best_slots = np.arange(len(page)) - (lengths.cumsum() - lengths)[page]
    ideal = np.bincount(page, gains[np.lexsort((-gains, page))] * _discount(best_slots))
    return _divide(np.bincount(page, gains * _discount(slots)), ideal)


def reranked_slots(
    engine: Backend, encoded: Encoded, order: np.ndarray, search: Search, label: int | None
) -> np.ndarray:
    """The slot that each row gets when pages are rebuilt from their rows in `order`, which hides the logged one.

    Pages are built by one label's probability or, with None, by their own value.
    """
    value_weights = encoded.value_weights[order]
    if label is not None:
        value_weights = np.broadcast_to(np.eye(value_weights.shape[1])[label], value_weights.shape)
    hidden = replace(
        encoded, inputs=encoded.inputs.take(order), value_weights=value_weights, rule_keys=encoded.rule_keys[order]
    )
    placed = build_pages(engine, hidden, replace(search, page_size=TOP))
    slots = np.full(len(encoded.value_weights), TOP)
    slots[order[placed.row]] = placed.slot
    return slots


def _discount(slots: np.ndarray) -> np.ndarray:
    return (slots < TOP) / np.log2(slots + 2)


def _divide(above: np.ndarray, under: np.ndarray) -> np.ndarray:
    return above / np.where(under > 0, under, np.nan)
