"""A day's HTML report: what was decided and why, and the arms over time."""

from typing import Any

from slaterank import clock
from slaterank.config import Config
from slaterank.deployment.day_outcomes import describe_day, recent_days
from slaterank.deployment.experiments.lift import Lift
from slaterank.deployment.experiments.read_out import all_experiments, metric_of, read_out
from slaterank.deployment.experiments.rows import usual_metrics
from slaterank.deployment.experiments.sums import counts_in_tests
from slaterank.deployment.layout import Deployment
from slaterank.deployment.policies import read_record
from slaterank.deployment.state import OPEN_DAYS, Day, State
from slaterank.deployment.timeline import Change, timeline
from slaterank.evaluation.templates import template
from slaterank.io.atomic import write_bytes

_FACTORS = {
    "gmv_per_page": "GMV a page",
    "clicks_per_page": "clicks a page",
    "conversion": "conversion",
    "order_value": "order value",
}
_CHARTED_TESTS = 4
_TOLD_ATTEMPTS = 3


def write_reports(deployment: Deployment, config: Config, state: State, changed: list[str]) -> None:
    """Of the days that have changed, and of any that a killed run left without one."""
    names = [name for name in state.open_days if name in changed or not deployment.report_file(name).exists()]
    if not names:
        return
    days = [describe_day(state, name) for name in recent_days(state, OPEN_DAYS)]
    since = clock.day_number(days[0]["day"]) * clock.DAY_SECONDS if days else 0
    changes = timeline(state, read_record(deployment).notes)
    changes = [change for change in changes if change.time >= since and change.kind != "nightly version"]
    shared = {
        "days": days,
        "comparisons": read_out(state, config),
        "changes": [(clock.minute_name(change.time), change) for change in changes],
        "factors": _FACTORS,
        "charts": _charts(state, config, days, changes),
        "live": state.live,
        "labels": config.labels,
    }
    page = template("deployment/report.html")
    for name in names:
        attempts = [(version_name, version) for version_name, version in state.versions.items() if name in version.days]
        was_promoted = attempts and attempts[0][1].outcome == "promoted"
        html = page.render(
            day=describe_day(state, name),
            attempts=attempts[: 1 if was_promoted else _TOLD_ATTEMPTS],
            failure=None if attempts or not state.days[name].is_good else state.attempt.failure,
            **shared,
        )
        write_bytes(deployment.report_file(name), html.encode())


def _charts(state: State, config: Config, days: list[dict[str, Any]], changes: list[Change]) -> dict[str, str]:
    """One day makes no curve."""
    counted = [day for day in days if counts_in_tests(state.days.get(day["day"], Day()))]
    if len(counted) < 2:
        return {}
    from slaterank.deployment import charts  # Matplotlib takes a second to import

    names = [day["day"] for day in days]
    marks = charts.Marks(
        set_aside=[day["day"] for day in days if day["outcome"] == "set aside"],
        unusual=[day["day"] for day in days if day["unusual"]],
        changes=changes,
    )
    arms = list(dict.fromkeys(arm for day in days for arm in day["arms"]))
    panels = {
        title: {arm: [day["arms"].get(arm, {}).get(key) if day in counted else None for day in days] for arm in arms}
        for key, title in _FACTORS.items()
    }
    headline = usual_metrics(config)[0]
    metric = metric_of(headline, config)
    tests = [test for test in all_experiments(state)[:_CHARTED_TESTS] if test.days[-1] >= names[0]]
    lifts: dict[str, list[Lift | None]] = {}
    for test in tests:
        so_far = {day: test.through(day).comparison().lift(metric) for day in names if day in test.days}
        lifts.setdefault(f"{test.treatment[0]} against {test.control[0]}", list(map(so_far.get, names)))
    images = {"factors": charts.over_days(names, panels, marks)}
    if lifts:
        images["lifts"] = charts.lifts_over_days(names, lifts, headline, marks)
    return images
