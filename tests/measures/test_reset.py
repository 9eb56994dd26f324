import numpy as np
import pytest

import sotlab
from sotlab.datasets.sequence import Sequence
from sotlab.measures.base import Scoring
from sotlab.measures.comparison import RunComparison
from sotlab.measures.rules import get_rules
from sotlab.measures.short_term import (
    Failures,
    ResetAccuracy,
    ResetExpectedOverlap,
    ResetRobustness,
    compute_eao_curve,
    fit_length_interval,
)
from sotlab.structures.runs import RESET
from tests.measures.scoring import compute_measure, make_run
from tests.support import read_csv

BOX = [10.0, 10, 20, 20]


def make_reset_run(pattern):
    """Return ground truth and a run from `pattern`, where a digit is a VOT code and a dot a correct box."""
    codes = np.array([-1 if symbol == "." else int(symbol) for symbol in pattern], dtype=np.int8)
    return [BOX] * len(codes), make_run(np.where(codes[:, None] < 0, BOX, np.nan), codes=codes)


def test_all_10_published_trackers_on_vot2018(reference_root, subtests):
    for from_files in (True, False):
        with subtests.test(from_files=from_files):
            results = [reference_root / "results/vot2018"] * from_files
            scoreboard = sotlab.evaluate("vot", results=results, data_root=reference_root / "data")
            actual = {row["tracker"]: row for row in scoreboard.summary()}
            expected = read_csv(reference_root / "expected/vot2018.csv")
            assert len(actual) == len(expected) == 10
            for row in expected:
                assert actual[row["tracker"]]["failures"] == float(row["failures"])
                for measure in ("accuracy", "robustness", "eao"):
                    expected_value = pytest.approx(float(row[measure]), abs=0.002)
                    assert actual[row["tracker"]][measure] == expected_value, row


def test_eao_curve_matches_the_vot_toolkit():
    compute_reference = pytest.importorskip("vot.analysis.supervised").compute_eao_curve
    rules, statistics = get_rules("vot_toolkit", RESET), []
    for pattern in ("1....200001.........", "1" + "." * 29, "1..........20"):
        ground_truth, run = make_reset_run(pattern)
        sequence = Sequence("s", np.array(ground_truth), image_size=(99, 99))
        statistics.append(ResetExpectedOverlap().statistic(RunComparison(sequence, [run], rules)))
    fragments = [[0] + [1] * 4, [0] + [1] * 9, [0] + [1] * 29, [0] + [1] * 10]
    expected = compute_reference(fragments, [1] * 4, [False, True, True, False])
    assert compute_eao_curve(statistics)[1:] == pytest.approx(expected[1:], abs=1e-6)


def test_failures_are_averaged_over_repeats_and_summed_over_sequences():
    (ground_truth, failing), (_, successful) = make_reset_run("1..200001."), make_reset_run("1.........")
    pairs = [(ground_truth, [failing, successful]), (ground_truth, failing)]
    assert compute_measure(Failures(), pairs, "vot") == 1.5
    assert compute_measure(ResetRobustness(), pairs, "vot") == 7.5


def test_accuracy_excludes_the_burn_in():
    assert compute_measure(ResetAccuracy(), [make_reset_run("1.........")], "vot") == 0
    assert compute_measure(ResetAccuracy(), [make_reset_run("1..........")], "vot") == 1


def test_eao_is_undefined_if_every_sequence_is_too_short():
    ground_truth, run = make_reset_run("1.....")
    scoring = Scoring(get_rules("vot", RESET), RESET, (100, 356))
    measure = ResetExpectedOverlap()
    statistic = measure.statistic(RunComparison(Sequence("s", np.array(ground_truth)), [run], scoring.rules))
    assert [item.code for item in measure.get_diagnostics([statistic], scoring)] == ["eao_undefined"]
    assert compute_measure(measure, [(ground_truth, run)], "vot") == 1  # with a fitted interval


def test_fitted_interval_is_close_to_the_official_one(reference_root):
    dataset = sotlab.create("dataset", "vot", data_root=reference_root / "data")
    low, high = fit_length_interval(tuple(len(dataset.load(name)) for name in dataset.names()))
    assert (low, high) == pytest.approx((100, 356), abs=40)


def test_lost_target_without_a_failure_code_is_rejected():
    ground_truth, run = make_reset_run("1" + "." * 15)
    run.boxes[3:, 0] = 500
    with pytest.raises(sotlab.InputError, match=r"row 4: .*protocol=ope"):
        compute_measure(ResetAccuracy(), [(ground_truth, run)], "vot")
