"""The ranking of one table, and its sensitivity to the choice of sequences and of competitors."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from sotlab.boxes import BoolArray, FloatArray, IntArray
from sotlab.ranking import rankers
from sotlab.ranking.rankers import Ranker, RankingBatch, rank_batch
from sotlab.ranking.resampling import ValueRange, compute_mean_intervals, get_block_sizes
from sotlab.ranking.significance import SignificanceTest, compute_competition_ranks, run_significance_test
from sotlab.ranking.table import INFINITY_SUBSTITUTE, ScoreTable, Tabular
from sotlab.utils.errors import InputError
from sotlab.utils.validation import validate_fields

SPLIT_COUNT = 100
RANK_ARRAY_COUNT = 4  # arrays of ranks in memory per bootstrap round
MAX_FINITE_SCORE = np.sqrt(INFINITY_SUBSTITUTE)
UNCERTAINTY_COLUMNS = "rank_low rank_high score_low score_high p_first rank_by_mean disagrees_with_mean"


@dataclass(frozen=True)
class BootstrapOptions:
    """The `uncertainty` settings. `rounds=0` disables significance tests and rank intervals."""

    rounds: Annotated[int, Meta(ge=0, le=100_000)] = 1000
    confidence: Annotated[float, Meta(ge=0.5, le=0.999)] = 0.95

    def __post_init__(self) -> None:
        validate_fields(self, "uncertainty.")

    @property
    def confidence_level(self) -> float | None:
        return self.confidence if self.rounds else None


@dataclass(frozen=True)
class RankUncertainty:
    """Arrays by tracker, saved by field name. `ranks_without[i, j]` is j's rank without i in the pool."""

    rounds: int
    confidence: float
    score_low: FloatArray
    score_high: FloatArray
    rank_low: IntArray
    rank_high: IntArray
    p_first: FloatArray
    rank_by_mean: IntArray
    disagrees_with_mean: BoolArray
    half_agreement: float
    half_agreement_of_mean: float
    ranks_without: IntArray
    pool_shifts: IntArray


@dataclass(frozen=True, repr=False)
class Ranking(Tabular):
    """A ranker's result for one measure. Arrays are in the order of `table.trackers`."""

    table: ScoreTable
    scores: FloatArray
    groups: IntArray
    ranks: IntArray
    uncertainty: RankUncertainty | None

    def get_sorted_indices(self) -> list[int]:
        """Return the tracker indices, best first."""
        return sorted(range(len(self.ranks)), key=lambda i: (self.ranks[i], self.table.trackers[i]))

    def records(self) -> list[dict[str, Any]]:
        """Return one record per tracker, best first."""
        is_infinite, means = np.abs(self.scores) > MAX_FINITE_SCORE, self.table.values.mean(axis=1)
        scores = np.where(is_infinite, np.copysign(np.inf, self.scores), self.scores)
        columns = {"mean": means, "score": scores, "group": self.groups, "rank": self.ranks}
        if self.uncertainty is not None:
            columns |= {name: getattr(self.uncertainty, name) for name in UNCERTAINTY_COLUMNS.split()}
            columns["pool_shift"] = np.abs(self.uncertainty.pool_shifts).max(axis=0)
        return [
            {"tracker": self.table.trackers[i]} | {name: column[i].item() for name, column in columns.items()}
            for i in self.get_sorted_indices()
        ]


def rank_table(
    table: ScoreTable,
    ranker: Ranker,
    *,
    seed: int = 0,
    significance_test: SignificanceTest | None = None,
    **bootstrap: Any,
) -> Ranking:
    """Score, group and rank `table` with `ranker`. `bootstrap` takes the fields of `BootstrapOptions`.

    `seed` seeds the bootstrap. `significance_test` defaults to the test of the table's means.
    """
    options = BootstrapOptions(**bootstrap)
    if np.isnan(table.values).any():
        tracker, sequence = np.argwhere(np.isnan(table.values))[0]
        raise InputError(f"{table.trackers[tracker]} has no value on {table.sequences[sequence]}; fill it in")
    # Sorted by name, so that input order does not affect the bootstrap samples.
    quality = table.to_quality()[np.argsort(list(table.sequences), kind="stable")]
    scores, ranks = rank_batch(ranker, RankingBatch.from_tables(quality[None], table.bounded))
    uncertainty = None
    if options.rounds:
        test = significance_test or run_significance_test(table, options.confidence)
        uncertainty = _estimate_uncertainty(ranker, quality, ranks[0], test, options, seed)
    return Ranking(table, scores[0], rankers.assign_groups(ranker, scores)[0], ranks[0], uncertainty)


