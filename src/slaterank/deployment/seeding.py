"""Giving a new deployment's store the histories with which the training log ended."""

from collections.abc import Iterator

import polars as pl

from slaterank import clock
from slaterank.config import Config
from slaterank.errors import DataError
from slaterank.io.cast import id_column, id_lists, number_column, raw_column, time_column
from slaterank.io.database import open_database
from slaterank.io.reading import Source
from slaterank.io.typed import TypedReader
from slaterank.logs.pages import key_column
from slaterank.store.protocol import Event, Store

_BATCH_USERS = 200


def seed_histories(store: Store, config: Config, log: Source) -> list[str]:
    """Gives a sentence for each history. Items need no seeding, since the catalogue lies under the store."""
    store.check()
    notes = []
    for name, label in config.histories.items():
        try:
            users = _seed(store, config, log, name, label) if log else 0
            notes.append(f"The store has the history '{name}' of {users:,} users of the training log.")
        except DataError as error:
            notes.append(f"The history '{name}' starts empty, and `push --event {label}=FILE` fills it: {error}")
    return notes


def _seed(store: Store, config: Config, log: Source, name: str, label: str) -> int:
    """Each user's last history, and then the events of that last page. They get times a millisecond apart."""
    users = 0
    with open_database() as database:
        database.load("logged", _rows(config, log, name, label))
        last_pages = database.frames(
            """SELECT user, any_value(time) AS time, coalesce(any_value(history), []) AS history,
                      coalesce(list(item ORDER BY row) FILTER (label > 0), []) AS events
               FROM logged SEMI JOIN (SELECT user, arg_max(page, (time, row)) AS page FROM logged GROUP BY user)
                   USING (user, page)
               GROUP BY user"""
        )
        for batch in (batch for frame in last_pages for batch in frame.iter_slices(_BATCH_USERS)):
            events = []
            for user, days, history, new_items in batch.iter_rows():
                end = round(1000 * min(days * clock.DAY_SECONDS, clock.now()))
                items = [*history, *new_items]
                events += [Event(label, user, item, end - len(items) + at) for at, item in enumerate(items)]
                users += bool(items)
            store.add_events(events)
    return users


def _rows(config: Config, log: Source, name: str, label: str) -> Iterator[pl.DataFrame]:
    roles = config.columns
    columns = {
        "page": id_column(roles.page),
        "item": id_column(roles.item),
        "user": key_column(roles.user or "user_id"),
    }
    columns |= {"time": time_column(roles.time or "time", optional=True), "label": number_column(label, optional=True)}
    count = 0
    for typed in TypedReader(log, [*columns.values(), history := raw_column(name)], config.data.csv):
        frame = pl.DataFrame({key: typed[column.key] for key, column in columns.items()}).with_columns(
            pl.col("time").fill_null(0),
            history=id_lists(typed[history.key]),
            row=pl.int_range(count, count + len(typed)),
        )
        count += len(typed)
        yield frame.drop_nulls(["user", "item"]).filter(pl.col("page").is_first_distinct() | (pl.col("label") > 0))
