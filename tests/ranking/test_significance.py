from itertools import combinations

import numpy as np
import pytest
from scipy import stats

import sotlab
from benchmarks.significance import generate_bundled_populations
from sotlab.ranking.resampling import P_VALUE_INFLATION
from tests.ranking.tables import make_table


def compare_values(values, confidence=0.95, **options):
    return sotlab.compare(make_table(np.array(values, dtype=float), **options), confidence=confidence)


@pytest.mark.parametrize("sequences", [6, 10, 100])
def test_large_differences_are_all_significant(sequences):
    noise = np.random.default_rng(0).uniform(-0.01, 0.01, (8, sequences))
    result = compare_values(np.linspace(0.9, 0.1, 8)[:, None] + noise)
    assert result.is_significantly_better.tolist() == np.triu(np.ones((8, 8), dtype=bool), 1).tolist()
    assert result.rank_intervals.tolist() == [list(range(1, 9))] * 2


def test_small_consistent_gain_is_significant_despite_sequence_variance():
    rng = np.random.default_rng(1)
    base = rng.uniform(0.1, 0.8, 8)
    assert compare_values([base + rng.uniform(0.005, 0.01, 8), base]).is_significantly_better[0, 1]


@pytest.mark.parametrize(("confidence", "min_count"), [(0.95, 6), (0.99, 8), (0.5, 3)])
def test_too_few_sequences_give_no_significance(confidence, min_count):
    for count in (min_count - 1, min_count):
        result = compare_values([np.linspace(0.8, 0.9, count), np.full(count, 0.1)], confidence)
        assert result.has_enough_sequences == result.is_significantly_better.any() == (count == min_count)
        assert np.isnan(result.difference("t0", "t1")["low"]) == (count < min_count)


def test_p_values_match_scipy_exact_max_t_test():
    values = np.random.default_rng(2).uniform(0, 0.6, (4, 9)) + np.array([[0.3], [0.2], [0], [0]])
    result, pairs = compare_values(values), list(combinations(range(4), 2))
    differences = np.array([values[i] - values[j] for i, j in pairs])

    def compute_max_t(signs):
        return np.abs(stats.ttest_1samp(differences * signs, 0, axis=1).statistic).max()

    null_distribution = stats.permutation_test(
        [np.ones(9)], compute_max_t, permutation_type="samples"
    ).null_distribution
    for (i, j), pair_differences in zip(pairs, differences, strict=True):
        joint = np.mean(null_distribution >= abs(stats.ttest_1samp(pair_differences, 0).statistic) - 1e-9)
        assert result.compute_differences(i).p_joint[j] == pytest.approx(min(P_VALUE_INFLATION * joint, 1))
        unadjusted = stats.permutation_test([pair_differences], np.mean, permutation_type="samples").pvalue
        assert result.compute_p_values(i, [j])[0] == pytest.approx(unadjusted)


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (1, 14), (30, 100)])
def test_binary_intervals_match_clopper_pearson(hits, count):
    (record,) = compare_values([np.arange(count) < hits]).records()
    exact = stats.binomtest(hits, count).proportion_ci()
    assert (record["value_low"], record["value_high"]) == pytest.approx(exact, rel=0.07, abs=0.002)


@pytest.mark.parametrize("seed", range(40))
def test_intervals_are_consistent_with_significance(seed):
    rng = np.random.default_rng(seed)
    trackers, count = rng.integers(2, 9), rng.choice([6, 7, 12, 40])
    values = rng.uniform(0, 0.6, (trackers, 1)) + rng.uniform(0, rng.uniform(0, 0.4), (trackers, count))
    values = values.round(1) if seed % 3 == 0 else values
    table = make_table(values, higher_is_better=seed % 2 == 0, bounded=seed % 5 > 0)
    result, uncertainty = sotlab.compare(table), sotlab.rank(table, rounds=50).uncertainty
    for low, high in (result.rank_intervals, (uncertainty.rank_low, uncertainty.rank_high)):
        assert not ((high[:, None] < low) & ~result.is_significantly_better).any()
        assert ((low <= result.ranks) & (result.ranks <= high)).all()
    for index in range(trackers):
        differences = result.compute_differences(index)
        is_significant = result.is_significantly_better[index] | result.is_significantly_better[:, index]
        assert differences.distinct.tolist() == is_significant.tolist()
        assert differences.distinct.tolist() == ((differences.low > 0) | (differences.high < 0)).tolist()


def test_input_order_is_irrelevant():
    rng = np.random.default_rng(3)
    table = make_table(rng.uniform(0, 1, (5, 30)))
    rows, columns = rng.permutation(5), rng.permutation(30)
    names = np.array(table.trackers)[rows].tolist(), np.array(table.sequences)[columns].tolist()
    first, second = map(sotlab.compare, (table, sotlab.ScoreTable(*names, table.values[rows][:, columns])))
    assert first.difference("t0", "t1") == pytest.approx(second.difference("t0", "t1"))
    for expected, actual in zip(first.records(), second.records(), strict=True):
        assert actual == pytest.approx(expected)


def test_infinite_error_ranks_last_without_affecting_others():
    values = np.array([[5.0], [50.0], [1.0], [2.0]]) + np.random.default_rng(4).uniform(0, 1, (4, 10))
    values[2:, 0] = np.inf
    result = compare_values(values, higher_is_better=False, bounded=False)
    assert result.ranks.tolist() == [1, 2, 3, 3]
    assert np.argwhere(result.is_significantly_better).tolist() == [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3]]
    assert result.rank_intervals.tolist() == [[1, 2, 3, 3], [1, 2, 4, 4]]
    assert result.difference("t2", "t0")["low"] == np.inf
    assert np.isnan(result.evidence.low).tolist() == [False, False, True, True]


@pytest.fixture(scope="module")
def populations():
    return {population.name: population for population in generate_bundled_populations()}


@pytest.mark.parametrize(
    ("measure", "sequences", "pool"),
    [
        ("fr", 5, 2),
        ("fr", 14, 2),
        ("auc", 100, 2),
        ("cle", 8, 8),
        ("sr75", 8, 8),
        ("eao", 8, 8),
        ("accuracy", 8, 8),
    ],
)
def test_error_rates_on_real_scores(populations, measure, sequences, pool):
    """A sample of `python -m benchmarks verdicts`, with a tolerance for the small trial count."""
    rates = populations[measure].simulate_rates(sequences, pool, 200)
    assert rates.false_differences <= 0.075
    assert np.nanmin(rates[1:]) >= 0.93
