"""What `state.json` holds: the live version, and what became of each day and each version."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

LAYOUT = 1
OPEN_DAYS = 30  # the latest days, which are joined again when their inputs change
_CHANGED_SHARE = 0.05  # of a label's positives, beyond which a learned day is learned again
_CHANGED_COUNT = 2


class Profile(BaseModel):
    """One arm's pages on one day, or the training log."""

    pages: int
    rows: float
    positives: dict[str, float]
    expected: dict[str, float]  # by position alone, at the training log's rates. So pages of any length compare
    present: dict[str, float]  # per feature, the share of the rows that have a value
    prices: list[float] = []  # the 10th, 50th and 90th percentile
    paid_share: float | None = None  # an order's median revenue, over its price
    gmv: float | None = None
    buckets: list[list[float]] = []  # pages, and what they earned, per bucket of visitors


class Lesson(BaseModel):
    """A day as a version learned it."""

    pages: int
    positives: dict[str, float]
    is_whole: bool  # and else the gate's users were held out

    def differs_much(self, positives: dict[str, float]) -> bool:
        changes = ((abs(positives.get(label, count) - count), count) for label, count in self.positives.items())
        return any(change > max(_CHANGED_SHARE * count, _CHANGED_COUNT) for change, count in changes)


class Day(BaseModel):
    inputs: str = ""  # a digest of all that its log was joined from
    digest: str = ""  # of the log's figures. It is empty if the day could not be joined
    arms: dict[str, Profile] = {}
    built_histories: list[str] = []  # that the served pages lack, and that the join builds from the events
    event_rows: dict[str, int] = {}  # per label, that the files had of this day
    events: dict[str, tuple[int, int]] = {}  # per label: the day's events, and the orphans among them
    problem: str | None = None  # that the join or the data check found
    decision: Literal["accept", "skip", "rolled back"] | None = None
    attempted: str | None = None  # the digest that the last training had, if the day was good then

    @property
    def is_good(self) -> bool:
        return bool(self.digest) and (self.decision == "accept" or not (self.decision or self.problem))

    @property
    def pages(self) -> int:
        return sum(arm.pages for arm in self.arms.values())

    @property
    def positives(self) -> dict[str, float]:
        labels = {label: None for arm in self.arms.values() for label in arm.positives}
        return {label: sum(arm.positives[label] for arm in self.arms.values()) for label in labels}


class Version(BaseModel):
    made: float  # seconds since 1970
    parent: str | None = None  # that it was trained on from. A deployed model has none
    lessons: dict[str, Lesson] = {}  # the days that it learned, beyond its parent's
    starts_after: str = ""  # of a deployed model: days up to this one are too old for it to learn
    catalogue: str | None = None  # the name of its snapshot in catalogues/
    outcome: Literal["deployed", "promoted", "held back", "rolled back"]
    findings: list[str] = []  # the gate's
    is_kept: bool = True  # its folder is there


class Attempt(BaseModel):
    """What the last training had, besides its days."""

    config: str = ""
    items: str = ""  # the fingerprint of data.items, as a live version has taken it up
    tried_items: str = ""
    failure: str | None = None  # why it gave no model


class State(BaseModel):
    layout: int = LAYOUT
    live: str
    store: str | None = None  # without its password
    versions: dict[str, Version]
    promotions: list[tuple[float, str]]  # when each version became the live one
    baseline: Profile  # of the training log
    slot_rates: dict[str, list[float]]  # per label, in that log
    days: dict[str, Day] = {}
    through: str | None = None  # the last day that `daily` has looked at, with or without traffic
    attempt: Attempt = Attempt()
    runs: int = 0
    last_run: float | None = None

    def lineage(self, name: str | None) -> Iterator[tuple[str, Version]]:
        """That version, its parent, and so on."""
        while name is not None:
            yield name, self.versions[name]
            name = self.versions[name].parent

    def lessons(self, name: str) -> dict[str, Lesson]:
        """All the days that a version has learned."""
        learned: dict[str, Lesson] = {}
        for _, version in self.lineage(name):
            learned = version.lessons | learned
        return learned

    def root(self, name: str) -> str:
        return list(self.lineage(name))[-1][0]

    @property
    def open_days(self) -> list[str]:
        return sorted(name for name, day in self.days.items() if day.inputs)[-OPEN_DAYS:]

    @property
    def good_days(self) -> list[str]:
        return sorted(name for name, day in self.days.items() if day.is_good)

    def promote(self, name: str, now: float) -> None:
        """The caller has written its folder, also if that was once removed."""
        self.live = name
        self.versions[name].is_kept = True
        self.promotions.append((now, name))
