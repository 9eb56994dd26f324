"""Pickling a script's values for a tracker's process, which may have another version of NumPy."""

import operator
import sys
from collections import defaultdict
from functools import lru_cache
from io import BytesIO
from types import ModuleType, NoneType
from typing import Any

import cloudpickle
import numpy as np

from sotlab.worker.introspection import is_importable
from sotlab.worker.ipc import PICKLE_PROTOCOL
from sotlab.worker.module_state import CACHED_FUNCTION

# Copies of these are interchangeable, or pickle preserves their identity itself.
UNSHARED_TYPES = (NoneType, int, float, str, bytes, bytearray, tuple, frozenset, type, ModuleType)


class _Pickler(cloudpickle.Pickler):
    def __init__(self) -> None:
        super().__init__(file := BytesIO(), PICKLE_PROTOCOL)
        self._file = file

    def serialize(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype.kind in "biufc":
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        if isinstance(value, np.number | np.bool_):
            return operator.getitem, (np.asarray(value), ())
        if isinstance(value, CACHED_FUNCTION) and not is_importable(value):
            return _wrap_in_cache, (value.__wrapped__, value.cache_parameters())
        if type(value).__name__ == "CPUDispatcher" and is_importable(value):
            return value.__qualname__  # by reference, like a plain function; Numba would copy its code
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__, value) is not value:
            # Its name now refers to another fork's module.
            content = {key: item for key, item in vars(value).items() if not key.startswith("__")}
            return ModuleType, (value.__name__,), content
        return super().reducer_override(value)


class _ChunkPickler(_Pickler):
    """Pickles chunk `index`, with references to the objects that `locations` puts in other chunks."""

    def __init__(self, index: int, locations: dict[int, tuple[int, int]], function_globals: dict) -> None:
        super().__init__()
        self._index, self._locations, self.globals_ref = index, locations, function_globals
        self.shareable_objects: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> tuple[int, int] | None:
        if issubclass(type(value), UNSHARED_TYPES) or (callable(value) and is_importable(value)):
            return None
        self.shareable_objects[id(value)] = value
        location = self._locations.get(id(value))
        return location if location and location[0] != self._index else None


def pickle_value(value: Any) -> bytes:
    """Pickle `value`, with the code of whatever a worker cannot import, such as the classes of a notebook."""
    return _Pickler().serialize(value)


def pickle_in_chunks(values: list[Any]) -> tuple[list[bytes], dict[int, str]]:
    """Pickle `values` so that each can be loaded alone, and yet they share objects after loading.

    Objects that several values reference are moved to further chunks, one list for each set of referrers,
    and replaced by the persistent ID `(chunk index, position)`. Chunks cannot form a cycle, since an object
    has all the referrers of those that reference it.

    Returns:
        The chunks, of which the first are those of `values`, and the error for each chunk that has failed.
    """
    chunks, errors = [b""] * len(values), {}
    function_globals: dict[int, Any] = {}  # shared, so that functions of one script keep common globals
    objects: dict[int, Any] = {}  # keeps temporary objects alive, so that each `id` is unique
    referrers: dict[int, list[int]] = defaultdict(list)
    for index, value in enumerate(values):
        pickler = _ChunkPickler(index, {}, function_globals)
        try:
            chunks[index] = pickler.serialize(value)
        except Exception as error:
            errors[index] = str(error)
            continue
        objects |= pickler.shareable_objects
        for object_id in pickler.shareable_objects:
            referrers[object_id].append(index)
    groups = defaultdict(list)
    for object_id, indices in referrers.items():
        if len(indices) > 1:
            groups[tuple(indices)].append(objects[object_id])
    contents = [*values, *groups.values()]
    shared_indices = range(len(values), len(contents))
    locations = {id(item): (i, position) for i in shared_indices for position, item in enumerate(contents[i])}
    chunks += [b""] * len(groups)
    for index in set(shared_indices).union(*groups):
        try:
            chunks[index] = _ChunkPickler(index, locations, function_globals).serialize(contents[index])
        except Exception as error:
            chunks[index], errors[index] = b"", str(error)
    return chunks, errors


def _wrap_in_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)
