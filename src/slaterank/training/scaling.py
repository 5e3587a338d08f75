"""Standardising the derived inputs. On a warm start the scale follows the data, since counts grow from day to day."""

import numpy as np
import torch

from slaterank.io.arrays import Arrays
from slaterank.model.ranker import Ranker
from slaterank.nn.network import Network
from slaterank.preparation.prepared import Prepared

_SMALLEST_SPREAD = 1e-4  # an input that varies less stays switched off, at gain 0
_INHERITED_WEIGHT = 3  # in logs like the new one, of a scale that came without its moments


def standardise_derived_inputs(network: Network, data: Prepared, start: Ranker | None) -> Arrays:
    """Set the embedder's centre and gain from running moments, and return those."""
    earlier = start.training.running_sums if start and start.training else {}
    centre = network.embedder.centre
    gain = network.embedder.gain
    running = {}
    new = data.moments()
    for field in (field for field in network.layout.fields if field.is_derived):
        name = f"moments/{field.group}/{field.name}"
        moments = new[field.group, field.name]
        if name in earlier and earlier[name].shape == moments.shape:
            moments = moments + data.decay * earlier[name]
        else:
            old_mean, old_gain = (values[field.columns].double().cpu().numpy() for values in (centre, gain))
            old_square = old_mean**2 + 1 / np.where(old_gain > 0, old_gain, 1) ** 2
            inherited_rows = _INHERITED_WEIGHT * moments[0] * (old_gain > 0)
            moments = moments + inherited_rows * [np.ones_like(old_mean), old_mean, old_square]
        mean = moments[1] / moments[0]
        spread = np.sqrt((moments[2] / moments[0] - mean**2).clip(0))
        centre[field.columns] = torch.from_numpy(mean)
        inverse_spread = np.where(spread > _SMALLEST_SPREAD, 1 / spread.clip(_SMALLEST_SPREAD), 0)
        gain[field.columns] = torch.from_numpy(inverse_spread)
        running[name] = moments
    has_decided = start and start.encoder.statistics.decided_features
    if network.layout.optional_rates and has_decided and does_without_rates(start):
        gain[network.layout.optional_rates] = 0
    return running


def does_without_rates(ranker: Ranker | None) -> bool:
    """Whether a search model has found that its rates mislead. A first day without any rates also has gains of 0."""
    rates = ranker.encoder.layout.optional_rates if ranker else None
    if not ranker or not ranker.training or not rates:
        return False
    moments = [sums for name, sums in ranker.training.running_sums.items() if name.startswith("moments/@rates/")]
    had_rates = any(of_field[2].any() for of_field in moments)
    return had_rates and not ranker.training.weights["embedder.gain"][rates].any()
