"""A deployment's versions in a server: each with the deployment's one catalogue."""

from slaterank.deployment.catalogues import current_items, is_saved_with_current, items_for
from slaterank.deployment.configs import config_in_force
from slaterank.deployment.layout import Deployment
from slaterank.deployment.state import State
from slaterank.errors import ModelError
from slaterank.io.storage import revision_of
from slaterank.model.ranker import Ranker
from slaterank.model.storing import read_newer_catalogue, use_catalogue
from slaterank.serving.mapping import LARGE_BYTES
from slaterank.serving.reloading import FollowedModel
from slaterank.serving.settings import Settings


class FollowedVersion(FollowedModel):
    """The one that is named, or else whichever is live."""

    def __init__(self, deployment: Deployment, settings: Settings, version: str | None = None) -> None:
        self._deployment = deployment
        self._version = version
        self._state_revision = revision_of(deployment.state_file)
        self._state = deployment.state()
        super().__init__(deployment.place, settings)

    def _model_signature(self) -> object:
        if (revision := revision_of(self._deployment.state_file)) != self._state_revision:
            self._state = self._deployment.state()
            self._state_revision = revision
        return self._version or self._state.live, self._state.catalogues.current, self._state.rewrites

    def _take_up(self) -> str | None:
        """Where the live version is damaged, the latest earlier one that opens is served, until `daily` repairs it."""
        state = self._state
        errors = []
        for name in [self._version] if self._version else [state.live, *state.fallbacks]:
            try:
                ranker = self._open(self._deployment.models / name)
            except ModelError as error:
                errors.append(error)
                continue
            ranker.version = name
            if not (self._items or is_saved_with_current(state, name)):
                self._use_current_items(ranker, state)
            self._serve(ranker, self._deployment.models / name)
            return f"{name} is served, since the live version cannot be opened: {errors[0]}" if errors else None
        raise errors[0]

    def _use_current_items(self, ranker: Ranker, state: State) -> None:
        table = current_items(self._deployment, state, config_in_force(self._deployment, state).config)
        if table is None:
            return
        items = items_for(ranker, table)
        if self._cache and state.catalogues.current and items.estimated_size() >= LARGE_BYTES:
            self._cache.use_catalogue(ranker, items, f"{ranker.version}-{state.catalogues.current}")
        else:
            use_catalogue(ranker, read_newer_catalogue(ranker, items))
