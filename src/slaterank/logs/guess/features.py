"""Which columns make good features, and in which group each belongs."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from slaterank.io.cells import split_joined
from slaterank.logs.guess.labels import is_outcome
from slaterank.logs.guess.roles import EARLIER_STAGE, is_time_of_pages, named
from slaterank.logs.guess.sample import NAMES_A_QUERY, Guess, sampled_cells, words

NAMES_A_HISTORY = re.compile("hist|clicked|viewed|seen|recent|bought|purchased|seq|last|prev|before|item_id_list")
_NAMES_A_SCORE = re.compile(
    rf"upstream_.*|({EARLIER_STAGE}|lgbm?|xgb|ltr|rank|ranking)_?(score|ctr|cvr)|score|p_?c[tv]r"
)
_NAMES_A_PERIOD = re.compile(r"(\w+_)?(dt|ds|date|day|week|month|year|pt|ymd)")
_LARGE_GROUP = 12
_NAMES_AN_AD = re.compile(r"(^|_)(ads?|advert\w*|sponsor\w*|promoted|paid|organic)(_|$)")
_NAMES_MONEY = re.compile("gmv|revenue|paid|amount|value|total|sales|spend|spent|turnover|net|gross|price")
_SERVED_COLUMNS = ("served_value", "policy", "candidates", "shuffle_chance", "shuffle_set", "shuffled")
_NAMES_VIEWABILITY = re.compile(r"viewab|visib|in_?view|viewport|on_?screen|scroll|dwell|expos|seen|above_(the_)?fold")
_MEASURES_VIEWING = re.compile(
    r"(max_)?scroll(ed)?_(depth|pct|percent(age)?|ratio|y|px)|max_scroll|(is_|was_)?viewable"
    r"|(visible|viewable|in_?view|exposure|dwell)_(ms|millis|time|time_ms|seconds|secs?|duration|pct|percent|ratio)"
)
_FEWEST_ROWS = 10  # of each outcome, below which a leak cannot be told from chance

_NAMES_OUTCOMES = re.compile(
    r"(^|_)(sold|sales|orders?|purchases?|bought|clicks?|views?|likes|favou?rites|reviews?|ratings?|votes?|stars"
    r"|ctr|cvr|conversions?|popularity|gmv|revenue|bestseller)(_|$)"
)
_NAMES_ANOTHERS = re.compile(r"shop|seller|store|brand|age|energy|star_rating|min|max|sort|display|sales_(price|tax)")
OUTCOME_IN_THE_CATALOGUE = (
    "it looks like an outcome, and the catalogue has only today's value, which already counts the log's own pages."
    " Log it with each row, or bring it in as it stood with `join --items` and dated snapshots"
)


@dataclass
class LogShape:
    """What each sampled row of the log belongs to."""

    page: pl.Series
    item: pl.Series
    user: pl.Series | None
    position: pl.Series | None
    time: pl.Series | None
    labels: list[np.ndarray]  # true where positive
    items: set[str]
    partition_keys: set[str]
    is_served: bool = False  # `serve --log` wrote it
    grid_columns: Sequence[str] = ()


def constant_within(values: pl.Series, key: pl.Series) -> bool:
    """For nearly all keys that come more than once."""
    groups = pl.DataFrame({"key": key, "value": values}).group_by("key").agg(pl.len(), pl.col("value").n_unique())
    repeated = groups.filter(pl.col("len") > 1)["value"]
    return len(repeated) > 0 and (repeated > 1).sum() <= 0.02 * len(repeated)


def follows_outcome(guess: Guess, shape: LogShape) -> bool:
    """It has one value wherever no label is positive, and others too often for chance where one is."""
    rows = pl.DataFrame({"page": shape.page, "value": guess.values, "positive": np.any(shape.labels, axis=0)})
    pages = rows.group_by("page").agg(pl.col("value").first(), pl.col("positive").any())
    for units in (rows, pages) if constant_within(guess.values, shape.page) else (rows,):
        negatives = units.filter(~pl.col("positive"))["value"]
        if len(negatives) < _FEWEST_ROWS:
            continue
        others = units.filter(units["value"].ne_missing(negatives.mode().head(1)))["positive"]
        strays = len(others) - others.sum()
        share = len(negatives) / len(units)
        if strays <= 0.01 * len(others) * share and (1 - share) ** len(others) < 1e-3:
            return True
    return False


def may_be_revenue(guess: Guess, shape: LogShape) -> bool:
    """Money that is there only where the last label is."""
    if guess.kind != "number" or not _NAMES_MONEY.search(words(guess.name)) or guess.name.startswith("earned_"):
        return False
    is_filled = guess.values.fill_null(0).to_numpy() != 0
    return bool(is_filled.any() and shape.labels[-1][is_filled].mean() > 0.95)


def reason_to_drop(guess: Guess, shape: LogShape | None, whole: bool) -> str:
    """Empty if the column is a good feature. `shape` is None for a column of the catalogue."""
    given = guess.values.drop_nulls()
    if guess.kind is None:
        return guess.problem
    if not len(given):
        return "it is empty" if whole else "it is empty in the rows sampled"
    if whole and guess.values.n_unique() == 1:
        return "it has the same value in every row"
    if shape and (reason := _leak(guess, shape) or _bookkeeping(guess, shape)):
        return reason
    if guess.kind != "category":
        return ""
    distinct = given.n_unique()
    pages = shape.page.filter(guess.values.is_not_null()).n_unique() if shape else 0
    if len(given) > 20 and distinct > 0.9 * len(given):
        return f"nearly every {'row' if shape else 'item'} has its own value, from which nothing can be learned"
    if shape and pages > 20 and distinct > 0.9 * pages and constant_within(guess.values, shape.page):
        return "nearly every page has its own value, from which nothing can be learned"
    return ""


def sums_up_outcomes(guess: Guess) -> bool:
    """Of a catalogue's column, such as `units_sold` or `rating`. Its value of today counts the log's own outcomes."""
    name = words(guess.name)
    return guess.kind == "number" and bool(_NAMES_OUTCOMES.search(name)) and not _NAMES_ANOTHERS.match(name)


def _leak(guess: Guess, shape: LogShape) -> str:
    if follows_outcome(guess, shape):
        return "it is filled only after the outcome, so it is unknown when a page is built and would leak the label"
    if guess.kind == "number" and any(_separates(guess.values.to_numpy(), positives) for positives in shape.labels):
        return "a threshold on it gives the label, so it seems to be known only after the outcome, and would leak it"
    if is_outcome(guess) or words(guess.name) == "gmv" or words(guess.name).startswith("earned_"):
        return "its name says that it is an outcome. Make it a --label, or add it to a group if it is known beforehand"
    if _measures_viewing(guess, shape):
        return "it tells how far the row was seen, which is known only after the page is built"
    if guess.name in shape.grid_columns:
        return "it is part of the position, which is unknown until the page is built"
    may_copy = guess.values.drop_nulls().n_unique() > 1 and not _numbers_the_rows(guess)
    if shape.position is not None and may_copy and _copies_position(guess, shape) and not _marks_items(guess, shape):
        return (
            "it is a copy of the position, which is unknown until the page is built."
            " If it is the earlier stage's rank, name it with --upstream-rank"
        )
    return ""


def _measures_viewing(guess: Guess, shape: LogShape) -> bool:
    """By its name; or by a looser name, where the rows that it marks as unseen have next to no positives."""
    name = words(guess.name)
    if _MEASURES_VIEWING.fullmatch(name):
        return True
    if guess.kind != "number" or not _NAMES_VIEWABILITY.search(name):
        return False
    is_unseen = guess.values.fill_null(0).to_numpy() == 0
    due = shape.labels[0].mean() * is_unseen.sum()
    return bool(due >= _FEWEST_ROWS and shape.labels[0][is_unseen].sum() < due / 10)


def _bookkeeping(guess: Guess, shape: LogShape) -> str:
    name = words(guess.name)
    given = guess.values.drop_nulls()
    if re.fullmatch("(session|request|trace|impression|event)_?id", name):
        return "it names one visit, and will never come again"
    if shape.is_served and (name in _SERVED_COLUMNS or name.removeprefix("served_").startswith("p_")):
        return "the server logged it for monitoring, once the page was built"
    if name == "arm" or (name == "model" and guess.kind == "category" and given.str.contains("^[0-9a-f]{12}$").all()):
        return "it says which model served the page"
    is_folder = guess.name in shape.partition_keys
    is_period = guess.dated or bool(_NAMES_A_PERIOD.fullmatch(name))
    is_date = guess.dated or bool(named("time", [guess.name]))
    if (is_folder and is_period) or ((is_folder or is_date) and _follows_time(guess, shape)):
        return "it only tells the day, so every later day would lie outside its range"
    if is_time_of_pages(guess, shape.page, shape.user):
        return "it is another time of the page, so every later day would lie outside its range"
    return "it numbers the rows" if _numbers_the_rows(guess) else ""


def _numbers_the_rows(guess: Guess) -> bool:
    given = guess.values.drop_nulls()
    is_all_distinct = guess.kind == "number" and given.n_unique() == len(given) > 20
    return bool(is_all_distinct and np.ptp(given.to_numpy()) == len(given) - 1 and (given == given.round()).all())


def _separates(values: np.ndarray, positives: np.ndarray) -> bool:
    """Whether one threshold tells positives from negatives, but for a fiftieth of the rarer."""
    known = ~np.isnan(values)
    is_positive = positives[known]
    rarer = min(is_positive.sum(), (~is_positive).sum())
    if rarer < _FEWEST_ROWS:
        return False
    level = np.unique(values[known], return_inverse=True)[1]
    errors = np.bincount(level, is_positive).cumsum() + (~is_positive).sum() - np.bincount(level, ~is_positive).cumsum()
    return bool(min(errors.min(), len(is_positive) - errors.max()) <= rarer / 50)


def _follows_time(guess: Guess, shape: LogShape) -> bool:
    """In time order, no value comes back once another has begun."""
    if shape.time is None or re.search("hour|hr", words(guess.name)):
        return False
    ordered = guess.values.gather(shape.time.arg_sort()).drop_nulls()
    return 1 < len(ordered.rle()) <= 1.02 * ordered.n_unique()


def _marks_items(guess: Guess, shape: LogShape) -> bool:
    """Where ads have fixed slots, their mark follows the slot, and is still known before the page is built."""
    if guess.values.n_unique() > 3:
        return False
    slot_is_fixed = shape.position is not None and constant_within(shape.position, shape.item)
    follows_items = constant_within(guess.values, shape.item) and not slot_is_fixed
    return bool(_NAMES_AN_AD.search(words(guess.name))) or follows_items


def _copies_position(guess: Guess, shape: LogShape) -> bool:
    assert shape.position is not None
    if shape.page.n_unique() >= 5 and constant_within(guess.values, shape.position):
        return True
    if guess.kind != "number" or constant_within(guess.values, shape.page):
        return False
    rank = pl.DataFrame({"page": shape.page, "at": shape.position}).select(pl.col("at").rank().over("page")).to_series()
    is_shifted = any(constant_within(guess.values - slots, shape.page) for slots in (shape.position, rank))
    return is_shifted or bool(named("position", [guess.name]))


def as_history(guess: Guess, raw: pl.Series, shape: LogShape) -> Guess | None:
    """A list of item ids that belongs to the page. Small numbered tags overlap with numbered items too, but are few."""
    is_named = bool(NAMES_A_HISTORY.search(words(guess.name)))
    lists = guess.lists
    if guess.kind != "tags" and raw.dtype == pl.String and not guess.dated:
        lists = [next(split_joined(cell), [cell]) for cell in sampled_cells(raw) if cell not in shape.items]
        is_joined = sum(len(pieces) > (1 if is_named else 2) for pieces in lists) > len(lists) / 10
        lists = lists if is_joined and (guess.kind != "number" or is_named) else []
    ids = {text for cell in lists for text in cell}
    if not (shared := len(ids & shape.items)):
        return None
    if guess.kind != "tags":
        is_history = shared >= 0.3 * len(ids) and (is_named or constant_within(raw, shape.page))
    elif shape.page.is_duplicated().any() and not constant_within(guess.values, shape.page):
        is_history = shared >= 0.5 * len(ids) and is_named
    else:
        is_history = is_named or (shared >= 0.3 * len(ids) and len(ids) >= min(0.05 * len(shape.items), 200))
    return Guess(guess.name, "history", guess.values if guess.kind == "tags" else raw, lists) if is_history else None


def group_of(guess: Guess, shape: LogShape | None) -> str:
    """By what the column is constant within."""
    name = words(guess.name)
    if guess.kind in ("history", "vector"):
        return "behaviour" if guess.kind == "history" else "vectors"
    if shape and constant_within(guess.values, shape.page):
        firsts = shape.page.is_first_distinct()
        of_user = shape.user is not None and constant_within(guess.values.filter(firsts), shape.user.filter(firsts))
        if NAMES_A_QUERY.fullmatch(name) or (guess.kind == "text" and not of_user):
            return "query"
        return "user" if of_user or named("user", [name.partition("_")[0]]) else "context"
    if shape and guess.kind == "number" and _NAMES_A_SCORE.fullmatch(name):
        return "upstream"
    if guess.kind == "text":
        return "item_text"
    if shape is None or constant_within(guess.values, shape.item):
        return "item_statistics" if guess.kind == "number" else "item"
    return "cross"


def split_large(groups: dict[str, list[Guess]]) -> dict[str, list[Guess]]:
    """In a large group, columns that share their first word make a group of their own."""
    result: dict[str, list[Guess]] = {}
    for group, members in groups.items():
        stems = [re.split(r"[_\d]", words(guess.name))[0] for guess in members]
        common = {stem for stem, count in Counter(stems).most_common(4) if stem.isalpha() and 4 <= count < len(members)}
        for guess, stem in zip(members, stems, strict=True):
            has_own_group = stem in common and len(members) > _LARGE_GROUP
            result.setdefault(f"{group}_{stem}" if has_own_group else group, []).append(guess)
    return result
