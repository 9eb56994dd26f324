"""`drift=recover` end to end, on NanoTrack's weights and OTB if available, else on stubs."""

import numpy as np
import pytest

from benchmarks.stress import generate_stress_clips
from sotlab.boxes import compute_iou, is_valid_box
from sotlab.datasets.demo import Demo
from sotlab.drift.proposals.siamese import TemplateMatcher
from sotlab.drift.recover import MAX_SEARCH_BUDGET, SEARCHES_PER_FRAME, IdentityDetector, SearchCorrector
from sotlab.structures.runs import CORRECTED, DETECTED
from sotlab.trackers.opencv import CSRT
from sotlab.utils.errors import InputError
from tests.drift.support import (
    DEGENERATE_BOXES,
    ReplayTracker,
    StaticTracker,
    compute_ious,
    create_test_frame,
    read_first_frames,
    run_tracker,
)


@pytest.fixture
def wrap_tracker(create_component):
    """Return a function that wraps a tracker in a new `drift=recover` module."""
    return lambda tracker, **parts: create_component("drift", "recover", **parts).wrap(tracker)


def test_a_lost_target_is_redetected(wrap_tracker, otb):
    frames, ground_truth = read_first_frames(otb.load("Skiing"), 40)
    assert (compute_ious(CSRT(), frames, ground_truth) == 0).mean() > 0.5
    assert (compute_ious(wrap_tracker(CSRT()), frames, ground_truth) == 0).mean() < 0.1


def test_a_correct_track_is_unchanged(wrap_tracker, otb):
    frames, ground_truth = read_first_frames(otb.load("Crossing"), 60)
    estimates = run_tracker(wrap_tracker(ReplayTracker(ground_truth[1:])), frames, ground_truth[0])
    assert np.array_equal([estimate.box for estimate in estimates], ground_truth[1:])
    assert all(
        not estimate.events and not estimate.absent and 0.5 < estimate.confidence <= 1
        for estimate in estimates
    )


@pytest.mark.parametrize("grey", [False, True])
def test_a_target_is_reported_absent_and_redetected_on_its_return(wrap_tracker, otb, grey):
    (frame,), (box,) = read_first_frames(otb.load("Dog"), 1)
    frame = frame[..., [1, 1, 1]].copy() if grey else frame
    x, y, width, height = box.astype(int)
    empty = frame.copy()
    empty[y - 5 : y + 90, x - 20 : x + 70] = frame[-1, 0]
    returned = empty.copy()
    returned[170 : 170 + height, 270 : 270 + width] = frame[y : y + height, x : x + width]
    estimates = run_tracker(
        wrap_tracker(StaticTracker()),
        [frame] * 3 + [empty] * 15 + [returned] * 15,
        box,
    )
    assert all(
        estimate.absent and estimate.events == (DETECTED,) and estimate.confidence < 0.35
        for estimate in estimates[2:17]
    )
    assert not estimates[-1].absent
    assert compute_iou(estimates[-1].box, [270, 170, width, height]) > 0.5


def find_stress_clip(sequence, scenario):
    return next(clip for clip in generate_stress_clips(sequence) if clip.name.endswith(scenario))


def test_nanotrack_redetects_a_small_target_that_left_the_frame(create_component, wrap_tracker, otb):
    clip = find_stress_clip(otb.load("Dog"), "leaving")
    tracker = create_component("tracker", "nanotrack")
    assert (compute_ious(tracker, clip.frames, clip.boxes) == 0).mean() > 0.3
    assert (compute_ious(wrap_tracker(tracker), clip.frames, clip.boxes) == 0).mean() < 0.2


@pytest.mark.parametrize(
    ("name", "scenario"),
    [("Crossing", "twin"), ("Dog", "twin"), ("Man", "twin"), ("Crossing", "team"), ("Dog", "team")],
)
def test_a_continuous_track_does_not_jump_to_a_distractor(wrap_tracker, otb, name, scenario):
    clip = find_stress_clip(otb.load(name), scenario)
    assert compute_ious(wrap_tracker(ReplayTracker(clip.boxes[1:])), clip.frames, clip.boxes).min() > 0.1


