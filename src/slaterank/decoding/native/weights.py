"""The decoder's weights as the compiled module's structures. Each is taken by name, and its shape is checked."""

from typing import Any

import numpy as np

from slaterank.decoding.backend import cache_widths
from slaterank.decoding.native.library import Memory
from slaterank.decoding.native.quantising import quantised
from slaterank.errors import ModelError
from slaterank.features.layout import Layout
from slaterank.io.arrays import Arrays

NORM_EPSILON = "decoder.norm.epsilon"  # stored with the weights, like the relations' decays
_GATES = ("x", "q", "k", "out")
_ANY = None  # a size that the weights themselves set


class DecoderWeights:
    """`unknown` names the weights that C has no place for. If there are any, it must not run this network."""

    def __init__(self, layout: Layout, arrays: Arrays, kernel: int) -> None:
        self._layout = layout
        self._arrays = arrays
        self._kernel = kernel
        self._memory = Memory()
        self.unknown = set(arrays)

        model = layout.config.model
        gates = [gate for gate in _GATES if gate in model.gates]
        targets = len(layout.targets)
        self.decoder = self._memory.new(
            "Decoder",
            width=model.width,
            heads=model.heads,
            hidden=model.hidden,
            layer_count=model.layers,
            targets=targets,
            residual=model.residual,
            pair_width=cache_widths(layout)[2],
            **{f"gate_{gate}": gates.index(gate) if gate in gates else -1 for gate in _GATES},
            relations=self._relations() if layout.has_relations else None,
            layers=[self._layer(f"decoder.layers.{at}", len(gates)) for at in range(model.layers)],
            norm=self._norm("decoder.norm"),
            head_weight=self._take("head.weight", targets, model.width),
            head_bias=self._take("head.bias", targets),
        )

    def _relations(self) -> Any:
        layout = self._layout
        compared = len(layout.above_keys) + len(layout.above_vectors) + len(layout.above_numbers)
        decays = self._take("relations.decays", _ANY, 1)
        pair_bias = self._take("relations.pair.bias", _ANY)
        return self._memory.new(
            "Relations",
            keys=len(layout.above_keys),
            numbers=len(layout.above_numbers),
            vector_count=len(layout.above_vectors),
            decay_count=len(decays),
            unit_count=len(pair_bias),
            vector_sizes=[field.size for field in layout.above_vectors],
            decays=decays,
            pair_weight=self._take("relations.pair.weight", compared, len(pair_bias)),
            pair_bias=pair_bias,
            out=self._linear("relations.out", (compared + len(pair_bias)) * len(decays), layout.config.model.width),
        )

    def _layer(self, name: str, gate_count: int) -> Any:
        model = self._layout.config.model
        width = model.width
        if gate_count:
            gate = self._linear(f"{name}.attention.gate", width, gate_count * width)
        else:
            gate = quantised(self._memory, self._kernel, np.zeros((0, width)), np.zeros(0))
        distance_bias = self._take(f"{name}.attention.distance_bias", _ANY, model.heads)
        return self._memory.new(
            "Layer",
            attention_norm=self._norm(f"{name}.norm"),
            feed_norm=self._norm(f"{name}.feed.0"),
            gate=gate,
            qkv=self._linear(f"{name}.attention.qkv", width, 3 * width),
            out=self._linear(f"{name}.attention.out", width, width),
            feed_in=self._linear(f"{name}.feed.1", width, model.hidden),
            feed_out=self._linear(f"{name}.feed.3", model.hidden, width),
            farthest=len(distance_bias) - 1,
            own_share=self._take(f"{name}.attention.own_share", 1).item(),
            distance_bias=distance_bias,
        )

    def _norm(self, name: str) -> Any:
        width = self._layout.config.model.width
        return self._memory.new(
            "Norm",
            weight=self._take(f"{name}.weight", width),
            bias=self._take(f"{name}.bias", width),
            epsilon=self._take(NORM_EPSILON, 1).item(),
        )

    def _linear(self, name: str, inputs: int, outputs: int) -> Any:
        weight = self._take(f"{name}.weight", outputs, inputs)
        return quantised(self._memory, self._kernel, weight, self._take(f"{name}.bias", outputs))

    def _take(self, name: str, *shape: int | None) -> np.ndarray:
        if name not in self._arrays:
            raise ModelError(f"its weights do not fit its config: `{name}` is missing.")
        array = self._arrays[name]
        sizes_fit = all(wanted in (size, _ANY) for size, wanted in zip(array.shape, shape, strict=False))
        if array.ndim != len(shape) or not sizes_fit or not array.size:
            raise ModelError(f"its weights do not fit its config: `{name}` has the shape {array.shape}, not {shape}.")
        self.unknown.discard(name)
        return array
