"""Writing a version: its export on the fastest path that holds, with the trained form inside."""

import logging
from dataclasses import replace

from slaterank.deployment.layout import TRAINED, Deployment
from slaterank.errors import ModelError
from slaterank.io.storage import Place, remove_tree
from slaterank.model.export import export
from slaterank.model.export_check import shortlist_holds
from slaterank.model.folder import is_model, version_of, write_folder
from slaterank.model.ranker import Ranker
from slaterank.model.storing import open_ranker, save_ranker, to_files

log = logging.getLogger(__name__)

_SHORTLISTS = (12, 24)  # the first that keeps the pages' value is served. If none does, all candidates are scored


def write_version(deployment: Deployment, trained: Ranker) -> str:
    """Gives its name. No server looks at it until the state names it."""
    name = _write(deployment, _exported(deployment, trained))
    _replace(trained, deployment.models / name / TRAINED)
    return name


def export_again(deployment: Deployment, name: str) -> None:
    """From its trained form, where the exported one is damaged."""
    folder = deployment.models / name
    write_folder(folder, to_files(_exported(deployment, open_ranker(folder / TRAINED))), is_repair=True)


def _exported(deployment: Deployment, trained: Ranker) -> Ranker:
    exported = export(trained, templates=deployment.graph_templates)
    try:
        exported = export(exported, int8=True)
    except ModelError as error:
        log.warning(f"This version is served without int8. {error}")
    shortlist = next((size for size in _SHORTLISTS if shortlist_holds(trained, exported, size)), 0)
    return replace(exported, record=exported.record.model_copy(update={"shortlist": shortlist}))


def write_held_back(deployment: Deployment, trained: Ranker) -> str:
    """Only the trained form, which `rank` can try and `deploy` can force."""
    return _write(deployment, trained)


def _write(deployment: Deployment, ranker: Ranker) -> str:
    name = version_of(to_files(ranker))
    _replace(ranker, deployment.models / name)
    return name


def _replace(ranker: Ranker, place: Place) -> None:
    if not is_model(place):
        remove_tree(place)  # what a killed run left
    save_ranker(ranker, place)
