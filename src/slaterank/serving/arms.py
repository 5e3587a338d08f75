"""What is served at one moment: each arm's model under the policy. A changed file replaces it whole."""

import hashlib
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from slaterank.config import Config
from slaterank.config.policy import MAIN, UPSTREAM, Arm, Policy, shares_of
from slaterank.deployment.configs import config_in_force
from slaterank.deployment.layout import Deployment, entries_of
from slaterank.deployment.policies import PolicyInForce, accept_policy
from slaterank.errors import ConfigError, SlaterankError
from slaterank.io.formats.raw import fold
from slaterank.io.settings_files import load_policy
from slaterank.io.storage import locate
from slaterank.model.ranker import Ranker
from slaterank.model.rule_watch import RuleWatch
from slaterank.serving.reloading import Followed, FollowedFile, FollowedModel, build_trial_page
from slaterank.serving.settings import Settings
from slaterank.serving.versions import FollowedVersion

log = logging.getLogger(__name__)

_POLICY_POLL_SECONDS = 1  # in object storage
_CONFIG_POLL_SECONDS = 10


@dataclass
class Arms:
    """A request takes it once, and keeps it to the end."""

    rankers: dict[str, Ranker]  # by arm. One that keeps the request's order has MAIN's model, for its rules
    written_at: dict[str, float]
    definitions: dict[str, Arm]  # of those besides MAIN
    salt: str
    explore: float
    config: Config  # a deployment's own, which may be ahead of the model's
    histories: dict[str, str]  # each column's label
    labels: list[str]  # that an event may have
    logged_fields: set[str]
    log_fields: list[str]  # those that the policy names for their own sake
    rule_watch: RuleWatch

    @property
    def main(self) -> Ranker:
        return self.rankers[MAIN]

    @property
    def scoring_rankers(self) -> dict[str, Ranker]:
        return {arm: ranker for arm, ranker in self.rankers.items() if self.version_of(arm) != UPSTREAM}

    @cached_property
    def shares(self) -> dict[str, float]:
        return shares_of(self.definitions)

    @cached_property
    def spellings(self) -> dict[str, str]:
        return {fold(name): name for name in sorted(self.logged_fields)}

    def version_of(self, arm: str) -> str:
        keeps_the_order = arm in self.definitions and self.definitions[arm].model == UPSTREAM
        return UPSTREAM if keeps_the_order else self.rankers[arm].version

    def arm_of(self, unit: str) -> str:
        """By a hash of the unit and the salt alone, so it is the same in every worker and after every restart.

        The arms take their shares from the two ends of the hash's range in turn, and MAIN has the middle. So an arm
        whose share is raised keeps its users, and with up to two arms besides MAIN, no other arm's users move.
        """
        digest = hashlib.blake2b(f"{self.salt}\0{unit}".encode(), digest_size=8).digest()
        point = int.from_bytes(digest, "little") / 2**64
        from_ends = [point, 1 - point]
        for at, (name, arm) in enumerate(self.definitions.items()):
            from_ends[at % 2] -= arm.share
            if from_ends[at % 2] < 0:
                return name
        return MAIN


