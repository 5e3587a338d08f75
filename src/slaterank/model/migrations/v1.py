"""Format 1, of release 0.1: model folders and checkpoints."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import yaml

from slaterank import limits
from slaterank.config import Config, parse_config
from slaterank.errors import ModelError
from slaterank.features.derived.counts import CountTable, tables_to_arrays
from slaterank.features.hashing import hash_ids
from slaterank.features.kinds import FeatureSet
from slaterank.features.layout import MISSING_NUMBER, Inputs, Layout
from slaterank.features.saving import COUNTS, FEATURES, ITEMS
from slaterank.io.arrays import Arrays, Buffer, arrays_of, arrays_to_bytes, table_of, table_to_bytes
from slaterank.model.migrations.v2 import feature_shapes

T = TypeVar("T")
_RENAMED = {"head.merit.": "head.", "head.slot": "position.slot", "head.trend": "position.trend"}
_RESERVED_ENTRIES = 2  # the first rows of an ids file stood for "missing" and "unknown"
_ASSUMED_ROWS = 1_000  # behind the knots, where the folder's counts do not say
_SAMPLE_ROWS = 240


def upgrade_files(files: Mapping[str, Buffer]) -> dict[str, Buffer]:
    config = _config(files)
    state = json.loads(bytes(files["state.json"]))
    if state["shape"] != _shape(config):
        raise ModelError("config.yaml has been changed in its labels, groups or model. Only `rank` may be edited.")
    upgraded = {name: data for name, data in files.items() if name.endswith(".onnx") or name == ITEMS}
    upgraded["config.yaml"] = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False).encode()
    upgraded["state.json"] = json.dumps({"network_digest": "", "record": state["record"]}).encode()
    return upgraded | _encoder_files(config, state["statistics"], files) | _training_files(files)


def renamed(tensors: Mapping[str, T]) -> dict[str, T]:
    """Weights, or optimiser state that is named after them."""

    def new_name(name: str) -> str:
        return next((name.replace(old, new) for old, new in _RENAMED.items() if old in name), name)

    return {new_name(name): tensor for name, tensor in tensors.items()}


def upgrade_progress(progress: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's header. Its run name was a digest of arrays that are no longer made, so it is dropped."""
    return progress | {"format": 2, "first_format": 1, "residual": False, "record": progress["record"] | {"run": ""}}


def _config(files: Mapping[str, Buffer]) -> Config:
    config = parse_config(bytes(files["config.yaml"]).decode("utf-8-sig"), "config.yaml")
    config.model = config.model.model_copy(update={"residual": False})
    if "depth" not in config.rank.model_fields_set:
        config.rank = config.rank.model_copy(update={"depth": limits.PAGE_ITEMS})
    return config


def _shape(config: Config) -> str:
    model = config.model
    features = feature_shapes(config)
    network = (model.width, model.layers, model.heads, model.hidden, model.tokenizer, model.mixer, model.energy_norm)
    options = (model.funnel, sorted(model.gates), sorted(model.tokens.items()), sorted(model.derived))
    return hashlib.sha256(ascii((config.columns.item, config.labels, features, network, options)).encode()).hexdigest()


def _encoder_files(config: Config, old: dict[str, Any], files: Mapping[str, Buffer]) -> dict[str, Buffer]:
    features = FeatureSet(config).all
    entries: dict[str, Any] = {name: {"values": {}, "files": {}} for name in features}
    upgraded: dict[str, Buffer] = {}
    counts = {}
    with_ids = [name for name, feature in features.items() if feature.nature in ("id", "set")]
    for at, name in enumerate(with_ids):
        table = table_of(files[f"ids-{at}.parquet"]).slice(_RESERVED_ENTRIES)
        vocabulary = pa.table({"id": table["id"], "pages": table["pages"].cast(pa.float64()), "row": table["row"]})
        upgraded[f"ids-{at}.parquet"] = table_to_bytes(vocabulary)
        entries[name]["files"] = {"ids.parquet": f"ids-{at}.parquet"}
        if features[name].nature == "id":
            tallies = table["tallies"].combine_chunks().flatten().to_numpy().reshape(-1, 1 + len(config.labels))
            counts[name] = CountTable.summed(hash_ids(table["id"].to_pylist()), tallies)
    rows = max(float(counts[config.columns.item].counts[:, 0].sum()), _ASSUMED_ROWS)
    for name, knots in old["knots"].items():
        entries[name]["values"] = {"knots": knots, "points": knots, "weights": [rows / len(knots) for _ in knots]}
    for name, centre in old["centres"].items():
        entries[name]["values"] = {"centre": centre, "scale": old["scales"][name]}
    statistics = old | {"rated": list(counts)}
    upgraded[FEATURES] = json.dumps({"statistics": statistics, "features": entries}).encode()
    return upgraded | {COUNTS: arrays_to_bytes(tables_to_arrays(counts))}


def _training_files(files: Mapping[str, Buffer]) -> dict[str, Buffer]:
    if "weights.safetensors" not in files:
        return {}
    weights, optimiser, seen = (arrays_of(files[f"{name}.safetensors"]) for name in ("weights", "optimiser", "seen"))
    slots = np.arange(len(weights["head.slot"]))[:, None]
    logits = weights["head.slot"] + 3 * weights["head.trend"] * np.log(slots + 1.0)
    arrays: dict[str, Arrays] = {
        "weights": renamed(weights),
        "optimiser": renamed(optimiser),
        "seen": {"fingerprints": seen["marks"], "times": seen["times"], "until": seen["until"]},
        "position-bias": {"logits": logits, "examination": np.ones(1)},
    }
    return {f"{name}.safetensors": arrays_to_bytes(tensors) for name, tensors in arrays.items()}


def made_up_rows(layout: Layout) -> Inputs:
    """Plausible encoded rows, since a folder of this format keeps none from its training."""
    rng = np.random.default_rng(0)
    inputs = layout.blank(_SAMPLE_ROWS)
    is_missing = rng.random(inputs.numbers.shape) < 0.05
    inputs.numbers[:] = np.where(is_missing, MISSING_NUMBER, rng.random(inputs.numbers.shape))
    inputs.dense[:, : layout.first_derived] = rng.normal(size=(_SAMPLE_ROWS, layout.first_derived))
    inputs.keys[:] = rng.integers(8, size=inputs.keys.shape)
    for field in layout.fields:
        if field.table:
            ids = rng.integers(layout.tables[field.table][0], size=(_SAMPLE_ROWS, field.size))
            inputs.ids[:, field.columns] = -np.sort(-ids)  # lists are padded at the end
        elif field.form == "vector":
            inputs.dense[:, field.columns.stop - 1] = 0
    return inputs
