"""The internal model: everything that a folder holds, and the scorer made of it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from pydantic import BaseModel

from slaterank.config import Config
from slaterank.config.rules import Rule
from slaterank.decoding.decode import Search
from slaterank.decoding.pair_effects import PairEffects
from slaterank.decoding.rules.constraints import Constraints
from slaterank.decoding.scorer import PositionBias, Scorer
from slaterank.features.block import Block, Ids
from slaterank.features.columns import RuleColumn
from slaterank.features.encoder import Encoded, Encoder
from slaterank.features.layout import Inputs
from slaterank.io.arrays import Arrays, Buffer
from slaterank.model.migrations.v1 import made_up_rows
from slaterank.model.seen import SeenPages


class Record(BaseModel):
    """How a model was trained."""

    run: str = ""  # names the config and the data
    parameters: int = 0  # id tables aside
    steps: list[dict[str, float | None]] = []  # the training curve
    rounds: list[dict[str, float | None]] = []  # validation after each epoch, or each day before it was trained on
    energy: dict[str, float] = {}  # each group's running RMS
    gates: dict[str, float] = {}  # how open each gate is, on average
    missing_rates: dict[str, float] = {}  # per feature, for the warnings of drift
    unknown_rates: dict[str, float] = {}
    int8: bool = False
    graph_format: int | None = None  # set where the graphs were exported by an earlier release


@dataclass
class TrainingState:
    """What only a trained folder holds. An exported one has graphs in its place."""

    weights: Arrays
    optimiser: Arrays = field(default_factory=dict)
    running_sums: Arrays = field(default_factory=dict)  # that a warm start continues: input moments, pair residuals
    seen: SeenPages = field(default_factory=SeenPages)


@dataclass
class Export:
    """What an exported folder holds in place of the PyTorch weights."""

    graphs: dict[str, Buffer]
    tables: Arrays  # each feature's id embeddings
    step_weights: Arrays  # the decoder's, for the compiled module


@dataclass
class Ranker:
    encoder: Encoder
    record: Record
    position_bias: PositionBias | None  # None until it is read from graphs that hold it
    pair_effects: PairEffects
    sample: Inputs | None = None  # some encoded training rows, for the export's check and for explanations
    training: TrainingState | None = None
    export: Export | None = None
    version: str = "unsaved"
    threads: int | None = None
    _scorers: dict[int, Scorer] = field(default_factory=dict, init=False, repr=False)

    @property
    def config(self) -> Config:
        return self.encoder.config

    @property
    def scorer(self) -> Scorer:
        """One per process, since a backend's threads do not survive a fork."""
        if (process := os.getpid()) not in self._scorers:
            self._scorers[process] = self._open_scorer(threads=1 if self._scorers else self.threads)
        return self._scorers[process]

    def search(self, page_size: int | None, beam: int = 1, shortlist: int = 0) -> Search:
        return Search(page_size, beam, shortlist, self.config.rank.depth)

    def rule_columns(self, rules: Sequence[Rule]) -> list[RuleColumn]:
        return [RuleColumn(self.config, name) for name in dict.fromkeys(rule.column for rule in rules)]

    def constraints(self, rules: Sequence[Rule], block: Block, encoded: Encoded) -> tuple[Constraints, list[str]]:
        """And the rules' columns in which no row has a value. `block` must hold the `rule_columns`."""

        @cache
        def values_of(name: str) -> Ids:
            return RuleColumn(self.config, name).values(block, self.encoder.catalogue, encoded.catalogue_rows)

        names = dict.fromkeys(rule.column for rule in rules)
        return Constraints.of(rules, values_of, block.rows), [name for name in names if not values_of(name).given.any()]

    def label_columns(self, probabilities: np.ndarray) -> dict[str, np.ndarray]:
        targets = self.encoder.layout.targets
        return {f"p_{label}": probabilities[:, at] for label, at in zip(targets.labels, targets.first, strict=True)}

    def sample_rows(self) -> Inputs:
        """Encoded rows that are typical of its training."""
        return self.sample or made_up_rows(self.encoder.layout)

    def _open_scorer(self, threads: int | None) -> Scorer:
        """Each backend is imported only when it is used, since PyTorch may be absent."""
        layout = self.encoder.layout
        if self.training:
            from slaterank.decoding.torch_backend import TorchBackend

            assert self.position_bias
            backend = TorchBackend.from_weights(layout, self.training.weights, threads)
            return Scorer(backend, layout, self.position_bias, self.pair_effects)

        from slaterank.model.exported import open_exported

        return open_exported(self, threads)
