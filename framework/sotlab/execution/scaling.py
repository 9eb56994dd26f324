"""Choosing how many workers one GPU gets, from measured throughput and memory."""

import math
import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from time import monotonic

from sotlab.inference.devices import read_free_host_bytes
from sotlab.worker.tracker_host import SharingOffer

WINDOW_SECONDS, MIN_SPEEDUP = 1.5, 1.1
FIRST_STEP_COUNT = 4  # each step costs the start of a process, and one worker rarely fills a GPU
MEMORY_MARGIN, MIN_WORKER_BYTES = 1.25, 2**28
MAX_CLIENT_GROUPS = 4
# Also a GPU in exclusive-process mode, and the kernel's answer to a lack of main memory.
CONTENTION_PATTERN = re.compile(
    r"out ?of ?memory|busy or unavailable|STATUS_(ALLOC|NOT_INITIALIZED|INTERNAL_ERROR)|valid cuDNN algorithm"
    r"|ended by signal 9\b",
    re.IGNORECASE,
)


class WorkerScaler:
    """Doubles `count`, the workers of one tracker on each GPU, for as long as that raises its throughput."""

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self.count = 1
        self.max_count: int | None = None  # set once the workers have run out of memory
        self._clock, self._is_settled = clock, False
        self._previous_count, self._previous_rate = 1, 0.0
        self._active_workers: set[Hashable] = set()
        self._window_start: float | None = None
        self._frame_count = 0

    def record_frames(self, worker: Hashable, frame_count: int, gpu_count: int) -> bool:
        """Record that `worker` tracked `frame_count` more frames. Return whether `count` should now grow."""
        if self._is_settled:
            return False
        self._active_workers.add(worker)
        if self._window_start is None:
            if len(self._active_workers) >= self.count * gpu_count:  # none is still loading
                self._window_start, self._frame_count = self._clock(), 0
            return False
        self._frame_count += frame_count
        if (seconds := self._clock() - self._window_start) < WINDOW_SECONDS:
            return False
        rate, self._window_start = self._frame_count / seconds, None
        self._is_settled = rate < MIN_SPEEDUP * self._previous_rate
        if rate < self._previous_rate:
            self.count = self._previous_count
        self._previous_count, self._previous_rate = self.count, rate
        return not self._is_settled

    def increase_count(self, limit: int) -> None:
        """Take the next step, up to `limit` workers."""
        count = min(max(2 * self.count, FIRST_STEP_COUNT), limit)
        self.count, self._is_settled = max(count, self.count), count <= self.count

    def restrict_count(self, limit: int) -> None:
        """Allow at most `limit` workers from now on, but at least one."""
        self.max_count = max(min(limit, self.max_count or limit), 1)
        self.count, self._is_settled = min(self.count, self.max_count), True


def count_fitting_workers(free_bytes: float, worker_bytes: float) -> int:
    """Return how many more workers of `worker_bytes` each fit into `free_bytes`."""
    return int(free_bytes / (MEMORY_MARGIN * max(worker_bytes, MIN_WORKER_BYTES)))


def count_workers_in_host_memory(process_id: int, gpu_count: int) -> int:
    """Return how many more process trees like that of `process_id` fit into main memory, for each GPU."""
    import psutil

    tree_bytes = 0
    with suppress(psutil.Error):
        for process in psutil.Process(process_id).children(recursive=True):
            usage = process.memory_info()
            tree_bytes += usage.rss - getattr(usage, "shared", 0)  # libraries are mapped only once
    return count_fitting_workers(read_free_host_bytes() / gpu_count, tree_bytes)


def count_required_clients(offer: SharingOffer, batch_size: int) -> int:
    """Return how many tracking loops keep the server busy: a batch that runs, and those that prepare one."""
    preparing_count = math.ceil(2 * offer.loop_seconds / offer.batch_seconds)  # decoding takes about as long
    return batch_size * min(1 + max(preparing_count, 1), MAX_CLIENT_GROUPS)
