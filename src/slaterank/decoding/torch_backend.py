"""The PyTorch network as a backend."""

import numpy as np
import torch

from slaterank.decoding.backend import ItemStates, KVCache, cache_widths
from slaterank.errors import ModelError
from slaterank.features.layout import Inputs, Layout
from slaterank.io.arrays import Arrays
from slaterank.nn import network as nn
from slaterank.nn.inputs import DeviceInputs


class TorchBackend:
    name = "torch"
    one_page_per_call = False

    def __init__(self, network: nn.Network) -> None:
        self.network = network.eval()
        self.cache_widths = cache_widths(network.layout)
        self._device = network.head.weight.device

    @classmethod
    def from_weights(cls, layout: Layout, weights: Arrays, threads: int | None = None) -> "TorchBackend":
        if threads:
            torch.set_num_threads(threads)
        with torch.random.fork_rng(devices=[]):
            network = nn.Network(layout)
        tensors = {name: torch.from_numpy(np.require(array, requirements="W")) for name, array in weights.items()}
        try:
            network.load_state_dict(tensors, assign=True)
        except RuntimeError as error:
            raise ModelError(f"its weights do not fit its config: {error}") from None
        return cls(network)

    @torch.inference_mode()
    def encode(self, inputs: Inputs) -> ItemStates:
        return ItemStates(*map(_array, self.network.encode(DeviceInputs.of(self.network.layout, inputs, self._device))))

    @torch.inference_mode()
    def shown(self, states: ItemStates, rows: np.ndarray) -> np.ndarray:
        return _array(self.network.shown(self._states(states, rows)))

    @torch.inference_mode()
    def step(self, states: ItemStates, rows: np.ndarray, cache: KVCache) -> tuple[np.ndarray, KVCache]:
        logits, entries = self.network.step(self._states(states, rows), nn.KVCache(*map(self._tensor, cache)))
        return _array(logits), KVCache(*map(_array, entries))

    def _states(self, states: ItemStates, rows: np.ndarray) -> nn.ItemStates:
        return nn.ItemStates(*map(self._tensor, states.take(rows)))

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
