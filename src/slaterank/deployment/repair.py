"""Making sure that the live version opens, and each version that the policy names."""

import logging

from slaterank import clock
from slaterank.config.policy import Policy
from slaterank.deployment.layout import Deployment
from slaterank.deployment.state import State
from slaterank.errors import ModelError
from slaterank.model.ranker import Ranker

log = logging.getLogger(__name__)


def open_live(deployment: Deployment, state: State, policy: Policy) -> Ranker:
    """A damaged export is made again from the trained form. If both are damaged, an earlier version becomes live."""
    for name in {arm.own_model for arm in policy.arms.values()} - {state.live}:
        if name and not _repaired(deployment, state, name):
            state.versions[name].is_kept = False
    for name in (state.live, *state.fallbacks):
        if ranker := _repaired(deployment, state, name):
            if name != state.live:
                log.warning(f"{name} is live in its place, and learns the days since.")
                state.versions[state.live].outcome = "rolled back"
                state.versions[state.live].is_kept = False
                state.promote(name, clock.now())
                state.attempt.config = ""
            return ranker
    raise ModelError(f"No version in {deployment.models} opens. Restore one from a copy, or deploy a model.")


def _repaired(deployment: Deployment, state: State, name: str) -> Ranker | None:
    try:
        return deployment.open_version(name)
    except ModelError as error:
        log.warning(str(error))
    from slaterank.deployment.versions import export_again

    try:
        export_again(deployment, name)
    except ModelError as error:
        log.warning(str(error))
        return None
    log.warning(f"The version {name} is exported again from its trained form.")
    state.rewrites += 1
    return deployment.open_version(name)
