"""What a model consists of, and the file that holds each part: YAML, JSON, Parquet, safetensors and ONNX."""

import hashlib
import io
from dataclasses import dataclass, field

import numpy as np
import polars as pl
import safetensors.numpy
import yaml
from pydantic import BaseModel

from slaterank.config import Config
from slaterank.errors import ModelError
from slaterank.features.encoder import Encoder
from slaterank.features.layout import Statistics, id_specs
from slaterank.features.vocabulary import Vocabulary
from slaterank.model.folder import CONFIG, Files

Arrays = dict[str, np.ndarray]
_REMEMBERED_PAGES = 5_000_000


class Record(BaseModel):
    """How a model was trained."""

    run: str = ""  # names the config and the data
    parameters: int = 0  # id tables aside
    steps: list[dict[str, float | None]] = []  # the training curve
    rounds: list[dict[str, float | None]] = []  # validation after each epoch, or each day before it was trained on
    energy: dict[str, float] = {}  # each group's running RMS
    gates: dict[str, float] = {}  # how open each gate is, on average
    int8: bool = False


@dataclass
class Seen:
    """The pages that a model was trained on: the latest one by one, and older ones by their time."""

    marks: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # sorted
    times: np.ndarray = field(default_factory=lambda: np.zeros(0))  # in days; NaN without a time column
    until: np.ndarray = field(default_factory=lambda: np.array([-np.inf]))

    def holds(self, marks: np.ndarray) -> np.ndarray:
        return self.marks.searchsorted(marks, "right") > self.marks.searchsorted(marks)

    def plus(self, marks: np.ndarray, times: np.ndarray) -> "Seen":
        marks, times = np.append(self.marks, marks), np.append(self.times, times)
        dropped, kept = np.split(np.argsort(times, kind="stable"), [max(0, len(marks) - _REMEMBERED_PAGES)])
        kept = kept[np.argsort(marks[kept])]
        return Seen(marks[kept], times[kept], np.nanmax(np.append(times[dropped], self.until), keepdims=True))


@dataclass
class Parts:
    """A trained model has weights, optimiser state and the pages seen; an exported one has graphs."""

    encoder: Encoder
    record: Record
    weights: Arrays = field(default_factory=dict)
    optimiser: Arrays = field(default_factory=dict)
    seen: Seen = field(default_factory=Seen)
    graphs: dict[str, bytes] = field(default_factory=dict)


class _State(BaseModel):
    shape: str
    statistics: Statistics
    record: Record


def to_files(parts: Parts) -> Files:
    encoder = parts.encoder
    state = _State(shape=_shape(encoder.config), statistics=encoder.statistics, record=parts.record)
    config = yaml.safe_dump(encoder.config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    frames = {f"ids-{at}": known.to_frame() for at, known in enumerate(encoder.vocabularies.values())}
    frames |= {} if encoder.catalogue is None else {"items": encoder.catalogue}
    tensors = (
        {"weights": parts.weights, "optimiser": parts.optimiser, "seen": vars(parts.seen)} if parts.weights else {}
    )
    return {
        CONFIG: config.encode(),
        "state.json": state.model_dump_json().encode(),
        **{f"{name}.parquet": _parquet(frame) for name, frame in frames.items()},
        **{f"{name}.safetensors": safetensors.numpy.save(arrays) for name, arrays in tensors.items()},
        **{f"{name}.onnx": graph for name, graph in parts.graphs.items()},
    }


def from_files(files: Files) -> Parts:
    config = Config._parse(files[CONFIG].decode("utf-8-sig"), CONFIG)
    state = _State.model_validate_json(files["state.json"])
    if state.shape != _shape(config):
        raise ModelError(f"{CONFIG} has been changed in its labels, groups or model. Only `rank` may be edited.")
    vocabularies = {
        name: Vocabulary.from_frame(pl.read_parquet(files[f"ids-{at}.parquet"]))
        for at, name in enumerate(id_specs(config))
    }
    catalogue = pl.read_parquet(files["items.parquet"]) if "items.parquet" in files else None
    weights, optimiser, seen = (
        safetensors.numpy.load(files[name]) if name in files else {}
        for name in ("weights.safetensors", "optimiser.safetensors", "seen.safetensors")
    )
    graphs = {name.removesuffix(".onnx"): data for name, data in files.items() if name.endswith(".onnx")}
    encoder = Encoder(config, state.statistics, vocabularies, catalogue)
    return Parts(encoder, state.record, weights, optimiser, Seen(**seen), graphs)


def _shape(config: Config) -> str:
    """A digest of what the weights depend on. It lists its keys, so that a key added later does not change it."""
    model = config.model
    features = [
        (group, name, spec.kind, spec.encoding, spec.bins, spec.dim, spec.max_length)
        for group, members in config.groups.items()
        for name, spec in members.items()
    ]
    network = (model.width, model.layers, model.heads, model.hidden, model.tokenizer, model.mixer, model.energy_norm)
    options = (model.funnel, sorted(model.gates), sorted(model.tokens.items()), sorted(model.derived))
    return hashlib.sha256(ascii((config.columns.item, config.labels, features, network, options)).encode()).hexdigest()


def _parquet(frame: pl.DataFrame) -> bytes:
    frame.write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()
