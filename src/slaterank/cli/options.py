"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from slaterank.errors import ConfigError

# Places are `str`, since `Path` would turn s3://bucket into s3:/bucket.
ModelPath = Annotated[str, Argument(metavar="MODEL", help="A model's folder, or a deployment.")]
ConfigPath = Annotated[Path, Argument(metavar="CONFIG", help="A config, as `init` writes it.")]
LogPath = Annotated[str, Argument(metavar="LOG", help="A file, folder, glob or URL: Parquet, CSV or JSON Lines.")]
OutFile = Annotated[str, Option(help="The file to write: .parquet, .csv, .tsv or .jsonl.")]
OutFolder = Annotated[str, Option(help="The folder to write.")]
Items = Annotated[str | None, Option(help="A newer item catalogue, in place of the model's own.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a config key.")]
Start = Annotated[str | None, Option("--from", metavar="MODEL", help="Continue from this model.")]
PreparedFolder = Annotated[str | None, Option(help="A folder that `prepare` wrote, in place of the logs.")]
WorkerCount = Annotated[int | None, Option(min=1, help="Processes that share the work.")]
Cluster = Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler, in place of --workers.")]
Beam = Annotated[int, Option(help="Partial pages to keep. 1 is greedy.")]
Shortlist = Annotated[int, Option(help="Candidates to score again at each slot. 0 is all, and exact.")]
By = Annotated[str | None, Option(help="A column to slice by, such as country.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON only.")]
Role = Annotated[str | None, Option(help="The column in this role, if the guess is wrong.")]
Store = Annotated[
    str | None, Option(metavar="FILE|URL", envvar="SLATERANK_STORE", help="An SQLite file or redis://HOST.")
]
Device = Annotated[Literal["auto", "cpu", "cuda"], Option(help="`auto` takes a GPU if there is one.")]
Policy = Annotated[str | None, Option(metavar="FILE", help="The shop's own rules and values, added to the model's.")]
Histories = Annotated[
    list[str] | None, Option(metavar="COLUMN=LABEL", help="A history to build from a label's events.")
]
Columns = Annotated[
    list[str] | None, Option(metavar="ROLE=NAME", help="A column's role, such as item=sku or order.time=paid_at.")
]


def columns(given: list[str] | None) -> dict[str, list[str]]:
    """A role may have several names, one for each table."""
    found: dict[str, list[str]] = {}
    for text in given or []:
        ((role, name),) = pairs("--column", [text], "ROLE=NAME, such as item=sku").items()
        found.setdefault(role, []).append(name)
    return found


def pairs(flag: str, given: list[str] | None, example: str) -> dict[str, str]:
    """The values of a repeated flag of the form NAME=VALUE."""
    found: dict[str, str] = {}
    for text in given or []:
        name, _, value = text.partition("=")
        if not name or not value:
            raise ConfigError(f"{flag} {text}: write {example}.")
        if found.setdefault(name, value) != value:
            raise ConfigError(f"{flag} names '{name}' twice. Give it once; a folder or glob can hold several files.")
    return found
