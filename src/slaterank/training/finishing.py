"""What is estimated once the weights are final, and the `Ranker` that holds it all."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from slaterank.decoding.backend import STACK_ROWS
from slaterank.decoding.pair_effects import PairEffects
from slaterank.decoding.scorer import Scorer
from slaterank.features.encoder import Encoder
from slaterank.features.kinds.number import Number
from slaterank.features.layout import MISSING_NUMBER, Layout
from slaterank.features.statistics import ShownOrder
from slaterank.io.arrays import Arrays
from slaterank.logs.pages import page_starts, slots_of_rows
from slaterank.model.ranker import Ranker, TrainingState
from slaterank.nn.network import Network
from slaterank.preparation.shards import Chunk, Examples
from slaterank.training.loop import Trainer
from slaterank.training.pair_effects import ScoredRows, fit_pair_effects
from slaterank.training.validation import in_batches, logits_of, measure

log = logging.getLogger(__name__)

_PAIR_CHUNKS = 1_000  # about a million rows, that the pair effects are estimated on
_SAMPLE_CHUNKS = 12
_KEPT_ROWS = 240  # encoded, for the export's check and for explanations
_SLOPE_SPAN = 3  # the slope is measured from a third of the last rank to the last
_STEEPENING = 2.5  # relevance falls faster in the tail, and the unshown items that look best are the most overrated
_RIDGE = 1e-3  # per row
_CONTRAST = 3.0  # a shown page is a narrow slice of its candidates, so the regression's slopes come out too flat


def finish(trainer: Trainer, start: Ranker | None, running_sums: Arrays) -> Ranker:
    network = trainer.network
    data = trainer.data
    record = trainer.progress.record
    scorer = trainer.scorer(network)
    chunks = data.train_chunks()
    if network.layout.optional_rates and data.manifest.valid:
        _drop_rates_that_mislead(trainer, scorer)
    pair_effects = PairEffects()
    order_is_real = not data.encoder.statistics.order_leaks
    if network.layout.paired and order_is_real:
        earlier = start.training.running_sums if start and start.training and not data.manifest.replays else {}
        pair_effects, sums = fit_pair_effects(scorer, _scored_rows(trainer, scorer, chunks), earlier, data.decay)
        running_sums = running_sums | sums

    sample = data.reader.examples(_spread(chunks, min(_SAMPLE_CHUNKS, len(chunks) // 16 + 4)))
    encoder = data.encoder
    if network.extrapolation:
        network.extrapolation.slope.copy_(torch.from_numpy(_rank_slope(encoder, scorer, sample)))
    if "relative" in encoder.config.model.derived and order_is_real:
        shown_order = _shown_order(network.layout, encoder.statistics.varying, sample)
        encoder = encoder.changed(encoder.config, encoder.statistics.model_copy(update={"shown_order": shown_order}))
    issues = data.issues()
    record.missing_rates = {name: issues["missing", name] / data.rows for name in network.layout.declared}
    record.unknown_rates = {name: issues["unknown", name] / data.rows for name in network.layout.declared}
    record.parameters = sum(weight.numel() for weight in trainer.optimiser.dense.values() if weight.requires_grad)
    record.gates = _gate_values(network, scorer, sample)
    if norm := network.tokenizer.norm:
        record.energy = dict(zip(network.layout.groups, norm.rms.tolist(), strict=True))
    kept_rows = np.random.default_rng(0).permutation(len(sample.weights))[:_KEPT_ROWS]
    training = TrainingState(
        _arrays(network.state_dict()), _arrays(trainer.optimiser.state), running_sums, data.seen_after_training()
    )
    return Ranker(encoder, record, scorer.position_bias, pair_effects, sample.inputs.take(kept_rows), training)


def _drop_rates_that_mislead(trainer: Trainer, scorer: Scorer) -> None:
    """A search model has also learned to rank without its rates.

    It does so if the validation pages are better that way.
    """
    data = trainer.data
    gain = trainer.network.embedder.gain
    rates = scorer.layout.optional_rates
    with_rates = measure(scorer, data.reader, data.valid_chunks(), trainer.processes)
    kept = gain[rates].clone()
    gain[rates] = 0
    without = measure(scorer, data.reader, data.valid_chunks(), trainer.processes)
    if without.beats(with_rates.logloss, with_rates.ndcgs):
        log.info("The rates of ids and of query words mislead on the validation pages, so the model does without them.")
    else:
        gain[rates] = kept


def _spread(chunks: Sequence[Chunk], count: int) -> Sequence[Chunk]:
    return chunks[:: -(-len(chunks) // count)]


def _arrays(tensors: dict[str, torch.Tensor]) -> Arrays:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _scored_rows(trainer: Trainer, scorer: Scorer, chunks: Sequence[Chunk]) -> ScoredRows:
    columns = [field.start for field in scorer.layout.paired]
    parts = []
    for own in in_batches(trainer.data.reader, trainer.processes.share(_spread(chunks, _PAIR_CHUNKS))):
        logits = logits_of(scorer, own)[0]
        places = slots_of_rows(own.lengths)
        parts.append(ScoredRows(logits, places, own.slots, own.positives, own.weights, own.inputs.ids[:, columns]))
    everyone = [part for own_parts in trainer.processes.all_gather(parts) for part in own_parts]
    return ScoredRows(*map(np.concatenate, zip(*everyone, strict=True)))


def _rank_slope(encoder: Encoder, scorer: Scorer, sample: Examples) -> np.ndarray:
    """Per target, the fall in the pointwise logit per log of the upstream rank, to assume below the logged ranks."""
    field = encoder.layout.upstream_rank
    assert field
    rank = encoder.features.declared[field.name]
    assert isinstance(rank, Number)
    logits = []
    inputs = sample.inputs.take(np.arange(min(len(sample.weights), STACK_ROWS)))
    first, last = rank.knots[[0, -1]] if len(rank.knots) else (0, 0)
    for value in (first - 1 + (last - first + 1) / _SLOPE_SPAN, last):
        inputs.numbers[:, field.start] = rank.code(np.array([value]))
        logits.append(scorer.backend.encode(inputs).pointwise.mean(axis=0))
    return _STEEPENING * np.minimum(logits[1] - logits[0], 0) / np.log(_SLOPE_SPAN)


def _shown_order(layout: Layout, varying: list[str], sample: Examples) -> ShownOrder | None:
    """A ridge regression, within pages, of the slot on the numbers."""
    fields = [field for name, field in layout.declared.items() if field.array == "numbers" and name in varying]
    if not fields:
        return None
    numbers = sample.inputs.numbers[:, [field.start for field in fields]].astype(np.float64)
    lengths = sample.lengths
    columns = np.column_stack([np.where(numbers == MISSING_NUMBER, 0.5, numbers), slots_of_rows(lengths)])
    columns -= (np.add.reduceat(columns, page_starts(lengths)) / lengths[:, None]).repeat(lengths, axis=0)
    inputs = columns[:, :-1]
    slots = columns[:, -1]
    weights = np.linalg.solve(inputs.T @ inputs + _RIDGE * len(slots) * np.eye(len(fields)), inputs.T @ slots)
    noise = max(float((slots - inputs @ weights).std()), 1e-3) / _CONTRAST
    named = {field.name: weight for field, weight in zip(fields, weights.tolist(), strict=True)}
    return ShownOrder(length=int(lengths.max()), weights=named, noise=noise)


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
    return {name: float(np.mean(own)) for name, own in values.items()}
