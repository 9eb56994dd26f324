import tracemalloc

import numpy as np
import pytest

import sotlab
from benchmarks.inputs import generate_score_table
from sotlab.ranking import resampling
from sotlab.ranking.noise import ImpulseNoise, run_noise_study
from sotlab.ranking.rankers import MadRanker
from sotlab.ranking.result import _compute_percentiles


def test_block_size_does_not_change_intervals_or_tests(monkeypatch):
    table = generate_score_table(trackers=6, sequences=40)
    single_block = sotlab.rank(table, rounds=300).records(), sotlab.compare(table).records()
    monkeypatch.setattr(resampling, "BLOCK_VALUES", 1000)
    many_blocks = sotlab.rank(table, rounds=300).records(), sotlab.compare(table).records()
    for expected, actual in zip(single_block, many_blocks, strict=True):
        assert expected == [pytest.approx(record) for record in actual]


@pytest.mark.parametrize("tail", [0, 0.013, 0.025, 0.3])
def test_percentiles_from_histograms_match_numpy(tail):
    values = np.random.default_rng(0).integers(0, 60, (201, 5))
    counts = np.array([np.bincount(column, minlength=60) for column in values.T])
    expected = [
        np.quantile(values, q, axis=0, method=method) for q, method in ((tail, "lower"), (1 - tail, "higher"))
    ]
    np.testing.assert_array_equal(_compute_percentiles(counts, tail), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda table, count: sotlab.rank(table, rounds=count),
        lambda table, count: run_noise_study(
            table, MadRanker(), ImpulseNoise(scope="sequence", runs=count // 5)
        ),
    ],
    ids=["bootstrap", "noise"],
)
def test_memory_does_not_grow_with_the_sample_count(monkeypatch, function):
    monkeypatch.setattr(resampling, "BLOCK_VALUES", 50_000)
    table, peaks = generate_score_table(trackers=3, sequences=300), []
    for count in (500, 5000):
        tracemalloc.start()
        function(table, count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_block_size_does_not_change_the_noise_study(monkeypatch):
    arguments = (
        generate_score_table(trackers=4, sequences=30),
        MadRanker(),
        ImpulseNoise(scope="sequence", runs=400),
    )
    (single_block,) = run_noise_study(*arguments).averages()
    monkeypatch.setattr(resampling, "BLOCK_VALUES", 12_000)
    assert run_noise_study(*arguments).averages() == [pytest.approx(single_block, abs=0.04)]
