"""What is estimated once the weights are final, and the `Ranker` that holds it all."""

import logging
from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch

from slaterank.decoding.pair_effects import PairEffects
from slaterank.decoding.scorer import Scorer
from slaterank.features.encoder import Encoder
from slaterank.io.arrays import Arrays
from slaterank.model.parts import TrainingState
from slaterank.model.ranker import Ranker
from slaterank.preparation.shards import Chunk, Examples
from slaterank.training.competition import ShuffleCollector, measure_exclusivity, report_competition
from slaterank.training.loop import Trainer
from slaterank.training.pair_effects import fit_pair_effects
from slaterank.training.price_evidence import PriceCollector
from slaterank.training.product_strength import set_product_strength
from slaterank.training.rank_prior import estimate_prior, fit_tail_slope, slope_of_top_ranks
from slaterank.training.record import complete_record
from slaterank.training.residuals import ScoredRows
from slaterank.training.revenue import fit_orders, has_enough_orders, orders_of
from slaterank.training.scaling import does_without_rates
from slaterank.training.validation import in_batches, measure

log = logging.getLogger(__name__)

_SCORED_CHUNKS = 1_000  # about a million rows, that the tail's slope and the pair effects are estimated on
_LATEST_SHARDS = 200  # that are read as they were logged: up to 26 million rows
_SAMPLE_CHUNKS = 12
_KEPT_ROWS = 240  # encoded, for the export's check and for explanations
_CLEAR_EVIDENCE = 3  # standard errors


