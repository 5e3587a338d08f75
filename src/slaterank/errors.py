"""The errors that users see."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class SlaterankError(ValueError):
    """A mistake that the user can fix. The message says where it is and how."""


class ConfigError(SlaterankError):
    """A config or an argument that cannot be used."""


class DataError(SlaterankError):
    """A log, catalogue or request that cannot be read as declared."""


class NoFiles(DataError):
    """A source that holds no data file."""


class ModelError(SlaterankError):
    """A model folder that cannot be read or written."""


class TrainingError(SlaterankError):
    """A run that had to stop."""


class Interrupted(TrainingError):
    """A run that was asked to stop, and left a checkpoint."""


class StoreUnavailable(SlaterankError):
    """A store that is down or slow, which may pass."""


class BadValue(Exception):
    """Says what is wrong with one value and how to fix it. Its catcher adds where the value stands."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name closest to `name`, or else lists some."""
    names = {known.casefold(): known for known in valid}
    if close := get_close_matches(name.casefold()[:200], names, n=1):
        return f"Did you mean '{names[close[0]]}'?"
    listed = ", ".join(known[:60] for known in list(names.values())[:20])
    return f"The valid names are: {listed}{', ...' if len(names) > 20 else ''}."


def shown(value: object) -> str:
    """A user's value, cut short enough to quote."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def printable(text: str) -> str:
    """For a terminal: control codes in a user's text are spelled out, so that they stay text."""
    return _CONTROL.sub(lambda code: repr(code[0])[1:-1], text)
