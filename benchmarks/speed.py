"""The time to build one page, on one thread, beside LightGBM's time to score its candidates."""

import http.client
import json
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import lightgbm as lgb
import numpy as np
import polars as pl
import torch

import slaterank as sr
from benchmarks.common import COMMAND, RUNS, as_request, paired, post, run_parts, seconds, server, shop, table, true_gmv
from slaterank.config import changed
from slaterank.features.block import RequestReader
from slaterank.features.encoder import Encoded
from slaterank.io.notation import Notation
from slaterank.model.export import export
from slaterank.model.ranker import Ranker
from slaterank.model.storing import with_config
from slaterank.nn.inputs import DeviceInputs
from slaterank.nn.network import ItemStates
from slaterank.serving.service import Service
from slaterank.serving.settings import Settings
from slaterank.simulation.truth import Truth

SHORTLIST = 12
PAGE_SIZE = 20
_PAGES = 6_000
_DAYS = 10
_REQUESTS = 20
_TURNS = 100
_SENT_NUMBERS = 50
_FOUR_RULES = [
    {"column": "category", "at_most": 2, "within": 4},
    {"column": "in_stock", "exclude": [False]},
    {"column": "is_new", "values": [True], "at_least": 2, "top": 10},
    {"column": "sponsored", "values": [True], "slots": [3, 8]},
]


def models(preset: str = "reference", pages: int = _PAGES) -> dict[str, Path]:
    """One model, trained for an epoch and exported. They are made once."""
    paths = {name: RUNS / f"{preset}-{name}" for name in ("torch", "exact", "int8")}
    if not paths["int8"].exists():
        model = sr.train(sr.Config.load(shop(pages, _DAYS, preset) / "config.yaml", ["train.epochs=1"]))
        exact = export(model.internal)
        for path, ranker in zip(paths.values(), (model.internal, exact, export(exact, int8=True)), strict=True):
            sr.Model(ranker).save(path)
    return paths


def requests(every_input: bool = False) -> list[dict]:
    """The reference request: the context, and 50 numbers per item. The other inputs come from the catalogue."""
    folder = shop(_PAGES, _DAYS, "reference")
    offers, items = (pl.read_parquet(folder / f"{name}.parquet") for name in ("candidates", "items"))
    pages = offers.join(items, "item_id", maintain_order="left").partition_by("page_id")[:_REQUESTS]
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
    times = [[seconds(partial(work, turn % _REQUESTS)) for work in works.values()] for turn in range(turns)]
    return dict(zip(works, 1000 * np.median(times, axis=0), strict=True))


def answering(settings: Settings, bodies: list[dict]) -> Callable[[int], object]:
    """From a request's bytes to its answer's bytes."""
    service = Service(settings)
    data = [json.dumps(body, default=str).encode() for body in bodies]
    return lambda at: service.reply(data[at])


def forest(ranker: Ranker, trees: int = 500, leaves: int = 63) -> Callable[[int], object]:
    """On the same candidates' inputs, which it gets already encoded."""
    log = pl.read_parquet(shop(_PAGES, _DAYS, "reference") / "valid.parquet").head(10_000)
    pages = (as_request(page, 1, page.columns) for page in log.partition_by("page_id"))
    x = np.vstack([np.hstack(encode(ranker, page).inputs) for page in pages])
    options = {"objective": "binary", "num_leaves": leaves, "learning_rate": 0.02, "feature_fraction": 0.1}
    options |= {"num_threads": 1, "verbose": -1}
    if not (file := RUNS / f"reference-forest-{trees}.txt").exists():
        lgb.train(options, lgb.Dataset(x, log["click"].to_numpy()), trees).save_model(file)
    booster = lgb.Booster(model_file=file)
    arrays = [np.hstack(encode(ranker, own).inputs) for own in requests()]
    return lambda at: booster.predict(arrays[at], num_threads=1)


def with_rules(request: dict) -> dict:
    marks = [{"in_stock": at % 20 > 0, "is_new": at % 10 == 1, "sponsored": at % 10 == 2} for at in range(100)]
    return request | {
        "items": [item | own for item, own in zip(request["items"], marks, strict=True)],
        "rules": _FOUR_RULES,
    }


