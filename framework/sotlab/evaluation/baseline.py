"""Comparing each tracker with `baseline=`: the sequences where it loses, and where it diverges."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sotlab.boxes import FloatArray, is_valid_box
from sotlab.evaluation.run_set import RunSet
from sotlab.evaluation.scoreboard import Records, Scoreboard
from sotlab.measures.auxiliary import compute_frame_overlaps
from sotlab.ranking.rankers import TIE_TOLERANCE
from sotlab.ranking.resampling import SignFlipTest
from sotlab.ranking.significance import SignificanceTest
from sotlab.structures.runs import TRACKED, Run

WORST_SEQUENCE_COUNT = 5
MIN_OVERLAP_GAP = 0.25
ONSET_FRACTION = 0.75  # of the mean gap in a window
EFFECT_COLUMNS = ("value", "baseline_value", "difference", "effect")
DIVERGENCE_COLUMNS = ("frame", "overlap", "baseline_overlap", "box", "baseline_box")


@dataclass(frozen=True)
class Divergence:
    """The `frame`, counted from 0, on which a tracker falls behind. Pairs are (tracker, baseline)."""

    frame: int
    runs: tuple[int, int]
    overlaps: tuple[float, float]
    boxes: tuple[list[float], list[float]]

    def to_columns(self) -> dict[str, Any]:
        """Return the values of `DIVERGENCE_COLUMNS`, with the frame counted from 1."""
        boxes = [f"[{', '.join(f'{value:g}' for value in box)}]" if box else "" for box in self.boxes]
        return dict(zip(DIVERGENCE_COLUMNS, [self.frame + 1, *self.overlaps, *boxes], strict=True))


@dataclass(frozen=True)
class BaselineComparison:
    """`divergences` by tracker label, and by each of the tracker's worst sequences in `measure`."""

    baseline: str
    measure: str
    divergences: dict[str, dict[str, Divergence]]

    @classmethod
    def from_scoreboard(cls, scoreboard: Scoreboard, name: str) -> "BaselineComparison":
        """Compare the trackers of `scoreboard` with `name`, in the first measure that it has."""
        baseline, measures = scoreboard.get_label(name), scoreboard.compared_measures
        totals, runs = scoreboard.data.get_rows("totals"), scoreboard.runs
        measure = next((name for name in measures if not np.isnan(totals[baseline][name])), measures[0])
        comparison = cls(baseline, measure, {})
        if runs is None or baseline not in runs.get_labels():
            return comparison
        others = runs.get_labels() - {baseline}
        for label in (label for label in totals if label in others):
            comparison.divergences[label] = {
                record["sequence"]: divergence
                for record in comparison.get_worst_records(scoreboard, label)
                if (divergence := _find_divergence(runs, label, baseline, record["sequence"]))
            }
        return comparison

    def get_difference_records(self, scoreboard: Scoreboard, tests: dict[str, SignificanceTest]) -> Records:
        """Return the rows of `baseline.csv`, given the `tests` of `scoreboard` by measure."""
        records = []
        for measure, test in tests.items():
            if self.baseline not in test.trackers:
                continue
            differences = test.compute_differences(test.trackers.index(self.baseline))
            baseline_wins = scoreboard.count_wins(measure, self.baseline)
            records += [
                {"measure": measure, "tracker": label, "baseline": self.baseline}
                | differences.get_record(index)
                | {"wins": baseline_wins[label][1], "losses": baseline_wins[label][0]}
                for index in test.get_sorted_indices()
                if (label := test.trackers[index]) != self.baseline
            ]
        return records

    def get_sequence_records(self, scoreboard: Scoreboard, label: str) -> Records:
        """Return the rows of `baseline_sequences.csv` for `label` in `scoreboard`, worst first.

        The column effect sums to the difference of the totals.
        """
        table, divergences = scoreboard.tables[self.measure], self.divergences.get(label, {})
        indices = [list(table.trackers).index(name) for name in (label, self.baseline)]
        values, totals = table.values[indices], np.take(scoreboard.totals[self.measure], indices)
        if np.isnan(totals).any():
            return []
        with np.errstate(invalid="ignore"):
            differences = values[0] - values[1]
            test = SignFlipTest(*scoreboard.get_contributions(indices, self.measure))
            effects = test.compute_differences(1, slice(1))[0] / len(table.sequences)
        effects = effects if np.isfinite(totals).all() else differences
        columns = dict(zip(EFFECT_COLUMNS, (*values, differences, effects), strict=True))
        return [
            {"measure": self.measure, "tracker": label, "baseline": self.baseline, "sequence": name}
            | {column: array[index].item() for column, array in columns.items()}
            | (divergences[name].to_columns() if name in divergences else dict.fromkeys(DIVERGENCE_COLUMNS))
            for index in np.argsort(effects if table.higher_is_better else -effects, kind="stable").tolist()
            for name in [table.sequences[index]]
        ]

    def get_worst_records(self, scoreboard: Scoreboard, label: str) -> Records:
        """Return the first sequence records of `label` in `scoreboard`, only where it loses."""
        sign = 1 if scoreboard.tables[self.measure].higher_is_better else -1
        rows = self.get_sequence_records(scoreboard, label)
        worse = [r for r in rows if sign * r["effect"] < -TIE_TOLERANCE and not sign * r["difference"] >= 0]
        return worse[:WORST_SEQUENCE_COUNT]


