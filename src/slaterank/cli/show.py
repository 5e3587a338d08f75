"""Results as tables on stdout. Warnings and progress go to stderr."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from rich.text import Text

from slaterank.errors import printable
from slaterank.evaluation import verdicts
from slaterank.evaluation.comparison import verdict
from slaterank.evaluation.metrics import NDCG
from slaterank.evaluation.scorecard import LIFT
from slaterank.evaluation.sums import interval
from slaterank.evaluation.tradeoffs import Rebuilder
from slaterank.model.model import Model

if TYPE_CHECKING:
    from slaterank.evaluation.abtest import ReadOut
    from slaterank.evaluation.gate import Finding
    from slaterank.evaluation.results import Evaluation
    from slaterank.logs.guess.draft import Draft
    from slaterank.model.ranker import Ranker

log = logging.getLogger(__name__)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(*(escape(printable(name)) for name in header), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 500)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def draft(found: Draft) -> None:
    say(f"Roles: {', '.join(f'{role} = {name}' for role, name in found.roles.items())}")
    if lacking := [role for role in ("position", "user", "time", "price") if role not in found.roles]:
        print(f"Not found, and optional: {', '.join(f'--{role}' for role in lacking)}")
    say(f"Labels (above 0 is positive): {', '.join(found.labels)}")
    for label, gains in found.gains.items():
        say(f"Gains of {label}: {', '.join(f'{grade:g} → {gain:g}' for grade, gain in gains.items())}")
    for group, members in found.groups.items():
        say(f"Group {group}: {', '.join(f'{guess.name} ({guess.kind})' for guess in members)}")
    for name, reason in found.left_out.items():
        say(f"Left out {name}: {reason}.")
    for advice in filter(None, (found.upstream_advice, found.revenue_advice)):
        say(advice)
    for warning in found.warnings:
        log.warning(warning)


def training(ranker: Ranker, out: str) -> None:
    """As JSON. `validation` is of the weights that were kept."""
    record = ranker.record
    summary = {
        "out": out,
        "model": ranker.version,
        "validation": record.validation or None,
        "position_bias": ranker.corrections.position_bias.examination.tolist(),
        "competition": [
            {"label": label, "value": measured[0], "error": measured[1]}
            for label, measured in record.competition.items()
        ],
        "curves": Model(ranker).curves.to_dicts(),
    }
    print(json.dumps(summary))


def evaluation(
    found: Evaluation, ranker: Ranker, as_json: bool = False, gate: Sequence[Finding] = (), details: bool = True
) -> None:
    """The verdict comes first."""
    verdict_lines = [verdicts.page_verdict(found).sentence]
    verdict_lines += [f"Gate, {finding.outcome}: {finding.sentence}" for finding in gate]
    if not as_json:
        say(*verdict_lines, "")
    if not (as_json or details):
        _summary(found)
        return
    rule_costs = Rebuilder(ranker, found.sample[0]).rule_costs() if ranker.rule_book.rules else []
    sentences = [*verdicts.notes(found), *verdicts.lift_notes(found)]
    if (competition := found.competition.get(found.config.labels[-1])) and competition.is_measured:
        sentences += filter(None, [verdicts.charge_sentence(ranker, found.sample[0], competition.estimate[0])])
    notes = "\n".join(map(printable, sentences))
    if as_json:
        measured = [(label, *each.estimate) for label, each in found.competition.items() if each.is_measured]
        more = {
            "rules": [vars(cost) for cost in rule_costs],
            "competition": [dict(zip(("label", "value", "error"), row, strict=True)) for row in measured],
            "reach": [reach._asdict() for reach in found.reach],
            "gate": [finding._asdict() for finding in gate],
        }
        print(json.dumps({"metrics": found.rows()} | {name: rows for name, rows in more.items() if rows}))
        log.info(f"{printable(verdict_lines[0])}\n{notes}")
        return
    _metrics(found, "as shown", "position alone", lambda metric: metric not in (NDCG, LIFT))
    _metrics(found, "re-ranked", verdicts.order_name(found), lambda metric: metric == NDCG)
    _lifts(found)
    if rule_costs:
        lines = [(cost.rule, f"{cost.binds:.0%}", f"{cost.gives_way:.0%}", f"{cost.cost:.2%}") for cost in rule_costs]
        table(["rule", "binds on pages", "gives way on pages", "cost in value"], lines)
        print()
    if found.reach:
        lines = [
            (name, f"{share:.0%}", number(median, "{:.0f}"), number(deep, "{:.0f}"))
            for name, share, median, deep in found.reach
        ]
        table(["among all candidates", "slots for unshown ones", "median upstream rank", "90% within"], lines)
        print()
    print(notes)


def _summary(found: Evaluation) -> None:
    """A line per label and kind of money."""
    rows = {(row["label"], row["metric"]): row for row in found.rows() if row["slice"] == "all"}
    metrics = [metric for metric in (LIFT, NDCG, "auc", "logloss", "calibration") if any(metric in key for key in rows)]

    def cell(label: str, metric: str) -> str:
        row = rows.get((label, metric), {"value": None})
        text = number(row["value"], "{:+.1%}" if metric == LIFT else "{:.4f}")
        return f"{text} ({100 * row['diff']:+.2f})" if row.get("diff") is not None else text

    labels = dict.fromkeys(label for label, _ in rows)
    table(["", *metrics], [(label, *(cell(label, metric) for metric in metrics)) for label in labels])
    if found.counts["seen"]:
        say(f"The model was trained on {found.counts['seen']:,} of these pages, which flatters it.")
    compared = "In brackets are the points against the baseline. " if found.baseline is not None else ""
    say("", f"{compared}--details and --report give the intervals, the other metrics and the notes.")


def _metrics(found: Evaluation, title: str, reference: str, is_shown: Callable[[str], bool]) -> None:
    header = [found.by or "slice", "label", title, "value", "95% interval", reference]
    if found.baseline is not None:
        header += ["baseline", "points against baseline", ""]
    lines = []
    for key, row in zip(found.model, found.rows(), strict=True):
        if is_shown(row["metric"]):
            line = [row["slice"], row["label"], row["metric"], number(row["value"])]
            line += [_range(row["low"], row["high"], "{:.4f}"), number(interval(found.reference[key])[0])]
            if found.baseline is not None:
                baseline_value = interval(found.baseline[key])[0] if key in found.baseline else None
                line += [number(baseline_value), points(row), verdict(row)]
            lines.append(line)
    first = 0 if any(key[2] != "all" for key in found.model) else 1
    table(header[first:], [line[first:] for line in lines])
    print()


def _lifts(found: Evaluation) -> None:
    is_compared = found.baseline is not None
    lines = []
    for row in (row for row in found.rows() if row["metric"] == LIFT):
        line = [row["label"], number(row["value"], "{:+.1%}"), _range(row["low"], row["high"], "{:+.1%}")]
        lines.append([*line, points(row), verdict(row)] if is_compared else line)
    if lines:
        against = ["points against baseline", ""] if is_compared else []
        table(["label", "lift over the live order", "95% interval", *against], lines)
        print()


def ablation(rows: list[dict[str, Any]], label: str) -> None:
    for metric in ("auc", NDCG):
        lines = []
        for row in (row for row in rows if (row["label"], row["metric"]) == (label, metric)):
            comparison = (row["against"] or "", points(row), row["verdict"])
            cost = (f"{row['parameters']:,}", f"{row['ms']:.1f}")
            lines.append((row["variant"], number(row["value"]), *comparison, *cost))
        table(["variant", metric, "against", "points (95%)", "", "parameters", "ms a page"], lines)
        print()
    print(f"These figures are of '{label}' on the validation pages. {verdicts.NDCG_CAVEAT}")


def read_out(found: ReadOut, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"metrics": found.rows} | ({"test": found.title} if found.title else {})))
    else:
        say(*filter(None, [found.title]))
        lines = []
        for row in found.rows:
            levels = (number(row["control"]), number(row["treatment"]))
            lift = (number(row["lift"], "{:+.2%}"), _range(row["low"], row["high"], "{:+.2%}"))
            lines.append((row["slice"], row["metric"], *levels, *lift, number(row["p"], "{:.2g}")))
        table(["slice", "metric", "control", "treatment", "lift", "95% interval", "p"], lines)
    for passed, text in found.checks:
        if passed and not as_json:
            print(text)
        else:
            log.log(logging.INFO if passed else logging.WARNING, text)


def number(value: float | None, form: str = "{:.4f}") -> str:
    return "-" if value is None else form.format(value)


def _range(low: float | None, high: float | None, form: str) -> str:
    return "" if low is None or high is None else f"{form.format(low)} to {form.format(high)}"


def points(row: dict[str, Any]) -> str:
    if None in (row["diff"], row["diff_low"], row["diff_high"]):
        return ""
    return f"{100 * row['diff']:+.2f} ({_range(100 * row['diff_low'], 100 * row['diff_high'], '{:+.2f}')})"


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))
