"""An arm with a weight on margin, beside the live version, through some nights in the simulated `returns` shop."""

import shutil
from functools import partial

import numpy as np

import slaterank as sr
from benchmarks import daily
from benchmarks.common import HELD_OUT_SEEDS, shop, tuning_candidates
from benchmarks.results import RUNS, Case, Tables, kept, table
from slaterank.simulation import days
from slaterank.simulation.truth import Truth, world_of
from slaterank.simulation.world import World

_PAGES_A_DAY = 5_000
_FIRST_LOG_PAGES = 10_000
_MARGIN_DAYS = 5
_JUDGED_PAGES = 500
_AMOUNTS = ("margin", "gmv")


@kept
def margin_arm(seed: int) -> list[list[str]]:
    """In `returns`, one edit of the policy adds an arm with a weight on margin. `daily` runs each night."""
    first = shop(_FIRST_LOG_PAGES, daily.FIRST_DAY, "returns", 0.05, seed)
    world = world_of(first)
    shutil.rmtree(folder := RUNS / f"deployment-returns-{seed}", ignore_errors=True)
    true_earnings = []
    with daily.simulated_time(folder) as set_night:
        set_night(first_day := daily.FIRST_DAY + 2)
        sr.deploy(sr.train(first / "config.yaml"), folder)
        (policy_file := RUNS / "margin.yaml").write_text("arms: {margin: {share: 0.5, value: {gmv: 1, margin: 3}}}")
        sr.apply(policy_file, folder)
        for day in range(first_day, first_day + _MARGIN_DAYS):
            main = sr.load(folder)
            policy = main.internal.policy
            arm = sr.Model(main.internal.under(policy, policy.arms["margin"]))
            traffic = days.visit(world, main, day, _PAGES_A_DAY, other=("margin", arm))
            traffic.rows = traffic.rows.drop("paid", "revenue")
            traffic.write(folder)
            true_earnings.append(_true_earnings(world, day, main, arm))
            set_night(day + 1)
            sr.daily(folder)
        set_night(day + 2)
        sr.daily(folder)
        (test,) = (each for each in sr.status(folder)["comparisons"] if each["running"])
    of_main, of_arm = np.sum(true_earnings, axis=0)
    read_outs = ("{lift:+.1%} ({low:+.1%} to {high:+.1%})".format(**test["per_visitor"][name]) for name in _AMOUNTS)
    return [
        [name, text, f"{true:+.1%}"] for name, text, true in zip(_AMOUNTS, read_outs, of_arm / of_main - 1, strict=True)
    ]


def _true_earnings(world: World, day: int, *models: sr.Model) -> list[list[float]]:
    """[models, amounts], on the same fresh requests."""
    offers = tuning_candidates(world, day, _JUDGED_PAGES)
    truth = Truth(world, offers)
    earned = (truth.expected(model.rank(offers, truth.page_size, shortlist=days.SHORTLIST)) for model in models)
    return [[by_page[name].sum() for name in _AMOUNTS] for by_page in earned]


def cases() -> list[Case]:
    return [partial(margin_arm, HELD_OUT_SEEDS[0])]


def tables() -> Tables:
    return {"margin-arm": table(["per visitor", "`status`", "the truth"], margin_arm(HELD_OUT_SEEDS[0]))}
