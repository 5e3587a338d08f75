"""The time to build one page, on one thread, beside LightGBM's time to score its candidates."""

import http.client
import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import lightgbm as lgb
import numpy as np
import polars as pl
import torch

import slaterank as sr
from benchmarks import release
from benchmarks.common import (
    SHORTLIST,
    as_request,
    paired,
    post,
    seconds,
    server,
    serving,
    shop,
)
from benchmarks.costs import COMMAND
from benchmarks.results import RUNS, Case, Tables, alone, kept, table
from slaterank.config.policy import Arm
from slaterank.features.block import RequestReader
from slaterank.features.encoder import Encoded
from slaterank.features.numbers import Numbers
from slaterank.io.notation import Notation
from slaterank.model.export import export
from slaterank.model.ranker import Ranker
from slaterank.nn.inputs import DeviceInputs
from slaterank.nn.network import ItemStates
from slaterank.serving.service import Service
from slaterank.serving.settings import Settings
from slaterank.simulation.truth import Truth

TREES = "LightGBM's scores alone, with 500 trees of 63 leaves"
OURS = "**slaterank, over HTTP**"
TREE_SERVER = "a plain server of those trees, over HTTP"
PAGE_SIZE = 20
_PAGES = 3_000
_DAYS = 10
REQUESTS = 20
_TURNS = 200
_RUNS = 3
_SENT_NUMBERS = 50
_FOUR_RULES = [
    {"column": "category", "at_most": 2, "within": 4},
    {"column": "in_stock", "exclude": [False]},
    {"column": "is_new", "values": [True], "at_least": 2, "top": 10},
    {"column": "sponsored", "values": [True], "slots": [3, 8]},
]


def reference_shop() -> Path:
    return shop(_PAGES, _DAYS, "reference")


def models() -> dict[str, Path]:
    """One model, trained for an epoch and exported. They are made once."""
    paths = {name: RUNS / f"reference-{name}" for name in ("torch", "exact", "int8")}
    with alone(paths["int8"]):
        if not paths["int8"].exists():
            model = sr.train(sr.Config.load(reference_shop() / "config.yaml", ["train.epochs=1"]))
            exact = export(model.internal)
            for path, ranker in zip(paths.values(), (model.internal, exact, export(exact, int8=True)), strict=True):
                sr.Model(ranker).save(path)
    return paths


@kept
def released_model() -> str:
    """The same model, as the last release trains and exports it."""
    trained, exported = RUNS / "released-torch", RUNS / "released-int8"
    train = ["train", reference_shop() / "config.yaml", "--set=train.epochs=1", "--out", trained]
    for arguments in (train, ["export", trained, "--int8", "--out", exported]):
        subprocess.run([*COMMAND, *arguments], env=release.environment(), check=True, capture_output=True)
    return exported.name


@cache
def requests(every_input: bool = False) -> list[dict]:
    """The reference request: the context, and 50 numbers per item. The other inputs come from the catalogue."""
    folder = reference_shop()
    offers, items = (pl.read_parquet(folder / f"{name}.parquet") for name in ("candidates", "items"))
    pages = offers.join(items, "item_id", maintain_order="left").partition_by("page_id")[:REQUESTS]
    varying = [series.name for series in pages[0] if series.dtype.is_numeric() and series.n_unique() > 1]
    sent = [*varying[: _SENT_NUMBERS + 1]] if not every_input else pages[0].columns
    kept = dict.fromkeys([*offers.columns, *sent])
    return [as_request(page.select(*kept), PAGE_SIZE, sent) for page in pages]


def encode(ranker: Ranker, request: dict) -> Encoded:
    reader = RequestReader(ranker.encoder.parsers, Notation())
    return ranker.encoder.encode(reader.block(request["context"], request["items"], str))


@torch.inference_mode()
def uncached(ranker: Ranker, encoded: Encoded) -> list[int]:
    """Tokenized once, then at each slot one full sequence per remaining candidate, in one batch."""
    network = ranker.scorer.backend.network
    weights = encoded.money["gmv"][:, None] * [0, 1]
    states = network.encode(DeviceInputs.of(network.layout, encoded.inputs, torch.device("cpu")))
    page = []
    free = list(range(len(weights)))
    for slot in range(PAGE_SIZE):
        rows = torch.tensor([[*page, candidate] for candidate in free])
        logits = network.shown(ItemStates(*(part[rows] for part in states)))[:, -1].numpy()
        page.append(free.pop(int((ranker.scorer.probabilities(logits, slot) * weights[free]).sum(1).argmax())))
    return page


