"""The figures of a day's log and of the training log, which the data check works from."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np
import polars as pl

from slaterank import clock, limits
from slaterank.config import Config
from slaterank.config.policy import MAIN
from slaterank.deployment.state import Counts, Day, Profile, Spread
from slaterank.deployment.visitors import excess_pages, unit_columns, unit_hashes
from slaterank.features.columns import feature_columns
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.category import Category
from slaterank.features.kinds.number import Number
from slaterank.io.cast import id_column, number_column, time_column
from slaterank.io.columns import Column
from slaterank.io.database import Database, open_database
from slaterank.io.formats.parquet import text_columns
from slaterank.io.storage import Place
from slaterank.io.typed import TypedReader
from slaterank.logs.roles import ARM
from slaterank.model.ranker import Ranker

PRICE_LEVELS = (0.1, 0.5, 0.9)
HOUR = "@hour"  # among a day's slices
MISDATED_DAYS = 2  # by which a page's time may lie outside its day, as time zones and slow clocks make it
_MAGNITUDE_LEVEL = 0.9
_MOST_VALUES = 12  # of a column that a day is sliced by
_FEWEST_VISITORS = 10  # of a slice, so that its value is nobody's own
_SAMPLED_ROWS = 20_000  # that the features' spreads are taken from
_OWN_COLUMNS = (ARM, "model", "policy")  # of a served log, which say how a page was built and not where
_FEWEST_WEEKS = 2  # of a training log, to show the week's pattern

SlotRates = dict[str, list[float]]  # per label


def profile_of_training(ranker: Ranker) -> tuple[Profile, SlotRates]:
    """From what the model has kept of its log."""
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
    for name, fitted in ranker.encoder.features.declared.items():
        if isinstance(fitted, Number) and len(fitted.distribution):
            points, weights = (part.to_numpy() for part in fitted.distribution)
            if name == config.columns.price:
                profile.prices = np.quantile(points, PRICE_LEVELS, weights=weights, method="inverted_cdf").tolist()
            spread = _spread_of(pl.Series(points), weights)
        elif type(fitted) is Category and len(table := fitted.vocabulary.table):
            spread = _spread_of(pl.Series(table["id"]), table["pages"].to_numpy())
        else:
            continue
        if name in statistics.varying_features:  # one of the page's may be the same all day, as the weekday is
            profile.spreads[name] = spread
    return profile, dict(zip(config.labels, rates.T.tolist(), strict=True))


def weekdays_of_training(ranker: Ranker) -> dict[str, list[float]]:
    """For the first and the last label, each weekday's positives a page over the whole log's."""
    seen = ranker.training.seen if ranker.training else None
    if seen is None or seen.positives is None or not ranker.config.columns.time:
        return {}
    is_known = np.isfinite(seen.times) & (seen.positives[:, 0] >= 0)
    days = np.floor(seen.times[is_known]).astype(int)
    if np.bincount(np.unique(days) % 7, minlength=7).min() < _FEWEST_WEEKS:
        return {}
    labels = ranker.config.labels
    return {
        label: (np.bincount(days % 7, positives) / np.bincount(days % 7) / max(positives.mean(), 1e-9)).tolist()
        for label, positives in zip((labels[0], labels[-1]), seen.positives[is_known].T, strict=True)
    }


def describe_log(day: Day, name: str, file: Place, config: Config, live: Ranker, slot_rates: SlotRates) -> None:
    """Fill in the day's figures. Every feature is read as training will, so a value that cannot be is found here."""
    reader = _RowReader(file, config, live)
    with open_database() as database:
        database.load("logged", reader.rows())
        database.run(
            """CREATE TABLE shown AS SELECT *, row_number() OVER (PARTITION BY page, arm ORDER BY position, row) AS slot
               FROM logged WHERE position IS NOT NULL OR (SELECT count(position) = 0 FROM logged)"""
        )
        rows_of_arm = dict(database.rows("SELECT arm, count(*) FROM logged GROUP BY arm"))
        for arm, counts in _counts_by(database, "arm", config, slot_rates).items():
            names = [column.name for column in reader.features]
            present = {feature: round(reader.present[arm, feature] / rows_of_arm[arm], 5) for feature in names}
            day.arms[arm] = Profile(**dict(counts), present=present, spreads=reader.spreads(arm))
            _add_money(day.arms[arm], database, arm, config)
        day.slices[HOUR] = _counts_by(database, "hour", config, slot_rates)
        for column, alias in reader.slices.items():
            if _has_few_values_per_page(database, alias):
                day.slices[column] = _counts_by(database, alias, config, slot_rates, _FEWEST_VISITORS)
        is_misdated = f"abs(time - {clock.day_number(name) + 0.5}) > {MISDATED_DAYS + 0.5}"
        day.misdated_share = database.value(f"SELECT coalesce(avg(({is_misdated})::INT), 0) FROM shown")


def _feature_columns(config: Config, live: Ranker) -> list[Column]:
    """Vectors from the catalogue are not copied into the log, and the position may stand in for the upstream rank."""
    fitted = {column.key: column for column in feature_columns(live.encoder.features)}
    listed = live.encoder.catalogue.keys if live.encoder.catalogue else {}
    columns = [fitted.get(column.key, column) for column in feature_columns(FeatureSet(config))]
    logged = [column for column in columns if not (column.type == "vector" and column.key in listed)]
    return [replace(column, optional=True) for column in logged]