class ArmsKeeper:
    def __init__(self, settings: Settings, on_change: Callable[[Arms], None]) -> None:
        self._settings = settings
        self._on_change = on_change
        self._changing = threading.Lock()
        self._of_arms: dict[str, FollowedModel] = {}  # by what the arm names
        self._config: FollowedFile[Config] | None = None
        self._policy: FollowedFile[Policy] | None = None
        self._built_from: list[object] = []
        self._failure: str | None = None  # of files that are sound each, and do not fit together
        if deployment := settings.deployment:
            self._main: FollowedModel = FollowedVersion(deployment, settings)
            self._config = FollowedFile(deployment.config_file, lambda: _config_of(deployment), _CONFIG_POLL_SECONDS)
        else:
            self._main = FollowedModel(locate(settings.model), settings)
        if policy_file := locate(settings.policy) if settings.policy else deployment and deployment.policy_file:
            self._policy = FollowedFile(policy_file, self._open_policy, _POLICY_POLL_SECONDS)
        else:
            self._open_arms(settings.arms)
        self._rebuild()

    @property
    def refusals(self) -> list[str]:
        followed = (self._policy, self._config, self._main, *self._of_arms.values())
        refusals = [*(each.refusal for each in followed if each), self._failure]
        return [refusal for refusal in refusals if refusal]

    def follow_models(self) -> list[str]:
        """Gives `ok` or `failed` for each change."""
        return self._follow([self._main, *self._of_arms.values()])

    def follow_policy(self) -> list[str]:
        results = self._follow([followed_file for followed_file in (self._policy, self._config) if followed_file])
        if results and not self._failure:
            named = {arm.model for arm in self.arms.definitions.values()}
            self._of_arms = {name: model for name, model in self._of_arms.items() if name in named}
        return results

    def _follow(self, followed: list[Followed]) -> list[str]:
        results = [result for source in followed if (result := source.poll())]
        if results:  # one that has failed may have been taken up in part
            self._failure = None
            try:
                self._rebuild()
            except SlaterankError as error:
                self._failure = f"The server goes on as before the last change: {error}"
                log.error(self._failure)
                return ["failed"] * len(results)
        return results

    def _open_policy(self) -> tuple[Policy, str | None]:
        settings = self._settings
        if settings.deployment and not settings.policy:
            in_force = accept_policy(settings.deployment, settings.deployment.state(), was_watched=bool(self._policy))
        else:
            in_force = PolicyInForce(load_policy(settings.policy or ""))
        problem = self._open_arms(settings.arms or in_force.policy.arms)
        return in_force.policy, in_force.refusal or problem

    def _open_arms(self, arms: dict[str, Arm]) -> str | None:
        """An arm whose model cannot be opened gets MAIN's, so that it holds no rule back. Gives why, if there is one.

        Outside a deployment, a server does not start so.
        """
        deployment = self._settings.deployment
        opened = {}
        problem = None
        for arm, name in ((arm, each.own_model) for arm, each in arms.items() if each.own_model):
            try:
                opened[name] = self._of_arms.get(name) or (
                    FollowedVersion(deployment, self._settings, name)
                    if deployment
                    else FollowedModel(locate(name), self._settings)
                )
            except SlaterankError as error:
                if not (deployment or self._built_from):
                    raise
                problem = f"The arm '{arm}' is served by {MAIN}'s model, since its own cannot be opened: {error}"
        with self._changing:
            self._of_arms = self._of_arms | opened  # the earlier ones serve until the new policy does
        return problem

    def _rebuild(self) -> None:
        settings = self._settings
        with self._changing:
            policy = self._policy.value if self._policy else None
            definitions = settings.arms or (policy.arms if policy else {})
            models = {MAIN: self._main}
            models |= {name: self._of_arms.get(arm.model or "", self._main) for name, arm in definitions.items()}
            config = self._config.value if self._config else self._main.ranker.config
            built_from: list[object] = [policy, config, *(id(model.ranker) for model in models.values())]
            if built_from == self._built_from:
                return
            rankers = {name: model.ranker.under(policy, definitions.get(name)) for name, model in models.items()}
            for ranker in rankers.values():
                build_trial_page(ranker, settings)
            histories = self._histories(config, rankers[MAIN].config)
            used = [_used_fields(of_arm) for of_arm in (config, *(ranker.config for ranker in rankers.values()))]
            self.arms = Arms(
                rankers=rankers,
                written_at={arm: model.written_at for arm, model in models.items()},
                definitions=definitions,
                salt=settings.salt,
                explore=(policy.explore if policy else 0) if settings.explore is None else settings.explore,
                config=config,
                histories=histories,
                labels=self._labels(config, rankers[MAIN].config, histories),
                logged_fields=set(histories).union(*used, policy.columns if policy else ()),
                log_fields=policy.log_fields if policy else [],
                rule_watch=rankers[MAIN].rule_watch(),
            )
            self._built_from = built_from
            self._on_change(self.arms)

    def _labels(self, config: Config, of_model: Config, histories: dict[str, str]) -> list[str]:
        """With all that a deployment has had events of. A tracker goes on sending a label after a rollback."""
        earlier = []
        if deployment := self._settings.deployment:
            with suppress(OSError, SlaterankError):  # an outage of the storage must hold no rule back
                earlier = [folder.name for folder in entries_of(deployment.events)]
        return list(dict.fromkeys((*config.labels, *of_model.labels, *config.events, *histories.values(), *earlier)))

    def _histories(self, config: Config, of_model: Config) -> dict[str, str]:
        """Those that the store fills, each with its label. No edit of the config stops a server."""
        settings = self._settings
        histories = (config.histories if settings.store else {}) | settings.histories
        for name in list(histories):
            feature = of_model.features.get(name)
            if not feature:
                log.warning(f"The model has no feature '{name}', so that history is only logged.")
            elif feature.kind != "history" and name in settings.histories:
                raise ConfigError(f"--history {name}: the model reads that column as a {feature.kind}.")
            elif feature.kind != "history":
                log.warning(f"The model reads '{name}' as a {feature.kind}, so no history is put there. Rename it.")
                del histories[name]
        for name, feature in of_model.features.items() if settings.store or settings.deployment else ():
            if feature.kind == "history" and name not in histories:
                log.warning(
                    f"Nothing fills the history '{name}', so each request must bring it. To have a store keep it,"
                    f" write events: {{{of_model.labels[0]}: {{history: {name}}}}} in the config."
                )
        return histories


def _config_of(deployment: Deployment) -> tuple[Config, str | None]:
    in_force = config_in_force(deployment, deployment.state())
    return in_force.config, in_force.refusal


def _used_fields(config: Config) -> set[str]:
    roles = config.columns
    rules = config.rank.rules
    named = {*config.features, *config.money.values(), *(check.by for check in config.gate), "upstream_rank"}
    named |= {roles.item, roles.time or "time", roles.upstream_rank, roles.boost, roles.product, roles.visitor}
    named |= {roles.weight, *(rule.column for rule in rules), *(name for rule in rules for name in rule.when or {})}
    return {name for name in named if name}
