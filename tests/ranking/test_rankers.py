import numpy as np
import pytest
from scipy import stats

import sotlab
from sotlab.ranking.rankers import (
    ErrorNormRanker,
    MadRanker,
    MeanRanker,
    RankingBatch,
    assign_groups,
    compute_mean_deviation,
    compute_median_deviation,
    huber,
    lorentz,
    rank_batch,
    tukey,
)
from sotlab.ranking.result import rank_table
from sotlab.ranking.table import ScoreTable
from tests.ranking.tables import make_table
from tests.support import read_csv

RANKERS = {
    "lorentz": ErrorNormRanker(),
    "huber": ErrorNormRanker(score=huber),
    "tukey": ErrorNormRanker(score=tukey),
    "mad": MadRanker(),
    "mad, mean deviation": MadRanker(dispersion="mean", group_dispersion="mean"),
    "mean": MeanRanker(),
}
for_each_ranker = pytest.mark.parametrize("ranker", RANKERS.values(), ids=RANKERS)


def make_random_tables(count=25):
    """Yield `count` generators and tables. Half are coarsely rounded, so that ties and a MAD of 0 occur."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        values = 0.9 * rng.random((rng.integers(2, 12), rng.integers(1, 15)))
        yield rng, values.round(seed % 2 * 9 + 1)


@pytest.fixture
def table13(reference_root):
    rows = read_csv(reference_root / "expected/thesis_table13.csv")
    trackers = list(rows[0])[1:-2]
    values = [[float(row[name]) for row in rows] for name in trackers]
    return rows, ScoreTable(trackers, [row["sequence"] for row in rows], values)


def test_table_13_ranks_match_an_independent_implementation(reference_root, table13, subtests):
    for name in ("lorentz", "mad"):
        with subtests.test(name=name):
            actual = {row["tracker"]: row for row in sotlab.rank(table13[1], name, rounds=0).records()}
            expected = [
                row
                for row in read_csv(reference_root / "expected/table13_ranked.csv")
                if row["ranker"] == name
            ]
            assert len(expected) == 20
            for row in expected:
                record = actual[row["tracker"]]
                assert (record["mean"], record["score"]) == pytest.approx(
                    (float(row["mean"]), float(row["score"])), abs=1e-5
                )
                assert (record["group"], record["rank"]) == (int(row["group"]), int(row["rank"]))


def test_table_13_thresholds(table13):
    (rows, table), ranker = table13, MadRanker()
    quality = table.to_quality()
    rest = np.where(ranker.is_near_best(quality), np.nan, quality)
    for values, column in ((quality, "threshold_best"), (rest, "threshold_second")):
        assert ranker.compute_dispersion(values)[:, 0] == pytest.approx(
            [float(row[column]) for row in rows], abs=2e-4
        )


def test_mean_deviation_gives_all_196_groups_of_tables_7_to_11(reference_root):
    tables = {}
    for row in read_csv(reference_root / "expected/thesis_rankings.csv"):
        if row["ranker"] == "mad":
            tables.setdefault((row["dataset"], row["measure"]), []).append(row)
    assert sum(map(len, tables.values())) == 196
    for rows in tables.values():
        groups = assign_groups(
            MadRanker(group_dispersion="mean"), np.array([[float(row["score"]) for row in rows]])
        )
        assert groups[0].tolist() == [int(row["group"]) for row in rows]


def test_dispersion_matches_scipy_with_and_without_nan():
    values = np.random.default_rng(0).random((40, 9))
    for nan_fraction in (0, 0.3):
        values[:, 1:][values[:, 1:] < nan_fraction] = np.nan
        expected = stats.median_abs_deviation(values, axis=1, nan_policy="omit")
        assert compute_median_deviation(values)[:, 0] == pytest.approx(expected)
        deviations = np.abs(values - np.nanmean(values, axis=1, keepdims=True))
        assert compute_mean_deviation(values)[:, 0] == pytest.approx(np.nanmean(deviations, axis=1))


@pytest.mark.parametrize(
    ("function", "expected"), [(lorentz, [1, 8 / 9, 1 / 3]), (huber, [1, 1, 0.5]), (tukey, [1, 9 / 16, 0])]
)
def test_score_functions(function, expected):
    assert function(np.array([0, 0.1, 0.4]), np.array(0.2)) == pytest.approx(expected)


def test_zero_dispersion_follows_equations_24_and_25():
    def compute_scores(values, **options):
        return rank_table(
            make_table(np.array(values)[:, None], **options), ErrorNormRanker(), rounds=0
        ).scores

    assert compute_scores([0.8, 0.8, 0.5]) == pytest.approx([0.8, 0.8, 0.5 * 0.7])
    assert compute_scores([0.1, 0.1, 0.4], higher_is_better=False) == pytest.approx([0.9, 0.9, 0.6 * 0.7])
    assert compute_scores([2, 2, 5], higher_is_better=False, bounded=False) == pytest.approx([1, 1, 0.25])


@for_each_ranker
def test_batched_ranking_equals_naive_recursion_on_resampled_tables(ranker):
    def rank_recursively(quality, members):
        scores = ranker.sequence_scores(quality[:, members], True).mean(axis=0)
        (groups,) = assign_groups(ranker, scores[None])
        if groups.max() == 1:
            return [members]
        return [
            tie for g in range(1, groups.max() + 1) for tie in rank_recursively(quality, members[groups == g])
        ]

    for rng, values in make_random_tables(8):
        count = values.shape[1]
        counts = rng.multinomial(count, [1 / count] * count, 6)
        _, ranks = rank_batch(ranker, RankingBatch.from_counts(values.T, True, counts))
        for sample_ranks, repeat_counts in zip(ranks, counts, strict=True):
            better_count = 0
            for tie in rank_recursively(np.repeat(values.T, repeat_counts, axis=0), np.arange(len(values))):
                assert set(sample_ranks[tie]) == {better_count + 1}
                better_count += len(tie)


@for_each_ranker
def test_input_order_is_irrelevant(ranker):
    for rng, values in make_random_tables(12):
        table = make_table(values)
        rows, columns = (rng.permutation(count) for count in values.shape)
        shuffled = ScoreTable(
            [table.trackers[i] for i in rows], [table.sequences[i] for i in columns], values[rows][:, columns]
        )
        first, second = (rank_table(t, ranker, rounds=30).records() for t in (table, shuffled))
        assert first == [pytest.approx(record, nan_ok=True) for record in second]


@for_each_ranker
def test_identical_trackers_tie_and_the_next_rank_skips(ranker):
    for _, values in make_random_tables():
        ranks = rank_table(make_table(np.vstack([values, values[0]])), ranker, rounds=0).ranks
        assert ranks[0] == ranks[-1]
        assert ranks.tolist() == stats.rankdata(ranks, "min").tolist()


@for_each_ranker
@pytest.mark.parametrize("higher_is_better", [True, False])
def test_tracker_that_is_best_on_every_sequence_ranks_first(ranker, higher_is_better):
    for _, values in make_random_tables():
        values = np.vstack([values, values.max(axis=0) + 0.01])
        table = make_table(values if higher_is_better else 1 - values, higher_is_better=higher_is_better)
        ranks = rank_table(table, ranker, rounds=0).ranks
        assert ranks[-1] == 1
        assert (ranks[:-1] > 1).all()


@for_each_ranker
@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (4, 1), (4, 5)])
@pytest.mark.parametrize("value", [0, 0.5, 1])
def test_degenerate_tables(ranker, shape, value):
    ranking = rank_table(make_table(np.full(shape, value)), ranker, rounds=20)
    assert np.isfinite(ranking.scores).all()
    assert set(ranking.ranks) == set(ranking.groups) == {1}
    assert set(ranking.uncertainty.rank_low) == {1} and set(ranking.uncertainty.rank_high) == {shape[0]}


@for_each_ranker
def test_infinite_error_ranks_last_without_affecting_others(ranker):
    values = np.array([[1, 2, 1], [3, 4, 3], [5, 6, 5], [np.inf] * 3])
    ranking = rank_table(make_table(values, higher_is_better=False, bounded=False), ranker, rounds=20)
    assert ranking.ranks.tolist() == [1, 2, 3, 4]


def test_invalid_tables_and_settings_are_rejected():
    with pytest.raises(sotlab.InputError, match=r"t1 .* s0"):
        sotlab.rank(make_table([[0.5], [np.nan]]))
    with pytest.raises(sotlab.InputError, match="bounded=False"):
        make_table([[2.0]])
    with pytest.raises(sotlab.InputError, match=r"1001 .* 1000"):
        make_table(np.zeros((1001, 1)))
    with pytest.raises(sotlab.InputError, match=r"ranker\.dispersion .*mean or median.*'medain'"):
        MadRanker(dispersion="medain")
    with pytest.raises(sotlab.InputError, match=r"ranker\.scale .*>= 0.* -1"):
        ErrorNormRanker(scale=-1)
