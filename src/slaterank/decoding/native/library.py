"""Loading the compiled module, and calling it with the structures that contract.h declares."""

import os
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from cffi import FFI

from slaterank.decoding.backend import ItemStates

ffi = FFI()
ffi.cdef(files(__package__).joinpath("contract.h").read_text())
_ELEMENT_TYPES = {"float": np.float32, "double": np.float64, "int64_t": np.int64, "int8_t": np.int8}


@cache
def library() -> Any:
    """None where it was not built, or where the processor lacks AVX2."""
    spec = find_spec(f"{__package__}.compiled")
    if spec is None or spec.origin is None:
        return None
    loaded: Any = ffi.dlopen(spec.origin)
    return None if loaded.best_kernel() == loaded.UNSUPPORTED else loaded


def is_available() -> bool:
    return os.environ.get("SLATERANK_NATIVE") != "0" and library() is not None


def call(function: str, *arguments: Any) -> None:
    status = getattr(library(), function)(*arguments)
    if status == library().NO_MEMORY:
        raise MemoryError
    if status != library().DONE:
        raise ValueError(f"The compiled module does not know one of the rules that {function} was given.")


class Memory:
    """Builds structures, and keeps alive all that they point to."""

    def __init__(self) -> None:
        self._kept: list[Any] = []

    def new(self, kind: str, /, **fields: Any) -> Any:
        """A pointer to a structure. Every field must be named. An array or a list is converted to its field's type."""
        declared = _fields_of(kind)
        if fields.keys() != declared.keys():
            raise TypeError(f"{kind} has the fields {', '.join(declared)}, and was given {', '.join(fields)}.")
        converted = {name: self._converted(declared[name], value) for name, value in fields.items()}
        structure = ffi.new(f"{kind} *", converted)
        self._kept.append(structure)
        return structure

    def pointer(self, element: str, values: Any) -> Any:
        """To the array itself where it has that type and is contiguous, so that C can write to it."""
        array = np.ascontiguousarray(values, _ELEMENT_TYPES[element])
        aligned: Any = array if array.flags.aligned else array.copy()
        self._kept.append(ffi.from_buffer(f"{element}[]", aligned))
        return self._kept[-1]

    def states(self, states: ItemStates) -> Any:
        return self.new("States", vector=states.vector, pair_features=states.pair_features, pointwise=states.pointwise)

    def of_arrays(self, kind: str, arrays: NamedTuple) -> Any:
        return self.new(kind, **arrays._asdict())

    def _converted(self, declared: Any, value: Any) -> Any:
        if declared.kind == "struct":
            return value[0]
        if declared.kind != "pointer":
            return value
        if declared.item.kind != "struct":
            return self.pointer(declared.item.cname, value)
        if not isinstance(value, list):
            return ffi.NULL if value is None else value
        self._kept.append(ffi.new(f"{declared.item.cname}[]", [entry[0] for entry in value]))
        return self._kept[-1]


@cache
def _fields_of(kind: str) -> dict[str, Any]:
    structure: Any = ffi.typeof(kind)
    return {name: field.type for name, field in structure.fields}
