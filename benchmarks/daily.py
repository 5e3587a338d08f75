"""The daily loop in simulated shops, by true GMV: against swapping every model in, under faults, and over 90 nights.

Half of the shoppers get the model's pages, which `rank` builds. Versions are not exported, which only saves time.
"""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import HELD_OUT_SEEDS, RUNS, kept, over_seeds, run_parts, shop, table
from slaterank import clock
from slaterank.deployment import deploying, versions
from slaterank.simulation import days, tables
from slaterank.simulation.truth import Truth, world_of
from slaterank.simulation.world import World

FIRST_DAY = 14  # of the loop. The days before it are the training log's
LOOP_DAYS = 10
_LOG_PAGES = 20_000
_LAG = 2  # a day's orders may come on the next one, so the night after that learns it
_BROKEN_DAY = FIRST_DAY + 2
_JUDGED_PAGES = 300, 1_500  # on each day, and on the last
_TINY_PAGES = 100


@contextmanager
def _simulated_time(folder: Path) -> Iterator[Callable[[int], object]]:
    """Gives what sets the clock to a day's night."""
    with (
        clock.simulated(folder.with_name(f"{folder.name}.clock")) as set_time,
        patch.object(versions, "write_version", versions.write_held_back),
        patch.object(deploying, "write_version", versions.write_held_back),
    ):
        yield lambda day: set_time(days.night_of(day))


def first_model(preset: str, seed: int, pages: int = _LOG_PAGES) -> tuple[World, Path]:
    folder = shop(pages, FIRST_DAY, preset, 0, seed)
    if not (model := folder / "first").exists():
        sr.train(sr.Config.load(folder / "config.yaml", [f"train.seed={seed}"])).save(model)
    return world_of(folder), model


def true_gain(world: World, model: sr.Model, day: int) -> float:
    """Over the live order, on that day's requests."""
    pages = _JUDGED_PAGES[day == FIRST_DAY + LOOP_DAYS]
    offers = tables.traffic(world, np.random.default_rng([9, day]), day, pages, "judged", logged=False)
    truth = Truth(world, offers)
    live = truth.expected(truth.on_page(offers, "upstream_rank"), "upstream_rank")["gmv"]
    own = truth.expected(truth.on_page(model.rank(offers, world.size.page, shortlist=days.SHORTLIST)))["gmv"]
    return float(own.mean() / live.mean() - 1)


def _folder(*case: object) -> Path:
    return RUNS / "-".join(map(str, ["deployment", *case]))


@kept
def daily_loop(preset: str, pages: int, seed: int) -> dict[str, list]:
    """Each day's gain, and each night's outcome. It keeps a copy from before the night that takes `_BROKEN_DAY`."""
    world, first = first_model(preset, seed)
    folder = _folder(preset, pages, seed)
    for own in (folder, saved := _folder(preset, pages, seed, "saved")):
        shutil.rmtree(own, ignore_errors=True)
    found: dict[str, list] = {"gains": [], "nights": [], "days": []}
    with _simulated_time(folder) as set_night:
        set_night(FIRST_DAY)
        sr.deploy(first, folder)
        for day in range(FIRST_DAY, FIRST_DAY + LOOP_DAYS + 1):
            set_night(day)
            if day == _BROKEN_DAY + _LAG:
                shutil.copytree(folder, saved)
            night = sr.daily(folder)
            found["nights"] += [[night["outcome"], *night["gate"][:1]]] * (night["outcome"] != "up to date")
            found["days"] += [[own["day"], own["outcome"], own["reason"]] for own in night["days"]]
            model = sr.load(folder)
            found["gains"].append(true_gain(world, model, day))
            if day < FIRST_DAY + LOOP_DAYS:
                days.visit(world, model, day, pages).write(folder)
    return found


@kept
def swapping_loop(preset: str, pages: int, seed: int) -> list[float]:
    """Every night's warm start goes live, with no gate. It learns from the true labels, with the same lag."""
    world, first = first_model(preset, seed)
    model = sr.load(first)
    config = sr.Config.load(first / "config.yaml", ["columns.shuffled=shuffled", "data.train=null", "data.valid=null"])
    logs = {}
    gains = []
    for day in range(FIRST_DAY, FIRST_DAY + LOOP_DAYS + 1):
        if day - _LAG in logs:
            model = sr.train(config, logs.pop(day - _LAG), start=model)
        gains.append(true_gain(world, model, day))
        if day + _LAG <= FIRST_DAY + LOOP_DAYS:
            logs[day] = days.visit(world, model, day, pages).rows
    return gains


@kept
def never_retrained(preset: str, seed: int) -> float:
    world, first = first_model(preset, seed)
    return true_gain(world, sr.load(first), FIRST_DAY + LOOP_DAYS)


