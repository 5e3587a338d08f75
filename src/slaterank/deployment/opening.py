"""A model by its path, where a deployment means its live version, with its catalogue and under its policy."""

import logging

from slaterank.deployment.catalogues import use_current_items
from slaterank.deployment.configs import config_in_force
from slaterank.deployment.layout import Deployment, trained_form
from slaterank.deployment.policies import policy_in_force
from slaterank.io.reading import Source
from slaterank.io.storage import Place, locate
from slaterank.model.ranker import Ranker
from slaterank.model.storing import open_ranker, read_newer_catalogue, use_catalogue

log = logging.getLogger(__name__)


def open_model(where: str | Place, items: Source = None, trained: bool = False) -> Ranker:
    """`trained` asks for the PyTorch weights."""
    deployment = Deployment.find(where)
    if deployment is None:
        place = locate(where)
        return open_ranker(trained_form(place) if trained else place, items)
    state = deployment.state()
    ranker = deployment.open_version(state.live, trained)
    if items is None:
        use_current_items(ranker, deployment, state, config_in_force(deployment, state).config)
    else:
        use_catalogue(ranker, read_newer_catalogue(ranker, items))
    in_force = policy_in_force(deployment, state)
    if in_force.refusal:
        log.warning(in_force.refusal)
    return ranker.under(in_force.policy)
