"""A deployment's loop, its store and its tests."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import polars as pl

from slaterank.api.arguments import ConfigOrPath, ModelOrPath, as_config, as_frame, as_names, as_ranker
from slaterank.deployment.configs import config_in_force
from slaterank.deployment.layout import Deployment
from slaterank.errors import ConfigError
from slaterank.io.reading import Source, is_stored
from slaterank.io.storage import locate

if TYPE_CHECKING:
    from slaterank.evaluation.abtest import Design, ReadOut

logger = logging.getLogger(__name__)


def deploy(
    model: ModelOrPath, deployment: str | Path, *, store: str | None = None, challenger: bool = False
) -> dict[str, Any]:
    """Make the deployment, or make the model its live version. A `challenger` is only added, for an arm to name."""
    from slaterank.deployment import deploying

    ranker = as_ranker(model)
    assert ranker
    return deploying.deploy(ranker, locate(deployment), store and str(store), challenger)


def apply(file: str | Path, deployment: str | Path, *, dry_run: bool = False) -> dict[str, Any]:
    """Check a policy or a config, say what it changes, and put it in place."""
    from slaterank.deployment import applying

    return applying.apply(locate(file), Deployment.open(deployment), dry_run)


def daily(
    deployment: str | Path,
    *,
    until: str | None = None,
    accept: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    workers: int | None = None,
    cluster: str | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
) -> dict[str, Any]:
    """Bring a deployment up to date. A version that is held back, or a day that is set aside, raises no error."""
    from slaterank.deployment.daily import Request, run_daily

    request = Request(until, as_names(accept), as_names(skip), workers, cluster, device)
    return run_daily(Deployment.open(deployment), request)


def status(deployment: str | Path) -> dict[str, Any]:
    """Its health, its live version, its latest days, and what its arms earn."""
    from slaterank.deployment.status import status

    return status(Deployment.open(deployment))


def rollback(deployment: str | Path, *, to: str | None = None) -> dict[str, Any]:
    """Make an earlier version live, and set aside the days that this undoes."""
    from slaterank.deployment.rollback import roll_back

    return roll_back(Deployment.open(deployment), to)


def push(
    store: str | Path,
    *,
    items: Source = None,
    users: Source = None,
    events: Mapping[str, Source] | None = None,
    config: ConfigOrPath | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
) -> dict[str, int]:
    """Load items' and users' fields, and each label's events, into a store. Gives the rows written."""
    from slaterank.logs.tables.roles import Naming
    from slaterank.store import open_store
    from slaterank.store import push as pushing

    tables: dict[Any, Source] = {"items": items, "users": users}
    given = {kind: source for kind, source in tables.items() if source is not None}
    naming = Naming(as_config(config) if config else None, columns or {})
    where = str(store)
    if not where.startswith("redis") and (deployment := Deployment.find(store)):
        naming.config = naming.config or config_in_force(deployment, deployment.state()).config
        where = os.environ.get("SLATERANK_STORE") or deployment.store(deployment.state()) or ""
        if not where or where == str(store):
            raise ConfigError(f"{store} has no store. Name one with `slaterank deploy MODEL {store} --store URL`.")
    return pushing.push(open_store(where), given, events or {}, naming)


def abtest(
    source: Source,
    unit: str = "",
    bucket: str = "",
    control: str | int | Sequence[str | int] = (),
    treatment: str | int | Sequence[str | int] = (),
    metrics: str | Sequence[str] = (),
    *,
    before: Mapping[str, str] | None = None,
    by: str | None = None,
    shares: tuple[float, float] | None = None,
) -> pl.DataFrame:
    """One row per metric and slice, with the relative lift and its 95% interval. A failed check is a logged warning."""
    from slaterank.evaluation import abtest as reading_out

    arms = as_names(control), as_names(treatment)
    design = reading_out.Design(unit, bucket, *arms, as_names(metrics), dict(before or {}), by, shares)
    found = read_out(source, design)
    for passed, sentence in found.checks:
        logger.log(logging.INFO if passed else logging.WARNING, sentence)
    return as_frame(found.rows, text_columns=2)


def read_out(source: Source, design: "Design") -> "ReadOut":
    from slaterank.deployment.experiments import abtest as of_deployment
    from slaterank.evaluation import abtest as of_file

    deployment = Deployment.find(source) if is_stored(source) else None
    return of_deployment.abtest(deployment, design) if deployment else of_file.abtest(source, design)
