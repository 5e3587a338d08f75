"""`apply`: checking a policy or a config, saying what it changes, and putting it in place."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from slaterank.config import Config, changed, with_sizes_of
from slaterank.config.policy import MAIN, UPSTREAM, Arm, Policy
from slaterank.config.yaml_text import read_text, read_yaml
from slaterank.decoding.search import build_pages
from slaterank.deployment.catalogues import current_items, use_current_items
from slaterank.deployment.configs import checked_config, config_digest, config_in_force
from slaterank.deployment.days import join_settings
from slaterank.deployment.edits import edit_problem
from slaterank.deployment.layout import Deployment
from slaterank.deployment.policies import PolicyNote, accept_policy, checked_policy, policy_in_force
from slaterank.deployment.requests import sampled_requests
from slaterank.deployment.state import State
from slaterank.deployment.waiting import waiting_features, waiting_labels
from slaterank.errors import ConfigError
from slaterank.io.atomic import write_bytes
from slaterank.io.storage import Place
from slaterank.logs.pages import Pages
from slaterank.model.batch import FilePages
from slaterank.model.ranker import Ranker
from slaterank.model.storing import with_config
from slaterank.preparation.prepared import has_same_model

_COMPARED_SLOTS = 20


def apply(file: Place, deployment: Deployment, is_dry_run: bool) -> dict[str, Any]:
    text = read_text(file, "It is a policy or a config, in YAML.")
    raw = read_yaml(text, str(file))
    only_a_configs = Config.model_fields.keys() - Policy.model_fields.keys()
    is_config = isinstance(raw, dict) and not only_a_configs.isdisjoint(raw)
    state = deployment.state()
    result = (_try_config if is_config else _try_policy)(deployment, state, text, str(file))
    if not is_dry_run and is_config:
        write_bytes(deployment.config_file, text.encode())
    elif not is_dry_run:
        accept_policy(deployment, state, was_watched=False)  # an edit in place, that nobody has seen yet
        write_bytes(deployment.policy_file, text.encode())
        accept_policy(deployment, state, was_watched=True)
    return {"kind": "config" if is_config else "policy", "applied": not is_dry_run, **result}


def _try_policy(deployment: Deployment, state: State, text: str, origin: str) -> dict[str, Any]:
    policy = checked_policy(deployment, state, text, origin)
    earlier = policy_in_force(deployment, state).policy
    live = _open(deployment, state, state.live)
    ranker = live.under(policy)
    for problem in ranker.rule_book.skipped:
        raise ConfigError(f"{origin}: {problem}")
    changes = [*_policy_changes(earlier, policy), *ranker.rule_watch().sentences(of_unseen_columns=False)]

    pairs = {MAIN: (live.under(earlier), ranker)}  # a new arm's pages are compared with MAIN's
    for name, arm in policy.arms.items():
        before = earlier.arms.get(name)
        if arm.model != UPSTREAM and not (before and before.model == UPSTREAM):
            as_it_was = _as_arm(deployment, state, live, earlier, before)
            pairs[name] = (as_it_was, _as_arm(deployment, state, live, policy, arm))
    return {"changes": changes, **_changed_pages(deployment, pairs)}


def _policy_changes(earlier: Policy, policy: Policy) -> Iterator[str]:
    added = sum(rule not in earlier.rules for rule in policy.rules)
    removed = sum(rule not in policy.rules for rule in earlier.rules)
    if added or removed:
        yield f"Rules: {added} added, {removed} removed."
    if earlier.values != policy.values:
        yield "The value of a page changes."
    if earlier.explore != policy.explore:
        yield f"{policy.explore:.1%} of the pages are shuffled, in place of {earlier.explore:.1%}."
    yield from _arm_changes(earlier, policy)


def _arm_changes(earlier: Policy, policy: Policy) -> Iterator[str]:
    before, after = (PolicyNote.of(each, None) for each in (earlier, policy))
    for arm in {**before.shares, **after.shares}:
        if arm not in after.shares:
            yield f"The arm '{arm}' ends. Its tests keep their results."
        elif arm not in before.shares:
            yield f"The arm '{arm}' starts, with {after.shares[arm]:.0%} of the visitors."
        elif before.definitions.get(arm) != after.definitions.get(arm):
            yield f"The arm '{arm}' is defined anew, so its tests are reset. Their results so far are kept."
        elif before.shares[arm] != after.shares[arm]:
            yield f"The arm '{arm}' goes from {before.shares[arm]:.0%} to {after.shares[arm]:.0%} of the visitors."
    places = {arm: at for at, arm in enumerate(earlier.arms)}
    if moved := [f"'{arm}'" for at, arm in enumerate(policy.arms) if places.get(arm, at) != at]:
        yield f"The order of the arms changes, so {' and '.join(moved)} may get other visitors."
    if before.control != after.control:
        yield f"The control is '{after.control}', in place of '{before.control}'."


def _try_config(deployment: Deployment, state: State, text: str, origin: str) -> dict[str, Any]:
    earlier = config_in_force(deployment, state).config
    live = _open(deployment, state, state.live)
    try:
        config = checked_config(deployment, state, text)
    except ConfigError as error:
        raise ConfigError(str(error).replace(str(deployment.config_file), origin)) from None
    if problem := edit_problem(deployment, state, config, live):
        raise ConfigError(problem.replace(str(deployment.config_file), origin, 1))

    changes = []
    if join_settings(config) != join_settings(earlier) and state.open_days:
        changes.append(f"The last {len(state.open_days)} days are joined again.")
    waiting = waiting_features(config, state, live.config, current_items(deployment, state, config))
    waiting += waiting_labels(config, state, live.config)
    changes += [f"'{name}' is logged from now on, and waits until a day has it." for name in waiting]
    if not has_same_model(live.config, changed(with_sizes_of(live.config.model, config))):
        changes.append(
            "The network changes. Its new parts are trained anew on the latest days, and must pass the gate."
        )
    elif config_digest(config) != config_digest(earlier):
        changes.append("The next `daily` goes on from the live version with these settings. Nothing is reset.")
    if config.data.items != earlier.data.items and config.data.items:
        changes.append(f"The next `daily` checks the catalogue at {config.data.items}, and takes it up.")
    if config.rank == live.config.rank or waiting:
        return {"changes": changes, "requests": 0, "changed_pages": {}}
    policy = policy_in_force(deployment, state).policy
    edited = with_config(live, live.config.model_copy(update={"rank": config.rank}))
    return {"changes": changes, **_changed_pages(deployment, {MAIN: (live.under(policy), edited.under(policy))})}


def _open(deployment: Deployment, state: State, version: str) -> Ranker:
    ranker = deployment.open_version(version)
    use_current_items(ranker, deployment, state, config_in_force(deployment, state).config)
    return ranker


def _as_arm(deployment: Deployment, state: State, live: Ranker, policy: Policy, arm: Arm | None) -> Ranker:
    return (_open(deployment, state, arm.own_model) if arm and arm.own_model else live).under(policy, arm)


def _changed_pages(deployment: Deployment, pairs: dict[str, tuple[Ranker, Ranker]]) -> dict[str, Any]:
    """Per arm, how many of the sampled requests get other items, or another order, in their first slots."""
    requests = sampled_requests(deployment, [ranker for pair in pairs.values() for ranker in pair])
    if requests is None:
        return {"requests": 0, "changed_pages": {}}
    counts = {}
    for arm, pair in pairs.items():
        before, after = (_slots(ranker, requests) for ranker in pair)
        counts[arm] = len(np.unique(requests.spread(np.arange(len(requests.lengths)))[before != after]))
    return {"requests": len(requests.lengths), "changed_pages": counts}


def _slots(ranker: Ranker, requests: Pages) -> np.ndarray:
    """Each candidate's, or -1."""
    placed = build_pages(ranker.scorer, FilePages(ranker, requests).candidates(), ranker.search(_COMPARED_SLOTS))
    slots = np.full(requests.lengths.sum(), -1)
    slots[placed.row] = placed.slot
    return slots
