"""Retraining variants of a config, to learn which part earns what."""

import hashlib
import json
import logging
import time
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from slaterank.config import Config, changed, resolve
from slaterank.decoding.search import build_pages
from slaterank.errors import DataError
from slaterank.evaluation.comparison import Variant, compare
from slaterank.evaluation.evaluate import evaluate_pages
from slaterank.evaluation.report import write_report
from slaterank.evaluation.results import Evaluation
from slaterank.features.encoder import Encoder
from slaterank.features.layout import Layout
from slaterank.io.atomic import locked_folder, write_bytes
from slaterank.io.storage import Place
from slaterank.logs.pages import Pages
from slaterank.model.batch import FilePages
from slaterank.model.ranker import Ranker
from slaterank.model.storing import open_ranker, save_ranker
from slaterank.nn.network import Network
from slaterank.nn.tables import dense_weights
from slaterank.preparation.prepared import Prepared
from slaterank.training.processes import process_group
from slaterank.training.run import Options, fit, prepared_data, run_name

log = logging.getLogger(__name__)

Plan = dict[str, tuple[Config, str | None]]  # name: its config, and the variant that it is compared with
_TIMED_PAGES = 20


@dataclass
class _ValidationPages:
    """Read anew for each pass."""

    data: Prepared

    def __iter__(self) -> Iterator[Pages]:
        return self.data.validation_pages()


@dataclass
class Runs:
    """Trains variants on one prepared log, and keeps each finished run in `folder`, where a later call finds it."""

    prepared: Prepared
    folder: Place

    def data(self, config: Config) -> Prepared:
        """A feature that the variant lacks takes its rates with it, the item's id included."""
        encoder = self.prepared.encoder
        dropped = encoder.config.features.keys() - config.features.keys()
        rated = [name for name in encoder.statistics.rate_features if name not in dropped]
        statistics = encoder.statistics.model_copy(update={"rate_features": rated})
        return self.prepared.with_encoder(encoder.changed(config, statistics))

    def path(self, config: Config) -> Place:
        name = f"{run_name(self.data(config))}{config.train}{config.rank}"
        return self.folder / hashlib.sha256(name.encode()).hexdigest()[:16]

    def variant(self, name: str, config: Config, against: str | None, seeds: int) -> Variant:
        runs = [self._run(name, changed(config, train={"seed": config.train.seed + at})) for at in range(seeds)]
        draws = [{(label, metric, "all"): np.array(values) for label, metric, values in run["draws"]} for run in runs]
        return Variant(name, against, draws, runs[0]["parameters"], float(np.median([run["ms"] for run in runs])))

    def evaluate(self, ranker: Ranker) -> Evaluation:
        return evaluate_pages(ranker, _ValidationPages(self.prepared), "the validation pages")

    def _run(self, name: str, config: Config) -> dict[str, Any]:
        path = self.path(config)
        if (result := path.with_name(f"{path.name}.json")).exists():
            log.info(f"{name}, seed {config.train.seed}: already done.")
            return json.loads(result.read_bytes())
        log.info(f"{name}, seed {config.train.seed}:")
        with process_group("auto") as processes:
            ranker = fit(self.data(config), processes)
        save_ranker(ranker, path)
        draws = [(label, metric, draws.tolist()) for (label, metric, _), draws in self.evaluate(ranker).model.items()]
        run = {"draws": draws, "parameters": ranker.record.parameters, "ms": _latency(ranker, self.prepared)}
        write_bytes(result, json.dumps(run).encode())
        return run


def ablate(
    config: Config, out: Place, groups: bool = False, seeds: int = 3, prepared: Place | None = None
) -> list[dict[str, Any]]:
    """Write ablation.json and report.html to `out`, and return the rows of the first. Rules play no part."""
    config = changed(resolve(config), rank={"rules": []})
    with locked_folder(out), prepared_data(config, None, Options(prepared=prepared)) as data:
        if not data or not data.valid_chunks():
            raise DataError("There are no validation pages to compare on. Set data.valid, or give a longer log.")
        runs = Runs(data, out / "runs")
        plan = without_each_group(config, data.encoder.layout) if groups else ladder(data.encoder)
        rows = compare([runs.variant(name, *entry, seeds) for name, entry in plan.items()])
        write_bytes(out / "ablation.json", json.dumps({"metrics": rows}, indent=1, ensure_ascii=False).encode())
        name = "all groups" if groups else "+ gates"
        ranker = open_ranker(runs.path(plan[name][0]))
        write_report(out / "report.html", ranker, name, runs.evaluate(ranker), rows)
    return rows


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
    above = ["@above"] if layout.has_relations else []
    for group in [*layout.groups, *above]:
        tokens = {name: count for name, count in config.model.tokens.items() if name != group}
        derived = [family for family in config.model.derived if f"@{family}" != group]
        less = changed(config, model={"tokens": tokens, "derived": derived})
        less.groups.pop(group, None)
        if less.groups:
            plan[f"without {group}"] = (less, "all groups")
    if layout.page_factors:
        plan["without @product"] = (changed(config, model={"factors": 0}), "all groups")
    return plan


def _parameters(config: Config, encoder: Encoder) -> int:
    with torch.random.fork_rng(devices=[]):
        network = Network(encoder.changed(config).layout)
    return sum(weight.numel() for weight in dense_weights(network).values())


def _widened(flat: Config, target: int, encoder: Encoder) -> Config:
    """The widest flat network within `target` parameters, with the rest spent on its feed-forward layers."""

    def sized(width: int, extra: int = 0) -> Config:
        return changed(flat, model={"width": width, "ffn": width * flat.model.hidden // flat.model.width + extra})

    widths = range(flat.model.width, min(6 * flat.model.width, 4096) + 1, flat.model.heads)
    width = widths[max(0, bisect_left(widths, target + 1, key=lambda width: _parameters(sized(width), encoder)) - 1)]
    spare = target - _parameters(sized(width), encoder)
    per_unit = flat.model.layers * (2 * width + 1)
    return sized(width, max(0, round(spare / per_unit)) if per_unit else 0)


def _latency(ranker: Ranker, data: Prepared) -> float:
    """Median milliseconds to order one validation page, from encoded arrays."""
    times = []
    for _, page in zip(range(_TIMED_PAGES), next(data.validation_pages()).chunks(1), strict=False):
        candidates = FilePages(ranker, page).candidates()
        start = time.perf_counter()
        build_pages(ranker.scorer, candidates, ranker.search(None))
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))
