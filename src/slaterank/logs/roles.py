"""The columns that have a role in a log, and how each is read."""

import re
import unicodedata
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from slaterank.config import Config
from slaterank.io import cells
from slaterank.io.cast import (
    ID_LIST,
    convert_cells,
    id_column,
    label_column,
    names_ids,
    number_column,
    plain_cells,
    raw_column,
    time_column,
)
from slaterank.io.columns import Column, StandIn
from slaterank.io.notation import Notation

# Columns of a served log.
ARM = "arm"
SHUFFLED = "shuffled"
UPSTREAM_RANK = "upstream_rank"
SHUFFLE_CHANCE = "shuffle_chance"
SHUFFLE_SET = "shuffle_set"  # the first slot of the answer that a row was in

_DECIMAL = re.compile(r"-?\d+\.\d+")
_TRUTH_VALUES = {"true": "1", "yes": "1", "t": "1", "false": "0", "no": "0", "f": "0"}
_FLOAT32_CHARACTERS = 10  # a number that is written with no more was not widened from one


def page_column(config: Config) -> Column:
    return id_column(config.columns.page, filled=True)


def item_column(config: Config) -> Column:
    return id_column(config.columns.item, filled=True)


def echo_columns(config: Config) -> list[Column]:
    """The page and item ids as they came in, to be handed back."""
    return [raw_column(config.columns.page), raw_column(config.columns.item)]


def position_columns(config: Config) -> list[Column]:
    return [number_column(config.columns.position)] if config.columns.position else []


def upstream_rank_column(config: Config, column: Column) -> Column:
    """A log from before the launch has neither of a served log's two columns. It is in the live ranker's order."""
    position = config.columns.position
    if column.name != UPSTREAM_RANK or not position:
        return column
    return replace(column, stand_in=StandIn(position, unless=config.columns.shuffled or SHUFFLED))


def time_columns(config: Config) -> list[Column]:
    return [time_column(config.columns.time, filled=True)] if config.columns.time else []


def outcome_columns(config: Config) -> list[Column]:
    """What training and evaluation read besides the features. Earlier days may lack all but the labels."""
    roles = config.columns
    outcomes = filter(None, (*config.labels, roles.weight))
    columns = [label_column(name, is_graded=min(config.gains.get(name, [0])) > 0) for name in outcomes]
    ids = [roles.user, roles.visitor]
    numbers = [roles.shuffled, roles.upstream_rank, roles.revenue]
    if roles.shuffled:
        ids.append(ARM)
        numbers += [SHUFFLE_CHANCE, SHUFFLE_SET]
    columns += [id_column(name, optional=True) for name in ids if name]
    return columns + [number_column(name, optional=True) for name in numbers if name]


def rule_column(config: Config, name: str) -> Column:
    """Any column as the list of values that rules compare. The cell of a category is never split."""
    feature = config.features.get(name)
    is_single = name == config.columns.item or (feature is not None and feature.kind in ("category", "text"))
    cast = partial(_rule_lists, is_id=holds_ids(config, name))
    return Column("rule", name, cast, size=1 if is_single else None, may_be_number=feature is None)


def holds_ids(config: Config, name: str) -> bool:
    roles = config.columns
    return name in (roles.item, roles.user, roles.page, roles.product, roles.visitor) or names_ids(name)


def rule_value(value: Any, is_id: bool = False) -> str | None:
    """One spelling for each value, so that `false`, 0 and "no" agree, and so do 9.5 and "9.50", or `DE` and `de`.

    An id matches only exactly.
    """
    text = cells.to_id(value) if not isinstance(value, float) or abs(value) < 2**53 else repr(value)
    if text is None or is_id:
        return text
    if _DECIMAL.fullmatch(text):
        return _shortest(float(text))
    text = unicodedata.normalize("NFC", text).casefold()
    return _TRUTH_VALUES.get(text, text)


def rule_values(cell: Any, is_single: bool, is_id: bool = False) -> list[str] | None:
    entries = [cell] if is_single else cells.split_list(cell)
    values = [text for entry in entries or () if (text := rule_value(entry, is_id)) is not None]
    return values if values or (entries == [] and not is_single) else None


def _shortest(number: float) -> str:
    """A Float32 column holds 4.1 as 4.0999999, which is 4.1 to its owner."""
    text = repr(number)
    is_widened = len(text) > _FLOAT32_CHARACTERS and abs(number) < 2**24 and float(np.float32(number)) == number
    return repr(float(str(np.float32(number)))) if is_widened else text


def _rule_lists(series: pl.Series, column: Column, notation: Notation, is_id: bool) -> pl.Series:
    series = series if is_id else plain_cells(series, column, notation)
    return convert_cells(series, lambda cell: rule_values(cell, column.size == 1, is_id), ID_LIST)
