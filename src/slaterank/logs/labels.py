"""Labels as the binary targets that the network predicts, and the rows' weights."""

from zlib import crc32

import numpy as np

from slaterank.config import Config
from slaterank.io.string_views import array_of
from slaterank.logs.pages import HASH, Pages

NO_PARENT = -1


class Targets:
    """A plain label is one target. A graded label is one per step in its gains: "at least this grade".

    Each target is predicted given its parent: the grade below or, in a funnel, the label before. So a target's
    probability is the product along its ancestors, and a label's expected gain is linear in the probabilities.
    """

    def __init__(self, config: Config) -> None:
        self.labels = config.labels
        self.names: list[tuple[str, float | None]] = []  # the label, and its lowest grade that counts
        self.first: list[int] = []  # per label, its target of "any gain"
        parents = []
        steps = []
        for label in config.labels:
            parent = self.first[-1] if self.first and config.model.funnel else NO_PARENT
            self.first.append(len(self.names))
            for grade, step in _gain_steps(config.gains.get(label)):
                parents.append(parent)
                steps.append(step)
                parent = len(self.names)
                self.names.append((label, grade))
        self.parents = np.array(parents)
        self.is_root = self.parents == NO_PARENT
        self.gains = np.array([[label == name for label in self.labels] for name, _ in self.names]) * np.c_[steps]
        self.ancestors = np.eye(len(self))  # [ancestor or itself, target]
        for target, parent in enumerate(parents):
            if parent != NO_PARENT:
                self.ancestors[:, target] += self.ancestors[:, parent]

    def __len__(self) -> int:
        return len(self.names)

    @property
    def last(self) -> int:
        """The target of the last label, which `gmv` and early stopping use."""
        return self.first[-1]

    def logged(self, pages: Pages) -> np.ndarray:
        """[rows, targets], exactly as the log has them."""
        columns = [(pages.frame[f"label:{label}"].to_numpy(), grade) for label, grade in self.names]
        return np.stack([values > 0 if grade is None else values >= grade for values, grade in columns], axis=1)

    def positives(self, pages: Pages) -> np.ndarray:
        """[rows, targets]. A positive target implies its ancestors."""
        return self.logged(pages) @ self.ancestors.T > 0


def _gain_steps(gains: dict[float, float] | None) -> list[tuple[float | None, float]]:
    """The grades at which the gain rises, and by how much."""
    if gains is None:
        return [(None, 1.0)]
    grades = sorted(gains)
    rises = np.diff([0, *(gains[grade] for grade in grades)])
    return [(grade, float(rise)) for grade, rise in zip(grades, rises, strict=True) if rise > 0]


def row_weights(pages: Pages, config: Config) -> np.ndarray:
    name = config.columns.weight
    return pages.frame[f"label:{name}"].to_numpy() if name else np.ones(len(pages.frame))


def weighted_outcomes(pages: Pages, config: Config) -> np.ndarray:
    """[rows, 1 + targets]: each row's weight, then that weight for each positive target."""
    weights = row_weights(pages, config)[:, None]
    return np.hstack([weights, weights * Targets(config).positives(pages)])


def page_fingerprints(pages: Pages, config: Config) -> np.ndarray:
    """A number per page by which a model knows it again, made of its id and its items.

    Without a time column, page ids often start again in each file, so there the labels count too.
    """
    items = array_of(pages.frame[f"id:{config.columns.item}"]).dictionary_encode()
    item_hashes = np.array([crc32(text.encode()) for text in items.dictionary.to_pylist()], np.int64)
    rows = item_hashes[items.indices.to_numpy()]
    if not config.columns.time:
        rows *= 1 + sum((pages.frame[f"label:{name}"].to_numpy() > 0) << at for at, name in enumerate(config.labels))
    return pages.per_page(HASH) ^ np.add.reduceat(rows, pages.starts)
