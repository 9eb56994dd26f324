"""Boxes in another format are rejected in results and in ground truth, also by `task=check`."""

import numpy as np
import pytest

import sotlab
from tests.datasets.helpers import create_dataset, get_diagnostic, list_errors
from tests.support import format_box_rows, write_images, write_lines

SIZE = (320, 240)


def generate_trajectory(seed, length=30):
    rng = np.random.default_rng(seed)
    start = np.append(rng.uniform(40, 120, 2), rng.uniform(20, 60, 2))
    return (start + rng.normal(0, (2, 2, 0.3, 0.3), (length, 4)).cumsum(axis=0)).round()


def add_noise(ground_truth, seed=0):
    return np.vstack(
        [ground_truth[0], ground_truth[1:] + np.random.default_rng(seed).normal(0, 1, ground_truth[1:].shape)]
    )


def convert_to_corners(boxes):
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


# The key is the term by which an error message identifies the format.
FORMATS = {
    "x1,y1,x2,y2": convert_to_corners,
    "fractions": lambda boxes: boxes / np.tile(SIZE, 2),
    "centre": lambda boxes: np.hstack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]]),
    "y,x,height,width": lambda boxes: boxes[:, [1, 0, 3, 2]],
    "outside": lambda boxes: np.add(boxes, (1000, 0, 0, 0)),
}


@pytest.fixture
def evaluate_boxes(tmp_path):
    def evaluate(ground_truth, boxes, *, frames=True, box_format=None, **options):
        write_lines(tmp_path / "d/a/groundtruth.txt", *format_box_rows(ground_truth))
        write_lines(tmp_path / "r/T/a.txt", *format_box_rows(boxes))
        write_images(
            tmp_path / "d/a", [f"{index}.png" for index in range(len(ground_truth) * frames)][:25], SIZE
        )
        dataset = create_dataset("folder", tmp_path / "d", box_format=box_format)
        return sotlab.evaluate(dataset, results=tmp_path / "r", **options)

    return evaluate


def assert_rejected(evaluate_boxes, ground_truth, boxes, term, code="result_box_format", **options):
    """Assert that scoring raises, and that `task=check` reports `code`, both with `term` in the message."""
    with pytest.raises(sotlab.InputError, match=term):
        evaluate_boxes(ground_truth, boxes, **options)
    assert term in get_diagnostic(evaluate_boxes(ground_truth, boxes, task="check", **options), code).message


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", FORMATS)
def test_results_in_another_format_are_rejected(evaluate_boxes, name, seed):
    ground_truth = generate_trajectory(seed, 25)
    assert_rejected(evaluate_boxes, ground_truth, FORMATS[name](add_noise(ground_truth)), name)


@pytest.mark.parametrize("name", FORMATS)
def test_format_is_detected_after_a_copied_first_row(evaluate_boxes, name):
    ground_truth = generate_trajectory(0, 25)
    assert_rejected(
        evaluate_boxes,
        ground_truth,
        np.vstack([ground_truth[0], FORMATS[name](add_noise(ground_truth))[1:]]),
        name,
    )


def test_corners_are_detected_despite_an_empty_box(evaluate_boxes):
    boxes = convert_to_corners(generate_trajectory(0))
    boxes[20, 2] = boxes[20, 0]
    assert_rejected(evaluate_boxes, generate_trajectory(0), boxes, "x1,y1,x2,y2", frames=False)


def test_without_frame_size_distant_run_is_rejected_and_nearby_run_warns(evaluate_boxes):
    assert_rejected(
        evaluate_boxes,
        generate_trajectory(0),
        FORMATS["outside"](generate_trajectory(0)),
        "outside",
        frames=False,
    )
    nearby = np.add(generate_trajectory(0), (100, 0, 0, 0))
    scoreboard = evaluate_boxes(generate_trajectory(0), nearby, frames=False)
    assert get_diagnostic(scoreboard, "start_mismatch").tracker == "T (imported)"
    assert not list_errors(scoreboard)
    findings = evaluate_boxes(generate_trajectory(0), nearby, frames=False, task="check")
    assert get_diagnostic(findings, "start_mismatch").sequence == "a" and list_errors(findings)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("x1,y1,x2,y2", "ground_truth_box_format"),
        ("fractions", "invalid_annotations"),
        ("outside", "invalid_annotations"),
    ],
)
def test_ground_truth_in_another_format_is_rejected(evaluate_boxes, name, code):
    ground_truth = FORMATS[name](generate_trajectory(0, 25))
    assert_rejected(evaluate_boxes, ground_truth, ground_truth, name, code)


def test_static_corners_are_detected_by_results_or_frame_size(evaluate_boxes):
    static = np.tile([200.0, 150, 30, 30], (5, 1))
    corners, override = convert_to_corners(static), "dataset.box_format=corners"
    assert_rejected(evaluate_boxes, corners, static, override, frames=False)
    assert_rejected(evaluate_boxes, corners, corners, override, "ground_truth_box_format")


def test_stated_ground_truth_format_is_applied(evaluate_boxes):
    ground_truth = generate_trajectory(0, 25)
    assert evaluate_boxes(convert_to_corners(ground_truth), ground_truth, box_format="corners").totals[
        "aor"
    ] == [1]
    assert evaluate_boxes(
        convert_to_corners(ground_truth), convert_to_corners(ground_truth), box_format="xywh"
    ).totals["aor"] == [1]


@pytest.mark.parametrize(
    "distort",
    [
        lambda boxes: np.vstack([convert_to_corners(boxes)[0], boxes[1:]]),  # as in SiamRPN's results
        lambda boxes: np.vstack([boxes[0], FORMATS["outside"](boxes)[1:]]),
        lambda boxes: np.vstack([boxes[0], np.ones_like(boxes[1:])]),
        lambda boxes: np.vstack([np.zeros(4), boxes[1:]]),
        lambda boxes: np.vstack([boxes[0], np.tile([0, 0, *SIZE], (len(boxes) - 1, 1))]),
    ],
)
def test_inaccurate_tracker_is_scored(evaluate_boxes, distort):
    for seed in range(5):
        ground_truth = generate_trajectory(seed)
        assert list_errors(evaluate_boxes(ground_truth, distort(add_noise(ground_truth)), frames=False)) == []
