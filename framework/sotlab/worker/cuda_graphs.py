"""Capturing a function's kernels as a CUDA graph. PyTorch is imported lazily."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any
from weakref import WeakSet

from sotlab.utils.processes import disable_garbage_collection

# They share one memory pool, which exists only as long as one of them does.
_live_graphs: WeakSet[Any] = WeakSet()


def capture_graph(function: Callable[..., Any], inputs: list[Any]) -> tuple[Any, Any]:
    """Return the CUDA graph of `function` on `inputs`, and the outputs that each replay overwrites."""
    import torch

    graph, other = torch.cuda.CUDAGraph(), next(iter(_live_graphs), None)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # `torch.cuda.graph` would also free the pinned memory of the frames
    # A collection could destroy another graph, which would invalidate the capture.
    with disable_garbage_collection(), torch.cuda.stream(_get_capture_stream()):
        # Other threads upload frames meanwhile, which the default error mode forbids.
        graph.capture_begin(None if other is None else other.pool(), capture_error_mode="thread_local")
        try:
            outputs = function(*inputs)
        finally:
            graph.capture_end()
    _live_graphs.add(graph)
    return graph, outputs


@lru_cache(maxsize=None)
def _get_capture_stream() -> Any:
    import torch

    return torch.cuda.Stream()
