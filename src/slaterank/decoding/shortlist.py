"""Estimates of every candidate's logits, so that only a shortlist need be scored at each slot."""

from dataclasses import dataclass

import numpy as np

# A candidate's logit is estimated as a slow average plus a recent deviation. Of a change in it, this share is taken
# to last. The rest was caused by the items just above, and decays by a constant factor per slot.
LASTING_SHARE = 0.3
DECAY = 0.7

# Of a shortlist, the favourites are scored first. Another candidate is scored only if it could still win: by exceeding
# its estimate as much as any favourite did, and by the headroom. Four rows are one tile of the int8 kernel.
FAVOURITES = 4
HEADROOM = 1.1


@dataclass
class Estimates:
    average: np.ndarray  # [paths, candidates, targets]
    deviation: np.ndarray

    @classmethod
    def starting_at(cls, logits: np.ndarray) -> "Estimates":
        return cls(logits.astype(np.float32), np.zeros(logits.shape, np.float32))

    @property
    def logits(self) -> np.ndarray:
        return self.average + self.deviation

    def take(self, paths: np.ndarray) -> "Estimates":
        return Estimates(self.average[paths], self.deviation[paths])

    def decay(self) -> None:
        self.deviation *= DECAY

    def replace(self, scored: np.ndarray, logits: np.ndarray) -> None:
        """After all the candidates that are left, `scored` [paths, n], were scored."""
        paths = np.arange(len(scored))[:, None]
        self.average[paths, scored] = logits
        self.deviation[paths, scored] = 0

    def update(self, tried: np.ndarray, logits: np.ndarray, counts: np.ndarray) -> None:
        """After a shortlist [paths, n] was scored, of which some `counts`.

        What happened to its median probably happened to the other candidates too.
        """
        paths = np.arange(len(tried))[:, None]
        changes = logits - self.average[paths, tried]
        ordered = np.sort(np.where(counts[..., None], changes, np.inf), axis=1)
        shared_change = ordered[paths, counts.sum(axis=1, keepdims=True) // 2]
        self.average += shared_change

        item_changes = (changes - shared_change)[counts]
        cells = counts.nonzero()[0], tried[counts]
        self.average[cells] += LASTING_SHARE * item_changes
        self.deviation[cells] = (1 - LASTING_SHARE) * item_changes


def most_promising(estimated_values: np.ndarray, size: int) -> np.ndarray:
    """[paths, size], in the candidates' own order, which breaks ties."""
    return np.sort(np.argsort(-estimated_values, axis=1, kind="stable")[:, :size], axis=1)


def contenders(estimated: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[paths, n]: the favourites of a shortlist, and those that could beat them. Others count as not scored.

    One call of a graph costs less than two, so here all have `values` already. The compiled search spares that work.
    """
    order = np.argsort(-estimated, axis=1, kind="stable")
    expected = np.take_along_axis(estimated, order[:, :FAVOURITES], 1)
    found = np.take_along_axis(values, order[:, :FAVOURITES], 1)
    are_positive = ((expected > 0) & (found > 0)).all(axis=1, keepdims=True)  # or else factors mean nothing
    with np.errstate(all="ignore"):
        rise = (found / expected).max(axis=1, keepdims=True, initial=1)
        needed = np.where(are_positive, found.max(axis=1, keepdims=True) / rise / HEADROOM, -np.inf)
    could_win = np.maximum((estimated >= needed).sum(axis=1, keepdims=True), FAVOURITES)
    whole_tiles = could_win + -could_win % FAVOURITES
    return order.argsort(axis=1) < whole_tiles