def finish(trainer: Trainer, start: Ranker | None, running_sums: Arrays) -> Ranker:
    network = trainer.network
    data = trainer.data
    scorer = trainer.scorer(network)
    bias = scorer.position_bias
    chunks = data.train_chunks()
    sample = data.reader.examples(_spread(chunks, min(_SAMPLE_CHUNKS, len(chunks) // 16 + 4)))
    earlier = start.training.running_sums if start and start.training and not data.manifest.replays else {}

    running_sums = running_sums | set_product_strength(trainer, scorer, earlier)
    if network.layout.optional_rates and not (start and start.encoder.statistics.decided_features):
        _decide_on_rates(trainer, scorer, start)
    encoder = _with_priors(trainer, sample, start)

    fits_tail = network.extrapolation and encoder.statistics.rank_prior
    fits_pairs = network.layout.above_keys and not encoder.statistics.order_leaks
    pair_effects = PairEffects()
    if fits_tail or fits_pairs or encoder.config.money:
        rows = _scored_rows(trainer, scorer, chunks)
    if network.extrapolation and fits_tail:
        learned = network.extrapolation.slope.detach()
        of_top_ranks = slope_of_top_ranks(encoder, sample, lambda inputs: scorer.backend.encode(inputs).pointwise)
        slope, sums = fit_tail_slope(encoder, bias, rows, learned.cpu().numpy(), of_top_ranks, earlier, data.decay)
        learned.copy_(torch.from_numpy(slope))
        running_sums = running_sums | sums
    if fits_pairs:
        pair_effects, sums = fit_pair_effects(network.layout, bias, rows, earlier, data.decay)
        running_sums = running_sums | sums

    scorer.pair_effects = pair_effects
    kept_rows = np.random.default_rng(0).permutation(len(sample.weights))[:_KEPT_ROWS]
    training = TrainingState(
        _arrays(network.state_dict()), _arrays(trainer.optimiser.state), running_sums, data.seen_after_training()
    )
    record = complete_record(trainer, scorer, sample)
    if encoder.config.money:
        record.exclusivity, sums = measure_exclusivity(scorer, rows, earlier)
        training.running_sums |= sums
    ranker = Ranker(encoder, record, bias, pair_effects, sample.inputs.take(kept_rows), training)
    training.running_sums |= _fit_on_logged_pages(ranker, trainer, scorer, start, earlier)
    if log.isEnabledFor(logging.INFO) and not trainer.processes.rank:
        report_competition(ranker, data)
    return ranker


def _fit_on_logged_pages(
    ranker: Ranker, trainer: Trainer, scorer: Scorer, start: Ranker | None, earlier: Arrays
) -> Arrays:
    """Give `ranker` its competition, price evidence and revenue factors, in one pass. Returns their running sums."""
    encoder = trainer.data.encoder
    config = encoder.config
    processes = trainer.processes
    knows_theta = len(scorer.position_bias.examination) > 1 and not trainer.position_plan.is_assumed
    shuffles = ShuffleCollector(scorer, encoder.statistics, knows_theta)
    prices = PriceCollector()
    orders: list[Arrays] = []
    shard_count = _LATEST_SHARDS // processes.size if config.money or shuffles.can_measure else 0
    for pages, examples in islice(trainer.data.latest_shards(processes.share), shard_count):
        shuffles.add(pages, examples)
        is_order = examples.positives[:, encoder.layout.targets.last] & (examples.weights > 0)
        prices.add(encoder.money(pages), pages.lengths, is_order)
        if config.columns.revenue and not has_enough_orders(orders):
            orders.append(orders_of(encoder, pages, examples.inputs))

    ranker.record.competition, sums = shuffles.fit(processes, earlier)
    ranker.price_evidence, price_sums = prices.fit(processes, start.price_evidence if start else {}, earlier)
    if config.columns.revenue:
        everyones = [part for of_process in processes.all_gather(orders) for part in of_process]
        ranker.revenue, revenue_sums = fit_orders(encoder.layout, everyones, earlier)
        sums |= revenue_sums
    return sums | price_sums


def _with_priors(trainer: Trainer, sample: Examples, start: Ranker | None) -> Encoder:
    encoder = trainer.data.encoder
    earlier_prior = start.encoder.statistics.rank_prior if start else None
    update: dict[str, object] = {
        "rank_prior": estimate_prior(encoder, sample.lengths, earlier_prior),
        "decided_features": list(encoder.features.all),
    }
    if trainer.position_plan.is_assumed and not encoder.statistics.assumed_examination:
        update["assumed_examination"] = trainer.position_plan.examination.tolist()
    return encoder.changed(encoder.config, encoder.statistics.model_copy(update=update))


def _decide_on_rates(trainer: Trainer, scorer: Scorer, start: Ranker | None) -> None:
    """A search model has also learned to rank without its rates. Only clear evidence changes which way it does."""
    data = trainer.data
    gain = trainer.network.embedder.gain
    rates = scorer.layout.optional_rates
    kept = gain[rates].clone()
    with_rates = measure(scorer, data.reader, data.valid_chunks(), trainer.processes)
    gain[rates] = 0
    without = measure(scorer, data.reader, data.valid_chunks(), trainer.processes)
    verdict = without.ndcg_verdict(with_rates.ndcgs, _CLEAR_EVIDENCE)
    if verdict > 0:
        log.info("The rates of ids and of query words mislead on the validation pages, so the model does without them.")
    elif verdict < 0 or not does_without_rates(start):
        gain[rates] = kept


def _spread(chunks: Sequence[Chunk], count: int) -> Sequence[Chunk]:
    return chunks[:: -(-len(chunks) // count)]


def _arrays(tensors: dict[str, torch.Tensor]) -> Arrays:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _scored_rows(trainer: Trainer, scorer: Scorer, chunks: Sequence[Chunk]) -> ScoredRows:
    batches = in_batches(trainer.data.reader, trainer.processes.share(_spread(chunks, _SCORED_CHUNKS)))
    parts = [ScoredRows.of(scorer.layout, batch, scorer.shown_logits(batch.inputs, batch.lengths)) for batch in batches]
    everyone = [part for own_parts in trainer.processes.all_gather(parts) for part in own_parts]
    return ScoredRows(*map(np.concatenate, zip(*everyone, strict=True)))
