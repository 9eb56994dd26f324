import numpy as np
import pytest
from scipy import stats

from sotlab.ranking.rankers import ErrorNormRanker, MadRanker, MeanRanker
from sotlab.ranking.result import compute_kendall_tau, rank_table
from tests.ranking.tables import make_table


def simulate_scores(rng, sequences, offsets=(0, 0.03, 0.06, 0.1, 0.2)):
    baselines = rng.uniform(0.3, 0.5, sequences)
    return np.clip(
        np.array(offsets)[:, None] + baselines + rng.normal(0, 0.1, (len(offsets), sequences)), 0, 1
    )


@pytest.mark.parametrize(
    "ranker", [ErrorNormRanker(), MadRanker(), MeanRanker()], ids=["lorentz", "mad", "mean"]
)
@pytest.mark.parametrize("sequences", [14, 60])
def test_intervals_cover_the_population_values(ranker, sequences):
    rng = np.random.default_rng(0)
    population = rank_table(make_table(simulate_scores(rng, 100_000)), ranker, rounds=0)
    score_hits, rank_hits = [], []
    for seed in range(60):
        uncertainty = rank_table(
            make_table(simulate_scores(rng, sequences)), ranker, rounds=300, seed=seed
        ).uncertainty
        score_hits.append(
            (uncertainty.score_low <= population.scores) & (population.scores <= uncertainty.score_high)
        )
        assert (uncertainty.score_high - uncertainty.score_low).max() < 2.6 / np.sqrt(sequences)
        rank_hits.append(
            (uncertainty.rank_low <= population.ranks) & (population.ranks <= uncertainty.rank_high)
        )
    assert np.mean(score_hits) >= 0.93
    assert np.mean(rank_hits) >= 0.95


def test_kendall_tau_matches_scipy_with_ties():
    first, second = np.random.default_rng(3).integers(0, 5, (2, 20)).astype(float)
    assert compute_kendall_tau(first, second) == pytest.approx(stats.kendalltau(first, second).statistic)


def test_leaving_one_out_equals_ranking_the_smaller_table():
    values = simulate_scores(np.random.default_rng(4), 12, [0] * 7)
    uncertainty = rank_table(make_table(values), ErrorNormRanker(), rounds=10).uncertainty
    assert uncertainty.p_first.sum() == pytest.approx(1)
    for removed, ranks in enumerate(uncertainty.ranks_without):
        smaller = rank_table(make_table(np.delete(values, removed, axis=0)), ErrorNormRanker(), rounds=0)
        assert np.delete(ranks, removed).tolist() == smaller.ranks.tolist()
    assert not rank_table(make_table(values), MeanRanker(), rounds=10).uncertainty.pool_shifts.any()


def test_disagreement_with_the_mean_is_reported():
    consistent, erratic = np.full(200, 0.6), np.where(np.arange(200) % 4, 0.62, 0.05)
    ranking = rank_table(make_table([consistent, erratic]), ErrorNormRanker())
    assert (ranking.ranks.tolist(), ranking.uncertainty.rank_by_mean.tolist()) == ([2, 1], [1, 2])
    assert ranking.uncertainty.disagrees_with_mean.all()
    assert not rank_table(ranking.table, MeanRanker()).uncertainty.disagrees_with_mean.any()


@pytest.mark.parametrize("count", [1, 5])
def test_small_samples_give_full_rank_intervals(count):
    uncertainty = rank_table(make_table(np.tile([[0.9], [0.5], [0.1]], count)), ErrorNormRanker()).uncertainty
    assert (uncertainty.rank_low.tolist(), uncertainty.rank_high.tolist()) == ([1, 1, 1], [3, 3, 3])
