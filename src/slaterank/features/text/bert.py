"""The forward pass of a BERT-family encoder in NumPy, so that a served model needs neither torch nor a download."""

from collections.abc import Callable
from typing import Any

import numpy as np

from slaterank.io.arrays import Arrays

FAMILIES = ("bert", "roberta", "xlm-roberta")


class Bert:
    def __init__(self, weights: Arrays, settings: dict[str, Any], activation: str) -> None:
        self.width: int = settings["hidden_size"]
        self._activation = ACTIVATIONS[activation]
        prefix = next(name for name in weights if name.endswith("word_embeddings.weight")).partition("embeddings.")[0]
        self._weights = {name.removeprefix(prefix): array for name, array in weights.items()}
        self._layers = settings["num_hidden_layers"]
        self._heads = settings["num_attention_heads"]
        self._eps = settings.get("layer_norm_eps", 1e-12)
        self._first_position = 0 if settings["model_type"] == "bert" else settings.get("pad_token_id", 1) + 1

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        """Token ids [texts, length], with no padding -> [texts, length, width]"""
        positions = self._first_position + np.arange(tokens.shape[1])
        x = self._embedding("word", tokens) + self._embedding("position", positions) + self._embedding("token_type", 0)
        x = self._norm("embeddings", x)
        for layer in (f"encoder.layer.{at}" for at in range(self._layers)):
            attended = self._linear(f"{layer}.attention.output.dense", self._attend(f"{layer}.attention.self", x))
            x = self._norm(f"{layer}.attention.output", x + attended)
            hidden = self._activation(self._linear(f"{layer}.intermediate.dense", x))
            x = self._norm(f"{layer}.output", x + self._linear(f"{layer}.output.dense", hidden))
        return x

    def _attend(self, name: str, x: np.ndarray) -> np.ndarray:
        by_head = (*x.shape[:2], self._heads, -1)
        q, k, v = (
            self._linear(f"{name}.{part}", x).reshape(by_head).swapaxes(1, 2) for part in ("query", "key", "value")
        )
        scores = q @ k.swapaxes(2, 3) * q.shape[3] ** -0.5
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return (weights @ v / weights.sum(axis=-1, keepdims=True)).swapaxes(1, 2).reshape(x.shape)

    def _embedding(self, name: str, at: np.ndarray | int) -> np.ndarray:
        return self._weights[f"embeddings.{name}_embeddings.weight"][at].astype(np.float32)

    def _linear(self, name: str, x: np.ndarray) -> np.ndarray:
        flat = x.reshape(-1, x.shape[-1]) @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]
        return flat.reshape(*x.shape[:-1], -1)

    def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
        x = x - x.mean(axis=-1, keepdims=True)
        x /= np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + self._eps)
        return x * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"]


def _gelu(x: np.ndarray) -> np.ndarray:
    """The usual tanh form, which is within 0.001 of the exact one."""
    return 0.5 * x * (1 + np.tanh(x * (0.7978846 + 0.0356774 * x * x)))


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **dict.fromkeys(("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), _gelu),
    **dict.fromkeys(("silu", "swish"), lambda x: 0.5 * x * (1 + np.tanh(x / 2))),
    "relu": lambda x: x.clip(0),
}
