"""Keeping what was edited in a served folder's `rank` section, when a new export replaces the folder."""

import logging
from typing import Any

from slaterank.config import Config, Rank, parse_config
from slaterank.errors import ConfigError, ModelError
from slaterank.io.storage import Place
from slaterank.model.folder import CONFIG, is_model, locate_file, read_manifest

log = logging.getLogger(__name__)


def with_edits_of(place: Place, config: Config) -> Config:
    """`config`, with each key of `rank` that was changed by hand in the model at `place`."""
    if not is_model(place):
        return config
    manifest = read_manifest(place)
    file = locate_file(place, manifest, CONFIG)
    own = config.rank.model_dump(mode="json")
    try:
        served = parse_config(file.read_bytes().decode("utf-8-sig"), str(file)).rank
        edits = _edits(served, manifest.rank, own)
        edited = Config(**config.model_dump(mode="json") | {"rank": own | edits})
    except FileNotFoundError:
        return config
    except (ConfigError, UnicodeDecodeError) as error:
        raise ModelError(
            f"The edits in {file} cannot be kept: {error} Mend or remove that file, and export again."
        ) from None
    if edits:
        keys = ", ".join(f"rank.{key}" for key in edits)
        log.warning(f"Kept what was edited in {file}, in place of the model's own: {keys}. Edit it there to change it.")
    return edited


def _edits(served: Rank, written: dict[str, Any] | None, new: dict[str, Any]) -> dict[str, Any]:
    """A folder with no record of what was `written` may have had any of its values edited."""
    now = served.model_dump(mode="json", exclude_unset=written is None)
    before = written or {"rules": []}
    return {key: value for key, value in now.items() if value != before.get(key) and value != new[key]}
