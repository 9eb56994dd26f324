"""Search windows, mask candidates and the motion model, which need no network."""

from itertools import islice

import cv2
import numpy as np
import pytest

from sotlab.boxes import get_centres
from sotlab.structures.steps import run_steps
from sotlab.trackers.motion import MotionModel
from sotlab.trackers.sam2.candidates import extract_candidate
from sotlab.trackers.sam2.search import WindowSampler
from sotlab.trackers.sam2.segmenter import PromptPrediction
from sotlab.trackers.sam2.tracker import Sam2
from sotlab.trackers.sam2.window import SearchWindow
from sotlab.utils.errors import InputError


def get_slices(window):
    left, top, width, height = window.box.astype(int)
    return np.s_[top : top + height, left : left + width]


@pytest.mark.parametrize("seed", range(20))
def test_windows_stay_in_the_frame_contain_the_target_and_map_back(seed):
    rng = np.random.default_rng(seed)
    image = np.zeros((*rng.integers(40, 700, 2), 3), np.uint8)
    frame_size = np.array(image.shape[1::-1])
    size = rng.uniform(0.05, 1, 2) * frame_size
    box = np.concatenate([rng.uniform(0, frame_size - size), size])
    window = WindowSampler(3.3, 224).create_window(image, box)
    assert image[get_slices(window)].shape[1::-1] == tuple(window.box[2:])
    low, high = window.map_points_to_input(np.array([box[:2], box[:2] + size]))
    assert low.min() >= 0 and high.max() <= 224
    assert window.map_boxes_to_frame(np.concatenate([low, high - low])) == pytest.approx(box)


def test_a_mask_in_the_frame_is_that_of_resizing_the_whole_window():
    rng = np.random.default_rng(0)
    for _ in range(60):
        window = SearchWindow(*rng.integers(0, 9, 2), *rng.integers(1, 200, 2), 64)
        logits = cv2.resize(rng.normal(-1, 1, (4, 4)).astype(np.float32), (32, 32))
        expected = np.zeros((210, 210), bool)
        expected[get_slices(window)] = cv2.resize(logits, window.box[2:].astype(int).tolist()) > 0
        np.testing.assert_array_equal(window.map_mask_to_frame(logits).pixels(expected.shape), expected)


def test_a_scan_begins_nearby_and_covers_the_frame():
    image, is_covered = np.zeros((720, 1280, 3), np.uint8), np.zeros((720, 1280), bool)
    windows = list(islice(WindowSampler(3.3, 224).scan_frame(image, np.array([1200.0, 20, 30, 30])), 45))
    for window in windows:
        is_covered[get_slices(window)] = True
    assert is_covered.all()
    assert windows[0].box[0] + windows[0].box[2] == 1280
    assert windows[0].box[1] == 0


def test_a_distant_component_is_dropped_and_the_halves_of_an_occluded_target_are_kept():
    logits = np.full((4, 64, 64), -8, np.float32)
    logits[:, 10:20, 10:14] = logits[:, 10:20, 16:20] = logits[:, 40:60, 40:60] = 8
    window = SearchWindow.from_frame(np.zeros((64, 64, 3)), 64)
    prediction = PromptPrediction(window, None, logits, None, None, None)
    candidate = extract_candidate(prediction, 1, np.array([10.0, 10, 10, 10]))
    assert candidate.box.tolist() == [10, 10, 10, 10] and (candidate.logits > 0).sum() == 80


def test_abrupt_camera_motion_adds_a_predicted_box_and_a_steady_pan_does_not():
    scene = cv2.resize(np.random.default_rng(0).integers(0, 255, (30, 40, 3), np.uint8), (480, 360))
    box = np.array([200.0, 150, 20, 20])
    motion = MotionModel(box)
    run_steps(motion.init_steps(scene))
    last, predicted = run_steps(motion.predict(np.roll(scene, 30, axis=1)))
    assert last.tolist() == box.tolist() and get_centres(predicted) == pytest.approx([240, 160], abs=3)
    for frame in range(2, 8):
        motion.update(box, was_lost=False)
        boxes = run_steps(motion.predict(np.roll(scene, 30 * frame, axis=1)))
    assert len(boxes) == 1


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("sotlab.trackers.sam2.segmenter.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"\[sam2\]"):
        Sam2.weight_files()
