"""What a model's folder records of its training, so that reports need neither the log nor PyTorch."""

import numpy as np
import torch

from slaterank.decoding.scorer import Scorer
from slaterank.features.layout import Examples
from slaterank.model.parts import Record
from slaterank.nn.network import Network
from slaterank.training.loop import Trainer


def complete_record(trainer: Trainer, scorer: Scorer, sample: Examples) -> Record:
    network = trainer.network
    record = trainer.progress.record
    rows = trainer.data.rows
    issues = trainer.data.issues()
    record.missing_rates = {name: issues["missing", name] / rows for name in network.layout.declared}
    record.unknown_rates = {name: issues["unknown", name] / rows for name in network.layout.declared}
    record.parameters = sum(weight.numel() for weight in trainer.optimiser.dense.values() if weight.requires_grad)
    record.gates = _gate_values(network, scorer, sample)
    if norm := network.tokenizer.norm:
        record.energy = dict(zip(network.layout.groups, norm.rms.tolist(), strict=True))
    return record


def _gate_values(network: Network, scorer: Scorer, sample: Examples) -> dict[str, float]:
    """How open each gate is on average, so that reports need no PyTorch."""
    values: dict[str, list[float]] = {}
    hooks = []
    for at, layer in enumerate(network.decoder.blocks):

        def note(_: object, __: object, x: torch.Tensor, at: int = at) -> None:
            for gate, value in network.decoder.blocks[at].attention.gate_values(x).items():
                values.setdefault(f"layer {at + 1}, {gate}", []).append(float(value.mean()))

        hooks.append(layer.norm.register_forward_hook(note))
    lengths = sample.lengths[:64]
    scorer.shown_logits(sample.inputs.take(np.s_[: lengths.sum()]), lengths)
    for hook in hooks:
        hook.remove()
    return {name: float(np.mean(openness)) for name, openness in values.items()}
