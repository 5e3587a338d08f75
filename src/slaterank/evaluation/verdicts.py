"""An evaluation in plain words."""

from typing import NamedTuple

from slaterank.corrections.shuffle_sums import Measured
from slaterank.evaluation.metrics import NDCG
from slaterank.evaluation.results import Evaluation
from slaterank.evaluation.scorecard import LIFT
from slaterank.evaluation.sums import interval
from slaterank.evaluation.tradeoffs import Rebuilder
from slaterank.logs.pages import Pages
from slaterank.model.ranker import Ranker

NDCG_CAVEAT = "Unless the logged order was random, NDCG favours a model that copies the old ranker."
_FLAT_CAVEAT = (
    "But here lower slots get as many positives as higher ones, as in relevance judgements, so no order can earn"
    " much more than another. Judge by NDCG."
)
_SMALLEST_CONTEXT = 0.02  # of the first label's rate
_WIDEST_SLOPE = 2.0  # of its interval
LIFT_REMEDY = (
    "Serve a few pages shuffled (`explore: 0.05` in the policy, or `serve --explore 0.05`) and name that column with"
    " --shuffled, or give model.position_bias in the model's config.yaml."
)


class Verdict(NamedTuple):
    word: str  # better, worse, within noise, or nothing
    sentence: str


def order_name(evaluation: Evaluation) -> str:
    return "shown order" if evaluation.config.columns.position else "row order"


def word_for(low: float, high: float) -> str:
    return "better" if low > 0 else "worse" if high < 0 else "within noise"


def page_verdict(evaluation: Evaluation) -> Verdict:
    """About the page that would be served: by the lift where there is one, and else by NDCG."""
    goal = evaluation.goal
    by_lift = has_lift(evaluation)
    key = (goal, LIFT if by_lift else NDCG, "all")
    other = evaluation.reference if evaluation.baseline is None else evaluation.baseline
    logged_order = "the live order" if by_lift else f"the log's {order_name(evaluation)}"
    rival = logged_order if evaluation.baseline is None else "the baseline"
    gain, low, high = interval(evaluation.model[key] - other.get(key, float("nan")))
    if gain is None or low is None or high is None:
        return Verdict("", f"This log is too small to judge the model's pages by {goal}.")
    word = word_for(low, high)
    if by_lift:
        figures = f"an estimated {gain:+.1%} (95%: {low:+.1%} to {high:+.1%})"
        claim = {
            "better": "The model's pages would earn more",
            "worse": "The model's pages would earn less",
            "within noise": "This log cannot tell whether the model's pages would earn more or less",
        }[word]
        sentence = f"{claim} {goal} than {rival}: {figures}."
        is_flat = evaluation.examination is not None and evaluation.examination.is_flat
        return Verdict(word, f"{sentence} {_FLAT_CAVEAT}" if is_flat else sentence)
    figures = f"{100 * gain:+.2f} points (95%: {100 * low:+.2f} to {100 * high:+.2f})"
    caution = "What the model's pages would earn cannot be estimated from this log."
    return Verdict(word, f"{caution} By {NDCG} of {goal}, they are {figures} against {rival}.")


def notes(evaluation: Evaluation) -> list[str]:
    counts = evaluation.counts
    found = [
        f"{label}: {counts[f'no {label}']:,} pages with no positive are left out of GAUC and NDCG,"
        f" and {counts[f'only {label}']:,} with only positives out of GAUC."
        for label in evaluation.config.labels
    ]
    if counts["seen"]:
        found.append(f"The model was trained on {counts['seen']:,} of these pages, which flatters it.")
    if counts["no baseline score"]:
        found.append(f"{counts['no baseline score']:,} rows have no baseline score. The baseline ranks them last.")
    if evaluation.on_equal_terms:
        found.append("A column of scores is not told the slot, so the AUCs are compared with the model's without it.")
    if counts["no revenue"]:
        found.append(f"{counts['no revenue']:,} orders have no revenue, and count at their price.")
    if counts["capped"]:
        cap = evaluation.revenue_cap
        found.append(f"{counts['capped']:,} orders are far larger than the rest, and count as {cap:,.2f} each.")
    return [*found, NDCG_CAVEAT]


