"""VOT's short-term accuracy, robustness and expected average overlap (EAO), under resets and from anchors.

Anchor runs are scored as in the Python toolkit. An EAO statistic has a column per run length, and a last
column for all greater lengths. Its last row counts the runs that contribute at each length.
"""

from functools import lru_cache

import numpy as np

from sotlab.boxes import BoolArray, FloatArray
from sotlab.geometry.overlap import compute_overlaps, is_nonempty_in_toolkit
from sotlab.measures.base import Curve, Measure, Scoring, StatisticList, divide_or_zero
from sotlab.measures.comparison import AnnotatedSequence, RunComparison, require_frame_size
from sotlab.measures.long_term import VotsAccuracy, VotsRobustness
from sotlab.structures.runs import ANCHORS, FAILED, RESET, RESTART_GAP, STARTED, TRACKED
from sotlab.utils.diagnostics import Diagnostic
from sotlab.utils.errors import InputError

# Toolkits disagree on whether regions that only touch overlap, but not for this many consecutive frames.
UNREPORTED_FAILURE_FRAME_COUNT = 10
FAILURE_OVERLAP, FAILURE_FRAME_COUNT = 0.1, 10
DEFAULT_ANCHOR_SPACING = 50
CURVE_LABELS = ("Expected overlap", "Sequence length (frames)", "Expected average overlap")
MIN_WEIGHT = 1e-6


def compute_reset_overlaps(comparison: RunComparison) -> FloatArray:
    """Return the overlaps (runs, frames) of `comparison`; NaN on frames not tracked or not annotated."""
    sequence, rules = comparison.sequence, comparison.rules
    size = require_frame_size(sequence, f"rules={rules.name}") if rules.clip else None
    rows = []
    for run in comparison.runs:
        overlaps = compute_overlaps(sequence.regions, run.regions, rules.overlap, size)
        rows.append(np.where((run.codes == TRACKED) & sequence.annotated, overlaps, np.nan))
        if (index := _find_streak(rows[-1] == 0, UNREPORTED_FAILURE_FRAME_COUNT)) is not None:
            cause = "the target is lost but no failure is recorded, so this is a one-pass run"
            location = f"{run.provenance.get('file', sequence.name)}, row {index + 1}"
            raise InputError(f"{location}: {cause}; use protocol=ope")
    return np.array(rows)


def _evaluate_anchor_runs(comparison: RunComparison) -> list[tuple[FloatArray, int]]:
    """Return, for each run of `comparison`, its overlaps before its failure, and its length.

    A run fails at the first of 10 consecutive frames with a visible target and an overlap of at most 0.1.
    """
    sequence, results = comparison.sequence, []
    is_visible = is_nonempty_in_toolkit(sequence.regions) & sequence.annotated
    # VOT annotates every frame. In other datasets, the overlap of an unannotated frame is interpolated.
    is_unannotated = ~sequence.annotated & ~sequence.invisible & (sequence.anchors is None)
    for run in comparison.runs:
        overlaps, gaps = comparison.compute_run_overlaps(run), is_unannotated[run.frame_slice]
        if gaps.any():
            overlaps[0] = 1
            overlaps[gaps] = np.interp(np.flatnonzero(gaps), np.flatnonzero(~gaps), overlaps[~gaps])
        overlaps[0] = 0
        is_low = (overlaps <= FAILURE_OVERLAP) & (is_visible[run.frame_slice] | gaps)
        results.append((overlaps[: _find_streak(is_low, FAILURE_FRAME_COUNT)], len(run)))
    return results


def _count_repeats(comparison: RunComparison) -> int:
    return len({run.repeat for run in comparison.runs})


def _count_anchors(sequence: AnnotatedSequence) -> int:
    """Return the number of anchors of `sequence`, estimated from its length if it defines none."""
    if sequence.anchors is None:
        return len(sequence) // DEFAULT_ANCHOR_SPACING + 1
    return int(np.count_nonzero(sequence.anchors))


def _find_streak(flags: BoolArray, length: int) -> int | None:
    """Return the index at which `flags` is first true `length` times in a row, or None."""
    is_end = np.convolve(flags, np.ones(length)) == length
    return int(is_end.argmax()) + 1 - length if is_end.any() else None


