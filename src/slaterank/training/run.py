"""One training run, from a config to a model."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from slaterank.config import Config, resolve, with_sizes_of
from slaterank.errors import ConfigError, ModelError, TrainingError
from slaterank.features.kinds.category import Category
from slaterank.features.layout import FACTORS
from slaterank.features.text.terms import FOLDING
from slaterank.io.arrays import Arrays
from slaterank.io.atomic import locked_folder
from slaterank.io.scratch import scratch_folder
from slaterank.io.storage import Place
from slaterank.model.folder import FORMAT, check_target, is_model
from slaterank.model.migrations import (
    config_as_of,
    config_to_resume,
    encoder_to_resume,
    folding_to_resume,
    warn_of_first_warm_start,
)
from slaterank.model.ranker import Ranker
from slaterank.model.storing import open_ranker, save_ranker, with_config
from slaterank.model.terms import check_servable
from slaterank.nn.network import Network
from slaterank.nn.tables import id_tables
from slaterank.preparation.prepare import prepare
from slaterank.preparation.prepared import Prepared, has_same_model, open_prepared
from slaterank.preparation.sources import Sources
from slaterank.training.checkpoint import Checkpoint, beside, load_checkpoint
from slaterank.training.finishing import finish
from slaterank.training.loop import Trainer
from slaterank.training.processes import Device, ProcessGroup, process_group
from slaterank.training.scaling import standardise_derived_inputs
from slaterank.training.tracking import Track, Tracker, open_tracker
from slaterank.training.warm import carry_over
from slaterank.workers import open_workers

log = logging.getLogger(__name__)


@dataclass
class Options:
    """With `out`, checkpoints are kept beside it and the model is saved there."""

    start: Ranker | None = None
    out: Place | None = None
    resume: bool = False
    prepared: Place | None = None
    workers: int | None = None
    device: Device = "auto"
    track: Track | None = None
    cluster: str | None = None
    shared_folder: Place | None = None  # to prepare in, where a cluster's workers cannot see this machine's disk


def run(config: Config, sources: Sources | None, options: Options) -> Ranker:
    """`sources` may be None with `options.prepared`."""
    start = options.start
    out = options.out
    if start and not start.training:
        raise ModelError("An exported model cannot be trained further. Start from the folder that `train` wrote.")
    with process_group(options.device) as processes, ExitStack() as stack:
        place = beside(out, "checkpoint") if out else None
        if out:
            processes.run_on_first(lambda: _claim(out, options, stack))
        checkpoint = _find_checkpoint(place, options.resume, processes)
        config = with_sizes_of(start.config.model, config) if start else config
        config = resolve(config_to_resume(checkpoint.progress, config, checkpoint.tensors) if checkpoint else config)
        tracker = stack.enter_context(open_tracker(None if processes.rank else options.track, config, out))
        folding = folding_to_resume(checkpoint.progress) if checkpoint else FOLDING
        data = processes.run_everywhere(lambda: stack.enter_context(prepared_data(config, sources, options, folding)))
        name = run_name(data, start, checkpoint.progress.first_format if checkpoint else FORMAT) if data else ""
        if len(set(processes.all_gather(name))) > 1:
            raise TrainingError("The processes read different data or configs. Give each the whole of the same log.")
        if data is None:
            assert start
            log.warning(
                "There is nothing new to train on, so the model stays as it is, with the config's `rank` and `gate`."
            )
            sections = {"rank": config.rank, "gate": config.gate, "events": config.events}
            ranker = with_config(start, start.config.model_copy(update=sections))
        elif out and options.resume and not checkpoint and (finished := _finished(out, name, config)):
            log.info("This run had already finished.")
            ranker = finished
        else:
            ranker = fit(data, processes, name, start, place, checkpoint, tracker)
        for problem in _rule_problems(ranker):
            log.warning(problem)
        if out and place:
            processes.run_on_first(lambda: setattr(ranker, "version", save_ranker(ranker, out)))
            place.unlink(missing_ok=True)
    return ranker


@contextmanager
def prepared_data(
    config: Config, sources: Sources | None, options: Options, folding: int = FOLDING
) -> Iterator[Prepared | None]:
    """The prepared folder that the options name, or else a temporary one."""
    if options.prepared:
        yield open_prepared(options.prepared, config, options.start)
        return
    with scratch_folder() as scratch:
        folder = options.shared_folder or scratch
        with open_workers(options.workers, options.cluster) as workers:
            data = prepare(config, sources or Sources.of(config), folder, workers, options.start, folding)
        yield data


def fit(
    data: Prepared,
    processes: ProcessGroup,
    name: str = "",
    start: Ranker | None = None,
    checkpoint_place: Place | None = None,
    checkpoint: Checkpoint | None = None,
    tracker: Tracker | None = None,
) -> Ranker:
    if checkpoint:
        data = data.with_encoder(encoder_to_resume(checkpoint.progress, data.encoder, checkpoint.tensors))
    with torch.random.fork_rng([processes.device] if processes.device.type == "cuda" else []):
        trainer, running_sums = new_trainer(data, processes, name, start)
        trainer.checkpoint_place = checkpoint_place
        trainer.tracker = tracker or Tracker()
        if checkpoint:
            processes.run_everywhere(lambda: trainer.resume(checkpoint))
        trainer.network.load_state_dict(trainer.fit())
        ranker = finish(trainer, start, running_sums)
    if rounds := ranker.record.rounds:
        best = next((measured for measured in rounds if measured["logloss"] == trainer.progress.best), rounds[-1])
        figures = {name: figure for name, figure in best.items() if name not in ("day", "step")}
        trainer.tracker.send("final", figures, trainer.progress.step)
    return ranker


def new_trainer(
    data: Prepared, processes: ProcessGroup, name: str = "", start: Ranker | None = None
) -> tuple[Trainer, Arrays]:
    """And the running moments of the derived inputs."""
    layout = data.encoder.layout
    priors = np.array(data.encoder.statistics.priors)
    torch.manual_seed(layout.config.train.seed)
    network = Network(layout)
    for table in id_tables(network).values():
        feature = data.encoder.features.all[table.feature]
        assert isinstance(feature, Category)
        table.init_by_counts(torch.from_numpy(feature.vocabulary.pages_of_rows()).float())
    conditional = (priors / np.where(layout.targets.is_root, 1, priors[layout.targets.parents])).clip(max=0.99)
    network.start_at(torch.from_numpy(conditional).logit())
    if network.pointwise and not network.decoder.layers:  # there is nothing to correct
        network.head.requires_grad_(False)
        network.decoder.requires_grad_(False)
    network.embedder.gain[layout.first_derived :] = 0
    trainer = Trainer(network.to(processes.device), data, processes, name)
    if start:
        carry_over(start, trainer.optimiser, data.encoder)
        if has_same_model(start.config, layout.config) and not data.manifest.replays:
            trainer.scale_to_new_share(data.encoder.statistics.new_share)
        warn_of_first_warm_start(start)
    trainer.note_starting_factors()
    moments = standardise_derived_inputs(network, data, start)
    valid_rows = sum(chunk.rows for chunk in data.valid_chunks())
    judged = f" Validation judges '{layout.config.labels[-1]}' on {valid_rows:,.0f} rows." if valid_rows else ""
    log.info(f"Training on {data.rows:,} rows in {data.pages:,} pages.{judged}")
    if note := trainer.position_plan.note:
        log.log(logging.WARNING if trainer.position_plan.is_assumed else logging.INFO, note)
    return trainer, moments


def run_name(data: Prepared, start: Ranker | None = None, first_format: int = FORMAT) -> str:
    """What must be the same for a checkpoint to be continued."""
    free: dict[str, Any] = {
        "data": True,
        "rank": True,
        "gate": True,
        "events": True,
        "train": {"epochs", "patience", "checkpoint_steps"},
    }
    config = config_as_of(first_format, data.encoder.config)
    settings = config.model_dump_json(exclude=free, exclude_defaults=True)  # later keys change nothing
    tables = {name: shape for name, shape in data.encoder.layout.tables.items() if not name.endswith(FACTORS)}
    described = f"{settings}{data.digest}{tables}{start and start.version}"
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def _rule_problems(ranker: Ranker) -> list[str]:
    try:
        check_servable(ranker.config, ranker.config.rank.rules, "rank.rules")
    except ConfigError as error:
        return [str(error)]
    return ranker.rule_watch().sentences(of_unseen_columns=False)


def _claim(out: Place, options: Options, stack: ExitStack) -> None:
    check_target(out)
    stack.enter_context(locked_folder(out))
    if is_model(out) and not (options.start or options.resume):
        log.warning(f"The model in {out} will be replaced by a new one. --from would continue it.")


def _find_checkpoint(place: Place | None, resume: bool, processes: ProcessGroup) -> Checkpoint | None:
    exists = any(processes.all_gather(bool(place and place.exists())))
    if place and exists:  # whether or not it was asked for: it may hold days of work, and is refused if it does not fit
        return processes.run_everywhere(lambda: load_checkpoint(place))
    if resume:
        log.info("There is no checkpoint, so training starts from the beginning, unless it has finished.")
    return None


def _finished(out: Place, name: str, config: Config) -> Ranker | None:
    ranker = open_ranker(out) if is_model(out) else None
    return ranker if ranker and ranker.record.run == name and ranker.config == config else None
