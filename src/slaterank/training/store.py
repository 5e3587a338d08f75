"""Encoded pages in a temporary file, so that a log is parsed once and read in any order in bounded memory."""

import os
import sys
import tempfile
from typing import NamedTuple
from zlib import crc32

import numpy as np

from slaterank.features.layout import Inputs, Layout


class Batch(NamedTuple):
    inputs: Inputs
    lengths: np.ndarray
    labels: np.ndarray  # [rows, labels]
    weights: np.ndarray


class Store:
    def __init__(self, layout: Layout) -> None:
        blank = layout.blank(0)._asdict()
        types = {name: np.float16 if name == "dense" else array.dtype for name, array in blank.items()}  # half the disk
        arrays = [(name, types[name], array.shape[1:]) for name, array in blank.items()]
        self._record = np.dtype(
            [*arrays, ("weights", np.float32), ("labels", bool, (len(layout.config.labels),))], True
        )
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lengths: list[np.ndarray] = []
        self._moments = np.zeros((2, blank["dense"].shape[1]))
        self.rows, self.weight = 0, 0.0
        self.digest = 0  # of all but `dense`, whose last bits may differ between machines

    def add(self, batch: Batch) -> None:
        records = np.zeros(len(batch.weights), self._record)
        for name, array in {**batch.inputs._asdict(), "labels": batch.labels, "weights": batch.weights}.items():
            records[name] = array
        data = records.view(np.uint8).data
        while data:
            data = data[self._file.write(data) :]
        self._lengths.append(batch.lengths.astype(np.int32))
        for array in (batch.inputs.numbers, batch.inputs.ids, batch.labels, records["weights"]):
            self.digest = crc32(array.tobytes(), self.digest)
        dense = batch.inputs.dense
        self._moments += [dense.sum(axis=0, dtype=np.float64), np.einsum("ij,ij->j", dense, dense, dtype=np.float64)]
        self.rows, self.weight = self.rows + len(records), self.weight + float(batch.weights.sum())

    def close(self) -> None:
        """No more is added; reading may begin."""
        self.lengths = np.concatenate(self._lengths or [np.zeros(0, np.int32)])
        self._starts = self.lengths.cumsum(dtype=np.int64) - self.lengths
        self.dense_mean, squares = self._moments / max(self.rows, 1)
        self.dense_spread = np.sqrt((squares - self.dense_mean**2).clip(0))

    def read(self, pages: np.ndarray) -> Batch:
        data = b"".join(os.pread(self._file.fileno(), size, start) for start, size in self._spans(pages))
        records = np.frombuffer(data, self._record)
        inputs = Inputs(*(records[name].astype(np.int32 if name == "ids" else np.float32) for name in Inputs._fields))
        return Batch(inputs, self.lengths[pages].astype(np.int64), records["labels"].copy(), records["weights"].copy())

    def read_soon(self, pages: np.ndarray) -> None:
        """Has the system fetch them meanwhile. A store larger than its cache would else wait on the disk per page."""
        if sys.platform == "linux":
            for start, size in self._spans(pages):
                os.posix_fadvise(self._file.fileno(), start, size, os.POSIX_FADV_WILLNEED)

    def _spans(self, pages: np.ndarray) -> list[list[int]]:
        spans: list[list[int]] = (np.c_[self._starts[pages], self.lengths[pages]] * self._record.itemsize).tolist()
        return spans

    def __del__(self) -> None:
        self._file.close()
