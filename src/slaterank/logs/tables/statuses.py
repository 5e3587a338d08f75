"""Which rows of an order table are sales, by its status, its event name or its flags."""

import re
from collections import Counter

import polars as pl

from slaterank.io.cast import id_column
from slaterank.io.formats.raw import find_name, fold
from slaterank.io.notation import MISSING_WORDS
from slaterank.logs.guess.sample import words

SALE = "sale"
REFUND = "refund"  # the row pays an earlier one back
RETURNED = "returned"  # the order's state: it was bought, and paid back
CANCELLED = "cancelled"  # it voids the earlier rows of its line too
NO_SALE = "no sale"
UNKNOWN = "unknown"
_GRAVEST_FIRST = (NO_SALE, CANCELLED, REFUND, RETURNED, UNKNOWN, SALE)

_MEANINGS = {
    REFUND: r"refund|return|chargeback|credit_?(note|memo)",
    RETURNED: r"(fully_)?(refunded|returned)|charged_back",
    CANCELLED: r"cancel(l?ed|lation)?|void(ed)?|revoked|deleted|trash",
    NO_SALE: r"fail(ed|ure)?|declined|denied|rejected|expired|abandoned|draft|test|fraud(ulent)?|error",
    SALE: (
        r"purchased?|order(ed)?|sale|sold|buy|bought|transaction|booked|booking|paid|complete(d)?|closed|done|ok"
        r"|success(ful)?|succeeded|confirmed|approved|accepted|authori[sz]ed|captured|settled|invoiced|placed|created"
        r"|new|open|active|pending|processing|processed|on_hold|holded|packed|dispatched|in_transit|delivered"
        r"|preparing|in_progress|received|(awaiting|ready_for|out_for)_(shipment|fulfil?lment|pickup|delivery)"
        r"|(un|partially_)?(shipped|fulfilled)|partial|partially_(refunded|returned|paid)"
    ),
}
_AFFIXES = re.compile(r"^(wc|order|payment|checkout|ecommerce|item)_|_(order|by_\w+)$")
_NAMES_A_STATUS = re.compile(
    r"((order|line|item|financial|payment|transaction|fulfil?lment|booking)_)?status"
    r"|(order|payment)_state|event(_name|_type)?|transaction_type"
)
_MAY_NAME_A_STATUS = re.compile(r"state|type|kind|action|(order|line|row|record)_type")  # or a US state, or a product's
_NAMES_A_FLAG = re.compile(r"(?:is_|was_)?(cancel+ed|refund(?:ed)?|return(?:ed)?|test|fraud|voided)(?:_(?:at|flag))?")
_UNSET = {*MISSING_WORDS, "0", "false", "no", "n", "f"}


class Statuses:
    """`where` is the config's: it lists the values that count, and so settles its columns."""

    def __init__(self, label: str, names: list[str], where: dict[str, list[str]] | None, are_orders: bool) -> None:
        self._label = label
        listed = where or {}
        self._counted = {find_name(name, names) or name: set(map(fold, values)) for name, values in listed.items()}
        patterns = (_NAMES_A_STATUS, _MAY_NAME_A_STATUS, _NAMES_A_FLAG) if are_orders else ()
        found = [name for name in names if any(pattern.fullmatch(words(name)) for pattern in patterns)]
        self.columns = [id_column(name, optional=True) for name in dict.fromkeys([*self._counted, *found])]
        self._values: dict[str, Counter[str]] = {column.name: Counter() for column in self.columns}

    def of(self, typed: pl.DataFrame) -> pl.Series:
        """Each row's meaning. Among several columns, the gravest wins."""
        gravest = pl.repeat(_GRAVEST_FIRST.index(SALE), len(typed), eager=True)
        for column in self.columns:
            values = typed[column.key].fill_null("")
            counts = dict(values.alias("value").value_counts().iter_rows())
            self._values[column.name].update(counts if _NAMES_A_STATUS.fullmatch(words(column.name)) else {})
            gravity = {value: _GRAVEST_FIRST.index(self._meaning(column.name, value)) for value in counts}
            gravest = pl.select(pl.min_horizontal(gravest, values.replace_strict(gravity))).to_series()
        return pl.Series(_GRAVEST_FIRST).gather(gravest)

    def as_written(self, typed: pl.DataFrame) -> pl.Series | None:
        keys = [column.key for column in self.columns if _NAMES_A_STATUS.fullmatch(words(column.name))]
        return typed.select(pl.concat_str(keys, separator=" ", ignore_nulls=True)).to_series() if keys else None

    def doubt(self, trusts_one_value: bool = True) -> str | None:
        """Of the rows read so far. A column with one value throughout sets no row apart."""
        for name, counts in self._values.items():
            unknown = [value for value in counts if self._meaning(name, value) == UNKNOWN]
            if unknown and (len(counts) > 1 or not trusts_one_value):
                listed = ", ".join(f"{value[:40] or '(empty)'} {count:,}" for value, count in counts.most_common(8))
                return (
                    f"column '{name}': it is not clear whether '{unknown[0][:40]}' is a sale. Its rows: {listed}."
                    f" List the values that count in the config, as events.{self._label}.where: {{{name}: [...]}}."
                )
        return None

    def _meaning(self, name: str, value: str) -> str:
        word = words(value)
        if flag := _NAMES_A_FLAG.fullmatch(words(name)):
            meaning = SALE if value.lower() in _UNSET else _usual_meaning(flag[1])
        else:
            meaning = SALE if value.lower() in MISSING_WORDS or word == words(self._label) else _usual_meaning(word)
        if name in self._counted:
            if meaning in (REFUND, RETURNED) or fold(value) in self._counted[name]:
                return meaning if meaning in (REFUND, RETURNED) else SALE
            return CANCELLED if meaning == CANCELLED else NO_SALE
        return SALE if meaning == UNKNOWN and not _NAMES_A_STATUS.fullmatch(words(name)) else meaning


def _usual_meaning(word: str) -> str:
    stem = _AFFIXES.sub("", word)
    return next((meaning for meaning, pattern in _MEANINGS.items() if re.fullmatch(pattern, stem)), UNKNOWN)
