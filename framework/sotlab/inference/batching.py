"""Batching of the network requests of concurrent runs."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import closing
from functools import partial
from typing import Any

from sotlab.structures.steps import Operation, Request, Steps, run_requests

MAX_WAIT_ROUNDS = 4
OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|ALLOC(ATION)?_FAILED|can't allocate memory")

type BatchItem = Steps[None]
type RequestHandler = Callable[[list[Request]], list[Any]]


class RequestBatch:
    """Up to `size` of the generators in `items`, each suspended on a request. Later ones start lazily.

    A request that runs out of memory even alone is postponed until another item ends, which shrinks `size`.
    """

    def __init__(self, items: Iterable[BatchItem], size: int) -> None:
        self._queue, self._size, self._initial_size = iter(items), size, size
        self.pending: dict[BatchItem, Request] = {}
        self._postponed: deque[tuple[BatchItem, Request]] = deque()
        self._groups: dict[Hashable, list[BatchItem]] = defaultdict(list)
        self._wait_rounds: dict[Hashable, int] = {}
        self._row_limits: dict[Hashable, int] = {}  # by group, after it has run out of memory

    def execute_requests(self, handler: RequestHandler) -> dict[BatchItem, Any]:
        """Return the outputs or exceptions of some pending items, with `handler` called for each group.

        A group has one network and input layout. Only the largest runs, and any that has waited for
        `MAX_WAIT_ROUNDS` calls, so that sequences that are out of phase merge into one batch again.
        """
        largest = max(self._groups, key=lambda key: len(self._groups[key]), default=None)
        waits = {key: self._wait_rounds.get(key, 0) + 1 for key in self._groups if key != largest}
        self._wait_rounds = {key: count for key, count in waits.items() if count <= MAX_WAIT_ROUNDS}
        results: dict[BatchItem, Any] = {}
        for key in [key for key in self._groups if key not in self._wait_rounds]:
            items = self._groups.pop(key)
            requests = [self.pending[item] for item in items]
            results.update(zip(items, self._run_group(handler, key, requests), strict=True))
        return results

    def advance(self, results: dict[BatchItem, Any]) -> None:
        """Resume each item with its entry in `results`, and start new items in the free slots."""
        for item, result in results.items():
            self._resume(item, result)
            if isinstance(result, Exception):  # its frames form a cycle, which would keep slots in use
                result.__traceback__ = result.__context__ = None
        while len(self.pending) < self._size:
            if self._postponed:
                self._add_request(*self._postponed.popleft())
            elif (new_item := next(self._queue, None)) is not None:
                self._resume(new_item, None)
            else:
                break

    def close(self) -> None:
        """Close the generators that have not ended."""
        for item in [*self.pending, *dict(self._postponed)]:
            item.close()

    def _resume(self, item: BatchItem, result: Any) -> None:
        is_error = isinstance(result, Exception)
        if is_error and is_out_of_memory(result):
            if len(self.pending) > 1:
                self._postponed.append((item, self.pending.pop(item)))
                self._size = len(self.pending)
                return
            if not self._postponed:  # it fails even alone, so the batch was not too large
                self._size = self._initial_size
        try:
            self._add_request(item, item.throw(result) if is_error else item.send(result))
        except StopIteration:
            self.pending.pop(item, None)

    def _add_request(self, item: BatchItem, request: Request) -> None:
        self.pending[item] = request
        self._groups[_get_group_key(request)].append(item)

    def _run_group(self, handler: RequestHandler, key: Hashable, requests: list[Request]) -> list[Any]:
        network = getattr(requests[0], "network", None)
        max_rows = network.max_rows if isinstance(network, Operation) else None
        outputs: list[Any] = []
        while remaining := requests[len(outputs) :]:
            outputs += self._run_or_bisect(handler, key, remaining[: self._row_limits.get(key, max_rows)])
        return outputs

    def _run_or_bisect(self, handler: RequestHandler, key: Hashable, requests: list[Request]) -> list[Any]:
        """Return the output or exception of each of `requests`. Bisection isolates those that fail."""
        try:
            return handler(requests)
        except Exception as error:
            exceeds_memory = is_out_of_memory(error)
            if exceeds_memory:
                error.__traceback__ = None  # its frames hold device memory and slots
            if len(requests) == 1:
                return [error]
        half = (len(requests) + 1) // 2
        outputs = [
            *self._run_or_bisect(handler, key, requests[:half]),
            *self._run_or_bisect(handler, key, requests[half:]),
        ]
        if exceeds_memory and not any(map(is_out_of_memory, outputs)):
            self._row_limits[key] = min(half, self._row_limits.get(key, half))
        return outputs


def is_out_of_memory(error: object) -> bool:
    """Return whether `error` is a failed allocation in NumPy, PyTorch, cuBLAS or cuDNN."""
    if isinstance(error, RuntimeError):
        return type(error).__name__ == "OutOfMemoryError" or bool(OUT_OF_MEMORY_PATTERN.search(str(error)))
    return isinstance(error, MemoryError)


def run_batched_on_cpu(items: Iterable[BatchItem], size: int) -> None:
    """Run `items` in batches of `size` without Lightning, whose import takes seconds."""
    with closing(RequestBatch(items, size)) as batch:
        batch.advance({})
        while batch.pending:
            batch.advance(batch.execute_requests(partial(run_requests, device="cpu")))


def _get_group_key(request: Request) -> Hashable:
    try:
        if isinstance(request.network, Operation):  # it promotes the inputs' types
            return request.network, *[getattr(x, "shape", ()) for x in request.inputs]
        layout = [(getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in request.inputs]
        return id(request.network), request.stays_on_device, *layout
    except (AttributeError, TypeError):
        return id(request)  # a malformed request fails in a group of its own
