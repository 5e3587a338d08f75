"""The training loop."""

import copy
import logging
import threading
from datetime import date, timedelta

import numpy as np
import torch
from torch import Tensor

from slaterank.corrections.pair_effects import PairEffects
from slaterank.corrections.position_bias import PositionBias, plan_with_surfaces
from slaterank.decoding.scorer import Scorer
from slaterank.decoding.torch_backend import TorchBackend
from slaterank.errors import Interrupted, TrainingError
from slaterank.io.progress import track
from slaterank.io.storage import Place
from slaterank.model.parts import Record
from slaterank.nn.inputs import to_device
from slaterank.nn.network import Network
from slaterank.nn.tables import id_tables
from slaterank.preparation.prepared import Prepared
from slaterank.training.batches import Batches, Step
from slaterank.training.checkpoint import Checkpoint, Progress, save_checkpoint, stop_requests
from slaterank.training.loss import BatchLoss
from slaterank.training.optimiser import Optimiser
from slaterank.training.processes import ProcessGroup
from slaterank.training.tracking import Tracker
from slaterank.training.validation import Quality, measure

log = logging.getLogger(__name__)

_LONGEST_AVERAGE = 1_000  # steps
_LEAST_PROGRESS = 0.003  # of the log loss. An epoch that gains less is kept, but counts towards `patience`
_SMALL_SHARE = 0.25  # of all the rows so far, below which a warm start is gentle
_CURVE_STEPS = 50
_DAILY_CHUNKS = 200  # of a day, that its curve is measured on; it decides nothing
_FIRST_DATED_DAY = 3_650  # smaller day numbers count days, and are no dates


