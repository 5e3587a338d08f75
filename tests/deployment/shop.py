"""The tiny log's days, as a team that serves by other means writes them into a deployment."""

from datetime import date, timedelta

import polars as pl

import slaterank as sr
from slaterank.deployment.catalogues import as_table
from slaterank.io.output import write_table
from slaterank.io.storage import locate
from tests import tiny

PAGES = 120


def name(day):
    return str(date(2026, 1, 1) + timedelta(day))


def log_of(day, pages=PAGES):
    """Each shopper has one page a day, so every order's row is known."""
    log = tiny.log(pages, seed=day, first_day=day, days=1)
    number = pl.col("page").str.split("-").list.last().cast(int)
    arm = pl.when(number % 2 == 0).then(pl.lit("main")).otherwise(pl.lit("old"))
    return log.with_columns(user=pl.format("u{}-{}", day % 3, number), arm=arm)


def orders_of(log):
    """They come six hours after the view, so a quarter of them on the next day."""
    time = pl.col("time") + timedelta(hours=6)
    return log.filter(order=1).select("user", "item", time, amount="price", order_id=pl.format("{}/{}", "page", "item"))


def write_events(folder, label, events, file):
    for (arrival,), own in events.group_by(pl.col("time").dt.date().alias("day")):
        write_table([own], locate(folder) / "events" / label / str(arrival) / f"{file}.parquet")


def write_day(folder, day, log=None, orders=None):
    log = log_of(day) if log is None else log
    write_table([log.drop("click", "order")], locate(folder) / "served" / name(day) / "pages.parquet")
    write_events(folder, "click", log.filter(click=1).select("page", "item", "user", "time"), day)
    write_events(folder, "order", orders_of(log) if orders is None else orders, day)
    return log


def joined(folder, day):
    return pl.read_parquet((locate(folder) / "logs" / name(day) / "log.parquet").read_bytes())


def outcomes(result):
    return {own["day"]: own["outcome"] for own in result["days"]}


def learned_pages(folder):
    """Each page that the live version has learned, as often as it has."""
    return sr.load(
        f"{folder}/models/{sr.status(folder)['live']['version']}/trained"
    ).internal.training.seen.fingerprints


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def catalogue_of(folder, column):
    """As the live version is served with it."""
    table = as_table(sr.load(folder).internal.encoder.catalogue)
    return dict(table.select("item", column).rows())
