"""Warnings where a feature has moved far from what training saw."""

from collections import Counter

from slaterank.features.encoder import DataIssues
from slaterank.features.kinds.number import Number
from slaterank.logs.pages import Pages
from slaterank.model.ranker import Ranker

_FAR = 0.2  # of the rows


class Drift:
    def __init__(self, ranker: Ranker) -> None:
        self._record = ranker.record
        numbers = (feature for feature in ranker.encoder.features.declared.values() if isinstance(feature, Number))
        self._ranges = {
            feature.name: (feature.knots[0], feature.knots[-1]) for feature in numbers if len(feature.knots)
        }
        self._outside: Counter[str] = Counter()

    def add(self, pages: Pages) -> None:
        for name, (low, high) in self._ranges.items():
            values = pages.numbers(name)
            self._outside[name] += int(((values < low) | (values > high)).sum())

    def findings(self, issues: DataIssues, rows: int) -> list[str]:
        found = []
        for what, rates in (("missing", self._record.missing_rates), ("unknown", self._record.unknown_rates)):
            for name, before in rates.items():
                if abs((now := issues[what, name] / rows) - before) > _FAR:
                    found.append(
                        f"'{name}' has drifted: it is {what} in {now:.0%} of the rows,"
                        f" against {before:.0%} in training."
                    )
        for name, count in self._outside.items():
            if count > _FAR * rows:
                low, high = self._ranges[name]
                found.append(
                    f"'{name}' has drifted: {count / rows:.0%} of the rows lie outside its training range,"
                    f" {low:.6g} to {high:.6g}."
                )
        return found
