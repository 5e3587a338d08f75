"""A pretrained sentence encoder: fetched once, stored with the model, and cached by text."""

import hashlib
import json
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import ClassVar
from weakref import WeakValueDictionary

import numpy as np

from slaterank.errors import ConfigError, ModelError
from slaterank.features.text.bert import FAMILIES, Bert
from slaterank.io.arrays import Buffer, arrays_of
from slaterank.io.progress import track

log = logging.getLogger(__name__)

_WEIGHTS = "model.safetensors"
_TOKENIZER = "tokenizer.json"
_SETTINGS = "config.json"
_POOLING = "pooling.json"
_MAX_TOKENS = 128
_BATCH_TOKENS = 1_024
_CACHED_TEXTS = 50_000
_MANY_TEXTS = 500  # from here on, embedding says what it is doing


class TextModel:
    _loaded: ClassVar["WeakValueDictionary[bytes, TextModel]"] = WeakValueDictionary()

    def __init__(self, files: Mapping[str, Buffer]) -> None:
        self.files = files
        settings = json.loads(bytes(files[_SETTINGS]))
        if settings.get("model_type") not in FAMILIES:
            raise ConfigError(
                f"A text model of type '{settings.get('model_type')}' is not supported. Use one of the families"
                f" {', '.join(FAMILIES)}, or give its vectors as a `vector` column."
            )
        self.width: int = settings["hidden_size"]
        self._encoder = Bert(arrays_of(files[_WEIGHTS]), settings)
        self._uses_first_token = json.loads(bytes(files.get(_POOLING, b"{}"))).get("pooling_mode_cls_token", False)
        tokenizer = _extra("tokenizers").Tokenizer.from_str(bytes(files[_TOKENIZER]).decode())
        tokenizer.padding = None
        tokenizer.truncation = None
        self._tokenizer = tokenizer.compile()
        self._recent: OrderedDict[str, np.ndarray] = OrderedDict()
        self.known: dict[str, np.ndarray] = {}  # an earlier catalogue's vectors, while a new one is embedded

    @classmethod
    def shared(cls, files: Mapping[str, Buffer]) -> "TextModel":
        """Features that name one model share it, and so its cache."""
        digest = hashlib.sha256()
        for name in sorted(files):
            digest.update(files[name])
        model = cls._loaded.get(digest.digest()) or cls(files)
        cls._loaded[digest.digest()] = model
        return model

    @classmethod
    def fetch(cls, name: str) -> "TextModel":
        """From a local folder, or else from Hugging Face."""
        files = {file: _read(name, file) for file in (_SETTINGS, _TOKENIZER, _WEIGHTS)}
        if lacking := [file for file, data in files.items() if data is None]:
            raise ModelError(f"The text model '{name}' has no {lacking[0]}. Name a Hugging Face model or its folder.")
        files[_POOLING] = _read(name, "1_Pooling/config.json")
        return cls.shared({file: data for file, data in files.items() if data is not None})

    def embed(self, texts: Sequence[str], column: str) -> np.ndarray:
        """[texts, width], each of RMS 1."""
        vectors = np.zeros((len(texts), self.width), np.float32)
        new = []
        for at, text in enumerate(texts):
            if (vector := self._recent.get(text, self.known.get(text))) is None:
                new.append(at)
            else:
                vectors[at] = vector
        if len(new) >= _MANY_TEXTS:
            log.info(f"Embedding {len(new):,} texts of '{column}'; {len(texts) - len(new):,} were known.")
        if new:
            vectors[new] = self._run([texts[at] for at in new], column)
        self._remember(texts[-_CACHED_TEXTS:], vectors[-_CACHED_TEXTS:])
        return vectors

    def _remember(self, texts: Sequence[str], vectors: np.ndarray) -> None:
        for text, vector in zip(texts, vectors, strict=True):
            self._recent.pop(text, None)
            self._recent[text] = vector.copy()
        while len(self._recent) > _CACHED_TEXTS:
            self._recent.popitem(last=False)

    def _run(self, texts: list[str], column: str) -> np.ndarray:
        """Texts of one length go together, so there is no padding, and no text's vector depends on another."""
        tokens = [_truncated(list(encoding.ids)) for encoding in self._tokenizer.encode_batch(texts)]
        by_length = defaultdict(list)
        for at, ids in enumerate(tokens):
            by_length[len(ids)].append(at)
        batches = [
            members[start : start + _BATCH_TOKENS // length]
            for length, members in by_length.items()
            for start in range(0, len(members), _BATCH_TOKENS // length)
        ]
        vectors = np.empty((len(texts), self.width), np.float32)
        for batch in track(batches, f"embedding {column}", len(batches), len(texts) >= _MANY_TEXTS):
            states = self._encoder(np.array([tokens[at] for at in batch]))
            vectors[batch] = states[:, 0] if self._uses_first_token else states.mean(axis=1)
        return vectors / np.sqrt(np.square(vectors).mean(axis=1, keepdims=True))


def _truncated(ids: list[int]) -> list[int]:
    """The closing token stays."""
    return ids if len(ids) <= _MAX_TOKENS else [*ids[: _MAX_TOKENS - 1], ids[-1]]


def _extra(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise ConfigError(
            'A text feature with `model` needs the `text` extra: pip install "tokenizers>=1,<2" huggingface_hub'
        ) from None


def _read(name: str, file: str) -> bytes | None:
    if Path(name).is_dir():
        return (Path(name) / file).read_bytes() if (Path(name) / file).is_file() else None
    hub = _extra("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(name, file)).read_bytes()
    except hub.errors.EntryNotFoundError:
        return None
    except Exception as error:  # the hub's client has errors of its own, and passes on those of its HTTP library
        raise ModelError(f"The text model '{name}' is no folder, and could not be downloaded: {error}") from None
