"""What a `join` is asked to do."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from slaterank.config import Config, Csv
from slaterank.errors import ConfigError, nearest
from slaterank.io.reading import Source

PAGES = "pages"  # these two name their tables in `--column`, as each label does its events
ITEMS = "items"
ROLES = ("page", "item", "user", "time", "position", "price")
_UNIT_DAYS = {"s": 1 / 86_400, "m": 1 / 1_440, "h": 1 / 24, "d": 1, "w": 7}
_HISTORY_LENGTH = 50


@dataclass
class JoinPlan:
    events: dict[str, Source]  # by label, in funnel order
    windows: dict[str, str] = field(default_factory=dict)  # by label, such as 24h
    histories: dict[str, str] = field(default_factory=dict)  # column: label
    config: Config | None = None
    amount: str | None = None  # a column of the last label's events
    items: Source = None
    columns: Mapping[str, str | Sequence[str]] = field(default_factory=dict)  # by ROLE or TABLE.ROLE

    def __post_init__(self) -> None:
        if not self.events:
            raise ConfigError("There is nothing to join. Give at least one --event LABEL=FILE.")
        for flag, labels in (("window", self.windows), ("history", self.histories.values())):
            for label in labels:
                if label not in self.events:
                    raise ConfigError(f"--{flag}: '{label}' is not an --event. {nearest(label, self.events)}")
        keys = [*ROLES, *(f"{table}.{role}" for table in (PAGES, ITEMS, *self.events) for role in ROLES)]
        for key in self.columns:
            if key not in keys:
                raise ConfigError(f"--column {key}=...: that is no ROLE or TABLE.ROLE. {nearest(key, keys)}")
        if self.amount and "gmv" in self.events:
            raise ConfigError("--amount writes the column gmv, which is also the name of an --event. Rename that.")
        if self.config and set(self.events) <= set(self.config.labels):
            self.events = {label: self.events[label] for label in self.config.labels if label in self.events}
        self.window_days = {label: _days(label, text) for label, text in self.windows.items()}

    @property
    def labels(self) -> list[str]:
        return list(self.events)

    @property
    def csv(self) -> Csv:
        return self.config.data.csv if self.config else Csv()

    @property
    def amounts(self) -> dict[str, str]:
        return self.config.amounts if self.config else {}

    @property
    def longest_window(self) -> float | None:
        return max(self.window_days.values(), default=None)

    def given(self, key: str) -> list[str]:
        names = self.columns.get(key, [])
        return [names] if isinstance(names, str) else list(names)

    def history_length(self, column: str) -> int:
        feature = self.config.features.get(column) if self.config else None
        return feature.max_length if feature else _HISTORY_LENGTH


def _days(label: str, text: str) -> float:
    if not (parts := re.fullmatch(r"(\d+\.?\d*)\s*([smhdw])", str(text).strip())):
        raise ConfigError(f"--window {label}={text}: write a number and a unit, such as 30m, 24h or 7d.")
    return float(parts[1]) * _UNIT_DAYS[parts[2]]
