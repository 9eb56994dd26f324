"""The order of trackers in one measure, and which differences are significant.

All statements about a measure derive from one test, so they cannot contradict each other.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from sotlab.boxes import BoolArray, FloatArray, IntArray
from sotlab.ranking.rankers import TIE_TOLERANCE
from sotlab.ranking.resampling import SignFlipTest, ValueRange, compute_critical_t, compute_mean_intervals
from sotlab.ranking.table import ScoreTable, Tabular
from sotlab.utils.errors import InputError
from sotlab.utils.names import make_unknown_name_error


class PairwiseDifferences(NamedTuple):
    """Each tracker's value minus a reference tracker's. An interval excludes 0 exactly if `distinct`."""

    difference: FloatArray
    low: FloatArray
    high: FloatArray
    p_joint: FloatArray
    distinct: BoolArray  # whether the difference is significant

    def get_record(self, index: int) -> dict[str, Any]:
        """Return the fields of tracker `index`."""
        return {name: column[index].item() for name, column in self._asdict().items()}


@dataclass(frozen=True)
class ResamplingSummary:
    """Each tracker's confidence interval, and the null distribution. The field names are serialised."""

    confidence: float
    low: FloatArray
    high: FloatArray
    reach: ValueRange
    strongest: FloatArray  # `SignFlipTest.compute_max_statistics`


@dataclass(frozen=True, eq=False, repr=False)
class SignificanceTest(Tabular):
    """A test of all pairs of `trackers`. `values` are the row means of `contributions` (trackers, sequences).

    Only a pooled measure has `weights`. An infinite value, as after a crash, differs from every finite one.
    """

    trackers: list[str]
    values: FloatArray
    contributions: FloatArray
    weights: FloatArray | None
    higher_is_better: bool
    bounded: bool
    evidence: ResamplingSummary | None

    @cached_property
    def ranks(self) -> IntArray:
        return compute_competition_ranks(self._quality[None])[0]

    @property
    def sequence_count(self) -> int:
        """The number of sequences with a non-zero weight."""
        return self.contributions.shape[1] if self.weights is None else int(self.weights.any(axis=0).sum())

    @property
    def min_sequence_count(self) -> int:
        return SignFlipTest.get_min_sequence_count(self._alpha)

    @property
    def has_enough_sequences(self) -> bool:
        return self.evidence is not None and self.sequence_count >= self.min_sequence_count

    @cached_property
    def is_significantly_better(self) -> BoolArray:
        """A matrix whose entry i, j is whether tracker i is significantly better than tracker j."""
        p_values = np.array([self._compute_joint_p_values(index) for index in range(len(self.trackers))])
        is_better = self._quality[:, None] > self._quality
        return self.has_enough_sequences & (p_values <= self._alpha) & is_better

    @cached_property
    def rank_intervals(self) -> IntArray:
        """The best and the worst rank (2, trackers) that are consistent with the significant pairs."""
        is_better = self.is_significantly_better
        best, worst = 1 + is_better.sum(axis=0), len(self.trackers) - is_better.sum(axis=1)
        # Intervals may be disjoint only for a significant pair, even if significance is not transitive.
        return np.array([best, np.maximum(worst, np.where(is_better, 0, best).max(axis=1))])

    def get_sorted_indices(self) -> list[int]:
        """Return the tracker indices, best first."""
        return sorted(range(len(self.trackers)), key=lambda i: (self.ranks[i], self.trackers[i]))

    def records(self) -> list[dict[str, Any]]:
        """Return one record per tracker, best first."""
        columns: dict[str, np.ndarray] = {"value": self.values, "place": self.ranks}
        if self.evidence is not None:
            columns |= {"value_low": self.evidence.low, "value_high": self.evidence.high}
            columns |= {"place_low": self.rank_intervals[0], "place_high": self.rank_intervals[1]}
        return [
            {"tracker": self.trackers[i]} | {name: column[i].item() for name, column in columns.items()}
            for i in self.get_sorted_indices()
        ]

    def difference(self, tracker: str, other: str) -> dict[str, Any]:
        """Return the value of `tracker` minus that of `other`, with its interval and significance."""
        return self.compute_differences(self._find_index(other)).get_record(self._find_index(tracker))

    def compute_differences(self, index: int) -> PairwiseDifferences:
        """Compare every tracker with tracker `index`."""
        p_joint, limit = self._compute_joint_p_values(index), 1 if self.bounded else np.inf
        is_significant = (p_joint <= self._alpha) & self.has_enough_sequences
        with np.errstate(invalid="ignore"):
            deltas = self.values - self.values[index]
            low = high = deltas * np.nan
            if self.has_enough_sequences:
                inward, outward = self._compute_margins(index, is_significant, np.abs(deltas))
                below, above = np.where(deltas > 0, [inward, outward], [outward, inward])
                low, high = np.where(np.isfinite(deltas), [deltas - below, deltas + above], deltas)
        low, high = np.maximum(low, -limit), np.minimum(high, limit)
        return PairwiseDifferences(deltas, low, high, p_joint, is_significant)

    def compute_p_values(self, index: int, others: list[int]) -> FloatArray:
        """Return the p values of tracker `index` against `others`, not adjusted for multiple comparisons."""
        p_values = self._test.compute_p_values(index, np.array(others, dtype=np.intp))
        return np.where(self._is_finite[others] & self._is_finite[index], p_values, np.nan)

    def _find_index(self, name: str) -> int:
        """Return the index of the tracker `name`, which may omit the label's source in parentheses."""
        for labels in (self.trackers, [label.rpartition(" (")[0] for label in self.trackers]):
            if name in labels:
                return labels.index(name)
        raise make_unknown_name_error("tracker", name, self.trackers)

    def _compute_margins(self, index: int, is_significant: BoolArray, sizes: FloatArray) -> FloatArray:
        """Return the margins of error towards and away from 0, for differences of `sizes` from `index`.

        Each allows for an unobserved sequence, unless that would contradict `is_significant`.
        """
        assert self.evidence is not None
        count, value_range = self.contributions.shape[1], self.evidence.reach
        errors = self._test.compute_differences(index, slice(None)).std(axis=1, ddof=1) / np.sqrt(count)
        critical_t = compute_critical_t(self.evidence.strongest, count, self._alpha)
        test_margins = np.where(errors > 0, critical_t * errors, 0)
        # If few sequences differ, the flips have too few outcomes for a typical critical value.
        margins = np.maximum(test_margins, NormalDist().inv_cdf(1 - self._alpha / 2) * errors)
        if self.bounded:  # for a significant pair, use the observed range
            spans = np.ptp(self._finite_contributions, axis=1)
            unobserved = np.where(is_significant, np.maximum(spans, spans[index]), 1)
        else:
            unobserved = np.array(2 * (value_range.highest - value_range.lowest))
        # Unequal weights reduce the effective sample size (Kish).
        weights = np.ones(count) if self.weights is None else self.weights.mean(axis=0)
        margins = np.hypot(margins, unobserved / float(weights.sum() ** 2 / (weights**2).sum()))
        return np.where(is_significant, [test_margins, margins], np.maximum(margins, sizes))

    def _compute_joint_p_values(self, index: int) -> FloatArray:
        if self.evidence is None:
            return np.full(len(self.trackers), np.nan)
        p_values = self._test.compute_joint_p_values(index, self.evidence.strongest)
        return np.where(self._is_finite & self._is_finite[index], p_values, self.values == self.values[index])

    @property
    def _alpha(self) -> float:
        return 1 - self.evidence.confidence + TIE_TOLERANCE if self.evidence else 0.0

    @cached_property
    def _quality(self) -> FloatArray:
        return self.values if self.higher_is_better else -self.values

    @cached_property
    def _is_finite(self) -> BoolArray:
        return np.isfinite(self.contributions.sum(axis=1))

    @cached_property
    def _finite_contributions(self) -> FloatArray:
        """The contributions with each infinite row replaced by a finite one, which adds no new pair."""
        substitute = self.contributions[self._is_finite.argmax()] if self._is_finite.any() else 0
        return np.where(self._is_finite[:, None], self.contributions, substitute)

    @cached_property
    def _test(self) -> SignFlipTest:
        return SignFlipTest(self._finite_contributions, self.weights)


