"""`status` for people. A healthy deployment's fits on one screen."""

from typing import Any

from slaterank import clock
from slaterank.cli import show

Json = dict[str, Any]
_FACTORS = {"gmv_per_page": "{:,.3f}", "clicks_per_page": "{:.3f}", "conversion": "{:.2%}", "order_value": "{:,.2f}"}
_DAYS = 4
_CHANGES = 2
_FINISHED_TESTS = 3


def show_status(result: Json) -> None:
    live = result["live"]
    learned = f"has learned up to {live['learned_through']}" if live["learned_through"] else "is as deployed"
    health = "Healthy." if result["healthy"] else "It needs a look."
    show.say(f"{health} The live version {live['version']} is {live['age_days']:.1f} days old, and {learned}.")
    show.say(*(f"- {problem}" for problem in result["problems"]))
    if servers := result["servers"]:
        pages, events = (sum(server[key] for server in servers) for key in ("pages", "events"))
        versions = ", ".join(sorted({server["version"] for server in servers}))
        show.say(
            f"Server workers: {len(servers)}, on {versions}. In the last hour: {pages:,} pages, {events:,} events."
        )

    for test in (test for test in result["comparisons"] if test["running"]):
        _show_test(test)
    for test in [test for test in result["comparisons"] if not test["running"]][:_FINISHED_TESTS]:
        span = f"{test['first_day']} to {test['last_day']}"
        show.say(f"Finished, {span}: {test['arm']} against {test['against']}, {test['metric']} {_lift(test)}.")
    if result["days"]:
        _show_days(result["days"][-_DAYS:])
    else:
        show.say("No day has been joined yet. `daily` takes a day once its last window has closed.")
    if result["arms"]:
        _show_arms(result["arms"])
    changes = [change for change in result["timeline"] if change["kind"] != "nightly version"]
    for change in changes[-_CHANGES:]:
        show.say(f"{clock.minute_name(change['time'])} {change['kind']}: {change['text']}.")


def _show_test(test: Json) -> None:
    """Amounts get their intervals. The counts stand in one line."""
    caution = " It has a sample ratio mismatch, so it cannot be trusted." if test["mismatch"] else ""
    show.say("", f"{test['arm']} against {test['against']}, per visitor, over {test['days']} days:{caution}")
    amounts = list(test["extra"]) or [test["metric"]]
    for name in amounts:
        parts = [f"  {name} {_lift(test['per_visitor'][name])}"]
        if test["last_week"][name] != test["per_visitor"][name]:
            parts.append(f"last week {_lift(test['last_week'][name])}")
        if extra := test["extra"].get(name):
            parts.append(f"extra so far {_ranged(extra['value'], extra, '{:+,.0f}')}")
        show.say("; ".join(parts))
    lifts = {name: found["lift"] for name, found in test["per_visitor"].items() if name not in amounts}
    counts = [f"{name} {show.number(lift, '{:+.1%}')}" for name, lift in lifts.items()]
    left_out = [f"{test[key]:,} {key.replace('_', ' ')}" for key in ("capped_orders", "crawlers") if test[key]]
    show.say("  " + "; ".join(filter(None, (", ".join(counts), ", ".join(left_out)))))


def _lift(found: Json) -> str:
    too_few = " (too few orders for an interval)" if found["low"] is None else ""
    return _ranged(found["lift"], found, "{:+.1%}") + too_few


def _ranged(value: float | None, bounds: Json, form: str) -> str:
    has_interval = bounds["low"] is not None and bounds["high"] is not None
    interval = f" ({form.format(bounds['low'])} to {form.format(bounds['high'])})" if has_interval else ""
    return show.number(value, form) + interval


def _show_days(days: list[Json]) -> None:
    arms = list(dict.fromkeys(arm for day in days for arm in day["arms"]))
    has_money = any(arm["gmv_per_page"] is not None for day in days for arm in day["arms"].values())
    key, title = ("gmv_per_page", "GMV") if has_money else ("clicks_per_page", "clicks")
    lines = []
    for day in days:
        by_arm = [show.number(day["arms"].get(arm, {}).get(key), _FACTORS[key]) for arm in arms]
        lines.append((day["day"], day["outcome"], day["version"] or "", f"{day['pages']:,}", *by_arm))
    print()
    show.table(["day", "", "by version", "pages", *(f"{title} a page: {arm}" for arm in arms)], lines)


def _show_arms(arms: list[Json]) -> None:
    def cell(arm: Json, key: str) -> str:
        change = f" ({arm['change'][key]:+.0%})" if key in arm["change"] else ""
        return show.number(arm[key], _FACTORS[key]) + change

    span = "day" if arms[0]["days"] == 1 else f"{arms[0]['days']} days"
    header = [f"last {span} (change)", "GMV a page", "= clicks a page", "× conversion", "× order value"]
    show.table(header, [(arm["arm"], *(cell(arm, key) for key in _FACTORS)) for arm in arms])