def over_http(port: int, bodies: list[dict]) -> Callable[[int], object]:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    data = [json.dumps(body, default=str).encode() for body in bodies]
    return lambda at: post(connection, data[at])


def latency() -> None:
    paths = models()
    reference = requests()
    fast = Settings(paths["int8"], shortlist=SHORTLIST)
    eager = sr.load(paths["torch"]).internal
    with server(paths["int8"], "--shortlist", str(SHORTLIST)) as (port, _):
        works = {
            "LightGBM's scores alone": forest(eager),
            "the same, for a forest of 150 × 15 leaves": forest(eager, 150, 15),
            f"int8, shortlist {SHORTLIST}, over HTTP": over_http(port, reference),
            "the same, without HTTP": answering(fast, reference),
            "the same, with four rules": answering(fast, list(map(with_rules, reference))),
            "the same, with every input in the request": answering(fast, requests(every_input=True)),
        }
        ms = milliseconds(works, 3 * _TURNS)
    slow = {
        "int8, no shortlist": answering(Settings(paths["int8"]), reference),
        "float32, no shortlist: exact": answering(Settings(paths["exact"]), reference),
    }
    ms |= milliseconds(slow, 20)
    ms |= milliseconds({"PyTorch, no cache": lambda at: uncached(eager, encode(eager, reference[at]))}, 2)
    rows = [(name, f"{took:.1f}", f"{took / next(iter(ms.values())):.2f}×") for name, took in ms.items()]
    backend = sr.load(paths["int8"]).internal.scorer.backend.name
    table(f"100 candidates into 20 slots, with {backend}", ["", "ms", "of LightGBM's"], rows)


def policy_file(recalled: Iterable[int] = range(10**6, 10**6 + 10_000)) -> Path:
    """A recall of 10,000 ids, and 200 rules, of which three apply to a request."""
    elsewhere = [
        {"column": "brand", "exclude": [f"brand-{at}"], "when": {"surface": [f"surface-{at}"]}} for at in range(197)
    ]
    rules = [{"column": "item_id", "exclude": list(recalled)}, *elsewhere]
    rules += [{"column": "rating", "exclude": {"below": 2}}, {"column": "brand", "values": ["brand-1"], "boost": 1.2}]
    (new := RUNS / "policy.new").write_text(json.dumps({"rules": rules}))
    return new.replace(RUNS / "policy.yaml")


def additions() -> None:
    fast = Settings(models()["int8"], shortlist=SHORTLIST)
    ranker = sr.load(fast.model).internal
    sr.Model(with_config(ranker, changed(ranker.config, rank={"competition": 0.5}))).save(charged := RUNS / "charged")
    settings = {
        "nothing": fast,
        "rank.competition: 0.5": replace(fast, model=charged),
        "a policy of 200 rules and 10,000 ids": replace(fast, policy=policy_file()),
    }
    ms = milliseconds({name: answering(own, requests()) for name, own in settings.items()}, 9 * _TURNS)
    rows = [(name, f"{took:.2f}", f"{took / ms['nothing'] - 1:+.1%}") for name, took in ms.items()]
    table("The reference request", ["with", "ms", "longer"], rows)


def evaluating() -> None:
    """With a stock rule, paid slots and a cap per seller."""
    model = models("shop", 20_000)["torch"]
    log = pl.read_parquet(shop(20_000, _DAYS) / "test.parquet").head(18_000)
    marks = np.random.default_rng(0).random(len(log))
    log.with_columns(in_stock=marks > 0.05, sponsored=marks > 0.9).write_parquet(file := RUNS / "marked.parquet")
    rules = [_FOUR_RULES[1], _FOUR_RULES[3], {"column": "shop_id", "at_most": 2, "within": 8}]
    (policy := RUNS / "three-rules.yaml").write_text(json.dumps({"rules": rules}))
    command = [*COMMAND, "evaluate", model, file]
    works = {
        name: lambda _, flags=flags: subprocess.run([*command, *flags], check=True, capture_output=True)
        for name, flags in {"no rules": [], "three rules": ["--policy", policy]}.items()
    }
    table(
        "`evaluate` on 18,000 rows",
        ["", "s"],
        [(name, f"{ms / 1000:.1f}") for name, ms in milliseconds(works, 3).items()],
    )


