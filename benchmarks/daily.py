"""The daily loop in simulated shops, by true GMV: against swapping every model in, the trees, and under faults.

Half of the shoppers get the model's pages, which `rank` builds.
"""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import HELD_OUT_SEEDS, shop
from benchmarks.results import RUNS, Case, Tables, alone, kept, table
from benchmarks.shop_trees import LARGE_GRID, TreePeers
from slaterank import clock
from slaterank.config import resolve
from slaterank.corrections.rank_prior import estimate_prior
from slaterank.preparation.prepare import prepare
from slaterank.preparation.sources import Sources
from slaterank.simulation import days
from slaterank.simulation.tables import traffic
from slaterank.simulation.truth import Truth, world_of
from slaterank.simulation.world import World
from slaterank.workers import Workers

FIRST_DAY = 14  # of the loop. The days before it are the training log's
LOOP_DAYS = 10
_LOG_PAGES = 20_000
_LAG = 2  # a day's orders may come on the next one, so the night after that learns it
_BROKEN_DAY = FIRST_DAY + 2
DAYS = range(FIRST_DAY, FIRST_DAY + LOOP_DAYS + 1)
TREE_DAYS = DAYS[::5]  # on which the trees are trained anew and judged
PAGES_A_DAY = 5_000
_SEED = HELD_OUT_SEEDS[0]
_JUDGED_PAGES = 500, 1_500  # on each day, and on the last


@contextmanager
def simulated_time(folder: Path) -> Iterator[Callable[[int], object]]:
    """Gives what sets the clock to a day's night."""
    with clock.simulated(folder.with_name(f"{folder.name}.clock")) as set_time:
        yield lambda day: set_time(days.night_of(day))


def first_model(seed: int) -> tuple[World, Path]:
    folder = shop(_LOG_PAGES, FIRST_DAY, "marketplace", 0, seed)
    with alone(model := folder / "first"):
        if not model.exists():
            sr.train(sr.Config.load(folder / "config.yaml", [f"train.seed={seed}"])).save(model)
    return world_of(folder), model


class JudgedDay:
    """Fresh requests of one day, and what pages truly earn on them over the live order."""

    def __init__(self, world: World, day: int, pages: int) -> None:
        self.offers = traffic(world, np.random.default_rng([9, day]), day, pages, "judged", logged=False)
        self._truth = Truth(world, self.offers)
        self._live = self._truth.expected(self._truth.on_page(self.offers, "upstream_rank"), "upstream_rank")["gmv"]

    def gain(self, pages: pl.DataFrame) -> float:
        return float(self._truth.expected(self._truth.on_page(pages))["gmv"].mean() / self._live.mean() - 1)

    def gain_of(self, model: sr.Model) -> float:
        return self.gain(model.rank(self.offers, self._truth.page_size, shortlist=days.SHORTLIST))


def _judged_day(world: World, day: int) -> JudgedDay:
    return JudgedDay(world, day, _JUDGED_PAGES[day == DAYS[-1]])


def _folder(*case: object) -> Path:
    return RUNS / "-".join(map(str, ["deployment", *case]))


@kept
def daily_loop(seed: int) -> dict[str, list]:
    """Each day's gain, and each night's outcome. It keeps a copy from before the night that takes `_BROKEN_DAY`."""
    world, first = first_model(seed)
    folder = _folder(seed)
    for earlier in (folder, saved := _folder(seed, "saved")):
        shutil.rmtree(earlier, ignore_errors=True)
    found: dict[str, list] = {"gains": [], "nights": [], "days": []}
    with simulated_time(folder) as set_night:
        set_night(FIRST_DAY)
        sr.deploy(first, folder)
        for day in DAYS:
            set_night(day)
            if day == _BROKEN_DAY + _LAG:
                shutil.copytree(folder, saved)
            night = sr.daily(folder)
            found["nights"] += [[night["outcome"], *night["gate"][:1]]] * (night["outcome"] != "up to date")
            found["days"] += [[taken["day"], taken["outcome"], taken["reason"]] for taken in night["days"]]
            model = sr.load(folder)
            found["gains"].append(_judged_day(world, day).gain_of(model))
            if day < FIRST_DAY + LOOP_DAYS:
                days.visit(world, model, day, PAGES_A_DAY).write(folder)
    return found


