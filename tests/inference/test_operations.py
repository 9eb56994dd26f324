"""Batched operations: crops, slots, failures and memory, with PyTorch's operators on CPU tensors."""

import gc
from functools import partial

import cv2
import numpy as np
import pytest
import torch

from sotlab.inference.operations import BatchedOperation
from sotlab.inference.slots import SlotTable
from sotlab.structures.steps import Request, run_steps, run_torch_batch, time_steps
from tests.inference.support import run_on_tensors


def run_in_numpy(items):
    for item in items:
        run_steps(item)


def collect_outputs(run_all, requests):
    """Return the output or exception of each of `requests` under the driver `run_all`."""
    outputs = [None] * len(requests)

    def send_request(index):
        try:
            outputs[index] = yield requests[index]
        except Exception as error:
            outputs[index] = error

    run_all(map(send_request, range(len(requests))))
    return outputs


def compute_crops(run_all, function, images, boxes):
    operation = BatchedOperation(lambda *arguments: (function(*arguments),))
    requests = [operation.request(box, image=image) for image, box in zip(images, boxes, strict=True)]
    return np.array([crop for (crop,) in collect_outputs(run_all, requests)], int)


def generate_images(rng, count):
    return [rng.integers(0, 256, (*rng.integers(1, 90, 2), 3), np.uint8) for _ in range(count)]


@pytest.mark.parametrize("run_all", [run_in_numpy, run_on_tensors])
@pytest.mark.parametrize("fill", [None, (9, 130, 250)])
def test_crops_equal_a_resize_of_the_padded_frame(run_all, fill):
    rng, size, padding = np.random.default_rng(0), 31, 200
    images = generate_images(rng, 60)
    corners = [rng.integers(-30, image.shape[1::-1]) for image in images]
    boxes = np.c_[corners, rng.integers(31, 120, (60, 2))]
    boxes[:3], boxes[3:20, :2], boxes[3:20, 2:] = (-5, -5, 62, 62), 0, rng.integers(1, 31, (17, 2))

    def crop_frames(batch, boxes):
        return batch.crop(boxes, size, fill and batch.xp.asarray([fill] * len(batch)))

    mode = cv2.BORDER_REPLICATE if fill is None else cv2.BORDER_CONSTANT
    crops = compute_crops(run_all, crop_frames, images, boxes)
    for image, (left, top, width, height), crop in zip(images, boxes, crops, strict=True):
        padded = cv2.copyMakeBorder(image, *[padding] * 4, mode, value=fill or 0)
        patch = padded[top + padding :, left + padding :][:height, :width]
        np.testing.assert_array_equal(crop, cv2.resize(patch, (size, size)))


def test_crops_of_fractional_boxes_agree_between_backends():
    rng = np.random.default_rng(4)
    images, boxes = generate_images(rng, 20), np.c_[rng.uniform(-5, 1, (20, 2)), rng.uniform(7, 60, (20, 2))]
    expected, actual = (
        compute_crops(run_all, lambda batch, boxes: batch.crop(boxes, 24), images, boxes)
        for run_all in (run_in_numpy, run_on_tensors)
    )
    np.testing.assert_array_equal(actual, expected)


def test_warps_agree_between_backends():
    rng = np.random.default_rng(1)
    images, boxes = (
        generate_images(rng, 30),
        np.c_[rng.uniform(-60, 99, (30, 2)), rng.uniform(0.1, 150, (30, 2))],
    )
    expected, actual = (
        compute_crops(run_all, lambda batch, boxes: batch.warp(boxes, 24), images, boxes)
        for run_all in (run_in_numpy, run_on_tensors)
    )
    assert np.abs(actual - expected).max() <= 1


def test_antialiasing_applies_only_to_boxes_that_shrink():
    image = cv2.GaussianBlur(np.random.default_rng(2).integers(0, 256, (99, 99, 3), np.uint8), (0, 0), 0.7)
    boxes = np.array([[3, 5, 20, 90], [3, 5, 70, 90]])
    expected, actual = (
        compute_crops(run_all, lambda batch, boxes: batch.crop(boxes, 24, antialias=True), [image] * 2, boxes)
        for run_all in (run_in_numpy, run_on_tensors)
    )
    aliased = cv2.resize(image[5:95, 3:73], (24, 24))
    assert (actual[0] == expected[0]).all()
    assert np.abs(actual[1] - expected[1]).mean() < np.abs(aliased - expected[1]).mean() / 4


def test_a_box_that_is_not_finite_does_not_affect_the_other_crops():
    images = generate_images(np.random.default_rng(3), 3)
    boxes = np.array([[np.nan] * 4, [0, 0, 9, 9], [-np.inf, 1e30, np.inf, 0]])
    crop_frames = lambda batch, boxes: batch.crop(boxes, 8)  # noqa: E731
    expected = compute_crops(run_in_numpy, crop_frames, images[1:2], boxes[1:2])
    assert (compute_crops(run_on_tensors, crop_frames, images, boxes)[1] == expected[0]).all()


class Accumulator:
    """Sums each sequence's values in its slot. A negative value raises, after the sums were written."""

    def __init__(self, max_rows=None):
        self.table, self.batch_sizes = SlotTable(), []
        self.reset = BatchedOperation(lambda batch, values: batch.write("sum", values), self.table)
        self.add = BatchedOperation(self.add_values, self.table, max_rows=max_rows)

    def add_values(self, batch, values):
        sums = batch.read("sum") + values
        batch.write("sum", sums)
        if (values < 0).any():
            raise ArithmeticError("negative")
        self.batch_sizes.append(len(batch))
        return (sums,)

    def sum_values(self, values, results):
        slot = self.table.create_slot()
        try:
            yield self.reset.request(0, slot=slot)
            for value in values:
                (total,), _ = yield from time_steps(self.send_value(value, slot))
        except ArithmeticError:
            total = None
        results[values] = total

    def send_value(self, value, slot):
        return (yield self.add.request(value, slot=slot))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("run_all", [run_in_numpy, partial(run_on_tensors, size=5)])
