"""slaterank beside the live order and the trees in the simulated shops, by the true GMV of their pages."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import paired, prepared, seconds, shop, table, true_gmv, tuning_candidates, yardsticks
from benchmarks.trees import Features, Grid, Predict, Table, Task, lightgbm, xgboost
from slaterank.features.layout import Inputs, Layout
from slaterank.nn.relations import DECAYS
from slaterank.preparation.prepared import Prepared
from slaterank.simulation.scenarios import SCENARIOS
from slaterank.simulation.truth import Truth
from slaterank.training.position_bias import plan_position_bias

Values = Callable[[np.ndarray], np.ndarray]  # the candidates placed [pages, slot] -> values [pages, candidates]
DAYS = 30
_REQUESTS = 1_000
_GRID = Grid(depths=(3, 5), leaf_rows=(500,), rate=0.08)


class Requests:
    """Candidate sets as grids [pages, candidates]."""

    def __init__(self, folder: Path, data: Prepared, candidates: pl.DataFrame) -> None:
        self.table = Table.of_source(data.encoder, candidates, shown=False)
        self.truth = Truth(folder, candidates)
        self.layout = data.encoder.layout
        self.inputs = Inputs(*map(self.grid, self.table.inputs))
        offers = self.table.ids.join(candidates, ["page_id", "item_id"], maintain_order="left")
        self.log_price = np.log(self.grid(offers["price"].to_numpy()))
        self.is_unshown = self.grid(offers["upstream_rank"].to_numpy()) > self.truth.page_size

    def grid(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(self.table.lengths), -1, *values.shape[1:])

    def pages(self, values: Values, live_page_only: bool = False) -> pl.DataFrame:
        """The pages that a greedy search on `values` builds, perhaps only from what the live ranker would show."""
        page = np.zeros((len(self.log_price), 0), int)
        for _ in range(self.truth.page_size):
            now = np.where(live_page_only & self.is_unshown, -np.inf, values(page))
            np.put_along_axis(now, page, -np.inf, 1)
            page = np.column_stack([page, now.argmax(1)])
        rows = page + np.arange(len(page))[:, None] * self.log_price.shape[1]
        ranks = np.tile(np.arange(page.shape[1]), len(page))
        return self.table.ids[rows.ravel()].with_columns(rank=ranks + 1)

    def diversified(self, scores: np.ndarray, rule: tuple[float, float, float]) -> pl.DataFrame:
        """Log-scale `scores`, less a fading penalty for each item above of the same category, and of the same shop."""
        *penalties, decay = rule
        names = [field.name for field in self.layout.above_keys]
        keys = self.inputs.keys[..., [names.index(name) for name in ("category", "shop_id")]]

        def values(page: np.ndarray) -> np.ndarray:
            same = keys[:, :, None] == np.take_along_axis(keys, page[..., None], 1)[:, None]
            return scores - (same @ np.array(penalties)) @ decay ** np.arange(page.shape[1])[::-1]

        return self.pages(values)


def context(layout: Layout, own: Inputs, above: Inputs) -> np.ndarray:
    """For grids [pages, n, ·] below [pages, slot, ·]: the category just above, and the relations' inputs."""
    slot = above.keys.shape[1]
    columns = [field.start for field in layout.above_numbers]
    weights = np.array(DECAYS, np.float32)[:, None] ** np.arange(slot, dtype=np.float32)[::-1]
    alike = [own.keys[:, :, None] == above.keys[:, None]]
    for field in layout.above_vectors:
        a, b = (part.dense[..., field.columns] for part in (own, above))
        a, b = (part / np.linalg.norm(part, axis=-1, keepdims=True) for part in (a, b))
        alike.append((a @ b.transpose(0, 2, 1))[..., None])
    means = weights / weights.sum(1, keepdims=True).clip(1) @ above.numbers[..., columns]
    differences = (own.numbers[:, :, None, columns] - means[:, None]) * (slot > 0)
    relations = np.concatenate([weights @ np.concatenate(alike, -1), differences], -1).reshape(*own.keys.shape[:2], -1)
    category = np.zeros((*own.keys.shape[:2], 1)) + (
        above.ids[:, -1:, [layout.declared["category"].start]] if slot else 0
    )
    return np.concatenate([category, relations], -1, dtype=np.float32)


