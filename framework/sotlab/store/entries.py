"""The identity of a scoreboard row, and the entries from which its runs are read."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from sotlab.boxes import XYWH, BoxFormat
from sotlab.datasets.box_validation import FORMAT_EVIDENCE, FormatEvidence, convert_run, find_format_mismatch
from sotlab.datasets.sequence import Sequence
from sotlab.store.run_file import read_run
from sotlab.structures.runs import Run
from sotlab.utils.diagnostics import Diagnostic
from sotlab.utils.errors import InputError
from sotlab.utils.names import format_names

RUN, IMPORTED, PUBLISHED = "run", "imported", "published"


class InvalidResultsError(InputError):
    """One tracker's result files cannot be scored. The other trackers still are."""


@dataclass(frozen=True)
class TrackerId:
    """The identity of a scoreboard row."""

    tracker: str  # the name without any drift module
    source: str  # `RUN`, `IMPORTED` or `PUBLISHED`
    drift: str = ""  # the name of the drift module that wrapped the tracker in this job, if any

    @property
    def name(self) -> str:
        """The value of the CSV column `tracker`, such as "kcf+recover"."""
        return f"{self.tracker}+{self.drift}" if self.drift else self.tracker

    @property
    def label(self) -> str:
        """The display name, such as "ATOM (published)", which is unique within a scoreboard."""
        return self.name if self.source == RUN else f"{self.name} ({self.source})"

    def rename(self, name: str) -> "TrackerId":
        """Return the ID with this `name`. A new name replaces both the tracker and the drift module."""
        return self if name == self.name else TrackerId(name, self.source)

    def drop_drift(self) -> "TrackerId":
        """Return the ID of the same tracker without its drift module."""
        return TrackerId(self.tracker, self.source)


class TrackerEntry(Protocol):
    """A row whose runs can be read, one sequence at a time."""

    @property
    def tracker_id(self) -> TrackerId: ...

    @property
    def box_format(self) -> BoxFormat | None:
        """The format that `read_runs` converts from. None stands for x, y, width, height, and is checked."""

    def list_sequences(self) -> Collection[str]: ...

    def read_runs(self, sequence: Sequence) -> list[Run] | None:
        """Return the runs on `sequence`, or None if the tracker did not finish it."""


@dataclass(frozen=True)
class StoredEntry:
    """Runs in a store. `files` lists them by sequence, with None where a run crashed."""

    tracker_id: TrackerId
    files: dict[str, list[Path] | None]
    box_format: BoxFormat | None = XYWH

    def list_sequences(self) -> Collection[str]:
        return self.files

    def read_runs(self, sequence: Sequence) -> list[Run] | None:
        if (paths := self.files[sequence.name]) is None:
            return None
        runs = (sequence.convert_polygon_boxes(read_run(path)) for path in paths)
        name = f"the run on {sequence.name}"
        is_converted = self.tracker_id.source == RUN and bool(self.box_format)
        return [convert_run(run, sequence, self.box_format, name, is_converted=is_converted) for run in runs]


def get_format_evidence(runs: list[Run] | None) -> list[FormatEvidence | None]:
    """Return the evidence of its box format that `read_runs` has attached to each of `runs`."""
    return [run.provenance[FORMAT_EVIDENCE] for run in runs or () if FORMAT_EVIDENCE in run.provenance]


def diagnose_format_outliers(entry: TrackerEntry, evidence: list[FormatEvidence | None]) -> list[Diagnostic]:
    """Return a warning if the `evidence` of some runs of `entry` suggests another box format than most do."""
    reasons = [item.reason for item in evidence if item and item.box_format != (entry.box_format or XYWH)]
    label = entry.tracker_id.label
    message = f"{label} is scored in the box format of most of its runs, but see {format_names(reasons, 2)}."
    return [Diagnostic.warning("box_format_outliers", message, tracker=label)] if reasons else []


def check_box_format(entry: TrackerEntry, evidence: list[FormatEvidence | None]) -> list[InvalidResultsError]:
    """Return an error if the `evidence` of all the runs of `entry` shows another box format."""
    name = entry.tracker_id.tracker
    key = name if name.isascii() and name.replace("-", "_").isidentifier() else None  # Hydra's key syntax
    setting = f"'box_format={{{key}:FORMAT}}'" if key else "box_format=FORMAT"
    problem = find_format_mismatch(evidence, entry.box_format, setting)
    return [InvalidResultsError(problem)] if problem else []
