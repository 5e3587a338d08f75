"""Whether a new catalogue is far off the current one, in the columns that the live version reads."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from slaterank.io.formats.raw import find_name
from slaterank.model.ranker import Ranker

_FEWEST_ITEMS = 6  # that a fault must affect, unless they are half of the catalogue
_BLANKED_SHARE = 0.2
_RESCALED_SHARE = 0.2
_RENAMED_SHARE = 0.5
_MONEY_FACTOR = 4  # beyond any sale
_NUMBER_FACTOR = 20  # a stock or a count of sales may well move by less


def catalogue_problem(current: pl.DataFrame | None, new: pl.DataFrame, live: Ranker) -> str | None:
    return None if current is None else " ".join(list(_findings(current, new, live))[:3]) or None


def _findings(current: pl.DataFrame, new: pl.DataFrame, live: Ranker) -> Iterator[str]:
    config = live.config
    fewest = min(_FEWEST_ITEMS, len(current) / 2)
    new_ids, current_ids = (table.to_series().to_frame("id") for table in (new, current))
    current_rows = new_ids.join(current_ids.with_row_index(), "id", "left", maintain_order="left")["index"]
    for name in dict.fromkeys([*config.money.values(), *config.features]):
        old_name, new_name = (find_name(name, table.columns[1:]) for table in (current, new))
        if not (old_name and new_name):
            continue
        values = new[new_name]
        before = current[old_name].gather(current_rows)
        blanks = _is_blank(values).sum()
        blank_share = _is_blank(current[old_name]).to_numpy().mean()
        usual_blanks = np.where(current_rows.is_null(), blank_share, _is_blank(before)).sum()
        if blanks - usual_blanks >= max(fewest, _BLANKED_SHARE * len(new)):
            yield f"'{name}' is blank for {blanks:,} of {len(new):,} items, against {usual_blanks:,.0f} before."
        elif values.dtype.is_numeric() and before.dtype.is_numeric():
            yield from _rescaled(name, before, values, name in config.money.values(), fewest)
        elif name in config.features and config.features[name].kind in ("category", "tags"):
            yield from _renamed(name, current[old_name], values.filter(~_is_blank(before)), fewest)


def _rescaled(name: str, before: pl.Series, values: pl.Series, is_money: bool, fewest: float) -> Iterator[str]:
    ratios = (values.abs() / before.abs()).to_numpy()
    ratios = ratios[np.isfinite(ratios) & (ratios > 0)]
    factor, share = (_MONEY_FACTOR, _RESCALED_SHARE) if is_money else (_NUMBER_FACTOR, _RENAMED_SHARE)
    for moved in (ratios[ratios > factor], ratios[ratios < 1 / factor]):
        if len(moved) >= max(fewest, share * len(ratios)):
            yield f"'{name}' is {np.median(moved):,.3g} times what it was, for {len(moved):,} of {len(ratios):,} items."


def _renamed(name: str, all_before: pl.Series, of_known_items: pl.Series, fewest: float) -> Iterator[str]:
    def entries(series: pl.Series) -> pl.Series:
        return (series.explode() if series.dtype == pl.List else series).drop_nulls().cast(pl.String)

    now = entries(of_known_items)
    unheard_of = now.filter(~now.is_in(entries(all_before).unique().implode()))
    if len(unheard_of) >= max(fewest, _RENAMED_SHARE * len(now)):
        share = len(unheard_of) / len(now)
        yield f"{share:.0%} of the known items' values of '{name}' are new, such as '{unheard_of[0]}'."


def _is_blank(values: pl.Series) -> pl.Series:
    return (values.list.len() == 0).fill_null(True) if values.dtype == pl.List else values.is_null()