def _funnel(
    fit: Callable[[Task, Task], Predict], xs: list[np.ndarray], parts: list[Table], theta: np.ndarray | None = None
) -> Predict:
    """log P(click) + log P(order | click), which beats one model of the order."""
    offsets = [None if theta is None else np.log(theta.take(part.slots, mode="clip")) - 1.5 for part in parts]
    click = fit(*(Task(x, part.positives[:, 0], offsets=own) for x, part, own in zip(xs, parts, offsets, strict=True)))
    order = fit(
        *(
            Task(x[part.positives[:, 0]], part.positives[part.positives[:, 0], 1])
            for x, part in zip(xs, parts, strict=True)
        )
    )
    return lambda x: -np.logaddexp(0, -click(x) + 1.5 * (theta is not None)) - np.logaddexp(0, -order(x))


def tree_peers(folder: Path, data: Prepared, candidates: pl.DataFrame, with_rule: bool) -> dict[str, pl.DataFrame]:
    """Each peer's pages. The trees get slaterank's θ as an offset. Where it is only assumed, they also go without."""
    parts = Table.train_and_valid(data)
    layout = data.encoder.layout
    features = Features(layout, parts[0])
    test = Requests(folder, data, candidates)
    theta = plan_position_bias(data.encoder.config, data.encoder.statistics).examination
    offsets = {", with θ": theta} if len(theta) > 1 else {}
    if not data.encoder.config.columns.shuffled:
        offsets[""] = np.ones(1)
    alone = [features.engineered(part) for part in parts]
    test_alone = features.engineered(test.table)
    with_slot = [np.column_stack([x, part.slots]).astype(np.float32) for x, part in zip(alone, parts, strict=True)]
    boosted = partial(lightgbm, categorical=features.categorical(), grid=_GRID)
    sorters = {"LightGBM, with the slot": _funnel(boosted, with_slot, parts)}
    unslotted = [np.pad(x, ((0, 0), (0, 1))) for x in alone]
    sorters |= {f"LightGBM{name}": _funnel(boosted, unslotted, parts, own) for name, own in offsets.items()}
    if with_rule:
        sorters["XGBoost, with the slot"] = _funnel(partial(xgboost, grid=_GRID), with_slot, parts)

    def scores(predict: Predict, requests: Requests) -> np.ndarray:
        return (
            requests.grid(predict(np.pad(features.engineered(requests.table), ((0, 0), (0, 1))))) + requests.log_price
        )

    def both_ways(name: str, values: Values) -> dict[str, pl.DataFrame]:
        """Trees cannot tell how far below the logged ranks a candidate is, so they may do better without those."""
        return {name: test.pages(values)} | (
            {} if with_rule else {f"{name}, on the live page's items": test.pages(values, True)}
        )

    results = {}
    for name, predict in sorters.items():
        results |= both_ways(name, partial(lambda own, _: own, scores(predict, test)))
    if with_rule:
        tuning = Requests(folder, data, tuning_candidates(folder, len(data.days), _REQUESTS))
        for name in [name for name in sorters if "slot" in name]:
            tuned = scores(sorters[name], tuning)
            rules = product((0.1, 0.2, 0.3, 0.45, 0.6), (0.1, 0.2, 0.3), (0.5, 0.7, 0.9))
            rule = max(
                rules,
                key=lambda rule, tuned=tuned: tuning.truth.expected(tuning.diversified(tuned, rule))["gmv"].mean(),
            )
            results[f"{name}, + a tuned diversity rule"] = test.diversified(scores(sorters[name], test), rule)

    def with_context(x: np.ndarray, part: Table) -> np.ndarray:
        grids = Inputs(*(array.reshape(len(part.lengths), part.lengths[0], -1) for array in part.inputs))
        slots = [
            context(layout, grids.take(np.s_[:, [at]]), grids.take(np.s_[:, :at])) for at in range(part.lengths[0])
        ]
        return np.column_stack([x, np.hstack(slots).reshape(len(x), -1)])

    told = partial(lightgbm, categorical=[*features.categorical(), alone[0].shape[1]], grid=_GRID)
    told_inputs = list(map(with_context, alone, parts))

    def values(aware: Predict, page: np.ndarray) -> np.ndarray:
        above = context(
            layout, test.inputs, Inputs(*(np.take_along_axis(array, page[..., None], 1) for array in test.inputs))
        )
        return test.grid(aware(np.column_stack([test_alone, above.reshape(len(test_alone), -1)]))) + test.log_price

    for name, own in offsets.items():
        aware = _funnel(told, told_inputs, parts, own)
        results |= both_ways(f"LightGBM{name}, told the items above", partial(values, aware))
    return results


