import numpy as np

from sotlab.protocols.reset import Reset
from tests.protocols.scripted import BOX, ScriptedTracker, run_protocol


def test_reset_restarts_five_frames_after_a_failure():
    tracker = ScriptedTracker(failure_frames=[2, 9])
    run = run_protocol(Reset(), tracker, [BOX] * 12)
    assert run.codes.tolist() == [1, -1, 2, 0, 0, 0, 0, 1, -1, 2, 0, 0]
    assert tracker.calls == ["init 0", 1, 2, "init 7", 8, 9]


def test_reset_neither_fails_nor_restarts_without_ground_truth():
    boxes = [BOX if frame not in (1, 7) else [np.nan] * 4 for frame in range(10)]
    run = run_protocol(Reset(), ScriptedTracker(failure_frames=[1, 2]), boxes)
    assert run.codes.tolist() == [1, -1, 2, 0, 0, 0, 0, 0, 1, -1]
