"""`DriftModule` with stub detectors and correctors."""

import numpy as np

from sotlab.drift.base import Correction, Corrector, Detector, Verdict
from sotlab.drift.module import DriftModule
from sotlab.structures.runs import CORRECTED, DETECTED

IMAGE = np.zeros((20, 20, 3), np.uint8)
INITIAL_BOX, TRACKER_BOX, CORRECTED_BOX = [1, 1, 4, 4], [2, 2, 4, 4], [9, 9, 5, 5]


class ConstantTracker:
    def __init__(self, output=(TRACKER_BOX, 0.3)):
        self.output, self.initial_boxes = output, []

    def init(self, image, box):
        self.initial_boxes.append(box.tolist())

    def update(self, image):
        image[:] = 255
        return self.output


class MovableTracker(ConstantTracker):
    def move(self, box):
        self.moved_to = box.tolist()


class ConstantDetector(Detector):
    def __init__(self, verdict):
        self.verdict = verdict

    def check(self, seen):
        self.seen = seen
        return self.verdict

    def accept(self, final, verdict, corrected):
        self.accepted = final.box.tolist(), corrected


class ConstantCorrector(Corrector):
    def __init__(self, box):
        self.box = box

    def correct(self, seen):
        return self.box and Correction(np.array(self.box, float), 0.9)


def track_one_frame(tracker, verdict, correction=CORRECTED_BOX):
    detector = ConstantDetector(verdict)
    wrapped = DriftModule(detector, ConstantCorrector(correction)).wrap(tracker)
    wrapped.init(IMAGE, INITIAL_BOX)
    return wrapped.update(IMAGE), detector


def test_without_drift_the_trackers_estimate_is_unchanged():
    estimate, detector = track_one_frame(ConstantTracker(), Verdict(False))
    assert (estimate.box.tolist(), estimate.confidence, estimate.events) == (TRACKER_BOX, 0.3, ())
    assert detector.accepted == (TRACKER_BOX, False)


def test_a_correction_records_the_replaced_box_and_clears_absence():
    estimate, detector = track_one_frame(ConstantTracker(), Verdict(True, 0.1, absent=True))
    assert (estimate.box.tolist(), estimate.confidence, estimate.absent) == (CORRECTED_BOX, 0.9, False)
    assert (estimate.events, estimate.replaced.tolist()) == ((DETECTED, CORRECTED), TRACKER_BOX)
    assert detector.accepted == (CORRECTED_BOX, True)


def test_without_a_correction_the_trackers_box_is_kept():
    estimate, _ = track_one_frame(ConstantTracker(), Verdict(True, 0.1, absent=True), correction=None)
    assert (estimate.box.tolist(), estimate.confidence, estimate.absent) == (TRACKER_BOX, 0.1, True)
    assert (estimate.events, estimate.replaced) == ((DETECTED,), None)


def test_a_tracker_is_reinitialised_only_if_it_lacks_move():
    immovable, movable = ConstantTracker(), MovableTracker()
    track_one_frame(immovable, Verdict(True))
    track_one_frame(movable, Verdict(True))
    assert immovable.initial_boxes == [INITIAL_BOX, CORRECTED_BOX]
    assert (movable.initial_boxes, movable.moved_to) == ([INITIAL_BOX], CORRECTED_BOX)


def test_the_parts_receive_an_unmodified_frame_and_the_last_box_when_the_tracker_returns_none():
    estimate, detector = track_one_frame(ConstantTracker(output=None), Verdict(False))
    assert estimate.absent and estimate.box is None
    assert detector.seen.box.tolist() == INITIAL_BOX
    assert not detector.seen.image.any()


def test_a_refined_box_is_reported_and_the_tracker_is_not_moved():
    tracker = ConstantTracker()
    estimate, detector = track_one_frame(tracker, Verdict(False, refined=np.array(CORRECTED_BOX, float)))
    assert estimate.box.tolist() == CORRECTED_BOX
    assert estimate.events == ()
    assert tracker.initial_boxes == [INITIAL_BOX]
    assert detector.accepted == (CORRECTED_BOX, False)


def test_a_trackers_mask_is_not_refined():
    mask = np.zeros((20, 20), bool)
    mask[2:6, 2:6] = True
    estimate, _ = track_one_frame(
        ConstantTracker(output=mask), Verdict(False, refined=np.array(CORRECTED_BOX, float))
    )
    assert estimate.box.tolist() == TRACKER_BOX and estimate.region is not None