def compare(preset: str, pages: int, shuffled: float, seeds: int) -> tuple[dict[str, np.ndarray], np.ndarray, sr.Model]:
    """The peers' true GMV per request, slaterank's [seeds, requests], and its last model."""
    folder = shop(pages, DAYS, preset, shuffled)
    candidates = pl.read_parquet(folder / "candidates.parquet")
    truth = Truth(folder, candidates)
    data = prepared(folder / "config.yaml")
    ours = []
    for seed in range(seeds):
        model = sr.train(sr.Config.load(folder / "config.yaml", [f"train.seed={seed}"]), prepared=data.workspace.place)
        ours.append(true_gmv(truth, model, candidates))
    live = truth.expected(candidates.filter(pl.col("upstream_rank") <= truth.page_size), "upstream_rank")["gmv"]
    trees = tree_peers(folder, data, candidates, with_rule=preset == "shop")
    results = {"live order": live} | {name: truth.expected(pages)["gmv"] for name, pages in trees.items()}
    return results, np.array(ours), model


def frozen_shop(pages: int, seeds: int) -> None:
    results, by_seed, model = compare("shop", pages, 0, seeds)
    folder = shop(pages, DAYS)
    ours = by_seed.mean(axis=0)
    candidates = pl.read_parquet(folder / "candidates.parquet")
    truth = Truth(folder, candidates)
    results["slaterank"] = ours
    took = [
        seconds(
            lambda beam=beam: results.update(
                {"its last seed, with --beam 4": true_gmv(truth, model, candidates, beam=beam)}
            )
        )
        for beam in (1, 4)
    ]
    results["sort by true stand-alone value"], results["greedy search on the true rates"] = yardsticks(truth)
    rows = [
        (name, f"{gmv.mean():.2f}", "" if gmv is ours else paired((ours - gmv) / gmv.mean(), form="{:+.1%}"))
        for name, gmv in results.items()
    ]
    table(f"The frozen shop, {pages:,} pages", ["ranker", "true GMV a page", "slaterank's lead (95%)"], rows)
    print(f"\nSeeds: {by_seed.mean(axis=1).round(2)}. The beam takes {took[1] / took[0]:.1f} times as long.")


def scenario_row(preset: str, pages: int, shuffled: float, seeds: int) -> list[str]:
    results, by_seed, _ = compare(preset, pages, shuffled, seeds)
    live = results.pop("live order")
    ours = by_seed.mean(axis=0)
    best = max(results, key=lambda name: results[name].mean())
    lifts = by_seed.mean(axis=1) / live.mean() - 1
    own = f"{lifts.mean():+.1%} ({lifts.min():+.1%} to {lifts.max():+.1%})"
    lead = paired((ours - results[best]) / results[best].mean(), form="{:+.1%}")
    return [preset, f"{shuffled:.0%}", own, f"{results[best].mean() / live.mean() - 1:+.1%}", best, lead]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["shop", *SCENARIOS])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--pages", type=int, default=20_000, help="of each scenario; the frozen shop has 50,000")
    parser.add_argument("--shuffled", type=float, nargs="+", default=[0, 0.05])
    arguments = parser.parse_args()
    if "shop" in arguments.presets:
        frozen_shop(50_000, arguments.seeds)
    cases = product((preset for preset in arguments.presets if preset != "shop"), arguments.shuffled)
    header = ["shop", "shuffled", "slaterank (its seeds)", "best trees", "which", "slaterank's lead (95%)"]
    table(
        "True GMV over the live order",
        header,
        (scenario_row(name, arguments.pages, share, arguments.seeds) for name, share in cases),
    )
