"""A scripted tracker, and a helper that runs it on frame indices instead of images."""

import numpy as np

from sotlab.datasets.sequence import Sequence
from sotlab.structures.steps import run_steps

BOX, FAR_BOX = [10.0, 10, 20, 20], [200.0, 10, 20, 20]


class ScriptedTracker:
    """A tracker whose images are frame indices, and which misses the target on `failure_frames`."""

    def __init__(self, failure_frames=()):
        self.failure_frames, self.calls = failure_frames, []

    def init(self, image, box):
        self.calls.append(f"init {image}")
        box[:] = 0  # must not modify the ground truth or the run

    def update(self, image):
        self.calls.append(image)
        return FAR_BOX if image in self.failure_frames else BOX


def run_protocol(protocol, tracker, boxes):
    sequence = Sequence("s", np.array(boxes))
    (start,) = protocol.starts(sequence)
    return run_steps(protocol.track(tracker, sequence, start, iter(range(start.frame, len(boxes)))))
