"""Resampling over sequences: the joint sign-flip test, and confidence intervals for means."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from sotlab.boxes import FloatArray

BLOCK_VALUES = 2**22
FLIP_COUNT = 2048  # exhaustive for up to 12 sequences
# The test is exact for symmetric differences. Real ones are skewed, and pooled measures are linearised.
P_VALUE_INFLATION = 1.25
STATISTIC_TOLERANCE, VALUE_TOLERANCE = 1e-5, 1e-9
INTERVAL_SAMPLE_COUNT = 2000
# An unbounded error may exceed the worst observed one by this many ranges, divided by the sequence count.
TAIL_FACTOR = 30

type Sampler = Callable[[np.random.Generator, int, int], FloatArray]  # of sample count and sequence count
type Terms = tuple[FloatArray, ...]
type TrackerIndices = slice | np.ndarray


def get_block_sizes(sample_count: int, sample_size: int) -> list[int]:
    """Split `sample_count` samples of `sample_size` values into blocks, to bound memory use."""
    block_size = max(BLOCK_VALUES // sample_size, 1)
    return [min(block_size, sample_count - start) for start in range(0, sample_count, block_size)]


def _draw_fixed_samples(sampler: Sampler, count: int, sequence_count: int) -> Iterable[FloatArray]:
    """Draw `count` samples from `sampler` in blocks, with a fixed seed so that no test depends on `seed`."""
    if count * sequence_count <= BLOCK_VALUES:
        return [_draw_cached_samples(sampler, count, sequence_count)]
    rng = np.random.default_rng(0)
    return (sampler(rng, size, sequence_count) for size in get_block_sizes(count, sequence_count))


@lru_cache(maxsize=8)
def _draw_cached_samples(sampler: Sampler, count: int, sequence_count: int) -> FloatArray:
    return sampler(np.random.default_rng(0), count, sequence_count)


class SignFlipTest:
    """A joint permutation test of all pairs in finite `values` (trackers, sequences), with pooling `weights`.

    Under the null hypothesis, each sequence's difference d is symmetric about 0. The test flips signs for all
    pairs at once, and uses the maximum over pairs of |Σd| / √Σd², which is monotonic in the paired t.
    """

    def __init__(self, values: FloatArray, weights: FloatArray | None = None) -> None:
        self._sequence_count = values.shape[1]
        self._min_norm = VALUE_TOLERANCE * (np.abs(values).max(initial=0) or 1)
        self._terms: Terms = (values,)
        self._means: tuple[FloatArray, FloatArray] | None = None
        if weights is not None:
            totals, mean_weights = values.mean(axis=1, keepdims=True), weights.mean(axis=1, keepdims=True)
            self._terms, self._means = (mean_weights * (values - totals), weights), (totals, mean_weights)

    @staticmethod
    def get_min_sequence_count(alpha: float) -> int:
        """Return the fewest sequences on which winning all of them is significant at the level `alpha`."""
        return 1 + math.ceil(math.log2(P_VALUE_INFLATION / alpha) - 1e-9)

    def compute_differences(self, index: int, others: TrackerIndices) -> FloatArray:
        """Return `others` minus tracker `index` by sequence. Their mean is the difference of the totals."""
        return self._subtract_terms(self._terms, index, others)

    def compute_max_statistics(self) -> FloatArray:
        """Return the null distribution: each flip's maximum statistic over all pairs, in ascending order."""
        maxima = np.zeros(min(2 ** (self._sequence_count - 1), FLIP_COUNT))
        for index in range(len(self._terms[0]) - 1):
            maxima = np.maximum(maxima, self._compute_statistics(index, slice(index + 1, None)).max(axis=0))
        return np.sort(maxima)

    def compute_p_values(self, index: int, others: TrackerIndices) -> FloatArray:
        """Return the p values of tracker `index` against `others`, not adjusted for multiple comparisons."""
        statistics = self._compute_statistics(index, others)
        return (statistics >= statistics[:, :1] - STATISTIC_TOLERANCE).mean(axis=1)

    def compute_joint_p_values(self, index: int, max_statistics: FloatArray) -> FloatArray:
        """Return the p values of tracker `index` against all, under the distribution `max_statistics`."""
        differences = self.compute_differences(index, slice(None))
        statistics = np.abs(differences.sum(axis=1)) / self._compute_norms(differences)
        p_values = 1 - max_statistics.searchsorted(statistics - STATISTIC_TOLERANCE) / len(max_statistics)
        return np.minimum(P_VALUE_INFLATION * p_values, 1)

    def _compute_statistics(self, index: int, others: TrackerIndices) -> FloatArray:
        """Return the statistics (others, flips) of tracker `index`. The first flip is the identity."""
        statistics = self._subtract_terms(_get_flipped_sums(self), index, others)
        np.abs(statistics, out=statistics)
        statistics /= self._compute_norms(self.compute_differences(index, others))[:, None]
        return statistics

    def _subtract_terms(self, terms: Terms, index: int, others: TrackerIndices) -> FloatArray:
        """Return `others` minus tracker `index`, linear in `terms`: per-sequence values or flipped sums.

        A pooled measure is linearised at the total and the weight that a pair shares under the null
        hypothesis. Otherwise a sequence with equal results would reflect the difference of their totals.
        """
        differences = terms[0][others] - terms[0][index]
        if self._means is None:
            return differences
        (totals, mean_weights), weights = self._means, terms[1]
        differences += (totals[others] - totals[index]) * (weights[others] + weights[index]) / 2
        return differences / ((mean_weights[others] + mean_weights[index]) / 2)

    def _compute_norms(self, differences: FloatArray) -> FloatArray:
        norms = np.sqrt(np.einsum("ij,ij->i", differences, differences))
        return np.where(norms > self._min_norm, norms, np.inf)


