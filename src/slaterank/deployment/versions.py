"""Writing a version: its export on the fastest path that holds, with the trained form inside."""

import logging
from dataclasses import replace

from slaterank.deployment.layout import TRAINED, Deployment
from slaterank.errors import ModelError
from slaterank.io.storage import remove_tree
from slaterank.model.export import export
from slaterank.model.export_check import shortlist_holds
from slaterank.model.folder import is_model, version_of
from slaterank.model.ranker import Ranker
from slaterank.model.storing import save_ranker, to_files

log = logging.getLogger(__name__)

_SHORTLISTS = (12, 24)  # the first that keeps the pages' value is served. If none does, all candidates are scored


def write_version(deployment: Deployment, trained: Ranker) -> str:
    """Gives its name. No server looks at it until the state names it."""
    exported = export(trained)
    try:
        exported = export(exported, int8=True)
    except ModelError as error:
        log.warning(f"This version is served without int8. {error}")
    shortlist = next((size for size in _SHORTLISTS if shortlist_holds(trained, exported, size)), 0)
    exported = replace(exported, record=exported.record.model_copy(update={"shortlist": shortlist}))
    name = _write(deployment, exported)
    save_ranker(trained, deployment.models / name / TRAINED)
    return name


def write_held_back(deployment: Deployment, trained: Ranker) -> str:
    """Only the trained form, which `rank` can try and `deploy` can force."""
    return _write(deployment, trained)


def _write(deployment: Deployment, ranker: Ranker) -> str:
    name = version_of(to_files(ranker))
    if not is_model(deployment.models / name):
        remove_tree(deployment.models / name)  # what a killed run left
    save_ranker(ranker, deployment.models / name)
    return name