def milliseconds(works: dict[str, Callable[[int], object]], turns: int = _TURNS) -> dict[str, float]:
    """Medians. The works take turns, so that a slow moment of the machine is shared among them."""
    times = [[seconds(partial(work, turn % REQUESTS)) for work in works.values()] for turn in range(turns)]
    return dict(zip(works, 1000 * np.median(times, axis=0), strict=True))


def answering(settings: Settings, bodies: list[dict]) -> Callable[[int], object]:
    """From a request's bytes to its answer's bytes."""
    service = Service(settings)
    data = [json.dumps(body, default=str).encode() for body in bodies]
    return lambda at: service.reply(data[at])


def tree_inputs(ranker: Ranker, request: dict) -> np.ndarray:
    """slaterank's own, with the numbers as they were sent."""
    encoded = encode(ranker, request)
    return np.hstack([encoded.given_numbers.T, *encoded.inputs[1:]])


@kept
def forests() -> dict[str, str]:
    """Their files, and the catalogue of the tree server."""
    ranker = sr.load(models()["int8"]).internal
    log = pl.read_parquet(reference_shop() / "train").head(10_000)
    items = pl.read_parquet(reference_shop() / "items.parquet").sort("item_id")
    pages = log.join(items, "item_id", maintain_order="left").partition_by("page_id")
    x = np.vstack([tree_inputs(ranker, as_request(page, 1, page.columns)) for page in pages])
    options = {"objective": "binary", "learning_rate": 0.02, "feature_fraction": 0.1, "num_threads": 1, "verbose": -1}
    files = {name: str(RUNS / f"forest-{name}") for name in ("large", "small", "catalogue.npz")}
    for name, trees, leaves in (("large", 500, 63), ("small", 150, 15)):
        dataset = lgb.Dataset(x, log["click"].to_numpy())
        lgb.train(options | {"num_leaves": leaves}, dataset, trees).save_model(files[name])
    listed = [{"context": {}, "items": part[["item_id"]].to_dicts()} for part in items.iter_slices(100)]
    inputs = np.vstack([tree_inputs(ranker, request) for request in listed])
    np.savez(files["catalogue.npz"], inputs=inputs, names=list(Numbers(ranker.encoder.features).index))
    return files


def with_rules(request: dict) -> dict:
    marks = [{"in_stock": at % 20 > 0, "is_new": at % 10 == 1, "sponsored": at % 10 == 2} for at in range(100)]
    return request | {
        "items": [item | mark for item, mark in zip(request["items"], marks, strict=True)],
        "rules": _FOUR_RULES,
    }


def over_http(port: int, bodies: list[dict]) -> Callable[[int], object]:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    data = [json.dumps(body, default=str).encode() for body in bodies]

    def ask(at: int) -> None:
        status, answer = post(connection, data[at])
        assert status == 200, answer

    return ask


@kept
def latency(run: int) -> dict[str, float]:
    fast = Settings(models()["int8"], shortlist=SHORTLIST)
    files = forests()
    ranker = sr.load(fast.model).internal
    arrays = [tree_inputs(ranker, request) for request in requests()]
    large, small = (lgb.Booster(model_file=files[name]) for name in ("large", "small"))
    shortlist = f"--shortlist={SHORTLIST}"
    tree_server = [sys.executable, "-m", "benchmarks.tree_server", files["large"], files["catalogue.npz"]]
    servers = {
        OURS: server(fast.model, shortlist),
        f"slaterank {release.VERSION}, over HTTP": server(
            RUNS / released_model(), shortlist, env=release.environment()
        ),
        TREE_SERVER: serving(tree_server),
    }
    works = {
        TREES: lambda at: large.predict(arrays[at], num_threads=1),
        "LightGBM's scores alone, with 150 trees of 15 leaves": lambda at: small.predict(arrays[at], num_threads=1),
    }
    with ExitStack() as stack:
        ports = {name: stack.enter_context(started)[0] for name, started in servers.items()}
        return milliseconds(works | {name: over_http(port, requests()) for name, port in ports.items()})


