"""From a backend's relevance logits to probabilities: pair effects, position bias and the funnel."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from slaterank.corrections.pair_effects import PairEffects
from slaterank.corrections.position_bias import PositionBias
from slaterank.decoding.backend import STACK_ROWS, Backend, ItemStates, KVCache, shown_by_steps, stacks
from slaterank.errors import ModelError
from slaterank.features.layout import Inputs, Layout
from slaterank.logs.labels import NO_PARENT
from slaterank.logs.pages import slots_of_rows

_LONGEST_AT_ONCE = 256  # a longer page is scored slot by slot
LOGIT_CLIP = 30


class RowFactors(NamedTuple):
    """What a row's probabilities depend on, besides its logits and its slot."""

    surfaces: np.ndarray | None = None  # [rows]: as `Layout.surfaces` gives them
    demand: np.ndarray | None = None  # [rows, targets]: it lowers the probabilities of prices beyond the evidence

    def take(self, rows: np.ndarray) -> "RowFactors":
        return RowFactors(*(None if array is None else array[rows] for array in self))


_NO_FACTORS = RowFactors()


@dataclass
class Scorer:
    backend: Backend
    layout: Layout
    position_bias: PositionBias
    pair_effects: PairEffects
    compile_search: Callable[["Scorer"], Callable[..., Any]] | None = None  # where the backend is the native one
    _on_surfaces: dict[int, "Scorer"] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def compiled_search(self) -> Callable[..., Any] | None:
        return self.compile_search and self.compile_search(self)

    def on_surface(self, surface: int) -> "Scorer":
        """For pages that all have this one."""
        if surface not in self._on_surfaces:
            self._on_surfaces[surface] = replace(self, position_bias=self.position_bias.on_surface(surface))
        return self._on_surfaces[surface]

    @property
    def stack_rows(self) -> int:
        return 1 if self.backend.one_page_per_call else STACK_ROWS

    @cached_property
    def slot_factors(self) -> np.ndarray:
        """[slots]: how a slot scales the first label's probability, for an item with the usual rate."""
        bias = self.position_bias
        slots = np.arange(max(len(bias.logits), len(bias.examination)))
        priors = np.array(self.layout.priors)
        probabilities = self.probabilities(np.tile(np.log(priors / (1 - priors)), (len(slots), 1)), slots)[:, 0]
        return probabilities / probabilities[0]

    def shown_logits(self, inputs: Inputs, lengths: np.ndarray) -> np.ndarray:
        """[rows, targets]: relevance logits of pages in the order given."""
        return self.shown_and_pointwise_logits(inputs, lengths, with_pointwise=False)[0]

    def shown_and_pointwise_logits(
        self, inputs: Inputs, lengths: np.ndarray, with_pointwise: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        logits, pointwise = np.zeros((2, len(inputs.ids), len(self.layout.targets)), np.float32)
        for stack in stacks(lengths, self.stack_rows):
            rows = stack.rows[stack.real]
            states = self.backend.encode(inputs.take(rows))
            if stack.rows.shape[1] > _LONGEST_AT_ONCE:
                logits[rows] = shown_by_steps(self.backend, states, stack.packed_rows)[stack.real]
            else:
                logits[rows] = self.backend.shown(states, stack.packed_rows)[stack.real]
            if with_pointwise:
                pointwise[rows] = self.pointwise_logits(states)
        check_finite(logits)
        categories = self.pair_effects.categories(inputs, self.layout)
        return logits + self.pair_effects.shown(categories, slots_of_rows(lengths)), pointwise

    def pointwise_logits(self, states: ItemStates) -> np.ndarray:
        """[rows, targets], which no order of the page changes."""
        return states.pointwise if self.layout.config.model.residual else self.logits_on_top(states)

    def logits_on_top(self, states: ItemStates) -> np.ndarray:
        """[rows, targets], with no item above."""
        rows = np.arange(len(states.vector))[None]
        return self.backend.step(states, rows, KVCache.allocate(1, 0, self.backend.cache_widths))[0][0]

    def probabilities(
        self, logits: np.ndarray, slots: np.ndarray | int, factors: RowFactors = _NO_FACTORS
    ) -> np.ndarray:
        """Relevance logits [..., targets] in `slots` [...], from 0 -> each target's probability."""
        bias = self.position_bias
        probabilities = np.exp(np.minimum(-bias.logits.take(slots, axis=0, mode="clip") - logits, LOGIT_CLIP))
        probabilities += 1
        np.reciprocal(probabilities, out=probabilities)
        examined = bias.examined(slots, factors.surfaces)
        for target, parent in enumerate(self.layout.targets.parents.tolist()):
            of_target = probabilities[..., target]
            of_target *= examined if parent == NO_PARENT else probabilities[..., parent]
        return probabilities if factors.demand is None else probabilities * factors.demand


def check_finite(logits: np.ndarray) -> None:
    if not np.isfinite(logits).all():
        raise ModelError("The model gave a score that is not finite. Check the library versions, or train it again.")
