"""An encoder as named files, for model folders and prepared folders. docs/how-it-works/architecture.md lists them."""

import json
from collections.abc import Mapping
from hashlib import sha256

from slaterank.config import Config
from slaterank.features.catalogue import Catalogue, View
from slaterank.features.derived.counts import tables_of_arrays, tables_to_arrays
from slaterank.features.encoder import Encoder
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.protocol import SavedState
from slaterank.features.kinds.text import TextVector
from slaterank.features.statistics import Statistics
from slaterank.io.arrays import Buffer, arrays_of, arrays_to_bytes

Files = Mapping[str, Buffer]
FEATURES = "features.json"
COUNTS = "counts.safetensors"
ITEMS = "items.parquet"
CODED_ITEMS = "items.safetensors"


def encoder_to_files(encoder: Encoder) -> dict[str, Buffer]:
    files: dict[str, Buffer] = {COUNTS: arrays_to_bytes(tables_to_arrays(encoder.counts))}
    features = {}
    file_of_content = dict[Buffer, str]()
    for at, (name, feature) in enumerate(encoder.features.all.items()):
        state = feature.save()
        feature_files = {}
        for ending, data in state.files.items():  # a text model that several features use is stored once
            feature_files[ending] = file_of_content.setdefault(sha256(data).digest(), f"feature-{at}-{ending}")
            files[feature_files[ending]] = data
        features[name] = {"values": state.values, "files": feature_files}
    stored = {"statistics": encoder.statistics.model_dump(), "features": features, "folding": encoder.features.folding}
    files[FEATURES] = json.dumps(stored).encode()
    return files | catalogue_files(encoder)


def catalogue_files(encoder: Encoder) -> dict[str, Buffer]:
    if encoder.catalogue is None:
        return {}
    coded = encoder.catalogue.coded_arrays(encoder.views)
    return {ITEMS: encoder.catalogue.to_bytes(), CODED_ITEMS: arrays_to_bytes(coded)}


def catalogue_of_files(files: Files) -> Catalogue | None:
    if ITEMS not in files:
        return None
    return Catalogue(files[ITEMS], arrays_of(files[CODED_ITEMS]) if CODED_ITEMS in files else None)


def encoder_of_files(config: Config, files: Files) -> Encoder:
    stored = json.loads(bytes(files[FEATURES]))
    features = FeatureSet(config, stored["folding"])
    for name, feature in features.all.items():
        entry = stored["features"][name]
        feature.load(SavedState(entry["values"], {ending: files[file] for ending, file in entry["files"].items()}))
    counts = tables_of_arrays(arrays_of(files[COUNTS]))
    return Encoder(config, Statistics(**stored["statistics"]), features, counts, catalogue_of_files(files))


def code_catalogue(encoder: Encoder, earlier: Encoder | None) -> None:
    """Code every view of the catalogue now. Texts that an `earlier` catalogue has are not embedded again."""
    if encoder.catalogue is None:
        return
    embedded = [feature for feature in encoder.features.declared.values() if isinstance(feature, TextVector)]
    for feature in embedded:
        old = earlier.features.declared.get(feature.name) if earlier else None
        listed = earlier.catalogue if earlier else None
        if listed and feature.column.key in listed.keys and isinstance(old, TextVector) and old.model is feature.model:
            texts = [text and old.prompt + text for text in listed.column(feature.column.key).to_pylist()]
            feature.model.known |= zip(texts, listed.coded(View.of(old))[:-1, :-1], strict=True)
    encoder.catalogue.coded_arrays(encoder.views)
    for feature in embedded:
        feature.model.known = {}