def test_sequences_keep_their_state_through_failures_and_free_their_slots(seed, run_all):
    rng, accumulator, results = np.random.default_rng(seed), Accumulator(), {}
    sequences = [tuple(rng.integers(-3, 40, rng.integers(1, 9)).tolist()) for _ in range(30)]
    gc.disable()  # a slot must not wait for the collection of a cycle
    try:
        run_all(accumulator.sum_values(values, results) for values in sequences)
        assert not any(accumulator.table.is_active) and len(accumulator.table.is_active) <= 5
    finally:
        gc.enable()
    assert results == {values: sum(values) if min(values) >= 0 else None for values in sequences}
    assert None in results.values()


def test_state_follows_a_sequence_between_backends():
    accumulator = Accumulator()
    slot = accumulator.table.create_slot()
    collect_outputs(run_in_numpy, [accumulator.reset.request(1, slot=slot)])
    drivers = run_on_tensors, run_in_numpy
    assert [collect_outputs(run, [accumulator.add.request(2, slot=slot)]) for run in drivers] == [
        [(3,)],
        [(5,)],
    ]


@pytest.mark.parametrize("run_all", [run_in_numpy, run_on_tensors])
@pytest.mark.parametrize("values", [np.ones(2, np.float32), np.ones(1)])
def test_state_cannot_change_its_dtype_or_shape(run_all, values):
    accumulator = Accumulator()
    slot = accumulator.table.create_slot()
    collect_outputs(run_all, [accumulator.reset.request(np.ones(2), slot=slot)])
    (error,) = collect_outputs(run_all, [accumulator.reset.request(values, slot=slot)])
    assert "the state 'sum' has rows of shape (2,)" in str(error)


def test_max_rows_limits_each_call():
    accumulator = Accumulator(max_rows=3)
    run_on_tensors(accumulator.sum_values((value,), {}) for value in range(7))
    assert accumulator.batch_sizes == [3, 3, 1]


def test_a_batch_that_runs_out_of_memory_shrinks_for_good():
    accumulator, results, failed_sizes = Accumulator(), {}, []

    def run_limited(requests):
        if len(requests) > 3 and requests[0].network is accumulator.add:
            failed_sizes.append(len(requests))
            raise torch.OutOfMemoryError
        return run_torch_batch(requests, torch.device("cpu"))

    sequences = [(value, 1, 2) for value in range(6)]
    run_on_tensors((accumulator.sum_values(values, results) for values in sequences), handler=run_limited)
    assert results == {values: sum(values) for values in sequences}
    assert failed_sizes == [6] and accumulator.batch_sizes == [3] * 6


def test_a_sequence_without_memory_for_its_slot_is_postponed(monkeypatch):
    accumulator, results, allocate = Accumulator(), {}, torch.zeros

    def allocate_limited(shape, **options):
        if shape[0] > 4:
            raise torch.OutOfMemoryError
        return allocate(shape, **options)

    monkeypatch.setattr(torch, "zeros", allocate_limited)
    sequences = [(value, *[1] * (value % 3)) for value in range(20)]
    run_on_tensors((accumulator.sum_values(values, results) for values in sequences), size=9)
    assert results == {values: sum(values) for values in sequences} and max(accumulator.batch_sizes) == 4


def test_a_request_that_never_fits_in_memory_fails_alone():
    def negate(values):
        if (values == 2).any():
            raise torch.OutOfMemoryError
        return -values

    outputs = collect_outputs(
        partial(run_on_tensors, size=3), [Request(negate, (value,)) for value in range(6)]
    )
    assert isinstance(outputs.pop(2), torch.OutOfMemoryError) and outputs == [0, -1, -3, -4, -5]


def test_sequences_that_are_out_of_phase_merge_into_one_batch():
    sizes = []
    first, second = (BatchedOperation(lambda batch: sizes.append(len(batch))) for _ in range(2))

    def alternate(operations):
        for operation in operations:
            yield operation.request()

    run_on_tensors(alternate([second] * (index % 2) + [first, second] * 3) for index in range(5))
    assert sum(sizes) == 32 and sizes[-4:-2] == [5, 5]


def test_a_small_group_does_not_starve():
    calls = []
    common, rare = (BatchedOperation(lambda _, name=name: calls.append(name)) for name in ("common", "rare"))

    def repeat_request(operation, count):
        for _ in range(count):
            yield operation.request()

    run_on_tensors([repeat_request(common, 20), repeat_request(common, 20), repeat_request(rare, 1)])
    assert calls.index("rare") <= 5


def test_mixed_precision_applies_only_to_the_network():
    dtypes = []

    def multiply(values):
        product = values @ values
        dtypes.append(product.dtype)
        return product

    operation = BatchedOperation(lambda batch, values: (multiply(batch.run(multiply, values)),))
    with torch.autocast("cpu", torch.bfloat16):
        collect_outputs(run_on_tensors, [operation.request(np.eye(2, dtype=np.float32))])
    assert dtypes == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("function", [lambda _, values: values, lambda _, values: (values.sum(),)])
def test_an_output_that_is_no_tuple_of_batches_is_rejected(function):
    (error,) = collect_outputs(run_on_tensors, [BatchedOperation(function).request(np.ones(1))])
    assert isinstance(error, TypeError)
