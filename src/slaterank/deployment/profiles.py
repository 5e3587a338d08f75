"""The figures of a day's log by arm, and of the training log, which the data check and `status` work from."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from slaterank import limits
from slaterank.config import Config
from slaterank.config.policy import MAIN
from slaterank.deployment.state import Profile
from slaterank.features.columns import feature_columns
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.number import Number
from slaterank.io.cast import id_column, number_column
from slaterank.io.columns import Column
from slaterank.io.database import Database, open_database
from slaterank.io.storage import Place
from slaterank.io.typed import TypedReader
from slaterank.logs.pages import key_column, stable_hash
from slaterank.logs.roles import ARM
from slaterank.model.ranker import Ranker

BUCKETS = 64  # of visitors, between which the arms' noise is measured
PRICE_LEVELS = (0.1, 0.5, 0.9)


def unit_columns(config: Config) -> list[Column]:
    """The first of these that has a value drew a page's arm."""
    roles = config.columns
    return [key_column(name, optional=True) for name in (roles.visitor, roles.user, roles.page) if name]


def unit_hashes(typed: pl.DataFrame, config: Config) -> np.ndarray:
    return stable_hash(pl.select(pl.coalesce(typed[column.key] for column in unit_columns(config))).to_series())


def profile_of_training(ranker: Ranker) -> tuple[Profile, dict[str, list[float]]]:
    """From what the model has kept of its log. With it come each label's rates by slot."""
    config = ranker.config
    statistics = ranker.encoder.statistics
    targets = ranker.encoder.layout.targets
    rates = np.array(statistics.slot_rates)[:, targets.first]
    rows = np.array(statistics.slot_rows or [1_000.0] * len(rates))
    positives = dict(zip(config.labels, (rows @ rates).tolist(), strict=True))
    profile = Profile(pages=int(rows[0]), rows=rows.sum(), positives=positives, expected=positives, present={})
    for name, missing in ranker.record.missing_rates.items():
        feature = config.features.get(name)
        if feature and feature.kind != "history":  # a new store's histories are shorter than a warehouse's
            profile.present[name] = 1 - missing
    price = ranker.encoder.features.declared.get(config.columns.price or "")
    if isinstance(price, Number) and len(price.distribution):
        points, weights = (part.to_numpy() for part in price.distribution)
        profile.prices = np.quantile(points, PRICE_LEVELS, weights=weights, method="inverted_cdf").tolist()
    return profile, dict(zip(config.labels, rates.T.tolist(), strict=True))


def profile_of_day(file: Place, config: Config, live: Ranker, slot_rates: dict[str, list[float]]) -> dict[str, Profile]:
    """It reads every feature as training will, so a value that cannot be read is found here."""
    features = _feature_columns(config, live)
    present = Counter[tuple[str, str]]()
    with open_database() as database:
        database.load("logged", _rows(file, config, features, present))
        database.run(
            """CREATE TABLE shown AS SELECT *, row_number() OVER (PARTITION BY page, arm ORDER BY position, row) AS slot
               FROM logged WHERE position IS NOT NULL OR (SELECT count(position) = 0 FROM logged)"""
        )
        profiles = {}
        for arm, rows in database.rows(
            "SELECT arm, count(*) FROM logged SEMI JOIN shown USING (arm) GROUP BY 1 ORDER BY 1"
        ):
            profiles[arm] = _profile(database, arm, config, slot_rates)
            profiles[arm].present = {column.name: round(present[arm, column.name] / rows, 5) for column in features}
    return profiles


def _feature_columns(config: Config, live: Ranker) -> list[Column]:
    """Vectors from the catalogue are not copied into the log, and the position may stand in for the upstream rank."""
    fitted = {column.key: column for column in feature_columns(live.encoder.features)}
    listed = live.encoder.catalogue.keys if live.encoder.catalogue else {}
    columns = [fitted.get(column.key, column) for column in feature_columns(FeatureSet(config))]
    return [
        replace(column, optional=True) for column in columns if not (column.type == "vector" and column.key in listed)
    ]


def _rows(
    file: Place, config: Config, features: list[Column], present: Counter[tuple[str, str]]
) -> Iterator[pl.DataFrame]:
    roles = config.columns
    named = {"page": id_column(roles.page), "item": id_column(roles.item), "arm": id_column(ARM, optional=True)}
    numbers = {"position": roles.position, "price": roles.price, "gmv": "gmv" if roles.price else None}
    named |= {key: number_column(name or "@none", optional=True) for key, name in numbers.items()}
    named |= {f"label_{at}": number_column(label) for at, label in enumerate(config.labels)}
    count = 0
    for typed in TypedReader(file, [*named.values(), *unit_columns(config), *features], config.data.csv):
        frame = pl.DataFrame({key: typed[column.key] for key, column in named.items()}).with_columns(
            pl.col("arm").fill_null(MAIN),
            pl.col("price", "gmv").clip(-limits.AMOUNT, limits.AMOUNT),
            bucket=unit_hashes(typed, config) % BUCKETS,
            row=pl.int_range(count, count + len(typed)),
        )
        count += len(typed)
        for column in features:
            values = typed[column.key]
            has_value = values.list.len() > 0 if values.dtype == pl.List else values.is_not_null()
            present.update(
                {(arm, column.name): rows for arm, rows in frame["arm"].filter(has_value).value_counts().rows()}
            )
        yield frame


def _profile(database: Database, arm: str, config: Config, slot_rates: dict[str, list[float]]) -> Profile:
    of_arm = "FROM shown WHERE arm = $arm"
    labels = range(len(config.labels))
    counts = ", ".join(f"count(*) FILTER (label_{at} > 0)" for at in labels)
    by_slot = np.array(database.rows(f"SELECT count(*), {counts} {of_arm} GROUP BY slot ORDER BY slot", arm=arm), float)
    slot_rows = by_slot[:, 0]
    slots = np.arange(len(slot_rows))
    is_order = f"label_{labels[-1]} > 0"
    ((gmv, prices, paid_share),) = database.rows(
        f"""SELECT sum(gmv), quantile_disc(price, {list(PRICE_LEVELS)}) FILTER (price > 0),
                   median(gmv / price) FILTER ({is_order} AND gmv > 0 AND price > 0) {of_arm}""",
        arm=arm,
    )
    earned = "gmv" if gmv is not None else f"({is_order})::INT"
    buckets = np.zeros((2, BUCKETS))
    query = f"SELECT bucket, count(*) FILTER (slot = 1), coalesce(sum({earned}), 0) {of_arm} GROUP BY bucket"
    for bucket, *sums in database.rows(query, arm=arm):
        buckets[:, bucket] = sums
    rates = {label: np.take(slot_rates.get(label, [1.0]), slots, mode="clip") for label in config.labels}
    return Profile(
        pages=int(slot_rows[0]),
        rows=slot_rows.sum(),
        positives=dict(zip(config.labels, by_slot[:, 1:].sum(axis=0).tolist(), strict=True)),
        expected={label: round(float(slot_rows @ by_slot), 4) for label, by_slot in rates.items()},
        present={},
        prices=prices or [],
        paid_share=paid_share and round(paid_share, 4),
        gmv=gmv and round(gmv, 3),
        buckets=buckets.round(3).tolist(),
    )
