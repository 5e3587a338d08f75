"""Tree peers, on the inputs that slaterank's own encoder derives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import lightgbm as lgb
import numpy as np
import polars as pl
import xgboost as xgb

from slaterank.evaluation.metrics import log_loss
from slaterank.features.columns import feature_columns, optional_where_listed
from slaterank.features.encoder import Encoder
from slaterank.features.layout import Examples, Inputs, Layout
from slaterank.logs.pages import Log, page_of_rows, shown_order, slots_of_rows
from slaterank.logs.roles import echo_columns
from slaterank.preparation.prepared import Prepared

Predict = Callable[[np.ndarray], np.ndarray]
_COMPONENTS = 16
_TOP_TAGS = 20
_FEW_CATEGORIES = 256
_ROUNDS = 1_500
_PATIENCE = 50


@dataclass
class Table:
    inputs: Inputs
    lengths: np.ndarray
    positives: np.ndarray | None = None
    ids: pl.DataFrame | None = None
    examples: Examples | None = None

    @classmethod
    def train_and_valid(cls, data: Prepared) -> list["Table"]:
        parts = (data.reader.examples(chunks) for chunks in (data.train_chunks(), data.valid_chunks()))
        return [cls(part.inputs, part.lengths, part.positives, examples=part) for part in parts]

    @classmethod
    def of_source(cls, encoder: Encoder, source: Path | pl.DataFrame, shown: bool) -> "Table":
        echo = echo_columns(encoder.config)
        columns = [*echo, *optional_where_listed(feature_columns(encoder.features), encoder.catalogue)]
        chunks = list(Log(source, encoder.config, columns, shown_order(encoder.config) if shown else []))
        inputs = Inputs.concatenate(encoder.encode_pages(pages).inputs for pages in chunks)
        ids = pl.concat(pl.DataFrame({column.name: pages.frame[column.key] for column in echo}) for pages in chunks)
        return cls(inputs, np.concatenate([pages.lengths for pages in chunks]), ids=ids)

    @property
    def page(self) -> np.ndarray:
        return page_of_rows(self.lengths)

    @property
    def slots(self) -> np.ndarray:
        return slots_of_rows(self.lengths)


class Features:
    """Raw: numbers, categories, common tags and the vectors' main components. Engineered: also the derived inputs."""

    def __init__(self, layout: Layout, train: Table) -> None:
        self.layout = layout
        self._axes = {
            field.name: np.linalg.svd(train.inputs.dense[::50, field.columns], full_matrices=False)[2][:_COMPONENTS].T
            for field in layout.fields
            if field.form == "vector"
        }
        self._categories = [field for field in layout.fields if field.form == "category"]

    def categorical(self, few: bool = True) -> list[int]:
        """Columns for LightGBM to treat as categories: all, or only those with few values."""
        sizes = [self.layout.tables[field.table][0] for field in self._categories]
        return [at for at, size in enumerate(sizes) if size <= _FEW_CATEGORIES or not few]

    @property
    def rank_column(self) -> int | None:
        rank = self.layout.upstream_rank
        return rank and len(self._categories) + rank.start

    def raw(self, table: Table) -> np.ndarray:
        numbers, ids, dense, _ = table.inputs
        parts = [ids[:, [field.start for field in self._categories]], np.where(numbers < 0, np.nan, numbers)]
        for field in self.layout.fields:
            if field.form == "tags":  # embedding rows go by frequency
                common = range(2, min(2 + _TOP_TAGS, self.layout.tables[field.table][0]))
                parts += [(ids[:, field.columns] == row).any(1) for row in common]
            elif field.form == "vector":
                parts.append(dense[:, field.columns] @ self._axes[field.name])
        return np.column_stack(parts).astype(np.float32)

    def engineered(self, table: Table, page_ranks: bool = False) -> np.ndarray:
        """`page_ranks` adds z-scores and ranks within the page, of the numbers and of the derived inputs."""
        derived = [field for field in self.layout.fields if field.is_derived]
        parts = [self.raw(table), *(table.inputs.dense[:, field.columns] for field in derived)]
        if page_ranks:
            others = [table.inputs.dense[:, field.columns] for field in derived if field.group != "@relative"]
            frame = pl.DataFrame(np.hstack([table.inputs.numbers, *others])).with_columns(page=table.page)
            each = pl.exclude("page")
            for form in ((each - each.mean()) / (each.std() + 1e-6), each.rank() / each.len()):
                parts.append(frame.select(form.over("page")).to_numpy())
        return np.column_stack(parts).astype(np.float32)


