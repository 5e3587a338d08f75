"""Prices in several currencies, which no sum and no comparison can use."""

import re
from collections.abc import Iterable

import numpy as np
import polars as pl

from slaterank.logs.guess.sample import words

_NAMES_A_CURRENCY = re.compile(r"(\w+_)?(currency|curr|ccy)(_(code|id|iso))?")
_FEWEST_ROWS = 10  # of a currency, for its median to count
_OTHER_SCALE = 1.5  # between the currencies' median prices. Converted prices differ less between countries


def currency_column(names: Iterable[str]) -> str | None:
    return next((name for name in names if _NAMES_A_CURRENCY.fullmatch(words(name))), None)


def currency_warning(name: str, currencies: pl.Series, price_name: str, prices: pl.Series) -> str | None:
    rows = pl.DataFrame({"currency": currencies, "price": prices}).drop_nulls().filter(pl.col("price") > 0)
    medians = rows.group_by("currency").agg(pl.col("price").median(), pl.len()).filter(pl.col("len") >= _FEWEST_ROWS)
    if len(medians) < 2 or np.ptp(np.log(medians["price"].to_numpy())) < np.log(_OTHER_SCALE):
        return None
    (low, low_price, _), *_, (high, high_price, _) = medians.sort("price").rows()
    return (
        f"The scale of '{price_name}' follows '{name}': its median is {low_price:,.6g} in {low}, and {high_price:,.6g}"
        f" in {high}. Money is summed as it stands, so convert prices and amounts to one currency first,"
        " in the log and in requests alike."
    )
