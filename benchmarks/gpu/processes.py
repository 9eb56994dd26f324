"""Child processes with a deadline, whose progress is read from their output."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import termios
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

# sotlab's progress bar gives a total. A peer prints one marker for each frame.
PROGRESS_BAR, FRAME_MARKER = re.compile(r"Tracking.*?([\d,]+) of [\d,]+ frames"), "+frame"
RESULT_PREFIX = "result: "
STEADY_INTERVAL = (0.2, 0.8)  # fractions of the frames
POLL_SECONDS, ERROR_LINE_COUNT, ERROR_LINE_LENGTH = 0.05, 6, 600
CALL_SOURCE = f"""
import json, pkgutil, sys
result = pkgutil.resolve_name(sys.argv[1])(**json.loads(sys.argv[2]))
print({RESULT_PREFIX!r} + json.dumps(result))
"""

interrupted = Event()  # once it is set, every thread kills its process


class BenchmarkError(Exception):
    """A failed measurement or check, whose message needs no traceback."""


@dataclass(frozen=True)
class Measurement:
    """A process's wall time, its output, and its progress as pairs of seconds and frames done.

    `was_stopped` is true if it was killed at its time limit.
    """

    seconds: float
    progress: list[tuple[float, int]]
    lines: list[str]
    was_stopped: bool = False

    @property
    def frame_count(self) -> int:
        return self.progress[-1][1] if self.progress else 0

    @property
    def startup_seconds(self) -> float:
        return self.progress[0][0]

    @property
    def frame_rate(self) -> float:
        return self.frame_count / self.seconds

    @property
    def steady_rate(self) -> float:
        """The frames per second within `STEADY_INTERVAL`, which omits the warm-up and the last sequences."""
        times, counts = np.array(self.progress).T
        bounds = counts[0] + np.multiply(STEADY_INTERVAL, counts[-1] - counts[0])
        duration = np.ptp(np.interp(bounds, counts, times))
        return float(np.ptp(bounds) / duration) if duration else self.frame_rate

    def estimate_seconds(self, frame_count: int) -> float:
        """Return the wall time for `frame_count` frames, extrapolated at the steady rate."""
        return self.seconds + (frame_count - self.frame_count) / self.steady_rate

    def parse_result(self) -> Any:
        """Return the JSON value that the process printed after `RESULT_PREFIX`."""
        line = next(line for line in reversed(self.lines) if line.startswith(RESULT_PREFIX))
        return json.loads(line.removeprefix(RESULT_PREFIX))

    def create_error(self, reason: str) -> BenchmarkError:
        """Return an error with `reason`, and sotlab's error messages or else the end of the output."""
        lines = [line for line in self.lines if line.startswith("Error: ")] or self.lines[-ERROR_LINE_COUNT:]
        return BenchmarkError("\n    ".join([reason, *(line[:ERROR_LINE_LENGTH] for line in lines)]))


class TrackingLimit(NamedTuple):
    """A process is stopped `seconds` after it has reached `warmup_frame_count` frames."""

    seconds: float
    warmup_frame_count: float


def build_call_command(function_name: str, **arguments: Any) -> list[str]:
    """Return the command that calls `function_name` (`module:function`), and prints its result."""
    return [sys.executable, "-c", CALL_SOURCE, function_name, json.dumps(arguments, default=str)]


def run_process(
    command: Sequence[object],
    *,
    directory: Path,
    environment: Mapping[str, str],
    log_path: Path,
    deadline: float,
    limit: TrackingLimit | None = None,
) -> Measurement:
    """Run `command` on a pseudo-terminal, without which sotlab would show no progress bar.

    Args:
        command: The program and its arguments.
        directory: The working directory.
        environment: Variables that are added to this process's.
        log_path: The file for its output and its progress.
        deadline: The `monotonic` time at which its process group is killed.
        limit: Another condition for killing it.

    Raises:
        BenchmarkError: It failed, or reached `deadline` before its second frame.
    """
    if (start_time := monotonic()) >= deadline:
        raise BenchmarkError("not started, since the time limit has passed; increase --seconds")
    reader, writer = os.openpty()
    termios.tcsetwinsize(writer, (24, 200))
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=directory,
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        stdout=writer,
        stderr=writer,
        start_new_session=True,
    )
    output = _OutputParser()
    try:
        while (exit_code := process.poll()) is None and monotonic() < deadline and not interrupted.is_set():
            if select.select([reader], [], [], POLL_SECONDS)[0]:
                output.parse(os.read(reader, 1 << 16), monotonic() - start_time)
            if limit and output.progress and output.progress[-1][1] >= limit.warmup_frame_count:
                deadline = min(deadline, monotonic() + limit.seconds)
        seconds = monotonic() - start_time
        while exit_code is not None and select.select([reader], [], [], POLL_SECONDS)[0]:
            output.parse(os.read(reader, 1 << 16), seconds)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        os.close(reader)
        os.close(writer)
    output.parse(b"\n", seconds)
    measurement = Measurement(seconds, output.progress, output.lines, was_stopped=exit_code is None)
    samples = " ".join(
        f"{time:.1f}:{count}" for time, count in output.progress[:: len(output.progress) // 200 + 1]
    )
    log_path.write_text("\n".join([str(process.args), *output.lines, f"{seconds:.1f} s; {samples}\n"]))
    if exit_code:
        raise measurement.create_error(f"exit status {exit_code}")
    if measurement.was_stopped and len(output.progress) < 2:
        raise measurement.create_error(f"timed out after {seconds:.0f} s")
    return measurement


class _OutputParser:
    """Splits a terminal's output into `progress` and other `lines`."""

    def __init__(self) -> None:
        self.progress: list[tuple[float, int]] = []
        self.lines: list[str] = []
        self._partial_line = ""

    def parse(self, data: bytes, seconds: float) -> None:
        """Parse `data`, which arrived `seconds` after the start."""
        *lines, self._partial_line = re.split(r"[\r\n]", self._partial_line + data.decode(errors="replace"))
        frame_count = previous_count = self.progress[-1][1] if self.progress else 0
        # A progress bar ends its line only at its next update.
        for match in filter(None, map(PROGRESS_BAR.match, [*lines, self._partial_line])):
            frame_count = int(match[1].replace(",", ""))
        frame_count += sum(line.count(FRAME_MARKER) for line in lines)
        if frame_count > previous_count:
            self.progress.append((seconds, frame_count))
        self.lines += [line for line in lines if line.strip() and line != FRAME_MARKER and "%|" not in line]
