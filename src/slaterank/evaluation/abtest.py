"""The read-out of an A/B test, over tea-tasting. DuckDB sums the log per unit, so it need not fit in memory."""

import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, combinations_with_replacement
from typing import Any

import polars as pl

from slaterank import limits
from slaterank.config import Csv
from slaterank.errors import ConfigError, DataError, nearest
from slaterank.evaluation.slices import MISSING_SLICE, slice_key
from slaterank.io.cast import id_column, number_column
from slaterank.io.cells import to_id
from slaterank.io.database import Database, open_database
from slaterank.io.formats.raw import find_name, fold
from slaterank.io.reading import Source, column_names, describe
from slaterank.io.typed import TypedReader
from slaterank.logs.pages import key_column
from slaterank.logs.tables.guests import shared_guest_id

SAMPLE_RATIO_P = 0.001
_AA_P = 0.05
_AA_BUCKETS = 10


@dataclass
class Design:
    unit: str
    bucket: str
    control: Sequence[str]
    treatment: Sequence[str]
    metrics: Sequence[str]  # a column, or a ratio such as order/click
    before: dict[str, str] = field(default_factory=dict)  # metric: the column with its value before the test
    by: str | None = None
    shares: tuple[float, float] | None = None  # of the traffic, for control and treatment


@dataclass
class ReadOut:
    rows: list[dict[str, Any]]
    checks: list[tuple[bool, str]]  # passed, and what was found
    title: str = ""


def abtest(source: Source, design: Design) -> ReadOut:
    """Rows may be per unit, per unit and day, or per shown item. A unit's values are summed, and an empty one is 0."""
    with open_database() as database:
        test = _Test(database, source, design)
        by_slice = test.moments("treated") | (test.moments("treated", sliced=True) if design.by else {})
        rows = [
            {"metric": metric, "slice": name, **test.compare(metric, arms.get(False), arms.get(True))}
            for name, arms in by_slice.items()
            for metric in design.metrics
        ]
        return ReadOut(rows, [test.sample_ratio(), *test.slice_checks(), *test.rows_left_out(), *test.aa_checks()])


def volume_check(by: str, shifted: Mapping[str, Sequence[float | None]], what: str) -> tuple[bool, str]:
    """`shifted` has the control's and the treatment's share of the volume, for the slices where those differ."""
    if not shifted:
        return True, f"Each slice has the same share of the {what} in both arms."
    figures = "; ".join(f"'{name}' from {shares[0]:.1%} to {shares[1]:.1%}" for name, shares in shifted.items())
    consequence = "So a slice's lift is partly moved volume, and only `all` tells what was gained"
    return False, f"The treatment shifts {what} between the values of '{by}': {figures}. {consequence}."


