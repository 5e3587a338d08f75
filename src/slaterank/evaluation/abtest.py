"""The read-out of an A/B test, over tea-tasting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import polars as pl

from slaterank import limits
from slaterank.config import Csv
from slaterank.errors import ConfigError, DataError, nearest
from slaterank.io.cast import read_typed
from slaterank.io.files import Source, describe
from slaterank.io.schema import Column
from slaterank.io.values import to_id

_SAMPLE_RATIO_P, _AA_P = 0.001, 0.05


@dataclass
class Design:
    unit: str
    bucket: str
    control: Sequence[str]
    treatment: Sequence[str]
    metrics: Sequence[str]
    before: dict[str, str] = field(default_factory=dict)  # metric: the column with its value before the test
    by: str | None = None


@dataclass
class ReadOut:
    rows: list[dict[str, Any]]
    checks: list[tuple[bool, str]]  # passed, and what was found


def abtest(source: Source, design: Design) -> ReadOut:
    """Rows may be per unit or per unit and day. A unit's metrics are summed, and an empty one is 0."""
    tt = _tea_tasting()
    table = _read(source, design)
    units = _per_unit(table, design)
    parts = {"all": units}
    if design.by:
        parts |= {
            name: _per_unit(part, design) for (name,), part in sorted(table.partition_by("slice", as_dict=True).items())
        }
    rows = [
        {"metric": metric, "slice": name, **_compare(tt, part, at, "treated", False, True)}
        for name, part in parts.items()
        for at, metric in enumerate(design.metrics)
    ]
    ratio = tt.SampleRatio(len(design.treatment) / len(design.control)).analyze(units, False, True, "treated")
    fair = ratio.pvalue >= _SAMPLE_RATIO_P
    counts = f"{ratio.control:,} units in control and {ratio.treatment:,} in treatment, p = {ratio.pvalue:.2g}"
    verdict = (
        "as equal buckets would give" if fair else "a sample ratio mismatch. Find its cause before trusting any lift"
    )
    return ReadOut(rows, [(fair, f"Sample ratio: {counts}: {verdict}."), *_aa_checks(tt, units, design)])


def _tea_tasting() -> Any:
    try:
        import tea_tasting
    except ImportError:
        raise ConfigError('abtest needs an extra package. Run: pip install "tea-tasting>=1.14,<2"') from None
    return tea_tasting


def _read(source: Source, design: Design) -> pl.DataFrame:
    control, treatment = ([to_id(bucket) for bucket in arm] for arm in (design.control, design.treatment))
    if len({*control, *treatment}) < len(control) + len(treatment):
        raise ConfigError("--control and --treatment name a bucket twice. Give each to one arm, once.")
    for metric in design.before:
        if metric not in design.metrics:
            raise ConfigError(f"--before {metric}=...: that is not a --metric. {nearest(metric, design.metrics)}")
    columns = {"unit": Column("id", design.unit, filled=True), "bucket": Column("id", design.bucket)}
    columns |= {"slice": Column("id", design.by)} if design.by else {}
    for at, metric in enumerate(design.metrics):
        columns[f"metric {at}"] = Column("number", metric)
        columns |= {f"before {at}": Column("number", design.before[metric])} if metric in design.before else {}
    frames = read_typed(source, list(columns.values()), Csv())
    table = pl.concat(pl.DataFrame({name: frame[column.key] for name, column in columns.items()}) for frame in frames)
    known = table["bucket"].drop_nulls().unique().sort().to_list()
    for bucket in (*control, *treatment):
        if bucket not in known:
            raise DataError(
                f"{describe(source)}, column '{design.bucket}': no row is in bucket '{bucket}'."
                f" {nearest(str(bucket), known)}"
            )
    table = table.filter(pl.col("bucket").is_in([*control, *treatment])).with_columns(
        treated=pl.col("bucket").is_in(treatment)
    )
    both = table.filter(pl.col("treated").n_unique().over("unit") > 1)["unit"]
    if len(both):
        raise DataError(
            f"{describe(source)}, column '{design.unit}': '{both[0]}' is in both arms"
            f" ({both.n_unique():,} units are). Mend the assignment, or remove them."
        )
    if design.by:
        table = table.with_columns(pl.col("slice").fill_null("(missing)").replace("all", f"{design.by}=all"))
        if table["slice"].n_unique() > limits.SLICES:
            raise DataError(f"--by {design.by}: over the limit of {limits.SLICES} values. Slice by a coarser column.")
    return table


def _per_unit(table: pl.DataFrame, design: Design) -> pl.DataFrame:
    """A value from before the test is repeated on each of a unit's rows. Where it is missing, the mean stands in."""
    metrics, before = pl.col(r"^metric \d+$"), pl.col(r"^before \d+$")
    units = table.group_by("unit", maintain_order=True).agg(
        pl.col("bucket", "treated").first(), metrics.sum(), before.mean()
    )
    return units.with_columns(before.fill_null(strategy="mean").fill_null(0)) if design.before else units


def _compare(
    tt: Any, units: pl.DataFrame, at: int, variant: str, control: Any, treatment: Any
) -> dict[str, float | None]:
    metric, before = f"metric {at}", f"before {at}"
    arms = [units.filter(pl.col(variant) == arm)[metric] for arm in (control, treatment)]
    figures: list[Any] = [arms[0].mean(), arms[1].mean(), None, None, None, None]
    if min(map(len, arms)) >= 2:
        found = tt.Mean(metric, before if before in units else None).analyze(units, control, treatment, variant)
        interval = (found.rel_effect_size_ci_lower, found.rel_effect_size_ci_upper)
        figures = [found.control, found.treatment, found.rel_effect_size, *interval, found.pvalue]
    finite = (float(figure) if figure is not None and math.isfinite(figure) else None for figure in figures)
    return dict(zip(("control", "treatment", "lift", "low", "high", "p"), finite, strict=True))


def _aa_checks(tt: Any, units: pl.DataFrame, design: Design) -> list[tuple[bool, str]]:
    """Buckets of one arm should not differ. Many pairs are tried, so the smallest p is corrected (Bonferroni)."""
    checks = []
    for arm, buckets in (("control", design.control), ("treatment", design.treatment)):
        tried = [
            (p, metric, pair)
            for pair in combinations(map(to_id, buckets[:10]), 2)
            for at, metric in enumerate(design.metrics)
            if (p := _compare(tt, units.filter(pl.col("bucket").is_in(pair)), at, "bucket", *pair)["p"]) is not None
        ]
        if tried:
            p, metric, (one, other) = min(tried)
            p = min(1, p * len(tried))
            found = (
                "its buckets agree"
                if p >= _AA_P
                else f"buckets {one} and {other} differ in {metric}, though treated alike"
            )
            checks.append((p >= _AA_P, f"A/A check in {arm}: {found}, p = {p:.2g}."))
    return checks
