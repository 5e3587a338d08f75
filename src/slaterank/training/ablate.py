"""Retraining variants of a config, to learn which part earns what."""

import hashlib
import json
import logging
import time
from bisect import bisect_left
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slaterank.config import Config, resolve
from slaterank.decoding.search import build_pages
from slaterank.errors import DataError
from slaterank.evaluation.comparison import Variant, compare
from slaterank.evaluation.evaluate import evaluate_pages
from slaterank.evaluation.report import write_report
from slaterank.features.encoder import Encoder
from slaterank.features.layout import Layout
from slaterank.io.output import replacing
from slaterank.model.model import Model, load
from slaterank.model.tables import encode_pages
from slaterank.nn.network import Network
from slaterank.training.prepare import Prepared, Sources, prepare
from slaterank.training.processes import team
from slaterank.training.run import fit, run_name

log = logging.getLogger(__name__)

Plan = dict[str, tuple[Config, str | None]]  # name: its config, and the variant that it is compared with
_TIMED_PAGES = 20


@dataclass
class Runs:
    """Trains variants, and keeps each finished run in `folder`, where a later call finds it."""

    sources: Sources
    folder: Path
    _encoded: tuple[object, Prepared] | None = None

    def data(self, config: Config) -> Prepared:
        """Variants that differ in the network alone share one encoding of the log."""
        key = (config.groups, config.model.derived, config.model.layers > 0)
        if self._encoded is None or self._encoded[0] != key:
            data = prepare(config, self.sources)
            if not data or not data.valid:
                raise DataError("There are no validation pages to compare on. Set data.valid, or give a longer log.")
            self._encoded = key, data
        data, old = self._encoded[1], self._encoded[1].encoder
        return replace(data, encoder=Encoder(config, old.statistics, old.vocabularies, old.catalogue))

    def path(self, config: Config) -> Path:
        name = f"{run_name(self.data(config))}{config.train}{config.rank}"
        return self.folder / hashlib.sha256(name.encode()).hexdigest()[:16]

    def variant(self, name: str, config: Config, against: str | None, seeds: int) -> Variant:
        runs = [self._run(name, changed(config, train={"seed": config.train.seed + at})) for at in range(seeds)]
        draws = [{(label, metric, "all"): np.array(values) for label, metric, values in run["draws"]} for run in runs]
        return Variant(name, against, draws, runs[0]["parameters"], float(np.median([run["ms"] for run in runs])))

    def _run(self, name: str, config: Config) -> dict[str, Any]:
        path = self.path(config)
        if (result := path.with_suffix(".json")).exists():
            log.info(f"{name}, seed {config.train.seed}: already done.")
            return json.loads(result.read_text())
        log.info(f"{name}, seed {config.train.seed}:")
        data = self.data(config)
        with team() as processes:
            model = fit(data, processes)
        model.save(path)
        evaluation = evaluate_pages(model, data.held_out, data.held_out.log.origin, quiet=True)
        draws = [(label, metric, values.tolist()) for (label, metric, _), values in evaluation.model.items()]
        run = {"draws": draws, "parameters": model._parts.record.parameters, "ms": _latency(model, data)}
        with replacing(result) as partial:
            partial.write_text(json.dumps(run))
        return run


def ablate(config: Config, out: Path, groups: bool = False, seeds: int = 3) -> list[dict[str, Any]]:
    """Write ablation.json and report.html to `out`, and return the rows of the first."""
    config, runs = resolve(config), Runs(Sources.of(config), out / "runs")
    plan = without_each_group(config, runs.data(config).encoder.layout) if groups else ladder(runs.data(config).encoder)
    rows = compare([runs.variant(name, *entry, seeds) for name, entry in plan.items()])
    with replacing(out / "ablation.json") as partial:
        partial.write_text(json.dumps({"metrics": rows}, indent=1, ensure_ascii=False), "utf-8")
    full = config if groups else plan["+ gates"][0]
    model, held_out = load(runs.path(full)), runs.data(full).held_out
    write_report(out / "report.html", model, evaluate_pages(model, held_out, held_out.log.origin), rows)
    return rows


def changed(config: Config, **sections: dict[str, Any]) -> Config:
    update = {name: getattr(config, name).model_copy(update=values) for name, values in sections.items()}
    return resolve(config.model_copy(update=update))


def ladder(encoder: Encoder) -> Plan:
    config = encoder.config
    normed = changed(config, model={"tokenizer": "group", "energy_norm": True, "gates": []})
    grouped = changed(normed, model={"energy_norm": False})
    flat = changed(grouped, model={"tokenizer": "flat", "mixer": "linear"})
    return {
        "flat": (flat, None),
        "flat, as many parameters": (_widened(flat, _parameters(grouped, encoder), encoder), "group tokens"),
        "group tokens": (grouped, "flat"),
        "+ energy norm": (normed, "group tokens"),
        "+ gates": (changed(normed, model={"gates": config.model.gates or ["x", "q", "k"]}), "+ energy norm"),
    }


def without_each_group(config: Config, layout: Layout) -> Plan:
    plan: Plan = {"all groups": (config, None)}
    above = ["@above"] if layout.above_keys or layout.above_numbers or layout.above_vectors else []
    for group in [*layout.groups, *above]:
        tokens = {name: count for name, count in config.model.tokens.items() if name != group}
        less = changed(
            config, model={"tokens": tokens, "derived": [d for d in config.model.derived if f"@{d}" != group]}
        )
        less.groups.pop(group, None)
        if less.groups:
            plan[f"without {group}"] = (less, "all groups")
    return plan


def _parameters(config: Config, encoder: Encoder) -> int:
    with torch.random.fork_rng(devices=[]):
        network = Network(Layout(config, encoder.statistics, dict.fromkeys(encoder.vocabularies, 2)))
    return sum(weight.numel() for name, weight in network.named_parameters() if ".tables." not in name)


def _widened(flat: Config, target: int, encoder: Encoder) -> Config:
    """The widest flat network within `target` parameters, with the rest spent on its feed-forward layers."""

    def sized(width: int, extra: int = 0) -> Config:
        return changed(flat, model={"width": width, "ffn": width * flat.model.hidden // flat.model.width + extra})

    widths = range(flat.model.width, min(6 * flat.model.width, 4096) + 1, flat.model.heads)
    width = widths[max(0, bisect_left(widths, target + 1, key=lambda width: _parameters(sized(width), encoder)) - 1)]
    spare, per_unit = target - _parameters(sized(width), encoder), flat.model.layers * (2 * width + 1)
    return sized(width, max(0, round(spare / per_unit)) if per_unit else 0)


def _latency(model: Model, data: Prepared) -> float:
    """Median milliseconds to order one held-out page, from encoded arrays."""
    times = []
    for _, page in zip(range(_TIMED_PAGES), next(iter(data.held_out)).chunks(1), strict=False):
        encoded, start = encode_pages(model._encoder, page), time.perf_counter()
        build_pages(model._backend, encoded, model._search(None))
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))