def policy_file() -> Path:
    """A recall of 10,000 ids, and 200 rules, of which three apply to a request."""
    elsewhere = [
        {"column": "brand", "exclude": [f"brand-{at}"], "when": {"surface": [f"surface-{at}"]}} for at in range(197)
    ]
    rules = [{"column": "item_id", "exclude": list(range(10**6, 10**6 + 10_000))}, *elsewhere]
    rules += [{"column": "rating", "exclude": {"below": 2}}, {"column": "brand", "values": ["brand-1"], "boost": 1.2}]
    (file := RUNS / "policy.yaml").write_text(json.dumps({"rules": rules}))
    return file


@kept
def variants() -> dict[str, float]:
    """Each one's time over that of the reference request, without HTTP. Each takes turns with that alone."""
    paths = models()
    fast = Settings(paths["int8"], shortlist=SHORTLIST)
    eager = sr.load(paths["torch"]).internal
    rng = np.random.default_rng(0)
    columns = [f"c{at}" for at in range(16)]
    items = [{"item_id": at, "price": 9, **{name: int(rng.integers(12)) for name in columns}} for at in range(1_000)]
    largest = {"items": items, "page_size": 1_000}
    hardest = largest | {"rules": [{"column": name, "at_most": 1, "within": 3} for name in columns]}
    works = {
        "four rules in the request": (answering(fast, list(map(with_rules, requests()))), _TURNS),
        "a policy of 200 rules and 10,000 ids": (
            answering(replace(fast, policy=policy_file()), requests()),
            3 * _TURNS,
        ),
        "the `upstream` arm": (
            answering(replace(fast, arms={"old": Arm(model="upstream", share=1)}), requests()),
            _TURNS,
        ),
        "every input in the request": (answering(fast, requests(every_input=True)), _TURNS),
        "int8, with no shortlist": (answering(Settings(paths["int8"]), requests()), 40),
        "float32, with no shortlist: the exact page": (answering(Settings(paths["exact"]), requests()), 40),
        "PyTorch, with no KV cache": (lambda at: uncached(eager, encode(eager, requests()[at])), 3),
        "1,000 candidates into 1,000 slots": (answering(fast, [largest] * 5), 5),
        "the same, with 16 rules that cannot all be met": (answering(fast, [hardest] * 3), 3),
    }
    reference = answering(fast, requests())
    milliseconds({"warming up": reference}, REQUESTS)
    times = {name: milliseconds({"plain": reference, name: work}, turns) for name, (work, turns) in works.items()}
    return {name: ms[name] / ms["plain"] for name, ms in times.items()}


@kept
def fast_path_loss() -> str:
    """True GMV with int8 and the shortlist, against the exact page's."""
    candidates = pl.read_parquet(reference_shop() / "candidates.parquet")
    truth = Truth(reference_shop(), candidates)
    exact, fast = (
        truth.expected(sr.load(models()[name]).rank(candidates, PAGE_SIZE, shortlist=shortlist))["gmv"]
        for name, shortlist in (("exact", 0), ("int8", SHORTLIST))
    )
    return paired((fast - exact) / exact.mean(), form="{:+.2%}")


def preparations() -> list[Case]:
    return [partial(forests), partial(released_model), partial(fast_path_loss)]


def cases() -> list[Case]:
    return [*(partial(latency, run) for run in range(_RUNS)), partial(variants)]


def ratios(name: str) -> list[float]:
    return [latency(run)[name] / latency(run)[TREES] for run in range(_RUNS)]


def tables() -> Tables:
    rows = []
    for name in latency(0):
        ms = np.median([latency(run)[name] for run in range(_RUNS)])
        spread = "" if name == TREES else f"{min(ratios(name)):.2f} to {max(ratios(name)):.2f}"
        rows.append([name, f"{ms:.1f}", f"{np.median(ratios(name)):.2f}×", spread])
    of_variants = [[name, f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.0f}×"] for name, ratio in variants().items()]
    return {
        "speed": table(["the median of three runs", "ms", "of LightGBM's", "over the runs"], rows),
        "speed-variants": table(["without HTTP", "of the reference request's time"], of_variants),
        "fast-path": f"int8 and the shortlist change true GMV by {fast_path_loss()} from the exact page's.",
    }
