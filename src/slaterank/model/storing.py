"""A `Ranker` to the files of its folder and back: YAML, JSON, Parquet, safetensors and ONNX. None is a pickle."""

import hashlib
import json
from contextlib import nullcontext
from dataclasses import replace

import yaml
from pydantic import BaseModel

from slaterank.config import Config, parse_config
from slaterank.config.policy import Policy
from slaterank.corrections import Corrections
from slaterank.errors import ModelError
from slaterank.features.catalogue import Catalogue
from slaterank.features.columns import open_catalogue
from slaterank.features.encoder import Encoder
from slaterank.features.layout import Inputs
from slaterank.features.saving import code_catalogue, encoder_of_files, encoder_to_files
from slaterank.io.arrays import Arrays, Buffer, arrays_of, arrays_to_bytes
from slaterank.io.atomic import locked_folder
from slaterank.io.reading import Source
from slaterank.io.storage import Place
from slaterank.model.edits import editable_keys, with_edits_of
from slaterank.model.folder import CONFIG, Files, ReadFile, read_folder, version_of, write_folder
from slaterank.model.migrations import upgrade_files, upgrade_ranker
from slaterank.model.parts import Export, Record, TrainingState
from slaterank.model.ranker import Ranker
from slaterank.model.seen import SeenPages

STATE = "state.json"
# `rank` and `gate` may be edited in place. They do not come last, so that a half-written file always lacks a section.
_SECTIONS = ("data", "columns", "labels", "gains", "amounts", "events", "groups", "model", "rank", "gate", "train")


class State(BaseModel):
    network_digest: str
    record: Record


def save_ranker(ranker: Ranker, place: Place, keeps_edits: bool = False) -> str:
    """Gives the saved version. With `keeps_edits`, what was edited in `rank` and `gate` at `place` stays."""
    as_trained = editable_keys(ranker.config)
    with locked_folder(place, wait=True) if keeps_edits else nullcontext():
        if keeps_edits:
            ranker = with_config(ranker, with_edits_of(place, ranker.config))
        files = to_files(ranker)
        return version_of(files, write_folder(place, files, as_trained).files)


def open_ranker(
    place: Place, items: Source = None, threads: int | None = None, read_file: ReadFile | None = None
) -> Ranker:
    manifest, files = read_folder(place, read_file)
    try:
        ranker = of_files(upgrade_files(manifest.format, files))
        upgrade_ranker(manifest.format, ranker)
        ranker.version = version_of(files, manifest.files)
        ranker.threads = threads
        _ = ranker.scorer
    except ModuleNotFoundError as error:
        raise ModelError(f"{place} needs {error.name}. Install it, or use a folder from `slaterank export`.") from None
    except Exception as error:  # each file's library has errors of its own
        raise ModelError(f"{place} cannot be opened: {error}") from None
    if items is not None:
        use_catalogue(ranker, read_newer_catalogue(ranker, items))
    return ranker


def read_newer_catalogue(ranker: Ranker, items: Source) -> Catalogue:
    """It must have the features that the model's own has."""
    old = ranker.encoder
    return open_catalogue(items, old.config, old.features, old.catalogue.keys if old.catalogue else ())


def use_catalogue(ranker: Ranker, catalogue: Catalogue) -> None:
    old = ranker.encoder
    ranker.encoder = Encoder(old.config, old.statistics, old.features, old.counts, catalogue)
    code_catalogue(ranker.encoder, old)


def with_config(ranker: Ranker, config: Config) -> Ranker:
    """The same model under a config that differs only in what needs no training."""
    return replace(ranker, encoder=ranker.encoder.changed(config))


def to_files(ranker: Ranker) -> dict[str, Buffer]:
    arrays = ranker.corrections.to_arrays() | {"sample": ranker.sample._asdict() if ranker.sample else {}}
    graphs = {}
    if export := ranker.export:
        arrays |= {"tables": export.tables, "native": export.step_weights}
        graphs = export.graphs
    if training := ranker.training:
        arrays |= {"weights": training.weights, "optimiser": training.optimiser}
        arrays |= {"running-sums": training.running_sums, "seen": vars(training.seen)}
    return {
        CONFIG: config_to_yaml(ranker.config),
        STATE: State(network_digest=network_digest(ranker.config), record=ranker.record).model_dump_json().encode(),
        **encoder_to_files(ranker.encoder),
        **{f"{name}.safetensors": arrays_to_bytes(tensors) for name, tensors in arrays.items() if tensors},
        **{f"{name}.onnx": graph for name, graph in graphs.items()},
    }


def of_files(files: Files) -> Ranker:
    config = parse_config(bytes(files[CONFIG]).decode("utf-8-sig"), CONFIG)
    state = State.model_validate_json(bytes(files[STATE]))
    if "train" not in config.model_fields_set or "rank" not in config.model_fields_set:
        raise ModelError(f"{CONFIG} lacks its `rank` or `train` section, so it seems to be half written.")
    if state.network_digest not in (network_digest(config), ""):
        raise ModelError(
            f"{CONFIG} has been changed in its columns, labels, groups or model. Edit only `rank` and `gate`."
        )

    def arrays(name: str) -> Arrays:
        return arrays_of(files[f"{name}.safetensors"]) if f"{name}.safetensors" in files else {}

    training = None
    if weights := arrays("weights"):
        training = TrainingState(weights, arrays("optimiser"), arrays("running-sums"), SeenPages(**arrays("seen")))
    sample = arrays("sample")
    graphs = {name.removesuffix(".onnx"): data for name, data in files.items() if name.endswith(".onnx")}
    return Ranker(
        encoder_of_files(config, files),
        state.record,
        Corrections.of_arrays(arrays),
        Inputs(**{name: array.copy() for name, array in sample.items()}) if sample else None,
        training,
        Export(graphs, arrays("tables"), arrays("native")) if graphs else None,
    )


def config_to_yaml(config: Config) -> bytes:
    raw = config.model_dump(mode="json")
    return yaml.safe_dump({name: raw[name] for name in _SECTIONS}, sort_keys=False, allow_unicode=True).encode()


def network_digest(config: Config) -> str:
    """Of what the weights depend on. Unset keys are left out, so that one from a later release does not change it."""
    sections = config.model_dump(mode="json", include={"columns", "labels", "gains", "model"}, exclude_none=True)
    sections["model"].pop("position_bias", None)  # it may be given afterwards, for the lift
    for unordered in ("gates", "derived"):
        sections["model"][unordered].sort()
    features = [
        (group, name, spec.kind, spec.encoding, spec.bins, spec.dim, spec.max_length)
        for group, members in config.groups.items()
        for name, spec in members.items()
    ]
    return hashlib.sha256(json.dumps([sections, features], sort_keys=True).encode()).hexdigest()


class PortableRanker:
    """A ranker that can be sent to worker processes, which rebuild it from its files."""

    def __init__(self, ranker: Ranker) -> None:
        self.ranker = ranker

    def __getstate__(self) -> tuple[dict[str, bytes], Policy | None]:
        files = {name: bytes(data) for name, data in to_files(self.ranker).items() if name != "optimiser.safetensors"}
        return files, self.ranker.policy

    def __setstate__(self, state: tuple[dict[str, bytes], Policy | None]) -> None:
        files, policy = state
        self.ranker = replace(of_files(files), policy=policy, threads=1)
