"""Adding up the chunks' judgements."""

from collections import Counter
from dataclasses import replace

import numpy as np

from slaterank.config import Config
from slaterank.corrections.context_sums import ContextSums, Predicted
from slaterank.corrections.order_pairs import OrderPairs
from slaterank.corrections.resampling import BUCKETS
from slaterank.corrections.shuffle_sums import ShuffleSums, draws_for_lift
from slaterank.evaluation.drift import drift_findings
from slaterank.evaluation.examination import Examination
from slaterank.evaluation.judging import Judgement
from slaterank.evaluation.lift import LiftSums
from slaterank.evaluation.results import Evaluation, Figures
from slaterank.evaluation.scorecard import LIFT, Outcomes, Scorecard
from slaterank.evaluation.slices import Slices
from slaterank.evaluation.sums import ALL, NO_SLICE, Where
from slaterank.features.encoder import DataIssues
from slaterank.logs.audit import Audit
from slaterank.logs.labels import Targets, page_fingerprints, row_weights
from slaterank.logs.pages import Pages
from slaterank.model.batch import shown_slots
from slaterank.model.ranker import Ranker

_SAMPLE_ROWS = 30_000


class SlicedSums:
    """The metrics of the model, its reference and its baseline, under one slicing."""

    def __init__(self, config: Config, slices: Slices, examination: Examination | None, slices_lifts: bool) -> None:
        self._config = config
        self._slices = slices
        self._examination = examination
        self._slices_lifts = slices_lifts
        self._cards = {role: Scorecard() for role in ("model", "reference", "baseline", "on_equal_terms")}
        self._positives: Counter[tuple[str, int]] = Counter()
        self._splits_pages = False
        self.lifts: dict[tuple[str, int], LiftSums] = {}  # per ranker and slice

    def add(self, pages: Pages, outcomes: Outcomes, judgements: dict[str, Judgement]) -> None:
        outcomes = replace(outcomes, rows=Where(outcomes.rows.bucket, self._slices.of(pages)))
        self._splits_pages |= bool((outcomes.pages.slice == NO_SLICE).any())
        slices = np.union1d(outcomes.rows.slice, [ALL]).tolist()
        for name, gains in outcomes.gains.items():
            counts = np.bincount(outcomes.rows.slice[gains != 0], minlength=slices[-1] + 1)
            self._positives.update({(name, at): int(counts[at] if at else counts.sum()) for at in slices})

        for role, judgement in judgements.items():
            card = self._cards[role]
            for name, probabilities in judgement.probabilities.items():
                card.add_probabilities(outcomes, name, probabilities)
            for name, scores in () if judgement.probabilities else judgement.scores.items():
                card.add_scores(outcomes, name, scores, np.maximum.reduceat(scores, outcomes.starts))
            for name, slots in judgement.reranked.items():
                card.add_reranked(outcomes, name, slots, judgement.ties.get(name))
            for at in slices if self._slices_lifts else [ALL]:
                if judgement.reordering and self._examination:
                    sums = self.lifts.get((role, at)) or LiftSums(self._examination, self._config)
                    sums.add(pages, outcomes, judgement.reordering, outcomes.rows.slice == at if at else True)
                    self.lifts[role, at] = sums

    def fill(
        self, figures: Figures, competition: dict[str, np.ndarray], slopes: dict[str, np.ndarray], has_baseline: bool
    ) -> Figures:
        """`slopes` says of each ranker how far its context effects hold."""
        for (role, _), sums in self.lifts.items():
            sums.add_context(slopes[role])
        names = self._slices.names
        draws = {role: card.draws(names) for role, card in self._cards.items()}
        for (role, at), sums in self.lifts.items():
            for name, lift in sums.lifts(competition, self.lifts[role, ALL] if self._splits_pages else None).items():
                if not np.isnan(lift[0]):
                    draws[role][name, LIFT, names[at]] = lift
                    draws["reference"][name, LIFT, names[at]] = np.zeros(1)
                    figures.signs[name, names[at]] = float(np.sign(sums.totals(name)[0]))
        figures.model = draws["model"]
        figures.reference = draws["reference"]
        figures.baseline = draws["baseline"] if has_baseline else None
        figures.on_equal_terms = draws["on_equal_terms"]
        figures.positives = Counter({(name, names[at]): count for (name, at), count in self._positives.items()})
        return figures


