"""slaterank beside the trees on the simulated shop, by the true GMV of the pages that each builds."""

from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import paired, seconds, shop, table, true_gmv, tuning_candidates, yardsticks
from benchmarks.trees import Features, Predict, Table, Task, lightgbm, xgboost
from slaterank.features.layout import Inputs, Layout
from slaterank.io.schema import Column
from slaterank.logs.pages import Log
from slaterank.nn.relations import MEMORIES
from slaterank.simulation.simulate import Truth
from slaterank.training.prepare import Prepared, Sources, prepare

Values = Callable[[np.ndarray], np.ndarray]  # the candidates placed [pages, slot] -> values [pages, candidates]
_DAYS, _GAIN_STEP = 30, 5.0
_PRICE_BOOSTS = np.arange(0, 1.55, 0.1)  # NDCG is normalised within the page, so LambdaMART alone underrates the price


class Requests:
    """Candidate sets as grids [pages, candidates]."""

    def __init__(self, folder: Path, data: Prepared, candidates: pl.DataFrame) -> None:
        self.table, self.truth = Table.of_source(data.encoder, candidates, shown=False), Truth(folder, candidates)
        self.layout, self.shape = data.encoder.layout, (len(self.table.lengths), -1)
        self.price = self.grid(
            self.table.ids.join(candidates, ["page_id", "item_id"], maintain_order="left")["price"].to_numpy()
        )

    def grid(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(*self.shape, *values.shape[1:])

    def gmv(self, values: Values) -> np.ndarray:
        """Of the pages that a greedy search on `values` builds."""
        page = np.zeros((self.shape[0], 0), int)
        for _ in range(self.truth.page_size):
            now = values(page).copy()
            np.put_along_axis(now, page, -np.inf, 1)
            page = np.column_stack([page, now.argmax(1)])
        rows = page + np.arange(len(page))[:, None] * self.price.shape[1]
        return self.truth.expected(
            self.table.ids[rows.ravel()].with_columns(rank=np.tile(np.arange(page.shape[1]), len(page)))
        )["gmv"]

    def diversified(self, scores: np.ndarray, rule: tuple[float, float, float]) -> np.ndarray:
        """Log-scale `scores`, less a fading penalty for each item above of the same category, and of the same shop."""
        *penalties, memory = rule
        keys = self.grid(self.table.inputs.keys)[
            ..., [self.layout.above_keys.index(name) for name in ("category", "shop_id")]
        ]

        def values(page: np.ndarray) -> np.ndarray:
            same = keys[:, :, None] == np.take_along_axis(keys, page[..., None], 1)[:, None]
            return scores - (same @ np.array(penalties)) @ memory ** np.arange(page.shape[1])[::-1]

        return self.gmv(values)


def relations(layout: Layout, own: Inputs, above: Inputs) -> np.ndarray:
    """What the network is told of the items above, for grids [pages, n, ·] below [pages, slot, ·]; then the slot."""
    slot, columns = above.keys.shape[1], [field.start for field in layout.above_numbers]
    weights = np.array(MEMORIES, np.float32)[:, None] ** np.arange(slot, dtype=np.float32)[::-1]
    alike = [own.keys[:, :, None] == above.keys[:, None]]
    for field in layout.above_vectors:
        a, b = (part.dense[..., field.columns] for part in (own, above))
        alike.append(
            (
                (a / np.linalg.norm(a, axis=-1, keepdims=True))
                @ (b / np.linalg.norm(b, axis=-1, keepdims=True)).transpose(0, 2, 1)
            )[..., None]
        )
    means = weights / weights.sum(1, keepdims=True).clip(1) @ above.numbers[..., columns]
    gaps = (own.numbers[:, :, None, columns] - means[:, None]) * (slot > 0)
    both = np.concatenate([weights @ np.concatenate(alike, -1), gaps], -1).reshape(*own.keys.shape[:2], -1)
    return np.concatenate([both, np.full((*both.shape[:2], 1), slot, np.float32)], -1)


def _funnel(fit: Callable[[Task, Task], Predict], xs: list[np.ndarray], parts: list[Table]) -> Predict:
    """log P(click) + log P(order | click), which beats one model of the order."""
    click = fit(*(Task(x, part.labels[:, 0]) for x, part in zip(xs, parts, strict=True)))
    order = fit(
        *(Task(x[part.labels[:, 0]], part.labels[part.labels[:, 0], 1]) for x, part in zip(xs, parts, strict=True))
    )
    return lambda x: np.log(click(x) * order(x))


def _tree_peers(folder: Path, config: sr.Config, candidates: pl.DataFrame) -> dict[str, np.ndarray]:
    data = prepare(config, Sources.of(config))
    parts = [Table.of_store(data.train), Table.of_store(data.valid)]
    features, layout = Features(data, parts[0]), data.encoder.layout
    tuning, test = Requests(folder, data, tuning_candidates("shop", _DAYS, 1_000)), Requests(folder, data, candidates)
    few, results = features.categorical(few=True), {}

    def boosted(train: Task, valid: Task) -> Predict:
        return lightgbm(train, valid, few)

    def add(name: str, score: Callable[[Requests], np.ndarray]) -> None:
        tuned, tested = score(tuning), score(test)
        rules = product((0, 0.1, 0.2, 0.3, 0.45, 0.6), (0, 0.1, 0.2, 0.3), (0.5, 0.7, 0.9))
        rule = max(rules, key=lambda rule: tuning.diversified(tuned, rule).mean())
        results[name], results[f"{name}, + diversity rule"] = test.gmv(lambda _: tested), test.diversified(tested, rule)

    for name, inputs, fit in (
        ("LightGBM, raw columns", features.raw, boosted),
        ("LightGBM, engineered", features.engineered, boosted),
        ("XGBoost, engineered", features.engineered, xgboost),
    ):
        predict = _funnel(
            fit, [np.column_stack([inputs(part), part.slots]).astype(np.float32) for part in parts], parts
        )
        add(name, lambda r, x=inputs, p=predict: r.grid(p(np.pad(x(r.table), ((0, 0), (0, 1))))) + np.log(r.price))

    price = [Column("number", "price")]
    logs = (Log(config.data.train, config, price, time=True), Log(config.data.valid, config, price))
    gains = [
        np.concatenate([pages.frame[price[0].key] for pages in log]) * part.labels[:, 1]
        for log, part in zip(logs, parts, strict=True)
    ]
    grades = [np.ceil(gain / _GAIN_STEP).clip(0, 100) for gain in gains]
    ranker = boosted(*(Task(features.engineered(p), y, p.lengths, p.slots) for p, y in zip(parts, grades, strict=True)))
    ranked = {requests: requests.grid(ranker(features.engineered(requests.table))) for requests in (tuning, test)}
    boost = max(_PRICE_BOOSTS, key=lambda w: tuning.gmv(lambda _: ranked[tuning] + w * np.log(tuning.price)).mean())
    add("LightGBM LambdaMART on GMV, engineered", lambda r: ranked[r] + boost * np.log(r.price))

    def with_relations(part: Table) -> np.ndarray:
        grids = Inputs(*(array.reshape(len(part.lengths), part.lengths[0], -1) for array in part.inputs))
        slots = [
            relations(layout, grids.take(np.s_[:, [at]]), grids.take(np.s_[:, :at])) for at in range(part.lengths[0])
        ]
        return np.column_stack([features.engineered(part), np.hstack(slots).reshape(len(part.page), -1)])

    aware, alone = _funnel(boosted, [with_relations(part) for part in parts], parts), features.engineered(test.table)
    grids = Inputs(*map(test.grid, test.table.inputs))

    def values(page: np.ndarray) -> np.ndarray:
        above = relations(layout, grids, Inputs(*(np.take_along_axis(array, page[..., None], 1) for array in grids)))
        return test.grid(aware(np.column_stack([alone, above.reshape(len(alone), -1)]))) + np.log(test.price)

    return results | {"LightGBM, engineered, + relations above, slot by slot": test.gmv(values)}


def run(pages: int = 50_000) -> None:
    folder = shop(pages, _DAYS)
    model, candidates = sr.train(folder / "config.yaml"), pl.read_parquet(folder / "candidates.parquet")
    truth = Truth(folder, candidates)
    ours, (low, high) = true_gmv(truth, model, candidates), yardsticks(truth)

    log = pl.read_parquet(folder / "test.parquet")
    true, predicted = Truth(folder, log).expected(log, "position"), model.predict(log)
    ratios = [f"{predicted[f'p_{label}'].sum() / true[f'{label}s'].sum():.3f}" for label in ("click", "order")]
    table("Predicted over true, on shown test pages", ["clicks", "orders"], [ratios])

    some = candidates.filter(
        pl.col("page_id").is_in(candidates["page_id"].unique(maintain_order=True).head(500).implode())
    )
    few, earned, took = Truth(folder, some), {}, {}
    for beam in (1, 4, 16):
        took[beam] = seconds(lambda beam=beam: earned.update({beam: true_gmv(few, model, some, beam=beam)}))
    rows = [
        (beam, paired((gmv - earned[1]) / earned[1].mean(), form="{:+.2%}"), f"{took[beam] / took[1]:.1f}×")
        for beam, gmv in earned.items()
    ]
    table("What a beam earns, on 500 requests", ["beam", "true GMV over greedy (95%)", "time"], rows[1:])

    results = {
        "upstream order": truth.expected(
            candidates.filter(pl.col("upstream_rank") <= truth.page_size), "upstream_rank"
        )["gmv"]
    }
    results |= _tree_peers(folder, model.config, candidates)
    results |= {"slaterank": ours, "slaterank, beam 4": true_gmv(truth, model, candidates, beam=4)}
    results |= {"sort by true stand-alone value": low, "greedy search on the true rates": high}
    rows = [
        (
            name,
            f"{gmv.mean():.2f}",
            f"{(gmv - low).mean() / (high - low).mean():.0%}",
            "" if gmv is ours else paired((ours - gmv) / gmv.mean(), form="{:+.1%}"),
        )
        for name, gmv in results.items()
    ]
    table(
        f"Simulated shop, {pages:,} logged pages",
        ["ranker", "true GMV a page", "of the way from sort to search", "slaterank's lead (95%)"],
        rows,
    )
