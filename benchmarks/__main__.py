"""Every figure of the docs, in one run that can be continued. It writes the tables and the plots into the docs."""

import argparse
import json
import os
import platform
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

from benchmarks import (
    charges,
    daily,
    experiments,
    headline,
    ladder,
    large_log,
    lift,
    money,
    outages,
    plots,
    real_logs,
    releases,
    scale,
    shops,
    speed,
    tastes,
    toys,
)
from benchmarks.results import RESULTS, Case, Tables, result_file, timed

# Cases of one thread run side by side, the longest first. Those that time a request run afterwards, alone.
_SIDE_BY_SIDE = (
    large_log.largest_cases,
    *(module.cases for module in (real_logs, toys, large_log, shops, releases, daily, tastes, ladder, charges)),
    *(module.cases for module in (money, lift, experiments, scale)),
    speed.preparations,
    outages.cases,
)
_ALONE = (speed.cases, large_log.request_cases)
_TABLES = (
    *(real_logs, toys, shops, releases, daily, tastes, large_log, ladder, charges, money, lift),
    *(experiments, scale, speed, outages, headline),
)
_DOCS = (Path("README.md"), Path("docs/reference/benchmarks.md"))


def _run(cases: list[Case], workers: int) -> None:
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        started = {pool.submit(timed, case): case for case in cases if not result_file(case).exists()}
        for done in as_completed(started):
            error = done.exception()
            failure = error and f"{result_file(started[done]).stem} FAILED: {error.__cause__ or error}"
            print(failure or done.result(), flush=True)


def _distinct_cases(phase: Iterable[Callable[[], list[Case]]]) -> list[Case]:
    """Several tables may need one case."""
    return list({result_file(case): case for cases in phase for case in cases()}.values())


def _stamp() -> Tables:
    results = [json.loads(file.read_text()) for file in RESULTS.glob("*.json")]
    commits = ", ".join(sorted({result["commit"] for result in results}))
    hours = sum(result["seconds"] for result in results) / 3_600
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{processor[1] if processor else platform.machine()}, with {os.cpu_count()} cores"
    python = platform.python_version()
    return {"stamp": f"Measured at commit {commits}, in {hours:.1f} core-hours, on {machine}, under Python {python}."}


def _write(tables: Tables) -> None:
    """Each goes between `<!-- bench: NAME -->` and `<!-- /bench -->`."""

    def filled(place: re.Match[str]) -> str:
        text = tables.get(place[1])
        with_minus_signs = text and re.sub(r"(?<![\w`|-])-(?=\d)", "−", text)
        return f"<!-- bench: {place[1]} -->\n{with_minus_signs}\n<!-- /bench -->" if text else place[0]

    for file in _DOCS:
        file.write_text(re.sub(r"<!-- bench: ([\w-]+) -->.*?<!-- /bench -->", filled, file.read_text(), flags=re.S))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="measure only the cases whose names begin so, such as `speed`")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if not real_logs.DATA.is_dir():
        parser.error("Set DATA to the folder that holds ranklens/, msrd/ and toys/. See docs/reference/benchmarks.md.")
    side_by_side, alone = (_distinct_cases(phase) for phase in (_SIDE_BY_SIDE, _ALONE))
    beginnings = tuple(arguments.only) or ""
    for cases, workers in ((side_by_side, arguments.workers), (alone, 1)):
        _run([case for case in cases if result_file(case).name.startswith(beginnings)], workers)
    if missing := sum(not result_file(case).exists() for case in (*side_by_side, *alone)):
        parser.exit(
            int(not arguments.only), f"{missing} cases are still to be measured, so the docs stay as they are.\n"
        )
    _write({name: text for module in _TABLES for name, text in module.tables().items()} | _stamp())
    plots.draw(Path("docs/images"))


if __name__ == "__main__":
    main()
