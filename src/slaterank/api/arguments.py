"""What the functions take and give: a path may stand for a config or a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from slaterank.config import Config
from slaterank.deployment.opening import open_model
from slaterank.model.model import Model
from slaterank.model.ranker import Ranker

ConfigOrPath = Config | str | Path
ModelOrPath = Model | str | Path


def as_config(config: ConfigOrPath) -> Config:
    return config if isinstance(config, Config) else Config.load(config)


def as_model(model: ModelOrPath) -> Model:
    return model if isinstance(model, Model) else Model(open_model(model))


def as_ranker(model: ModelOrPath | None) -> Ranker | None:
    """With its PyTorch weights, where it has them."""
    if model is None or isinstance(model, Model):
        return model.internal if model else None
    return open_model(model, trained=True)


def as_names(given: str | int | Sequence[str | int]) -> list[str]:
    return [str(given)] if isinstance(given, str | int) else list(map(str, given))


def as_frame(rows: list[dict[str, Any]], text_columns: int) -> pl.DataFrame:
    return pl.DataFrame(rows, {name: pl.String if at < text_columns else pl.Float64 for at, name in enumerate(rows[0])})
