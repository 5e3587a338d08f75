"""Which columns make good features, and in which group each belongs."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import polars as pl

from slaterank.logs.guess.roles import is_outcome, named
from slaterank.logs.guess.sample import Guess, words

_NAMES_A_HISTORY = re.compile("hist|clicked|viewed|seen|recent|bought|purchased|seq|last|prev|before")
_LARGE_GROUP = 12


@dataclass
class Shape:
    """What each sampled row of the log belongs to."""

    page: pl.Series
    item: pl.Series
    user: pl.Series | None
    position: pl.Series | None
    is_positive: np.ndarray  # any label
    items: set[str]


def constant_within(values: pl.Series, key: pl.Series) -> bool:
    """For nearly all keys that come more than once."""
    groups = pl.DataFrame({"key": key, "value": values}).group_by("key").agg(pl.len(), pl.col("value").n_unique())
    repeated = groups.filter(pl.col("len") > 1)["value"]
    return len(repeated) > 0 and (repeated > 1).sum() <= 0.02 * len(repeated)


def follows_outcome(guess: Guess, shape: Shape) -> bool:
    """It has one value wherever nothing is_positive, and others too often for chance where something did."""
    rows = pl.DataFrame({"page": shape.page, "value": guess.values, "is_positive": shape.is_positive})
    pages = rows.group_by("page").agg(pl.col("value").first(), pl.col("is_positive").any())
    for units in (rows, pages) if constant_within(guess.values, shape.page) else (rows,):
        idle = units.filter(~pl.col("is_positive"))["value"]
        if not len(idle):
            continue
        others = units.filter(units["value"].ne_missing(idle.mode().head(1)))["is_positive"]
        strays, share = len(others) - others.sum(), len(idle) / len(units)
        if strays <= 0.01 * len(others) * share and (1 - share) ** len(others) < 1e-3 and len(idle) >= 10:
            return True
    return False


def reason_to_drop(guess: Guess, shape: Shape | None, whole: bool) -> str:
    """`shape` is None for a column of the catalogue."""
    given = guess.values.drop_nulls()
    distinct = given.n_unique()
    if guess.kind is None:
        return guess.problem
    if not len(given):
        return "it is empty" if whole else "it is empty in the rows sampled"
    if whole and guess.values.n_unique() == 1:
        return "it has the same value in every row"
    if shape and follows_outcome(guess, shape):
        return "it is filled only after the outcome, so it is unknown when a page is built and would leak the label"
    if shape and is_outcome(guess):
        return "its name says that it is an outcome. Make it a --label, or add it to a group if it is known beforehand"
    if shape and re.fullmatch("(session|request|trace|impression|event)_?id", words(guess.name)):
        return "it names one visit, and will never come again"
    counts = guess.kind == "number" and distinct == len(given) > 20 and np.ptp(given.to_numpy()) == distinct - 1
    if shape and counts and (given == given.round()).all():
        return "it numbers the rows"
    if shape and shape.position is not None and distinct > 1 and _copies_position(guess, shape):
        return "it is a copy of the position, which is unknown until the page is built"
    if guess.kind != "category":
        return ""
    if (given.str.count_matches(r"\s") >= 3).sum() > len(given) / 2 and distinct > min(100, len(given) / 2):
        return "it is free text. Give it as a pretrained vector or as tags"
    units = shape.page.filter(guess.values.is_not_null()).n_unique() if shape else 0
    if len(given) > 20 and distinct > 0.9 * len(given):
        return f"nearly every {'row' if shape else 'item'} has its own value, from which nothing can be learned"
    if shape and units > 20 and distinct > 0.9 * units and constant_within(guess.values, shape.page):
        return "nearly every page has its own value, from which nothing can be learned"
    return ""


def _copies_position(guess: Guess, shape: Shape) -> bool:
    assert shape.position is not None
    if shape.page.n_unique() >= 5 and constant_within(guess.values, shape.position):
        return True
    if guess.kind != "number" or constant_within(guess.values, shape.page):
        return False
    rank = pl.DataFrame({"page": shape.page, "at": shape.position}).select(pl.col("at").rank().over("page")).to_series()
    shifted = any(constant_within(guess.values - slots, shape.page) for slots in (shape.position, rank))
    return shifted or bool(named("position", [guess.name]))


def is_history(guess: Guess, shape: Shape) -> bool:
    """A list of item ids that belongs to the page. Small numbered tags overlap with numbered items too, but are few."""
    ids = {text for cell in guess.lists for text in cell}
    if guess.kind != "tags" or not (shared := len(ids & shape.items)):
        return False
    if shape.page.is_duplicated().any() and not constant_within(guess.values, shape.page):
        return shared >= 0.5 * len(ids) and bool(_NAMES_A_HISTORY.search(words(guess.name)))
    many = len(ids) >= min(0.05 * len(shape.items), 200)
    return (shared >= 0.3 * len(ids) and many) or bool(_NAMES_A_HISTORY.search(words(guess.name)))


def group_of(guess: Guess, shape: Shape | None) -> str:
    """By what the column is constant within."""
    if guess.kind in ("history", "vector"):
        return "behaviour" if guess.kind == "history" else "vectors"
    if shape and constant_within(guess.values, shape.page):
        firsts = shape.page.is_first_distinct()
        of_user = shape.user is not None and constant_within(guess.values.filter(firsts), shape.user.filter(firsts))
        return "user" if of_user or named("user", [words(guess.name).partition("_")[0]]) else "context"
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
            result.setdefault(
                f"{group}_{stem}" if stem in common and len(members) > _LARGE_GROUP else group, []
            ).append(guess)
    return result
