"""Estimates of every candidate's logits, so that only a shortlist need be scored at each slot."""

from dataclasses import dataclass

import numpy as np

# A candidate's logit is estimated as a slow average plus a recent deviation. Of a change in it, this share is taken
# to last. The rest was caused by the items just above, and decays by a constant factor per slot.
LASTING_SHARE = 0.3
DECAY = 0.7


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

    def update(self, scored: np.ndarray, logits: np.ndarray) -> None:
        """After a shortlist was scored. What happened to its median probably happened to the other candidates too."""
        paths = np.arange(len(scored))[:, None]
        changes = logits - self.average[paths, scored]
        shared_change = np.sort(changes, axis=1)[:, scored.shape[1] // 2, None]
        own_changes = changes - shared_change
        self.average += shared_change
        self.average[paths, scored] += LASTING_SHARE * own_changes
        self.deviation[paths, scored] = (1 - LASTING_SHARE) * own_changes


def most_promising(estimated_values: np.ndarray, size: int) -> np.ndarray:
    """[paths, size], in the candidates' own order, which breaks ties."""
    return np.sort(np.argsort(-estimated_values, axis=1, kind="stable")[:, :size], axis=1)