class RatioMeasure(Measure):
    """`scale` times the ratio of a statistic's first two entries, each summed over the sequences."""

    scale = 1

    def compute_sequence_values(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        return self.scale * divide_or_zero(*np.transpose(statistics)[:2])

    def compute_total(self, statistics: StatisticList, scoring: Scoring) -> float:
        return float(self.scale * divide_or_zero(*np.sum(statistics, axis=0)[:2]))

    def compute_weights(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        return np.array(statistics)[:, 1]


class ResetAccuracy(RatioMeasure):
    """The mean overlap after each burn-in. Statistic: overlap sum, scored frames, sequence length."""

    key = "accuracy"
    run_kinds = (RESET,)

    def statistic(self, comparison: RunComparison) -> FloatArray:
        overlaps = comparison.get_or_compute(compute_reset_overlaps).copy()
        for row, run in zip(overlaps, comparison.runs, strict=True):
            for start in np.flatnonzero(run.codes == STARTED):
                row[start : start + comparison.rules.burn_in] = np.nan
        run_counts = np.isfinite(overlaps).sum(axis=0)
        overlap_sum = divide_or_zero(np.nansum(overlaps, axis=0), run_counts).sum()
        return np.array([overlap_sum, np.count_nonzero(run_counts), len(run_counts)])

    def get_crash_statistic(self, sequence: AnnotatedSequence, scoring: Scoring) -> FloatArray:
        return np.array([0.0, len(sequence), len(sequence)])

    def compute_total(self, statistics: StatisticList, scoring: Scoring) -> float:
        weights = self.compute_weights(statistics, scoring)
        weighted_sum = self.compute_sequence_values(statistics, scoring) @ weights
        return float(divide_or_zero(weighted_sum, weights.sum()))

    def compute_weights(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        _, scored_counts, lengths = np.transpose(statistics)
        return lengths if scoring.rules.python_toolkit else scored_counts


class Failures(Measure):
    """Failures, averaged over repeats and summed over sequences. Statistic: failures, sequence length."""

    key = "failures"
    run_kinds = (RESET,)
    higher_is_better = False
    bounded = False

    def statistic(self, comparison: RunComparison) -> FloatArray:
        failure_counts = [np.count_nonzero(run.codes == FAILED) for run in comparison.runs]
        return np.array([np.mean(failure_counts), len(comparison.sequence)])

    def get_crash_statistic(self, sequence: AnnotatedSequence, scoring: Scoring) -> FloatArray:
        # A failure on the first frame after every initialisation.
        return np.array([len(range(1, len(sequence), RESTART_GAP + 1)), len(sequence)], dtype=np.float64)

    def compute_sequence_values(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        return np.array(statistics)[:, 0]

    def compute_total(self, statistics: StatisticList, scoring: Scoring) -> float:
        return float(self.compute_sequence_values(statistics, scoring).sum())


class ResetRobustness(RatioMeasure, Failures):
    """Failures per 100 frames, as papers report it."""

    is_rankable = False
    scale = 100


class AnchorAccuracy(RatioMeasure):
    """The mean overlap before failures. Statistic: its sum, its frames, all runs' frames, sequence length."""

    key = "from anchors"
    run_kinds = (ANCHORS,)

    def statistic(self, comparison: RunComparison) -> FloatArray:
        runs = comparison.get_or_compute(_evaluate_anchor_runs)
        sums = np.sum([(overlaps.sum(), len(overlaps), length) for overlaps, length in runs], axis=0)
        return np.append(sums / _count_repeats(comparison), len(comparison.sequence))

    def get_crash_statistic(self, sequence: AnnotatedSequence, scoring: Scoring) -> FloatArray:
        frame_count = len(sequence) * _count_anchors(sequence)
        return np.array([0.0, frame_count, frame_count, len(sequence)])


class AnchorRobustness(AnchorAccuracy):
    """The fraction of frames before failures, with sequences weighted by length."""

    key = "robustness from anchors"

    def get_crash_statistic(self, sequence: AnnotatedSequence, scoring: Scoring) -> FloatArray:
        return np.array([0.0, 0.0, len(sequence), len(sequence)])

    def compute_sequence_values(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        _, tracked_counts, frame_counts, _ = np.transpose(statistics)
        return tracked_counts / frame_counts

    def compute_total(self, statistics: StatisticList, scoring: Scoring) -> float:
        weights = self.compute_weights(statistics, scoring)
        return float(np.average(self.compute_sequence_values(statistics, scoring), weights=weights))

    def compute_weights(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        return np.array(statistics)[:, 3]


class ResetExpectedOverlap(Measure):
    """Statistic (2, frames + 1): cumulative overlap and weight of the fragments that reach each length.

    A failed fragment reaches every length, with zero overlap after its end.
    """

    key = "eao"
    run_kinds = (RESET,)
    is_rankable = False

    def statistic(self, comparison: RunComparison) -> FloatArray:
        length, python_toolkit = len(comparison.sequence), comparison.rules.python_toolkit
        sums, all_overlaps = np.zeros((2, length + 1)), comparison.get_or_compute(compute_reset_overlaps)
        for run, overlaps in zip(comparison.runs, all_overlaps, strict=True):
            scored = np.flatnonzero(np.isfinite(overlaps))
            interpolated = np.interp(np.arange(length), scored, overlaps[scored]) if len(scored) else 0
            overlaps = np.where(run.codes == TRACKED, interpolated, 0)
            starts, failures = (np.flatnonzero(run.codes == code) for code in (STARTED, FAILED))
            for start, end in zip(starts, [*starts[1:], length], strict=True):
                cumulative = overlaps[start:end].cumsum()
                sums[0, : len(cumulative)] += cumulative
                sums[1, : len(cumulative)] += 1
                failure = failures[(failures > start) & (failures < end)]
                # The MATLAB toolkit treats a failure too late for a restart as the fragment's normal end.
                if len(failure) and (python_toolkit or end < length or failure[0] + RESTART_GAP <= length):
                    sums[:, len(cumulative) :] += [[cumulative[-1]], [1]]
        return sums if python_toolkit else sums / len(comparison.runs)

    def get_crash_statistic(self, sequence: AnnotatedSequence, scoring: Scoring) -> FloatArray:
        # A failure on the first frame after every initialisation.
        return np.outer([0, len(range(0, len(sequence), RESTART_GAP + 1))], np.ones(len(sequence) + 1))

    def compute_sequence_values(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        indices = _get_reset_indices(statistics, scoring)
        return np.array([_average_reset_curve([statistic], indices) for statistic in statistics])

    def compute_total(self, statistics: StatisticList, scoring: Scoring) -> float:
        return _average_reset_curve(statistics, _get_reset_indices(statistics, scoring))

    def compute_jackknife_totals(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        # The interval comes from all sequences, so that leaving one out does not move it.
        max_length, indices = max(_get_lengths(statistics)), _get_reset_indices(statistics, scoring)
        overlaps, weights = _sum_leave_one_out(statistics, max_length)
        curves = divide_or_zero(overlaps, weights * np.arange(max_length))
        curves[:, 0] = 1
        is_defined = (weights > MIN_WEIGHT)[:, indices]
        return divide_or_zero((curves[:, indices] * is_defined).sum(axis=1), is_defined.sum(axis=1))

    def compute_weights(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        indices = _get_reset_indices(statistics, scoring)
        return _compute_run_weights(indices, statistics, max(_get_lengths(statistics)))

    def compute_curve(self, statistics: StatisticList, scoring: Scoring) -> Curve:
        curve, interval = compute_eao_curve(statistics), _get_reset_interval(statistics, scoring)
        return Curve(*CURVE_LABELS, np.arange(2.0, len(curve) + 1), curve[1:], interval)

    def get_diagnostics(self, statistics: StatisticList, scoring: Scoring) -> list[Diagnostic]:
        (low, high), max_length = _get_reset_interval(statistics, scoring), max(_get_lengths(statistics))
        message, limit = _format_interval(low, high, scoring), f"the longest sequence has {max_length} frames"
        if _get_reset_indices(statistics, scoring).start >= max_length:
            return [Diagnostic.warning("eao_undefined", f"{message}, but {limit}, so EAO is undefined.")]
        if max_length < high:
            return [Diagnostic.warning("eao_truncated", f"{message}, truncated because {limit}.")]
        return [Diagnostic.info("eao_interval", f"{message}.")]


class AnchorExpectedOverlap(Measure):
    """Statistic (3, frames + 1): cumulative overlap of runs of each length and of shorter failed ones."""

    key = "eao from anchors"
    run_kinds = (ANCHORS,)
    is_rankable = False

    def statistic(self, comparison: RunComparison) -> FloatArray:
        sums = np.zeros((3, len(comparison.sequence) + 1))
        for overlaps, length in comparison.get_or_compute(_evaluate_anchor_runs):
            sums[0, :length] += np.pad(overlaps, (0, length - len(overlaps))).cumsum()
            sums[2, :length] += 1
            if len(overlaps) < length:
                sums[1:, length:] += np.array([[overlaps.sum()], [1]])
        return sums / _count_repeats(comparison)

    def get_crash_statistic(self, sequence: AnnotatedSequence, scoring: Scoring) -> FloatArray:
        return np.outer([0, 0, _count_anchors(sequence)], np.ones(len(sequence) + 1))

    def compute_sequence_values(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        low, high = _get_anchor_interval(statistics, scoring)
        return np.array([_to_anchor_curve(_sum_statistics([item], high))[low:].mean() for item in statistics])

    def compute_total(self, statistics: StatisticList, scoring: Scoring) -> float:
        low, high = _get_anchor_interval(statistics, scoring)
        return float(_to_anchor_curve(_sum_statistics(statistics, high))[low:].mean())

    def compute_jackknife_totals(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        low, high = _get_anchor_interval(statistics, scoring)
        return _to_anchor_curve(_sum_leave_one_out(statistics, high))[:, low:].mean(axis=1)

    def compute_weights(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        low, high = _get_anchor_interval(statistics, scoring)
        return _compute_run_weights(slice(low, high), statistics, high)

    def is_comparable(self, statistics: StatisticList, scoring: Scoring) -> bool:
        return max(_get_lengths(statistics)) >= _get_anchor_interval(statistics, scoring)[1]

    def compute_curve(self, statistics: StatisticList, scoring: Scoring) -> Curve:
        low, high = _get_anchor_interval(statistics, scoring)
        curve = _to_anchor_curve(_sum_statistics(statistics, high))
        return Curve(*CURVE_LABELS, np.arange(2.0, high + 1), curve[1:], (low, high))

    def get_diagnostics(self, statistics: StatisticList, scoring: Scoring) -> list[Diagnostic]:
        message = _format_interval(*_get_anchor_interval(statistics, scoring), scoring)
        if self.is_comparable(statistics, scoring):
            return [Diagnostic.info("eao_interval", f"{message}.")]
        message += (
            f". The longest sequence has {max(_get_lengths(statistics))}, beyond which only failed runs "
            "count, as in the VOT toolkit. So EAO does not compare trackers here; use eao_interval=fitted."
        )
        return [Diagnostic.warning("eao_not_comparable", message)]


def _sum_statistics(statistics: StatisticList, length: int) -> FloatArray:
    """Sum `statistics`, each truncated or extended to `length` columns."""
    sums = np.zeros((len(statistics[0]), length))
    for statistic in statistics:
        column_count = min(statistic.shape[1] - 1, length)
        sums[:, :column_count] += statistic[:, :column_count]
        sums[:, column_count:] += statistic[:, -1:]
    return sums


def _sum_leave_one_out(statistics: StatisticList, length: int) -> FloatArray:
    """Return `_sum_statistics(statistics, length)` with a second axis for the sequence that is left out."""
    stacked = np.stack([_sum_statistics([statistic], length) for statistic in statistics], axis=1)
    return stacked.sum(axis=1, keepdims=True) - stacked


def _compute_run_weights(indices: slice, statistics: StatisticList, length: int) -> FloatArray:
    """Return the run count of each of `statistics` over `indices` below `length`, weighted equally."""
    counts = np.stack([_sum_statistics([statistic], length)[-1] for statistic in statistics])[:, indices]
    return divide_or_zero(counts, counts.sum(axis=0)).mean(axis=1) * counts.sum(axis=0).mean()


def compute_eao_curve(statistics: StatisticList) -> FloatArray:
    """Return the EAO curve of the reset `statistics`, up to the length of the longest sequence."""
    max_length = max(_get_lengths(statistics))
    sums = _sum_statistics(statistics, max_length)
    return np.append(1, divide_or_zero(sums[0, 1:], sums[1, 1:] * np.arange(1, max_length)))


@lru_cache(maxsize=8)
def fit_length_interval(lengths: tuple[int, ...]) -> tuple[int, int]:
    """Grow an interval from the mode of the density of `lengths` until it holds half of the mass."""
    grid = np.arange(1, max(lengths) + 1)
    bandwidth = max(1.06 * float(np.std(lengths)) * len(lengths) ** -0.2, 1)  # Silverman's rule
    density = sum(np.exp(-0.5 * ((grid - length) / bandwidth) ** 2) for length in lengths)
    density = np.pad(density / np.sum(density), 1, constant_values=-1)
    low = high = int(density.argmax())
    mass = density[low]
    while mass < 0.5:
        index = low - 1 if density[low - 1] >= density[high + 1] else high + 1
        low, high, mass = min(low, index), max(high, index), mass + density[index]
    return low, high


def get_toolkit_interval(official: tuple[int, int] | None, lengths: tuple[int, ...]) -> tuple[int, int]:
    """Return the `official` interval, or one fitted to `lengths`, as the toolkit's half-open indices."""
    low, high = official or fit_length_interval(lengths)
    return (low if official else low - 1), high


def _format_interval(low: int, high: int, scoring: Scoring) -> str:
    origin = "" if scoring.eao_interval else " (fitted to these sequences)"
    return f"EAO averages over runs of {low} to {high} frames{origin}"


def _get_lengths(statistics: StatisticList) -> tuple[int, ...]:
    return tuple(statistic.shape[1] - 1 for statistic in statistics)


def _get_anchor_interval(statistics: StatisticList, scoring: Scoring) -> tuple[int, int]:
    return get_toolkit_interval(scoring.eao_interval, _get_lengths(statistics))


def _get_reset_interval(statistics: StatisticList, scoring: Scoring) -> tuple[int, int]:
    return scoring.eao_interval or fit_length_interval(_get_lengths(statistics))


def _get_reset_indices(statistics: StatisticList, scoring: Scoring) -> slice:
    low, high = _get_reset_interval(statistics, scoring)
    return slice(low, high + 1) if scoring.rules.python_toolkit else slice(low - 1, high)


def _average_reset_curve(statistics: StatisticList, indices: slice) -> float:
    values = compute_eao_curve(statistics)[indices]
    return float(values.mean()) if len(values) else np.nan


def _to_anchor_curve(sums: FloatArray) -> FloatArray:
    (running, failed, counts), indices = sums, np.arange(sums.shape[-1])
    return divide_or_zero(divide_or_zero(running, indices) + divide_or_zero(failed, indices - 1), counts)


class ProtocolDependentMeasure(Measure):
    """A name that resolves to the first of `variants` that supports the kind of run."""

    variants: tuple[type[Measure], ...] = ()
    run_kinds = (RESET, ANCHORS)

    def get_variant(self, kind: str) -> Measure:
        return next((variant for variant in self.variants if kind in variant.run_kinds), self.variants[0])()

    def resolve_variant(self, scoring: Scoring) -> Measure | None:
        return self.get_variant(scoring.kind).resolve_variant(scoring)


class Accuracy(ProtocolDependentMeasure):
    variants = (ResetAccuracy, AnchorAccuracy, VotsAccuracy)


class Robustness(ProtocolDependentMeasure):
    variants = (ResetRobustness, AnchorRobustness, VotsRobustness)


class ExpectedOverlap(ProtocolDependentMeasure):
    variants = (ResetExpectedOverlap, AnchorExpectedOverlap)
