"""A tiny log with every kind of feature. Clicks follow `quality`, and fall when the brand above is repeated."""

import platform
import shutil
import subprocess
import sys
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import yaml

import slaterank as sr
from slaterank.config import parse_config, resolve
from slaterank.features.block import RequestReader
from slaterank.io.notation import Notation
from slaterank.model.export import export
from slaterank.preparation.prepare import prepare
from slaterank.preparation.sources import Sources
from slaterank.workers import Workers

ITEMS = 40
START = 1_767_225_600  # 2026-01-01
COMPILES_THE_SEARCH = bool(shutil.which("cc")) and platform.machine() == "x86_64"
CONFIG = """
columns: {page: page, item: item, position: position, user: user, price: price}
labels: [click, order]
groups:
  user: {country: category, age: {kind: number, encoding: linear}}
  item: {item: category, brand: category, price: {kind: number, encoding: bucket}, tags: {kind: tags, max_length: 4}}
  cross: {quality: number}
  behaviour: {before: {kind: history, max_length: 6}}
  vectors: {vec: vector}
model: {width: 16, heads: 2}
train: {epochs: 2}
"""


def config(*overrides):
    return parse_config(CONFIG, "tiny", overrides)


def catalogue():
    rng = np.random.default_rng(1)
    return pl.DataFrame(
        {
            "item": range(ITEMS),
            "brand": [f"b{at % 4}" for at in range(ITEMS)],
            "tags": [[f"t{at % 3}", f"u{at % 5}"] for at in range(ITEMS)],
            "vec": rng.normal(size=(ITEMS, 3)).round(3).tolist(),
        }
    )


def log(pages=200, seed=0, size=(3, 8), first_day=0, days=5):
    rng = np.random.default_rng(seed)
    rows = []
    for page in range(pages):
        user = int(rng.integers(60))
        above = None
        shared = {
            "page": f"p{seed}-{page}",
            "time": datetime(2026, 1, 1) + timedelta(first_day + page * days / pages),
            "user": f"u{user}",
            "country": ["NA", "TH", "VN"][user % 3],
            "age": 20 + user,
            "before": rng.integers(ITEMS, size=rng.integers(4)).tolist(),
        }
        for position, item in enumerate(rng.permutation(ITEMS)[: rng.integers(*size)].tolist(), 1):
            quality = round(rng.normal(), 2)
            click = rng.random() < 1 / (1 + np.exp(0.5 - 2 * quality + 2 * (item % 4 == above)))
            outcome = {"click": int(click), "order": int(click and rng.random() < 0.5)}
            rows.append(
                {**shared, "item": item, "position": position, "price": 5.25 + item, "quality": quality, **outcome}
            )
            above = item % 4
    return pl.DataFrame(rows, schema_overrides={"before": pl.List(pl.Int64)})


def project(folder, frame=None, **sections):
    """Write the log, the catalogue and a config for them. Returns the config's path."""
    (log() if frame is None else frame).write_parquet(folder / "log.parquet")
    catalogue().write_parquet(folder / "items.parquet")
    raw = {**yaml.safe_load(CONFIG), "data": {"train": "log.parquet", "items": "items.parquet"}, **sections}
    (folder / "config.yaml").write_text(yaml.safe_dump(raw, sort_keys=False))
    return folder / "config.yaml"


def prepared(folder, log, *overrides, valid=None):
    return prepare(resolve(config(*overrides)), Sources(log, valid, catalogue()), folder, Workers())


def exported(model, int8=False):
    return sr.Model(export(model.internal, int8))


def encode(model, items, **context):
    encoder = model.internal.encoder
    return encoder.encode(RequestReader(encoder.parsers, Notation()).block(context, list(items), str))


def with_rank(folder, **keys):
    """Edit a model folder's `rank` section, as a user would."""
    raw = yaml.safe_load((folder / "config.yaml").read_text())
    raw["rank"] |= keys
    (folder / "config.yaml").write_text(yaml.safe_dump(raw, sort_keys=False))
    return folder


def as_text(frame):
    """Lists as `a|b`, and vectors as `[0.1, 0.2]`."""
    lists = {name: dtype.inner for name, dtype in frame.schema.items() if isinstance(dtype, pl.List)}
    joined = {name: pl.col(name).cast(pl.List(pl.String)).list for name in lists}
    return frame.with_columns(
        **{
            name: "[" + joined[name].join(", ") + "]" if lists[name].is_float() else joined[name].join("|")
            for name in lists
        }
    )


def scores(frame):
    return frame.select(pl.col("^p_.*$")).to_numpy()


def request(page, **more):
    """One page's rows as the body of POST /rank."""
    context = page.select("country", "age", "before").row(0, named=True)
    return {"context": context, "items": page.select("item", "price", "quality").to_dicts(), **more}


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
