"""Which policy holds in a deployment, and the record of those before it. Servers and commands both add to that."""

import logging
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from slaterank import clock
from slaterank.config import parse_config
from slaterank.config.checks import check_value
from slaterank.config.policy import MAIN, UPSTREAM, Arm, Policy, parse_policy, shares_of
from slaterank.config.yaml_text import read_text
from slaterank.deployment.configs import text_digest, version_config_text
from slaterank.deployment.layout import TRAINED, Deployment
from slaterank.deployment.state import State
from slaterank.errors import ConfigError, SlaterankError
from slaterank.io.atomic import update_file
from slaterank.model.folder import CONFIG, is_model
from slaterank.model.terms import check_servable

log = logging.getLogger(__name__)


class PolicyNote(BaseModel):
    """One policy, from when it was first seen."""

    time: float
    unsure_after: str | None = None  # if nobody watched the file, it may have held since the end of this day
    version: str
    shares: dict[str, float]
    definitions: dict[str, str]  # per arm, a digest of how it builds pages
    control: str

    @classmethod
    def of(cls, policy: Policy, unsure_after: str | None) -> "PolicyNote":
        upstream = next((name for name, arm in policy.arms.items() if arm.model == UPSTREAM and arm.share), None)
        return cls(
            time=clock.now(),
            unsure_after=unsure_after,
            version=policy.version,
            shares=shares_of(policy.arms),
            definitions={name: _definition(arm) for name, arm in policy.arms.items()},
            control=policy.control or upstream or MAIN,
        )

    def splits_alike(self, other: "PolicyNote") -> bool:
        """The order of the arms decides which visitors each has."""
        return (list(self.shares.items()), self.definitions) == (list(other.shares.items()), other.definitions)


class PolicyRecord(BaseModel):
    accepted: Policy | None = None
    notes: list[PolicyNote] = []


@dataclass
class PolicyInForce:
    policy: Policy
    refusal: str | None = None  # of what the file holds now, or of its arms


def policy_in_force(deployment: Deployment, state: State) -> PolicyInForce:
    """A fault in the arms keeps only the earlier arms, so that it cannot hold back a recall in the same edit."""
    origin = str(deployment.policy_file)
    try:
        text = read_text(deployment.policy_file, "A policy is a YAML file with `rules` or `values`.")
        without_arms = parse_policy(text, origin, with_arms=False)
    except ConfigError as error:
        if accepted := read_record(deployment).accepted:
            return PolicyInForce(_with_sound_arms(state, accepted), f"{error} The last accepted policy holds.")
        raise
    try:
        return PolicyInForce(checked_policy(deployment, state, text, origin))
    except ConfigError as error:
        fallback = read_record(deployment).accepted or _without_faulty_arms(deployment, state, text)
        earlier = _with_sound_arms(state, fallback)
        policy = without_arms.model_copy(update={"arms": earlier.arms, "control": earlier.control})
        return PolicyInForce(policy, f"{error} Its rules hold, with the last accepted arms.")


def checked_policy(deployment: Deployment, state: State, text: str, origin: str) -> Policy:
    policy = parse_policy(text, origin)
    for name, arm in policy.arms.items():
        try:
            _check_arm(deployment, state, arm, f"arms.{name}")
        except SlaterankError as error:
            raise ConfigError(f"{origin}: {error}") from None
    return policy


def accept_policy(deployment: Deployment, state: State, was_watched: bool) -> PolicyInForce:
    """The policy in force, which from now on is the one to fall back on. `was_watched`: it has only just changed."""
    in_force = policy_in_force(deployment, state)

    def with_it(data: bytes | None) -> bytes:
        record = _record_of(data)
        policy = policy_in_force(deployment, state).policy  # another writer may have seen a later edit
        if policy != record.accepted:
            note = PolicyNote.of(policy, None if was_watched else state.through or "")
            record = PolicyRecord(accepted=policy, notes=[*record.notes, note])
        return record.model_dump_json(exclude_none=True).encode()

    try:
        if read_record(deployment).accepted != in_force.policy:
            update_file(deployment.policies_file, with_it)
    except OSError as error:  # the policy must hold all the same
        log.warning(f"{deployment.policies_file} cannot be written: {error.strerror or error}.")
    return in_force


def read_record(deployment: Deployment) -> PolicyRecord:
    with suppress(FileNotFoundError):
        return _record_of(deployment.policies_file.read_bytes())
    return PolicyRecord()


def _record_of(data: bytes | None) -> PolicyRecord:
    with suppress(ValidationError):
        return PolicyRecord.model_validate_json(data or b"{}")
    return PolicyRecord()


def _check_arm(deployment: Deployment, state: State, arm: Arm, where: str) -> None:
    version = arm.own_model or state.live
    folder = deployment.version_folder(state, version)
    if state.versions[version].outcome == "held back" and not is_model(folder / TRAINED):
        raise ConfigError(
            f"{where}: {version} was held back. First: slaterank deploy {folder} {deployment.place} --challenger"
        )
    if arm.value or arm.rules:
        config = parse_config(version_config_text(deployment, version), CONFIG)
        check_value(config, arm.value, f"{where}.value")
        check_servable(config, arm.rules, f"{where}.rules")


def _without_faulty_arms(deployment: Deployment, state: State, text: str) -> Policy:
    """For when no policy was accepted before. A holdback must outlast a mistake in another arm."""
    policy = Policy()
    with suppress(ConfigError):
        policy = parse_policy(text, "")
    arms = {}
    for name, arm in policy.arms.items():
        with suppress(SlaterankError):
            _check_arm(deployment, state, arm, name)
            arms[name] = arm
    return Policy(arms=arms, control=policy.control if policy.control in arms else None)


def _with_sound_arms(state: State, policy: Policy) -> Policy:
    """An arm whose version is gone gets the live one, so that no visitor changes arms."""
    kept = {None, UPSTREAM, *(name for name, version in state.versions.items() if version.is_kept)}
    gone = {name: arm.model_copy(update={"model": None}) for name, arm in policy.arms.items() if arm.model not in kept}
    return policy.model_copy(update={"arms": policy.arms | gone})


def _definition(arm: Arm) -> str:
    return text_digest(arm.model_dump_json(exclude={"share"}, exclude_defaults=True))
