"""Joining a deployment's days, and joining again those whose inputs have changed."""

import hashlib
import logging
from dataclasses import replace
from typing import Any

from slaterank import clock
from slaterank.config import Config
from slaterank.config.events import window_days
from slaterank.deployment.catalogues import snapshots_of_day, snapshots_table
from slaterank.deployment.inputs import DayEvents, EventFiles, files_in
from slaterank.deployment.layout import Deployment, days_in
from slaterank.deployment.profiles import profile_of_day
from slaterank.deployment.state import Day, State
from slaterank.errors import DataError
from slaterank.io.formats.raw import find_name
from slaterank.io.reading import Fetched, fetched
from slaterank.io.storage import size_and_time
from slaterank.logs.join import join_events
from slaterank.logs.join.attribution import OUTCOMES
from slaterank.logs.join.plan import JoinPlan, funnel_order
from slaterank.logs.tables.roles import PAGES, Naming, Table
from slaterank.model.ranker import Ranker

log = logging.getLogger(__name__)

_GONE_SHARE = 0.6  # of a good day's events. With fewer left, files were deleted or are out of reach, and not corrected


def last_closed_day(config: Config) -> str:
    """The last day whose pages can get no more events, by the clock."""
    longest = max(window_days(config.events[label].window or "0s") for label in config.labels)
    return clock.day_name(int(clock.now() / clock.DAY_SECONDS - longest + 1e-9) - 1)


def join_days(deployment: Deployment, config: Config, state: State, live: Ranker, until: str) -> list[str]:
    """Bring `state.days` and the logs up to date. Gives the days that were joined."""
    served = days_in(deployment.served)
    days = [day for day in served if day <= until and (day in state.open_days or not state.days.get(day, Day()).inputs)]
    joiner = _Joiner(deployment, config, state, live, served)
    return [day for day in days if joiner.update(day, days[0])]


class _Joiner:
    def __init__(self, deployment: Deployment, config: Config, state: State, live: Ranker, served: list[str]) -> None:
        self._deployment = deployment
        self._config = config
        self._state = state
        self._live = live
        self._served = served
        self._pages: dict[str, Fetched] = {}
        self._event_files: dict[bool, EventFiles] = {}
        sections: Any = {
            "columns": True,
            "labels": True,
            "gains": True,
            "amounts": True,
            "events": True,
            "data": {"csv"},
        }
        self._settings = config.model_dump_json(include=sections) + str({n: f.kind for n, f in config.features.items()})

    def update(self, name: str, first_day: str) -> bool:
        if not self._pages_of(name).splits:
            return False
        day = self._state.days.get(name, Day())
        events = self._events(first_day, day.built_histories, name)
        if self._inputs(name, events) == day.inputs and day.digest and self._deployment.log_file(name).exists():
            return False
        gone = [label for label, rows in events.rows.items() if rows < _GONE_SHARE * day.event_rows.get(label, 0)]
        if gone and day.is_good and self._deployment.log_file(name).exists():
            log.warning(f"Most '{gone[0]}' events of {name} are no longer there, so its log stays as it was joined.")
            return False
        joined = Day(decision=day.decision, attempted=day.attempted, event_rows=events.rows)
        try:
            with fetched(self._pages_of(name)) as pages:
                table = Table(PAGES, pages, Naming(self._config))
                if not table.names:
                    return False
                has_keys = {"user", "time"} <= table.roles.keys()
                lacking = [history for history in self._config.histories if not find_name(history, table.names)]
                joined.built_histories = lacking if has_keys else []
                events = self._events(first_day, joined.built_histories, name)
                if problems := events.problems + (events.undated_problems if not day.digest else []):
                    raise DataError(problems[0])
                log.info(f"Joining {name}{' again, since its inputs have changed' if day.digest else ''}.")
                self._join(name, table, events, joined)
        except DataError as error:
            joined.problem = str(error)
        joined.inputs = self._inputs(name, events)
        self._state.days[name] = joined
        return bool(joined.digest) or joined.problem != day.problem

    def _join(self, name: str, pages: Table, events: DayEvents, day: Day) -> None:
        config = self._config
        labels = [label for label in funnel_order(config) if label in config.labels or day.built_histories]
        settings = {label: config.events[label] for label in labels}
        source = pages.source
        if "time" not in pages.roles:  # then the day is all that is known, and no window can be applied
            date = {config.columns.time or "time": name}
            source = replace(
                source, splits=[replace(split, partitions=split.partitions | date) for split in source.splits]
            )
            settings = {label: event.model_copy(update={"window": None}) for label, event in settings.items()}
        earlier, later = self._neighbours(name)
        items = snapshots_table(self._deployment, snapshots_of_day(self._state, name))
        plan = JoinPlan(
            sources={label: events.sources[label] for label in labels},
            events=settings,
            histories={history: config.histories[history] for history in day.built_histories},
            naming=Naming(config),
            items=items,
            earlier_pages=earlier,
            later_pages=later,
            is_closed=True,
        )
        counts = join_events(source, plan, self._deployment.logs / name)
        for label in config.labels:
            of_the_day = sum(counts[f"{label}_{outcome}"] for outcome in OUTCOMES if outcome != "elsewhere")
            day.events[label] = (of_the_day, counts[f"{label}_orphan"])
        day.arms = profile_of_day(self._deployment.log_file(name), config, self._live, self._state.slot_rates)
        day.digest = _digest(day.model_dump_json(include={"arms"}))

    def _events(self, first_day: str, built_histories: list[str], name: str) -> DayEvents:
        labels = {label for history, label in self._config.histories.items() if history in built_histories}
        if bool(labels) not in self._event_files:
            self._event_files[bool(labels)] = EventFiles(self._deployment, self._config, first_day, bool(labels))
        return self._event_files[bool(labels)].of_day(name, labels)

    def _inputs(self, name: str, events: DayEvents) -> str:
        earlier, later = self._neighbours(name)
        files = [split.source for pages in (*earlier, self._pages_of(name), *later) for split in pages.splits]
        of_pages = [(file.name, *size_and_time(file)) for file in files]
        snapshots = snapshots_of_day(self._state, name)
        return _digest(f"{self._settings}{of_pages}{events.digest}{events.problems}{snapshots}")

    def _neighbours(self, name: str) -> tuple[list[Fetched], list[Fetched]]:
        reach = next(iter(self._event_files.values())).reach
        offsets = {day: clock.day_number(day) - clock.day_number(name) for day in self._served}
        earlier = [self._pages_of(day) for day, offset in offsets.items() if -reach <= offset < 0]
        later = [self._pages_of(day) for day, offset in offsets.items() if 0 < offset <= reach]
        return [source for source in earlier if source.splits], [source for source in later if source.splits]

    def _pages_of(self, name: str) -> Fetched:
        if name not in self._pages:
            folder = self._deployment.served / name
            self._pages[name] = Fetched(str(folder), files_in(folder))
        return self._pages[name]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
