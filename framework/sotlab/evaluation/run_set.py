"""The runs that a job compares, whether tracked or imported."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from sotlab.boxes import FloatArray
from sotlab.datasets.base import Dataset
from sotlab.datasets.sequence import Sequence
from sotlab.evaluation.schema import DiagnosticsMixin, JobTiming
from sotlab.measures.auxiliary import compute_frame_overlaps
from sotlab.protocols.base import Protocol
from sotlab.store.entries import RUN, TrackerEntry, TrackerId
from sotlab.structures.runs import Run
from sotlab.utils.diagnostics import Diagnostic
from sotlab.utils.names import SequenceNameIndex, make_unknown_name_error


@dataclass(frozen=True, eq=False)
class RunSet(DiagnosticsMixin):
    """The runs of several trackers on one dataset.

    Args:
        compared_sequences: The subset of `loaded_sequences` to compare on; None until it is chosen.
        expected_sequences: The sequences on which each tracker was expected to have a result.
        tracked_count: The number of runs tracked by this job; `reused_count` came from the store.
        job_timing: None if this job tracked nothing.
        defaults: The default parameters of each tracker.
        rules: The rules that the runs were scored by.
    """

    dataset: Dataset
    protocol: Protocol
    entries: list[TrackerEntry] = field(default_factory=list)
    compared_sequences: list[Sequence] | None = None
    loaded_sequences: list[Sequence] = field(default_factory=list)
    expected_sequences: list[str] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    tracebacks: str = ""
    tracked_count: int = 0
    reused_count: int = 0
    job_timing: JobTiming | None = None
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)
    rules: Any = None

    @cached_property
    def sequences(self) -> list[Sequence]:
        """`compared_sequences`; by default those common to the tracked entries or, without any, to all."""
        if self.compared_sequences is not None:
            return self.compared_sequences
        return self.find_common_sequences(self.get_tracked_entries() or self.entries)

    @cached_property
    def _sequences_by_name(self) -> dict[str, Sequence]:
        return {sequence.name: sequence for sequence in self.sequences}

    def of(self, tracker: str, sequence: str) -> list[Run]:
        """Return the runs of `tracker`, a name or label, on `sequence`; an empty list if it crashed there."""
        entries = {name: e for e in self.entries[::-1] for name in (e.tracker_id.name, e.tracker_id.label)}
        if tracker not in entries:
            raise make_unknown_name_error("tracker with runs", tracker, entries)
        return entries[tracker].read_runs(self.get_sequence(sequence)) or []

    def get_sequence(self, name: str) -> Sequence:
        """Return the sequence `name`, ignoring case and punctuation."""
        by_name = self._sequences_by_name
        return by_name[name if name in by_name else SequenceNameIndex(by_name).select_names([name])[0]]

    def compute_frame_overlaps(self, sequence: Sequence, run: Run) -> FloatArray:
        """Return the overlap of `run` on each frame of `sequence`, with NaN outside the run."""
        overlaps = np.full(len(sequence), np.nan)
        overlaps[run.frame_slice] = compute_frame_overlaps(sequence, run, self.rules)
        return overlaps

    def get_labels(self) -> set[str]:
        """Return the labels of the trackers that have runs, which excludes published ones."""
        return {entry.tracker_id.label for entry in self.entries}

    def get_tracked_entries(self) -> list[TrackerEntry]:
        """Return the entries of the job's `tracker=`, as opposed to imported ones."""
        return [entry for entry in self.entries if entry.tracker_id.source == RUN]

    def find_common_sequences(self, entries: list[TrackerEntry]) -> list[Sequence]:
        """Return the loaded sequences on which all `entries` have a result."""
        coverages = [entry.list_sequences() for entry in entries]
        return [s for s in self.loaded_sequences if all(s.name in names for names in coverages)]

    def select(self, new_ids: dict[TrackerId, TrackerId]) -> "RunSet":
        """Keep the entries of the keys of `new_ids`, relabelled with its values."""
        selected: list[Any] = [entry for entry in self.entries if entry.tracker_id in new_ids]
        entries = [replace(entry, tracker_id=new_ids[entry.tracker_id]) for entry in selected]
        return replace(self, entries=entries, compared_sequences=self.sequences)

    def join(self, others: list["RunSet"]) -> "RunSet":
        """Return a copy that also has the entries of `others`, which were scored on the same sequences."""
        parts = [runs for runs in (self, *others) if runs.entries] or [self]
        return replace(parts[0], entries=[entry for runs in parts for entry in runs.entries])

    def format_unscorable_reason(self) -> str:
        """Return the message for a dataset whose ground truth is withheld."""
        title, layout = self.dataset.title, self.dataset.submission or ", if it has an evaluation server"
        cause = f"{title} has only initial boxes, so it cannot be scored here"
        return f"{cause}; pack a submission with export={layout}"
