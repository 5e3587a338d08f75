"""The whole requests that the servers have sampled, on which two ways to build pages can be compared."""

from collections.abc import Sequence
from dataclasses import replace

from slaterank.deployment.layout import Deployment, days_in, files_in
from slaterank.errors import DataError
from slaterank.io.reading import Fetched, fetched
from slaterank.logs.pages import Log, Pages
from slaterank.model.batch import ranking_columns
from slaterank.model.ranker import Ranker

_REQUEST_DAYS = 3


def sampled_requests(deployment: Deployment, rankers: Sequence[Ranker]) -> Pages | None:
    days = days_in(deployment.requests)[-_REQUEST_DAYS:]
    splits = [split for day in days for split in files_in(deployment.requests / day)]
    columns = [replace(column, optional=True) for ranker in rankers for column in ranking_columns(ranker)]
    try:
        with fetched(Fetched(str(deployment.requests), splits)) as source:
            return next(iter(Log(source, rankers[0].config, columns, within=[])))
    except DataError:  # there are none, or they are of a config that no longer holds
        return None
