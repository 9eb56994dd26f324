"""CUDA graphs, with a stand-in that replays the recorded operators on the recorded CPU tensors."""

import gc
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from sotlab.inference import graphs, tensor_backend
from sotlab.inference.devices import DeviceConfig
from sotlab.inference.graphs import GraphedFunction, HostAccessRecorder
from sotlab.inference.lightning import run_batched_in_lightning
from sotlab.inference.operations import BatchedOperation
from sotlab.inference.slots import SlotTable
from sotlab.worker import cuda_graphs
from tests.inference.support import record_graphs, run_on_tensors


@pytest.fixture
def captured(monkeypatch):
    """The list of captured graphs. Operations on the CPU are padded and captured as on a CUDA device."""
    recorded = record_graphs(monkeypatch, graphs)
    monkeypatch.setattr(tensor_backend, "GRAPH_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(tensor_backend, "_pixel_buffers", {})
    return recorded


def call_repeatedly(function):
    graphed = GraphedFunction(function)
    return [graphed(torch.tensor([float(value)])).item() for value in range(8)]


def test_a_replay_uses_the_new_inputs(captured):
    assert call_repeatedly(lambda values: values.mul_(2)) == list(range(0, 16, 2))
    assert len(captured) == 1 and captured[0].replay_count >= 6


def test_a_function_that_synchronises_is_never_captured(captured):
    assert call_repeatedly(lambda values: values * values.item()) == [value**2 for value in range(8)]
    assert not captured


def test_a_graph_with_a_frozen_value_is_discarded(captured):
    host = {}
    graphed = GraphedFunction(lambda values: values + host["value"])
    for host["value"] in range(8):
        assert graphed(torch.zeros(1)).item() == host["value"]
    assert len(captured) == 1


def test_a_failed_capture_falls_back_to_eager_calls(monkeypatch):
    def fail_capture(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(graphs, "capture_graph", fail_capture)
    assert call_repeatedly(torch.neg) == list(range(0, -8, -1))


@pytest.mark.parametrize(
    ("function", "is_recorded"),
    [
        (lambda values: bool(values[0]), True),
        (lambda values: values[values > 0], True),
        (lambda values: values.nonzero(), True),
        (lambda values: values.to("meta"), True),
        (lambda values: values.sum().to("meta"), True),
        (lambda values: values.diag().inverse(), True),
        (lambda _: torch.tensor([1.0], device="meta"), True),
        (lambda _: torch.ones(3, device="meta")[[0, 2]], True),
        (lambda values: torch.ones(3, device="meta") * values.sum(), False),
        (lambda values: values[values.argmax()[None]], False),
        (lambda values: torch.where(values > 0, values, 0), False),
    ],
)
def test_host_accesses_are_recorded(function, is_recorded):
    with HostAccessRecorder() as recorder:
        function(torch.ones(3))
    assert bool(recorder.operators) == is_recorded


def test_no_graph_outlives_the_predict_loop_whose_teardown_frees_its_workspace(captured):
    operation = BatchedOperation(lambda _, values: (-values,))

    def send_requests():
        for value in range(5):
            assert (yield operation.request(value)) == (-value,)

    for _ in range(2):
        run_batched_in_lightning([send_requests()], DeviceConfig())
    assert [graph.replay_count for graph in captured] == [5, 5]


def test_the_garbage_collector_is_disabled_during_a_capture(monkeypatch):
    for name in ("CUDAGraph", "Stream", "stream", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(cuda_graphs, "_live_graphs", set())
    monkeypatch.setattr(cuda_graphs, "_get_capture_stream", torch.cuda.Stream)
    assert cuda_graphs.capture_graph(gc.isenabled, [])[1] is False and gc.isenabled()


@pytest.mark.parametrize("seed", range(3))
def test_padded_graphs_stay_right_as_frames_grow_and_sequences_start_and_end(captured, seed):
    rng, table, sizes, checked = np.random.default_rng(seed), SlotTable(), set(), []

    def add_pixels(batch, boxes):
        sizes.add(len(batch))
        sums = batch.read("sum") + batch.crop(boxes, 1)[:, 0, 0, 0]
        batch.write("sum", sums)
        return (sums,)

    reset = BatchedOperation(lambda batch, values: batch.write("sum", values), table)
    add, idle = BatchedOperation(add_pixels, table), BatchedOperation(lambda _: None)

    def sum_pixels(index):
        for _ in range(index):
            yield idle.request()
        slot, expected = table.create_slot(), index
        yield reset.request(index, slot=slot)
        for _ in range(rng.integers(10, 30)):
            image = rng.integers(0, 256, (2 + index, 3 + index, 3), np.uint8)
            expected += int(image[1, 2, 0])
            assert (yield add.request((2, 1, 1, 1), image=image, slot=slot)) == (expected,)
        checked.append(index)

    run_on_tensors(map(sum_pixels, range(16)), size=7)
    assert len(checked) == 16 and sizes <= {1, 2, 4, 8} and 8 in sizes
    assert sum(graph.replay_count for graph in captured) > 20
