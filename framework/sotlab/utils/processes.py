"""The CPU and worker counts, a fork-based parallel map, and pausing garbage collection during imports."""

from __future__ import annotations

import gc
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")
T = TypeVar("T")

MAX_DEFAULT_WORKERS = 16  # each deep tracker's worker loads its own copy of PyTorch
CPU_LIMIT_VARIABLE = "SOTLAB_NUM_THREADS"  # also set by the launchers, for each of their concurrent jobs
CHUNKS_PER_WORKER = 8
MIN_PARALLEL_FRAMES = 300_000  # below this, starting processes costs more than it saves
_inherited_tasks: list[Callable[[int], Any]] = []


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Disable collection in the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable collection in the block, and then freeze its objects: imports create little garbage."""
    with disable_garbage_collection():
        try:
            yield
        finally:
            gc.freeze()


def get_cpu_count() -> int:
    """Return the number of CPUs that affinity, cgroups, Slurm and `CPU_LIMIT_VARIABLE` allow this job."""
    from joblib import cpu_count  # unlike os.process_cpu_count, it respects cgroup quotas

    limits = (cpu_count(), _get_slurm_cpu_count(), _read_count(CPU_LIMIT_VARIABLE))
    return min(filter(None, limits))


def get_default_worker_count() -> int:
    """Return the number of usable CPUs, up to `MAX_DEFAULT_WORKERS`."""
    return min(get_cpu_count(), MAX_DEFAULT_WORKERS)


def _get_slurm_cpu_count() -> int:
    """Return the CPUs of this Slurm task, or 0 outside Slurm.

    The affinity mask may be larger: Slurm binds whole cores with their hyperthreads, or nothing at all.
    """
    if task_cpu_count := _read_count("SLURM_CPUS_PER_TASK"):
        return task_cpu_count
    node_cpu_count = _read_count("SLURM_CPUS_ON_NODE")  # shared by the tasks that one `srun` starts there
    return node_cpu_count and max(node_cpu_count // (_read_count("SLURM_STEP_TASKS_PER_NODE") or 1), 1)


def _read_count(variable: str) -> int:
    """Return the integer at the start of the environment `variable`, as in `4(x2)`, or 0 if there is none."""
    match = re.match(r"\d+", os.environ.get(variable, ""))
    return int(match[0]) if match else 0


def parallel_map_if_large(
    function: Callable[[Item], T], items: list[Item], *, frame_count: int, workers: int | None
) -> list[T]:
    """Map `function` over `items`, on `workers` processes if their total `frame_count` justifies it."""
    return parallel_map(function, items, workers if frame_count >= MIN_PARALLEL_FRAMES else 1)


def parallel_map(function: Callable[[Item], T], items: list[Item], workers: int | None = None) -> list[T]:
    """Map `function` over `items` on `workers` forked processes. Forking is safe only on Linux."""
    import multiprocessing  # slow to import, and unused in workers
    from concurrent.futures import ProcessPoolExecutor

    count, workers = len(items), get_default_worker_count() if workers is None else workers
    if min(workers, count) < 2 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        return [function(item) for item in items]
    # The processes inherit the items, so only indices are sent.
    context, inherited = multiprocessing.get_context("fork"), (lambda i: function(items[i]), os.getpid())
    pool = ProcessPoolExecutor(min(workers, count), context, _init_child, inherited)
    try:
        return list(pool.map(_run_task, range(count), chunksize=count // (workers * CHUNKS_PER_WORKER) or 1))
    finally:
        pool.shutdown(cancel_futures=True)


def _init_child(task: Callable[[int], Any], parent_pid: int) -> None:
    """Store `task`, leave SIGINT to the parent, and exit when the process `parent_pid` ends."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch_parent, daemon=True).start()
    _inherited_tasks.append(task)


def _run_task(index: int) -> Any:
    return _inherited_tasks[-1](index)
