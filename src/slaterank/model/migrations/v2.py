"""Format 2, of release 0.2: model folders and checkpoints."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from slaterank.config import Config, parse_config
from slaterank.errors import ModelError
from slaterank.features.statistics import Statistics
from slaterank.io.arrays import Buffer, arrays_of, arrays_to_bytes

_STEP_MODULES = ("decoder", "head", "relations")  # its compiled module ran the others too
_NORM_EPSILON = 1e-5


def upgrade_files(files: Mapping[str, Buffer]) -> dict[str, Buffer]:
    upgraded = dict(files)
    state = json.loads(bytes(files["state.json"]))
    config = parse_config(bytes(files["config.yaml"]).decode("utf-8-sig"), "config.yaml")
    if state["network_digest"] not in (_digest(config), ""):
        raise ModelError("config.yaml has been changed in its labels, groups or model. Only `rank` may be edited.")
    state["network_digest"] = ""
    if "embed.onnx" in files:
        upgraded.pop("shown.onnx", None)
    upgraded["state.json"] = json.dumps(state).encode()

    if "native.safetensors" in files:
        weights = arrays_of(files["native.safetensors"])
        weights = {name: weight for name, weight in weights.items() if name.partition(".")[0] in _STEP_MODULES}
        weights["decoder.norm.epsilon"] = np.array([_NORM_EPSILON], np.float32)
        upgraded["native.safetensors"] = arrays_to_bytes(weights)
    return upgraded


def upgrade_checkpoint(progress: dict[str, Any], tensors: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its run name was a digest of inputs that are now coded a little differently, so it is dropped."""
    name = "extrapolation.slope"
    if (slope := tensors.get(f"weights/{name}")) is not None:  # it was not trained, and so had no optimiser state
        tensors = tensors | {f"average/{name}": slope.clone(), f"state/step/{name}": slope.new_zeros(())}
        tensors |= {f"state/{moment}/{name}": slope * 0 for moment in ("exp_avg", "exp_avg_sq")}
    return progress | {"format": 3, "record": progress["record"] | {"run": ""}}, tensors


def checkpoint_statistics(statistics: Statistics, tensors: Mapping[str, Any]) -> Statistics:
    """With as many slots as the run's longest page had."""
    slots = np.arange(len(tensors["weights/position.slot"]))
    rates = np.array(statistics.slot_rates).take(slots, axis=0, mode="clip")
    return statistics.model_copy(update={"slot_rates": rates.tolist(), "slot_rows": []})


def feature_shapes(config: Config) -> list[tuple[object, ...]]:
    """As the digests of formats 1 to 4 list them."""
    return [
        (group, name, spec.kind, spec.encoding, spec.bins, spec.dim, spec.max_length)
        for group, members in config.groups.items()
        for name, spec in members.items()
    ]


def _digest(config: Config) -> str:
    model = config.model
    features = feature_shapes(config)
    sizes = (model.width, model.layers, model.heads, model.hidden, model.tokenizer, model.mixer, model.energy_norm)
    options = (model.funnel, sorted(model.gates), sorted(model.tokens.items()), sorted(model.derived), model.residual)
    gains = sorted((label, sorted(gains.items())) for label, gains in config.gains.items())
    described = (config.columns.item, config.labels, gains, features, sizes, options)
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()
