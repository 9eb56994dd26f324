"""Just-in-time compilation with Numba."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any, Callable, TypeVar

from numba import njit
from numba.core.caching import IndexDataCacheFile

from sotlab.utils.files import read_cache_entry, write_cache_entry

Function = TypeVar("Function", bound=Callable[..., Any])


class ChecksummedCacheFile(IndexDataCacheFile):
    """Numba's cache file with checksums. The base class loads corrupt machine code, or raises."""

    def _load_index(self) -> dict[Any, str]:
        version, _, content = (read_cache_entry(Path(self._index_path)) or b"").partition(b"\n")
        if version != self._version.encode():
            return {}
        source_stamp, overloads = pickle.loads(content)
        return overloads if source_stamp == self._source_stamp else {}

    def _save_index(self, overloads: dict[Any, str]) -> None:
        content = self._dump((self._source_stamp, overloads))
        write_cache_entry(Path(self._index_path), f"{self._version}\n".encode() + content)

    def _load_data(self, name: str) -> Any:
        content = read_cache_entry(Path(self._data_path(name)))
        return None if content is None else pickle.loads(content)

    def _save_data(self, name: str, data: Any) -> None:
        write_cache_entry(Path(self._data_path(name)), self._dump(data))


def jit_compile(**options: Any) -> Callable[[Function], Function]:
    """Return `njit` with `options`, cached on disk if the installation or the home directory is writable."""

    def decorate(function: Function) -> Any:
        try:
            dispatcher: Any = njit(cache=True, **options)(function)
        except RuntimeError:
            return njit(**options)(function)
        if dispatcher is not function:  # NUMBA_DISABLE_JIT returns the function unchanged
            dispatcher._cache._cache_file.__class__ = ChecksummedCacheFile
        return dispatcher

    return decorate
