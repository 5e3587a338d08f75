"""docs/launch.md for ten simulated days, with all its parts on, while a worker, the store and a training are killed.

The guide's test runs fewer and smaller days with the same `Launch`. The kills need Linux and redis-server.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import httpx
import numpy as np
import polars as pl
from pydantic_core import to_json

import slaterank as sr
from benchmarks.common import HELD_OUT_SEEDS, RUNS, free_port, run_parts, server, shop, table
from benchmarks.live_shop import as_table, requests_of
from slaterank.simulation import tables
from slaterank.simulation.truth import Truth, world_of

ROOT = Path(__file__).parents[1]
GUIDE = (ROOT / "docs/launch.md").read_text()
FIRST, PUSH, SERVE, DAILY, LIFT, READ_OUT, ROLL_BACK = re.findall(r"```sh\n(.*?)```", GUIDE, re.S)
_PAGE_ONE = 6  # slots. The rest of a page is asked for as page two
_RECALLED = 50  # one item in so many
_FLUSH_SECONDS = 12  # by which the server has written its pages and events
_DAYS_BEFORE = 20
_PAGES_A_DAY = 3_000


class Launch:
    """The guide's folder, and shoppers who visit its server."""

    def __init__(self, shop: Path, folder: Path, store: str = "store.db", bin_folder: Path | None = None) -> None:
        self.folder = folder.absolute()
        self.world = world_of(shop)
        self.acknowledged: list[dict] = []
        self._store = store
        self._path = os.pathsep.join([str(bin_folder or Path(sys.executable).parent), os.environ["PATH"]])
        log = pl.read_parquet(shop / "train").drop("upstream_rank").rename({"revenue": "gmv"})
        log.write_parquet(folder / "log.parquet")
        log.filter(click=1).select("user_id", "item_id", "time").write_parquet(folder / "clicks.parquet")
        items = pl.read_parquet(shop / "items.parquet")
        items.with_columns(recalled=pl.col("item_id") % _RECALLED == 0).write_parquet(folder / "items.parquet")
        (folder / "policy.yaml").write_text(re.search(r"```yaml\n(.*?)```", GUIDE, re.S)[1])
        shutil.copy(ROOT / "examples/daily.sh", folder)

    def start(self, block: str, **variables: str) -> subprocess.Popen:
        return subprocess.Popen(
            ["bash", "-ec", block.replace("store.db", self._store)],
            cwd=self.folder,
            env=os.environ | variables | {"PATH": self._path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, block: str, allowed: tuple[int, ...] = (0,), **variables: str) -> tuple[int, str]:
        process = self.start(block, **variables)
        output, _ = process.communicate()
        assert process.returncode in allowed, output
        return process.returncode, output

    @contextmanager
    def serving(self, share: float) -> Iterator[tuple[httpx.Client, int]]:
        command = SERVE.replace("upstream:1", f"upstream:{share}").replace("store.db", self._store)
        _, _, model, *flags = shlex.split(command.replace("\\\n", ""))
        with (
            server(Path(model), *flags, cwd=self.folder) as (port, pid),
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
        ):
            yield client, pid

    def visit(
        self, client: httpx.Client, day: int, pages: int, halfway: Callable[[], None] | None = None
    ) -> pl.DataFrame:
        """One day's traffic. Gives the rows that were shown, with their arm and with what they truly earned."""
        rng = np.random.default_rng([4, day])
        offers = tables.traffic(self.world, rng, day, pages, f"live{day}", logged=False)
        truth = Truth(self.world, offers)
        answers = []
        for at, body in enumerate(requests_of(offers.drop("upstream_rank"), truth)):
            if halfway and at == pages // 2:
                halfway()
            del body["context"]["clicked_before"]  # the store has it
            answers.append(_post(client, "/rank", body | {"page_size": _PAGE_ONE}))
            shown = [entry["item_id"] for entry in answers[-1]["items"]]
            answers.append(_post(client, "/rank", body | {"page_size": body["page_size"] - _PAGE_ONE, "shown": shown}))
        ranked = as_table(answers)
        arms = pl.DataFrame([(own["page_id"], own["arm"]) for own in answers[::2]], ["page_id", "arm"], orient="row")
        rows = truth.outcomes(ranked, rng).join(offers, ["page_id", "item_id"]).join(arms, "page_id")
        # The job runs when a day's windows have closed. Later events show that, and this one stands in for them.
        later = {"label": "click", "item_id": -1, "time": tables.FIRST_DAY + timedelta(day + 2), "event_id": str(day)}
        for batch in pl.concat([_events(rows), pl.DataFrame([later])], how="diagonal_relaxed").iter_slices(200):
            _post(client, "/events", {"events": batch.to_dicts()})
            self.acknowledged += batch.to_dicts()
        return rows

    def close_day(self, day: int) -> str:
        """The server names its folders by the real clock. This gives them the simulated day's name."""
        name = f"{tables.FIRST_DAY + timedelta(day):%Y-%m-%d}"
        for folder in self.folder.glob("served/*"):
            if abs(time.mktime(time.strptime(folder.name, "%Y-%m-%d")) - time.time()) < 3 * 86_400:
                shutil.copytree(folder, folder.with_name(name), dirs_exist_ok=True)
                shutil.rmtree(folder)
        return name


def _post(client: httpx.Client, path: str, body: dict) -> dict:
    """As a caller would, it tries again after a lost connection or a 503."""
    for _ in range(300):
        with suppress(httpx.TransportError):
            if (answer := client.post(path, content=to_json(body))).status_code != 503:
                return answer.raise_for_status().json()
        time.sleep(0.1)
    raise TimeoutError(path)


def _events(rows: pl.DataFrame) -> pl.DataFrame:
    def kind(label: str, chosen: pl.Expr, minutes: int, **more: pl.Expr) -> pl.DataFrame:
        time = pl.col("time") + timedelta(minutes=minutes)
        event_id = pl.format("{}-{}-{}", "page_id", "item_id", minutes)
        return rows.filter(chosen).select("user_id", "item_id", time, label=pl.lit(label), event_id=event_id, **more)

    clicks = kind("click", pl.col("click"), 1, page_id=pl.col("page_id"))
    orders = kind("order", pl.col("order"), 2, amount=pl.col("paid"))
    refunds = kind("order", pl.col("revenue") < pl.col("paid"), 3, amount=-pl.col("paid"))
    return pl.concat([clicks, orders, refunds], how="diagonal")


class _Redis:
    def __init__(self, folder: Path) -> None:
        port = free_port()
        self.url = f"redis://127.0.0.1:{port}"
        self._command = f"redis-server --bind 127.0.0.1 --port {port} --appendonly yes --dir {folder}".split()
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)

    def kill_and_restart(self) -> None:
        self.process.kill()
        self.process.wait()
        self.process = subprocess.Popen(
            ["sh", "-c", f"sleep 5; exec {shlex.join(self._command)}"], stdout=subprocess.DEVNULL
        )


