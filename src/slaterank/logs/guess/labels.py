"""Which columns are labels, and which labels are graded."""

import re
from collections.abc import Iterable

import numpy as np

from slaterank.errors import ConfigError, DataError, shown
from slaterank.logs.guess.sample import Guess, Sample, words

_FUNNEL = [
    "click(s|ed)?|clk|tap(s|ped)?",
    "(add(ed)?_?(to_?)?)?(cart|basket)(s|ed)?|atc",
    "order(s|ed)?|purchase[sd]?|buy|bought|book(ing|ings|ed)?|conver(sion|sions|ted)|sale|sold",
]
_ANY_LABEL = "label|target|y|relevance|relevant|rel|grade|judge?ment|outcome|liked?"
_NAMES_A_GRADE = re.compile(
    r"(^|_)(label|target|y|rel|relevance|relevancy|grade|judge?ment|rating|stars?|score|level)(_|$)"
)
_NAMES_A_COUNT = re.compile(r"(^|_)(count|cnt|num|n|qty|quantity|times|total)(_|$)")
_MOST_EXPONENTIAL = 5  # the span of grades up to which gains are the usual 2 ** grade - 1
_STEPS = 8  # of gains, for a label with many values
_LISTED_WORDS = 10


def find_labels(log: Sample, taken: Iterable[str]) -> list[str]:
    """In funnel order."""
    free = {name: guess for name, guess in log.columns.items() if name not in taken and guess.kind == "number"}
    counts = [name for name, guess in free.items() if _is_count(guess)]
    values = {name: free[name].values for name in counts}
    rare = [name for name, series in values.items() if series.max() == 1 or 2 * (series > 0).sum() < len(series)]
    funnel = [found[0] for stem in _FUNNEL if (found := [name for name in rare if _is_named(stem, name)])]
    others = [name for name in (*counts, *free) if _is_named(_ANY_LABEL, name)]
    if labels := funnel or others[:1]:
        return labels
    for name in (name for name in log.columns if name not in taken and _is_named(_ANY_LABEL, name)):
        check_label(log.columns[name], is_graded=False)
    hint = f" These could be one: {', '.join(counts[:10])}." if counts else ""
    raise ConfigError(
        f"No label column was recognised. Name each with --label, such as click before order."
        f" The log needs the rows where nothing happened too. `slaterank join` adds labels from event files.{hint}"
    )


def check_label(guess: Guess, is_graded: bool) -> None:
    """Refuse what training would."""
    if guess.kind in ("category", "text"):
        values = guess.values.drop_nulls().unique(maintain_order=True)
        if not values.str.contains(r"^\d+$").all():
            listed = ", ".join(map(shown, values.head(_LISTED_WORDS)))
            raise DataError(
                f"The label '{guess.name}' holds words: {listed}. Write them as numbers, with 0 for the worst."
            )
    if guess.kind == "number" and not is_graded and (guess.values < 0).any():
        raise DataError(f"The label '{guess.name}' has the negative value {guess.values.min()!r}. Use 0 or more.")


def names_a_label(name: str) -> bool:
    return _is_named("|".join([*_FUNNEL, _ANY_LABEL, "labels|grades"]), name)


def is_outcome(guess: Guess) -> bool:
    return _is_named("|".join(_FUNNEL), guess.name) and _is_count(guess) and guess.values.max() == 1


def guess_gains(guess: Guess) -> dict[float, float] | None:
    """For grades, star ratings and fractions, whose lowest value gains 0. Counts and binary labels have none."""
    if guess.kind != "number":
        return None
    values = guess.values.drop_nulls().to_numpy().clip(0)  # a negative grade, as for junk, gains nothing
    grades = np.unique(values)
    name = words(guess.name)
    is_count = _is_named("|".join(_FUNNEL), guess.name) or _NAMES_A_COUNT.search(name)
    is_graded = _NAMES_A_GRADE.search(name) or (len(grades) and (grades[0] > 0 or grades[-1] <= 1))
    if is_count or not is_graded or len(grades) < (3 if 0 in grades else 2):
        return None
    if len(grades) > 2 * _MOST_EXPONENTIAL + 1:
        steps = np.quantile(values[values > grades[0]], np.arange(_STEPS) / _STEPS, method="lower")
        grades = np.unique(np.append(grades[0], steps))
    above_lowest = grades[1:] - grades[0]
    gains = 2**above_lowest - 1 if 1 < above_lowest[-1] <= _MOST_EXPONENTIAL else above_lowest
    return {grade: float(f"{gain:.3g}") for grade, gain in zip(grades[1:].tolist(), gains, strict=True)}


def _is_named(stem: str, name: str) -> bool:
    return bool(re.fullmatch(f"((is|has|was|did|label)_)?({stem})(_(bool|flag|label|ind))?", words(name)))


def _is_count(guess: Guess) -> bool:
    numbers = guess.values.drop_nulls()
    are_whole = guess.kind == "number" and (numbers == numbers.round()).all()
    return are_whole and (numbers == 0).any() and (numbers > 0).any()
