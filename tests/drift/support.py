"""Scripted trackers, and helpers that run them."""

import numpy as np

from sotlab.boxes import compute_iou, is_valid_box

DEGENERATE_BOXES = [
    (30, 30, 2, 3),
    (30.2, 30.2, 0.1, 0.1),
    (500, 500, 20, 20),
    (-70, 10, 10, 10),
    (-10, -10, 20, 20),
    (0, 0, 96, 72),
    (-1e9, -1e9, 3e9, 3e9),
    (5, 40, 80, 1),
]


class ReplayTracker:
    """Returns the given `boxes` in order."""

    def __init__(self, boxes):
        self.boxes = iter(boxes)

    def init(self, image, box):
        pass

    def update(self, image):
        return next(self.boxes)

    def move(self, box):
        pass


class StaticTracker:
    """Returns its initial box until `move` is called."""

    def init(self, image, box):
        self.move(box)

    def update(self, image):
        return self.box

    def move(self, box):
        self.box = box


def read_first_frames(sequence, count):
    return list(sequence.frames.read(range(count))), sequence.boxes[:count]


def run_tracker(tracker, frames, box):
    tracker.init(frames[0], box)
    return [tracker.update(frame) for frame in frames[1:]]


def compute_ious(tracker, frames, ground_truth):
    boxes = [estimate.box for estimate in run_tracker(tracker, frames, ground_truth[0])]
    return compute_iou(boxes, ground_truth[1:])[is_valid_box(ground_truth[1:])]


def create_test_frame(kind):
    image = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    return {"colour": image, "grey": image[..., [0, 0, 0]].copy(), "blank": image * 0}[kind]