def _kill_a_worker(pid: int) -> None:
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes():
            os.kill(int(child), signal.SIGKILL)
            return


def _kill_a_training(launch: Launch, day: str) -> None:
    with launch.start(DAILY, DAY=day) as job:
        next(line for line in job.stdout if line.startswith("Epoch 1"))
        os.killpg(job.pid, signal.SIGKILL)


def _revenue(launch: Launch, offers: pl.DataFrame, pages: pl.DataFrame, rank: str = "rank") -> float:
    return Truth(launch.world, offers).expected(pages, rank)["revenue"].sum()


def _report(launch: Launch, shown: list[pl.DataFrame], days: list[str], judged: pl.DataFrame) -> None:
    """`judged` is the first model's evaluation on the days before the A/B test."""
    folder = launch.folder
    rows = pl.concat(shown).with_columns(pl.col("item_id").cast(str))
    joined = pl.concat([pl.read_parquet(file) for file in folder.glob("*/2*/log.parquet")], how="diagonal_relaxed")
    both = joined.join(rows, ["page_id", "item_id"], suffix="_true")
    logged = [pl.read_parquet(file)["event_id"] for file in folder.glob("events/*/*/*.parquet")]
    counts = [
        ("events", len(launch.acknowledged), sum(map(len, logged)), pl.concat(logged).n_unique()),
        ("shown rows", len(rows), len(joined), joined.select("page_id", "item_id").n_unique()),
        ("orders on the logged rows", both["order_true"].sum(), both["order"].sum(), ""),
        ("net revenue on the logged rows", f"{both['revenue'].sum():,.2f}", f"{both['gmv'].sum():,.2f}", ""),
    ]
    table("After ten days", ["", "true", "logged", "distinct"], counts)
    print(f"\nRecalled items that were shown: {(rows['item_id'].cast(int) % _RECALLED == 0).sum()}")

    before = pl.concat(shown[:4]).join(joined.filter("shuffled"), "page_id", how="anti")
    reordered = sr.rank(folder / "trained/first", before.drop("rank"))
    offline_truth = _revenue(launch, before, reordered) / _revenue(launch, before, before) - 1
    launch.run(READ_OUT, TEST_DAYS=f"{days[4][:-1]}[{''.join(day[-1] for day in days[4:9])}]")
    (online,) = sr.abtest(folder / "test", "user_id", "arm", "old", "main", "gmv").rows(named=True)
    tested = pl.concat(shown[4:9])
    per_user = {arm: _revenue(launch, own, own) / own["user_id"].n_unique() for (arm,), own in tested.group_by("arm")}
    form = "{:+.1%} ({:+.1%} to {:+.1%})"
    lifts = [
        (
            "offline, on the shown items",
            form.format(*judged.select("value", "low", "high").row(0)),
            f"{offline_truth:+.1%}",
        ),
        (
            "A/B test",
            form.format(online["lift"], online["low"], online["high"]),
            f"{per_user['main'] / per_user['old'] - 1:+.1%}",
        ),
    ]
    table("The lift in net revenue", ["", "estimated (95%)", "true"], lifts)


