"""What a `join` is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from slaterank.config import Config
from slaterank.config.events import AmountPer, Event, window_days
from slaterank.errors import ConfigError, nearest
from slaterank.io.reading import Source
from slaterank.logs.tables.roles import Naming

_HISTORY_LENGTH = 50


@dataclass
class JoinPlan:
    sources: dict[str, Source]  # of each label's events, in funnel order
    events: dict[str, Event]  # their windows, amounts and so on
    histories: dict[str, str]  # column: label
    naming: Naming
    items: Source = None
    earlier_pages: list[Source] = field(default_factory=list)  # other days' pages compete for the events,
    later_pages: list[Source] = field(default_factory=list)  # but are not written
    is_closed: bool = False  # the clock says that no window is open, so no page is held back

    @classmethod
    def of(
        cls,
        sources: Mapping[str, Source],
        naming: Naming,
        windows: Mapping[str, str],
        histories: Mapping[str, str],
        amount: str | None,
        amount_per: AmountPer | None,
    ) -> "JoinPlan":
        """From the config's `events`, which the flags override."""
        config = naming.config
        configured = config.events if config else {}
        sources = {label: event.source for label, event in configured.items() if event.source} | dict(sources)
        if not sources:
            raise ConfigError("There is nothing to join. Give at least one --event LABEL=FILE.")
        for flag, labels in (("window", windows), ("history", histories.values())):
            for label in labels:
                if label not in sources:
                    raise ConfigError(f"--{flag}: '{label}' is not an --event. {nearest(label, sources)}")
        if amount and "gmv" in sources:
            raise ConfigError("--amount writes the column gmv, which is also the name of an --event. Rename that.")
        if config and set(sources) <= {*config.labels, *configured}:
            sources = {label: sources[label] for label in funnel_order(config) if label in sources}
        events = {label: configured.get(label, Event()).model_copy() for label in sources}
        for label, text in windows.items():
            try:
                window_days(str(text))
            except ValueError as error:
                raise ConfigError(f"--window {label}: {error}.") from None
            events[label].window = str(text)
        last = events[list(sources)[-1]]
        last.amount = amount or last.amount
        last.amount_per = amount_per or last.amount_per
        of_config = {name: label for name, label in config.histories.items() if label in sources} if config else {}
        return cls(sources, events, of_config | dict(histories), naming)

    @property
    def config(self) -> Config | None:
        return self.naming.config

    @property
    def labels(self) -> list[str]:
        return list(self.sources)

    @property
    def amounts(self) -> dict[str, str]:
        return self.config.amounts if self.config else {}

    @property
    def windows(self) -> dict[str, float]:
        """In days."""
        return {label: window_days(event.window) for label, event in self.events.items() if event.window}

    def history_length(self, column: str) -> int:
        feature = self.config.features.get(column) if self.config else None
        return feature.max_length if feature else _HISTORY_LENGTH


def funnel_order(config: Config) -> list[str]:
    """Events that only fill a history come before the labels."""
    return [*(name for name in config.events if name not in config.labels), *config.labels]
