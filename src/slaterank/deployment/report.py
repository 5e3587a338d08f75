"""A day's HTML report: what was decided and why, and the arms over time. It is made from the state alone."""

from slaterank.config import Config
from slaterank.deployment import status
from slaterank.deployment.arms import compare_arms
from slaterank.deployment.layout import Deployment
from slaterank.deployment.state import OPEN_DAYS, State
from slaterank.evaluation.templates import template
from slaterank.io.atomic import write_bytes

_FACTORS = {
    "gmv_per_page": "GMV a page",
    "clicks_per_page": "clicks a page",
    "conversion": "conversion",
    "order_value": "order value",
}


def write_reports(deployment: Deployment, config: Config, state: State, changed: list[str]) -> None:
    """Of the days that have changed, and of any that a killed run left without one."""
    joined = [name for name in state.open_days if state.days[name].inputs]
    names = [name for name in joined if name in changed or not deployment.report_file(name).exists()]
    if not names:
        return
    days = [status.describe_day(state, name) for name in status.recent_days(state, OPEN_DAYS)]
    shared = {
        "days": days,
        "comparisons": status.comparisons(state),
        "factors": _FACTORS,
        "charts": _charts(state, days),
    }
    page = template("deployment/report.html")
    for name in names:
        attempts = [
            (version_name, version) for version_name, version in state.versions.items() if name in version.lessons
        ]
        html = page.render(
            day=status.describe_day(state, name),
            attempts=attempts[:1] if attempts[:1] and attempts[0][1].outcome == "promoted" else attempts[:3],
            failure=None if attempts or not state.days[name].is_good else state.attempt.failure,
            live=state.live,
            labels=config.labels,
            **shared,
        )
        write_bytes(deployment.report_file(name), html.encode())


def _charts(state: State, days: list[status.Json]) -> list[str]:
    """One day makes no curve."""
    from slaterank.evaluation import charts  # Matplotlib takes a second to import

    sound = status.sound_days(state)
    if sum(day["day"] in sound for day in days) < 2:
        return []
    names = [day["day"] for day in days]
    arms = list(dict.fromkeys(arm for day in days for arm in day["arms"]))
    panels = {
        title: {
            arm: [day["arms"].get(arm, {}).get(key) if day["day"] in sound else None for day in days] for arm in arms
        }
        for key, title in _FACTORS.items()
    }
    images = [charts.over_days(names, panels, [day["day"] for day in days if day["outcome"] == "set aside"])]
    for found in status.comparisons(state)[:1]:
        so_far = [
            compare_arms([day for key, day in sound.items() if key <= name], found["arm"], found["against"])
            for name in names
        ]
        images.append(
            charts.lift_over_days(
                names,
                [[comparison[key] if comparison else None for comparison in so_far] for key in ("lift", "low", "high")],
            )
        )
    return images
