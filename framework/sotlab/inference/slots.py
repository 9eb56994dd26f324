"""Per-sequence state in arrays that stay on a device, with one row for each sequence."""

from types import ModuleType
from typing import Any

import numpy as np


class SlotTable:
    """Named arrays (capacity, ...). `is_active` marks the rows that a `Slot` owns.

    `version` increases whenever an array is reallocated, which invalidates the CUDA graphs that use it.
    """

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self.is_active: list[bool] = []
        self.version = 0
        self._xp: ModuleType = np
        self._device: Any = None
        self._capacity = 1

    def create_slot(self) -> "Slot":
        """Return a slot, which gets its row in its first operation. The row may hold stale values."""
        return Slot(self)

    def acquire_index(self) -> int:
        """Activate the lowest inactive row, and return its index."""
        if len(self.is_active) > 1 and not any(self.is_active):  # the next batch may be smaller
            self.arrays, self.is_active, self.version = {}, [], self.version + 1
        if all(self.is_active):
            self.is_active.append(False)
        index = self.is_active.index(False)
        self.is_active[index] = True
        return index

    def prepare_arrays(self, xp: ModuleType, device: Any, max_index: int) -> None:
        """Move the arrays to `device` of the array library `xp`, and grow them to include `max_index`."""
        self._capacity = 1 << max_index.bit_length()
        if device != self._device:
            hosted = {name: a if self._device is None else a.cpu() for name, a in self.arrays.items()}
            self.arrays = {name: xp.asarray(array, device=device) for name, array in hosted.items()}
            self._xp, self._device, self.version = xp, device, self.version + 1
        for name, array in self.arrays.items():
            if len(array) <= max_index:
                self._allocate_array(name, array.shape[1:], array.dtype)[: len(array)] = array

    def get_array(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return the array `name`, which is allocated with rows of `shape` and `dtype` on first use."""
        array = self.arrays[name] if name in self.arrays else self._allocate_array(name, shape, dtype)
        if (array.shape[1:], array.dtype) != (shape, dtype):
            expected = f"the state {name!r} has rows of shape {tuple(array.shape[1:])} and {array.dtype}"
            raise TypeError(f"{expected}, which cannot change to {tuple(shape)} and {dtype}")
        return array

    def _allocate_array(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        self.arrays[name] = self._xp.zeros((self._capacity, *shape), dtype=dtype, device=self._device)
        self.version += 1
        return self.arrays[name]


class Slot:
    """One sequence's row of `table`, which is released when this object is no longer referenced."""

    def __init__(self, table: SlotTable) -> None:
        self.table = table
        self.index: int | None = None

    def release(self) -> None:
        """Deactivate the row, if the slot has one."""
        if self.index is not None:
            self.table.is_active[self.index], self.index = False, None

    __del__ = release
