"""The network's calls as ONNX graphs: the item's share, the item tower, the first layer, and one step.

Tracing is slow, and so is importing what it needs. `graph_templates.py` keeps the results, and puts weights into them.
"""

import contextlib
import copy
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch import Tensor, nn
from torch._dynamo import config as dynamo_config

from slaterank.decoding.backend import cache_widths
from slaterank.decoding.item_graphs import SHARE_PORT, TOWER_STATES, lookup_ports
from slaterank.decoding.onnx_backend import CACHE_PORTS
from slaterank.features.layout import Inputs
from slaterank.io.arrays import Buffer
from slaterank.model.graph_templates import quiet_libraries
from slaterank.nn.attention import Projections
from slaterank.nn.embedder import Gathered
from slaterank.nn.inputs import DeviceInputs
from slaterank.nn.network import ItemStates, KVCache, Network

log = logging.getLogger(__name__)

Ports = dict[str, Tensor]
_MANY_FIELDS = 300
_NO_LIMIT = 2**62
# Sizes to trace at. They differ from each other, and are above 1, or the exporter would freeze or equate them.
_PAGES = 2
_ROWS_PER_PAGE = 3
_PLACED = 5


class _Call(nn.Module):
    """One of the network's calls, on a flat list of tensors."""

    def __init__(self, network: Network, function: Callable[[Network, Ports], Sequence[Tensor]], ports: Ports) -> None:
        super().__init__()
        self.network = network
        self.function = function
        self.port_names = list(ports)

    def forward(self, arrays: list[Tensor]) -> Any:
        outputs = self.function(self.network, dict(zip(self.port_names, arrays, strict=True)))
        return [output.clone() for output in outputs]  # an output may not be an input, or another output


def trace(network: Network, sample: Inputs) -> dict[str, Buffer]:
    """Each graph takes the weights as further inputs, so it serves any network of this layout."""
    layout = network.layout
    network = copy.deepcopy(network, {id(layout): layout, id(network.embedder.tables): nn.ModuleList()})
    item_ports = _item_ports(network, sample)
    calls: dict[str, tuple[Callable[[Network, Ports], Sequence[Tensor]], Ports, list[str]]] = {}
    share_groups = {}
    with torch.no_grad():
        if layout.fields_of("item"):
            share = network.item_share(_gathered(network, item_ports))
            share_groups = {f"{SHARE_PORT}{at}": group for at, group in enumerate(share)}
            calls["catalogue"] = (_item_share, dict(item_ports), list(share_groups))
            item_ports |= {port: share[group] for port, group in share_groups.items()}
        tower = partial(_item_tower, share_groups)
        vectors, pair_features, pointwise = tower(network, item_ports)
        states = ItemStates(vectors, *network.first_layer(vectors), pair_features, pointwise)
    calls["tower"] = (tower, item_ports, [f"item_{name}" for name in TOWER_STATES])
    if network.decoder.layers:
        calls["first-layer"] = (_first_layer, {"vector": vectors}, [f"item_{name}" for name in Projections._fields])

    step_ports = {name: part.unflatten(0, (_PAGES, -1)).clone() for name, part in states._asdict().items()}
    for name, width in zip(CACHE_PORTS, cache_widths(layout), strict=True):
        step_ports[name] = torch.zeros(_PAGES, _PLACED, width)
    calls["step"] = (_step, step_ports, ["logits", *(f"new_{name}" for name in KVCache._fields)])

    is_large = len(layout.fields) > _MANY_FIELDS
    log.info("Tracing the graphs. With so many inputs, that can take a minute." if is_large else "Tracing the graphs.")
    graphs: dict[str, Buffer] = {}
    for at, (name, (function, ports, outputs)) in enumerate(calls.items(), 1):
        log.debug(f"Tracing graph {at} of {len(calls)}, `{name}`.")
        with quiet_libraries(), _fast_tracing():
            graphs[name] = _graph(_Call(network, function, ports).eval(), ports, outputs, 2 if name == "step" else 1)
    return graphs