def lift_notes(evaluation: Evaluation) -> list[str]:
    examination = evaluation.examination
    counts = evaluation.counts
    if examination is None:
        return [
            "The lift cannot be estimated: without clicks on shuffled rows,"
            f" position bias cannot be told from relevance. {LIFT_REMEDY}"
        ]
    clicks = examination.clicks
    source = "model.position_bias" if clicks is None else f"{clicks:,.0f} clicks on shuffled rows"
    found = [
        f"The lift is measured on {counts['lift_rows']:,} rows, with position bias from {source}."
        " The live order is the logged one, whichever ranker or arm made it."
        " The lift only reorders the items that were shown, and knows only the context effects that the model predicts."
    ]
    if examination.has_few_clicks:
        found.append("That is few clicks for so many slots, so the interval is too narrow. Judge on more days.")
    if counts["fixed_rows"]:
        found.append(f"{counts['fixed_rows']:,} rows stood in slots that no shuffle covers, and stay where they were.")
    if evaluation.units_needed:
        unit = "users" if evaluation.config.columns.user else "pages"
        found.append(
            f"To show this lift in {evaluation.goal}, an A/B test as long as this log needs about"
            f" {float(f'{evaluation.units_needed:.2g}'):,.0f} {unit} in each arm (5% level, 80% power)."
        )
    return [*found, *_competition_notes(evaluation), *_context_notes(evaluation)]


def _competition_notes(evaluation: Evaluation) -> list[str]:
    measured = {label: competition for label, competition in evaluation.competition.items() if competition.is_measured}
    found = [competition_sentence(label, competition) for label, competition in measured.items()]
    if unknown := [label for label in evaluation.config.labels if label not in measured]:
        found.append(
            f"This log cannot show how far items compete for {' and '.join(unknown)}. The lift assumes that they do"
            " not, and its interval allows for any competition."
        )
    return found


def competition_sentence(label: str, measured: Measured) -> str:
    return (
        f"Competition for {label}: about {measured.estimate[0]:.0%} (95%: {measured.low:.0%} to {measured.high:.0%}) of"
        " what a better slot gains an item is taken from the others on its page."
    )


def charge_sentence(ranker: Ranker, sample: Pages, estimate: float) -> str | None:
    """What the charge trades, if the last label's competition is as estimated."""
    config = ranker.config
    money = next((name for name in config.money if config.value.get(name)), None)
    charged = ranker.charge_rule.competition
    if money is None or not charged:
        return None
    (effect,) = Rebuilder(ranker, sample).charge_effects(estimate, money, [charged])
    return (
        f"The charge of {charged:.2f} changes {money} by {effect.money:+.1%} and {config.labels[-1]} by"
        f" {effect.orders:+.1%}, by the model's own predictions for the logged items."
    )


def _context_notes(evaluation: Evaluation) -> list[str]:
    slope, low, high = (None, None, None) if evaluation.context_slope is None else interval(evaluation.context_slope)
    if slope is None or low is None or high is None:
        return []
    if evaluation.context_size < _SMALLEST_CONTEXT:
        return ["The model predicts next to no effect of the items above."]
    if high - low > _WIDEST_SLOPE:
        return ["The shuffled rows cannot tell whether the model's context effects hold."]
    if low <= 0:
        finding = "they do not hold" if high < 1 else "these rows cannot tell whether they hold"
    elif high < 1:
        finding = "they hold in part"
    else:
        finding = "they hold" if low <= 1 else "they point the right way, but are too weak"
    return [
        f"On shuffled rows, the model's context effects came out at {slope:.2f} of their predicted size (95%:"
        f" {low:.2f} to {high:.2f}): {finding}."
    ]


def has_lift(evaluation: Evaluation) -> bool:
    return (evaluation.goal, LIFT, "all") in evaluation.model
