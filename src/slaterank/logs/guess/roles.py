"""Which column is the page, the item and so on: by the names that logs commonly use, and by the values."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import polars as pl

from slaterank.errors import ConfigError, nearest
from slaterank.io.cast import BadRow, time_column
from slaterank.io.formats.raw import find_name, fold
from slaterank.io.notation import Notation
from slaterank.logs.guess.sample import Guess, Sample, words
from slaterank.logs.positions import SURFACES
from slaterank.logs.roles import SHUFFLED, UPSTREAM_RANK

_ID = "_?(id|key|no|num|number|uuid|code)"
_PAGES = (
    "page|page_?view|pv|request|req|ranking|slate|list|srch|search|serp|impression|query|q|group|session|view|visit"
)
_ITEMS = (
    "item|product|sku|goods|listing|prop|property|hotel|offer|article|doc|document|movie|video|ad|candidate|content"
)
_USERS = "user|u|customer|visitor|shopper|member|buyer|client|account"
_PAGE_NUMBER = "page_?(no|num|number|nr|index|idx)"
NAMES_A_PAGE_NUMBER = re.compile(_PAGE_NUMBER)  # the first page of results, the second, and so on
EARLIER_STAGE = (
    "upstream|recall|retrieval|retriever|first_stage|stage_?1|l1|base|baseline|orig|original|initial|prior"
    "|engine|es|solr|bm25|live|ranker|model|prerank|pre"
)
NAMES = {  # in order of preference
    "page": [
        *(f"(?!{_PAGE_NUMBER}$){stem}{_ID}" for stem in _PAGES.split("|")),
        "page|request|slate|search|session|query|group",
        "page_?(no|num|number)",
    ],
    "item": [
        *(stem + _ID for stem in _ITEMS.split("|")),
        "item|sku|product|asin|article|listing|offer|doc",
        r"\w+_(sku|asin)",
        "variant" + _ID,
    ],
    "upstream_rank": [f"({EARLIER_STAGE})_?(rank|ranking)", "upstream_(position|pos|order)"],
    "position": [
        "(position|pos|slot)(_(index|idx|no|number))?",
        "(shown?|display|displayed|item|list|page|result|impression|imp|expo|serp|search|abs|absolute|product|feed)_?(position|pos|slot|rank)",
        "((item|product|result)_)?(list|result|display)_(index|idx)|(item|product)_index|ordinal",
        "rank",
    ],
    "user": [*(stem + _ID for stem in _USERS.split("|")), "user|customer|visitor|shopper|buyer"],
    "time": [
        "time|timestamp|ts|date_?time",
        "(event|request|search|impression|view|log|page|shown|served|seen|logged|viewed)_(time|timestamp|ts|date|at)",
        "date|dt|ds|day",
    ],
    "price": [
        "price",
        "(item|unit|sale|selling|current|final|offer|product|shelf|shown|displayed)_price|price_[a-z]{3}|price_cents",
    ],
    "weight": ["(sample|sampling|row|importance)_weight"],
    "shuffled": ["(is_|was_)?(shuffled?|randomi[sz]ed|random(_order)?)(_(bool|flag))?"],
    "revenue": [],  # `init` only offers it
    "product": [
        f"(product|parent|item_group|group|style|model|master|parent_(item|product)){_ID}",
        "parent_(sku|asin)|spu(_id)?",
    ],
    "visitor": [f"(visitor|cookie|anonymous|anon|device|browser|user_pseudo){_ID}"],
    "surface": ["surface|placement|widget|carousel|(item_)?list_(name|type)|page_type|layout"],
}
NAMES_A_TRACKERS_TIME = re.compile(
    r"((local|derived|collector|client|server|device|dvce_created|dvce_sent|original|true|utc)_)?(timestamp|tstamp|time)"
    r"(_(utc|local|ms|micros))?"
)
_NAMES_A_ROWS_TIME = re.compile("(created|sent|received|inserted)_at")  # which may also be an item's, or a user's
_GRID_ROW, _GRID_COLUMN = (
    re.compile(rf"((grid|tile|display|ui|layout)_)?{axis}(_(index|idx|no|num|number|pos|position))?")
    for axis in ("row", "col(umn)?")
)
_GRID_COLUMNS = 12  # at most
_NEARLY_ALL = 0.98
_MOST_VARIANTS = 20  # of a product, on average. A column with larger groups is a category


def named(role: str, names: Iterable[str]) -> list[str]:
    names = list(names)
    return [name for pattern in NAMES[role] for name in names if re.fullmatch(pattern, words(name))]


def is_time_of_pages(guess: Guess, pages: pl.Series, users: pl.Series | None) -> bool:
    """It is named as a time, hardly varies within a page, and differs between one user's pages."""
    is_named = any(pattern.fullmatch(words(guess.name)) for pattern in (NAMES_A_TRACKERS_TIME, _NAMES_A_ROWS_TIME))
    if guess.kind != "number" or not is_named:
        return False
    frame = pl.DataFrame({"page": pages, "user": pages if users is None else users, "time": guess.values})
    frame = frame.drop_nulls("time")
    span = pl.col("time").max() - pl.col("time").min()
    within_pages = frame.group_by("page").agg(span)["time"].to_numpy()
    returning = frame.drop_nulls().group_by("user").agg(span, pl.n_unique("page")).filter(pl.col("page") > 1)
    is_of_users = len(returning) > 0 and (returning["time"] == 0).sum() >= _NEARLY_ALL * len(returning)
    is_a_time = len(frame) > 0 and (guess.dated or (frame["time"] > 1e9).all())
    return bool(is_a_time and not is_of_users and np.median(within_pages) < 0.01 * frame.select(span).item())