def _item_ports(network: Network, sample: Inputs) -> Ports:
    layout = network.layout
    rows = sample.take(np.arange(_PAGES * _ROWS_PER_PAGE) % len(sample.ids))
    ports = {name: torch.from_numpy(getattr(rows, name)) for name in ("numbers", "dense", "keys")}
    ports["first_rows"] = torch.arange(_PAGES) * _ROWS_PER_PAGE
    ports["page_of_row"] = torch.arange(_PAGES).repeat_interleave(_ROWS_PER_PAGE)
    for name, (ids_port, embeddings_port) in lookup_ports(layout).items():
        table, columns, per_page = layout.lookups[name]
        shape = _PAGES if per_page else len(rows.ids), columns.stop - columns.start
        ports[ids_port] = torch.zeros(shape, dtype=torch.int32)
        ports[embeddings_port] = torch.zeros(*shape, layout.tables[table][1])
    return ports


def _gathered(network: Network, ports: Ports) -> Gathered:
    lookups = lookup_ports(network.layout).items()
    ids = {name: ports[port] for name, (port, _) in lookups}
    inputs = DeviceInputs(**{name: ports[name] for name in DeviceInputs._fields if name != "ids"}, ids=ids)
    return Gathered(inputs, {name: ports[port] for name, (_, port) in lookups})


def _item_share(network: Network, ports: Ports) -> Sequence[Tensor]:
    return list(network.item_share(_gathered(network, ports)).values())


def _item_tower(share_groups: dict[str, str], network: Network, ports: Ports) -> Sequence[Tensor]:
    share = {group: ports[port] for port, group in share_groups.items()}
    return network.item_tower(_gathered(network, ports), share or None)


def _first_layer(network: Network, ports: Ports) -> Sequence[Tensor]:
    return network.first_layer(ports["vector"])


def _step(network: Network, ports: Ports) -> Sequence[Tensor]:
    states = ItemStates(*(ports[name] for name in ItemStates._fields))
    logits, entries = network.step(states, KVCache(*(ports[name] for name in CACHE_PORTS)))
    return [logits, *entries]


def _graph(call: _Call, ports: Ports, outputs: list[str], dynamic_axes: int) -> bytes:
    shapes = [dict.fromkeys(range(dynamic_axes), torch.export.Dim.AUTO) for _ in ports]
    program = torch.onnx.export(
        call,
        (list(ports.values()),),
        input_names=list(ports),
        output_names=outputs,
        dynamic_shapes=(shapes,),
        optimize=False,
        verbose=False,
    )
    assert program
    graph = program.model.graph
    for name in call.state_dict().keys() & graph.initializers.keys():
        weight = graph.initializers.pop(name)
        weight.const_value = None
        graph.inputs.append(weight)
    model = onnxscript.optimizer.optimize(program.model, input_size_limit=_NO_LIMIT, output_size_limit=_NO_LIMIT)
    for unused in [port for port in model.graph.inputs if not port.uses()]:
        model.graph.inputs.remove(unused)
    proto = ir.to_proto(model)
    for part in (proto.graph, *proto.graph.node, *proto.graph.value_info, *proto.graph.input, *proto.graph.output):
        del part.metadata_props[:]  # stack traces, with this machine's paths
    return proto.SerializeToString()


@contextlib.contextmanager
def _fast_tracing() -> Iterator[None]:
    """Garbage collection takes a fifth of a trace. With symbolic sizes, the fake tensors' cache loses as much."""
    was_collecting = gc.isenabled()
    has_cache = hasattr(dynamo_config, "fake_tensor_cache_enabled")  # it is not a public setting
    gc.disable()
    try:
        with dynamo_config.patch({"fake_tensor_cache_enabled": False} if has_cache else {}):
            yield
    finally:
        if was_collecting:
            gc.enable()
