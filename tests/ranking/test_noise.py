import numpy as np
import pytest

import sotlab
from sotlab.ranking.noise import GaussianNoise, ImpulseNoise, ThesisNoise, run_noise_study
from sotlab.ranking.rankers import ErrorNormRanker
from tests.ranking.tables import make_table

# Impulse, then Gaussian with a deviation of 0.05: the mean's ratio and the Lorentzian score's.
EXPECTED_RATIOS = {
    "shared": [0.956, 0.997, 0.750, 0.941],
    "independent": [0.956, 0.955, 0.750, 0.942],
    "sequence": [0.959, 0.828, 0.735, 0.762],
}


def test_reference_ratios_on_real_results(reference_root):
    settings = {
        "data_root": reference_root / "data",
        "results": reference_root / "results/otb_mat",
        "measures": "aor",
    }
    for scope, expected in EXPECTED_RATIOS.items():
        noise = ThesisNoise(scope=scope, stds=[0.05], runs=10 if scope == "independent" else 50)
        averages = sotlab.evaluate("otb", noise=noise, published=False, **settings).noise.averages()
        actual = [family[column] for family in averages for column in ("mean_ratio", "score_ratio")]
        assert actual == pytest.approx(expected, abs=0.015), scope


def test_thesis_noise_has_16_levels():
    assert [len(noise().levels()) for noise in (ImpulseNoise, GaussianNoise, ThesisNoise)] == [4, 12, 16]


def test_impulses_set_values_to_0_and_1_equally_often():
    (level,) = ImpulseNoise(densities=[0.2]).levels()
    noisy = level.perturb(np.full(100_000, 0.3), (100_000,), np.random.default_rng(0))
    assert [(noisy == value).mean() for value in (0, 0.3, 1)] == pytest.approx([0.1, 0.8, 0.1], abs=0.005)


def test_zero_noise_changes_nothing():
    table = make_table(np.random.default_rng(0).random((4, 6)))
    result = run_noise_study(table, ErrorNormRanker(), ImpulseNoise(densities=[0], scope="sequence", runs=2))
    assert result.averages() == [
        pytest.approx({"noise": "impulse", "mean_ratio": 1, "score_ratio": 1, "rank_difference": 0})
    ]
    assert {row["score_ratio_above"] for row in result.thresholds} == {1}


def test_per_frame_noise_requires_overlaps():
    with pytest.raises(sotlab.InputError, match=r"noise\.scope=sequence"):
        run_noise_study(make_table([[0.5]]), ErrorNormRanker(), ImpulseNoise())


def test_unknown_scope_is_rejected():
    with pytest.raises(sotlab.InputError, match=r"noise\.scope .*shared.*'frame'"):
        ImpulseNoise(scope="frame")
