"""The commands of the daily loop. Each prints first what happened, and what to do next."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Annotated, Any

import typer
from typer import Argument, Option

import slaterank
from slaterank.cli import options, show
from slaterank.cli.status import show_status

Json = dict[str, Any]
DeploymentPath = Annotated[str, Argument(metavar="DEPLOYMENT", help="A folder or URL that holds the whole loop.")]


def deploy(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder that `train` wrote.")],
    deployment: DeploymentPath,
    store: options.Store = None,
    challenger: Annotated[bool, Option("--challenger", help="Add it for an arm, and leave the live version.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Make a deployment, or make a model its live version."""
    with _only_warnings():
        result = slaterank.deploy(model, deployment, store=store, challenger=challenger)
    if as_json:
        return print(json.dumps(result))
    headline = f"{result['version']} is a challenger in {deployment}, where {result['live']} stays live."
    show.say(headline if challenger else f"{result['live']} is live in {deployment}.", *result["notes"])
    if result["created"]:
        show.say(f"Next: slaterank serve {deployment}", f"And every night: slaterank daily {deployment}")


def apply(
    file: Annotated[str, Argument(metavar="FILE", help="A policy or a config.")],
    deployment: DeploymentPath,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what it would change.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Check a policy or a config, say what it changes, and put it in place."""
    with _only_warnings():
        result = slaterank.apply(file, deployment, dry_run=dry_run)
    if as_json:
        return print(json.dumps(result))
    outcome = "is valid, and was not applied" if dry_run else f"is in place in {deployment}"
    changes = result["changes"] or ["Nothing changes."]
    show.say(f"The {result['kind']} {outcome}.", *(f"- {change}" for change in changes))
    for arm, count in result["changed_pages"].items():
        show.say(f"- In the arm '{arm}', {count:,} of {result['requests']:,} sampled requests get another page.")
    if result["kind"] == "policy" and not result["requests"]:
        show.say("No server has sampled a request yet, so no pages were compared.")


def daily(
    deployment: DeploymentPath,
    until: Annotated[str | None, Option(metavar="DAY", help="The last day to take.")] = None,
    accept: Annotated[
        list[str] | None, Option(metavar="DAY", help="Take a day, the `catalogue` or the `config` that was set aside.")
    ] = None,
    skip: Annotated[list[str] | None, Option(metavar="DAY", help="Leave a day out.")] = None,
    workers: options.WorkerCount = None,
    cluster: options.Cluster = None,
    device: options.Device = "auto",
    as_json: options.AsJson = False,
) -> None:
    """Join, check, train, gate and promote. Exit 3 if the new version is held back, and 5 if anything is set aside."""
    with _only_warnings():
        result = slaterank.daily(
            deployment,
            until=until,
            accept=accept or (),
            skip=skip or (),
            workers=workers,
            cluster=cluster,
            device=device,
        )
        if as_json:
            print(json.dumps(result), flush=True)
        else:
            _show_night(result)
    raise typer.Exit(result["exit_code"])


def status(deployment: DeploymentPath, as_json: options.AsJson = False) -> None:
    """Say whether a deployment is healthy, and what its arms earn. Exit 6 if it needs a look."""
    with _only_warnings():
        result = slaterank.status(deployment)
        if as_json:
            print(json.dumps(result))
        else:
            show_status(result)
    raise typer.Exit(result["exit_code"])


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
    if result["saved_config"]:
        show.say(f"config.yaml is that version's again. The later one is {result['saved_config']}.")


def _show_night(result: Json) -> None:
    headlines = {
        "promoted": f"The new version {result['live']} is live.",
        "held back": f"The new version was held back, and {result['live']} stays live. The next day is tried with it.",
        "up to date": f"Nothing was trained, and {result['live']} stays live.",
    }
    show.say(headlines[result["outcome"]], *result["refused"])
    if result["outcome"] == "up to date" and not result["days"]:
        show.say("No day is new. A day is taken once its last window has closed.")
    empty = [day["day"] for day in result["days"] if day["outcome"] == "no traffic"]
    for day in (day for day in result["days"] if day["outcome"] != "no traffic"):
        show.say(f"{day['day']}: {day['outcome']}, {day['pages']:,} pages. {day['reason'] or ''}".rstrip())
        if day["outcome"] == "set aside":
            show.say(f"  Repair it, and the next run takes it up. If the change is real: --accept {day['day']}")
    if empty:
        show.say(f"No traffic: {', '.join(empty) if len(empty) < 4 else f'{len(empty)} days up to {empty[-1]}'}.")
    if result["new_catalogue"]:
        show.say("A new catalogue is live.")
    show.say(*(f"Gate, {finding}" for finding in result["gate"] if not finding.startswith("passes")))


@contextmanager
def _only_warnings() -> Iterator[None]:
    """The steps' progress is left out, and their warnings follow the decision, once each."""
    logger = logging.getLogger("slaterank")
    handlers = logger.handlers
    waiting = BufferingHandler(sys.maxsize)
    waiting.setLevel(logging.WARNING)
    logger.handlers = [waiting]
    try:
        yield
    finally:
        logger.handlers = handlers
        sys.stdout.flush()
        for record in {record.getMessage(): record for record in waiting.buffer}.values():
            logger.handle(record)
