"""`abtest DEPLOYMENT`: one of its tests, with other metrics, slices or units where they are asked for."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from slaterank import limits
from slaterank.config import Config
from slaterank.config.policy import MAIN
from slaterank.deployment.configs import config_in_force
from slaterank.deployment.experiments.lift import Metric
from slaterank.deployment.experiments.read_out import (
    DatedSegments,
    Experiment,
    all_experiments,
    counted_segments,
    experiments_of,
    metric_of,
    mismatch_sentence,
    mismatches,
)
from slaterank.deployment.experiments.rows import PAGE_VIEWS, Reading, Rows, money_columns, read_rows, usual_metrics
from slaterank.deployment.experiments.sums import Summer, sum_days
from slaterank.deployment.layout import Deployment
from slaterank.errors import ConfigError, DataError, nearest
from slaterank.evaluation.abtest import SAMPLE_RATIO_P, Design, ReadOut, volume_check
from slaterank.logs.roles import ARM

_ALL = "all"


def abtest(deployment: Deployment, design: Design) -> ReadOut:
    """What the design leaves empty comes from the deployment."""
    state = deployment.state()
    config = config_in_force(deployment, state).config
    sum_days(deployment, config, state)
    metrics = _metrics(design, config)
    parts = [name for metric in metrics.values() for name in (metric.numerator, metric.denominator) if name]
    columns = [*(name for name in parts if name not in usual_metrics(config)), *design.before.values()]
    reading = Reading(design.unit, design.bucket or ARM, design.by, columns)
    segments = {_ALL: counted_segments(state)}
    if reading != Reading():
        segments = _summed_anew(deployment, config, segments[_ALL], reading, list(design.before.values()))

    treatment, control = _arms(design, all_experiments(state))
    found = experiments_of(segments[_ALL], treatment, control)
    if not found:
        raise DataError(_no_test(deployment, segments[_ALL], [*treatment, *control]))
    test = found[-1]
    starts = {(day, segment.start) for day, segment in test.segments}
    rows = []
    for name, of_slice in segments.items():
        of_test = [(day, segment) for day, segment in of_slice if (day, segment.start) in starts]
        comparison = replace(test, segments=of_test).comparison()
        for text, metric in metrics.items():
            rows.append({"metric": text, "slice": name, **comparison.lift(metric)._asdict()})
    title = (
        f"{', '.join(treatment)} against {', '.join(control)}, per visitor, on {len(test.days)} days from"
        f" {test.days[0]} to {test.days[-1]}. The intervals may be read every day."
    )
    return ReadOut(rows, list(_checks(test, design, [name for name in segments if name != _ALL])), title)


def _metrics(design: Design, config: Config) -> dict[str, Metric]:
    first, last = config.labels[0], config.labels[-1]
    conversion = [f"{last}/{first}"] if first != last else []
    names = design.metrics or [*config.money, *config.labels, *conversion, PAGE_VIEWS]
    of_columns = {column: name for name, column in money_columns(config).items()}
    metrics = {}
    for name in names:
        numerator, *denominator = (of_columns.get(part, part) for part in name.split("/", 1))
        covariate = _once_per_visitor(design.before[name]) if name in design.before else None
        plain = metric_of(numerator, config)
        metrics[name] = plain._replace(denominator=next(iter(denominator), None), covariate=covariate)
    for name in design.before.keys() - metrics.keys():
        raise ConfigError(f"--before {name}=...: that is not a --metric. {nearest(name, metrics)}")
    return metrics


def _arms(design: Design, experiments: list[Experiment]) -> tuple[list[str], list[str]]:
    """By default, the test that `status` lists first."""
    for each in experiments:
        if each.treatment == (design.treatment or each.treatment) and each.control == (design.control or each.control):
            return list(each.treatment), list(each.control)
    treatment = list(design.treatment or [MAIN])
    others = [arm for each in experiments for arm in (*each.control, *each.treatment) if arm not in treatment]
    control = list(design.control or others[:1])
    if set(treatment) & set(control):
        raise ConfigError("--control and --treatment name an arm twice. Give each to one side, once.")
    return treatment, control


def _no_test(deployment: Deployment, segments: DatedSegments, asked: list[str]) -> str:
    known = sorted({arm for _, segment in segments for arm in segment.arms})
    for arm in (arm for arm in asked if len(known) > 1 and arm not in known):
        return f"{deployment.place}: no page is in the arm '{arm}'. {nearest(arm, known)}"
    return f"{deployment.place} has no joined day with both arms yet. `daily` joins a day once it has closed."


def _summed_anew(
    deployment: Deployment, config: Config, stored: DatedSegments, reading: Reading, covariates: list[str]
) -> dict[str, DatedSegments]:
    """From the logs, over the same days and periods. Per slice, with `_ALL` first."""
    summer = Summer(list(config.money))
    by_slice: dict[str, DatedSegments] = defaultdict(list, {_ALL: []})
    seen = np.empty(0, np.int64)
    for day in dict.fromkeys(day for day, _ in stored):
        segments = [segment for of_day, segment in stored if of_day == day]
        rows, _, _ = summer.cleaned(read_rows(deployment.log_file(day), config, reading))
        if covariates:
            seen = _add_covariates(rows, covariates, seen)
        views = {}
        for value in np.unique(rows.slices).tolist() if rows.slices is not None else ():
            name = f"{reading.by}={value}" if value == _ALL else value
            of_slice = rows.take(rows.slices == value)
            by_slice[name] += [(day, each) for each in summer.summed(day, of_slice, segments, name)]
            views[_views_of(name)] = rows.values[PAGE_VIEWS] * (rows.slices == value)
            if len(by_slice) > limits.SLICES + 1:
                raise DataError(
                    f"--by {reading.by}: over the limit of {limits.SLICES} values. Slice by a coarser column."
                )
        rows.values |= views
        by_slice[_ALL] += [(day, each) for each in summer.summed(day, rows, segments)]
    return {name: by_slice[name] for name in sorted(by_slice, key=lambda name: (name != _ALL, name))}


def _add_covariates(rows: Rows, columns: list[str], seen: np.ndarray) -> np.ndarray:
    """A value from before the test counts once, on the visitor's first row. Gives all who have now been seen."""
    visitors, first_rows = np.unique(rows.visitors, return_index=True)
    is_first = np.zeros(len(rows.visitors), bool)
    is_first[first_rows[~np.isin(visitors, seen)]] = True
    rows.values |= {_once_per_visitor(column): rows.values[column] * is_first for column in columns}
    return np.union1d(seen, visitors)


def _once_per_visitor(column: str) -> str:
    return f"@before:{column}"


def _views_of(slice_name: str) -> str:
    return f"@views:{slice_name}"


def _checks(test: Experiment, design: Design, slices: list[str]) -> Iterator[tuple[bool, str]]:
    comparison = test.comparison()
    control, treatment = comparison.visitors
    if found := mismatches(test, design.shares):
        yield False, mismatch_sentence(found)
    else:
        counts = f"{control:,.0f} visitors in control and {treatment:,.0f} in treatment"
        yield True, f"Sample ratio: {counts}, as each day's shares would give."
    if design.by:
        shares = {name: comparison.lift(Metric(_views_of(name), PAGE_VIEWS)) for name in slices}
        shifted = {
            name: (share.control, share.treatment)
            for name, share in shares.items()
            if share.p is not None and share.p * len(slices) < SAMPLE_RATIO_P
        }
        yield volume_check(design.by, shifted, "page views")
    crawlers = sum(segment.crawlers for _, segment in test.segments)
    capped_orders = sum(segment.capped_orders for _, segment in test.segments)
    if crawlers or capped_orders:
        yield True, f"{capped_orders:,} outsized orders are capped, and crawlers are left out {crawlers:,} times."
