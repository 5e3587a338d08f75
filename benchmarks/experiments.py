"""The read-out of a deployment's tests, on simulated visitors who return. No model is needed."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.results import Case, Tables, kept, table
from slaterank import clock
from slaterank.deployment.experiments.lift import Lift, Metric
from slaterank.deployment.experiments.read_out import Experiment
from slaterank.deployment.experiments.rows import PAGE_VIEWS, Rows
from slaterank.deployment.experiments.sums import Summer
from slaterank.deployment.state import Segment

_FIRST_DAY = 20_000
_VISITORS = 20_000
_PAGES_A_DAY = 5_000
_PAGES_A_VISIT = 2.5
_ORDER_RATE = 0.1  # of the pages
_CRAWLER_PAGES = 3_000
_RUNS = 500
GMV = Metric("gmv", positives="order")


class Scenario(NamedTuple):
    shares: tuple[float, ...] = (0.5,)  # MAIN's, in equal parts of the days
    lift: float = 0
    spread: float = 1.5  # of an order's logarithm
    has_crawler: bool = False
    days: int = 30


SCENARIOS = {
    "A/A, 50/50": Scenario(),
    "A/A, 95/5": Scenario((0.95,)),
    "A/A, 50/50, with a crawler": Scenario(has_crawler=True),
    "A/A, a ramp from 5% over 50% to 95%": Scenario((0.05, 0.5, 0.95)),
    "a true +20%, 50/50": Scenario(lift=0.2),
    "a true +20%, 95/5": Scenario((0.95,), lift=0.2),
    "a true −40%, spread 1, three days": Scenario(lift=-0.4, spread=1, days=3),
}


def daily_reads(scenario: Scenario, seed: int) -> Iterator[Lift]:
    """Each visitor has a lasting rate of visits and one of spending."""
    rng = np.random.default_rng([seed, *(int(100 * share) for share in scenario.shares), scenario.has_crawler])
    ids = rng.integers(2**62, size=_VISITORS)
    draws = rng.random(_VISITORS)
    visit_rates = rng.gamma(1, _PAGES_A_DAY / _PAGES_A_VISIT / _VISITORS, _VISITORS)
    keenness = rng.gamma(2, 0.5, _VISITORS)
    summer = Summer(["gmv"])
    test = Experiment(["main"], ["old"], [])
    for day in range(scenario.days):
        period = day * len(scenario.shares) // scenario.days
        present = np.flatnonzero(rng.random(_VISITORS) < visit_rates)
        of_page = np.repeat(present, rng.geometric(1 / _PAGES_A_VISIT, len(present)))
        is_main = draws[of_page] < scenario.shares[period]
        ordered = rng.random(len(of_page)) < _ORDER_RATE * keenness[of_page] * (1 + scenario.lift * is_main)
        crawled = np.zeros(_CRAWLER_PAGES * scenario.has_crawler, int)
        of_page = np.append(of_page, crawled)
        orders = np.append(ordered, crawled).astype(float)
        gmv = orders * rng.lognormal(3, scenario.spread, len(orders))
        arms = np.where(draws[of_page] < scenario.shares[period], "main", "old")
        values = {"gmv": gmv, "order": orders, PAGE_VIEWS: np.ones(len(orders))}
        name = clock.day_name(_FIRST_DAY + day)
        planned = Segment(start=0, period=period, arms={}, control="old")
        (segment,) = summer.add(name, Rows(ids[of_page], arms, np.zeros(len(orders)), values), [planned])
        test.segments.append((name, segment))
        yield test.comparison().lift(GMV)


def shares_of_runs(scenario: Scenario, runs: int) -> dict[str, float]:
    """Those whose interval ever missed the truth, and those that ever showed a lift of the true sign."""
    missed = found = 0
    for seed in range(runs):
        reads = [read for read in daily_reads(scenario, seed) if read.low is not None]
        missed += any(not read.low < scenario.lift < read.high for read in reads)
        found += any(read.low * scenario.lift > 0 and read.high * scenario.lift > 0 for read in reads)
    return {"missed": missed / runs, "found": found / runs}


@kept
def shares(at: int) -> dict[str, float]:
    return shares_of_runs(list(SCENARIOS.values())[at], _RUNS)


def cases() -> list[Case]:
    return [partial(shares, at) for at in range(len(SCENARIOS))]


def tables() -> Tables:
    rows = [
        [name, f"{shares(at)['missed']:.1%}", f"{shares(at)['found']:.1%}" if scenario.lift else ""]
        for at, (name, scenario) in enumerate(SCENARIOS.items())
    ]
    return {"read-out": table([f"{_RUNS} simulated tests", "ever missed the truth", "showed the lift"], rows)}