@kept
def peers(seed: int) -> dict[str, list[float]]:
    """In the swapping loop every night's warm start goes live, with no gate. It learns from the true labels.

    The trees are trained anew on the first log and on all the days that this loop has learned, with its position bias.
    """
    world, first = first_model(seed)
    model = stale = sr.load(first)
    config = sr.Config.load(first / "config.yaml", ["columns.shuffled=shuffled", "data.train=null", "data.valid=null"])
    learned = [pl.read_parquet(first.parent / "train").with_columns(shuffled=False)]
    logs = {}
    found = defaultdict(list)
    for day in DAYS:
        if day - _LAG in logs:
            learned.append(logs.pop(day - _LAG))
            model = sr.train(config, learned[-1], start=model)
        judge = _judged_day(world, day)
        found["never retrained"].append(judge.gain_of(stale))
        if day in TREE_DAYS:
            found["best trees"].append(tree_gain(world, model, config, learned, judge))
        if day + _LAG in DAYS:
            logs[day] = days.visit(world, model, day, PAGES_A_DAY).rows
    return found | {"every model swapped in": [judge.gain_of(model)]}


def tree_gain(
    world: World,
    model: sr.Model,
    config: sr.Config,
    learned: list[pl.DataFrame],
    judge: JudgedDay,
) -> float:
    """A tenth of the pages of all days validate, so that the trees learn from the latest days too."""
    log = pl.concat([rows.select(learned[0].columns) for rows in learned], how="vertical_relaxed")
    validates = pl.col("page_id").rank("dense") % 10 == 0
    config = resolve(config)
    sources = Sources.of(config, log.filter(~validates), log.filter(validates))
    with tempfile.TemporaryDirectory() as folder:
        data = prepare(config, sources, Path(folder), Workers())
        prior = estimate_prior(data.encoder, data.reader.examples(data.valid_chunks()).lengths, None)
        encoder = data.encoder.changed(config, data.encoder.statistics.model_copy(update={"rank_prior": prior}))
        trees = TreePeers(world, data, encoder, model.internal.corrections.position_bias.examination, world.seed)
        requests = trees.requests(judge.offers)
        variants = trees.peers(with_context=False, grid=LARGE_GRID)
        return max(judge.gain(requests.pages(requests.logits(peer))) for _, peer in variants)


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
        folder.glob(f"events/order/*/of-{day}.*"), lambda orders: orders[::5]
    ),
    "bots that double the clicks": _add_bots,
    "prices in cents": _of_pages(price=100 * pl.col("price")),
    "a feature that goes null": _of_pages(relevance=pl.lit(None, pl.Float64)),
    "a training that diverges": _diverge,
}


@kept
def faults(seed: int) -> list[list[str]]:
    """Each branches from one saved night."""
    daily_loop(seed)
    saved = _folder(seed, "saved")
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
        outcome = {5: "set the day aside", 3: "held the model back"}.get(night["exit_code"], "nothing")
        return [name, outcome, *("yes" if holds else "no" for holds in (night["live"] == before, is_as_sound)), message]

    with simulated_time(folder) as set_night:
        set_night(_BROKEN_DAY + _LAG)
        branch()
        sr.daily(folder)
        sound = sr.predict(folder, sample)
        return [row(name) for name in _FAULTS]


def cases() -> list[Case]:
    return [partial(daily_loop, _SEED), partial(peers, _SEED), partial(faults, _SEED)]


def gains_by_day(name: str) -> list[float]:
    return daily_loop(_SEED)["gains"] if name == "daily" else peers(_SEED)[name]


def tables() -> Tables:
    nights = [night[0] for night in daily_loop(_SEED)["nights"]]
    set_aside = sum(day[1] == "set aside" for day in daily_loop(_SEED)["days"])
    held_back = f"{nights.count('held back')} of {len(nights)}"
    rows = [["**`daily`**", f"{gains_by_day('daily')[-1]:+.1%}", held_back, set_aside]]
    for name in ("every model swapped in", "never retrained", "best trees"):
        rows.append([name, f"{gains_by_day(name)[-1]:+.1%}", "", ""])
    header = ["", "true GMV over the live order, on the last day", "models held back", "days set aside"]
    of_faults = ["fault", "what `daily` did", "the live version stayed", "once repaired, as if never broken"]
    return {"loop": table(header, rows), "faults": table(of_faults, (row[:-1] for row in faults(_SEED)))}
