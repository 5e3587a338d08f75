"""Warnings where a feature has moved far from what training saw."""

from slaterank.features.encoder import DataIssues
from slaterank.features.kinds.number import Number
from slaterank.model.ranker import Ranker

_FAR = 0.2  # of the rows


def drift_findings(ranker: Ranker, issues: DataIssues, rows: int) -> list[str]:
    found = []
    for what, rates in (("missing", ranker.record.missing_rates), ("unknown", ranker.record.unknown_rates)):
        for name, before in rates.items():
            now = issues[what, name] / rows
            if abs(now - before) > _FAR:
                found.append(
                    f"'{name}' has drifted: it is {what} in {now:.0%} of the rows, against {before:.0%} in training."
                )
    for name, feature in ranker.encoder.features.declared.items():
        if isinstance(feature, Number) and issues["outside", name] > _FAR * rows:
            found.append(
                f"'{name}' has drifted: {issues['outside', name] / rows:.0%} of the rows lie outside its"
                f" training range, {feature.knots[0]:.6g} to {feature.knots[-1]:.6g}."
            )
    return found
