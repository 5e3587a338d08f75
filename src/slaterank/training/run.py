"""One training run, from a config to a model."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slaterank.config import Config, resolve
from slaterank.decoding.backend import score_shown
from slaterank.decoding.torch_backend import TorchBackend
from slaterank.errors import ModelError, TrainingError
from slaterank.model.folder import check_target, is_model
from slaterank.model.model import Model, load
from slaterank.model.parts import Parts, Record
from slaterank.nn.network import Network
from slaterank.training.checkpoint import checkpoint_path
from slaterank.training.loop import Trainer
from slaterank.training.prepare import Prepared, Sources, prepare
from slaterank.training.processes import ProcessGroup, team
from slaterank.training.warm import carry_over

log = logging.getLogger(__name__)


def run(
    config: Config, sources: Sources, start: Model | None = None, out: Path | None = None, resume: bool = False
) -> Model:
    """With `out`, checkpoints are kept beside it and the model is saved there."""
    config = resolve(config)
    if start and not start._parts.weights:
        raise ModelError("An exported model cannot be trained further. Start from the folder that `train` wrote.")
    with team() as processes:
        if out:
            processes.together(lambda: check_target(out))
            if is_model(out) and not (start or resume):
                log.warning(f"The model in {out} will be replaced by a new one. --from would continue it.")
        data = processes.together(lambda: prepare(config, sources, start._parts if start else None))
        name = run_name(data, start) if data else ""
        if len(set(processes.gather(name))) > 1:
            raise TrainingError("The processes read different data or configs. Give each the whole of the same log.")
        checkpoint = checkpoint_path(out) if out else None
        if data is None:
            assert start
            log.warning("There is nothing new to train on, so the model stays as it is.")
            model = start
        elif out and checkpoint and resume and not checkpoint.exists() and _holds(out, name, config):
            log.info("This run had already finished.")
            model = load(out)
        else:
            model = fit(data, processes, name, start, checkpoint, resume)
        if out and checkpoint:
            processes.together(lambda: None if processes.rank else model.save(out))
            checkpoint.unlink(missing_ok=True)
    return model


def fit(
    data: Prepared,
    processes: ProcessGroup,
    name: str = "",
    start: Model | None = None,
    checkpoint: Path | None = None,
    resume: bool = False,
) -> Model:
    with torch.random.fork_rng([processes.device] if processes.device.type == "cuda" else []):
        trainer = new_trainer(data, processes, name, start, checkpoint)
        found = processes.gather(bool(checkpoint and checkpoint.exists()))
        if checkpoint and resume and any(found):
            processes.together(lambda: trainer.resume(checkpoint))
        elif resume or any(found):
            log.warning(
                "There is no checkpoint, so training starts from the beginning."
                if resume
                else f"{checkpoint} is of an unfinished run, and will be replaced. --resume would continue it."
            )
        network = trainer.network
        network.load_state_dict(trainer.fit())
    record = _describe(network, data, trainer.progress.record)
    record.parameters = sum(weight.numel() for weight in trainer.optimiser.dense.values())
    weights, state = (
        {n: t.cpu().numpy() for n, t in own.items()} for own in (network.state_dict(), trainer.optimiser.state)
    )
    return Model(Parts(data.encoder, record, weights, state, data.seen))


def new_trainer(
    data: Prepared, processes: ProcessGroup, name: str = "", start: Model | None = None, checkpoint: Path | None = None
) -> Trainer:
    layout, store = data.encoder.layout, data.train
    torch.manual_seed(layout.config.train.seed)
    network = Network(layout)
    rates = np.array(data.encoder.statistics.priors)
    if layout.config.model.funnel:
        rates = (rates / np.append(1, rates[:-1])).clip(max=0.99)
    with torch.no_grad():
        network.head.merit.bias.copy_(torch.from_numpy(rates).logit())
        network.head.merit.weight.mul_(0.1)
    network.embedder.gain[layout.first_derived :] = 0
    trainer = Trainer(network.to(processes.device), data, processes, name, checkpoint)
    if start:
        carry_over(start, trainer.optimiser)
    embedder = network.embedder  # a derived input that never varied stays switched off, at gain 0
    mean, spread = (torch.from_numpy(a).float().to(processes.device) for a in (store.dense_mean, store.dense_spread))
    unset = (embedder.gain == 0) & (spread > 1e-4)
    embedder.centre[unset], embedder.gain[unset] = mean[unset], 1 / spread[unset]
    judged = f" Validation judges '{layout.config.labels[-1]}'." * bool(data.valid)
    log.info(f"Training on {store.rows:,} rows in {len(store.lengths):,} pages.{judged}")
    return trainer


def run_name(data: Prepared, start: Model | None = None) -> str:
    """What must be the same for a checkpoint to be continued."""
    free: dict[str, Any] = {"data": True, "rank": True, "train": {"epochs", "patience", "checkpoint_steps"}}
    config = data.encoder.config.model_dump_json(exclude=free, exclude_defaults=True)  # later keys change nothing
    digests = [store.digest for store in (data.train, data.valid) if store]
    return hashlib.sha256(
        f"{config}{digests}{data.encoder.layout.tables}{start and start._version}".encode()
    ).hexdigest()[:16]


def _holds(out: Path, name: str, config: Config) -> bool:
    return is_model(out) and (model := load(out))._parts.record.run == name and model.config == config


def _describe(network: Network, data: Prepared, record: Record) -> Record:
    """Note each group's energy and how open each gate is, so that reports need no PyTorch."""
    if norm := network.tokenizer.norm:
        record.energy = dict(zip(network.layout.groups, norm.rms.tolist(), strict=True))
    openings: dict[str, list[float]] = {}
    for at, block in enumerate(network.decoder.blocks, 1):

        def note(_: object, __: object, x: torch.Tensor, at: int = at) -> None:
            for gate, opening in network.decoder.blocks[at - 1].attention.openings(x).items():
                openings.setdefault(f"layer {at}, {gate}", []).append(float(opening.mean()))

        block.norm.register_forward_hook(note)
    batch = data.train.read(np.arange(len(data.train.lengths))[-64:])
    score_shown(TorchBackend(network), batch.inputs, batch.lengths, funnel=False)
    record.gates = {name: float(np.mean(values)) for name, values in openings.items()}
    return record
