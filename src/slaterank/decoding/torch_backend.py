"""The network behind the engine's three calls."""

import numpy as np
import torch

from slaterank.errors import ModelError
from slaterank.features.layout import Inputs, Layout
from slaterank.nn.network import Network


class TorchBackend:
    alone = False

    def __init__(self, network: Network) -> None:
        self.network, self.cache_width = network.eval(), network.cache_width
        self._device = network.head.slot.device

    @classmethod
    def from_weights(cls, layout: Layout, weights: dict[str, np.ndarray], threads: int | None = None) -> "TorchBackend":
        if threads:
            torch.set_num_threads(threads)
        with torch.random.fork_rng(devices=[]):
            network = Network(layout)
        try:
            network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()}, assign=True)
        except RuntimeError as error:
            raise ModelError(f"its weights do not fit its config: {error}") from None
        return cls(network)

    @torch.inference_mode()
    def encode(self, inputs: Inputs) -> np.ndarray:
        return self.network.encode(*map(self._tensor, inputs)).cpu().numpy()

    @torch.inference_mode()
    def shown(self, states: np.ndarray) -> np.ndarray:
        return self.network.shown(self._tensor(states)).cpu().numpy()

    @torch.inference_mode()
    def step(self, states: np.ndarray, cache: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits, entries = self.network.step(self._tensor(states), self._tensor(cache))
        return logits.cpu().numpy(), entries.cpu().numpy()

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)
