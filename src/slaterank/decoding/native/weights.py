"""An export's weights, as the compiled module's structures."""

from typing import Any

import numpy as np

from slaterank.decoding.backend import cache_widths
from slaterank.decoding.native import library as native
from slaterank.features.layout import Layout
from slaterank.io.arrays import Arrays

_GATES = ("x", "q", "k", "out")


class Weights:
    """`tokenizer` is None where the mixer is not the linear one."""

    def __init__(self, layout: Layout, arrays: Arrays) -> None:
        self._arrays = arrays
        self._memory = native.Memory()
        self.kernel = native.best_kernel()
        self.decoder = self._decoder(layout)
        self.tokenizer = self._tokenizer(layout) if "mixer.linear.weight" in arrays else None

    def _decoder(self, layout: Layout) -> Any:
        model = layout.config.model
        address = self._memory.address
        gates = [gate for gate in _GATES if gate in model.gates]
        return native.Decoder(
            *(model.width, model.heads, model.hidden, model.layers, len(layout.targets), model.residual),
            *(gates.index(gate) if gate in gates else -1 for gate in _GATES),
            *(len(layout.above_keys), len(layout.above_numbers), len(layout.above_vectors), cache_widths(layout)[2]),
            address([field.size for field in layout.above_vectors], np.int64),
            address(self._arrays.get("relations.decays", [])),
            *self._floats("relations.pair"),
            self._linear("relations.out"),
            self._memory.structures(native.Layer, [self._layer(at) for at in range(model.layers)]),
            self._norm("decoder.norm"),
            *self._floats("head"),
        )

    def _layer(self, at: int) -> Any:
        name = f"decoder.layers.{at}"
        linears = ("attention.gate", "attention.qkv", "attention.out", "feed.1", "feed.3")
        return native.Layer(
            self._norm(f"{name}.norm"),
            self._norm(f"{name}.feed.0"),
            *(self._linear(f"{name}.{own}") for own in linears),
            self._memory.address(self._arrays[f"{name}.attention.distance_bias"]),
        )

    def _tokenizer(self, layout: Layout) -> Any:
        """The mixer is split by the part of the row that its tokens come from. The first piece takes the bias."""
        parts = sum(name.startswith("tokenizer.project.") and name.endswith("bias") for name in self._arrays)
        tokens = [self._linear(f"tokenizer.project.layers.{at}") for at in range(parts)]
        weight = self._arrays["mixer.linear.weight"]
        bias = self._arrays["mixer.linear.bias"]
        pieces = np.split(weight, np.cumsum([own.outputs for own in tokens[:-1]], dtype=int), axis=1)
        mixers = [self._memory.linear(self.kernel, piece, bias * (at == 0)) for at, piece in enumerate(pieces)]
        return native.Tokenizer(
            *(sum(own.inputs for own in tokens), parts, layout.config.model.tokenizer != "field"),
            *(self._memory.structures(native.Linear, own) for own in (tokens, mixers)),
            *(self._norm("pointwise.feed.0"), self._norm("pointwise.norm")),
            *(self._linear("pointwise.feed.1"), self._linear("pointwise.feed.3")),
            *self._floats("pointwise.out"),
        )

    def _floats(self, name: str) -> list[int]:
        """A layer's weight and bias, which are empty if the network lacks it."""
        return [self._memory.address(self._arrays.get(f"{name}.{own}", [])) for own in ("weight", "bias")]

    def _norm(self, name: str) -> Any:
        return native.Norm(*self._floats(name))

    def _linear(self, name: str) -> Any:
        """One that the network lacks has no outputs."""
        if f"{name}.weight" not in self._arrays:
            return native.Linear()
        return self._memory.linear(self.kernel, self._arrays[f"{name}.weight"], self._arrays[f"{name}.bias"])
