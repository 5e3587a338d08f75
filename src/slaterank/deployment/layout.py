"""Where a deployment keeps what, and the reading and writing of its state."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from slaterank.config import Config
from slaterank.config.events import AMOUNT, usual_events
from slaterank.config.policy import Policy
from slaterank.deployment.state import LAYOUT, State
from slaterank.errors import ConfigError, ModelError, nearest
from slaterank.io.atomic import replacing, write_bytes
from slaterank.io.objects import ObjectPath
from slaterank.io.reading import Source
from slaterank.io.settings_files import load_config, load_policy
from slaterank.io.storage import Place, locate
from slaterank.model.folder import is_model
from slaterank.model.ranker import Ranker
from slaterank.model.storing import open_ranker

TRAINED = "trained"  # inside a version's folder, which is itself the exported form
_DAY = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True)
class Deployment:
    place: Place

    @classmethod
    def find(cls, where: str | Place) -> "Deployment | None":
        place = locate(where)
        is_one = (place / "state.json").is_file() and not is_model(place) and (place / "models").is_dir()
        return cls(place) if is_one else None

    @classmethod
    def open(cls, where: str | Place) -> "Deployment":
        if deployment := cls.find(where):
            return deployment
        raise ConfigError(f"{where} is not a deployment. `slaterank deploy MODEL {where}` makes one.")

    @property
    def config_file(self) -> Place:
        return self.place / "config.yaml"

    @property
    def policy_file(self) -> Place:
        return self.place / "policy.yaml"

    @property
    def state_file(self) -> Place:
        return self.place / "state.json"

    @property
    def served(self) -> Place:
        return self.place / "served"

    @property
    def events(self) -> Place:
        return self.place / "events"

    @property
    def requests(self) -> Place:
        return self.place / "requests"

    @property
    def forgotten(self) -> Place:
        return self.place / "forgotten"

    @property
    def logs(self) -> Place:
        return self.place / "logs"

    @property
    def models(self) -> Place:
        return self.place / "models"

    @property
    def catalogues(self) -> Place:
        return self.place / "catalogues"

    def log_file(self, day: str) -> Place:
        return self.logs / day / "log.parquet"

    def report_file(self, day: str) -> Place:
        return self.place / "reports" / f"{day}.html"

    def config(self) -> Config:
        """With each label's events settled."""
        config = load_config(self.config_file)
        for label, usual in usual_events(config.labels).items():
            event = config.events.setdefault(label, usual)
            event.window = event.window or usual.window
            event.amount = event.amount or (AMOUNT if usual.amount else None)
        for event in config.events.values():
            event.window = event.window or "30m"
        return config

    def policy(self) -> Policy:
        return load_policy(self.policy_file)

    def store(self, state: State) -> str | None:
        """A local deployment's own SQLite file moves with it."""
        is_own = state.store and "://" not in state.store and isinstance(self.place, Path)
        return str(self.place / state.store) if is_own and state.store else state.store

    def version_folder(self, state: State, name: str) -> Place:
        kept = [name for name, version in state.versions.items() if version.is_kept]
        if name not in kept:
            raise ConfigError(f"{self.place} has no version '{name}' any more, or never had. {nearest(name, kept)}")
        return self.models / name

    def open_version(self, name: str, trained: bool = False, items: Source = None) -> Ranker:
        ranker = open_ranker(trained_form(self.models / name) if trained else self.models / name, items)
        ranker.version = name
        return ranker

    def state(self) -> State:
        return self._parse(self.state_file.read_bytes())

    def create_state(self, state: State) -> None:
        write_bytes(self.state_file, _readable_json(state))

    def update_state(self, change: Callable[[State], State]) -> State:
        """`change` gets the state as it is now, and nobody else writes in between. It may be called again."""
        file = self.state_file
        if isinstance(file, ObjectPath):
            while True:
                data, revision = file.read_tagged()
                state = change(self._parse(data))
                if file.write_if(_readable_json(state), revision):
                    return state
        with replacing(file) as partial:  # which holds a lock
            state = change(self.state())
            partial.write_bytes(_readable_json(state))
        return state

    def _parse(self, data: bytes) -> State:
        try:
            layout = json.loads(data)["layout"]
            state = State.model_validate_json(data) if layout <= LAYOUT else None
        except (ValidationError, ValueError, KeyError, TypeError):
            raise ModelError(f"{self.state_file} is damaged. Restore it from a copy.") from None
        if state is None:
            raise ModelError(f"{self.place} has layout {layout}, and this slaterank reads {LAYOUT}. Upgrade slaterank.")
        return state


def _readable_json(state: State) -> bytes:
    """A figure that is not finite would be written as null, and the state could never be read again."""
    State.model_validate_json(text := state.model_dump_json())
    return text.encode()


def trained_form(place: Place) -> Place:
    return place / TRAINED if is_model(place / TRAINED) else place


def open_model(where: str | Place, items: Source = None, trained: bool = False) -> Ranker:
    """A model's folder, or a deployment's live version under its policy. `trained` asks for the PyTorch weights."""
    if deployment := Deployment.find(where):
        return deployment.open_version(deployment.state().live, trained, items).under(deployment.policy())
    place = locate(where)
    return open_ranker(trained_form(place) if trained else place, items)


def days_in(folder: Place) -> list[str]:
    """The names of its dated folders."""
    return sorted(entry.name for entry in folder.iterdir() if _DAY.fullmatch(entry.name)) if folder.is_dir() else []
