"""Mask statistics, the memory table and camera motion: in PyTorch, in NumPy and by reference."""

import cv2
import numpy as np
import pytest
import torch

from sotlab.boxes import compute_iou, make_centred_boxes
from sotlab.structures.steps import run_steps
from sotlab.trackers import camera
from sotlab.trackers.sam2 import array_operators, masks, tensor_operators
from sotlab.trackers.sam2.memory import PROMPTED_ENTRY, MemoryTable
from tests.inference.support import run_on_tensors


def draw_logits(rng, count):
    """Return `count` coarse maps with random rectangles, which either overlap or are two cells apart."""
    cells = np.full((count, 16, 16), -4, np.float32)
    for plane in cells[1:]:
        for x, y, width, height in rng.integers([0, 0, 1, 1], [16, 16, 6, 6], (rng.integers(1, 9), 4)):
            plane[y : y + height, x : x + width] = 5
    return cells.repeat(2, 1).repeat(2, 2)


def select_masks(xp, coarse, expected_boxes):
    operators = masks.get_operators(xp)
    logits = operators.resize_logits(coarse, 128)
    labels, is_selected, boxes = masks.select_components(xp, logits, expected_boxes)
    return operators.erase_components(logits, labels, is_selected), boxes


def test_tensors_give_the_components_and_boxes_of_opencv():
    rng = np.random.default_rng(0)
    coarse, expected_boxes = draw_logits(rng, 40), rng.uniform(10, 90, (40, 2, 4))
    logits, boxes = select_masks(np, coarse, expected_boxes)
    tensor_logits, tensor_boxes = select_masks(torch, torch.tensor(coarse), torch.tensor(expected_boxes))
    np.testing.assert_array_equal(tensor_boxes, boxes)
    np.testing.assert_allclose(tensor_logits, logits, atol=1e-5)
    assert 5 < (logits == array_operators.BACKGROUND_LOGIT).any((1, 2)).sum() < 35
    assert not boxes[0].any()


@pytest.mark.parametrize("size", [128, 224])
def test_tensors_separate_blobs_that_touch_only_at_the_coarse_scale(size):
    rng = np.random.default_rng(size)
    coarse = np.full((12, size // 4, size // 4), -4, np.float32)
    coarse[:, 3:8, 3:8] = rng.normal(-1, 4, (12, 5, 5))
    coarse[0] = cv2.GaussianBlur(rng.normal(0.05, 1, coarse[0].shape), (0, 0), 3)  # large winding blobs
    logits = array_operators.resize_logits(coarse, size)
    expected, actual = (
        array_operators.label_components(logits),
        tensor_operators.label_components(torch.tensor(logits)),
    )
    for expected_areas, areas in zip(expected[2], actual[2].tolist(), strict=True):
        assert list(filter(None, areas)) == sorted(filter(None, expected_areas), reverse=True)[: len(areas)]


def test_labelling_converges_on_noise_and_on_a_winding_line():
    images = np.random.default_rng(0).random((20, 56, 56)) < 0.45
    images[0] = False
    images[0, ::2] = images[0, 1::4, 0] = images[0, 3::4, -1] = True
    for image, roots in zip(images, tensor_operators._find_roots(torch.tensor(images)).numpy(), strict=True):
        count, labels = cv2.connectedComponents(image.view(np.uint8))
        pairs = set(zip(roots[image.ravel()], labels[image], strict=True))
        assert len(pairs) == len({root for root, _ in pairs}) == count - 1


def test_components_beyond_the_limit_are_dropped():
    coarse = torch.full((1, 32, 32), -4.0)
    coarse[:, 10::3, ::3] = coarse[:, :6, :6] = 5
    logits, boxes = select_masks(torch, coarse, torch.tensor([[[0.0, 0, 24, 24]]]))
    assert boxes.tolist() == [[0, 0, 24, 24]] and not (logits[:, 24:] > 0).any()


@pytest.mark.parametrize("xp", [np, torch])
def test_trimmed_boxes_and_overlaps_match_their_references(xp):
    rng = np.random.default_rng(1)
    images = draw_logits(rng, 20)[1:] > 0
    boxes = masks.compute_trimmed_boxes(xp, xp.asarray(images), xp.float64)
    for image, box in zip(images, np.asarray(boxes), strict=True):
        cdfs = (np.append(0, image.sum(axis).cumsum()) / image.sum() for axis in (0, 1))
        low, high = np.transpose([np.interp([0.005, 0.995], cdf, np.arange(33)) for cdf in cdfs])
        assert box == pytest.approx(make_centred_boxes((low + high) / 2, 1.04 * (high - low)))
    expected = compute_iou(np.asarray(boxes)[:, None], np.asarray(boxes))
    np.testing.assert_allclose(masks.compute_ious(xp, boxes[None], boxes[None])[0], expected)


@pytest.mark.parametrize("anchor_count", [0, 2])
def test_the_table_selects_recent_and_anchor_frames_and_never_overwrites_them(anchor_count):
    rng, table = np.random.default_rng(0), MemoryTable(anchor_count)
    memory_frames, pointer_frames = {PROMPTED_ENTRY: 0}, {PROMPTED_ENTRY: 0}
    stored, anchored = [], []
    for frame in range(1, 300):
        entries, pointer_entries, ages = table.select_entries(frame)
        if rng.random() < 0.8:  # the write precedes the check, as when an operation is repeated
            entry, pointer_entry = table.allocate_entries(frame)
            memory_frames[entry] = pointer_frames[pointer_entry] = frame
        anchors = [anchor for anchor in anchored[:3] if anchor not in stored[:6]][:anchor_count]
        expected = [0, *stored[: 6 - len(anchors)], *anchors, *[0] * 6][:7]
        assert [memory_frames[entry] for entry in entries] == expected
        expected = [0, *stored, *[0] * 15][:16]
        assert [pointer_frames[entry] for entry in pointer_entries] == expected == (frame - ages).tolist()
        if frame in memory_frames.values():
            stored.insert(0, frame)
            if rng.random() < 0.2:
                table.anchor_latest_memory()
                anchored.insert(0, frame)


def test_tensors_give_the_camera_shifts_of_opencv():
    rng = np.random.default_rng(0)
    scenes = [
        cv2.resize(rng.integers(0, 255, (30, 40, 3), np.uint8), size) for size in [(480, 360), (99, 150)]
    ]
    pairs = [(scene, np.roll(scene, shift, (1, 0))) for scene in scenes for shift in [(0, 0), (13, -7)]]
    pairs += [(scenes[0] * 0, scenes[0] * 0)]
    actual, expected = {}, {}

    def estimate_shift(index, results):
        slot = camera.THUMBNAILS.create_slot()
        yield camera.STORE_THUMBNAIL.request(image=pairs[index][0], slot=slot)
        shift, is_reliable = yield camera.ESTIMATE_SHIFT.request(image=pairs[index][1], slot=slot)
        results[index] = shift.tolist() if is_reliable else None

    run_on_tensors(estimate_shift(index, actual) for index in range(len(pairs)))
    for index in range(len(pairs)):
        run_steps(estimate_shift(index, expected))
        assert actual[index] == pytest.approx(expected[index], abs=0.05)
    assert expected[3] == pytest.approx([13, -7], abs=1) and expected[4] is None
