import numpy as np
import pytest

import sotlab
from sotlab.datasets.sequence import Sequence
from sotlab.measures.one_pass import (
    AverageOverlap,
    CentreError,
    CountedOverlap,
    FailureRate,
    NormalisedPrecision,
    Precision,
    SuccessArea,
    SuccessRate,
    find_longest_window,
)
from tests.measures.scoring import compute_measure, make_noisy_track, make_run
from tests.support import read_csv

BOX, NO_BOX, FAR_BOX = [10, 10, 20, 20], [np.nan] * 4, [110, 10, 20, 20]
PERFECT = 20 / 21


def test_all_25_published_trackers_on_otb(reference_root, subtests):
    for from_files in (True, False):
        with subtests.test(from_files=from_files):
            results = [reference_root / "results/otb_mat", reference_root / "results/otb_txt"] * from_files
            scoreboard = sotlab.evaluate("otb", results=results, data_root=reference_root / "data")
            actual = {row["tracker"]: row for row in scoreboard.summary()}
            expected = read_csv(reference_root / "expected/otb100.csv")
            assert len(scoreboard.tracker_ids) == len(expected) == 25
            source = "imported" if from_files else "published"
            assert {tracker_id.source for tracker_id in scoreboard.tracker_ids} == {source}
            for row in expected:
                for measure in filter(row.get, ("auc", "precision", "aor", "fr")):
                    expected_value = pytest.approx(float(row[measure]), abs=0.0006)
                    assert actual[row["tracker"]][measure] == expected_value, row


@pytest.mark.parametrize(
    ("rules", "auc", "precision"),
    [
        ("annotated", PERFECT, 1),
        ("otb", PERFECT / 2, 1),
        ("lasot", PERFECT / 2, 1),
        ("pysot", PERFECT / 2, 1),
        ("pytracking", PERFECT / 2, 0.5),
        ("got10k_toolkit", PERFECT / 2, 0.5),
        ("got10k_toolkit_uav", PERFECT, 1),
    ],
)
def test_frame_without_ground_truth(rules, auc, precision):
    pairs = [([BOX, NO_BOX], [BOX, BOX])]
    assert compute_measure(AverageOverlap(), pairs, rules) == 1
    assert compute_measure(SuccessArea(), pairs, rules) == pytest.approx(auc)
    assert compute_measure(Precision(), pairs, rules) == precision


def test_box_on_the_image_edge_is_annotated():
    assert compute_measure(AverageOverlap(), [([[0, 5, 9, 9]] * 2, [[0, 5, 9, 9]] * 2)], "otb") == 1


def test_missing_box_has_zero_overlap_but_otb_repeats_the_previous_one():
    pairs = [([BOX, BOX], [BOX, NO_BOX])]
    measures = (AverageOverlap(), FailureRate(), CentreError())
    assert [compute_measure(measure, pairs, "otb") for measure in measures] == [0.5, 0.5, 0]
    assert compute_measure(SuccessArea(), pairs, "otb") == pytest.approx(PERFECT)
    assert compute_measure(SuccessArea(), pairs, "annotated") == pytest.approx(PERFECT / 2)


@pytest.mark.parametrize(
    ("first", "rules", "hit"),
    [
        ([11, 10, 20, 20], "otb", 1),
        ([11, 10, 20, 20], "pysot", 0),
        (FAR_BOX, "otb", 0),
        (FAR_BOX, "otb_matlab", 1),
    ],
)
def test_first_frame_follows_the_rules(first, rules, hit):
    assert compute_measure(SuccessRate(threshold=0.95), [([BOX], [first])], rules) == hit


def test_lasot_counts_absent_frames_as_misses_even_with_a_box():
    sequence = Sequence("s", np.array([BOX, BOX], dtype=float), absent=np.array([False, True]))
    assert compute_measure(Precision(), [(sequence, [BOX, BOX])], "lasot") == 0.5
    assert compute_measure(Precision(), [(sequence, [BOX, BOX])], "got10k_toolkit") == 1


def test_normalised_precision_divides_by_each_side():
    ground_truth = [[10, 10, 100, 10]] * 3
    boxes = [ground_truth[0], [29, 10, 100, 10], [10, 13, 100, 10]]
    assert compute_measure(NormalisedPrecision(), [(ground_truth, boxes)]) == 2 / 3


def test_trackingnet_integrates_curves_of_rounded_boxes():
    pairs = [([BOX, BOX], [BOX, [10.4, 9.6, 20, 20]])]
    for measure in (SuccessArea(), Precision()):
        assert compute_measure(measure, pairs, "trackingnet") == pytest.approx(1)


def test_sre_undoes_the_initial_scale():
    run = make_run([[8, 8, 24, 24]] * 2, scale=1.2)
    assert compute_measure(AverageOverlap(), [([BOX, BOX], run)]) == 1


def test_threshold_between_curve_points_is_rejected():
    with pytest.raises(sotlab.InputError, match=r"threshold=0\.33.*0\.05"):
        compute_measure(SuccessRate(threshold=0.33), [([BOX], [BOX])])


@pytest.mark.parametrize("percent", [0, 50, 80, 95, 100])
def test_longest_window_matches_brute_force(percent):
    for seed in range(30):
        hits = np.random.default_rng(seed).random(25) < seed / 30
        windows = [
            (a, b) for a in range(26) for b in range(a, 26) if 100 * hits[a:b].sum() >= percent * (b - a)
        ]
        assert find_longest_window(hits, percent) == max(b - a for a, b in windows)


def test_curves_match_got10k():
    experiment = pytest.importorskip("got10k.experiments.otb").ExperimentOTB
    reference = object.__new__(experiment)
    reference.nbins_iou, reference.nbins_ce = 21, 51
    pairs = [make_noisy_track(np.random.default_rng(seed), 50 + 40 * seed, 12) for seed in range(4)]
    curves = [
        reference._calc_curves(*reference._calc_metrics(boxes.copy(), ground_truth.copy()))
        for ground_truth, boxes in pairs
    ]
    success, precision = (np.mean(kind, axis=0) for kind in zip(*curves, strict=True))
    actual = [
        compute_measure(measure, pairs, "got10k_toolkit")
        for measure in (SuccessArea(), SuccessRate(), Precision())
    ]
    assert actual == pytest.approx([success.mean(), success[10], precision[20]])


def test_ao_and_sr_match_got10k():
    rect_iou = pytest.importorskip("got10k.utils.metrics").rect_iou
    pairs, pooled = [], []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        ground_truth, boxes = (rows - [30, 30, 0, 0] for rows in make_noisy_track(rng, 30 + 50 * seed))
        is_absent = rng.random(len(ground_truth)) < 0.2
        pairs.append((Sequence("s", ground_truth, absent=is_absent, image_size=(180, 190)), boxes))
        pooled += list(rect_iou(boxes[1:].copy(), ground_truth[1:].copy(), bound=(180, 190))[~is_absent[1:]])
    actual = [compute_measure(measure, pairs, "got10k") for measure in (CountedOverlap(), SuccessRate())]
    assert actual == pytest.approx([np.mean(pooled), np.mean(np.array(pooled) > 0.5)])
