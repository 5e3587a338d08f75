"""Making a log, and a first config for it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, cast, get_args

from slaterank.api.arguments import ConfigOrPath, as_config, as_names
from slaterank.config import Config, parse_config
from slaterank.config.events import AmountPer
from slaterank.errors import ConfigError, nearest
from slaterank.io.output import output
from slaterank.io.reading import Source
from slaterank.io.storage import locate

logger = logging.getLogger(__name__)


def init(
    source: Source,
    out: str | Path | None = None,
    *,
    valid: Source = None,
    items: Source = None,
    labels: str | Sequence[str] = (),
    page: str | None = None,
    item: str | None = None,
    position: str | None = None,
    user: str | None = None,
    time: str | None = None,
    price: str | None = None,
    upstream_rank: str | None = None,
    shuffled: str | None = None,
    revenue: str | None = None,
    product: str | None = None,
    visitor: str | None = None,
    surface: str | None = None,
) -> Config:
    """Look at a log, and give a config that trains on it. With `out`, it is also written there, with comments."""
    from slaterank.logs.guess.config_file import to_yaml, write_draft
    from slaterank.logs.guess.draft import draft_config

    roles = {"page": page, "item": item, "position": position, "user": user, "time": time, "price": price}
    roles |= {"upstream_rank": upstream_rank, "shuffled": shuffled, "revenue": revenue}
    roles |= {"product": product, "visitor": visitor, "surface": surface}
    draft = draft_config({"train": source, "valid": valid, "items": items}, roles, as_names(labels))
    if out:
        write_draft(draft, Path(out))
    for warning in draft.warnings:
        logger.warning(warning)
    return Config.load(out) if out else parse_config(to_yaml(draft, Path()), "the config")


def simulate(
    out: str | Path, *, pages: int = 50_000, days: int = 30, preset: str = "shop", seed: int = 0, shuffled: float = 0
) -> Config:
    """Write the logs, candidates, catalogue and config of a simulated shop to a local folder. Gives that config."""
    from slaterank.simulation import simulate as simulation
    from slaterank.simulation.world import Preset

    if preset not in get_args(Preset):
        raise ConfigError(f"There is no preset '{preset}'. {nearest(preset, get_args(Preset))}")
    simulation.simulate(output(Path(out), is_folder=True), pages, days, cast(Preset, preset), seed, shuffled)
    return Config.load(Path(out) / "config.yaml")


def convert(
    source: str | Path, format: Literal["svmlight", "nested", "metarank", "ubi"], out: str | Path
) -> dict[str, int]:
    """Write `log.parquet`, and `items.parquet` where the source describes items, to the folder `out`.

    Returns counts.
    """
    from slaterank.logs.convert import convert_log

    return convert_log(source, format, locate(out))


def join(
    pages: Source,
    events: Mapping[str, Source],
    out: str | Path,
    *,
    windows: Mapping[str, str] | None = None,
    histories: Mapping[str, str] | None = None,
    config: ConfigOrPath | None = None,
    amount: str | None = None,
    items: Source = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    amount_per: AmountPer | None = None,
) -> dict[str, int]:
    """Write shown pages, with a label per kind of event, to the folder `out`. Returns what was counted."""
    from slaterank.logs.join import join_events
    from slaterank.logs.join.neighbours import neighbouring_days
    from slaterank.logs.join.plan import JoinPlan
    from slaterank.logs.tables.roles import Naming

    if amount_per not in (None, *get_args(AmountPer)):
        raise ConfigError(f"amount_per is line, order or unit, and not {amount_per!r}.")
    naming = Naming(as_config(config) if config else None, columns or {})
    plan = JoinPlan.of(events, naming, windows or {}, histories or {}, amount, amount_per)
    plan.items = items
    plan.earlier_pages, plan.later_pages = neighbouring_days(pages, max(plan.windows.values(), default=None))
    return join_events(pages, plan, locate(out))
