"""What is estimated once the weights are final, and the `Ranker` that holds it all."""

import logging
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from slaterank.corrections import Corrections
from slaterank.corrections.context_sums import Predicted
from slaterank.corrections.fading import EarlierSums, weight_after
from slaterank.corrections.rank_prior import estimate_prior
from slaterank.corrections.scored_log import ScoredLog, ScoredRows
from slaterank.decoding.scorer import RowFactors, Scorer
from slaterank.evaluation.context import InContext
from slaterank.evaluation.verdicts import charge_sentence, competition_sentence
from slaterank.features.encoder import Encoder
from slaterank.features.layout import Examples, Inputs
from slaterank.io.arrays import Arrays
from slaterank.logs.pages import Pages
from slaterank.model.parts import TrainingState
from slaterank.model.ranker import Ranker
from slaterank.preparation.prepared import Prepared
from slaterank.preparation.shards import Chunk
from slaterank.training.loop import Trainer
from slaterank.training.product_strength import set_product_strength
from slaterank.training.record import complete_record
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
    chunks = data.train_chunks()
    sample = data.reader.examples(_spread(chunks, min(_SAMPLE_CHUNKS, len(chunks) // 16 + 4)))
    earlier = _earlier_sums(data, start)

    running_sums = running_sums | set_product_strength(trainer, scorer, earlier.arrays)
    if network.layout.optional_rates and not (start and start.encoder.statistics.decided_features):
        _decide_on_rates(trainer, scorer, start)
    encoder = _with_priors(trainer, sample, start)
    corrections, sums = _fit_corrections(trainer, scorer, _scored_log(trainer, scorer, encoder, sample), earlier)

    kept_rows = np.random.default_rng(0).permutation(len(sample.weights))[:_KEPT_ROWS]
    weights, optimiser_state = _arrays(network.state_dict()), _arrays(trainer.optimiser.state)
    training = TrainingState(weights, optimiser_state, running_sums | sums, data.seen_after_training())
    record = complete_record(trainer, scorer, sample)
    record.competition = {label: measured.estimate for label, measured in corrections.competition.measured.items()}
    ranker = Ranker(encoder, record, corrections, sample.inputs.take(kept_rows), training)
    if log.isEnabledFor(logging.INFO) and not trainer.processes.rank:
        _report_competition(ranker, data)
    return ranker


def _earlier_sums(data: Prepared, start: Ranker | None) -> EarlierSums:
    """Where seen pages are replayed, the earlier sums would count them twice."""
    if not (start and start.training):
        return EarlierSums()
    first, last = start.encoder.statistics.last_day, data.encoder.statistics.last_day
    days = None if first is None or last is None or not data.encoder.config.columns.time else last - first
    stored = start.corrections.to_arrays()
    sums = {} if data.manifest.replays else start.training.running_sums
    return EarlierSums(sums, weight_after(days), lambda file: stored.get(file, {}))


def _fit_corrections(
    trainer: Trainer, scorer: Scorer, scored: ScoredLog, earlier: EarlierSums
) -> tuple[Corrections, Arrays]:
    """First those that change the logits. The others then share one pass over the logged pages."""
    corrections = Corrections()
    sums: Arrays = {}
    gathered: dict[str, Any] = {name: None for name, default in corrections if default.reads_logged_pages}

    def fit(names: list[str]) -> None:
        for name in names:
            of_processes = trainer.processes.all_gather(gathered.get(name))
            fitted, its_sums = getattr(corrections, name).fit(scored, of_processes, earlier)
            setattr(corrections, name, fitted)
            sums.update(its_sums)

    fit([name for name, _ in corrections if name not in gathered])
    scorer.pair_effects = corrections.pair_effects
    if trainer.network.extrapolation and corrections.tail_slope.slope is not None:
        trainer.network.extrapolation.slope.detach().copy_(torch.from_numpy(corrections.tail_slope.slope))

    config = scored.encoder.config
    shard_count = _LATEST_SHARDS // trainer.processes.size if config.money or config.columns.shuffled else 0
    for pages, examples in islice(trainer.data.latest_shards(trainer.processes.share), shard_count):
        for name, so_far in gathered.items():
            gathered[name] = getattr(corrections, name).gather(so_far, pages, examples, scored)
    fit(list(gathered))
    return corrections, sums


def _scored_log(trainer: Trainer, scorer: Scorer, encoder: Encoder, sample: Examples) -> ScoredLog:
    layout = scorer.layout
    chunks = trainer.processes.share(_spread(trainer.data.train_chunks(), _SCORED_CHUNKS))
    parts = []
    for batch in in_batches(trainer.data.reader, chunks):
        logits = scorer.shown_logits(batch.inputs, batch.lengths)
        probabilities = scorer.probabilities(logits, batch.slots, RowFactors(layout.surfaces(batch.inputs)))
        parts.append((*ScoredRows.of(layout, batch, logits, scorer.position_bias), probabilities))
    everyones = [part for of_process in trainer.processes.all_gather(parts) for part in of_process]
    *rows, probabilities = map(np.concatenate, zip(*everyones, strict=True))

    def in_context(inputs: Inputs, pages: Pages) -> Predicted:
        logits, pointwise = scorer.shown_and_pointwise_logits(inputs, pages.lengths)
        return InContext(scorer, inputs, pages, logits, pointwise).predicted(encoder.config)

    extrapolation = trainer.network.extrapolation
    return ScoredLog(
        encoder=encoder,
        rows=ScoredRows(*rows),
        probabilities=probabilities,
        sample=sample,
        position_bias=scorer.position_bias,
        is_position_bias_assumed=trainer.position_plan.is_assumed,
        tail_slope=extrapolation.slope.detach().cpu().numpy() if extrapolation else None,
        pointwise_logits=lambda inputs: scorer.backend.encode(inputs).pointwise,
        in_context=in_context,
    )


def _report_competition(ranker: Ranker, data: Prepared) -> None:
    last = ranker.config.labels[-1]
    if measured := ranker.corrections.competition.measured.get(last):
        sample, _ = next(data.latest_shards(lambda shards: shards))
        sentences = [competition_sentence(last, measured), charge_sentence(ranker, sample, measured.estimate[0])]
        log.info(" ".join(filter(None, sentences)))
    if exclusivity := ranker.charge_rule.exclusivity:
        log.info(
            f"A page has two of '{last}' only {1 - exclusivity:.0%} as often as independent items would give."
            " So items are charged for the sales that they take from each other. `rank.competition: 0` turns that off."
        )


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
