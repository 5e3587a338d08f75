"""The model being served, and its replacement while requests go on."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from slaterank.errors import SlaterankError
from slaterank.model.folder import signature
from slaterank.model.model import Model, open_model
from slaterank.model.request import rank_request

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


@dataclass
class Settings:
    model: Path
    items: Path | None = None
    threads: int = 1
    beam: int = 1
    shortlist: int = 0


class Current:
    """A request takes `model` once, and keeps it to the end."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._seen = settings, self._signature(settings)
        self.model = self._open()

    def watch(self, stop: threading.Event, on_reload: Callable[[str], None]) -> None:
        while not stop.wait(_POLL_SECONDS):
            if (now := self._signature(self._settings)) == self._seen:
                continue
            self._seen = now
            try:
                self.model = self._open()
            except Exception as error:  # whatever is wrong with the new model, the old one must go on
                log.warning(f"Still serving {self.model._version}, because the new model is broken: {error}")
                on_reload("failed")
            else:
                log.info(f"Now serving {self.model._version}.")
                on_reload("ok")

    def _open(self) -> Model:
        """It answers one request before any user's, which both warms and proves it."""
        settings = self._settings
        model = open_model(settings.model, settings.items, settings.threads)
        items = [{model._encoder.item.name: name} for name in "abc"]
        answer, _ = rank_request(model, {"items": items}, settings.beam, settings.shortlist)
        if any(item["value"] != item["value"] for item in answer["items"]):
            raise SlaterankError(f"{settings.model} gives scores that are not numbers. Train it again.")
        return model

    @staticmethod
    def _signature(settings: Settings) -> tuple[object, ...]:
        return signature(settings.model), settings.items and signature(settings.items)