def _estimate_uncertainty(
    ranker: Ranker,
    quality: FloatArray,
    ranks: IntArray,
    test: SignificanceTest,
    options: BootstrapOptions,
    seed: int,
) -> RankUncertainty:
    """Bootstrap the `ranks` that `ranker` gave `quality` (sequences, trackers), consistently with `test`."""
    (sequence_count, tracker_count), bounded, rng = quality.shape, test.bounded, np.random.default_rng(seed)
    rank_counts, gap_counts, p_first = _bootstrap_ranks(ranker, quality, bounded, options.rounds, rng)
    tail = _expand_percentile(sequence_count, options.confidence)
    scores = rankers.compute_sequence_scores(ranker, quality, bounded).T
    score_low, score_high = compute_score_intervals(scores, bounded, options.confidence)
    rank_low, rank_high = _compute_percentiles(rank_counts, tail)
    gap_low, gap_high = _compute_percentiles(gap_counts, tail) - tracker_count
    if sequence_count == 1:  # one sequence gives no estimate of variance
        score_low = score_high = p_first = np.full(tracker_count, np.nan)
    ranks_without, pool_shifts = _leave_one_tracker_out(ranker, quality, bounded, ranks)
    half_agreement, half_agreement_of_mean = _compute_half_agreements(ranker, quality, bounded, rng)
    return RankUncertainty(
        rounds=options.rounds,
        confidence=options.confidence,
        score_low=score_low,
        score_high=score_high,
        # Include the test's intervals, so that these imply no order that is not significant.
        rank_low=np.min([rank_low, ranks, test.rank_intervals[0]], axis=0),
        rank_high=np.max([rank_high, ranks, test.rank_intervals[1]], axis=0),
        p_first=p_first,
        rank_by_mean=compute_competition_ranks(quality.mean(axis=0)[None])[0],
        disagrees_with_mean=((gap_low > 0) | (gap_high < 0)) & test.has_enough_sequences,
        half_agreement=half_agreement,
        half_agreement_of_mean=half_agreement_of_mean,
        ranks_without=ranks_without,
        pool_shifts=pool_shifts,
    )


def compute_kendall_tau(first: FloatArray, second: FloatArray) -> float:
    """Return the tau-b of `first` and `second`. Importing scipy.stats takes longer than the bootstrap."""
    signs = [np.sign(np.round(scores[:, None] - scores, 12)) for scores in (first, second)]
    untied = np.count_nonzero(signs[0]) * np.count_nonzero(signs[1])
    return float((signs[0] * signs[1]).sum() / np.sqrt(untied)) if untied else np.nan


def compute_score_intervals(scores: FloatArray, bounded: bool, confidence: float) -> FloatArray:
    """Return `confidence` intervals for the means of `scores` (trackers, sequences); NaN if infinite."""
    is_finite = (np.abs(scores) < MAX_FINITE_SCORE).all(axis=1)
    scores = np.where(is_finite[:, None], scores, 0)
    is_unit_range = scores.min() >= 0 and scores.max() <= 1 and (bounded or scores.any())
    value_range = ValueRange.from_values(scores, bounded=bool(is_unit_range), higher_is_better=True)
    return np.where(is_finite, compute_mean_intervals(scores, value_range, confidence), np.nan)


