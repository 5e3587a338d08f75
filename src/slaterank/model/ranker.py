"""The internal model: everything that a folder holds, and the scorer made of it."""

import logging
import os
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from slaterank.config import Config
from slaterank.config.policy import Policy
from slaterank.decoding.competition import ChargeRule
from slaterank.decoding.decode import Search
from slaterank.decoding.pair_effects import PairEffects
from slaterank.decoding.price_evidence import PriceEvidence
from slaterank.decoding.revenue import RevenueFactors
from slaterank.decoding.scorer import PositionBias, Scorer
from slaterank.features.block import Block
from slaterank.features.encoder import Encoded, Encoder
from slaterank.features.layout import Inputs
from slaterank.io.notation import Notation
from slaterank.model.parts import Export, Record, TrainingState
from slaterank.model.plan import RequestPlan
from slaterank.model.rule_watch import RuleWatch
from slaterank.model.terms import Offers, RuleBook

log = logging.getLogger(__name__)

_DOUBTED = 0.5  # of its demand, below which a price is reported


@dataclass
class Ranker:
    encoder: Encoder
    record: Record
    position_bias: PositionBias | None  # None until it is read from graphs that hold it
    pair_effects: PairEffects
    sample: Inputs | None = None  # some encoded training rows, for the export's check and for explanations
    training: TrainingState | None = None
    export: Export | None = None
    revenue: RevenueFactors = field(default_factory=RevenueFactors)
    price_evidence: dict[str, PriceEvidence] = field(default_factory=dict)  # per kind of money
    policy: Policy | None = None  # it is the shop's, and is never saved with the model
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
    def competition(self) -> float:
        """The λ that items are charged by. Too high a one costs more than too low a one, so `auto` is cautious."""
        setting = self.config.rank.competition
        return 0.0 if setting == "auto" else setting

    @property
    def exclusivity(self) -> float:
        """Under `auto`, pages that hold one order at most are also evidence of competition."""
        return self.record.exclusivity if self.config.rank.competition == "auto" else 0.0

    def under(self, policy: Policy | None) -> "Ranker":
        """The same model, with its backend shared, under a policy. What cannot hold is warned of."""
        ranker = copy(self)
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

    def offers(self, block: Block) -> Offers:
        encoded = self.encoder.encode(block)
        money = {
            name: amounts * self._within_evidence(name, encoded)
            for name, amounts in encoded.money.items()
            if name != "gmv"
        }
        if "gmv" in encoded.money:
            money = {"gmv": encoded.money["gmv"] * self.revenue.of(encoded.inputs, self.encoder.layout)} | money
        charge = ChargeRule(self.competition, self.exclusivity)
        return Offers(self.rule_book, block, encoded, self.encoder.catalogue, money, self.demand(encoded), charge)

    def demand(self, encoded: Encoded) -> np.ndarray | None:
        """[rows, targets]: the factor on the probabilities, if some price lies beyond the evidence."""
        factors = self._within_evidence("gmv", encoded)
        if np.all(factors == 1):
            return None
        targets = self.encoder.layout.targets
        return np.where(np.arange(len(targets)) >= targets.first[-1], np.reshape(factors, (-1, 1)), 1)

    def label_columns(self, probabilities: np.ndarray) -> dict[str, np.ndarray]:
        targets = self.encoder.layout.targets
        return {f"p_{label}": probabilities[:, at] for label, at in zip(targets.labels, targets.first, strict=True)}

    def sample_rows(self) -> Inputs:
        """Encoded rows that are typical of its training."""
        assert self.sample
        return self.sample

    def _within_evidence(self, name: str, encoded: Encoded) -> np.ndarray | float:
        if name not in self.price_evidence or name not in encoded.money:
            return 1.0
        factors = self.price_evidence[name].demand(encoded.money[name], encoded.item_hashes, encoded.lengths)
        encoded.money_issues["beyond_evidence", self.config.money[name]] = int(np.count_nonzero(factors < _DOUBTED))
        return factors

    def _open_scorer(self, threads: int | None) -> Scorer:
        """Each backend is imported only when it is used, since PyTorch may be absent."""
        layout = self.encoder.layout
        if self.training:
            from slaterank.decoding.torch_backend import TorchBackend

            assert self.position_bias
            backend = TorchBackend.from_weights(layout, self.training.weights, threads)
            return Scorer(backend, layout, self.position_bias, self.pair_effects)

        from slaterank.model.exported import open_exported

        assert self.export
        return open_exported(
            self.export, self.record, layout, self.position_bias, self.pair_effects, self.sample_rows(), threads
        )
