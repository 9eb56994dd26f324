"""Capturing a network that was not written for it as a CUDA graph, which replays without Python's cost."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sotlab.worker.cuda_graphs import capture_graph

if TYPE_CHECKING:
    TensorFunction = Callable[[list[Tensor]], list[Tensor]]


class SynchronizationRemover(TorchDispatchMode):
    """Removes the two host synchronisations that trackers' networks commonly have, which no graph can hold.

    The first call under it records each constant that is copied from the host, and the number of elements
    that each mask selects. A call after `rewind` uses those.
    """

    def __init__(self) -> None:
        super().__init__()
        self._records: list[Any] = []
        self._replay: Iterator[Any] | None = None

    def rewind(self) -> SynchronizationRemover:
        """Prepare for a repetition of the recorded call, and return this mode."""
        self._replay = iter(self._records)
        return self

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten._to_copy.default and _is_upload(args[0], kwargs.get("device")):
            return self._record_or_replay(lambda: operator(*args, **kwargs)).clone()
        if operator is torch.ops.aten.index.Tensor:
            return operator(args[0], [part for index in args[1] for part in self._expand_mask(index)])
        return operator(*args, **kwargs)

    def _expand_mask(self, index: Tensor | None) -> list[Any]:
        """Return the integer indices that are equivalent to a boolean `index`, or else `index` itself."""
        if index is None or index.dtype != torch.bool:
            return [index]
        count = self._record_or_replay(lambda: int(index.sum()))
        torch._assert_async(index.sum() == count)
        return list(torch.nonzero_static(index, size=count, fill_value=0).unbind(1))

    def _record_or_replay(self, compute: Callable[[], Any]) -> Any:
        if self._replay is None:
            self._records.append(compute())
            return self._records[-1]
        if (record := next(self._replay, None)) is None:
            raise RuntimeError("a repeated call runs other operators")
        return record


class CapturedFunction:
    """A graph of `function` for inputs like `inputs`. Raises `RuntimeError` unless it is right on `probe`."""

    def __init__(self, function: TensorFunction, inputs: list[Tensor], probe: list[Tensor]) -> None:
        self._inputs, self._function = inputs, function
        self._mode = SynchronizationRemover()  # it owns the constants that the graph reads
        with self._mode:
            function(inputs)
        with _forbid_synchronization():  # in a capture, one could leave the allocator unusable
            self._repeat_call(*inputs)
        self._graph, self._outputs = capture_graph(self._repeat_call, inputs)
        if not all(map(_is_equal, self(probe), function(probe))):
            raise RuntimeError("the graph's outputs differ from the network's")

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        for target, source in zip(self._inputs, inputs):
            target.copy_(source)
        self._graph.replay()
        return [output.clone() for output in self._outputs]  # any graph's next replay overwrites them

    def _repeat_call(self, *inputs: Tensor) -> list[Tensor]:
        with self._mode.rewind():
            return self._function(list(inputs))


def _is_upload(source: Tensor, device: torch.device | None) -> bool:
    return source.device.type == "cpu" and device is not None and device.type != "cpu"


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first.float(), second.float(), rtol=1e-4, atol=1e-6, equal_nan=True)


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the mode announces that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
