"""An exported item tower: id rows are gathered from tables that the workers share, and traced graphs do the rest."""

import threading
from collections.abc import Callable, Mapping

import numpy as np

from slaterank.decoding.backend import ItemStates
from slaterank.decoding.onnx_backend import Graph, input_widths
from slaterank.errors import ModelError
from slaterank.features.layout import Inputs, Layout
from slaterank.io.arrays import Arrays, Buffer

CATALOGUE_TERM = "catalogue_term"
_CACHE_BYTES = 32 << 20  # per worker; 32,768 items at a width of 256


def embedding_ports(layout: Layout) -> dict[str, str]:
    """The graphs' name for each lookup. A feature's own name may be one that ONNX cannot take."""
    return {name: f"embeddings_{at}" for at, name in enumerate(layout.lookups)}


class ItemGraphs:
    def __init__(self, layout: Layout, graphs: Mapping[str, Buffer], tables: Arrays, threads: int | None) -> None:
        shapes = {name: table.shape for name, table in tables.items()}
        if shapes != layout.tables:
            raise ModelError(f"its id tables have the shapes {shapes}, and its config needs {layout.tables}.")
        self._tables = tables
        self._lookups = {port: layout.lookups[name] for name, port in embedding_ports(layout).items()}
        self._layout = layout
        self._states = Graph(graphs["states"], threads)
        self._states.check_widths(input_widths(layout))
        self._catalogue_terms = None
        if fields := layout.fields_of("catalogue"):
            catalogue = Graph(graphs["catalogue"], threads)
            self._catalogue_terms = TermCache(
                lambda inputs: catalogue(self._ports(catalogue, inputs))[0],
                _column_arrays(layout.columns_of(fields) | {"keys": []}),
                layout.config.model.width,
            )

    def __call__(self, inputs: Inputs) -> ItemStates:
        ports = self._ports(self._states, inputs)
        if self._catalogue_terms:
            ports[CATALOGUE_TERM] = self._catalogue_terms(inputs)
        return ItemStates(*self._states(ports))

    def _ports(self, graph: Graph, inputs: Inputs) -> Arrays:
        """The fields of `Gathered` in nn/embedder.py, as far as the graph takes them."""
        first_rows, page_of_row = self._layout.page_bounds(inputs)
        ports = inputs._asdict() | {"first_rows": first_rows, "page_of_row": page_of_row}
        page_ids = inputs.ids[first_rows]
        for port, (table, columns, per_page) in self._lookups.items():
            if port in graph.ports:
                ports[port] = self._tables[table].take((page_ids if per_page else inputs.ids)[:, columns], axis=0)
        return ports


class TermCache:
    """The catalogue's term of recent items, in a direct-mapped cache.

    The key is a hash of the inputs themselves, and not the item's id. So an entry cannot outlive a change of the item.
    """

    def __init__(self, compute: Callable[[Inputs], np.ndarray], columns: dict[str, np.ndarray], width: int) -> None:
        self._compute = compute
        self._columns = columns
        rng = np.random.default_rng(0)
        self._multipliers = {name: rng.integers(2**63, size=len(indexes)) | 1 for name, indexes in columns.items()}
        capacity = _CACHE_BYTES // (4 * width)
        self._keys = np.zeros(capacity, np.int64)  # 0 marks an empty place
        self._terms = np.zeros((capacity, width), np.float32)
        self._lock = threading.Lock()

    def __call__(self, inputs: Inputs) -> np.ndarray:
        keys = self._hashes(inputs)
        places = (keys >> 32) % len(self._keys)
        with self._lock:
            terms = self._terms.take(places, axis=0)
            missed = np.flatnonzero(self._keys[places] != keys)
        if len(missed):
            terms[missed] = self._compute(inputs.take(missed))
            stored = missed[np.unique(places[missed], return_index=True)[1]]  # two items may want one place
            with self._lock:
                self._keys[places[stored]] = keys[stored]
                self._terms[places[stored]] = terms[stored]
        return terms

    def _hashes(self, inputs: Inputs) -> np.ndarray:
        hashes = np.ones(len(inputs.ids), np.int64)
        for name, columns in self._columns.items():
            bits = getattr(inputs, name).take(columns, axis=1).view(np.int32)
            hashes += np.einsum("ij,j->i", bits, self._multipliers[name])
        return hashes


def _column_arrays(columns: dict[str, list[int]]) -> dict[str, np.ndarray]:
    return {name: np.array(indexes) for name, indexes in columns.items() if indexes}
