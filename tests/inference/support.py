"""Runs the device path of batched operations without a GPU."""

from contextlib import closing
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves

from sotlab.inference import tensor_backend
from sotlab.inference.batching import RequestBatch
from sotlab.inference.graphs import HostAccessRecorder
from sotlab.structures import tensors
from sotlab.structures.steps import run_torch_batch


class RecordedGraph(HostAccessRecorder):
    """Like a CUDA graph, a replay runs no Python code of the function and uses the same memory."""

    def __init__(self):
        super().__init__()
        self.calls, self.replay_count = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        for func, args, kwargs, result in self.calls:
            for static, value in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if static is not None:  # an assertion has no result
                    static.copy_(value)


def record_graphs(monkeypatch, module):
    """Make `module` capture each graph as a `RecordedGraph`, and return the list of them."""
    recorded = []

    def capture_graph(function, inputs):
        with RecordedGraph() as graph:
            outputs = function(*inputs)
        recorded.append(graph)
        return graph, outputs

    monkeypatch.setattr(module, "capture_graph", capture_graph)
    return recorded


def run_on_tensors(items, size=64, handler=None):
    """Run the generators `items` in batches of CPU tensors, with the crops that a GPU uses."""
    handler = handler or partial(run_torch_batch, device=torch.device("cpu"))
    with patch.object(tensor_backend, "OPENCV_DEVICE_TYPES", ()), closing(RequestBatch(items, size)) as batch:
        batch.advance({})
        while batch.pending:
            batch.advance(batch.execute_requests(handler))


class OperatorCounter(HostAccessRecorder):
    """Counts the dispatched operators. `operators` lists those that would synchronise a device."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return super().__torch_dispatch__(func, types, args, kwargs)


def measure_calls(items):
    """Run `items` on tensors. Return the rows, operators and host synchronisations of each call.

    Frames count as uploaded ahead, as in a worker.
    """
    calls, device = [], torch.device("cpu")

    def run_counted(requests):
        images = [request.image for request in requests if getattr(request, "image", None) is not None]
        copies = {id(image): (image, torch.tensor(image).flatten()) for image in images}
        with (
            patch.dict("sotlab.inference.frames._device_copies", copies),
            patch.object(tensors, "download_rows", wraps=tensors.download_rows) as download,
            OperatorCounter() as counter,
        ):
            outputs = run_torch_batch(requests, device)
        calls.append((len(requests), counter.count, len(counter.operators) + download.call_count))
        return outputs

    run_on_tensors(items, handler=run_counted)
    return calls