def _expand_percentile(sequence_count: int, confidence: float) -> float:
    """Return Hesterberg's expanded tail for `confidence`; plain ones are too narrow in small samples."""
    if sequence_count == 1:
        return 0.0
    from scipy.special import ndtr, stdtrit  # slow to import

    t = stdtrit(sequence_count - 1, (1 - confidence) / 2)
    return float(ndtr(np.sqrt(sequence_count / (sequence_count - 1)) * t))


def _bootstrap_ranks(
    ranker: Ranker, quality: FloatArray, bounded: bool, rounds: int, rng: np.random.Generator
) -> tuple[IntArray, IntArray, FloatArray]:
    """Return histograms over `rounds` of each rank and of its gap to the rank by mean, and `p_first`.

    The gaps are offset by the tracker count, so that none is negative.
    """
    count, tracker_count = quality.shape
    rank_counts, gap_counts = np.zeros((2, tracker_count, 2 * tracker_count), dtype=np.intp)
    trackers, first_counts = np.arange(tracker_count), np.zeros(tracker_count)
    for size in get_block_sizes(rounds, count + RANK_ARRAY_COUNT * tracker_count):
        batch = RankingBatch.from_counts(quality, bounded, rng.multinomial(count, [1 / count] * count, size))
        _, ranks = rank_batch(ranker, batch)
        gaps = ranks - compute_competition_ranks(batch.weights @ quality)
        np.add.at(rank_counts, (trackers, ranks), 1)
        np.add.at(gap_counts, (trackers, gaps + tracker_count), 1)
        first_counts += ((ranks == 1) / (ranks == 1).sum(axis=1, keepdims=True)).sum(axis=0)
    return rank_counts, gap_counts, first_counts / rounds


def _compute_percentiles(histograms: IntArray, tail: float) -> IntArray:
    """Return the `tail` and `1 - tail` quantiles (2, trackers) of integer `histograms`, rounded outward."""
    cumulative, last = histograms.cumsum(axis=1), histograms[0].sum() - 1
    positions = np.floor(tail * last), np.ceil((1 - tail) * last)
    return np.array([(cumulative <= position).sum(axis=1) for position in positions])


def _compute_half_agreements(
    ranker: Ranker, quality: FloatArray, bounded: bool, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the mean Kendall's tau between random halves of `quality`, for scores and for means."""
    sequence_count, tracker_count = quality.shape
    if sequence_count == 1:
        return np.nan, np.nan
    half = rng.permuted(np.tile(np.arange(sequence_count) % 2, (SPLIT_COUNT, 1)), axis=1)
    batch = RankingBatch.from_counts(quality, bounded, np.concatenate([half, 1 - half]))
    pools = np.tile(np.arange(tracker_count), (2 * SPLIT_COUNT, 1))

    def average_taus(scores: FloatArray) -> float:
        taus = np.array([compute_kendall_tau(*pair) for pair in zip(*np.split(scores, 2), strict=True)])
        return np.nan if np.isnan(taus).all() else float(np.nanmean(taus))

    scores = rankers.compute_pool_scores(ranker, batch, np.arange(2 * SPLIT_COUNT), pools)
    return average_taus(scores), average_taus(batch.weights @ quality)


def _leave_one_tracker_out(
    ranker: Ranker, quality: FloatArray, bounded: bool, ranks: IntArray
) -> tuple[IntArray, IntArray]:
    """Return the ranks without each tracker, and their change from `ranks` beyond the rank it vacates."""
    sequence_count, tracker_count = quality.shape
    if tracker_count == 1:
        return np.zeros((1, 1), dtype=np.intp), np.zeros((1, 1), dtype=np.intp)
    is_kept = ~np.eye(tracker_count, dtype=bool)
    batch = RankingBatch.from_counts(quality, bounded, np.ones((tracker_count, sequence_count)))
    _, new_ranks = rank_batch(ranker, batch, np.nonzero(is_kept)[1].reshape(tracker_count, -1))
    shifts = (new_ranks - (ranks - (ranks[:, None] < ranks))) * is_kept
    return new_ranks.astype(np.int16), shifts.astype(np.int16)  # a million entries for 1000 trackers
