"""The internal model: everything that a folder holds, and the scorer made of it."""

import logging
import os
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from slaterank.config import Config
from slaterank.config.policy import Arm, Policy
from slaterank.config.section import Competition
from slaterank.corrections import Corrections
from slaterank.corrections.protocol import ChargeRule
from slaterank.decoding.decode import Search
from slaterank.decoding.scorer import RowFactors, Scorer
from slaterank.features.block import Block
from slaterank.features.encoder import Encoded, Encoder
from slaterank.features.layout import Inputs
from slaterank.io.notation import Notation
from slaterank.model.parts import Export, Record, TrainingState
from slaterank.model.plan import RequestPlan
from slaterank.model.rule_watch import RuleWatch
from slaterank.model.terms import RuleBook, ValuedPages

log = logging.getLogger(__name__)


@dataclass
class Ranker:
    encoder: Encoder
    record: Record
    corrections: Corrections
    sample: Inputs | None = None  # some encoded training rows, for the export's check and for explanations
    training: TrainingState | None = None
    export: Export | None = None
    policy: Policy | None = None  # it is the shop's, and is never saved with the model
    arm_competition: Competition | None = None  # in place of the config's
    version: str = "unsaved"
    threads: int | None = None
    _scorers: dict[int, Scorer] = field(default_factory=dict, init=False, repr=False)

    @property
    def config(self) -> Config:
        return self.encoder.config

    @property
    def notation(self) -> Notation:
        """How numbers and dates that come as text are written."""
        return Notation(self.config.data.csv.decimal, self.config.data.csv.date_format)

    @property
    def scorer(self) -> Scorer:
        """One per process, since a backend's threads do not survive a fork."""
        if (process := os.getpid()) not in self._scorers:
            self._scorers[process] = self._open_scorer(threads=1 if self._scorers else self.threads)
        return self._scorers[process]

    def search(self, page_size: int | None, beam: int = 1, shortlist: int = 0) -> Search:
        return Search(page_size, beam, shortlist, self.config.rank.depth)

    @cached_property
    def rule_book(self) -> RuleBook:
        return RuleBook(self.config, self.policy)

    @cached_property
    def request_plan(self) -> RequestPlan:
        return RequestPlan(self.encoder, self.rule_book, self.notation)

    @property
    def charge_rule(self) -> ChargeRule:
        """Under `auto` it is what training has measured. A number is λ itself."""
        setting = self.config.rank.competition if self.arm_competition is None else self.arm_competition
        return self.corrections.competition.charge if setting == "auto" else ChargeRule(setting)

    def under(self, policy: Policy | None, arm: Arm | None = None) -> "Ranker":
        """The same model, with its backend shared, under a policy and as an arm. What cannot hold is warned of."""
        ranker = copy(self)
        if arm and policy:
            policy = policy.for_arm(arm)
            ranker.arm_competition = arm.competition
        ranker.policy = policy
        ranker.rule_book = RuleBook(self.config, policy)
        ranker.request_plan = RequestPlan(self.encoder, ranker.rule_book, self.notation)
        for problem in ranker.rule_book.skipped:
            log.warning(f"The policy's {problem.rstrip('.')}. That entry is skipped, and the rest holds.")
        return ranker

    def rule_watch(self) -> RuleWatch:
        """It has seen the values of the catalogue and of the training log."""
        watch = RuleWatch(self.rule_book)
        watch.see_model(self.encoder)
        return watch

    def valued_pages(self, block: Block) -> ValuedPages:
        encoded = self.encoder.encode(block)
        valuation = self.corrections.valuation(encoded, self.encoder.layout)
        factors = RowFactors(self.encoder.layout.surfaces(encoded.inputs), valuation.demand)
        catalogue = self.encoder.catalogue
        return ValuedPages(self.rule_book, block, encoded, catalogue, valuation.money, factors, self.charge_rule)

    def unscored_pages(self, block: Block) -> ValuedPages:
        """For pages in another ranker's order, which need the rules' columns and the prices, and no inputs."""
        encoded = self.encoder.encode_money(block)
        return ValuedPages(self.rule_book, block, encoded, self.encoder.catalogue, {}, RowFactors(), ChargeRule())

    def row_factors(self, encoded: Encoded) -> RowFactors:
        layout = self.encoder.layout
        return RowFactors(layout.surfaces(encoded.inputs), self.corrections.valuation(encoded, layout).demand)

    def label_columns(self, probabilities: np.ndarray) -> dict[str, np.ndarray]:
        targets = self.encoder.layout.targets
        return {f"p_{label}": probabilities[:, at] for label, at in zip(targets.labels, targets.first, strict=True)}

    def sample_rows(self) -> Inputs:
        """Encoded rows that are typical of its training."""
        assert self.sample
        return self.sample

    def _open_scorer(self, threads: int | None) -> Scorer:
        """Each backend is imported only when it is used, since PyTorch may be absent."""
        layout = self.encoder.layout
        bias = self.corrections.position_bias
        pair_effects = self.corrections.pair_effects
        if self.training:
            from slaterank.decoding.torch_backend import TorchBackend

            backend = TorchBackend.from_weights(layout, self.training.weights, threads)
            return Scorer(backend, layout, bias, pair_effects)

        from slaterank.model.exported import open_exported

        assert self.export
        return open_exported(self.export, self.record, layout, bias, pair_effects, self.sample_rows(), threads)
