"""By true money: what the charge for competition, the learned revenue and a weight on margin earn."""

from collections.abc import Sequence

import numpy as np

import slaterank as sr
from benchmarks.common import HELD_OUT_SEEDS, Judge, kept, over_seeds, prepared, run_parts, shop, table
from benchmarks.quality_shops import DAYS, PAGES
from benchmarks.shop_trees import Logits, Requests, TreePeers
from slaterank.config import changed
from slaterank.decoding.competition import FLOOR, ROUNDS
from slaterank.model.storing import with_config

_CHARGE_SEEDS = range(HELD_OUT_SEEDS[0], HELD_OUT_SEEDS[0] + 5)
_CHARGE_PAGES = 20_000
_SHUFFLED = 0.3  # of those, which makes 6,000
_SETTINGS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


def _with_rank(model: sr.Model, **keys: object) -> sr.Model:
    return sr.Model(with_config(model.internal, changed(model.config, rank=keys)))


def _charged_amounts(requests: Requests, logits: Logits, theta: np.ndarray, competition: float) -> np.ndarray:
    """Our charge, on the trees' own probabilities."""
    prices = requests.prices
    rates = np.exp(-np.logaddexp(0, -logits(np.zeros((len(prices), 0), int))).sum(axis=2)) * requests.real
    attention = theta.take(np.arange(requests.truth.page_size), mode="clip")
    amounts = prices
    for _ in range(ROUNDS):
        page = np.argsort(-rates * amounts, axis=1)[:, : len(attention)]
        orders = np.take_along_axis(rates, page, 1) * attention
        per_order = (orders * np.take_along_axis(prices, page, 1)).sum(axis=1) / orders.sum(axis=1)
        amounts = np.maximum(prices - competition * per_order[:, None], FLOOR * prices)
    return amounts


@kept
def charge_gains(preset: str, seed: int) -> dict[str, float]:
    folder = shop(_CHARGE_PAGES, DAYS, preset, _SHUFFLED, seed)
    judge = Judge(folder)
    data = prepared(folder / "config.yaml")
    model = sr.train(sr.Config.load(folder / "config.yaml", [f"train.seed={seed}"]), prepared=data.workspace.place)
    auto = _with_rank(model, competition="auto")
    by_setting = [judge.gain_of(_with_rank(model, competition=setting)) for setting in _SETTINGS]
    found = {
        "λ": auto.internal.competition,
        "none": by_setting[0],
        "auto": judge.gain_of(auto),
        "best": max(by_setting),
        "orders": (1 + judge.gain_of(auto, "orders")) / (1 + judge.gain_of(model, "orders")) - 1,
    }
    if preset == "choosing":
        trees = TreePeers(folder, data, model.internal, seed)
        _, peer = next(trees.peers(with_context=False))
        requests = trees.requests(judge.candidates)
        logits = requests.logits(peer)
        amounts = _charged_amounts(requests, logits, peer.bias.examination, found["λ"])
        found["trees"] = judge.gains(requests.pages(logits))["gmv"]
        found["charged trees"] = judge.gains(requests.pages(logits, amounts=amounts))["gmv"]
    return found


def charge(seeds: Sequence[int] = _CHARGE_SEEDS) -> None:
    def row(preset: str) -> list[str]:
        results = [charge_gains(preset, seed) for seed in seeds]
        mean = {name: np.mean([own[name] for own in results]) for name in results[0]}
        names = ("none", "auto", "best", "orders", "trees", "charged trees")
        figures = [f"{mean[name]:+.1%}" if name in mean else "" for name in names]
        return [preset, over_seeds([own["λ"] for own in results], "{:.2f}"), *figures]

    header = ["shop", "λ of auto", "no charge", "auto", "best setting", "auto's orders", "trees", "charged trees"]
    table("True GMV over the live order", header, map(row, ("choosing", "no-context", "shop")))


@kept
def one_order_gains(preset: str, seed: int) -> dict[str, float]:
    folder = shop(PAGES, DAYS, preset, 0, seed)
    judge = Judge(folder)
    model = sr.train(sr.Config.load(folder / "config.yaml", [f"train.seed={seed}"]))
    by_setting = [judge.gain_of(_with_rank(model, competition=setting)) for setting in _SETTINGS]
    found = {"none": by_setting[0], "auto": judge.gain_of(model), "best": max(by_setting)}
    return found | {"exclusivity": model.internal.exclusivity}


def one_order(seeds: Sequence[int] = HELD_OUT_SEEDS) -> None:
    def row(preset: str) -> list[str]:
        results = [one_order_gains(preset, seed) for seed in seeds]
        figures = [over_seeds([own[name] for own in results]) for name in ("none", "auto", "best")]
        return [preset, over_seeds([own["exclusivity"] for own in results], "{:.2f}"), *figures]

    header = ["shop", "exclusivity", "no charge", "auto", "best setting"]
    table("True GMV over the live order, without shuffles", header, map(row, ("pick-one", "no-context")))


@kept
def money_gains(seed: int) -> dict[str, dict[str, float]]:
    folder = shop(PAGES, DAYS, "returns", 0.05, seed)
    judge = Judge(folder)
    plain, named = (
        sr.train(sr.Config.load(folder / "config.yaml", [f"train.seed={seed}", *more]))
        for more in (["columns.revenue=null"], [])
    )
    weighted = _with_rank(named, value={"gmv": 1, "margin": 3})
    models = {"the price": plain, "columns.revenue": named, "and a weight of 3 on margin": weighted}
    return {name: judge.gains(model.rank(judge.candidates, judge.truth.page_size)) for name, model in models.items()}


def revenue(seeds: Sequence[int] = HELD_OUT_SEEDS) -> None:
    results = [money_gains(seed) for seed in seeds]
    rows = [
        [name, *(over_seeds([own[name][measure] for own in results]) for measure in ("revenue", "margin"))]
        for name in results[0]
    ]
    table("True money over the live order, in `returns`", ["pages by", "net revenue", "margin"], rows)


if __name__ == "__main__":
    run_parts(__doc__, charge, one_order, revenue)
