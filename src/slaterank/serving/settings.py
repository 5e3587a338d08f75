"""How the server is run, and which arm a request belongs to."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from slaterank import limits
from slaterank.decoding.decode import Search
from slaterank.errors import ConfigError

MAIN = "main"
UPSTREAM = "upstream"
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Arm:
    name: str
    model: str  # a folder, or UPSTREAM for the request's own order
    share: float

    @classmethod
    def parse(cls, text: str) -> "Arm":
        if not (parts := re.fullmatch(r"([\w.-]+)=(.+):(\d*\.?\d+)", text)):
            raise ConfigError(f"--arm {text}: write NAME=MODEL:SHARE, such as new=models/b:0.2 or live=upstream:0.5.")
        return cls(parts[1], parts[2], float(parts[3]))


@dataclass
class Settings:
    model: str | Path
    items: str | Path | None = None
    threads: int = 1
    beam: int = 1
    shortlist: int = 0
    arms: list[Arm] = field(default_factory=list)
    salt: str = ""
    explore: float = 0
    explore_top: int | None = None
    log: str | Path | None = None
    deadline_ms: float | None = None
    cache: Path | None = None  # where large files are kept, to be mapped by all the workers
    policy: str | Path | None = None
    store: str | None = field(default=None, repr=False)  # a URL may hold a password
    histories: dict[str, str] = field(default_factory=dict)  # each column's label
    event_log: str | Path | None = None
    keep_alive: int = limits.KEEP_ALIVE_SECONDS
    drain: int = limits.DRAIN_SECONDS

    def __post_init__(self) -> None:
        Search(beam=self.beam, shortlist=self.shortlist)
        if self.histories and not self.store:
            raise ConfigError("--history needs --store, which keeps the events.")
        if len(set(self.arm_names)) < len(self.arm_names):
            raise ConfigError(f"--arm: each needs a name of its own, and MODEL's is `{MAIN}`.")
        if (total := sum(arm.share for arm in self.arms)) > 1 + _ROUNDING:
            raise ConfigError(f"--arm: the shares add up to {total:g}. They may add up to 1 at most.")
        if not 0 <= self.explore <= 1:
            raise ConfigError(f"--explore must be a share from 0 to 1, not {self.explore}.")

    @property
    def arm_names(self) -> list[str]:
        return [MAIN, *(arm.name for arm in self.arms)]

    def arm_of(self, unit: str) -> str:
        """By a hash of the user and the salt alone, so it is the same in every worker and after every restart."""
        digest = hashlib.blake2b(f"{self.salt}\0{unit}".encode(), digest_size=8).digest()
        point = int.from_bytes(digest, "little") / 2**64
        for arm in self.arms:
            if (point := point - arm.share) < 0:
                return arm.name
        return MAIN
