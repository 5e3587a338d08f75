"""Variants of a model, each trained with several seeds, compared in pairs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from slaterank.corrections.resampling import DRAWS
from slaterank.evaluation.scorecard import Draws
from slaterank.evaluation.sums import interval

LOWER_IS_BETTER = ("logloss",)


@dataclass
class Variant:
    name: str
    against: str | None
    seeds: list[Draws]
    parameters: int
    milliseconds: float  # to rank one page


def compare(variants: list[Variant]) -> list[dict[str, Any]]:
    """One row per variant, label and metric. An interval covers both the draw of users and the luck of the seeds."""
    by_name = {variant.name: variant for variant in variants}
    rows = []
    for variant in variants:
        for key in variant.seeds[0]:
            label, metric, _ = key
            noise = _seed_noise([[seed[key][0] for seed in each.seeds] for each in variants])
            seed_mean = np.mean([seed[key] for seed in variant.seeds], axis=0)
            row: dict[str, Any] = {
                "variant": variant.name,
                "against": variant.against,
                "label": label,
                "metric": metric,
            }
            row |= dict(zip(("value", "low", "high"), interval(seed_mean + noise), strict=True))
            rival = by_name.get(variant.against or "")
            other = np.mean([seed[key] for seed in rival.seeds], axis=0) if rival else np.nan
            difference = interval(seed_mean - other + np.sqrt(2) * noise)
            row |= dict(zip(("diff", "diff_low", "diff_high"), difference, strict=True))
            rows.append(row | {"verdict": verdict(row), "parameters": variant.parameters, "ms": variant.milliseconds})
    return rows


def verdict(row: dict[str, Any]) -> str:
    if row.get("diff") is None or row["diff_low"] is None or row["metric"] == "calibration":
        return ""
    if row["diff_low"] <= 0 <= row["diff_high"]:
        return "within noise"
    return "better" if (row["diff"] > 0) != (row["metric"] in LOWER_IS_BETTER) else "worse"


def _seed_noise(values: list[list[float]]) -> np.ndarray:
    """Draws of the error in a mean over seeds: Student's t, with the variance pooled over the variants."""
    seeds = len(values[0])
    if seeds < 2:
        return np.zeros(1 + DRAWS)
    error = np.sqrt(np.var(values, axis=1, ddof=1).mean() / seeds)
    return np.append(0, error * np.random.default_rng(1).standard_t(len(values) * (seeds - 1), DRAWS))
