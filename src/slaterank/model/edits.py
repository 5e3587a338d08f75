"""Keeping what was edited in a served folder's `rank` and `gate` sections, when a new export replaces the folder."""

import logging
from typing import Any

from slaterank.config import Config, parse_config
from slaterank.errors import ConfigError, ModelError
from slaterank.io.storage import Place
from slaterank.model.folder import CONFIG, is_model, locate_file, read_manifest

log = logging.getLogger(__name__)


def editable_keys(config: Config, exclude_unset: bool = False) -> dict[str, Any]:
    """The keys of `rank`, and `gate` as one more."""
    sections = config.model_dump(mode="json", include={"rank", "gate"}, exclude_unset=exclude_unset)
    return sections.pop("rank", {}) | sections


def with_edits_of(place: Place, config: Config) -> Config:
    """`config`, with each key of `rank` that was changed by hand in the model at `place`."""
    if not is_model(place):
        return config
    manifest = read_manifest(place)
    file = locate_file(place, manifest, CONFIG)
    editable = editable_keys(config)
    try:
        served = parse_config(file.read_bytes().decode("utf-8-sig"), str(file))
        edits = _edits(served, manifest.rank, editable)
        rank = editable | edits
        edited = Config(**config.model_dump(mode="json") | {"gate": rank.pop("gate"), "rank": rank})
    except FileNotFoundError:
        return config
    except (ConfigError, UnicodeDecodeError) as error:
        raise ModelError(
            f"The edits in {file} cannot be kept: {error} Fix or remove that file, and export again."
        ) from None
    if edits:
        keys = ", ".join(key if key == "gate" else f"rank.{key}" for key in edits)
        log.warning(f"Kept what was edited in {file}, in place of the model's own: {keys}. Edit it there to change it.")
    return edited


def _edits(served: Config, written: dict[str, Any] | None, new: dict[str, Any]) -> dict[str, Any]:
    """A folder with no record of what was `written` may have had any of its values edited."""
    now = editable_keys(served, exclude_unset=written is None)
    before: dict[str, Any] = {"rules": [], "gate": []} | (written or {})
    before["competition"] = before.get("competition") or 0  # null means 0
    return {key: value for key, value in now.items() if value != before.get(key) and value != new[key]}
