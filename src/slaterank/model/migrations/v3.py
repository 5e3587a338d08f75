"""Format 3, of release 0.3: model folders and checkpoints."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import yaml

from slaterank.corrections.price_ceilings import Limits, PriceEvidence, log_prices
from slaterank.features.derived.counts import CountTable
from slaterank.features.encoder import Encoder
from slaterank.features.kinds.number import Number
from slaterank.io.arrays import Buffer, arrays_of, arrays_to_bytes

_OF_EVERY_ATTENTION = "attention.distance_bias"
_HEADROOM = 1.25  # over a price's last knot
_LARGEST_RISE = 5  # over the catalogue's price. The model does not say how far prices varied, so it is generous


def upgrade_files(files: Mapping[str, Buffer]) -> dict[str, Buffer]:
    """An item's attention to itself counted in full. Without `rank.competition` there was no charge."""
    upgraded = dict(files)
    for name in {"weights.safetensors", "native.safetensors"} & files.keys():
        weights = arrays_of(files[name])
        upgraded[name] = arrays_to_bytes(weights | dict.fromkeys(_own_shares(weights), np.ones(1, np.float32)))

    config = yaml.safe_load(bytes(files["config.yaml"]))
    if isinstance(config, dict) and isinstance(config.get("rank"), dict):
        config["rank"].setdefault("competition", 0)
        upgraded["config.yaml"] = yaml.safe_dump(config, sort_keys=False).encode()
    return upgraded


def upgrade_checkpoint(progress: dict[str, Any], tensors: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    weights = {name: tensor for name, tensor in tensors.items() if name.startswith(("weights/", "best/"))}
    shares = {name: tensors[beside].new_ones(1) for name, beside in _own_shares(weights).items()}
    return progress | {"format": 4}, tensors | shares


def _own_shares(weights: Mapping[str, Any]) -> dict[str, str]:
    """The name of each layer's `own_share`, with that of a weight beside it."""
    names = [name for name in weights if name.endswith(_OF_EVERY_ATTENTION)]
    return {name.replace("distance_bias", "own_share"): name for name in names}


def price_evidence(encoder: Encoder) -> dict[str, PriceEvidence]:
    """From what such a model has: a price's knots, the catalogue's prices, and each item's count of orders."""
    evidence = {}
    catalogue = encoder.catalogue
    for name, column in encoder.config.money.items():
        feature = encoder.features.declared.get(column)
        highest = feature.knots[-1] if isinstance(feature, Number) and len(feature.knots) else np.inf
        view = encoder.value_views[column]
        items = CountTable.empty(4)
        if catalogue and view.parser.column.key in catalogue.keys:
            hashes = catalogue.hashes
            prices = log_prices(catalogue.coded(view)[catalogue.rows_of(hashes)])
            rated = encoder.counts.get(encoder.config.columns.item)
            orders = rated[hashes][:, -1] if rated else np.zeros(len(hashes))
            counts = np.column_stack([np.ones(len(hashes)), prices, orders, orders * prices])
            items = CountTable.summed(hashes[~np.isnan(prices)], counts[~np.isnan(prices)])
        if highest > 0:
            evidence[name] = PriceEvidence(Limits(np.log(highest * _HEADROOM), np.inf, np.log(_LARGEST_RISE)), items)
    return evidence
