"""`drift=segment`: its schedule on a stub of SAM 2, and the whole module on the real one."""

import numpy as np
import pytest

from sotlab.boxes import compute_iou, is_valid_box
from sotlab.drift import segment
from sotlab.drift.module import DriftModule
from sotlab.drift.segment import MaskCorrector, MaskDetector
from sotlab.structures.runs import CORRECTED, DETECTED
from sotlab.structures.steps import to_steps
from sotlab.structures.tracker import Estimate
from sotlab.trackers.opencv import CSRT
from tests.drift.support import (
    DEGENERATE_BOXES,
    ReplayTracker,
    StaticTracker,
    compute_ious,
    create_test_frame,
    read_first_frames,
    run_tracker,
)

TRAJECTORY = np.array([10.0, 10, 20, 20]) + np.outer(np.arange(200), [1, 0, 0, 0])
FRAMES = [np.full((60, 260, 3), frame, np.uint8) for frame in range(200)]


class StubSam2:
    """Returns `mask_boxes`, with NaN for an absent target. Its auxiliary box is always on `TRAJECTORY`."""

    window_count, relative_log_odds = 0, 1.0

    def __init__(self, mask_boxes):
        self.mask_boxes, self.keyframes = mask_boxes, []

    def init_steps(self, image, start):
        return to_steps(None)

    def track_auxiliary(self, image):
        return to_steps(TRAJECTORY[image[0, 0, 0]])

    def skip_frame(self, image, box, auxiliary_box):
        return to_steps(None)

    def update_steps(self, image, hint):
        frame = image[0, 0, 0]
        self.window_count, self.auxiliary_box = self.window_count + 1, TRAJECTORY[frame]
        self.keyframes.append(int(frame))
        return to_steps(
            Estimate(self.mask_boxes[frame], 0.9, absent=not is_valid_box(self.mask_boxes[frame]))
        )


@pytest.fixture
def run_with_stub(monkeypatch):
    def run(tracker_boxes, mask_boxes=TRAJECTORY, **parameters):
        sam2 = StubSam2(mask_boxes)
        monkeypatch.setattr("sotlab.drift.segment.Sam2", lambda **_: sam2)
        module = DriftModule(MaskDetector(**parameters), MaskCorrector())
        return run_tracker(
            module.wrap(ReplayTracker(tracker_boxes[1:])), FRAMES[: len(tracker_boxes)], TRAJECTORY[0]
        ), sam2

    return run


@pytest.mark.parametrize("gap", [3, 4, 7])
def test_keyframes_are_gap_frames_apart_while_the_boxes_agree(run_with_stub, gap):
    estimates, sam2 = run_with_stub(TRAJECTORY[:30], gap=gap)
    assert sam2.keyframes == list(range(1, 30, gap))
    np.testing.assert_allclose([estimate.box for estimate in estimates], TRAJECTORY[1:30])
    assert not any(estimate.events for estimate in estimates)


def test_a_loose_box_is_refined_between_keyframes_without_a_correction(run_with_stub):
    loose = TRAJECTORY[:30] + np.array([-3, -3, 6, 6])
    estimates, _ = run_with_stub(loose)
    assert (
        compute_iou([estimate.box for estimate in estimates], TRAJECTORY[1:30]).min()
        > compute_iou(loose[0], TRAJECTORY[0]) + 0.2
    )
    assert not any(estimate.events for estimate in estimates)


def test_a_tracker_that_jumps_away_is_corrected_on_that_frame(run_with_stub):
    tracker_boxes = TRAJECTORY[:8].copy()
    tracker_boxes[7, 0] += 60
    estimates, sam2 = run_with_stub(tracker_boxes)
    assert sam2.keyframes == [1, 5, 7]
    assert estimates[-1].events == (DETECTED, CORRECTED)
    assert estimates[-1].box.tolist() == TRAJECTORY[7].tolist()
    assert estimates[-1].replaced.tolist() == tracker_boxes[7].tolist()


def test_a_mask_that_leaks_from_a_part_to_the_whole_is_not_followed(run_with_stub):
    estimates, _ = run_with_stub(TRAJECTORY[:6], mask_boxes=TRAJECTORY + np.array([-5, -5, 10, 20]))
    np.testing.assert_allclose([estimate.box for estimate in estimates], TRAJECTORY[1:6])


def test_an_absent_target_keeps_the_trackers_box_and_respects_the_window_budget(run_with_stub):
    estimates, sam2 = run_with_stub(TRAJECTORY, mask_boxes=TRAJECTORY * np.nan, looks=0.1)
    assert all(estimate.absent and estimate.events == (DETECTED,) for estimate in estimates)
    np.testing.assert_array_equal([estimate.box for estimate in estimates], TRAJECTORY[1:])
    assert 20 < sam2.window_count <= segment.INITIAL_BUDGET + 0.1 * len(TRAJECTORY)


@pytest.mark.usefixtures("sam2_directory")
class TestOnSam2:
    def test_a_lost_target_is_redetected(self, create_component, otb):
        frames, ground_truth = read_first_frames(otb.load("Skiing"), 30)
        assert compute_ious(CSRT(), frames, ground_truth).mean() < 0.3
        assert (
            compute_ious(create_component("drift", "segment").wrap(CSRT()), frames, ground_truth).mean()
            > 0.45
        )

    @pytest.mark.parametrize("parts", [{"detector": "identity"}, {"corrector": "search"}])
    def test_each_part_works_with_those_of_recover(self, create_component, otb, parts):
        frames, ground_truth = read_first_frames(otb.load("Dog"), 4)
        tracker = create_component("drift", "segment", **parts).wrap(
            ReplayTracker([ground_truth[1], ground_truth[2], [280, 10, 50, 50]])
        )
        last = run_tracker(tracker, frames, ground_truth[0])[-1]
        assert CORRECTED in last.events and compute_iou(last.box, ground_truth[3]) > 0.5

    def test_reinitialisation_resets_the_state(self, create_component, otb):
        tracker, (frames, ground_truth) = (
            create_component("drift", "segment").wrap(StaticTracker()),
            read_first_frames(otb.load("Skiing"), 6),
        )
        np.testing.assert_array_equal(
            compute_ious(tracker, frames, ground_truth), compute_ious(tracker, frames, ground_truth)
        )

    @pytest.mark.parametrize("parts", [{}, {"detector": "saliency"}])
    def test_degenerate_boxes_give_valid_estimates(self, create_component, parts):
        tracker = create_component("drift", "segment", **parts).wrap(ReplayTracker(DEGENERATE_BOXES))
        estimates = run_tracker(
            tracker, [create_test_frame("colour")] * (len(DEGENERATE_BOXES) + 1), [24, 24, 32, 24]
        )
        assert all(is_valid_box(estimate.box) for estimate in estimates)