class EvaluationSums:
    """`slicings` has the report's own under None, and one for each `by` of the gate."""

    def __init__(
        self, ranker: Ranker, result: Evaluation, slicings: dict[str | None, Slices], baseline_score: str | None
    ) -> None:
        self._ranker = ranker
        self._result = result
        self._config = config = result.config
        self._baseline_score = baseline_score
        self._sliced = {
            by: SlicedSums(config, slicing, result.examination, by is not None) for by, slicing in slicings.items()
        }
        self._shuffles = ShuffleSums.empty(len(config.labels))
        self._order_pairs = OrderPairs()
        self._baseline_context: ContextSums | None = None  # a column of scores has the model's
        self._has_baseline = False
        self.audit = Audit(config)
        self.issues = DataIssues()

    def add(self, pages: Pages, judgement: Judgement, other: Judgement | None) -> None:
        outcomes = self._outcomes(pages, judgement)
        self.audit.add(pages)
        self.issues.update(judgement.issues)
        self._count(pages, outcomes)

        judgements = {"model": judgement, "reference": self._reference(pages, outcomes)}
        if other:
            self._has_baseline = True
            judgements["baseline"] = other
        if self._baseline_score:  # a column of scores is not told the slot, and so neither is the model
            judgements["on_equal_terms"] = Judgement(scores=judgement.scores)
        for sums in self._sliced.values():
            sums.add(pages, outcomes, judgements)
        if judgement.predicted:
            last = self._config.labels[-1]
            self._order_pairs += OrderPairs.of(outcomes.gains[last] > 0, judgement.probabilities[last], pages.starts)
            self._add_shuffles(pages, outcomes, judgement.predicted, other.predicted if other else None)

    def finish(self) -> Evaluation:
        result = self._result
        if result.examination:
            estimates = self._shuffles.estimates(result.examination.log_deviations)
            result.competition = dict(zip(self._config.labels, estimates, strict=True))
        competition = draws_for_lift(result.competition, self._order_pairs.independence)
        context = self._shuffles.context
        slopes = {"model": context.slopes(), "baseline": (self._baseline_context or context).slopes()}
        for by, sums in self._sliced.items():
            figures = result if by is None else result.gate_slices.setdefault(by, Figures())
            sums.fill(figures, competition, slopes, self._has_baseline)
        if lifts := self._sliced[None].lifts.get(("model", ALL)):
            result.counts.update(lift_rows=lifts.rows, fixed_rows=lifts.fixed_rows)
            if (draws := result.model.get((result.goal, LIFT, "all"))) is not None:
                result.units_needed = lifts.units_needed(result.goal, draws[0])
            if (measured := context.measured()) is not None and self._config.model.layers:
                result.context_slope = measured[:, 0]
                result.context_size = context.size
        result.drift = drift_findings(self._ranker, self.issues, result.counts["rows"])
        return result

    def _outcomes(self, pages: Pages, judgement: Judgement) -> Outcomes:
        config = self._config
        targets = Targets(config)
        positives = targets.positives(pages)
        is_order = positives[:, targets.last]
        gains = dict(zip(config.labels, (positives @ targets.gains).T, strict=True))
        gains |= {name: amounts * is_order for name, amounts in judgement.money.items()}
        if config.columns.revenue:
            revenue = pages.numbers(config.columns.revenue)
            cap = self._result.revenue_cap
            self._result.counts["no revenue"] += int((np.isnan(revenue) & is_order).sum())
            self._result.counts["capped"] += int((np.abs(revenue) > cap).sum())
            gains["gmv"] = np.where(np.isnan(revenue), gains["gmv"], revenue).clip(-cap, cap)
        buckets = pages.units(config) % BUCKETS
        return Outcomes(pages.lengths, row_weights(pages, config), Where(buckets, np.zeros_like(buckets)), gains)

    def _count(self, pages: Pages, outcomes: Outcomes) -> None:
        result = self._result
        training = self._ranker.training
        for label in self._config.labels:
            positives = np.add.reduceat(outcomes.gains[label] > 0, outcomes.starts, dtype=int)
            result.counts[f"no {label}"] += int((positives == 0).sum())
            result.counts[f"only {label}"] += int((positives == pages.lengths).sum())
        if name := self._baseline_score:
            result.counts["no baseline score"] += int(np.isnan(pages.numbers(name)).sum())
        if result.counts["rows"] < _SAMPLE_ROWS:
            result.sample.append(pages)
        seen = training.seen.holds(page_fingerprints(pages, self._config)).sum() if training else 0
        result.counts.update(rows=len(pages.frame), pages=len(pages), seen=int(seen))
        if (times := pages.frame.get_column(f"time:{self._config.columns.time}", default=None)) is not None:
            known = times.drop_nulls().to_numpy()
            result.times = known.min(initial=result.times[0]), known.max(initial=result.times[1])

    def _reference(self, pages: Pages, outcomes: Outcomes) -> Judgement:
        """Position alone, and the logged order."""
        slot_rates = np.array(self._ranker.encoder.statistics.slot_rates)
        by_slot = slot_rates.take(shown_slots(self._ranker, pages), axis=0, mode="clip")
        targets = Targets(self._config)
        probabilities = {label: by_slot[:, at] for label, at in zip(targets.labels, targets.first, strict=True)}
        return Judgement(probabilities, reranked=dict.fromkeys(outcomes.gains, pages.slots))

    def _add_shuffles(self, pages: Pages, outcomes: Outcomes, predicted: Predicted, other: Predicted | None) -> None:
        examination = self._result.examination
        assert examination
        config = self._config
        slots = examination.scope.slots(pages, config)
        theta = examination.of_slots(slots)
        weights = outcomes.weights[:, None]
        gains = np.column_stack([outcomes.gains[label] for label in config.labels]) * weights
        self._shuffles += ShuffleSums.of(pages, config, slots, theta, gains, predicted.times(weights))
        if other:
            sums = ContextSums.of(pages, config, theta, gains, other.times(weights))
            self._baseline_context = self._baseline_context + sums if self._baseline_context else sums
