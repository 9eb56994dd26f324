"""Rankers, which score the trackers on each sequence, and the algorithms that group and rank those scores.

Grouping is the thesis's Algorithms 2 and 4, and iterative ranking its Algorithms 3 and 5. A score function is
a robust error norm that is 1 for no error and falls towards 0. Its `sigma` is positive.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta

from sotlab.boxes import BoolArray, FloatArray, IntArray
from sotlab.utils.errors import InputError
from sotlab.utils.validation import NonNegativeFloat, validate_fields, validate_value

TIE_TOLERANCE = 1e-12  # exact ties occur, and rounding errors must not break them
CHUNK_VALUES = 2**17  # keeps the working arrays in the CPU cache


def compute_median_deviation(values: FloatArray) -> FloatArray:
    """Return the unscaled MAD (Eq. 6) of `values` along the last axis, ignoring NaN."""
    return _compute_median(np.abs(values - _compute_median(values)))


def compute_mean_deviation(values: FloatArray) -> FloatArray:
    """Return MATLAB's default `mad` of `values` along the last axis, ignoring NaN."""
    return _compute_mean(np.abs(values - _compute_mean(values)))


DISPERSION_ESTIMATORS = {"median": compute_median_deviation, "mean": compute_mean_deviation}


def _compute_median(values: FloatArray) -> FloatArray:
    # On many short rows, one sort is several times faster than np.median or np.nanmedian.
    ordered, count = np.sort(values, axis=-1), values.shape[-1]
    if not np.isnan(ordered[..., -1]).any():
        return (ordered[..., (count - 1) // 2, None] + ordered[..., count // 2, None]) / 2
    counts = _count_values(values)
    lower = np.take_along_axis(ordered, (counts - 1) // 2, -1)
    return (lower + np.take_along_axis(ordered, counts // 2, -1)) / 2


def _compute_mean(values: FloatArray) -> FloatArray:
    return np.nansum(values, axis=-1, keepdims=True) / _count_values(values)


def _count_values(values: FloatArray) -> np.ndarray:
    return np.maximum(np.count_nonzero(values == values, axis=-1, keepdims=True), 1)


def lorentz(errors: FloatArray, sigma: FloatArray) -> FloatArray:
    """Score `errors` at the scale `sigma` by Eq. 21."""
    return 1 / (1 + 0.5 * (errors / sigma) ** 2)


def huber(errors: FloatArray, sigma: FloatArray) -> FloatArray:
    """Score `errors` by Eq. 22, multiplied by `sigma`."""
    return sigma / np.maximum(errors, sigma)


def tukey(errors: FloatArray, sigma: FloatArray) -> FloatArray:
    """Score `errors` at the scale `sigma` by Eq. 23, multiplied by 2."""
    return (1 - np.minimum(errors / sigma, 1) ** 2) ** 2


@dataclass(kw_only=True)
class Ranker:
    """Subclasses implement `sequence_scores`. Grouping, iterative ranking and uncertainty build on it."""

    dispersion: Literal["median", "mean"] = "median"
    scale: NonNegativeFloat = 1.0
    group_dispersion: Literal["median", "mean"] = "median"
    group_scale: NonNegativeFloat = 1.0
    unused_parameters: ClassVar[tuple[str, ...]] = ()
    meaning: ClassVar[str] = "is the mean of this ranker's per-sequence scores"

    def __post_init__(self) -> None:
        validate_fields(self, "ranker.")

    def sequence_scores(self, quality: FloatArray, bounded: bool) -> FloatArray:
        """Score each value of `quality` (..., trackers), where higher is better, in [0, 1] if `bounded`."""
        raise NotImplementedError

    def compute_dispersion(self, quality: FloatArray) -> FloatArray:
        """Return the scaled dispersion (..., 1) of `quality` (..., trackers)."""
        return self.scale * DISPERSION_ESTIMATORS[self.dispersion](quality)

    def compute_group_width(self, scores: FloatArray) -> FloatArray:
        """Return how far (..., 1) the group of the best of `scores` (..., trackers) extends below it."""
        return self.group_scale * DISPERSION_ESTIMATORS[self.group_dispersion](scores)


@dataclass(kw_only=True)
class MeanRanker(Ranker):
    """The baseline: a tracker's score is its mean."""

    unused_parameters = ("dispersion", "scale")
    meaning = "is the mean over the sequences, oriented so that higher is better"

    def sequence_scores(self, quality: FloatArray, bounded: bool) -> FloatArray:
        return quality


@dataclass(kw_only=True)
class MadRanker(Ranker):
    """Algorithm 1: `best_weight` if close to the best, or `second_weight` if close to the best remaining."""

    best_weight: NonNegativeFloat = 0.8
    second_weight: float = 0.2
    meaning = "gives points for each sequence on which a tracker is close to the best, whatever the margin"

    def __post_init__(self) -> None:
        super().__post_init__()
        bounds = Meta(ge=0, le=float(self.best_weight))
        validate_value("ranker.second_weight", self.second_weight, Annotated[float, bounds])

    def sequence_scores(self, quality: FloatArray, bounded: bool) -> FloatArray:
        is_best = self.is_near_best(quality)
        is_second = self.is_near_best(np.where(is_best, np.nan, quality))
        return self.best_weight * is_best + self.second_weight * is_second

    def is_near_best(self, quality: FloatArray) -> BoolArray:
        """Return where `quality` ties with the best or is strictly within its dispersion, ignoring NaN."""
        errors = np.fmax.reduce(quality, axis=-1, keepdims=True) - quality
        return (errors < self.compute_dispersion(quality) - TIE_TOLERANCE) | (errors <= TIE_TOLERANCE)


@dataclass(kw_only=True)
class ErrorNormRanker(Ranker):
    """Eq. 20-27: the robust function `score` of the distance to the best tracker."""

    scale: NonNegativeFloat = 1.1547
    group_scale: NonNegativeFloat = 0.9102
    score: Callable[[FloatArray, FloatArray], FloatArray] = lorentz
    meaning = "measures how close a tracker is to the best on each sequence, so a rare failure costs little"

    def sequence_scores(self, quality: FloatArray, bounded: bool) -> FloatArray:
        errors = quality.max(axis=-1, keepdims=True) - quality
        sigma = self.compute_dispersion(errors)
        has_dispersion = sigma > TIE_TOLERANCE
        fallback = quality * (1 - errors) if bounded else 1 / (1 + errors)  # Eq. 24 and 25
        return np.where(has_dispersion, self.score(errors, np.where(has_dispersion, sigma, 1)), fallback)


@dataclass(frozen=True)
class RankingBatch:
    """Problem b ranks `quality[table_indices[b]]` (sequences, trackers) with sequence `weights[b]`."""

    quality: FloatArray
    bounded: bool
    table_indices: IntArray
    weights: FloatArray

    @classmethod
    def from_counts(cls, quality: FloatArray, bounded: bool, counts: np.ndarray) -> "RankingBatch":
        """Create problems on one `quality` table, with sequences repeated `counts` (problems, sequences)."""
        weights = counts / counts.sum(axis=1, keepdims=True)
        return cls(quality[None], bounded, np.zeros(len(counts), dtype=np.intp), weights)

    @classmethod
    def from_tables(cls, qualities: FloatArray, bounded: bool) -> "RankingBatch":
        """Create one equally weighted problem per table of `qualities` (problems, sequences, trackers)."""
        count, sequence_count, _ = qualities.shape
        return cls(qualities, bounded, np.arange(count), np.full((count, sequence_count), 1 / sequence_count))


def assign_groups(ranker: Ranker, scores: FloatArray) -> IntArray:
    """Return the group numbers, from 1, that `ranker` assigns to `scores` (problems, trackers)."""
    order, is_group_start = _find_group_starts(ranker, scores)
    groups = np.empty_like(order)
    np.put_along_axis(groups, order, is_group_start.cumsum(axis=1), axis=1)
    return groups


def rank_batch(
    ranker: Ranker, batch: RankingBatch, pools: IntArray | None = None
) -> tuple[FloatArray, IntArray]:
    """Return first-round scores (problems, pool) and ranks (problems, trackers); 0 outside of `pools`.

    `ranker` rescores each group on its members until it no longer splits. Groups of equal size are processed
    together across `batch`, largest first.
    """
    count, tracker_count = len(batch.table_indices), batch.quality.shape[-1]
    pools = np.tile(np.arange(tracker_count), (count, 1)) if pools is None else pools
    ranks = np.zeros((count, tracker_count), dtype=np.intp)
    np.put_along_axis(ranks, pools, 1, axis=1)
    pending = defaultdict(list, {pools.shape[1]: [(np.arange(count), pools)]})
    first_scores = None
    while pending:
        size = max(pending)
        problems, members = map(np.concatenate, zip(*pending.pop(size), strict=True))
        scores = compute_pool_scores(ranker, batch, problems, members)
        first_scores = scores if first_scores is None else first_scores
        order, is_group_start = _find_group_starts(ranker, scores)
        members = np.take_along_axis(members, order, axis=1)
        ranks[problems[:, None], members] += np.maximum.accumulate(is_group_start * np.arange(size), axis=1)
        starts = np.flatnonzero(is_group_start)
        sizes = np.diff(starts, append=is_group_start.size)
        for group_size in np.unique(sizes[(sizes > 1) & (sizes < size)]):
            selected = starts[sizes == group_size]
            groups = np.sort(members.ravel()[selected[:, None] + np.arange(group_size)], axis=1)
            pending[int(group_size)].append((problems[selected // size], groups))
    assert first_scores is not None
    return first_scores, ranks


def compute_pool_scores(
    ranker: Ranker, batch: RankingBatch, problems: IntArray, members: IntArray
) -> FloatArray:
    """Score each pool of `members` (pools, size) by Eq. 26, with the weights of its entry in `problems`."""
    # Resampling changes only the weights, so a pool that many problems share is scored once.
    keys = np.ascontiguousarray(np.column_stack([batch.table_indices[problems], members]), dtype=np.int32)
    packed_keys = keys.view(f"V{keys[0].nbytes}").ravel()
    _, firsts, ids = np.unique(packed_keys, return_index=True, return_inverse=True)
    order, scores = np.argsort(ids, kind="stable"), np.empty(members.shape)
    step = max(1, CHUNK_VALUES // (batch.quality.shape[1] * members.shape[1]))
    for start in range(0, len(firsts), step):
        unique_keys = keys[firsts[start : start + step]]
        quality = batch.quality[unique_keys[:, :1], :, unique_keys[:, 1:]].swapaxes(1, 2)
        sequence_scores = compute_sequence_scores(ranker, quality, batch.bounded)
        rows = order[slice(*np.searchsorted(ids, [start, start + step], sorter=order))]
        if len(unique_keys) == 1:
            scores[rows] = batch.weights[problems[rows]] @ sequence_scores[0]
            continue
        for chunk in np.split(rows, range(step, len(rows), step)):
            scores[chunk] = (batch.weights[problems[chunk], None] @ sequence_scores[ids[chunk] - start])[:, 0]
    return scores


def compute_sequence_scores(ranker: Ranker, quality: FloatArray, bounded: bool) -> FloatArray:
    """Return `ranker.sequence_scores(quality, bounded)`, validated for shape and finiteness."""
    scores = np.asarray(ranker.sequence_scores(quality, bounded), dtype=np.float64)
    if scores.shape != quality.shape or not np.isfinite(scores).all():
        requirement = f"{type(ranker).__name__} must return finite scores of shape {quality.shape}"
        raise InputError(f"{requirement}; check its sequence_scores or score function")
    return scores


def _find_group_starts(ranker: Ranker, scores: FloatArray) -> tuple[IntArray, BoolArray]:
    """Return the descending order of `scores`, and whether each position in it starts a group."""
    order = np.argsort(-scores, axis=1, kind="stable")
    scores = np.take_along_axis(scores, order, axis=1)
    is_start, next_starts = np.zeros(scores.shape, dtype=bool), np.zeros(len(scores), dtype=np.intp)
    while (position := next_starts.min()) < scores.shape[1]:
        rows = np.flatnonzero(next_starts == position)
        remaining = scores[rows, position:]
        is_start[rows, position] = True
        tolerance = TIE_TOLERANCE * np.maximum(np.abs(remaining[:, :1]), 1)
        width = ranker.compute_group_width(remaining) + tolerance
        next_starts[rows] += np.maximum((remaining[:, :1] - remaining <= width).sum(axis=1), 1)
    return order, is_start
