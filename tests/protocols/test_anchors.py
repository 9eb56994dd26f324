import numpy as np
import pytest

import sotlab
from sotlab.datasets.sequence import Sequence
from sotlab.protocols.anchors import Anchors
from sotlab.structures.steps import run_steps
from tests.protocols.scripted import BOX, ScriptedTracker


def get_signed_frames(starts):
    return [-start.frame if start.backward else start.frame for start in starts]


def test_generated_anchors_match_those_of_vot(reference_root):
    dataset = sotlab.create("dataset", "vot", year=2020, root=reference_root / "data/vot_masks")
    for name in set(dataset.names()) - {"fernando"}:  # one of whose anchors VOT moved off an occlusion
        sequence = dataset.load(name)
        generated = Anchors().starts(Sequence(name, sequence.boxes))
        assert get_signed_frames(generated) == get_signed_frames(Anchors().starts(sequence))


def test_generated_anchor_moves_to_a_frame_with_the_target():
    boxes = np.array([BOX] * 160)
    boxes[:3] = boxes[48:60] = boxes[-1] = np.nan
    assert get_signed_frames(Anchors().starts(Sequence("s", boxes))) == [3, 47, -100, -158]
    assert get_signed_frames(Anchors().starts(Sequence("s", boxes[3:4]))) == [0]
    with pytest.raises(sotlab.InputError, match=r"anchor\.value, row 1"):
        Anchors().starts(Sequence("s", boxes, anchors=np.ones(160)))


def test_backward_run_visits_frames_in_descending_order():
    sequence, tracker = Sequence("s", np.array([BOX] * 4)), ScriptedTracker()
    start = Anchors().starts(sequence)[-1]
    run = run_steps(Anchors().track(tracker, sequence, start, iter(start.get_frame_indices(sequence))))
    assert (tracker.calls, list(run.frames)) == (["init 3", 2, 1, 0], [3, 2, 1, 0])
