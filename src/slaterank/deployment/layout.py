"""Where a deployment keeps what, and the reading and writing of its state."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from slaterank import clock
from slaterank.deployment.state import LAYOUT, State
from slaterank.errors import ConfigError, ModelError, NoFiles, nearest
from slaterank.io.atomic import update_file, write_bytes
from slaterank.io.reading import Split, whole_files
from slaterank.io.storage import Place, locate
from slaterank.model.folder import is_model
from slaterank.model.migrations.deployments import upgrade_state
from slaterank.model.ranker import Ranker
from slaterank.model.storing import open_ranker

TRAINED = "trained"  # inside a version's folder, which is itself the exported form
_STATE_COPY = ".state-copy.json"
_DAY = re.compile(r"\d{4}-\d\d-\d\d")


class Deployment:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.config_file = place / "config.yaml"
        self.policy_file = place / "policy.yaml"
        self.policies_file = place / "policies.json"
        self.state_file = place / "state.json"
        self.models = place / "models"
        self.catalogues = place / "catalogues"
        self.graph_templates = place / "graphs"
        self.served = place / "served"
        self.events = place / "events"
        self.requests = place / "requests"
        self.forgotten = place / "forgotten"
        self.logs = place / "logs"
        self.heartbeats = place / "servers"

    @classmethod
    def find(cls, where: str | Place) -> "Deployment | None":
        place = locate(where)
        has_state = (place / "state.json").is_file() or (place / _STATE_COPY).is_file()
        is_one = has_state and not is_model(place) and (place / "models").is_dir()
        return cls(place) if is_one else None

    @classmethod
    def open(cls, where: str | Place) -> "Deployment":
        if deployment := cls.find(where):
            return deployment
        raise ConfigError(f"{where} is not a deployment. `slaterank deploy MODEL {where}` makes one.")

    def log_file(self, day: str) -> Place:
        return self.logs / day / "log.parquet"

    def report_file(self, day: str) -> Place:
        return self.place / "reports" / f"{day}.html"

    def store(self, state: State) -> str | None:
        """A local deployment's own SQLite file moves with it."""
        is_own = state.store and "://" not in state.store and isinstance(self.place, Path)
        return str(self.place / state.store) if is_own and state.store else state.store

    def version_folder(self, state: State, name: str) -> Place:
        kept = [name for name, version in state.versions.items() if version.is_kept]
        if name not in kept:
            raise ConfigError(f"{self.place} has no version '{name}' any more, or never had. {nearest(name, kept)}")
        return self.models / name

    def open_version(self, name: str, trained: bool = False) -> Ranker:
        """With the catalogue that it was saved with."""
        ranker = open_ranker(trained_form(self.models / name) if trained else self.models / name)
        ranker.version = name
        return ranker

    def state(self) -> State:
        with suppress(FileNotFoundError):
            return self._state_of(self.state_file.read_bytes())
        return self._state_of(None)

    def create_state(self, state: State) -> None:
        for file in (self.state_file, self.place / _STATE_COPY):
            write_bytes(file, _readable_json(state))

    def update_state(self, change: Callable[[State], State]) -> State:
        """`change` gets the state as it is now, and nobody else writes in between. It may be called again."""
        written: list[State] = []

        def changed(data: bytes | None) -> bytes:
            written.append(change(self._state_of(data)))
            return _readable_json(written[-1])

        update_file(self.state_file, changed)
        write_bytes(self.place / _STATE_COPY, _readable_json(written[-1]))
        return written[-1]

    def _state_of(self, data: bytes | None) -> State:
        """A state that is damaged or gone is read from its copy."""
        if data and (state := self._parse(data)):
            return state
        with suppress(FileNotFoundError):
            if state := self._parse((self.place / _STATE_COPY).read_bytes()):
                return state
        raise ModelError(f"{self.state_file} is damaged. Restore it from a copy.")

    def _parse(self, data: bytes) -> State | None:
        with suppress(ValueError, KeyError, TypeError):
            raw = json.loads(data)
            if (layout := raw["layout"]) > LAYOUT:
                raise ModelError(
                    f"{self.place} has layout {layout}, and this slaterank reads {LAYOUT}. Upgrade slaterank."
                )
            return State.model_validate(upgrade_state(raw))
        return None


def _readable_json(state: State) -> bytes:
    """A figure that is not finite would be written as null, and the state could never be read again."""
    State.model_validate_json(text := state.model_dump_json())
    return text.encode()


def trained_form(place: Place) -> Place:
    return place / TRAINED if is_model(place / TRAINED) else place


def days_in(folder: Place) -> list[str]:
    """The names of its dated folders."""
    return [name for name in _named_as_days(folder) if _is_date(name)]


def false_days_in(folder: Place) -> list[Place]:
    """Such as 2026-02-30."""
    return [folder / name for name in _named_as_days(folder) if not _is_date(name)]


def files_in(source: Place) -> list[Split]:
    """None, where a folder has no data yet."""
    try:
        return whole_files(source)
    except NoFiles:
        return []


def entries_of(folder: Place) -> list[Place]:
    """But for hidden ones. A folder that is not there has none."""
    return [entry for entry in folder.iterdir() if not entry.name.startswith(".")] if folder.is_dir() else []


def _named_as_days(folder: Place) -> list[str]:
    return sorted(entry.name for entry in entries_of(folder) if _DAY.fullmatch(entry.name))


def _is_date(name: str) -> bool:
    with suppress(ValueError):
        return clock.day_number(name) >= 0
    return False
