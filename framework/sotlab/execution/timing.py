"""Measuring a job: each tracker's single-stream latency and throughput, and how workers spend their time."""

from dataclasses import replace
from pathlib import Path
from time import monotonic

import numpy as np

from sotlab.evaluation.schema import JobTiming
from sotlab.execution.pool import WorkerPool
from sotlab.execution.queues import TrackerQueue
from sotlab.execution.workers import WorkerHandle
from sotlab.store.keys import TrackingTask
from sotlab.store.timing import is_full_precision_cpu
from sotlab.structures.runs import Run
from sotlab.utils.clock import DECODING, NETWORK, TRACKER

# The first probe's length, which on a GPU is enough to fill SAM 2's memory.
CPU_PROBE_FRAMES, GPU_PROBE_FRAMES = 6, 16
# A second, longer probe takes this time or this fraction of the frames, since a batch can be 40 times faster.
PROBE_SECONDS, PROBE_FRAME_FRACTION, MAX_PROBE_FRAMES = 0.2, 0.0005, 200
MAX_PROBE_SEQUENCES = 2  # the tracker may fail on the first


def is_batched(pool: WorkerPool, queue: TrackerQueue, task_count: int) -> bool:
    """Return whether `task_count` tasks of `queue` would share network calls, and divide their time."""
    devices = pool.devices
    is_onnx = queue.config.is_built_in and is_full_precision_cpu(devices.get_metadata())
    can_batch = queue.capabilities.supports_batching and devices.batch_size > 1 and not is_onnx
    return can_batch and task_count > pool.count_slots(queue)


def is_possibly_concurrent(pool: WorkerPool, queue: TrackerQueue, task_count: int) -> bool:
    """Return whether `task_count` tasks of `queue` may share a batch or a GPU, which is decided later."""
    may_share_device = queue.uses_gpu is not False or queue.shares_device
    has_server = queue.shares_device and bool(queue.sharing.tasks)  # which pads even a single run's batch
    return (may_share_device and task_count > 1) or has_server or is_batched(pool, queue, task_count)


def measure_latency(pool: WorkerPool, queue: TrackerQueue, tasks: list[TrackingTask]) -> float | None:
    """Return the seconds for a frame of the longest of `tasks`, tracked alone in the idle `pool`.

    The result is None if the tracker fails.
    """
    frame_limit = CPU_PROBE_FRAMES if queue.uses_gpu is False else GPU_PROBE_FRAMES
    for task in sorted(tasks, key=lambda task: -task.frame_count)[:MAX_PROBE_SEQUENCES]:
        if latency := _run_probe(pool, queue, replace(task, frame_limit=frame_limit)):
            break
    else:
        return None
    budget = max(PROBE_SECONDS / latency, PROBE_FRAME_FRACTION * sum(other.frame_count for other in tasks))
    longer = replace(task, frame_limit=min(int(budget), MAX_PROBE_FRAMES))
    if longer.frame_count < 2 * frame_limit or queue.isolation_reason:  # isolation would load it again
        return latency
    return _run_probe(pool, queue, longer) or latency


def _run_probe(pool: WorkerPool, queue: TrackerQueue, task: TrackingTask) -> float | None:
    """Return the mean time of the second half of `task`, whose first half is the warm-up."""
    queue.batches.append([task])
    *_, (_, _, outcome) = pool.run_batches()
    if not isinstance(outcome, Run) or outcome.times is None:
        return None
    times = outcome.times[task.frame_count // 2 : task.frame_count]
    timed = times[times > 0]
    return float(timed.mean()) if len(timed) else None


class WallTimeDivider:
    """Divides each second equally among one tracker's running tasks, so their shares sum to its wall time."""

    def __init__(self) -> None:
        self._time = 0.0
        self._share = 0.0  # of a task that has been running from the start
        self._start_shares: dict[TrackingTask, float] = {}

    def start_task(self, task: TrackingTask) -> None:
        """Count `task` as running, unless it already is."""
        self._advance_time()
        self._start_shares.setdefault(task, self._share)

    def finish_task(self, task: TrackingTask) -> float:
        """Return the share of `task` in seconds."""
        self._advance_time()
        return self._share - self._start_shares.pop(task, self._share)

    def _advance_time(self) -> None:
        previous_time, self._time = self._time, monotonic()
        if self._start_shares:
            self._share += (self._time - previous_time) / len(self._start_shares)


class JobTimer:
    """Collects the time accounts of a job's workers, and the number of frames that they have tracked."""

    def __init__(self) -> None:
        self._accounts: dict[Path, list[float]] = {}
        self._frame_count = self._worker_count = 0

    def add_run(self, worker: WorkerHandle, frame_count: int, worker_count: int) -> None:
        """Count `frame_count` frames that `worker` has tracked as one of `worker_count`."""
        self._accounts[worker.scratch_directory] = worker.heartbeat.read_accounts()[2]
        self._frame_count += frame_count
        self._worker_count = max(self._worker_count, worker_count)

    def build_timing(self, seconds: float) -> JobTiming | None:
        """Return the timing of a job that took `seconds`, or None if it has tracked nothing."""
        if not self._frame_count:
            return None
        totals = np.sum(list(self._accounts.values()), axis=0)
        busy = {"decoding": totals[DECODING], "tracker": totals[TRACKER], "network": totals[NETWORK]}
        capacity = max(seconds * self._worker_count, sum(busy.values()))
        shares = {name: float(value / capacity) for name, value in busy.items()}
        return JobTiming(self._frame_count, seconds, shares | {"waiting": max(1 - sum(shares.values()), 0.0)})