def run_significance_test(
    table: ScoreTable,
    confidence: float | None,
    *,
    values: FloatArray | None = None,
    contributions: FloatArray | None = None,
    weights: FloatArray | None = None,
) -> SignificanceTest:
    """Test all pairs of trackers in `table` at `confidence`, or only order them if that is None.

    A pooled measure passes its totals as `values`, with `contributions` and `weights` (trackers, sequences).
    """
    contributions = table.values if contributions is None else contributions
    values = contributions.mean(axis=1) if values is None else values
    if np.isnan(values).any():
        raise InputError(f"{table.trackers[int(np.isnan(values).argmax())]} lacks a value; fill it in")
    order = np.argsort(list(table.sequences), kind="stable")  # so that input order does not affect samples
    contributions = contributions[:, order]
    weights = None if weights is None or not np.ptp(weights, axis=1).any() else weights[:, order]
    trackers, higher_is_better, bounded = list(table.trackers), table.higher_is_better, table.bounded
    result = SignificanceTest(trackers, values, contributions, weights, higher_is_better, bounded, None)
    if confidence is None:
        return result
    finite = np.where(result._is_finite[:, None], contributions, 0)
    value_range = ValueRange.from_values(finite, bounded=bounded, higher_is_better=higher_is_better)
    if not (table.values < 0).any():  # contributions can be negative even if the measure cannot
        value_range = replace(value_range, lowest=max(value_range.lowest, 0))
    low, high = np.where(result._is_finite, compute_mean_intervals(finite, value_range, confidence), np.nan)
    max_statistics = result._test.compute_max_statistics()
    return replace(result, evidence=ResamplingSummary(confidence, low, high, value_range, max_statistics))


def compute_competition_ranks(scores: FloatArray) -> IntArray:
    """Rank `scores` (problems, trackers) along the last axis, highest first, with ties as in 1, 2, 2, 4."""
    counts = [np.searchsorted(np.sort(row), row + TIE_TOLERANCE, "right") for row in scores]
    return 1 + scores.shape[1] - np.array(counts)