def loop_row(preset: str, pages: int, seeds: Sequence[int], swaps: bool = True) -> list[str]:
    runs = [daily_loop(preset, pages, seed) for seed in seeds]
    nights = [night[0] for run in runs for night in run["nights"]]
    set_aside = sum(day[1] == "set aside" for run in runs for day in run["days"])
    return [
        f"`{preset}`, {pages:,} pages a day",
        str(len(seeds)),
        over_seeds([never_retrained(preset, seed) for seed in seeds]),
        over_seeds([swapping_loop(preset, pages, seed)[-1] for seed in seeds]) if swaps else "",
        over_seeds([run["gains"][-1] for run in runs]),
        f"{nights.count('held back')} of {len(nights)}",
        str(set_aside),
    ]


def loop() -> None:
    header = ["shop", "seeds", "never retrained", "every model swapped in", "`daily`", "held back", "days set aside"]
    cases = [
        ("marketplace", 5_000, HELD_OUT_SEEDS),
        ("marketplace", 700, HELD_OUT_SEEDS, False),
        ("ragged", 5_000, HELD_OUT_SEEDS[:1], False),
    ]
    table("True GMV over the live order, after ten days", header, (loop_row(*case) for case in cases))


def _edit(files: Iterator[Path], change: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
    for file in list(files):
        change(pl.read_parquet(file)).write_parquet(file)


def _add_bots(folder: Path, day: str) -> None:
    (file,) = folder.glob(f"events/click/{day}/of-{day}.parquet")
    clicks = pl.read_parquet(file)
    bots = pl.read_parquet(folder / "served" / day).sample(len(clicks), seed=0).select(clicks.columns)
    pl.concat([clicks, bots], how="vertical_relaxed").write_parquet(file)


def _diverge(folder: Path, _: str) -> None:
    with (folder / "config.yaml").open("a") as config:
        config.write("train: {learning_rate: 3}\n")


def _of_pages(**columns: pl.Expr) -> Callable[[Path, str], None]:
    return lambda folder, day: _edit(folder.glob(f"served/{day}/*"), lambda rows: rows.with_columns(**columns))


_FAULTS: dict[str, Callable[[Path, str], None]] = {
    "80% of the orders lost": lambda folder, day: _edit(
        folder.glob(f"events/order/*/of-{day}.*"), lambda own: own[::5]
    ),
    "bots that double the clicks": _add_bots,
    "prices in cents": _of_pages(price=100 * pl.col("price")),
    "a feature that goes null": _of_pages(relevance=pl.lit(None, pl.Float64)),
    "a training that diverges": _diverge,
}


def faults(seed: int = HELD_OUT_SEEDS[0]) -> None:
    """Each branches from one saved night."""
    daily_loop("marketplace", 5_000, seed)
    saved = _folder("marketplace", 5_000, seed, "saved")
    folder = _folder("broken")
    day = days.day_name(_BROKEN_DAY)
    sample = pl.read_parquet(saved / "served" / day)[:1_200]

    def branch() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(saved, folder)

    def row(name: str) -> list[str]:
        branch()
        config = folder / "config.yaml"
        lines = config.read_text().splitlines(keepends=True)
        config.write_text(
            "".join(line for line in lines if not (name.endswith("diverges") and line.startswith("train:")))
        )
        before = sr.status(folder)["live"]["version"]
        _FAULTS[name](folder, day)
        night = sr.daily(folder)
        message = night["days"][0]["reason"] if night["exit_code"] == 5 else night["gate"][0]
        for part in ("served", "events"):
            shutil.copytree(saved / part, folder / part, dirs_exist_ok=True, copy_function=shutil.copy)
        shutil.copy(saved / "config.yaml", config)
        sr.daily(folder)
        is_as_sound = sr.predict(folder, sample).equals(sound)
        return [name, str(night["exit_code"]), str(night["live"] == before), str(is_as_sound), message]

    with _simulated_time(folder) as set_night:
        set_night(_BROKEN_DAY + _LAG)
        branch()
        sr.daily(folder)
        sound = sr.predict(folder, sample)
        header = ["fault", "exit code", "the live version stays", "repaired, it is as if sound", "message"]
        table("Faults", header, map(row, _FAULTS))


def long_run(seed: int = HELD_OUT_SEEDS[0]) -> None:
    world, first = first_model("marketplace", seed, 2_000)
    shutil.rmtree(folder := _folder("long"), ignore_errors=True)
    seconds = []
    with _simulated_time(folder) as set_night:
        set_night(FIRST_DAY)
        sr.deploy(first, folder)
        for day in range(FIRST_DAY, FIRST_DAY + 92):
            days.visit(world, None, day, _TINY_PAGES).write(folder)
            set_night(day + 1)
            start = time.process_time()
            sr.daily(folder)
            seconds.append(time.process_time() - start)
    early, late = (np.median(seconds[night - 3 : night + 2]) for night in (35, 90))
    print(f"\nThe 90th night takes {late / early:.2f} times as long as the 35th, as medians of five nights each.")


if __name__ == "__main__":
    run_parts(__doc__, loop, faults, long_run)
