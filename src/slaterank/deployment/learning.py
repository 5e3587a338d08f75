"""Training the next version on a deployment's good days."""

import logging
from dataclasses import dataclass, replace

import polars as pl

from slaterank.config import Config, changed
from slaterank.deployment.layout import Deployment
from slaterank.deployment.lessons import Syllabus, log_frames, write_part
from slaterank.deployment.state import OPEN_DAYS, State
from slaterank.io.formats.raw import find_name
from slaterank.io.storage import Place
from slaterank.logs.pages import Log, shown_order
from slaterank.logs.roles import outcome_columns
from slaterank.model.batch import ranking_columns
from slaterank.model.ranker import Ranker
from slaterank.model.storing import read_newer_catalogue, use_catalogue, with_config
from slaterank.preparation.sources import Sources
from slaterank.training.revenue import fit_orders, has_enough_orders, orders_of
from slaterank.training.run import Options, run

log = logging.getLogger(__name__)


@dataclass
class Candidate:
    ranker: Ranker
    held_out: Place | None  # pages that neither it nor the live version has learned


def without_waiting_features(config: Config, state: State, base: Ranker, items: pl.DataFrame | None) -> Config:
    """A new feature waits until some good day, or the catalogue, has a value of it."""
    arms = [arm for day in state.open_days if state.days[day].is_good for arm in state.days[day].arms.values()]
    known = {*base.config.features, *(name for arm in arms for name, share in arm.present.items() if share)}
    listed = [] if items is None else items.columns
    waiting = [name for name in config.features if name not in known and not find_name(name, listed)]
    if not waiting:
        return config
    log.warning(f"No day has {', '.join(map(repr, waiting))} yet. The server now logs it, and it waits for those days.")
    raw = config.model_dump(mode="json")
    groups = {
        group: {n: spec for n, spec in members.items() if n not in waiting} for group, members in raw["groups"].items()
    }
    raw["groups"] = {group: members for group, members in groups.items() if members}
    raw["model"]["tokens"] = {
        group: count for group, count in raw["model"]["tokens"].items() if groups.get(group, True)
    }
    return Config(**raw)


def train_candidate(
    deployment: Deployment,
    state: State,
    config: Config,
    syllabus: Syllabus,
    items: pl.DataFrame | None,
    live: Ranker,
    options: Options,
    scratch: Place,
) -> Candidate:
    base = options.start
    assert base
    needed = {*config.features, *live.config.features, *config.money.values(), *live.config.money.values()}
    has_rows = [
        write_part(deployment, state, config, day, part, needed, scratch / "train" / f"{day}.parquet")
        for day, part in syllabus.parts.items()
    ]
    _report_absent_features(state, config, syllabus)
    held_out = scratch / "held-out.parquet"
    day = syllabus.gate_day
    has_held_out = bool(day and write_part(deployment, state, config, day, "held out", needed, held_out))

    if any(has_rows):
        one_pass = config if has_held_out else changed(config, train={"order": "time"})  # which holds nothing out
        ranker = run(one_pass, Sources(scratch / "train", held_out if has_held_out else None, items), options)
        ranker = with_config(ranker, changed(ranker.config, train={"order": config.train.order}))
    else:
        sections = {name: getattr(changed(config), name) for name in ("rank", "gate", "events")}
        ranker = with_config(base, base.config.model_copy(update=sections))
        if items is not None:
            use_catalogue(ranker, read_newer_catalogue(ranker, items))
    if ranker.config.columns.revenue:
        ranker = _with_revenue_refitted(deployment, state, ranker, needed, syllabus)
    return Candidate(ranker, held_out if has_held_out else None)


def _report_absent_features(state: State, config: Config, syllabus: Syllabus) -> None:
    for name in config.features:
        lacking = [
            day
            for day in syllabus.parts
            if all(profile.present.get(name) == 0 for profile in state.days[day].arms.values())
        ]
        if lacking:
            log.info(f"'{name}' counts as missing on {', '.join(lacking)}, whose logs lack it.")


def _with_revenue_refitted(
    deployment: Deployment, state: State, ranker: Ranker, needed: set[str], syllabus: Syllabus
) -> Ranker:
    """On the latest days' logs as they are now, so that late refunds count. At first the training log's orders help."""
    config = ranker.config
    days = [day for day in state.open_days if state.days[day].is_good]
    parts = []
    columns = [*ranking_columns(ranker), *outcome_columns(config)]
    columns = [replace(column, optional=column.optional or column.type == "rule") for column in columns]
    for day in reversed(days):
        frames = log_frames(deployment, config, day, needed)
        ordered = pl.concat(frame.filter(pl.col(config.labels[-1]) > 0) for frame, _ in frames)
        for pages in Log(ordered, config, columns, shown_order(config)) if len(ordered) else ():
            parts.append(orders_of(ranker.encoder, pages))
        if has_enough_orders(parts):
            break
    root = state.root(syllabus.base)
    first = (
        deployment.open_version(root, trained=True) if len(days) < OPEN_DAYS and state.versions[root].is_kept else None
    )
    earlier = first.training.running_sums if first and first.training else {}
    if not parts:
        return ranker
    assert ranker.training
    revenue, orders = fit_orders(ranker.encoder.layout, parts, earlier)
    training = replace(ranker.training, running_sums=ranker.training.running_sums | orders)
    return replace(ranker, revenue=revenue, training=training)
