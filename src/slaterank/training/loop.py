"""The training loop."""

import copy
import logging
import threading
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from slaterank.decoding.torch_backend import TorchBackend
from slaterank.errors import Interrupted, TrainingError
from slaterank.evaluation.metrics import auc, log_loss
from slaterank.model.parts import Record
from slaterank.nn.network import Network
from slaterank.training.batches import Batches, Step
from slaterank.training.checkpoint import Progress, load_checkpoint, save_checkpoint, stop_requests
from slaterank.training.loss import batch_loss
from slaterank.training.optimiser import Optimiser
from slaterank.training.prepare import Prepared
from slaterank.training.processes import ProcessGroup
from slaterank.training.validation import Quality, measure

log = logging.getLogger(__name__)

_LONGEST_AVERAGE, _CURVE_STEPS = 1_000, 50


class Trainer:
    def __init__(self, network: Network, data: Prepared, team: ProcessGroup, run: str, checkpoint: Path | None) -> None:
        self.network, self.data, self.team, self.checkpoint = network, data, team, checkpoint
        self.config, self.batches = data.encoder.config, Batches(data, team)
        horizon = min(_LONGEST_AVERAGE, self.batches.per_pass)
        self.optimiser = Optimiser(network, self.config.train.learning_rate, horizon)
        self.progress = Progress(record=Record(run=run))
        self._best: dict[str, Tensor] = {}
        self._best_ndcgs = torch.zeros(0, dtype=torch.float64)
        self._recent: list[Tensor] = []
        priors = torch.tensor(data.encoder.statistics.priors, device=team.device)
        self._loss = team.synchronised(partial(batch_loss, network, priors), self.optimiser.dense.values())

    def resume(self, path: Path) -> None:
        self.progress, stored = load_checkpoint(path, self.progress.record.run)
        self._best_ndcgs = stored.pop("ndcgs")
        self._best = {name.removeprefix("best/"): stored[name] for name in stored if name.startswith("best/")}
        for name, tensor in self._tensors().items():
            tensor.copy_(stored.get(name, tensor))
        log.info(f"Resuming from step {self.progress.step:,}.")

    def fit(self) -> dict[str, Tensor]:
        """Train to the end, and return the weights to keep."""
        progress = self.progress
        with stop_requests(listen=self.checkpoint is not None) as stop:
            while progress.round < self.batches.rounds and progress.worse < self.config.train.patience:
                if self.batches.days and len(progress.record.rounds) == progress.round:
                    self._score_day()
                self._train_round(stop)
                if not self.batches.days:
                    self._validate()
                progress.round, progress.batch = progress.round + 1, 0
                self._save()
        if self.batches.days and self.data.valid:
            log.info(f"Validation: {_describe(self._measure_valid())}")
        return self._best or self.optimiser.averaged()

    def step(self, step: Step) -> None:
        progress, team = self.progress, self.team
        seed = int(np.random.SeedSequence([self.config.train.seed, progress.step, team.rank]).generate_state(1)[0])
        (torch.default_generator if team.device.type == "cpu" else torch.cuda).manual_seed(seed)
        loss, outcomes = self._loss(step.tensors)
        (loss * (team.size / step.weight)).backward()
        rows = {name: team.table_gradient(table) for name, table in self.optimiser.tables.items()}
        if not self.optimiser.step(progress.step, rows):
            raise TrainingError(
                f"The loss is not finite at step {progress.step:,}. Lower train.learning_rate, and check any weights."
                " The last checkpoint and any earlier model are whole."
            )
        progress.batch, progress.step = progress.batch + 1, progress.step + 1
        self._recent.append(outcomes)
        if progress.step % _CURVE_STEPS == 0:
            self._extend_curve()

    def _train_round(self, stop: threading.Event) -> None:
        progress, console = self.progress, Console(stderr=True)
        plan = self.batches.plan(progress.round)[progress.batch :]
        quiet = bool(self.team.rank) or not console.is_terminal
        title = f"{'day' if self.batches.days else 'epoch'} {progress.round + 1} of {self.batches.rounds}"
        self.network.train()
        steps = self.batches.load(plan, progress.step)
        for step in track(steps, title, len(plan), console=console, transient=True, disable=quiet):
            self.step(step)
            stopping = self.checkpoint is not None and self.team.anyone(stop.is_set())
            if stopping or progress.step % self.config.train.checkpoint_steps == 0:
                self._save()
            if stopping:
                raise Interrupted(f"Stopped at step {progress.step:,}, with a checkpoint. Add --resume to continue.")

    def _extend_curve(self) -> None:
        predicted, is_positive, weights = torch.cat(self._recent).double().cpu().numpy().T
        loss = (log_loss(predicted, is_positive > 0) * weights).sum() / max(weights.sum(), 1e-30)
        figures = Quality(float(loss), auc(predicted, is_positive > 0, weights), np.zeros(0)).figures()
        self.progress.record.steps.append(
            {"step": self.progress.step, "logloss": figures["logloss"], "auc": figures["auc"]}
        )
        self._recent = []

    def _backend(self) -> TorchBackend:
        """A second network over the averaged weights. It shares the tables."""
        twin = copy.deepcopy(self.network, {id(table): table for table in self.network.embedder.tables})
        twin.load_state_dict(self.optimiser.average, strict=False)
        return TorchBackend(twin)

    def _measure_valid(self) -> Quality:
        assert self.data.valid
        return measure(self._backend(), self.data.valid, np.arange(len(self.data.valid.lengths)), self.config)

    def _validate(self) -> None:
        progress = self.progress
        if not self.data.valid:
            return
        quality = self.team.gather(self._measure_valid())[0]  # all must come to one decision
        progress.record.rounds.append({"epoch": progress.round + 1, "step": progress.step, **quality.figures()})
        better = not progress.best or quality.beats(Quality(progress.best, np.nan, self._best_ndcgs.numpy()))
        progress.worse = 0 if better else progress.worse + 1
        if better:
            progress.best, self._best_ndcgs = quality.logloss, torch.from_numpy(quality.ndcgs)
            self._best = {name: tensor.to("cpu", copy=True) for name, tensor in self.optimiser.averaged().items()}
        log.info(f"Epoch {progress.round + 1}, validation: {_describe(quality)}{', the best so far' * better}")

    def _score_day(self) -> None:
        progress, day = self.progress, self.batches.days[self.progress.round]
        quality = measure(
            self._backend(), self.data.train, self.batches.pages(progress.round), self.config, rerank=False
        )
        progress.record.rounds.append({"day": day, "step": progress.step, **quality.figures()})
        name = date(1970, 1, 1) + timedelta(day) if day > 3_650 else day  # small numbers count days, and are no dates
        log.info(f"Day {name}, before training on it: {_describe(quality)}")

    def _tensors(self) -> dict[str, Tensor]:
        live = {"weights": self.network.state_dict(), "average": self.optimiser.average, "state": self.optimiser.state}
        return {f"{kind}/{name}": tensor for kind, tensors in live.items() for name, tensor in tensors.items()}

    def _save(self) -> None:
        if path := self.checkpoint:
            tensors = {**self._tensors(), **{f"best/{n}": t for n, t in self._best.items()}, "ndcgs": self._best_ndcgs}
            self.team.together(lambda: None if self.team.rank else save_checkpoint(path, self.progress, tensors))


def _describe(quality: Quality) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in quality.figures().items() if value is not None)