class _Test:
    def __init__(self, database: Database, source: Source, design: Design) -> None:
        try:
            import tea_tasting
        except ImportError:
            raise ConfigError('abtest needs an extra package. Run: pip install "tea-tasting>=1.14,<2"') from None
        self._tt = tea_tasting
        self._database = database
        self._design = design
        self._origin = describe(source)
        self._arms = {"control": list(map(to_id, design.control)), "treatment": list(map(to_id, design.treatment))}
        self._check_design()
        names = column_names(source, lambda header: {fold(design.unit), fold(design.bucket)} <= header)
        self._parts = {text: [text] if find_name(text, names) else text.split("/", 1) for text in design.metrics}
        summed = dict.fromkeys(name for parts in self._parts.values() for name in parts)
        self._summed = {name: f"sum_{at}" for at, name in enumerate(summed)}
        self._before = {metric: f"before_{at}" for at, metric in enumerate(design.before)}
        self._slice_names: dict[str, str] = {}
        self._anonymous_rows = 0
        database.load("rows", self._frames(source))
        self._check_buckets()

    def moments(self, variant: str, sliced: bool = False) -> dict[str, dict[Any, Any]]:
        """Per slice and variant, the means and covariances over units. A missing value from before is the mean."""
        columns = [*self._summed.values(), *self._before.values()]
        per_unit = [f"coalesce(sum({c}), 0) AS {c}" for c in self._summed.values()]
        per_unit += [f"avg({c}) AS {c}" for c in self._before.values()]
        filled = list(self._summed.values())
        filled += [f"coalesce({c}, avg({c}) OVER (PARTITION BY slice), 0) AS {c}" for c in self._before.values()]
        pairs = list(combinations_with_replacement(columns, 2))
        statistics = [f"avg({c})" for c in columns] + [f"covar_samp({a}, {b})" for a, b in pairs]
        rows = self._database.rows(
            f"""WITH units AS (SELECT {"slice" if sliced else "''"} AS slice, unit, min({variant}) AS variant,
                                      {", ".join(per_unit)}
                               FROM rows WHERE treated IS NOT NULL GROUP BY ALL)
                SELECT slice, variant, count(*), {", ".join(statistics)}
                FROM (SELECT slice, variant, {", ".join(filled)} FROM units) GROUP BY ALL ORDER BY 1"""
        )
        found: dict[str, dict[Any, Any]] = {}
        for key, variant_value, count, *values in rows:
            by_pair = zip(pairs, values[len(columns) :], strict=True)
            covariances = {tuple(sorted(pair)): value or 0.0 for pair, value in by_pair}
            means = dict(zip(columns, values, strict=False))
            variances = {c: covariances[c, c] for c in columns}
            name = self._slice_names[key] if sliced else "all"
            found.setdefault(name, {})[variant_value] = self._tt.aggr.Aggregates(count, means, variances, covariances)
        return found

    def compare(self, metric: str, control: Any, treatment: Any) -> dict[str, float | None]:
        numerator, denominator = (*(self._summed[name] for name in self._parts[metric]), None)[:2]

        def level(arm: Any) -> float | None:
            return arm and arm.mean(numerator) / (arm.mean(denominator) or math.nan)

        figures = [level(control), level(treatment), None, None, None, None]
        if all(arm and arm.count() >= 2 and arm.mean(denominator) for arm in (control, treatment)):
            test = self._tt.RatioOfMeans(numerator, denominator, self._before.get(metric))
            found = test.analyze({False: control, True: treatment}, False, True)
            lift = [found.rel_effect_size, found.rel_effect_size_ci_lower, found.rel_effect_size_ci_upper]
            if found.control * found.treatment < 0:  # a ratio has no interval there, but the difference does
                difference = (found.effect_size, found.effect_size_ci_lower, found.effect_size_ci_upper)
                lift = [bound / abs(found.control) for bound in difference]
            elif found.control < 0:  # a smaller loss is a gain
                lift = [-lift[0], -lift[2], -lift[1]]
            figures = [found.control, found.treatment, *lift, found.pvalue]
        finite = (float(figure) if figure is not None and math.isfinite(figure) else None for figure in figures)
        return dict(zip(("control", "treatment", "lift", "low", "high", "p"), finite, strict=True))

    def sample_ratio(self) -> tuple[bool, str]:
        control, treatment = self._design.shares or map(len, self._arms.values())
        ratio = self._tt.SampleRatio(treatment / control).analyze(self.moments("treated")["all"], False, True)
        is_fair = ratio.pvalue >= SAMPLE_RATIO_P
        counts = f"{ratio.control:,} units in control and {ratio.treatment:,} in treatment, p = {ratio.pvalue:.2g}"
        verdict = f"as {'those shares' if self._design.shares else 'equal buckets'} would give"
        verdict += f" (the check fails at p < {SAMPLE_RATIO_P})"
        if not is_fair:
            verdict = (
                "a sample ratio mismatch. If the arms are meant to be unequal, give --shares."
                " Else find its cause before trusting any lift"
            )
        return is_fair, f"Sample ratio: {counts}: {verdict}."

    def slice_checks(self) -> Iterator[tuple[bool, str]]:
        """A treatment can move units between slices, and then a slice's arms hold different people.

        Each slice is held to the ratio of the whole, and its p is corrected for their number (Bonferroni).
        """
        if not self._design.by:
            return
        counted = "count(DISTINCT unit) FILTER (NOT treated), count(DISTINCT unit) FILTER (treated) FROM rows"
        ((control, treatment),) = self._database.rows(f"SELECT {counted}")
        slices = self._database.rows(f"SELECT slice, {counted} WHERE treated IS NOT NULL GROUP BY slice ORDER BY 1")
        share = treatment / (control + treatment)
        unequal = []
        for key, in_control, in_treatment in slices:
            units = in_control + in_treatment
            errors = abs(in_treatment - share * units) / math.sqrt(units * share * (1 - share))
            if math.erfc(errors / math.sqrt(2)) * len(slices) < SAMPLE_RATIO_P:
                unequal.append(f"'{self._slice_names[key]}' has {in_control:,} and {in_treatment:,}")
        if unequal:
            cause = f"The treatment seems to change '{self._design.by}', so slice by something from before the test"
            yield False, f"Sample ratio mismatch in slices: {'; '.join(unequal)} units in the arms. {cause}."
        else:
            yield True, "Sample ratio in each slice: as in the whole."
            yield volume_check(self._design.by, self._shifted_slices(len(slices)), "rows")

    def _shifted_slices(self, count: int) -> dict[str, tuple[float, float]]:
        """Those whose share of the rows differs between the arms. Its variance is that between units."""
        rows = self._database.rows(
            """WITH parts AS (SELECT treated, unit, slice, count(*) AS part
                              FROM rows WHERE treated IS NOT NULL GROUP BY ALL),
                    units AS (SELECT treated, unit, sum(part) AS whole FROM parts GROUP BY ALL),
                    arms AS (SELECT treated, sum(whole) AS total, sum(whole * whole) AS squares FROM units GROUP BY ALL)
               SELECT slice, treated, sum(part) / total AS share,
                      (sum(part * part) - 2 * share * sum(part * whole) + share * share * squares) / total / total
               FROM parts JOIN units USING (treated, unit) JOIN arms USING (treated)
               GROUP BY slice, treated, total, squares ORDER BY 1"""
        )
        found = {(key, is_treated): (share, variance) for key, is_treated, share, variance in rows}
        shifted = {}
        for key in dict.fromkeys(key for key, _ in found):
            of_arms = [found.get((key, is_treated), (0, 0)) for is_treated in (False, True)]
            shares, variances = zip(*of_arms, strict=True)
            errors = abs(shares[1] - shares[0]) / math.sqrt(max(sum(variances), 1e-12))
            if math.erfc(errors / math.sqrt(2)) * count < SAMPLE_RATIO_P:
                shifted[self._slice_names[key]] = shares
        return shifted

    def rows_left_out(self) -> Iterator[tuple[bool, str]]:
        if self._anonymous_rows:
            yield False, f"{self._anonymous_rows:,} rows have no '{self._design.unit}', and are left out."

    def aa_checks(self) -> Iterator[tuple[bool, str]]:
        """Buckets of one arm should not differ. Many pairs are tried, so the smallest p is corrected (Bonferroni)."""
        by_bucket = self.moments("bucket")["all"] if max(map(len, self._arms.values())) > 1 else {}
        for arm, buckets in self._arms.items():
            tried = [
                (p, metric, pair)
                for pair in combinations(buckets[:_AA_BUCKETS], 2)
                for metric in self._design.metrics
                if (p := self.compare(metric, *map(by_bucket.get, pair))["p"]) is not None
            ]
            if tried:
                p, metric, (one, other) = min(tried)
                p = min(1, p * len(tried))
                difference = f"buckets {one} and {other} differ in {metric}, though treated alike"
                found = "its buckets agree" if p >= _AA_P else difference
                yield p >= _AA_P, f"A/A check in {arm}: {found}, p = {p:.2g}."

    def _check_design(self) -> None:
        design = self._design
        if not (design.unit and design.bucket and design.control and design.treatment and design.metrics):
            raise ConfigError(
                "A file needs --unit, --bucket, --control, --treatment and --metric. A deployment needs none."
            )
        buckets = [*self._arms["control"], *self._arms["treatment"]]
        if len(set(buckets)) < len(buckets):
            raise ConfigError("--control and --treatment name a bucket twice. Give each to one arm, once.")
        for metric in design.before:
            if metric not in design.metrics:
                raise ConfigError(f"--before {metric}=...: that is not a --metric. {nearest(metric, design.metrics)}")

    def _frames(self, source: Source) -> Iterator[pl.DataFrame]:
        design = self._design
        columns = {"unit": key_column(design.unit), "bucket": id_column(design.bucket)}
        columns |= {"slice": id_column(design.by)} if design.by else {}
        columns |= {alias: number_column(name) for name, alias in self._summed.items()}
        columns |= {alias: number_column(design.before[metric]) for metric, alias in self._before.items()}
        bucket = pl.col("bucket")
        is_in_the_test = bucket.is_in([*self._arms["control"], *self._arms["treatment"]])
        treated = pl.when(is_in_the_test).then(bucket.is_in(self._arms["treatment"]))
        for typed in TypedReader(source, columns.values(), Csv()):
            frame = pl.DataFrame({name: typed[column.key] for name, column in columns.items()})
            frame = frame.with_columns(treated=treated)
            self._anonymous_rows += frame["unit"].null_count()
            yield (frame.with_columns(self._slice_keys(frame["slice"])) if design.by else frame).drop_nulls("unit")

    def _slice_keys(self, values: pl.Series) -> pl.Series:
        values = values.fill_null(MISSING_SLICE).replace("all", f"{self._design.by}=all")
        keys = {name: slice_key(name) for name in values.value_counts(sort=True).to_series(0)}
        for name, key in keys.items():
            self._slice_names.setdefault(key, unicodedata.normalize("NFC", name))
        if len(self._slice_names) > limits.SLICES:
            raise DataError(
                f"--by {self._design.by}: over the limit of {limits.SLICES} values. Slice by a coarser column."
            )
        return values.replace_strict(keys)

    def _check_buckets(self) -> None:
        buckets = "SELECT DISTINCT bucket FROM rows WHERE bucket IS NOT NULL ORDER BY 1 LIMIT 100000"
        known = [name for (name,) in self._database.rows(buckets)]
        for bucket in (*self._arms["control"], *self._arms["treatment"]):
            if bucket not in known:
                raise DataError(
                    f"{self._origin}, column '{self._design.bucket}': no row is in bucket '{bucket}'."
                    f" {nearest(str(bucket), known)}"
                )
        guest = shared_guest_id(self._database, "SELECT unit AS user FROM rows", self._origin)
        self._anonymous_rows += self._database.value("DELETE FROM rows WHERE unit = $guest", guest=guest)
        movers = "SELECT unit FROM rows GROUP BY unit HAVING min(treated) < max(treated)"
        ((unit, count),) = self._database.rows(f"SELECT min(unit), count(*) FROM ({movers})")
        if count:
            raise DataError(
                f"{self._origin}, column '{self._design.unit}': '{unit}' is in both arms ({count:,} units are)."
                " Fix the assignment, or remove them."
            )
