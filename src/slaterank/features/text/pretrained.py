"""A pretrained sentence encoder: fetched once, stored with the model, and cached by text."""

import hashlib
import json
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache

from slaterank.features.text.bert import Bert
from slaterank.features.text.recipe import DENSE, RECIPE, SETTINGS, TOKENIZER, WEIGHTS, Recipe, extra, fetch_files
from slaterank.io.arrays import Buffer, arrays_of
from slaterank.io.progress import track

log = logging.getLogger(__name__)

_BATCH_TOKENS = 1_024
_CACHED_BYTES = 64 << 20
_ENTRY_BYTES = 400  # beside a cached vector's own
_MANY_TEXTS = 500  # from here on, embedding says what it is doing

_POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {  # [texts, length, width] -> [texts, width]
    "cls": lambda states: states[:, 0],
    "max": lambda states: states.max(axis=1),
    "mean": lambda states: states.mean(axis=1),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=1) / states.shape[1] ** 0.5,
    "weightedmean": lambda states: np.average(states, axis=1, weights=np.arange(1, states.shape[1] + 1)),
    "lasttoken": lambda states: states[:, -1],
}
_STEPS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Normalize": lambda vectors: vectors / np.linalg.norm(vectors, axis=1, keepdims=True),
    "Tanh": np.tanh,
    "Identity": lambda vectors: vectors,
    "ReLU": lambda vectors: vectors.clip(0),
}


class TextModel:
    _loaded: ClassVar["WeakValueDictionary[bytes, TextModel]"] = WeakValueDictionary()

    def __init__(self, files: Mapping[str, Buffer]) -> None:
        self.files = files
        self.recipe = Recipe.model_validate_json(bytes(files[RECIPE]))
        self._encoder = Bert(arrays_of(files[WEIGHTS]), json.loads(bytes(files[SETTINGS])), self.recipe.activation)
        self._dense = arrays_of(files[DENSE]) if DENSE in files else {}
        self.width = self._pooled(np.ones((1, 1, self._encoder.width), np.float32)).shape[1]
        tokenizer = extra("tokenizers").Tokenizer.from_str(bytes(files[TOKENIZER]).decode())
        tokenizer.padding = None
        tokenizer.truncation = None
        self._tokenizer = tokenizer.compile()
        self._recent: LRUCache[bytes, np.ndarray] = LRUCache(_CACHED_BYTES // (4 * self.width + _ENTRY_BYTES))
        self._caching = threading.Lock()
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
        return cls.shared(fetch_files(name))

    def embed(self, texts: Sequence[str], column: str) -> np.ndarray:
        """[texts, width], each of RMS 1."""
        vectors = np.zeros((len(texts), self.width), np.float32)
        keys = [hashlib.blake2b(text.encode(errors="replace"), digest_size=16).digest() for text in texts]
        new = []
        with self._caching:
            for at, (text, key) in enumerate(zip(texts, keys, strict=True)):
                if (vector := self._recent.get(key, self.known.get(text))) is None:
                    new.append(at)
                else:
                    vectors[at] = vector
        if len(new) >= _MANY_TEXTS:
            log.info(f"Embedding {len(new):,} texts of '{column}'; {len(texts) - len(new):,} were known.")
        if new:
            vectors[new] = self._run([texts[at] for at in new], column)
        with self._caching:
            self._recent.update((keys[at], vectors[at].copy()) for at in new[-int(self._recent.maxsize) :])
        return vectors

    def _run(self, texts: list[str], column: str) -> np.ndarray:
        """Texts of one length go together, so there is no padding, and no text's vector depends on another."""
        texts = [text.lower() for text in texts] if self.recipe.lower_case else texts
        tokens = [self._truncated(list(encoding.ids)) for encoding in self._tokenizer.encode_batch(texts)]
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
            vectors[batch] = self._pooled(self._encoder(np.array([tokens[at] for at in batch])))
        return vectors / np.sqrt(np.square(vectors).mean(axis=1, keepdims=True)).clip(1e-12)

    def _pooled(self, states: np.ndarray) -> np.ndarray:
        vectors = np.hstack([_POOLINGS[mode](states) for mode in self.recipe.pooling])
        for at, step in enumerate(self.recipe.steps):
            if (weight := self._dense.get(f"{at}.linear.weight")) is not None:
                vectors = vectors @ weight.T + self._dense.get(f"{at}.linear.bias", 0)
            vectors = _STEPS[step](vectors)
        return vectors

    def _truncated(self, ids: list[int]) -> list[int]:
        """The closing token stays."""
        return ids if len(ids) <= self.recipe.max_tokens else [*ids[: self.recipe.max_tokens - 1], ids[-1]]
