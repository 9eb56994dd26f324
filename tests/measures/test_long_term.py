import numpy as np
import pytest

from sotlab.boxes import compute_iou
from sotlab.measures.long_term import FScore, LongTermPrecision, LongTermRecall
from tests.measures.scoring import compute_measure, make_noisy_track, make_run

BOX, NO_BOX = [10.0, 10, 20, 20], [np.nan] * 4


def compute_long_term_measures(pairs):
    return [compute_measure(measure(), pairs) for measure in (LongTermPrecision, LongTermRecall, FScore)]


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ({}, [0.5, 1, 2 / 3]),
        ({"confidences": np.array([np.nan, -1, -2])}, [1, 1, 1]),
        ({"absent": np.array([False, False, True])}, [1, 1, 1]),
        ({"absent": np.array([False, True, True])}, [1, 0, 0]),
    ],
)
def test_target_that_disappears(outputs, expected):
    pairs = [([BOX, BOX, NO_BOX], make_run([BOX] * 3, **outputs))]
    assert compute_long_term_measures(pairs) == pytest.approx(expected)


def make_long_term_runs(length):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        ground_truth, boxes = (rows.round() for rows in make_noisy_track(rng, length))
        ground_truth[1:][rng.random(length - 1) < 0.3] = np.nan
        confidences = compute_iou(ground_truth, boxes) + rng.normal(0, 0.2, length)
        yield ground_truth, make_run(boxes, confidences=confidences)


def test_best_threshold_matches_brute_force():
    pairs = list(make_long_term_runs(25))
    visible_counts = np.array([np.isfinite(ground_truth[1:, 0]).sum() for ground_truth, _ in pairs])
    candidates = []
    for threshold in np.concatenate([run.confidences[1:] for _, run in pairs]):
        reported_overlaps = [
            compute_iou(ground_truth, run.boxes)[1:][run.confidences[1:] >= threshold]
            for ground_truth, run in pairs
        ]
        precision = np.mean([values.mean() if len(values) else 1 for values in reported_overlaps])
        recall = np.mean([values.sum() for values in reported_overlaps] / visible_counts)
        candidates.append((2 * precision * recall / (precision + recall), precision, recall))
    f_score, precision, recall = max(candidates)
    assert compute_long_term_measures(pairs) == pytest.approx([precision, recall, f_score])


def test_f_score_matches_the_vot_toolkit():
    toolkit, region = pytest.importorskip("vot.analysis.longterm"), pytest.importorskip("vot.region")

    class ToolkitSequence:
        size = (400, 400)

        def __init__(self, boxes):
            self.regions = [region.Special(0) if np.isnan(b[0]) else region.Rectangle(*b) for b in boxes[1:]]

        def groundtruth(self, *_):
            return self.regions

        def object(self, *_):
            return None

    pairs = list(make_long_term_runs(400))
    thresholds = toolkit.determine_thresholds([c for _, run in pairs for c in run.confidences[1:]], 100)
    curves = [
        toolkit.compute_tpr_curves(
            [region.Rectangle(*box) for box in run.boxes[1:]],
            run.confidences[1:],
            ToolkitSequence(ground_truth),
            thresholds,
        )
        for ground_truth, run in pairs
    ]
    precision, recall = np.mean(curves, axis=0)
    assert compute_measure(FScore(), pairs) == pytest.approx(
        (2 * precision * recall / (precision + recall)).max(), abs=0.002
    )
