"""Training the next version on a deployment's good days."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

import polars as pl

from slaterank.config import Config, changed
from slaterank.corrections.fading import EarlierSums, weight_after
from slaterank.corrections.revenue import RevenueFactors, fit_orders, has_enough_orders, orders_of
from slaterank.deployment.catalogues import items_for, read_items
from slaterank.deployment.day_logs import LEVEL_WEIGHT, log_frames, write_part
from slaterank.deployment.layout import Deployment
from slaterank.deployment.state import OPEN_DAYS, State
from slaterank.deployment.training_plan import Part, TrainingPlan
from slaterank.errors import DataError, ModelError
from slaterank.io.cast import id_column, raw_column
from slaterank.io.scratch import scratch_folder
from slaterank.io.storage import Place
from slaterank.io.typed import TypedReader
from slaterank.logs.pages import Log, shown_order
from slaterank.logs.roles import outcome_columns
from slaterank.model.batch import ranking_columns
from slaterank.model.ranker import Ranker
from slaterank.model.storing import read_newer_catalogue, use_catalogue, with_config
from slaterank.preparation.prepare import prepare
from slaterank.preparation.sources import Sources
from slaterank.training.run import Options, run
from slaterank.workers import Workers

log = logging.getLogger(__name__)

_DESCRIBING_DAYS = 7  # whose logs describe the items of histories that the catalogue does not list


@dataclass
class Night:
    """What one training works from."""

    deployment: Deployment
    state: State
    config: Config
    plan: TrainingPlan
    items: pl.DataFrame | None  # the current catalogue
    base: Ranker
    live: Ranker

    @property
    def needed_columns(self) -> set[str]:
        configs = (self.config, self.live.config)
        return {name for config in configs for name in (*config.features, *config.money.values())}

    @property
    def days(self) -> list[str]:
        """That it learns or judges on."""
        return sorted({*self.plan.parts, *filter(None, [self.plan.gate_day])})

    def write(self, day: str, part: Part, out: Place) -> bool:
        """False if that part has no rows."""
        return write_part(self.deployment, self.config, day, self.state.days[day], part, self.needed_columns, out)


def train_candidate(night: Night, held_out: Place | None, options: Options, scratch: Place) -> Ranker:
    config = night.config
    has_rows = [night.write(day, part, scratch / "train" / f"{day}.parquet") for day, part in night.plan.parts.items()]
    _report_absent_features(night)
    if any(has_rows):
        is_weighted = any(night.state.days[day].levels for day in night.plan.parts)
        weighted = changed(config, columns={"weight": LEVEL_WEIGHT} if is_weighted else {})
        ranker = run(weighted, Sources(scratch / "train", held_out, _items_for_training(night)), options)
        ranker = with_config(ranker, changed(ranker.config, columns={"weight": config.columns.weight}))
    else:
        sections = {name: getattr(changed(config), name) for name in ("rank", "gate", "events")}
        ranker = with_config(night.base, night.base.config.model_copy(update=sections))
    if night.items is not None:
        use_catalogue(ranker, read_newer_catalogue(ranker, items_for(ranker, night.items)))
    return _with_revenue_refitted(night, ranker) if ranker.config.columns.revenue else ranker


def days_that_training_refuses(night: Night) -> dict[str, str]:
    """With the reasons. Each day is prepared beside the first that can be, since some faults show only in a mix."""
    refusals = {}
    items = None if night.items is None else items_for(night.base, night.items)
    having_seen_nothing = replace(night.base, training=None)
    with scratch_folder() as scratch:
        folder = scratch / "train"
        for day in night.days:
            try:
                if night.write(day, "all", folder / f"{day}.parquet"):
                    sources = Sources(folder, None, items)
                    prepare(changed(night.config), sources, scratch / "prepared", Workers(), having_seen_nothing)
            except DataError as error:
                refusals[day] = str(error).replace(str(folder), str(night.deployment.logs / day))
            if day in refusals or len(list(folder.glob("*.parquet"))) > 1:
                (folder / f"{day}.parquet").unlink(missing_ok=True)
    return refusals


def _items_for_training(night: Night) -> pl.DataFrame | None:
    """A server describes a history's unlisted items by the store's values, and the logs are the nearest to those."""
    if night.items is None:
        return None
    config = night.config
    table = items_for(night.base, night.items)
    kinds = {name: feature.kind for name, feature in config.features.items()}
    described = [name for name in table.columns[1:] if name in kinds and kinds[name] != "vector"]
    if not described or not any(feature.kind == "history" for feature in config.features.values()):
        return table
    item = id_column(config.columns.item)
    columns = [raw_column(name, optional=True) for name in described]
    for day in reversed(night.state.good_days[-_DESCRIBING_DAYS:]):
        with suppress(DataError):  # a day that cannot be read only describes nothing
            for typed in TypedReader(night.deployment.log_file(day), [item, *columns], config.data.csv):
                rows = pl.DataFrame({column.name: typed[column.key] for column in (item, *columns)})
                rows = rows.filter(~typed[item.key].is_in(table.to_series().implode()))
                rows = rows.filter(~pl.all_horizontal(pl.nth(range(1, rows.width)).is_null()))
                if len(rows):
                    unlisted = read_items(rows.unique(item.name, keep="last", maintain_order=True), config)
                    table = pl.concat([table, unlisted], how="diagonal_relaxed")
    return table


def _report_absent_features(night: Night) -> None:
    for name in night.config.features:
        arms_of = {day: night.state.days[day].arms.values() for day in night.plan.parts}
        lacking = [day for day, arms in arms_of.items() if all(arm.present.get(name) == 0 for arm in arms)]
        if lacking:
            log.info(f"'{name}' counts as missing on {', '.join(lacking)}, whose logs lack it.")


def _with_revenue_refitted(night: Night, ranker: Ranker) -> Ranker:
    """On the latest days' logs as they are now, so that late refunds count. At first the training log's orders help."""
    config = ranker.config
    state = night.state
    days = [day for day in state.open_days if state.days[day].is_good]
    parts = []
    columns = [*ranking_columns(ranker), *outcome_columns(config)]
    columns = [replace(column, optional=column.optional or column.type == "rule") for column in columns]
    for day in reversed(days):
        with suppress(DataError):
            frames = log_frames(night.deployment, config, day, night.needed_columns)
            ordered = pl.concat(frame.filter(pl.col(config.labels[-1]) > 0) for frame, _ in frames)
            for pages in Log(ordered, config, columns, shown_order(config)) if len(ordered) else ():
                parts.append(orders_of(ranker.encoder, pages))
        if has_enough_orders(parts):
            break
    earlier = {}
    root = state.root(night.plan.base)
    with suppress(ModelError):
        if len(days) < OPEN_DAYS and state.versions[root].is_kept:
            first = night.deployment.open_version(root, trained=True)
            earlier = first.training.running_sums if first.training else {}
    if not parts:
        return ranker
    assert ranker.training
    tables, orders = fit_orders(ranker.encoder.layout, parts, EarlierSums(earlier, weight_after(len(days))))
    training = replace(ranker.training, running_sums=ranker.training.running_sums | orders)
    return replace(ranker, corrections=replace(ranker.corrections, revenue=RevenueFactors(tables)), training=training)