def hard_rules() -> None:
    """The largest request, with as many rules as it may have, which cannot all be met."""
    rng = np.random.default_rng(0)
    columns = [f"c{at}" for at in range(16)]
    items = [{"item_id": at, "price": 9, **{name: int(rng.integers(12)) for name in columns}} for at in range(1_000)]
    plain = {"items": items, "page_size": 1_000}
    ruled = plain | {"rules": [{"column": name, "at_most": 1, "within": 3} for name in columns]}
    fast = Settings(models()["int8"], shortlist=SHORTLIST)
    works = {name: answering(fast, [body] * 3) for name, body in {"no rules": plain, "16 rules": ruled}.items()}
    table(
        "1,000 candidates into 1,000 slots",
        ["", "ms"],
        [(name, f"{ms:,.0f}") for name, ms in milliseconds(works, 3).items()],
    )


def quality() -> None:
    rows = []
    for preset, pages, requests_judged in (
        ("reference", _PAGES, 200),
        ("shop", 20_000, 1_000),
        ("complements", 20_000, 1_000),
    ):
        paths = models(preset, pages)
        folder = shop(pages, _DAYS, preset)
        candidates = pl.concat(pl.read_parquet(folder / "candidates.parquet").partition_by("page_id")[:requests_judged])
        truth = Truth(folder, candidates)
        exact = true_gmv(truth, sr.load(paths["exact"]), candidates)
        for shortlist in (SHORTLIST, 6):
            gmv = true_gmv(truth, sr.load(paths["int8"]), candidates, shortlist=shortlist)
            rows.append((preset, shortlist, paired((gmv - exact) / exact.mean(), form="{:+.2%}")))
    table("True GMV with int8, against the exact page's", ["shop", "shortlist", "difference (95%)"], rows)


def text() -> None:
    """The same search model with and without its texts. Every query is new to the server."""
    rng = np.random.default_rng(0)
    words = [f"word{at}" for at in range(5_000)]

    def sentences(count: int, length: int) -> list[str]:
        return [" ".join(words[at % len(words)] for at in rng.zipf(1.3, length)) for _ in range(count)]

    items = pl.DataFrame({"item_id": range(5_000), "title": sentences(5_000, 6), "overview": sentences(5_000, 45)})
    pages = pl.DataFrame({"page_id": range(300), "query": sentences(300, 3)})
    log = pages.join(pl.DataFrame({"slot": range(20)}), how="cross")
    log = log.with_columns(item_id=rng.integers(5_000, size=len(log)), click=rng.random(len(log)) < 0.2)
    texts = {"query": {"query": "text"}, "item_text": {"title": "text", "overview": "text"}}
    services = {}
    for name, groups in {"without": {}, "with": texts}.items():
        sections = {
            "groups": {"item": {"item_id": "category"}, **groups},
            "model": {"width": 64},
            "train": {"epochs": 1},
        }
        config = sr.Config(columns={"page": "page_id", "item": "item_id"}, labels=["click"], **sections)
        sr.Model(export(sr.train(config, log, items=items).internal, int8=True)).save(RUNS / f"text-{name}")
        services[name] = Service(Settings(RUNS / f"text-{name}", shortlist=SHORTLIST))
    bodies = [
        {
            "context": {"query": query},
            "items": [{"item_id": at} for at in rng.permutation(5_000)[:100].tolist()],
            "page_size": 20,
        }
        for query in sentences(_TURNS, 3)
    ]
    queues = {name: iter([json.dumps(body).encode() for body in bodies]) for name in services}
    ms = milliseconds({name: lambda _, name=name: services[name].reply(next(queues[name])) for name in services})
    table("100 catalogue items into 20 slots", ["texts", "ms"], [(name, f"{took:.1f}") for name, took in ms.items()])


if __name__ == "__main__":
    run_parts(__doc__, latency, additions, evaluating, hard_rules, quality, text)