def _is_surface(values: pl.Series, pages: pl.Series) -> bool:
    per_page = pl.DataFrame({"page": pages, "value": values}).group_by("page").n_unique()["value"]
    return 2 <= values.n_unique() <= SURFACES and (per_page == 1).sum() >= _NEARLY_ALL * len(per_page)


def grid_columns(log: Sample) -> list[str]:
    """A grid's row and column, if the log has both. They say where an item stood."""
    numbers = [name for name, guess in log.columns.items() if guess.kind == "number"]
    found = [[name for name in numbers if pattern.fullmatch(words(name))] for pattern in (_GRID_ROW, _GRID_COLUMN)]
    is_grid = all(found) and log.columns[found[1][0]].values.n_unique() <= _GRID_COLUMNS
    return [names[0] for names in found] if is_grid else []


def spelled(name: str, flag: str, columns: Sequence[str]) -> str:
    if not (found := find_name(name, columns)):
        raise ConfigError(f"--{flag.replace('_', '-')} {name}: there is no such column. {nearest(name, columns)}")
    return found


def find_roles(log: Sample, listed: dict[str, Guess], given: dict[str, str], labels: list[str]) -> dict[str, str]:
    """`listed` are the catalogue's columns, and `given` the roles that the user named."""
    found: dict[str, str] = {}
    for role in NAMES:
        columns = log.columns | listed if role in ("price", "product") else log.columns
        others = given | found
        others.pop("upstream_rank" if role == "position" else role, None)  # one column may have both roles
        taken = set(map(fold, (*others.values(), *labels)))
        names = [name for name in columns if fold(name) not in taken and _fits(role, columns[name])]
        if role == "product":
            names = [name for name in named(role, names) if _groups_variants(name, log, listed, found["item"])]
        if given.get(role) == role and role in (SHUFFLED, UPSTREAM_RANK) and not find_name(role, list(columns)):
            found[role] = role  # the served log will bring it
        elif role in given:
            found[role] = spelled(given[role], role, list(columns))
        elif best := _likeliest(role, names, log, found):
            found[role] = best
        elif role in ("page", "item"):
            raise ConfigError(_not_found(role, list(columns)))
    return _settle_upstream(found, log, given)


def _likeliest(role: str, names: list[str], log: Sample, found: dict[str, str]) -> str | None:
    likely = named(role, names)
    if role == "page":
        within = next(map(log.ids, (*named("position", log.columns), *named("item", log.columns))), None)
        return min(likely, key=lambda name: page_fault(log.ids(name), within), default=None)
    if role == "item" and len(likely) > 1 and named("product", likely[:1]):  # a product with its variants' own ids
        finer = [name for name in likely[1:] if _groups_variants(likely[0], log, {}, name)]
        return (finer or likely)[0]
    if role == "surface":
        likely = [name for name in likely if _is_surface(log.ids(name), log.ids(found["page"]))]
    if role == "time":
        users = log.ids(found["user"]) if "user" in found else None
        likely += [name for name in names if is_time_of_pages(log.columns[name], log.ids(found["page"]), users)]
        likely.sort(key=lambda name: not _is_finer_than_days(log.raw[name]))
    if role == "position" and not likely:
        pages = log.ids(found["page"])
        likely = [name for name in names if _counts_slots(log.columns[name], pages)]
        likely.sort(key=lambda name: name == found.get("upstream_rank"))
        likely = likely or grid_columns(log)[:1]
    return next(iter(likely), None)