def test_a_tracker_is_not_moved_to_the_visible_part_of_an_occluded_target(wrap_tracker):
    frames, ground_truth = read_first_frames(Demo().load("occlusion"), 35)
    estimates = run_tracker(wrap_tracker(ReplayTracker(ground_truth[1:])), frames, ground_truth[0])
    assert not any(CORRECTED in estimate.events for estimate in estimates)


def test_searches_stay_within_the_budget_when_the_target_never_returns(wrap_tracker, otb, monkeypatch):
    windows, find = [], TemplateMatcher.find_matches
    monkeypatch.setattr(
        TemplateMatcher, "find_matches", lambda *arguments: windows.append(1) or find(*arguments)
    )
    (frame,), (box,) = read_first_frames(otb.load("Dog"), 1)
    unrelated_frames, _ = read_first_frames(otb.load("Couple"), 80)
    run_tracker(wrap_tracker(StaticTracker()), [frame, *unrelated_frames], box)
    assert 80 < len(windows) <= MAX_SEARCH_BUDGET + 80 * SEARCHES_PER_FRAME + 1


def test_reinitialisation_resets_the_state(wrap_tracker, otb):
    tracker = wrap_tracker(StaticTracker())
    frames, ground_truth = read_first_frames(otb.load("Skiing"), 12)
    first, second = (
        [(*estimate.box, estimate.confidence) for estimate in run_tracker(tracker, frames, ground_truth[0])]
        for _ in "12"
    )
    assert first == second


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", ["colour", "grey", "blank"])
def test_degenerate_frames_and_boxes_give_valid_estimates(wrap_tracker, kind):
    image = create_test_frame(kind)
    for first in DEGENERATE_BOXES:
        tracker = wrap_tracker(ReplayTracker([*DEGENERATE_BOXES, None]))
        estimates = run_tracker(tracker, [image] * (len(DEGENERATE_BOXES) + 2), first)
        assert all(
            is_valid_box(estimate.box) and 0 <= estimate.confidence <= 1 for estimate in estimates[:-1]
        )


@pytest.mark.parametrize(
    "parts",
    [
        {"detector": "saliency"},
        {"detector": "saliency_objectness"},
        {"detector": "foreground"},
        {"corrector": "grabcut"},
        {"corrector": "rpn", "proposals": "edgeboxes"},
    ],
)
def test_each_part_works_with_the_thesis_parts(wrap_tracker, otb, parts):
    frames, ground_truth = read_first_frames(otb.load("Dog"), 4)
    outside = [-200, -200, *ground_truth[0, 2:]]
    tracker = wrap_tracker(ReplayTracker([ground_truth[1], ground_truth[2], outside]), **parts)
    last = run_tracker(tracker, frames, ground_truth[0])[-1]
    assert DETECTED in last.events
    assert compute_iou(last.box, ground_truth[3]) > 0.5 if "detector" in parts else last.absent


@pytest.mark.parametrize(
    ("part_class", "name", "value"),
    [
        (IdentityDetector, "margin", -1),
        (SearchCorrector, "accept_from", "x"),
        (SearchCorrector, "windows", 1.5),
    ],
)
def test_an_invalid_parameter_is_named(part_class, name, value):
    with pytest.raises(InputError, match=name):
        part_class(**{name: value})


def test_the_command_line_records_corrections_and_compares(workspace, reference_root):
    roots = f"data_root={reference_root / 'data'}", f"weights_root={reference_root / 'weights'}"
    overrides = (
        "dataset=otb",
        "sequences=[Skiing]",
        "tracker=mosse",
        "drift=recover",
        "workers=0",
        "published=false",
    )
    row = workspace.run(*overrides, *roots, "report=false", "uncertainty.rounds=0").read_table("drift")[0]
    assert float(row["fr_after"]) < float(row["fr_before"]) / 2
    assert int(row["corrections"]) > 0 and float(row["detector_recall"]) > 0.4
