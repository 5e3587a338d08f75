"""What `state.json` holds: the live version, the catalogue, and what became of each day and each version."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel

LAYOUT = 2
OPEN_DAYS = 30  # the latest days, which are joined again when their inputs change
_CHANGED_SHARE = 0.05  # of a label's positives, beyond which a learned day is learned again
_CHANGED_COUNT = 2


class Counts(BaseModel):
    """Of some of a day's pages."""

    pages: int
    rows: float
    positives: dict[str, float]
    expected: dict[str, float]  # by position alone, at the training log's rates. So pages of any length compare


class Spread(BaseModel):
    """Of one feature's values."""

    commonest_share: float
    magnitude: float | None = None  # of a number: the 90th percentile of its absolute value


class Profile(Counts):
    """One arm's pages on one day, or the training log."""

    present: dict[str, float]  # per feature, the share of the rows that have a value
    spreads: dict[str, Spread] = {}
    prices: list[float] = []  # the 10th, 50th and 90th percentile
    paid_share: float | None = None  # an order's median revenue, over its price
    gmv: float | None = None


class ArmSums(BaseModel):
    """What one arm's visitors did, per bucket of visitors. A bucket is a hash's remainder, and identifies nobody."""

    visitors: int
    sums: dict[str, list[float]] = {}  # per metric; and the period's new visitors, and those of its last seven days
    definition: str = ""  # a digest of the arm's model, value and rules, if the policy that served it is known
    share: float | None = None  # of the visitors, by that policy


class Segment(BaseModel):
    """A day of the experiments, or the part of it between two changes of the arms."""

    start: float  # seconds since 1970
    period: float  # when the run of steady shares began, that it belongs to
    arms: dict[str, ArmSums]
    control: str
    capped_orders: int = 0
    crawlers: int = 0


class LearnedDay(BaseModel):
    """A day as a version learned it."""

    pages: int
    positives: dict[str, float]
    is_whole: bool  # and else the gate's users were held out

    def differs_much(self, positives: dict[str, float]) -> bool:
        changes = ((abs(positives.get(label, count) - count), count) for label, count in self.positives.items())
        return any(change > max(_CHANGED_SHARE * count, _CHANGED_COUNT) for change, count in changes)


class Day(BaseModel):
    inputs: str = ""  # a digest of the files that its log was joined from
    settings: str = ""  # and of the config's keys that the join reads
    log_file: tuple[int, int] | None = None  # its size and time, as it was written
    digest: str = ""  # of the log's figures. It is empty if the day could not be joined
    arms: dict[str, Profile] = {}
    slices: dict[str, dict[str, Counts]] = {}  # by the hour, and by each of the page's columns that have few values
    misdated_share: float = 0  # of its pages, whose time is days away
    built_histories: list[str] = []  # that the served pages lack, and that the join builds from the events
    event_rows: dict[str, int] = {}  # per label, that the files had of this day
    events: dict[str, tuple[int, int]] = {}  # per label: the day's events, and the orphans among them
    problem: str | None = None  # that the join or the data check found
    has_odd_money: bool = False  # the problem is with its prices or amounts
    refusal: str | None = None  # why training cannot read it
    levels: dict[str, float] = {}  # per label, its rate over the usual one, on a day such as a sale's
    decision: Literal["accept", "skip", "rolled back"] | None = None
    attempted: str | None = None  # the digest that the last training had, if the day was good then
    segments: list[Segment] | None = None  # None until they are summed

    @property
    def is_good(self) -> bool:
        is_usable = bool(self.digest) and not self.refusal
        return is_usable and (self.decision == "accept" or not (self.decision or self.problem))

    @property
    def pages(self) -> int:
        return sum(arm.pages for arm in self.arms.values())

    @property
    def positives(self) -> dict[str, float]:
        """Of the labels that the day can speak of. One that was not yet tracked is absent."""
        labels = {label: None for arm in self.arms.values() for label in arm.positives}
        return {label: sum(arm.positives[label] for arm in self.arms.values()) for label in labels}


