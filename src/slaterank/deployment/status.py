"""`status`: what is true of a deployment now. It changes nothing."""

from typing import Any

from slaterank import clock
from slaterank.deployment import health
from slaterank.deployment.configs import config_in_force
from slaterank.deployment.day_outcomes import arm_factors, describe_day, recent_days
from slaterank.deployment.experiments.read_out import read_out
from slaterank.deployment.experiments.sums import sum_days
from slaterank.deployment.heartbeats import live_heartbeats
from slaterank.deployment.layout import Deployment
from slaterank.deployment.policies import policy_in_force, read_record
from slaterank.deployment.timeline import timeline

NEEDS_A_LOOK = 6  # the exit code
_RECENT_DAYS = 10
_RECENT_CHANGES = 30


def status(deployment: Deployment) -> dict[str, Any]:
    state = deployment.state()
    config = config_in_force(deployment, state)
    policy = policy_in_force(deployment, state)
    heartbeats = live_heartbeats(deployment)
    sum_days(deployment, config.config, state)
    experiments = read_out(state, config.config)
    problems = [
        *health.experiment_problems(state, policy.policy, experiments),
        *(refusal for refusal in (policy.refusal, config.refusal) if refusal),
        *health.server_problems(state, heartbeats),
        *health.delays(deployment, state, config.config, heartbeats),
        *health.rule_problems(deployment, state, config.config, policy.policy),
        *health.night_problems(state),
    ]
    return {
        "healthy": not problems,
        "exit_code": NEEDS_A_LOOK if problems else 0,
        "problems": list(dict.fromkeys(problems)),
        "live": {
            "version": state.live,
            "age_days": round(max(0, clock.now() - state.versions[state.live].made) / clock.DAY_SECONDS, 2),
            "learned_through": max(state.learned_days(state.live), default=None),
        },
        "through": state.through,
        "servers": [heartbeat.model_dump() for heartbeat in heartbeats],
        "days": [describe_day(state, name) for name in recent_days(state, _RECENT_DAYS)],
        "arms": arm_factors(state),
        "comparisons": experiments,
        "timeline": [change._asdict() for change in timeline(state, read_record(deployment).notes)[-_RECENT_CHANGES:]],
        "versions": [
            {"version": name, "made": clock.day_of(each.made), "outcome": each.outcome, "gate": each.findings}
            for name, each in state.versions.items()
            if each.is_kept
        ],
    }
