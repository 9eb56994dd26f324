"""The pausable timer that measures tracker speed, a worker's heartbeat, and the accounting of its time."""

from __future__ import annotations

import mmap
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from time import perf_counter, time
from types import SimpleNamespace
from typing import Any

# A worker's activities. Each has its own timeout.
STARTING, CONSTRUCTING, LOADING, READING, TRACKING = range(5)
# The categories to which the wall time of a worker's main thread is accounted.
WAITING, DECODING, TRACKER, NETWORK = range(4)
ACTIVITY_CATEGORIES = {STARTING: WAITING, CONSTRUCTING: WAITING, LOADING: WAITING, TRACKING: TRACKER}
HEARTBEAT_STRUCT = struct.Struct("qq")
ACCOUNT_STRUCT = struct.Struct("qd4d")  # the current category, its start time, and each category's seconds


class Heartbeat:
    """A beat counter, the current activity and the time accounts, shared by mapping the file `path`.

    A worker and its tracker process never run concurrently, so both write to it without a lock.
    """

    def __init__(self, path: Path | None = None) -> None:
        size = HEARTBEAT_STRUCT.size + ACCOUNT_STRUCT.size
        self._memory: Any = bytearray(size)
        if path is not None:
            with path.open("a+b") as file:
                file.truncate(size)
                self._memory = mmap.mmap(file.fileno(), size)

    def read_state(self) -> tuple[int, int]:
        """Return the beat count and the current activity."""
        return HEARTBEAT_STRUCT.unpack_from(self._memory)

    def send_beat(self, activity: int) -> None:
        """Increment the beat count and set the current `activity`."""
        self._memory[: HEARTBEAT_STRUCT.size] = HEARTBEAT_STRUCT.pack(self.read_state()[0] + 1, activity)

    def read_accounts(self) -> tuple[int, float, list[float]]:
        """Return the current category, the current time, and the seconds of each category until then."""
        category, start_time, *seconds = ACCOUNT_STRUCT.unpack_from(self._memory, HEARTBEAT_STRUCT.size)
        now = time()  # before Python 3.10, monotonic clocks have a different origin in each process
        seconds[category] += max(now - (start_time or now), 0.0)
        return category, now, seconds

    def write_accounts(self, category: int, start_time: float, seconds: list[float]) -> None:
        """Store the `seconds` of each category until `start_time`, from which `category` is current."""
        self._memory[HEARTBEAT_STRUCT.size :] = ACCOUNT_STRUCT.pack(category, start_time, *seconds)


_clock = SimpleNamespace(heartbeat=Heartbeat(), paused_seconds=0.0, untimed_step_count=0)


def share_heartbeat(path: Path) -> None:
    """Publish this process's heartbeat in the file `path`."""
    _clock.heartbeat = Heartbeat(path)
    if hasattr(os, "register_at_fork"):  # a data loader's child processes must not beat for the tracker
        os.register_at_fork(after_in_child=lambda: setattr(_clock, "heartbeat", Heartbeat()))


@contextmanager
def report_activity(activity: int) -> Iterator[None]:
    """Report `activity` through the heartbeat for the duration of the block."""
    heartbeat, previous_activity = _clock.heartbeat, _clock.heartbeat.read_state()[1]
    heartbeat.send_beat(activity)
    previous_category = _switch_category(ACTIVITY_CATEGORIES.get(activity))
    try:
        yield
    finally:
        _switch_category(previous_category)
        heartbeat.send_beat(previous_activity)


@contextmanager
def account_time(category: int) -> Iterator[None]:
    """Account the block's wall time to `category`, except for nested blocks. The block must not yield.

    Only the main thread is accounted, so work that another thread overlaps with it counts as no time.
    """
    previous_category = _switch_category(category)
    try:
        yield
    finally:
        _switch_category(previous_category)


def transfer_time(source: int, target: int, seconds: float) -> None:
    """Move `seconds` that were accounted to the category `source` to the category `target`."""
    if threading.current_thread() is threading.main_thread():
        category, now, totals = _clock.heartbeat.read_accounts()
        seconds = min(seconds, totals[source])
        totals[source] -= seconds
        totals[target] += seconds
        _clock.heartbeat.write_accounts(category, now, totals)


def _switch_category(category: int | None) -> int | None:
    """Make `category` current and return the previous one. Do nothing for None, or in another thread."""
    if category is None or threading.current_thread() is not threading.main_thread():
        return None
    previous_category, now, seconds = _clock.heartbeat.read_accounts()
    _clock.heartbeat.write_accounts(category, now, seconds)
    return previous_category


@contextmanager
def pause_timer() -> Iterator[None]:
    """Exclude the block, which loads or compiles, from FPS and from the frame timeout."""
    if threading.current_thread() is not threading.main_thread():  # the tracker is not blocked by it
        yield
        return
    start_time, paused_seconds = perf_counter(), _clock.paused_seconds
    try:
        with report_activity(STARTING if _clock.heartbeat.read_state()[1] == STARTING else LOADING):
            yield
    finally:
        _clock.paused_seconds = paused_seconds + perf_counter() - start_time


def add_paused_seconds(seconds: float) -> None:
    """Deduct `seconds` that were spent outside the tracker from the timer."""
    _clock.paused_seconds += seconds


def get_paused_seconds() -> float:
    """Return the total time for which this process's timer has been paused."""
    return _clock.paused_seconds


def mark_step_untimed() -> None:
    """Discard the current frame's time, when loading cannot be separated from tracking."""
    _clock.untimed_step_count += 1


def get_untimed_step_count() -> int:
    """Return the number of calls to `mark_step_untimed` in this process."""
    return _clock.untimed_step_count


def read_timer() -> float:
    """Return `perf_counter()` minus the paused time."""
    return perf_counter() - _clock.paused_seconds


@lru_cache(maxsize=None)
def pause_timer_during_jit() -> None:
    """Register a listener that pauses the timer whenever Numba compiles."""
    from numba.core import event

    pauses_by_thread: dict[int, list[ExitStack]] = {}

    class CompilerListener(event.Listener):
        def on_start(self, _: Any) -> None:
            pause = ExitStack()
            pause.enter_context(pause_timer())
            pauses_by_thread.setdefault(threading.get_ident(), []).append(pause)

        def on_end(self, _: Any) -> None:
            if pauses := pauses_by_thread.get(threading.get_ident()):
                pauses.pop().close()

    event.register("numba:compiler_lock", CompilerListener())
