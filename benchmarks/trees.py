"""Tree peers, on the inputs that slaterank's own encoder derives."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import lightgbm as lgb
import numpy as np
import polars as pl
import xgboost as xgb

from slaterank.features.encoder import Encoder
from slaterank.features.layout import Inputs
from slaterank.io.schema import echo_columns
from slaterank.logs.catalogue import optional_where_listed
from slaterank.logs.pages import Log
from slaterank.model.tables import encode_pages
from slaterank.training.prepare import Prepared
from slaterank.training.store import Store

Predict = Callable[[np.ndarray], np.ndarray]
_COMPONENTS, _TOP_TAGS, _FEW_CATEGORIES = 16, 20, 256
_ROUNDS, _PATIENCE, _MANY_ROWS = 1_500, 50, 300_000


@dataclass
class Table:
    inputs: Inputs
    lengths: np.ndarray
    labels: np.ndarray | None = None
    ids: pl.DataFrame | None = None

    @classmethod
    def of_store(cls, store: Store) -> "Table":
        return cls(*store.read(np.arange(len(store.lengths)))[:3])

    @classmethod
    def of_source(cls, encoder: Encoder, source: Path | pl.DataFrame, shown: bool) -> "Table":
        echo = echo_columns(encoder.config)
        columns = [*echo, *optional_where_listed(encoder.columns, encoder.catalogue)]
        chunks = list(Log(source, encoder.config, columns, shown=shown))
        inputs = Inputs(
            *map(np.concatenate, zip(*(encode_pages(encoder, pages).inputs for pages in chunks), strict=True))
        )
        ids = pl.concat(pl.DataFrame({column.name: pages.frame[column.key] for column in echo}) for pages in chunks)
        return cls(inputs, np.concatenate([pages.lengths for pages in chunks]), ids=ids)

    @property
    def page(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def slots(self) -> np.ndarray:
        return np.arange(len(self.page)) - (self.lengths.cumsum() - self.lengths)[self.page]


class Features:
    """Raw: numbers, categories, common tags and the vectors' main components. Engineered: also all derived inputs."""

    def __init__(self, data: Prepared, train: Table) -> None:
        self.layout = data.encoder.layout
        self._axes = {
            field.name: np.linalg.svd(train.inputs.dense[::50, field.columns], full_matrices=False)[2][:_COMPONENTS].T
            for field in self.layout.fields
            if field.form == "vector"
        }
        self._categories = [field for field in self.layout.fields if field.form == "category"]

    def categorical(self, few: bool) -> list[int]:
        """Columns for LightGBM to treat as categories: all, or only those with few values."""
        sizes = [self.layout.tables[field.table][0] for field in self._categories]
        return [at for at, size in enumerate(sizes) if size <= _FEW_CATEGORIES or not few]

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
        derived = table.inputs.dense[:, self.layout.first_derived :]
        parts = [self.raw(table), derived]
        if page_ranks:
            own = [field.columns for field in self.layout.fields if field.group in ("@matches", "@rates")]
            values = np.hstack([table.inputs.numbers, *(table.inputs.dense[:, columns] for columns in own)])
            frame, each = pl.DataFrame(values).with_columns(page=table.page), pl.exclude("page")
            for form in ((each - each.mean()) / (each.std() + 1e-6), each.rank() / each.len()):
                parts.append(frame.select(form.over("page")).to_numpy())
        return np.column_stack(parts).astype(np.float32)


@dataclass
class Task:
    """With `lengths` it is a ranking task, and else a binary one."""

    x: np.ndarray
    y: np.ndarray
    lengths: np.ndarray | None = None
    slots: np.ndarray | None = None  # lets LambdaMART take position bias out

    @property
    def grid(self) -> list[tuple[int, int]]:
        """Depths, and the fewest rows in a leaf."""
        return list(product((3, 5, 7), (500,) if len(self.y) > _MANY_ROWS else (50, 500)))

    @property
    def rate(self) -> float:
        return 0.08 if len(self.y) > _MANY_ROWS else 0.05


def lightgbm(train: Task, valid: Task, categorical: list[int]) -> Predict:
    """The best of the grid on `valid`, each stopped early on it."""
    ranking = train.lengths is not None
    options = {"objective": "binary", "metric": "binary_logloss"}
    if ranking:
        options = {
            "objective": "lambdarank",
            "metric": "ndcg",
            "eval_at": [10],
            "label_gain": list(range(int(max(train.y.max(), valid.y.max())) + 1)),
        }
    options |= {
        "learning_rate": train.rate,
        "feature_fraction": 0.5,
        "bagging_fraction": 0.8,
        "bagging_freq": 1,
        "lambda_l2": 10,
    }
    options |= {"num_threads": 1, "verbose": -1, "feature_pre_filter": False, "max_bin": 127, "cat_smooth": 50}
    own = lgb.Dataset(
        train.x,
        train.y,
        group=train.lengths,
        position=train.slots,
        categorical_feature=categorical,
        params=options,
        free_raw_data=False,
    )
    held = own.create_valid(valid.x, valid.y, group=valid.lengths)
    boosters = [
        lgb.train(
            {**options, "num_leaves": 2**depth - 1, "min_data_in_leaf": rows},
            own,
            _ROUNDS,
            [held],
            callbacks=[lgb.early_stopping(_PATIENCE, verbose=False)],
        )
        for depth, rows in train.grid
    ]
    best = (max if ranking else min)(boosters, key=lambda booster: next(iter(booster.best_score["valid_0"].values())))
    return lambda x: best.predict(x, num_threads=1)


def xgboost(train: Task, valid: Task) -> Predict:
    ranking = train.lengths is not None
    options = {"objective": "rank:ndcg", "eval_metric": "ndcg@10"} if ranking else {"objective": "binary:logistic"}
    options |= {
        "eta": train.rate,
        "colsample_bytree": 0.5,
        "subsample": 0.8,
        "lambda": 10,
        "nthread": 1,
        "max_bin": 127,
    }
    own = xgb.QuantileDMatrix(train.x, train.y, group=train.lengths, max_bin=127)
    held = xgb.DMatrix(valid.x, valid.y, group=valid.lengths)
    boosters = [  # a row's hessian is about a tenth
        xgb.train(
            {**options, "max_depth": depth, "min_child_weight": rows / 10},
            own,
            _ROUNDS,
            evals=[(held, "valid")],
            early_stopping_rounds=_PATIENCE,
            verbose_eval=False,
        )
        for depth, rows in train.grid
    ]
    best = (max if ranking else min)(boosters, key=lambda booster: booster.best_score)
    return lambda x: best.inplace_predict(x, iteration_range=(0, best.best_iteration + 1))
