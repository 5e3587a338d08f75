"""Whether an edit of the config makes learned days look bad, as a window of `24s` for `24h` does."""

from slaterank.config import Config
from slaterank.deployment.checks import findings
from slaterank.deployment.configs import accepted_text, config_of
from slaterank.deployment.days import Joiner, join_settings
from slaterank.deployment.layout import Deployment
from slaterank.deployment.reference import Reference
from slaterank.deployment.state import Day, State
from slaterank.io.scratch import scratch_folder
from slaterank.model.ranker import Ranker

_TRIED_DAYS = 3


def edit_problem(deployment: Deployment, state: State, config: Config, live: Ranker) -> str | None:
    """The latest good days are joined both ways. Their sums are compared too, so a small shop's days count together."""
    if not state.config and not state.versions[state.live].parent:  # a training log's config says little of the join
        return None
    accepted = config_of(deployment, accepted_text(deployment, state))
    if join_settings(accepted) == join_settings(config):
        return None
    names = [name for name in state.open_days if state.days[name].is_good][-_TRIED_DAYS:]
    joiners = [Joiner(deployment, each, state, live) for each in (accepted, config)]
    all_before, all_after = Day(), Day()
    with scratch_folder() as scratch:
        for name in names:
            before, after = (joiner.joined(name, names[0], scratch) for joiner in joiners)
            if not (before and after and before.digest):
                continue
            after.misdated_share -= before.misdated_share
            if problems := [after.problem] if after.problem else findings(after, Reference([before], []), config):
                return _refusal(deployment, name, problems[0])
            if after.positives.keys() == set(config.labels):
                for total, day in ((all_before, before), (all_after, after)):
                    total.arms |= {f"{arm} on {name}": profile for arm, profile in day.arms.items()}
    problems = findings(all_after, Reference([all_before], []), config)
    return _refusal(deployment, " and ".join(names), problems[0]) if problems else None


def _refusal(deployment: Deployment, days: str, problem: str) -> str:
    return (
        f"{deployment.config_file}: with this edit, {days} would be set aside: {problem}"
        f" Undo the edit. If it is meant, make it in {deployment.config_file}, and run `daily --accept config`."
    )
