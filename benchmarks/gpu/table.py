"""The benchmark's output: a row for each measurement as soon as it is known, and the ratios at the end."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.gpu.processes import BenchmarkError, Measurement
from benchmarks.timing import Row, format_markdown_table

COLUMN_WIDTHS = {"Frames": 7, "Seconds": 7, "Start-up": 8, "FPS": 7, "Steady FPS": 10}
LABEL_WIDTH = 44
RATIO_HEADER = ("Run", "Against", "Whole job", "Steady", "Target")


class Table:
    """Prints results, and counts errors in `error_count`."""

    def __init__(self) -> None:
        self.error_count = 0
        self._ratios: list[Row] = []
        self._has_header = False

    @contextmanager
    def catch_errors(self, label: str) -> Iterator[None]:
        """Print an exception in the block under `label`, and continue after the block."""
        try:
            yield
        except Exception as error:
            self.error_count += 1
            message = error if isinstance(error, BenchmarkError) else traceback.format_exc(limit=-2)
            print(f"FAILED {label}: {message}", flush=True)

    def print_measurement(self, label: str, measurement: Measurement, note: str = "") -> None:
        """Print the row of a whole process."""
        seconds = (f"{value:.1f}" for value in (measurement.seconds, measurement.startup_seconds))
        rates = map(_format_rate, (measurement.frame_rate, measurement.steady_rate))
        self._print_row(label, [f"{measurement.frame_count:,}", *seconds, *rates], note)

    def print_rate(self, label: str, rate: float, note: str = "") -> None:
        """Print a row that has only a steady `rate`."""
        self._print_row(label, ["", "", "", "", _format_rate(rate)], note)

    def add_peer_ratio(
        self, label: str, job: Measurement, peer_label: str, peer: Measurement, peer_rate: float, target: str
    ) -> None:
        """Record the speed of `job` over that of `peer` on as many frames, and over `peer_rate`."""
        ratios = peer.estimate_seconds(job.frame_count) / job.seconds, job.steady_rate / peer_rate
        self._ratios.append((label, peer_label, *(f"{ratio:.1f}x" for ratio in ratios), target))

    def add_ceiling_ratio(
        self, label: str, job: Measurement, ceilings: dict[str, float], target: str
    ) -> None:
        """Record the rates of `job` as fractions of the lower of `ceilings`."""
        name = min(ceilings, key=ceilings.__getitem__)
        fractions = (f"{rate / ceilings[name]:.0%}" for rate in (job.frame_rate, job.steady_rate))
        self._ratios.append((label, f"{name} alone", *fractions, target))

    def print_ratios(self) -> None:
        """Print the recorded ratios beside their targets."""
        if self._ratios:
            print(f"\n{format_markdown_table(RATIO_HEADER, self._ratios)}\n")
            print("For the whole job, a peer's time is extrapolated to sotlab's frame count.")

    def _print_row(self, label: str, cells: list[str], note: str) -> None:
        if not self._has_header:
            self._has_header = True
            print()
            self._print_row("Run", list(COLUMN_WIDTHS), "")
        columns = " ".join(map(str.rjust, cells, COLUMN_WIDTHS.values()))
        print(f"{label:{LABEL_WIDTH}} {columns}  {note}".rstrip(), flush=True)


def _format_rate(rate: float) -> str:
    return f"{rate:,.{int(rate < 100)}f}"
