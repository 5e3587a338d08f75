"""Joining a deployment's days, and joining again those whose inputs have changed."""

import logging
from dataclasses import replace
from typing import Any

from slaterank import clock
from slaterank.config import Config
from slaterank.config.events import window_days
from slaterank.deployment.catalogues import items_of_day, snapshots_of_day
from slaterank.deployment.configs import text_digest
from slaterank.deployment.inputs import DayEvents, EventFiles
from slaterank.deployment.layout import Deployment, days_in, files_in
from slaterank.deployment.profiles import describe_log
from slaterank.deployment.state import Day, State
from slaterank.errors import DataError
from slaterank.io.formats.raw import find_name
from slaterank.io.reading import Fetched, fetched
from slaterank.io.storage import Place, size_and_time
from slaterank.logs.join import LOG_FILE, join_events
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
    """Bring `state.days` and the logs up to date. Gives the days whose files were new or had changed."""
    joiner = Joiner(deployment, config, state, live)
    new = {day for day in joiner.served if not state.days.get(day, Day()).inputs}
    days = sorted(day for day in new.union(state.open_days) if day <= until)
    return [day for day in days if joiner.update(day, days[0])]


def join_settings(config: Config) -> str:
    """A digest of the keys that a day's log depends on."""
    sections: Any = {"columns": True, "labels": True, "gains": True, "amounts": True, "events": True, "data": {"csv"}}
    kinds = {name: feature.kind for name, feature in config.features.items()}
    return text_digest(f"{config.model_dump_json(include=sections, exclude_defaults=True)}{kinds}")


class Joiner:
    def __init__(self, deployment: Deployment, config: Config, state: State, live: Ranker) -> None:
        self._deployment = deployment
        self._config = config
        self._state = state
        self._live = live
        self.served = days_in(deployment.served)
        self._pages: dict[str, Fetched] = {}
        self._event_files: dict[bool, EventFiles] = {}
        self._settings = join_settings(config)

    def update(self, name: str, first_day: str) -> bool:
        day = self._state.days.get(name, Day())
        log_file = self._deployment.log_file(name)
        has_log = log_file.is_file() and day.log_file in (None, size_and_time(log_file))
        if not self._pages_of(name).splits:
            if day.digest and not log_file.is_file():
                day.refusal = f"Its files in {self._deployment.served / name} and its log are gone."
            return False
        events = self._events(first_day, day.built_histories, name)
        has_same_files = self._inputs(name, events) == day.inputs
        if has_same_files and day.settings == self._settings and day.digest and has_log:
            return False
        gone = [label for label, rows in events.rows.items() if rows < _GONE_SHARE * day.event_rows.get(label, 0)]
        if gone and day.digest and not day.problem:
            log.warning(f"Most '{gone[0]}' events of {name} are no longer there, so it stays as it was joined.")
            day.refusal = day.refusal if log_file.is_file() else f"Its '{gone[0]}' events and its log are gone."
            return False
        joined = self.joined(name, first_day, self._deployment.logs / name, is_first_try=not day.digest)
        if joined is None:
            return False
        joined.decision = day.decision
        joined.attempted = day.attempted
        joined.segments = None if joined.digest else day.segments
        self._state.days[name] = joined
        is_as_checked = has_same_files or joined.digest == day.digest  # an edit of the config was checked by itself
        if is_as_checked and day.digest and joined.digest and not joined.misdated_share:
            joined.problem, joined.has_odd_money, joined.levels = day.problem, day.has_odd_money, day.levels
            return False
        return bool(joined.digest) or joined.problem != day.problem

    def joined(self, name: str, first_day: str, out: Place, is_first_try: bool = False) -> Day | None:
        """With its log written to `out`, or with the problem that prevents that. None if it has no rows."""
        events = self._events(first_day, [], name)
        joined = Day(settings=self._settings, event_rows=events.rows)
        try:
            with fetched(self._pages_of(name)) as pages:
                table = Table(PAGES, pages, Naming(self._config))
                if not table.names:
                    return None
                has_keys = {"user", "time"} <= table.roles.keys()
                lacking = [history for history in self._config.histories if not find_name(history, table.names)]
                joined.built_histories = lacking if has_keys else []
                events = self._events(first_day, joined.built_histories, name)
                if problems := events.problems + (events.undated_problems if is_first_try else []):
                    raise DataError(problems[0])
                log.info(f"Joining {name}{'' if is_first_try else ' again, since its inputs have changed'}.")
                self._join(name, table, events, joined, out)
        except DataError as error:
            joined.problem = str(error)
        joined.inputs = self._inputs(name, events)
        return joined

    def _join(self, name: str, pages: Table, events: DayEvents, day: Day, out: Place) -> None:
        config = self._config
        labels = [label for label in funnel_order(config) if label in config.labels or day.built_histories]
        settings = {label: config.events[label] for label in labels}
        source = pages.source
        if "time" not in pages.roles:  # then the day is all that is known, and no window can be applied
            date = {config.columns.time or "time": name}
            dated = [replace(split, partitions=split.partitions | date) for split in source.splits]
            source = replace(source, splits=dated)
            settings = {label: event.model_copy(update={"window": None}) for label, event in settings.items()}
        earlier, later = self._neighbours(name)
        items = items_of_day(self._deployment, self._state, config, name)
        sources = {label: events.sources[label] for label in labels}
        for label in config.labels:
            if not events.rows[label] and not self._is_tracked(label, name, day):  # its events are of later days
                sources[label] = replace(sources[label], splits=[])
        plan = JoinPlan(
            sources=sources,
            events=settings,
            histories={history: config.histories[history] for history in day.built_histories},
            naming=Naming(config),
            items=items,
            earlier_pages=earlier,
            later_pages=later,
            is_closed=True,
        )
        counts = join_events(source, plan, out)
        for label in config.labels:
            of_the_day = sum(counts[f"{label}_{outcome}"] for outcome in OUTCOMES if outcome != "elsewhere")
            day.events[label] = (of_the_day, counts[f"{label}_orphan"])
        describe_log(day, name, out / LOG_FILE, config, self._live, self._state.slot_rates)
        for label in (label for label in config.labels if not self._is_tracked(label, name, day)):
            for part in (*day.arms.values(), *(part for parts in day.slices.values() for part in parts.values())):
                del part.positives[label], part.expected[label]
        day.log_file = size_and_time(out / LOG_FILE)
        day.digest = text_digest(day.model_dump_json(include={"arms"}))

    def _is_tracked(self, label: str, name: str, day: Day) -> bool:
        """A label that was added to the deployment is tracked from the first day that has an event of it."""
        earlier = [other for other_name, other in self._state.days.items() if other_name < name]
        has_had_events = any(each.events.get(label, (0, 0))[0] for each in (day, *earlier))
        return label in self._state.baseline.positives or has_had_events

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
        return text_digest(f"{of_pages}{events.digest}{events.problems}{snapshots}")

    def _neighbours(self, name: str) -> tuple[list[Fetched], list[Fetched]]:
        reach = next(iter(self._event_files.values())).reach
        offsets = {day: clock.day_number(day) - clock.day_number(name) for day in self.served}
        earlier = [self._pages_of(day) for day, offset in offsets.items() if -reach <= offset < 0]
        later = [self._pages_of(day) for day, offset in offsets.items() if 0 < offset <= reach]
        return [source for source in earlier if source.splits], [source for source in later if source.splits]

    def _pages_of(self, name: str) -> Fetched:
        if name not in self._pages:
            folder = self._deployment.served / name
            self._pages[name] = Fetched(str(folder), files_in(folder))
        return self._pages[name]
