"""The device path of both trackers, on CPU tensors."""

from functools import partial

import numpy as np
import pytest
import torch

from sotlab.boxes import compute_iou
from sotlab.inference.slots import SlotTable
from sotlab.structures.steps import run_steps
from sotlab.structures.tracker import init_tracker, update_tracker
from sotlab.trackers.sam2.tracker import Sam2, Sam2Full
from tests.inference.support import measure_calls, run_on_tensors
from tests.trackers.sam2.test_tracker import get_ball_box, render_frame

pytestmark = pytest.mark.usefixtures("sam2_directory")


def track_ball(tracker, estimates, frame_count=1, top=60, height=360):
    yield from init_tracker(tracker, render_frame((60, top))[:height], get_ball_box(60, top))
    for frame in range(1, frame_count + 1):
        estimates.append((yield from update_tracker(tracker, render_frame((60 + 4 * frame, top))[:height])))


def test_a_batch_of_tensors_gives_the_results_of_numpy(nanotrack_root):
    create_tracker = partial(Sam2, weights_root=nanotrack_root, int8=False)
    scenes, batched = [(3, 60, 360), (2, 150, 250)], [[], []]
    run_on_tensors(
        track_ball(create_tracker(), rows, *scene) for rows, scene in zip(batched, scenes, strict=True)
    )
    for scene, estimates in zip(scenes, batched, strict=True):
        run_steps(track_ball(create_tracker(), references := [], *scene))
        for actual, expected in zip(estimates, references, strict=True):
            assert actual.box == pytest.approx(expected.box, abs=0.05)
            assert actual.confidence == pytest.approx(expected.confidence, abs=1e-3)
            assert compute_iou(actual.region.box, expected.region.box) > 0.97


@pytest.mark.parametrize(("name", "synchronisations"), [("sam2", [1, 1, 1, 0]), ("sam2_full", [1])])
def test_operators_and_synchronisations_do_not_grow_with_the_batch(random_nanotrack, name, synchronisations):
    def measure_frame(batch_size):
        create_tracker = {
            "sam2": partial(Sam2, weights_root=random_nanotrack, int8=False),
            "sam2_full": Sam2Full,
        }
        items = [track_ball(create_tracker[name](size=128), [], 2) for _ in range(batch_size)]
        return np.array(measure_calls(items)[-len(synchronisations) :]).T.tolist()

    (small_rows, *small_counts), (large_rows, *large_counts) = measure_frame(2), measure_frame(3)
    assert set(small_rows) == {2} and set(large_rows) == {3}
    assert small_counts == large_counts
    assert large_counts[1] == synchronisations


def test_a_memory_bank_that_cannot_grow_postpones_a_sequence(monkeypatch):
    allocate_array, failures = SlotTable._allocate_array, []

    def allocate_one_row(table, name, *arguments):
        if table._capacity > 1 and name == "memories 2":
            failures.append(name)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return allocate_array(table, name, *arguments)

    def compute_confidences():
        results = {60: [], 150: []}
        run_on_tensors(track_ball(Sam2Full(size=128), rows, top=top) for top, rows in results.items())
        return [estimate.confidence for (estimate,) in results.values()]

    expected = compute_confidences()
    monkeypatch.setattr(Sam2Full(size=128).create_segmenter().operations.table, "arrays", {})
    monkeypatch.setattr(SlotTable, "_allocate_array", allocate_one_row)
    assert compute_confidences() == pytest.approx(expected, rel=1e-3)
    assert failures
