"""Timing of functions and of command-line runs."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
REFERENCE_ROOT = REPOSITORY_ROOT.parent / "shared"

Row = tuple[str, ...]

# A process inherits its parent's peak memory, so a small one has to start it.
MEASURING_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


@dataclass(frozen=True)
class ProcessCost:
    """`megabytes` is the peak of the largest process."""

    seconds: float
    megabytes: float


def measure_min_seconds(
    *functions: Callable[[], object], repeats: int = 5, clock: Callable[[], float] = perf_counter
) -> list[float]:
    """Return the minimum time of each of `functions` over `repeats` interleaved rounds."""
    elapsed: list[list[float]] = [[] for _ in functions]
    for _ in range(repeats):
        for function, durations in zip(functions, elapsed, strict=True):
            start_time = clock()
            function()
            durations.append(clock() - start_time)
    return [min(durations) for durations in elapsed]


def create_empty_store(directory: Path) -> str:
    """Return a new store under `directory`, whose file cache is empty."""
    return tempfile.mkdtemp(prefix=".", dir=directory)


def measure_process(directory: Path, *arguments: object) -> ProcessCost:
    """Measure a new Python process with `arguments`, start-up included."""
    command = [sys.executable, "-c", MEASURING_SCRIPT, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(process.stderr)
    return ProcessCost(*map(float, process.stdout.split()))


def measure_command(directory: Path, *overrides: object) -> ProcessCost:
    """Measure `python run.py` with `overrides`, in `directory`."""
    return measure_process(directory, REPOSITORY_ROOT / "run.py", *overrides)


def format_markdown_table(header: Row, rows: list[Row]) -> str:
    """Return `header` and `rows` as a Markdown table."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ("---",) * len(header), *rows])
