"""The commands of the daily loop. Each prints first what happened, and what to do next."""

import json
from typing import Annotated, Any

import typer
from typer import Argument, Option

import slaterank
from slaterank.cli import options, show

Json = dict[str, Any]
DeploymentPath = Annotated[str, Argument(metavar="DEPLOYMENT", help="A folder or URL that holds the whole loop.")]
_FACTORS = {"gmv_per_page": "{:,.3f}", "clicks_per_page": "{:.3f}", "conversion": "{:.2%}", "order_value": "{:,.2f}"}


def deploy(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder that `train` wrote.")],
    deployment: DeploymentPath,
    store: options.Store = None,
    as_json: options.AsJson = False,
) -> None:
    """Make a deployment, or make a model its live version."""
    result = slaterank.deploy(model, deployment, store=store)
    if as_json:
        return print(json.dumps(result))
    show.say(f"{result['live']} is live in {deployment}.", *result["notes"])
    if result["created"]:
        show.say(f"Next: slaterank serve {deployment}", f"And every night: slaterank daily {deployment}")


def daily(
    deployment: DeploymentPath,
    until: Annotated[str | None, Option(metavar="DAY", help="The last day to take.")] = None,
    accept: Annotated[list[str] | None, Option(metavar="DAY", help="Learn a day that was set aside.")] = None,
    skip: Annotated[list[str] | None, Option(metavar="DAY", help="Leave a day out.")] = None,
    workers: options.WorkerCount = None,
    cluster: options.Cluster = None,
    device: options.Device = "auto",
    as_json: options.AsJson = False,
) -> None:
    """Join, check, train, gate and promote. Exit 3 if the new version is held back, and 5 if a day is set aside."""
    result = slaterank.daily(
        deployment, until=until, accept=accept or (), skip=skip or (), workers=workers, cluster=cluster, device=device
    )
    if as_json:
        print(json.dumps(result))
    else:
        _show_night(result)
    raise typer.Exit(result["exit_code"])


def status(deployment: DeploymentPath, as_json: options.AsJson = False) -> None:
    """Say whether a deployment is healthy, what became of its latest days, and what its arms earn."""
    result = slaterank.status(deployment)
    if as_json:
        return print(json.dumps(result))
    live = result["live"]
    learned = f"has learned the days up to {live['learned_through']}" if live["learned_through"] else "is as deployed"
    health = "Healthy." if result["healthy"] else "It needs a look."
    show.say(f"{health} The live version {live['version']} is {live['age_days']:.1f} days old, and {learned}.")
    show.say(*(f"- {problem}" for problem in result["problems"]))
    if result["days"]:
        _show_days(result["days"])
    else:
        show.say("No day has been joined yet. `daily` takes a day once its last window has closed.")
    if result["arms"]:
        _show_arms(result["arms"], result["comparisons"])


def rollback(
    deployment: DeploymentPath,
    to: Annotated[str | None, Option(metavar="VERSION", help="By default, the one that was live before.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Make an earlier version live. The servers follow within seconds."""
    result = slaterank.rollback(deployment, to=to)
    if as_json:
        return print(json.dumps(result))
    show.say(f"{result['live']} is live, in place of {result['from']}.")
    if days := result["set_aside"]:
        show.say(f"Set aside, until `daily --accept DAY`: {', '.join(days)}.")
    show.say("If a change to config.yaml was the cause, undo that too, or the next new day brings it back.")


def _show_night(result: Json) -> None:
    headlines = {
        "promoted": f"The new version {result['live']} is live.",
        "held back": f"The new version was held back, and {result['live']} stays live. The next day is tried with it.",
        "up to date": f"Nothing was trained, and {result['live']} stays live.",
    }
    show.say(headlines[result["outcome"]])
    if result["outcome"] == "up to date" and not result["days"]:
        show.say("No day is new. A day is taken once its last window has closed.")
    empty = [day["day"] for day in result["days"] if day["outcome"] == "no traffic"]
    for day in (day for day in result["days"] if day["outcome"] != "no traffic"):
        show.say(f"{day['day']}: {day['outcome']}, {day['pages']:,} pages. {day['reason'] or ''}".rstrip())
        if day["outcome"] == "set aside":
            show.say(f"  Repair it, and the next run takes it up. If the change is real: --accept {day['day']}")
    if empty:
        show.say(f"No traffic: {', '.join(empty) if len(empty) < 4 else f'{len(empty)} days up to {empty[-1]}'}.")
    show.say(*(f"Gate, {finding}" for finding in result["gate"]))


def _show_days(days: list[Json]) -> None:
    arms = list(dict.fromkeys(arm for day in days for arm in day["arms"]))
    has_money = any(arm["gmv_per_page"] is not None for day in days for arm in day["arms"].values())
    key, title = ("gmv_per_page", "GMV") if has_money else ("clicks_per_page", "clicks")
    lines = [
        (
            *(day["day"], day["outcome"], day["version"] or "", f"{day['pages']:,}"),
            *(show.number(day["arms"].get(arm, {}).get(key), _FACTORS[key]) for arm in arms),
        )
        for day in days
    ]
    print()
    show.table(["day", "", "by version", "pages", *(f"{title} a page: {arm}" for arm in arms)], lines)


def _show_arms(arms: list[Json], comparisons: list[Json]) -> None:
    def cell(arm: Json, key: str) -> str:
        change = f" ({arm['change'][key]:+.0%})" if key in arm["change"] else ""
        return show.number(arm[key], _FACTORS[key]) + change

    span = "good day" if arms[0]["days"] == 1 else f"{arms[0]['days']} good days"
    print(f"\nThe last {span}, with the change from the {span} before:")
    header = ["arm", "GMV a page", "= clicks a page", "× conversion", "× order value"]
    show.table(header, [(arm["arm"], *(cell(arm, key) for key in _FACTORS)) for arm in arms])
    for compared in (entry for entry in comparisons if entry["lift"] is not None):
        interval = "with too few orders for an interval"
        if compared["low"] is not None:
            interval = f"95%: {compared['low']:+.1%} to {compared['high']:+.1%}, valid when read every day"
        show.say(
            f"\n{compared['arm']} against {compared['against']}, over {compared['days']} days:"
            f" {compared['lift']:+.1%} a page ({interval})."
        )