def find_baseline_label(scoreboard: Scoreboard, name: str | None) -> str | None:
    """Return the first label of `scoreboard` that `name` matches. In a sweep, a job may have none."""
    return None if name is None else next(iter(scoreboard.find_labels(name)), None)


def find_largest_gap(gaps: FloatArray) -> tuple[int, float]:
    """Return the onset index and the sum of the window in which `gaps` most exceed `MIN_OVERLAP_GAP`."""
    excess = np.append(0, np.cumsum(gaps - min(MIN_OVERLAP_GAP, max(gaps.max(), 0) / 2)))
    end = int((excess - np.minimum.accumulate(excess)).argmax())
    start = end - int(excess[end::-1].argmin())
    if not len(window := gaps[start:end]):
        return 0, 0.0
    return start + int((window >= ONSET_FRACTION * window.mean()).argmax()), float(window.sum())


def _find_divergence(run_set: RunSet, label: str, baseline: str, name: str) -> Divergence | None:
    """Return the largest divergence of `label` from `baseline` on the sequence `name`, over all starts."""
    sequence, largest, largest_gap = run_set.get_sequence(name), None, 0.0
    runs, baseline_runs = run_set.of(label, name), run_set.of(baseline, name)
    for indices in _pair_by_start(runs, baseline_runs):
        run, baseline_run = pair = runs[indices[0]], baseline_runs[indices[1]]
        overlaps, baseline_overlaps = (compute_frame_overlaps(sequence, item, run_set.rules) for item in pair)
        gaps = np.nan_to_num(baseline_overlaps) - np.nan_to_num(overlaps)
        gaps = gaps * sequence.annotated[run.frame_slice]
        if baseline_run.codes is not None:  # a reset must not count in the baseline's favour
            gaps = np.where(baseline_run.codes == TRACKED, gaps, np.minimum(gaps, 0))
        row, gap = find_largest_gap(gaps)
        if gap > largest_gap:
            row_boxes = run.boxes[row], baseline_run.boxes[row]
            boxes: Any = tuple(box.round(1).tolist() if is_valid_box(box) else [] for box in row_boxes)
            row_overlaps = overlaps[row].item(), baseline_overlaps[row].item()
            largest, largest_gap = Divergence(run.frames[row], indices, row_overlaps, boxes), gap
    return largest


def _pair_by_start(runs: list[Run], others: list[Run]) -> Iterator[tuple[int, int]]:
    """Yield the indices of `runs` and `others` with equal frames and scale, using each run at most once."""
    unpaired = {index: (run.frames, run.scale) for index, run in enumerate(others)}
    for index, run in enumerate(runs):
        if matches := [other for other, start in unpaired.items() if start == (run.frames, run.scale)]:
            del unpaired[matches[0]]
            yield index, matches[0]
