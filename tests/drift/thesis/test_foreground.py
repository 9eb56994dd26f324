"""`drift=rpn`: the foreground colour model, and its detector and corrector."""

import cv2
import numpy as np
import pytest

from sotlab.boxes import compute_iou
from sotlab.drift.base import Observation
from sotlab.drift.module import DriftModule
from sotlab.drift.thesis.correctors import ForegroundCorrector
from sotlab.drift.thesis.detectors import ForegroundDetector
from sotlab.drift.thesis.features import ForegroundModel
from sotlab.structures.runs import CORRECTED, DETECTED
from sotlab.trackers.opencv import CSRT
from tests.drift.support import (
    DEGENERATE_BOXES,
    ReplayTracker,
    compute_ious,
    create_test_frame,
    read_first_frames,
    run_tracker,
)

RED, GREEN, GREY = (30, 30, 220), (30, 200, 30), (110, 110, 110)
TARGET_BOX, OTHER_BOX, BACKGROUND_BOX = np.array([[60.0, 80, 40, 40], [140, 80, 40, 40], [100, 130, 40, 40]])


def draw_discs(*discs):
    image = np.full((200, 300, 3), GREY, np.uint8)
    for box, colour in discs:
        cv2.circle(image, (box[:2] + 20).astype(int).tolist(), 18, colour, cv2.FILLED)
    return image


class DiscProposals:
    def propose(self, image):
        """Return the box of every disc in `image`."""
        _, _, stats, _ = cv2.connectedComponentsWithStats((image != GREY).any(axis=2).view(np.uint8))
        return stats[1:, :4].astype(float)


def track_one_frame(second_frame, box):
    module = DriftModule(
        ForegroundDetector(objectness_threshold=1), ForegroundCorrector(proposals=DiscProposals())
    )
    return run_tracker(
        module.wrap(ReplayTracker([box])), [draw_discs((TARGET_BOX, RED)), second_frame], TARGET_BOX
    )[-1]


def test_the_targets_colours_are_foreground_and_the_surrounding_ones_are_not():
    foreground = ForegroundModel(draw_discs((TARGET_BOX, RED)), TARGET_BOX)
    red, grey, green = foreground.compute_probabilities(np.array([[RED, GREY, GREEN]], np.uint8))[0]
    assert red > 0.99 and grey < 0.2 and green == 0


def test_a_lasting_colour_change_is_eventually_accepted():
    foreground, changed, lost_counts = (
        ForegroundModel(draw_discs((TARGET_BOX, RED)), TARGET_BOX),
        draw_discs((TARGET_BOX, GREEN)),
        [],
    )
    for _ in range(50):
        foreground.update(changed, TARGET_BOX)
        lost_counts.append(foreground.lost_frames)
    assert lost_counts[0] == 1 and lost_counts[-1] == 0


def test_the_first_frames_saliency_is_a_half_and_that_of_another_object_is_near_zero():
    detector, first = ForegroundDetector(), Observation(draw_discs((TARGET_BOX, RED)), TARGET_BOX)
    detector.init(first)
    assert detector.compute_saliency(first) == pytest.approx(0.5)
    assert detector.compute_saliency(Observation(draw_discs((TARGET_BOX, GREEN)), TARGET_BOX)) < 0.2


def test_the_proposal_with_the_targets_colours_wins_over_the_nearest():
    estimate = track_one_frame(draw_discs((TARGET_BOX, GREEN), (OTHER_BOX, RED)), TARGET_BOX + 15)
    assert estimate.events == (DETECTED, CORRECTED)
    assert compute_iou(estimate.box, OTHER_BOX) > 0.8


def test_without_a_similar_proposal_there_is_no_correction():
    assert track_one_frame(draw_discs((OTHER_BOX, GREEN)), BACKGROUND_BOX).events == (DETECTED,)


def test_a_box_on_the_target_does_not_jump_to_an_identical_distractor():
    assert track_one_frame(draw_discs((TARGET_BOX, RED), (OTHER_BOX, RED)), TARGET_BOX).events == ()


def test_a_lost_target_is_redetected(create_component, otb):
    frames, ground_truth = read_first_frames(otb.load("DragonBaby"), 113)
    before, after = (
        compute_ious(tracker, frames, ground_truth)
        for tracker in (CSRT(), create_component("drift", "rpn").wrap(CSRT()))
    )
    assert (after == 0).mean() < (before == 0).mean() - 0.1


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_degenerate_boxes_give_finite_estimates_with_siamese_proposals(create_component):
    for first in DEGENERATE_BOXES:
        tracker = create_component("drift", "rpn").wrap(ReplayTracker(DEGENERATE_BOXES))
        estimates = run_tracker(tracker, [create_test_frame("colour")] * (len(DEGENERATE_BOXES) + 1), first)
        assert np.isfinite([estimate.box for estimate in estimates]).all()