class Trainer:
    def __init__(self, network: Network, data: Prepared, processes: ProcessGroup, run: str = "") -> None:
        self.network = network
        self.data = data
        self.processes = processes
        self.config = data.encoder.config
        self.batches = Batches(data, processes)
        self.optimiser = Optimiser(network, min(_LONGEST_AVERAGE, self.batches.per_pass))
        self.progress = Progress(record=Record(run=run), residual=self.config.model.residual)
        self.position_plan = plan_with_surfaces(data.encoder)
        self.checkpoint_place: Place | None = None
        self.tracker = Tracker()
        self._best_weights: dict[str, Tensor] = {}
        self._best_ndcgs = torch.zeros(0, dtype=torch.float64)
        self._recent_outcomes: list[Tensor] = []
        self._starting_factors: list[Tensor] = []
        loss = BatchLoss(network, self.position_plan, processes.device)
        self._loss = processes.synchronised(loss, self.optimiser.dense.values())

    def scale_to_new_share(self, new_share: float) -> None:
        """So that a small day moves the model a little, in proportion to its share of all the rows so far.

        It gets one pass, since its few validation pages would choose among epochs by chance.
        """
        if new_share < _SMALL_SHARE:
            self.optimiser.slow_down(new_share / _SMALL_SHARE)
            if not self.batches.days:
                self.batches.rounds = 1

    def note_starting_factors(self) -> None:
        """Each epoch starts the factor tables from here, or they would memorise the labels (arXiv 2407.01607)."""
        if self.batches.rounds > 1 and not self.batches.days:
            self._starting_factors = [tensor.clone() for tensor in self.optimiser.factor_state()]

    def resume(self, checkpoint: Checkpoint) -> None:
        progress, stored = checkpoint
        live = self._live_tensors()
        fits = all(name in stored and stored[name].shape == tensor.shape for name, tensor in live.items())
        if not fits or progress.record.run not in (self.progress.record.run, ""):
            raise TrainingError(
                f"{self.checkpoint_place} is of a run with another config or other data. Restore those,"
                " or delete that file to start again."
            )
        progress.record.run = self.progress.record.run
        self.progress = progress
        self._best_ndcgs = stored["ndcgs"]
        self._best_weights = {name.removeprefix("best/"): stored[name] for name in stored if name.startswith("best/")}
        for name, tensor in live.items():
            tensor.copy_(stored[name])
        log.info(f"Resuming from step {progress.step:,}.")

    def fit(self) -> dict[str, Tensor]:
        """Train to the end, and return the weights to keep."""
        progress = self.progress
        by_day = bool(self.batches.days)
        with stop_requests(listen=self.checkpoint_place is not None) as stop:
            while progress.round < self.batches.rounds and progress.worse < self.config.train.patience:
                if by_day and len(progress.record.rounds) == progress.round:
                    self._score_day()
                self._train_round(stop)
                if not by_day and self.data.manifest.valid:
                    self.validate()
                progress.round = progress.round + 1
                progress.batch = 0
                self._save()
        if by_day and self.data.manifest.valid:
            quality = self._measure_valid()
            progress.record.validation = quality.figures()
            log.info(f"Validation: {_describe(quality)}")
        return self._best_weights or self.optimiser.averaged()

    def step(self, step: Step) -> None:
        progress = self.progress
        processes = self.processes
        seed = int(np.random.SeedSequence([self.config.train.seed, progress.step, processes.rank]).generate_state(1)[0])
        (torch.default_generator if processes.device.type == "cpu" else torch.cuda).manual_seed(seed)
        table_rows = step.batch.table_rows
        tables = {
            name: self.network.embedder.table(name).rows_to_train(to_device(rows, processes.device))
            for name, rows in table_rows.items()
        }
        loss, outcomes = self._loss(step.batch, tables)
        (loss * (processes.size / step.weight)).backward()
        gradients = processes.table_gradients(table_rows, [table.weight.grad for table in tables.values()])
        if not self.optimiser.step(progress.step, gradients):
            raise TrainingError(
                f"The loss is not finite at step {progress.step:,}. Lower train.learning_rate, and check any weights."
                " The last checkpoint and any earlier model are whole."
            )
        progress.batch = progress.batch + 1
        progress.step = progress.step + 1
        self._recent_outcomes.append(outcomes)
        if progress.step % _CURVE_STEPS == 0:
            self._extend_curve()

    def validate(self) -> None:
        progress = self.progress
        quality = self._measure_valid()
        progress.record.rounds.append({"epoch": progress.round + 1, "step": progress.step, **quality.figures()})
        self.tracker.send("validation", quality.figures(), progress.step)
        is_better = not progress.best or quality.beats(progress.best, self._best_ndcgs.numpy())
        to_beat = (progress.best or 0) * (1 - _LEAST_PROGRESS)
        is_progress = not progress.best or quality.beats(to_beat, self._best_ndcgs.numpy())
        progress.worse = 0 if is_progress else progress.worse + 1
        if is_better:
            progress.best = quality.logloss
            progress.record.validation = quality.figures()
            self._best_ndcgs = torch.from_numpy(quality.ndcgs)
            averaged = self.optimiser.averaged()
            self._best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in averaged.items()}
        remark = ", the best so far" if is_better else ""
        log.info(f"Epoch {progress.round + 1}, validation: {_describe(quality)}{remark}")

    @torch.no_grad()
    def scorer(self, network: Network) -> Scorer:
        slots = torch.arange(network.layout.slots, device=self.processes.device)
        logits = network.position(slots).double().cpu().numpy() * self.position_plan.is_learned[:, None]
        bias = PositionBias(logits, self.position_plan.examination, self.position_plan.by_surface)
        return Scorer(TorchBackend(network), network.layout, bias, PairEffects())

    def _train_round(self, stop: threading.Event) -> None:
        progress = self.progress
        plan = self.batches.plan(self.progress.round)
        title = f"{'day' if self.batches.days else 'epoch'} {progress.round + 1} of {self.batches.rounds}"
        steps_left = sum(window.steps for window in plan) - progress.batch
        if not progress.batch:
            for tensor, at_start in zip(self.optimiser.factor_state(), self._starting_factors, strict=False):
                tensor.copy_(at_start)
        self.network.train()
        for step in track(self.batches.load(plan, progress.batch), title, steps_left):
            self.step(step)
            is_stopping = self.checkpoint_place is not None and any(self.processes.all_gather(stop.is_set()))
            if is_stopping or progress.step % self.config.train.checkpoint_steps == 0:
                self._save()
            if is_stopping:
                raise Interrupted(
                    f"Stopped at step {progress.step:,}, with a checkpoint. The same command continues it."
                )

    def _extend_curve(self) -> None:
        probabilities, positives, weights = torch.cat(self._recent_outcomes).double().cpu().numpy().T
        (quality := Quality.empty()).add_shown(probabilities, positives > 0, weights)
        figures = {name: quality.figures()[name] for name in ("logloss", "auc")}
        self.progress.record.steps.append({"step": self.progress.step, **figures})
        self.tracker.send("training", figures, self.progress.step)
        self._recent_outcomes = []

    def _averaged_scorer(self) -> Scorer:
        """A second network over the averaged weights. It shares the tables and the layout."""
        shared = (*id_tables(self.network).values(), self.network.layout)
        twin = copy.deepcopy(self.network, {id(part): part for part in shared})
        twin.load_state_dict(self.optimiser.average, strict=False)
        return self.scorer(twin)

    def _measure_valid(self) -> Quality:
        return measure(self._averaged_scorer(), self.data.reader, self.data.valid_chunks(), self.processes)

    def _score_day(self) -> None:
        progress = self.progress
        day = self.batches.days[self.progress.round]
        chunks = self.batches.chunks(progress.round)
        chunks = chunks[:: -(-len(chunks) // _DAILY_CHUNKS)]
        quality = measure(self._averaged_scorer(), self.data.reader, chunks, self.processes, reranks=False)
        progress.record.rounds.append({"day": day, "step": progress.step, **quality.figures()})
        self.tracker.send("next_day", quality.figures(), progress.step)
        name = date(1970, 1, 1) + timedelta(day) if day > _FIRST_DATED_DAY else day
        is_sample = len(chunks) < len(self.batches.chunks(progress.round))
        sampled = f" (on {quality.histogram.sum():,.0f} rows)" if is_sample else ""
        log.info(f"Day {name}, before training on it{sampled}: {_describe(quality)}")

    def _live_tensors(self) -> dict[str, Tensor]:
        live = {"weights": self.network.state_dict(), "average": self.optimiser.average, "state": self.optimiser.state}
        return {f"{kind}/{name}": tensor for kind, tensors in live.items() for name, tensor in tensors.items()}

    def _save(self) -> None:
        if place := self.checkpoint_place:
            best = {f"best/{name}": tensor for name, tensor in self._best_weights.items()}
            tensors = {**self._live_tensors(), **best, "ndcgs": self._best_ndcgs}
            self.processes.run_on_first(lambda: save_checkpoint(place, self.progress, tensors))


def _describe(quality: Quality) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in quality.figures().items() if value is not None)
