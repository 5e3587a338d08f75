"""An encoder's files of formats 1 to 3, which model folders and prepared folders both hold."""

import json
from collections.abc import Mapping

from slaterank.features.saving import FEATURES
from slaterank.features.text.recipe import RECIPE, WEIGHTS, Recipe
from slaterank.io.arrays import Buffer

_RENAMED_STATISTICS = {
    "varying": "varying_features",
    "listed": "catalogue_features",
    "rated": "rate_features",
    "queries": "query_features",
    "searched": "searched_features",
    "likened": "likeness_features",
    "paired": "pair_effect_features",
    "settled": "decided_features",
    "shown_order": "slot_regression",
}


def upgrade_encoder_files(files: Mapping[str, Buffer]) -> Mapping[str, Buffer]:
    """Those of the current format stay as they are."""
    stored = json.loads(bytes(files[FEATURES]))
    if "rated" not in stored["statistics"]:
        return files
    stored["statistics"] = {_RENAMED_STATISTICS.get(key, key): value for key, value in stored["statistics"].items()}
    stored.setdefault("folding", 1)
    upgraded = dict(files)
    text_models = [entry for entry in stored["features"].values() if WEIGHTS in entry["files"]]
    for at, entry in enumerate(text_models):
        entry["values"].setdefault("prompt", "")
        if RECIPE not in entry["files"]:
            entry["files"][RECIPE] = name = f"assumed-{at}-{RECIPE}"
            pooling = entry["files"].get("pooling.json")
            upgraded[name] = _recipe_of_format_2(files[pooling] if pooling else b"{}")
    return upgraded | {FEATURES: json.dumps(stored).encode()}


def _recipe_of_format_2(pooling: Buffer) -> bytes:
    """It pooled by one key of that file."""
    uses_first_token = json.loads(bytes(pooling)).get("pooling_mode_cls_token")
    return Recipe(pooling=["cls" if uses_first_token else "mean"], is_assumed=True).model_dump_json().encode()