def ten_days() -> None:
    """Four days in the live order, and six of an A/B test. The server runs on through each half."""
    shutil.rmtree(folder := RUNS.absolute() / "launch", ignore_errors=True)
    folder.mkdir()
    store = _Redis(folder)
    try:
        launch = Launch(shop(16_000, _DAYS_BEFORE, "returns", seed=HELD_OUT_SEEDS[0]), folder, store.url)
        launch.run(FIRST.replace("slaterank train", "echo 'amounts: {margin: margin}' >> config.yaml\nslaterank train"))
        launch.run(PUSH)
        shown = []
        days = []
        verdicts = []
        for share, numbers in ((1, range(4)), (0.5, range(4, 10))):
            with launch.serving(share) as (client, pid):
                failures = {2: lambda pid=pid: _kill_a_worker(pid), 5: store.kill_and_restart}
                for number in numbers:
                    shown.append(launch.visit(client, _DAYS_BEFORE + number, _PAGES_A_DAY, failures.get(number)))
                    time.sleep(_FLUSH_SECONDS)
                    days.append(launch.close_day(_DAYS_BEFORE + number))
                    if number == 7:
                        _kill_a_training(launch, days[-1])
                    verdicts.append(launch.run(DAILY, (0, 3, 4), DAY=days[-1])[0])
        print(f"\nThe daily job's exit codes: {verdicts}")
    finally:
        store.process.terminate()
    before = [file for day in days[:4] for file in folder.glob(f"*/{day}/log.parquet")]
    judged = sr.evaluate(folder / "trained/first", pl.concat(map(pl.read_parquet, before), how="diagonal_relaxed"))
    _report(launch, shown, days, judged.filter(label="gmv", metric="lift"))


if __name__ == "__main__":
    run_parts(__doc__, ten_days)
