"""One self-contained HTML page. Users' names go through the template's escaping."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slaterank import clock
from slaterank.evaluation import charts, verdicts
from slaterank.evaluation.comparison import verdict
from slaterank.evaluation.gate import Finding
from slaterank.evaluation.insight import look_closer
from slaterank.evaluation.metrics import NDCG
from slaterank.evaluation.results import Evaluation
from slaterank.evaluation.scorecard import LIFT
from slaterank.evaluation.sums import interval
from slaterank.evaluation.templates import template
from slaterank.evaluation.tradeoffs import Rebuilder
from slaterank.features.hashing import hash_ids
from slaterank.features.kinds.category import Category
from slaterank.io.atomic import write_bytes
from slaterank.io.storage import Place
from slaterank.model.ranker import Ranker

Rows = list[dict[str, Any]]
_FIRST_DATED_DAY = 3_650  # smaller day numbers count days, and are no dates
_PLOTTED_SLOTS = 50


def write_report(
    place: Place,
    ranker: Ranker,
    name: str,
    evaluation: Evaluation,
    ablation: Rows | None = None,
    gate: Sequence[Finding] = (),
) -> None:
    config = ranker.config
    insight = look_closer(ranker, evaluation.sample)
    rebuilt = Rebuilder(ranker, evaluation.sample[0])
    last = config.labels[-1]
    rows = [
        {**row, "verdict": verdict(row), "reference": interval(evaluation.reference[key])[0]}
        for key, row in zip(evaluation.model, evaluation.rows(), strict=True)
    ]
    ladders = {m: [row for row in ablation or [] if (row["label"], row["metric"]) == (last, m)] for m in ("auc", NDCG)}
    tradeoffs = rebuilt.tradeoffs() if config.columns.price else []
    charge_effects = []
    if (competition := evaluation.competition.get(last)) and competition.is_measured and config.columns.price:
        charge_effects = rebuilt.charge_effects(competition.estimate[0], "gmv")
    sliced = [row for row in rows if row["slice"] != "all" and row["label"] == last]
    has_slots = config.columns.position or evaluation.examination
    html = template("evaluation/report.html").render(
        gate=gate,
        name=name,
        version=ranker.version,
        dates=_dates(evaluation.times),
        verdicts=[verdicts.page_verdict(evaluation), *_ablation_verdicts(ladders["auc"])],
        evaluation=evaluation,
        order_name=verdicts.order_name(evaluation),
        notes=verdicts.notes(evaluation),
        lift_notes=verdicts.lift_notes(evaluation),
        lifts=[row for row in rows if row["metric"] == LIFT],
        whole=[row for row in rows if row["slice"] == "all" and row["metric"] != LIFT],
        slices=[row for row in sliced if row["metric"] in ("auc", "calibration", NDCG)],
        ladders=ladders if ablation else {},
        first=config.labels[0],
        last=last,
        insight=insight,
        record=ranker.record,
        rule_costs=rebuilt.rule_costs(),
        charge_effects=charge_effects,
        charge_chart=charts.charge_effects(charge_effects) if charge_effects else None,
        tradeoffs=tradeoffs,
        tradeoff_chart=charts.tradeoffs(tradeoffs) if tradeoffs else None,
        position_chart=charts.position_bias(evaluation.examination, _model_curves(ranker)) if has_slots else None,
        curves=charts.learning_curves(ranker.record),
        calibration={label: charts.calibration(bins) for label, bins in insight.calibration.items()},
    )
    write_bytes(place, html.encode())


def _model_curves(ranker: Ranker) -> dict[str, np.ndarray]:
    """The factor that the model gives each slot, per surface. The common curve has no name."""
    scorer = ranker.scorer
    feature = ranker.encoder.features.declared.get(ranker.config.columns.surface or "")
    scorers = {"": scorer}
    if scorer.position_bias.by_surface.size and isinstance(feature, Category):
        names = list(ranker.encoder.statistics.surface_shuffles)
        rows = feature.vocabulary.rows_of(hash_ids(names)).clip(0).tolist()
        scorers = {name: scorer.on_surface(row) for name, row in zip(names, rows, strict=True)}
    return {name: each.slot_factors[:_PLOTTED_SLOTS] for name, each in scorers.items()}


def _dates(times: tuple[float, float]) -> str:
    if not np.isfinite(times[0]):
        return ""
    days = dict.fromkeys(int(np.floor(time)) for time in times)
    return " to ".join(clock.day_name(day) if day > _FIRST_DATED_DAY else f"day {day}" for day in days)


def _ablation_verdicts(rows: Rows) -> list[verdicts.Verdict]:
    pairs: dict[str, list[str]] = {"better": [], "worse": [], "within noise": []}
    for row in rows:
        pairs.get(row["verdict"], []).append(f"“{row['variant']}” against “{row['against']}”")
    return [verdicts.Verdict(word, f"In AUC: {'; '.join(found)}.") for word, found in pairs.items() if found]
