"""Operations: functions of a whole batch, which crop, run networks and decode their outputs on a device."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from sotlab.boxes import Image
from sotlab.inference.backend import Array, Batch
from sotlab.inference.slots import Slot, SlotTable
from sotlab.structures.steps import Operation, Request
from sotlab.structures.tracker import validate_frame
from sotlab.utils.clock import read_timer


@dataclass
class OperationRequest(Request):
    """A request for a `BatchedOperation`, with the sequence's frame and slot if it uses them."""

    image: Image | None = None
    slot: Slot | None = None


class BatchedOperation(Operation):
    """A function that answers the requests of many sequences in one call.

    Args:
        function: Takes a `Batch` and the stacked inputs, and returns a tuple of arrays (B, ...) or None. It
            may be called again with the same rows, as after another sequence's error.
        table: The state of the sequences, which several operations may share.
        max_rows: The largest number of requests in one call.
        supports_numpy: Whether `function` also runs in NumPy, which needs each network to be portable.
        supports_graph: Whether a CUDA graph may replace `function`, which then must have no side effects on
            the host, and depend on no Python value that changes.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Array] | None],
        table: SlotTable | None = None,
        *,
        max_rows: int | None = None,
        supports_numpy: bool = True,
        supports_graph: bool = True,
    ) -> None:
        self.function, self.table, self.max_rows = function, table or SlotTable(), max_rows
        self.supports_numpy, self.supports_graph = supports_numpy, supports_graph
        self._executors: dict[Hashable, Any] = {}

    def request(self, *inputs: Any, image: Image | None = None, slot: Slot | None = None) -> Request:
        """Return the request of one sequence with its numbers or arrays `inputs`, `image` and `slot`."""
        if image is not None:
            validate_frame(image)
        return OperationRequest(self, inputs, image=image, slot=slot)

    def run_in_numpy(self, requests: Sequence[Any]) -> list[Any]:
        """Call the function for each of `requests` alone, which is as fast on a CPU and times each."""
        outputs, batches = [], []
        with self._assign_slots(requests, np, None) as slots:
            for request, slot in zip(requests, slots, strict=True):
                start_time = read_timer()
                batches.append(Batch([request.image], np.array([slot]), self.table))
                arrays = self.function(batches[-1], *[np.asarray(value)[None] for value in request.inputs])
                outputs.append(None if arrays is None else tuple([array.copy()[0] for array in arrays]))
                request.seconds = read_timer() - start_time
            for batch in batches:
                self._commit_writes(batch.slots, batch.writes)
        return outputs

    def run_in_torch(self, requests: Sequence[Any], device: Any) -> list[Any]:
        """Call the function once for all `requests` on `device`."""
        from sotlab.inference import tensor_backend

        if device not in self._executors:
            self._executors[device] = tensor_backend.TensorExecutor(self, device)
        with self._assign_slots(requests, tensor_backend.torch, device) as slots:
            outputs, slot_tensor, writes = self._executors[device].run_batch(requests, slots)
            self._commit_writes(slot_tensor, writes)
        return outputs

    @contextmanager
    def _assign_slots(self, requests: Sequence[Any], xp: ModuleType, device: Any) -> Iterator[list[int]]:
        """Yield the row of each request. New rows are released on failure, so a retry gets the lowest."""
        slots = [request.slot for request in requests]
        new_slots = [slot for slot in slots if slot is not None and slot.index is None]
        try:
            for slot in new_slots:
                slot.index = self.table.acquire_index()
            indices = [0 if slot is None else slot.index for slot in slots]
            self.table.prepare_arrays(xp, device, max(indices))
            yield indices
        except BaseException:
            for slot in new_slots:
                slot.release()
            raise

    def _commit_writes(self, slots: Array, writes: dict[str, Array]) -> None:
        # Allocation can fail, so it precedes the first assignment.
        arrays = [self.table.get_array(name, rows.shape[1:], rows.dtype) for name, rows in writes.items()]
        for array, rows in zip(arrays, writes.values(), strict=True):
            array[slots] = rows