@dataclass
class Task:
    """With `lengths` it is a ranking task, and else a binary one."""

    x: np.ndarray
    y: np.ndarray
    lengths: np.ndarray | None = None
    examination: np.ndarray | None = None  # θ of each row, which multiplies its probability


@dataclass(frozen=True)
class Grid:
    depths: tuple[int, ...]
    leaf_rows: tuple[int, ...]
    rate: float


@dataclass
class Forest:
    booster: lgb.Booster
    base: float  # the logit that its scores are added to

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.base + self.booster.predict(x, raw_score=True, num_threads=1)


def lightgbm(
    train: Task, valid: Task, categorical: list[int], grid: Grid, seed: int = 0, falling: int | None = None
) -> Forest:
    """The best of the grid on `valid`, each stopped early on it. Scores never rise with the column `falling`."""
    is_ranking = train.lengths is not None
    options = {"objective": "binary", "metric": "binary_logloss"}
    if is_ranking:
        gains = list(range(int(max(train.y.max(), valid.y.max())) + 1))
        options = {"objective": "lambdarank", "metric": "ndcg", "eval_at": [10], "label_gain": gains}
    options |= {"learning_rate": grid.rate, "feature_fraction": 0.5, "bagging_fraction": 0.8, "bagging_freq": 1}
    options |= {"lambda_l2": 10, "max_bin": 127, "cat_smooth": 50, "seed": seed}
    options |= {"num_threads": 1, "verbose": -1, "feature_pre_filter": False}
    if falling is not None:
        options["monotone_constraints"] = [-int(at == falling) for at in range(train.x.shape[1])]
    dataset = lgb.Dataset(
        train.x, train.y, group=train.lengths, categorical_feature=categorical, params=options, free_raw_data=False
    )
    held = dataset.create_valid(valid.x, valid.y, group=valid.lengths)

    base = 0.0
    judged = None
    if train.examination is not None:
        base = float(np.log(train.y.sum() / (train.examination.sum() - train.y.sum())))
        options |= {"objective": lambda scores, _: _examined_gradients(train, scores + base), "metric": "None"}
        judged = partial(_examined_loss, valid, base)
    stop = [lgb.early_stopping(_PATIENCE, verbose=False)]
    boosters = []
    for depth, rows in product(grid.depths, grid.leaf_rows):
        setting = options | {"num_leaves": 2**depth - 1, "min_data_in_leaf": rows}
        boosters.append(lgb.train(setting, dataset, _ROUNDS, [held], feval=judged, callbacks=stop))
    scores = [next(iter(booster.best_score["valid_0"].values())) for booster in boosters]
    best = boosters[np.argmax(scores) if is_ranking else np.argmin(scores)]
    return Forest(best, base)


def _examined_gradients(task: Task, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the log loss where P(click) = θ × sigmoid(logit), as in the shops and in slaterank's own loss."""
    relevance = 1 / (1 + np.exp(-logits))
    probability = task.examination * relevance
    factor = (1 - relevance) / (1 - probability)
    return factor * (probability - task.y), factor * probability * (1 - relevance)


def _examined_loss(task: Task, base: float, scores: np.ndarray, _: object) -> tuple[str, float, bool]:
    return "logloss", float(log_loss(task.examination / (1 + np.exp(-scores - base)), task.y).mean()), False


def xgboost(train: Task, valid: Task, grid: Grid, seed: int = 0) -> Predict:
    is_ranking = train.lengths is not None
    options = {"objective": "rank:ndcg", "eval_metric": "ndcg@10"} if is_ranking else {"objective": "binary:logistic"}
    options |= {"eta": grid.rate, "colsample_bytree": 0.5, "subsample": 0.8, "lambda": 10, "nthread": 1, "max_bin": 127}
    options["seed"] = seed
    dataset = xgb.QuantileDMatrix(train.x, train.y, group=train.lengths, max_bin=127)
    held = [(xgb.DMatrix(valid.x, valid.y, group=valid.lengths), "valid")]
    boosters = [  # a row's hessian is about a tenth
        xgb.train(
            {**options, "max_depth": depth, "min_child_weight": rows / 10},
            dataset,
            _ROUNDS,
            evals=held,
            early_stopping_rounds=_PATIENCE,
            verbose_eval=False,
        )
        for depth, rows in product(grid.depths, grid.leaf_rows)
    ]
    best = (max if is_ranking else min)(boosters, key=lambda booster: booster.best_score)
    return lambda x: best.inplace_predict(x, iteration_range=(0, best.best_iteration + 1), predict_type="margin")
