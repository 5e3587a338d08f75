"""Ours: how far down the live ranker's list the log can be trusted, and what to assume below that.

It rests on counts of how often each rank was shown. A log's pages are taken as they are. A request holds more
candidates than a page, and there the prior does two things:

- Each candidate counts for the relative inputs by its chance of being shown, so that the list looks like a page.
- Below the trusted ranks, logits go on falling with the rank's normal score. That needs the number of candidates,
  which a request has and a log has not. `training/rank_prior.py` estimates the slope.
"""

import numpy as np
from pydantic import BaseModel

from slaterank.logs.pages import page_of_rows, page_starts

SLOPE_SPAN = 3  # a slope is that of the ranks from a third of the trusted depth down to it
_LOGISTIC_SCALE = 1.7  # a logistic curve of this slope is close to the normal distribution's


class RankPrior(BaseModel):
    """A depth is a rank that counts from 1."""

    depths: list[float]
    shown: list[float]  # P(shown | depth)
    trusted_depth: float
    page_length: int  # more rows than this are a list of candidates

    def reference_weights(self, depths: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """[rows]: each row's weight as a point of comparison for the others."""
        chances = np.interp(depths, self.depths, self.shown, right=0)
        return np.where(self._is_in_list(lengths) & ~np.isnan(depths), chances, 1)

    def steepening(self, depths: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """[rows]: what to add to the log of a depth, so that the logits follow its normal score."""
        trusted = self.trusted_depth
        counts = np.maximum(_list_sizes(depths, lengths), trusted).repeat(lengths)
        within = np.clip(depths, trusted, counts)
        score_at_edge = _normal_score(trusted, counts)
        fall_per_log = (_normal_score(trusted / SLOPE_SPAN, counts) - score_at_edge) / np.log(SLOPE_SPAN)
        in_logs = (score_at_edge - _normal_score(within, counts)) / fall_per_log
        return np.where(self._is_in_list(lengths) & (depths > trusted), in_logs - np.log(within / trusted), 0)

    def _is_in_list(self, lengths: np.ndarray) -> np.ndarray:
        return (lengths > self.page_length).repeat(lengths)


class SlotRegression(BaseModel):
    """Reference weights from a regression of the slot on the coded numbers. Only stored models have one."""

    length: int  # of the longest logged page
    weights: dict[str, float]
    noise: float

    def reference_weights(self, numbers: dict[str, np.ndarray], lengths: np.ndarray) -> np.ndarray | None:
        names = [name for name in self.weights if name in numbers]
        if not names or lengths.max() <= self.length:
            return None
        coded = np.array([numbers[name] for name in names])
        predicted_slots = np.array([self.weights[name] for name in names]) @ np.where(np.isnan(coded), 0.5, coded)
        ordered = predicted_slots[np.lexsort((predicted_slots, page_of_rows(lengths)))]
        last_shown = ordered[page_starts(lengths) + np.minimum(lengths, self.length) - 1]
        excess = _LOGISTIC_SCALE * (predicted_slots - last_shown.repeat(lengths)) / self.noise
        return np.where((lengths > self.length).repeat(lengths), 1 / (1 + np.exp(np.minimum(excess, 30))), 1)


def _list_sizes(depths: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many candidates the live ranker had. If the caller has filtered some out, the median rank still shows it."""
    ordered = depths[np.lexsort((depths, page_of_rows(lengths)))]
    medians = ordered[page_starts(lengths) + (lengths - 1) // 2]
    return np.fmax(lengths, 2 * medians - 1)


def _normal_score(depths: np.ndarray | float, counts: np.ndarray) -> np.ndarray:
    """The normal quantile of a rank among `counts`, by Tukey's lambda approximation."""
    share_above = depths / (counts + 1)
    return 4.91 * ((1 - share_above) ** 0.14 - share_above**0.14)
