"""The commands. Each imports what it needs, so that none pays for PyTorch or the server without using it."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import slaterank
from slaterank.cli import deployments, launch, logs, models

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"slaterank {slaterank.__version__}")
        raise typer.Exit


@app.callback()
def common(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Learn from an impression log, and build the page that earns most."""


def demo(out: Annotated[Path, Option(help="The folder to write.")] = Path("slaterank-demo")) -> None:
    """Simulate a shop, train on it, and show what the new pages earn."""
    from slaterank.cli.demo import run_demo

    run_demo(out)


for command in (
    *(demo, logs.simulate, logs.convert, logs.join, logs.init),
    *(models.prepare, models.train, models.predict, models.rank, models.evaluate, models.ablate, models.export),
    *(deployments.deploy, launch.serve, deployments.daily, deployments.status, deployments.rollback),
    *(deployments.apply, launch.push, launch.abtest),
):
    app.command()(command)
