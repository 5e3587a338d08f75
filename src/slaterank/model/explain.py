"""An item's value in parts: a base, each group, the items above, the slot, the price and any charge."""

import numpy as np

from slaterank.decoding.backend import STACK_ROWS
from slaterank.decoding.scorer import RowFactors, Scorer
from slaterank.decoding.search import Candidates, Placed
from slaterank.features.layout import Inputs
from slaterank.model.ranker import Ranker

_PATHS = 12  # orders of the groups that are averaged. Each starts from another training row, and has its reverse


def explain(ranker: Ranker, candidates: Candidates, placed: Placed) -> dict[str, np.ndarray]:
    """Per placed item.

    The groups' parts are sampled Shapley values of the item alone in the first slot. They start from a typical
    training row, which gives the base, and put the item's own groups in, one after another.
    """
    inputs = candidates.inputs.take(placed.row)
    value_weights = candidates.value_weights[placed.row]
    values = (placed.probabilities * value_weights).sum(axis=1)
    scorer = ranker.scorer
    layout = ranker.encoder.layout
    groups = list(layout.groups)
    columns = {group: layout.columns_of(field for field in layout.fields if field.group == group) for group in groups}

    on_surface = RowFactors(candidates.factors.take(placed.row).surfaces)  # the price's demand is a part of its own

    def value_alone(rows: Inputs) -> np.ndarray:
        return (scorer.probabilities(_logits_alone(scorer, rows), 0, on_surface) * value_weights).sum(axis=1)

    stand_alone_value = value_alone(inputs)
    background = ranker.sample_rows()
    parts = {name: np.zeros(len(values)) for name in ("base", *groups)}
    for start, order in zip(np.linspace(0, len(background.ids) - 1, _PATHS), _orders(groups), strict=True):
        mixed = background.take(np.full(len(values), int(start)))
        before = value_alone(mixed)
        parts["base"] += before / _PATHS
        for group in order:
            for array, at in columns[group].items():
                getattr(mixed, array)[:, at] = getattr(inputs, array)[:, at]
            after = stand_alone_value if group == order[-1] else value_alone(mixed)
            parts[group] += (after - before) / _PATHS
            before = after
    in_context = (scorer.probabilities(placed.logits, 0, on_surface) * value_weights).sum(axis=1)
    in_slot = (scorer.probabilities(placed.logits, placed.slot, on_surface) * value_weights).sum(axis=1)
    parts |= {"@above": in_context - stand_alone_value, "@slot": in_slot - in_context}
    if ranker.config.columns.price:
        parts["@price"] = values - in_slot
    return parts | {"@competition": placed.value - values} if candidates.charge else parts


def _orders(groups: list[str]) -> list[list[str]]:
    rng = np.random.default_rng(0)
    orders = [[groups[at] for at in rng.permutation(len(groups))] for _ in range(_PATHS // 2)]
    return orders + [order[::-1] for order in orders]


def _logits_alone(scorer: Scorer, inputs: Inputs) -> np.ndarray:
    logits = [np.zeros((0, len(scorer.layout.targets)))]
    for start in range(0, len(inputs.ids), STACK_ROWS):
        logits.append(scorer.logits_on_top(scorer.backend.encode(inputs.take(np.s_[start : start + STACK_ROWS]))))
    return np.concatenate(logits)