@lru_cache(maxsize=1)  # the arrays are large, and measures are tested one after another
def _get_flipped_sums(test: SignFlipTest) -> Terms:
    return tuple(map(_sum_flipped, test._terms))


def _sum_flipped(term: FloatArray) -> FloatArray:
    """Return the row sums of `term` under each flip (rows, flips). The first flip is the identity."""
    count = term.shape[1]
    if 2 ** (count - 1) <= FLIP_COUNT:
        is_flipped = np.arange(2 ** (count - 1))[:, None] >> np.arange(count) & 1
        return term @ np.where(is_flipped, -1.0, 1.0).T
    sums = np.hstack([term @ signs.T for signs in _draw_fixed_samples(_sample_signs, FLIP_COUNT, count)])
    sums[:, 0] = term.sum(axis=1)
    return sums


def _sample_signs(rng: np.random.Generator, count: int, sequence_count: int) -> FloatArray:
    return np.where(rng.integers(0, 2, (count, sequence_count)), -1.0, 1.0)


def compute_critical_t(max_statistics: FloatArray, sequence_count: int, alpha: float) -> float:
    """Return the paired t above which the p value under `max_statistics` is at most `alpha`, or infinity."""
    tail_count = int(alpha / P_VALUE_INFLATION * len(max_statistics) + 1e-9)
    statistic = max_statistics[-1 - tail_count] + STATISTIC_TOLERANCE
    if not tail_count or statistic**2 >= sequence_count:
        return math.inf
    return statistic * math.sqrt((sequence_count - 1) / (sequence_count - statistic**2))


@dataclass(frozen=True)
class ValueRange:
    """The range of values that an unobserved sequence may have."""

    lowest: float
    highest: float

    @classmethod
    def from_values(cls, values: FloatArray, *, bounded: bool, higher_is_better: bool) -> "ValueRange":
        """Return [0, 1] if `bounded`, or else the range of finite `values`, extended at the worse end."""
        if bounded:
            return cls(0, 1)
        lowest, highest = float(values.min(initial=0)), float(values.max(initial=0))
        tail = (highest - lowest or 1) * TAIL_FACTOR / values.shape[1]
        if not higher_is_better:
            return cls(lowest, highest + tail)
        return cls(lowest - tail if highest <= 0 or lowest < 0 else 0, highest)


def compute_mean_intervals(values: FloatArray, value_range: ValueRange, confidence: float) -> FloatArray:
    """Return the `confidence` intervals (2, trackers) for the means of `values` (trackers, sequences).

    A tracker that fails on one video in five shows no failure in a third of all samples of five. So each
    bound allows for one more sequence at that end of `value_range` (Gaffke 2005). For binary values this is
    the Clopper-Pearson interval.
    """
    lowest = np.minimum(values.min(axis=1, keepdims=True), value_range.lowest)
    highest = np.maximum(values.max(axis=1, keepdims=True), value_range.highest)
    blocks = _draw_fixed_samples(_sample_weights, INTERVAL_SAMPLE_COUNT, values.shape[1])
    sums = [(values @ weights[:, 1:].T, weights[:, 0].copy()) for weights in blocks]
    observed, unobserved_weights = map(np.hstack, zip(*sums, strict=True))
    tail = (1 - confidence) / 2
    low = np.quantile(observed + lowest * unobserved_weights, tail, axis=1)
    high = np.quantile(observed + highest * unobserved_weights, 1 - tail, axis=1)
    return np.clip([low, high], value_range.lowest, value_range.highest)


def _sample_weights(rng: np.random.Generator, count: int, sequence_count: int) -> FloatArray:
    """Draw `count` rows of Dirichlet weights. The first column is for the unobserved sequence."""
    return rng.dirichlet(np.ones(sequence_count + 1), count)
