"""Which column is the page, the item, a label and so on: by the names that logs commonly use."""

import re
from collections.abc import Iterable, Sequence

import polars as pl

from slaterank.errors import ConfigError, nearest
from slaterank.io.cast import find_name
from slaterank.logs.guess.sample import Guess, Sample, words

_ID = "_?(id|key|no|num|number|uuid|code)"
_PAGES = (
    "page|page_?view|pv|request|req|ranking|slate|list|srch|search|serp|impression|query|q|group|session|view|visit"
)
_ITEMS = (
    "item|product|sku|goods|listing|prop|property|hotel|offer|article|doc|document|movie|video|ad|candidate|content"
)
_USERS = "user|u|customer|visitor|shopper|member|buyer|client|account"
NAMES = {  # in order of preference
    "page": [*(stem + _ID for stem in _PAGES.split("|")), "page|request|slate|search|session|query|group"],
    "item": [
        *(stem + _ID for stem in _ITEMS.split("|")),
        "item|sku|product|asin|article|listing|offer|doc",
        r"\w+_(sku|asin)",
    ],
    "position": [
        "(position|pos|slot)(_(index|idx|no|number))?",
        "(shown|display|displayed|item|list|page|result)_(position|pos|slot|rank)",
        "rank",
    ],
    "user": [*(stem + _ID for stem in _USERS.split("|")), "user|customer|visitor|shopper|buyer"],
    "time": [
        "time|timestamp|ts|date_?time",
        "(event|request|search|impression|view|log|page|shown|served|seen|logged|viewed)_(time|timestamp|ts|date|at)",
        "date|dt|ds|day",
    ],
    "price": ["price", "(item|unit|sale|selling|current|final|offer|product)_price|price_[a-z]{3}|price_cents"],
    "weight": ["(sample|sampling|row|importance)_weight"],
}
_FUNNEL = [
    "click(s|ed)?|clk|tap(s|ped)?",
    "(add(ed)?_?(to_?)?)?(cart|basket)(s|ed)?|atc",
    "order(s|ed)?|purchase[sd]?|buy|bought|book(ing|ings|ed)?|conver(sion|sions|ted)|sale|sold",
]
_ANY_LABEL = "label|target|y|relevance|relevant|rel|outcome|liked?"


def named(role: str, names: Iterable[str]) -> list[str]:
    names = list(names)
    return [name for pattern in NAMES[role] for name in names if re.fullmatch(pattern, words(name))]


def spelled(name: str, flag: str, columns: Sequence[str]) -> str:
    if not (found := find_name(name, columns)):
        raise ConfigError(f"--{flag} {name}: there is no such column. {nearest(name, columns)}")
    return found


def find_labels(log: Sample, taken: Iterable[str]) -> list[str]:
    """In funnel order."""
    counts = [name for name, guess in log.columns.items() if name not in taken and _could_be_label(guess)]

    values = {name: log.columns[name].values for name in counts}
    rare = [name for name in counts if values[name].max() == 1 or 2 * (values[name] > 0).sum() < len(values[name])]
    funnel = [found[0] for stem in _FUNNEL if (found := [name for name in rare if _is_named(stem, name)])]
    if labels := funnel or [name for name in counts if _is_named(_ANY_LABEL, name)][:1]:
        return labels
    hint = f" These could be one: {', '.join(counts[:10])}." if counts else ""
    raise ConfigError(
        f"No label column was recognised. Name each with --label, such as click before order."
        f" The log needs the rows where nothing is_positive too.{hint}"
    )


def is_outcome(guess: Guess) -> bool:
    return _is_named("|".join(_FUNNEL), guess.name) and _could_be_label(guess) and guess.values.max() == 1


def counts_slots(guess: Guess, pages: pl.Series) -> bool:
    """On every page it runs 0, 1, 2 and so on, or from 1."""
    if guess.kind != "number" or guess.values.null_count() or pages.n_unique() * 2 > len(pages):
        return False
    frame = pl.DataFrame({"page": pages, "at": guess.values})
    offsets = frame.select(pl.col("at") - pl.col("at").rank("ordinal").over("page")).to_series()
    return max((offsets == -1).sum(), (offsets == 0).sum()) >= 0.98 * len(offsets)


def _is_named(stem: str, name: str) -> bool:
    return bool(re.fullmatch(f"((is|has|was|did|label)_)?({stem})(_(bool|flag|label|ind))?", words(name)))


def fits(role: str, guess: Guess) -> bool:
    if role in ("page", "item", "user"):
        return guess.kind in ("category", "number")
    if role == "time" and guess.kind == "number" and not guess.dated and guess.values.is_between(1e5, 1e7).any():
        return False  # neither day numbers nor Unix time
    return guess.kind == "number" and (role == "price" or bool(guess.problem) or not guess.values.null_count())


def _could_be_label(guess: Guess) -> bool:
    numbers = guess.values.drop_nulls()
    return (
        guess.kind == "number" and (numbers == numbers.round()).all() and (numbers == 0).any() and (numbers > 0).any()
    )
