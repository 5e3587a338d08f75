"""Format 4, of release 0.4: model folders, checkpoints and prepared folders."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import yaml

from slaterank.config import Architecture, Config, Derived, parse_config
from slaterank.corrections.price_ceilings import PLAUSIBLE_RISE, Limits, PriceEvidence, highest_selling_price
from slaterank.errors import ModelError
from slaterank.features.saving import FEATURES
from slaterank.features.statistics import Statistics
from slaterank.io.arrays import Buffer, arrays_of, arrays_to_bytes
from slaterank.model.migrations.v2 import feature_shapes

_FAMILIES: list[Derived] = ["matches", "rates", "relative", "above"]
_LAYERS = 2
_FFN_PER_WIDTH = 4
_MIXERS_BY_TOKEN = ("group_attention", "rankmixer")  # whose weights would not fit a further token
_ORDER_PAIRS = "competition/@pairs"


class _Architecture(Architecture):
    layers: int = _LAYERS
    derived: list[Derived] = _FAMILIES


class ConfigWithItsDefaults(Config):
    """A run's name depends on which keys differ from their defaults."""

    model: _Architecture = _Architecture()


def upgrade_files(files: Mapping[str, Buffer]) -> dict[str, Buffer]:
    """Its statistics name no cross inputs and no factors, so the model goes on without them until a warm start.

    Its measured competition came from sums that were biased towards 1, and is dropped.
    """
    upgraded = dict(files)
    text = bytes(files["config.yaml"]).decode("utf-8-sig")
    config = parse_config(text, "config.yaml")
    state = json.loads(bytes(files["state.json"]))
    if state["network_digest"] not in (_digest(config), ""):
        raise ModelError(
            "config.yaml has been changed in its columns, labels, groups or model. Edit only `rank` and `gate`."
        )
    state["network_digest"] = ""
    state["record"].pop("competition", None)
    if exclusivity := state["record"].pop("exclusivity", 0):
        upgraded["competition.safetensors"] = arrays_to_bytes({"charge": np.array([0, exclusivity], float)})
    upgraded["state.json"] = json.dumps(state).encode()

    raw = yaml.safe_load(text)
    if set(config.model.derived) == set(_FAMILIES):
        raw["model"]["derived"] = Architecture().derived
    upgraded["config.yaml"] = yaml.safe_dump(raw, sort_keys=False).encode()

    if config.model.mixer in _MIXERS_BY_TOKEN:
        stored = json.loads(bytes(files[FEATURES]))
        stored["statistics"]["cross_group"] = "@relative"
        upgraded[FEATURES] = json.dumps(stored).encode()

    if (name := "running-sums.safetensors") in files:
        sums = arrays_of(files[name])
        kept = {key: sums[key] for key in sums if key == _ORDER_PAIRS or not key.startswith("competition/")}
        upgraded[name] = arrays_to_bytes(kept)
    return upgraded


def price_evidence(stored: PriceEvidence) -> PriceEvidence:
    """Its limits went by shares of the orders alone, which buried a dear category."""
    overall, *rises = stored.limits
    limits = Limits(max(overall, highest_selling_price(stored.items)), *np.maximum(rises, PLAUSIBLE_RISE).tolist())
    return PriceEvidence(limits, stored.items)


def config_to_resume(config: Config, tensors: Mapping[str, Any]) -> Config:
    """With the decoder that the checkpoint has, unless the config names another."""
    sizes = {"layers": sum(name.startswith("weights/") and name.endswith(".distance_bias") for name in tensors)}
    feed = tensors.get("weights/decoder.layers.0.feed.1.weight")
    sizes["ffn"] = _FFN_PER_WIDTH * config.model.width if feed is None else len(feed)
    unnamed = {key: size for key, size in sizes.items() if key not in config.model.model_fields_set}
    return config.model_copy(update={"model": config.model.model_copy(update=unnamed)})


def config_as_it_was(config: Config) -> Config:
    raw = config.model_dump(mode="json")
    raw["model"]["derived"] = [family for family in config.model.derived if family in _FAMILIES]
    return ConfigWithItsDefaults(**raw)


def checkpoint_statistics(statistics: Statistics) -> Statistics:
    return statistics.model_copy(update={"factor_features": [], "cooccurrence_features": [], "vector_pairs": []})


def prepared_settings(settings: dict[str, Any], config: Config) -> dict[str, Any]:
    """Such a folder has no cross inputs, and suits a config with or without them."""
    has_crosses = "crosses" in config.model.derived and set(settings.get("model.derived", ())) == set(_FAMILIES)
    return settings | {"model.derived": sorted([*_FAMILIES, "crosses"])} if has_crosses else settings


def _digest(config: Config) -> str:
    sections = config.model_dump(mode="json", include={"columns", "labels", "gains", "model"}, exclude_none=True)
    for later_key in ("position_bias", "factors"):
        sections["model"].pop(later_key, None)
    for unordered in ("gates", "derived"):
        sections["model"][unordered].sort()
    features = feature_shapes(config)
    return hashlib.sha256(json.dumps([sections, features], sort_keys=True).encode()).hexdigest()
