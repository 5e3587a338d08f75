"""How the server is run."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from slaterank import limits
from slaterank.config.policy import Arm, check_arms
from slaterank.decoding.decode import Search
from slaterank.deployment.layout import Deployment
from slaterank.errors import ConfigError
from slaterank.io.storage import Place


@dataclass
class Settings:
    """What is left out comes from the deployment, the policy or the model."""

    model: str | Path
    items: str | Path | None = None
    threads: int = 1
    beam: int = 1
    shortlist: int | None = None
    arms: dict[str, Arm] = field(default_factory=dict)
    salt: str = ""
    explore: float | None = None
    explore_top: int | None = None
    log: str | Place | None = None
    deadline_ms: float | None = None
    cache: Path | None = None  # where large files are kept, to be shared by all the workers
    journal: Path | None = None  # a local folder that outlives the server
    policy: str | Place | None = None
    store: str | None = field(default=None, repr=False)  # a URL may hold a password
    histories: dict[str, str] = field(default_factory=dict)  # each column's label
    event_log: str | Place | None = None
    keep_alive: int = limits.KEEP_ALIVE_SECONDS
    drain: int = limits.DRAIN_SECONDS
    deployment: Deployment | None = field(init=False)

    def __post_init__(self) -> None:
        self.deployment = deployment = Deployment.find(self.model)
        if deployment and (self.arms or self.explore is not None):
            raise ConfigError(
                "A deployment's read-out trusts its policy, so it takes no --arm and no --explore. Write `arms` and"
                f" `explore` in {deployment.policy_file}."
            )
        if deployment:
            self.log = self.log or deployment.served
            self.event_log = self.event_log or deployment.events
            self.store = self.store or deployment.store(deployment.state())
        Search(beam=self.beam, shortlist=self.shortlist or 0)
        if self.histories and not self.store:
            raise ConfigError("--history needs --store, which keeps the events.")
        check_arms(self.arms, "--arm")
        if not 0 <= (self.explore or 0) <= 1:
            raise ConfigError(f"--explore must be a share from 0 to 1, not {self.explore}.")


def parse_arms(texts: Iterable[str]) -> dict[str, Arm]:
    arms = {}
    for text in texts:
        parts = re.fullmatch(r"([\w.-]+)=(.+):(\d*\.?\d+)", text)
        if not parts or float(parts[3]) > 1:
            raise ConfigError(f"--arm {text}: write NAME=MODEL:SHARE, such as new=models/b:0.2 or live=upstream:0.5.")
        if parts[1] in arms:
            raise ConfigError(f"--arm: each needs a name of its own, and '{parts[1]}' comes twice.")
        arms[parts[1]] = Arm(model=parts[2], share=float(parts[3]))
    return arms
