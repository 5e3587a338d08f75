"""What is served at one moment: each arm's model under the policy. A changed file replaces it whole."""

import hashlib
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from slaterank.config import Config
from slaterank.config.policy import MAIN, UPSTREAM, Arm, Policy
from slaterank.errors import ConfigError
from slaterank.io.formats.raw import fold
from slaterank.io.settings_files import load_policy
from slaterank.io.storage import Place, locate
from slaterank.model.ranker import Ranker
from slaterank.model.rule_watch import RuleWatch
from slaterank.serving.reloading import Followed, FollowedFile, FollowedModel
from slaterank.serving.settings import Settings

log = logging.getLogger(__name__)


@dataclass
class Lineup:
    """A request takes it once, and keeps it to the end."""

    rankers: dict[str, Ranker]  # by arm. One that keeps the request's order has none
    written_at: dict[str, float]
    arms: dict[str, Arm]  # besides MAIN
    salt: str
    explore: float
    config: Config  # a deployment's own, which may be ahead of the model's
    histories: dict[str, str]  # each column's label
    logged_fields: set[str]
    log_fields: list[str]  # those that the policy names for their own sake
    rule_watch: RuleWatch

    @property
    def main(self) -> Ranker:
        return self.rankers[MAIN]

    @property
    def shares(self) -> dict[str, float]:
        others = {name: arm.share for name, arm in self.arms.items()}
        return {MAIN: max(0.0, round(1 - sum(others.values()), 9))} | others

    @cached_property
    def spellings(self) -> dict[str, str]:
        return {fold(name): name for name in sorted(self.logged_fields)}

    def arm_of(self, unit: str) -> str:
        """By a hash of the unit and the salt alone, so it is the same in every worker and after every restart.

        The arms take their shares from the two ends of the hash's range in turn, and MAIN has the middle. So an arm
        whose share is raised keeps its users, and with up to two arms besides MAIN, no other arm's users move.
        """
        digest = hashlib.blake2b(f"{self.salt}\0{unit}".encode(), digest_size=8).digest()
        point = int.from_bytes(digest, "little") / 2**64
        from_ends = [point, 1 - point]
        for at, (name, arm) in enumerate(self.arms.items()):
            from_ends[at % 2] -= arm.share
            if from_ends[at % 2] < 0:
                return name
        return MAIN


class LineupKeeper:
    def __init__(self, settings: Settings, on_change: Callable[[Lineup], None]) -> None:
        self._settings = settings
        self._on_change = on_change
        self._changing = threading.Lock()
        self._main = FollowedModel(settings.model, settings)
        self._of_arms: dict[str, FollowedModel] = {}  # by what the arm names
        deployment = settings.deployment
        self._config = deployment and FollowedFile(deployment.config_file, lambda _: deployment.config())
        self._policy = FollowedFile(locate(settings.policy), self._open_policy) if settings.policy else None
        if not self._policy:
            self._open_arms(settings.arms or {})
        self._rebuild()

    def follow_models(self) -> list[str]:
        """Gives `ok` or `failed` for each change."""
        return self._follow([self._main, *self._of_arms.values()])

    def follow_policy(self) -> list[str]:
        return self._follow([followed_file for followed_file in (self._policy, self._config) if followed_file])

    def _follow(self, followed: list[Followed]) -> list[str]:
        results = [result for source in followed if (result := source.poll())]
        if "ok" in results:
            self._rebuild()
        return results

    def _open_policy(self, file: Place) -> Policy:
        """A policy whose arms' models cannot be opened is broken as a whole."""
        policy = load_policy(file)
        self._open_arms(self._settings.arms or policy.arms)
        return policy

    def _open_arms(self, arms: dict[str, Arm]) -> None:
        deployment = self._settings.deployment
        opened = {}
        for name in {arm.model for arm in arms.values()} - {UPSTREAM}:
            is_version = deployment and not self._settings.arms
            place = deployment.version_folder(deployment.state(), name) if deployment and is_version else name
            opened[name] = self._of_arms.get(name) or FollowedModel(place, self._settings, name if is_version else None)
        with self._changing:
            self._of_arms = opened

    def _rebuild(self) -> None:
        settings = self._settings
        with self._changing:
            policy = self._policy.value if self._policy else None
            arms = settings.arms or (policy.arms if policy else {})
            if any(arm.model not in (UPSTREAM, *self._of_arms) for arm in arms.values()):
                return  # a new policy is half way in, and its thread comes here next
            models = {MAIN: self._main} | {
                name: self._of_arms[arm.model] for name, arm in arms.items() if arm.model != UPSTREAM
            }
            rankers = {arm: model.ranker.under(policy) for arm, model in models.items()}
            config = self._config.value if self._config else rankers[MAIN].config
            histories = (config.histories if settings.store else {}) | settings.histories
            self._check_histories(histories, rankers[MAIN].config)
            used = [_used_fields(of_arm) for of_arm in (config, *(ranker.config for ranker in rankers.values()))]
            self.lineup = Lineup(
                rankers=rankers,
                written_at={arm: model.written_at for arm, model in models.items()},
                arms=arms,
                salt=settings.salt,
                explore=(policy.explore if policy else 0) if settings.explore is None else settings.explore,
                config=config,
                histories=histories,
                logged_fields=set(histories).union(*used, policy.columns if policy else ()),
                log_fields=policy.log_fields if policy else [],
                rule_watch=rankers[MAIN].rule_watch(),
            )
            self._on_change(self.lineup)

    def _check_histories(self, histories: dict[str, str], config: Config) -> None:
        for name in histories:
            feature = config.features.get(name)
            if feature and feature.kind != "history":
                raise ConfigError(f"--history {name}: the model reads that column as a {feature.kind}.")
            if not feature:
                log.warning(f"The model has no feature '{name}', so that history is only logged.")
        for name, feature in config.features.items() if self._settings.store or self._settings.deployment else ():
            if feature.kind == "history" and name not in histories:
                log.warning(
                    f"Nothing fills the history '{name}', so each request must bring it. To have a store keep it,"
                    f" write events: {{{config.labels[0]}: {{history: {name}}}}} in the config."
                )


def _used_fields(config: Config) -> set[str]:
    roles = config.columns
    rules = config.rank.rules
    named = {*config.features, *config.money.values(), *(check.by for check in config.gate), "upstream_rank"}
    named |= {roles.item, roles.time or "time", roles.upstream_rank, roles.boost, roles.product, roles.visitor}
    named |= {roles.weight, *(rule.column for rule in rules), *(name for rule in rules for name in rule.when or {})}
    return {name for name in named if name}