def _groups_variants(name: str, log: Sample, listed: dict[str, Guess], item: str) -> bool:
    """Each item has one value, and a value has a few items."""
    if name in listed:
        products = listed[name].values.drop_nulls()
    else:
        pairs = pl.DataFrame({"item": log.ids(item), "product": log.ids(name)}).drop_nulls().unique()
        products = pairs["product"] if pairs["item"].n_unique() >= _NEARLY_ALL * len(pairs) else pairs["product"][:0]
    return len(products) > products.n_unique() >= len(products) / _MOST_VARIANTS


def page_fault(pages: pl.Series, within: pl.Series | None) -> int:
    """0 if the column can name a page view. A row id never repeats. A URL or a visit repeats what is `within`."""
    if not pages.is_duplicated().any():
        return 2
    if within is None:
        return 0
    repeats = pl.DataFrame({"page": pages, "at": within}).drop_nulls().is_duplicated().sum()
    return int(repeats > 0.1 * len(pages))


def has_time_of_day(days: pl.Series) -> bool:
    return (days % 1 != 0).any()


def _is_finer_than_days(raw: pl.Series) -> bool:
    column = time_column("time")
    with suppress(BadRow):
        return has_time_of_day(column.cast(raw.gather_every(1 + len(raw) // 1_000), column, Notation(".")))
    return False


def _settle_upstream(found: dict[str, str], log: Sample, given: dict[str, str]) -> dict[str, str]:
    """Shuffling moves an item away from its rank, so then one column cannot be both."""
    is_to_come = "upstream_rank" in found and found["upstream_rank"] not in log.columns
    if is_to_come and ("position" not in found or found.get("shuffled") in log.columns):
        raise ConfigError(
            f"--upstream-rank {UPSTREAM_RANK}: there is no such column. The position stands in for it only in a log"
            " that has a position, and no shuffled rows."
        )
    if "shuffled" not in found or found.get("upstream_rank", "") != found.get("position"):
        return found
    if "shuffled" not in given and not (log.columns[found["shuffled"]].values > 0).any():
        return {role: name for role, name in found.items() if role != "shuffled"}
    if "position" not in given and not named("position", [found["position"]]):
        return {role: name for role, name in found.items() if role != "position"}
    raise ConfigError(
        f"--upstream-rank {found['position']}: this is the position,"
        f" and the log has shuffled rows ('{found['shuffled']}')."
        " There the position is not the live ranker's rank. Log that rank in a column of its own."
    )


def _not_found(role: str, columns: list[str]) -> str:
    message = (
        f"No {role} column was recognised. Name it with --{role}, among:"
        f" {', '.join(name[:40] for name in columns[:40])}."
    )
    if any(":" in name for name in columns):
        message += " Headers must be plain names: item_id, and not item_id:token."
    return f"{message} The log needs a header, and one row per shown item."


def _counts_slots(guess: Guess, pages: pl.Series) -> bool:
    """On every page it runs on in steps of 1, and most pages start where a list or one of its pages would."""
    if guess.kind != "number" or guess.values.null_count() > len(pages) / 2 or pages.n_unique() * 2 > len(pages):
        return False
    frame = pl.DataFrame({"page": pages, "at": guess.values}).drop_nulls()
    offsets = frame.select(pl.col("at") - pl.col("at").rank("ordinal").over("page")).to_series()
    runs_on = offsets == frame.select(pl.col("at").min().over("page") - 1).to_series()
    starts_at_top = max((offsets == -1).sum(), (offsets == 0).sum())
    return runs_on.sum() >= _NEARLY_ALL * len(offsets) and starts_at_top >= 0.2 * len(offsets)


def _fits(role: str, guess: Guess) -> bool:
    if role in ("page", "item", "user", "product", "visitor", "surface"):
        return guess.kind in ("category", "number") or (role == "page" and guess.kind == "text")
    if guess.kind != "number":
        return False
    if role == "time" and not guess.dated and guess.values.is_between(1e5, 1e7).any():
        return False  # neither day numbers nor Unix time
    if role == "shuffled":
        return guess.values.drop_nulls().is_in([0.0, 1.0]).all()
    may_be_missing = role in ("price", "position", "upstream_rank") and guess.values.null_count() < len(guess.values)
    return may_be_missing or role == "price" or bool(guess.problem) or not guess.values.null_count()
