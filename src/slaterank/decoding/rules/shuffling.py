"""Exploration within the rules: a set of slots whose every order is legal, put in a uniformly random order."""

from itertools import combinations, islice

import numpy as np

from slaterank.decoding.rules.constraints import Constraints, StackRules
from slaterank.decoding.rules.forms import UNPINNED

# These bound the time that one page takes.
_PAIRS_TRIED = 200
_SLOTS_TRIED = 100


def shuffle_page(constraints: Constraints, top: int | None, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """`constraints` are of a finished page's items, in order. Gives their new order, and which slots were shuffled."""
    size = len(constraints.excluded)
    order = np.arange(size)
    rules = StackRules(constraints, order[None], np.ones((1, size), bool), np.array([size]))
    is_movable = constraints.pinned_slots == UNPINNED
    for form in rules.forms:
        is_movable &= ~form.places(order[None])[0]
    if top:
        is_movable[constraints.earlier_slots + top :] = False
    movable = rng.permutation(np.flatnonzero(is_movable)).tolist()
    slots = _legal_set(rules, movable, size) if rules.forms else movable
    shuffled = np.isin(order, slots if len(slots) > 1 else [])
    order[shuffled] = rng.permutation(order[shuffled])
    return order, shuffled


def _legal_set(rules: StackRules, movable: list[int], size: int) -> list[int]:
    """Grown from a random legal pair, so that over many pages all slots get compared."""

    def is_legal(slots: list[int]) -> bool:
        return all(form.allows_any_order(np.arange(size), slots) for form in rules.forms)

    if len(movable) < 2 or is_legal(movable):
        return movable
    pairs = map(list, islice(combinations(movable, 2), _PAIRS_TRIED))
    slots = next(filter(is_legal, pairs), [])
    for slot in movable[:_SLOTS_TRIED] if slots else ():
        if slot not in slots and is_legal([*slots, slot]):
            slots.append(slot)
    return slots
