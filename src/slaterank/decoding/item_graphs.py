"""An exported item tower: id rows are gathered from tables that the workers share, and traced graphs do the rest."""

import threading

import numpy as np

from slaterank.decoding.backend import ItemStates
from slaterank.decoding.onnx_backend import Graph, input_widths
from slaterank.errors import ModelError
from slaterank.features.layout import Inputs, Layout
from slaterank.io.arrays import Arrays

SHARE_PORT = "catalogue_"  # how the names of the ports for the item's share begin
TOWER_STATES = ("vector", "pair_features", "pointwise")
_CACHE_BYTES = 64 << 20  # per worker; 16,384 items in the `reference` preset


def lookup_ports(layout: Layout) -> dict[str, tuple[str, str]]:
    """The graphs' names for each lookup's ids and embeddings. A feature's own name may be one that ONNX cannot take."""
    return {name: (f"ids_{at}", f"embeddings_{at}") for at, name in enumerate(layout.lookups)}


class ItemGraphs:
    """A state that its graph does not give is one column of zeros."""

    def __init__(self, layout: Layout, tower: Graph, catalogue: Graph | None, tables: Arrays) -> None:
        shapes = {name: table.shape for name, table in tables.items()}
        if shapes != layout.tables:
            raise ModelError(f"its id tables have the shapes {shapes}, and its config needs {layout.tables}.")
        tower.check_widths(input_widths(layout))
        self._layout = layout
        self._tower = tower
        self._catalogue = catalogue
        ports_of = lookup_ports(layout)
        self._lookups = [(name, tables[layout.lookups[name].table], *ports) for name, ports in ports_of.items()]
        self._share_ports = [port for port in tower.ports if port.startswith(SHARE_PORT)]
        self._cache = ShareCache([int(tower.ports[port][-1]) for port in self._share_ports]) if catalogue else None

    def __call__(self, inputs: Inputs) -> ItemStates:
        ports = self._ports(self._tower, inputs)
        ports.update(zip(self._share_ports, self._item_shares(inputs), strict=True))
        states = dict(zip(self._tower.outputs, self._tower(ports), strict=True))
        unused = np.zeros((len(inputs.ids), 1), np.float32)
        return ItemStates(*(states.get(f"item_{name}", unused) for name in ItemStates._fields))

    def _item_shares(self, inputs: Inputs) -> list[np.ndarray]:
        if not (self._catalogue and self._cache):
            return []
        keys = self._layout.hash_item_fields(inputs)
        shares, missed = self._cache.get(keys)
        if len(missed):
            computed = self._catalogue(self._ports(self._catalogue, inputs.take(missed)))
            self._cache.put(keys[missed], computed)
            for share, of_missed in zip(shares, computed, strict=True):
                share[missed] = of_missed
        return shares

    def _ports(self, graph: Graph, inputs: Inputs) -> Arrays:
        """The fields of `Gathered` in nn/embedder.py, as far as the graph takes them."""
        first_rows, page_of_row = self._layout.page_bounds(inputs)
        ports = inputs._asdict() | {"first_rows": first_rows, "page_of_row": page_of_row}
        ids = self._layout.looked_up_ids(inputs, first_rows)
        for name, table, ids_port, embeddings_port in self._lookups:
            if embeddings_port in graph.ports:
                ports[ids_port] = ids[name]
                ports[embeddings_port] = table.take(ids[name], axis=0)
        return ports


class ShareCache:
    """The shares of recent items. The oldest entry makes room for a new one.

    The key is a hash of the item fields' inputs, and not the item's id. So an entry cannot outlive a change of the
    item, whether that comes from the catalogue, the store or the request.
    """

    def __init__(self, widths: list[int]) -> None:
        self._capacity = _CACHE_BYTES // (4 * sum(widths))
        self._shares = [np.zeros((self._capacity, width), np.float32) for width in widths]
        self._key_at: list[int | None] = [None] * self._capacity
        self._place_of: dict[int | None, int] = {}
        self._next = 0
        self._lock = threading.Lock()

    def get(self, keys: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """And the rows that it lacks."""
        with self._lock:
            places = np.array([self._place_of.get(key, -1) for key in keys.tolist()])
            return [share.take(places, axis=0) for share in self._shares], (places < 0).nonzero()[0]

    def put(self, keys: np.ndarray, shares: list[np.ndarray]) -> None:
        row_of_key = dict(zip(keys.tolist(), range(self._capacity), strict=False))
        with self._lock:
            places = (self._next + np.arange(len(row_of_key))) % self._capacity
            self._next += len(places)
            for place in places.tolist():
                self._place_of.pop(self._key_at[place], None)
            for key, place in zip(row_of_key, places.tolist(), strict=True):
                self._key_at[place] = key
                self._place_of[key] = place
            for kept, share in zip(self._shares, shares, strict=True):
                kept[places] = share[list(row_of_key.values())]