class Version(BaseModel):
    made: float  # seconds since 1970
    parent: str | None = None  # that it was trained on from. A deployed model has none
    days: dict[str, LearnedDay] = {}  # that it learned, beyond its parent's
    starts_after: str = ""  # of a deployed model: days up to this one are too old for it to learn
    present: dict[str, float] = {}  # of a deployed model: as `Profile.present`, in its training log
    catalogue: str | None = None  # the name of the one that it was saved with, if that is in catalogues/
    config: str | None = None  # the text of config.yaml when it went live
    outcome: Literal["deployed", "challenger", "promoted", "held back", "rolled back"]
    findings: list[str] = []  # the gate's
    is_kept: bool = True  # its folder is there


class Catalogues(BaseModel):
    """The deployment's own, apart from its versions."""

    history: list[tuple[float, str]] = []  # when each became the current one, and its name in catalogues/
    is_unread: bool = False  # `data.items` is yet to replace the last of those
    source: str = ""  # the fingerprint of `data.items`, as it was last read
    problem: str | None = None  # why that was set aside

    @property
    def current(self) -> str | None:
        return self.history[-1][1] if self.history and not self.is_unread else None


class Attempt(BaseModel):
    """What the last training had, besides its days."""

    config: str = ""
    failure: str | None = None  # why it gave no model


class State(BaseModel):
    layout: int = LAYOUT
    live: str
    store: str | None = None  # without its password
    versions: dict[str, Version]
    promotions: list[tuple[float, str]]  # when each version became the live one
    catalogues: Catalogues = Catalogues()
    config: str | None = None  # the text of the last config.yaml that was accepted
    config_edits: list[float] = []  # when each was
    refused_config: tuple[str, str] | None = None  # the digest of an edit's text, and why it was refused
    baseline: Profile  # of the training log
    slot_rates: dict[str, list[float]]  # per label, in that log
    weekdays: dict[str, list[float]] = {}  # per label, each weekday's rate over the whole week's, in that log
    days: dict[str, Day] = {}
    through: str | None = None  # the last day that `daily` has looked at, with or without traffic
    attempt: Attempt = Attempt()
    rewrites: int = 0  # of versions' folders, after which servers open them anew
    runs: int = 0
    last_run: float | None = None

    def lineage(self, name: str | None) -> Iterator[tuple[str, Version]]:
        """That version, its parent, and so on."""
        while name is not None:
            yield name, self.versions[name]
            name = self.versions[name].parent

    def learned_days(self, name: str) -> dict[str, LearnedDay]:
        """By that version or by those that it was trained on from."""
        learned: dict[str, LearnedDay] = {}
        for _, version in self.lineage(name):
            learned = version.days | learned
        return learned

    def root(self, name: str) -> str:
        return list(self.lineage(name))[-1][0]

    @property
    def open_days(self) -> list[str]:
        return sorted(name for name, day in self.days.items() if day.inputs)[-OPEN_DAYS:]

    @property
    def good_days(self) -> list[str]:
        return sorted(name for name, day in self.days.items() if day.is_good)

    @property
    def fallbacks(self) -> list[str]:
        """The kept versions that were live before and were not rolled back, the latest first."""
        names = dict.fromkeys(name for _, name in reversed(self.promotions) if name != self.live)
        return [name for name in names if self.versions[name].is_kept and self.versions[name].outcome != "rolled back"]

    def promote(self, name: str, now: float) -> None:
        """The caller has written its folder, also if that was once removed."""
        self.live = name
        self.versions[name].is_kept = True
        self.promotions.append((now, name))


class Outcome(NamedTuple):
    """Of a night's training. `version` is None where nothing was trained, or where the training failed."""

    word: Literal["up to date", "promoted", "held back"] = "up to date"
    version: str | None = None
    findings: Sequence[str] = ()