class _RowReader:
    """It counts the features' values as the rows go by, and keeps an even sample of them."""

    def __init__(self, file: Place, config: Config, live: Ranker) -> None:
        self._file = file
        self._config = config
        self.features = _feature_columns(config, live)
        self.present = Counter[tuple[str, str]]()
        self._sample = pl.DataFrame()
        categories = [name for name, feature in config.features.items() if feature.kind == "category"]
        others = [name for name in text_columns(file) if name not in config.features]
        roles = config.columns
        ids = (roles.page, roles.item, roles.user, roles.visitor, roles.time, *_OWN_COLUMNS)
        self.slices = {name: f"slice_{at}" for at, name in enumerate([*categories, *others]) if name not in ids}

    def rows(self) -> Iterator[pl.DataFrame]:
        config = self._config
        roles = config.columns
        named = {"page": id_column(roles.page), "item": id_column(roles.item), "arm": id_column(ARM, optional=True)}
        numbers = {"position": roles.position, "price": roles.price, "gmv": "gmv" if roles.price else None}
        named |= {key: number_column(name or "@none", optional=True) for key, name in numbers.items()}
        named |= {f"label_{at}": number_column(label) for at, label in enumerate(config.labels)}
        named |= {alias: id_column(name, optional=True) for name, alias in self.slices.items()}
        named["time"] = time_column(roles.time or "time", optional=True)
        excess = excess_pages(self._file, config).implode()
        count = 0
        for typed in TypedReader(self._file, [*named.values(), *unit_columns(config), *self.features], config.data.csv):
            typed = typed.filter(~typed[named["page"].key].is_in(excess))
            frame = pl.DataFrame({key: typed[column.key] for key, column in named.items()}).with_columns(
                pl.col("arm").fill_null(MAIN),
                pl.col("price", "gmv").clip(-limits.AMOUNT, limits.AMOUNT),
                hour=(pl.col("time") % 1 * 24).floor().cast(pl.Int8, strict=False).cast(pl.String),
                unit=unit_hashes(typed, config),
                row=pl.int_range(count, count + len(typed)),
            )
            count += len(typed)
            self._observe(typed, frame)
            yield frame

    def spreads(self, arm: str) -> dict[str, Spread]:
        sample = self._sample.filter(self._sample["@arm"] == arm)
        values = {column.name: sample[column.key].drop_nulls() for column in self.features if column.key in sample}
        return {name: _spread_of(series, np.ones(len(series))) for name, series in values.items() if len(series)}

    def _observe(self, typed: pl.DataFrame, frame: pl.DataFrame) -> None:
        for column in self.features:
            values = typed[column.key]
            has_value = values.list.len() > 0 if values.dtype == pl.List else values.is_not_null()
            for arm, rows in frame["arm"].filter(has_value).value_counts().rows():
                self.present[arm, column.name] += rows
        plain = {column.key: typed[column.key] for column in self.features if column.type in ("number", "id")}
        rows = pl.DataFrame({"@arm": frame["arm"], "@draw": frame["row"].hash(), **plain})
        self._sample = pl.concat([self._sample, rows], how="diagonal_relaxed").bottom_k(_SAMPLED_ROWS, by="@draw")


def _spread_of(values: pl.Series, weights: np.ndarray) -> Spread:
    totals = pl.DataFrame({"value": values, "weight": weights}).group_by("value").agg(pl.sum("weight"))["weight"]
    spread = Spread(commonest_share=round(float(totals.to_numpy().max() / max(weights.sum(), 1e-9)), 4))
    if values.dtype.is_numeric():
        sizes = values.abs().to_numpy()
        spread.magnitude = float(np.quantile(sizes, _MAGNITUDE_LEVEL, weights=weights, method="inverted_cdf"))
    return spread


def _has_few_values_per_page(database: Database, column: str) -> bool:
    """Whether it has few values, and is the page's and not the item's."""
    if not 2 <= database.value(f"SELECT count(DISTINCT {column}) FROM shown") <= _MOST_VALUES:
        return False
    differs = f"SELECT min({column}) < max({column}) AS differs FROM shown GROUP BY page"
    return bool(database.value(f"SELECT avg(coalesce(differs, false)::INT) < 0.01 FROM ({differs})"))


def _counts_by(
    database: Database, column: str, config: Config, slot_rates: SlotRates, fewest_visitors: int = 0
) -> dict[str, Counts]:
    positives = ", ".join(f"count(*) FILTER (label_{at} > 0)" for at in range(len(config.labels)))
    rows = database.rows(
        f"""SELECT {column}, slot, count(*), {positives} FROM shown WHERE {column} IN (
                SELECT {column} FROM shown GROUP BY 1 HAVING count(DISTINCT unit) >= {fewest_visitors})
            GROUP BY ALL ORDER BY 1, 2"""
    )
    found = {}
    for value, of_value in groupby(rows, lambda row: row[0]):
        slots, slot_rows, *by_label = np.array([row[1:] for row in of_value]).T
        rates = {label: np.take(slot_rates.get(label, [1.0]), slots - 1, mode="clip") for label in config.labels}
        found[value] = Counts(
            pages=int(slot_rows[0]),
            rows=slot_rows.sum(),
            positives={label: counts.sum() for label, counts in zip(config.labels, by_label, strict=True)},
            expected={label: round(float(slot_rows @ by_slot), 4) for label, by_slot in rates.items()},
        )
    return found


def _add_money(profile: Profile, database: Database, arm: str, config: Config) -> None:
    ((gmv, prices, paid_share),) = database.rows(
        f"""SELECT sum(gmv), quantile_disc(price, {list(PRICE_LEVELS)}) FILTER (price > 0),
                   median(gmv / price) FILTER (label_{len(config.labels) - 1} > 0 AND gmv > 0 AND price > 0)
            FROM shown WHERE arm = $arm""",
        arm=arm,
    )
    profile.prices = prices or []
    profile.paid_share = paid_share and round(paid_share, 4)
    profile.gmv = gmv and round(gmv, 3)
