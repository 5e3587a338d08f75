"""How many sound days the data check sets aside. Nothing is trained after the first model."""

import shutil
from functools import partial

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks import daily
from benchmarks.common import HELD_OUT_SEEDS
from benchmarks.results import RUNS, Case, Tables, kept, table
from slaterank.deployment.checks import check_days
from slaterank.deployment.configs import config_in_force
from slaterank.deployment.days import join_days
from slaterank.deployment.layout import Deployment
from slaterank.simulation import days

_DAYS = 200
_PAGES = (700, 5_000)
_WEEKEND_ORDERS = 1 / 3


def _is_weekend(day: int) -> bool:
    return not np.is_busday(days.day_name(day))


@kept
def set_aside(pages: int) -> list[list[str]]:
    """From the second weekend on, each with its reason. A day is checked as on its own night, knowing no later one."""
    world, first = daily.first_model(HELD_OUT_SEEDS[0])
    shutil.rmtree(folder := RUNS / f"deployment-honest-{pages}", ignore_errors=True)
    second_weekend = [day for day in range(daily.FIRST_DAY, daily.FIRST_DAY + 14) if _is_weekend(day)][2]
    numbers = range(daily.FIRST_DAY, second_weekend + _DAYS)
    with daily.simulated_time(folder) as set_night:
        set_night(daily.FIRST_DAY)
        sr.deploy(first, folder)
    for day in numbers:
        traffic = days.visit(world, None, day, pages)
        if _is_weekend(day):
            is_kept = np.random.default_rng(day).random(len(traffic.orders)) < _WEEKEND_ORDERS
            traffic.orders = traffic.orders.filter(pl.Series(is_kept))
        traffic.write(folder)

    deployment = Deployment.open(folder)
    state = deployment.state()
    config = config_in_force(deployment, state).config
    join_days(deployment, config, state, deployment.open_version(state.live), days.day_name(numbers[-1]))
    joined, state.days = state.days, {}
    found = []
    for name, day in joined.items():
        state.days[name] = day
        check_days(state, config, [name])
        found += [[name, day.problem]] if day.problem and name >= days.day_name(second_weekend) else []
    shutil.rmtree(folder)
    return found


def cases() -> list[Case]:
    return [partial(set_aside, pages) for pages in _PAGES]


def tables() -> Tables:
    rows = [[f"{pages:,}", f"{len(set_aside(pages))} of {_DAYS}"] for pages in _PAGES]
    return {"honest-days": table(["pages a day", "sound days that were set aside"], rows)}
