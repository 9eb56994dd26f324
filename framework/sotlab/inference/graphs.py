"""Replay of a function's kernels as a CUDA graph, which removes the host's cost for each operator."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sotlab.utils.clock import pause_timer
from sotlab.worker.cuda_graphs import capture_graph

EAGER_CALL_COUNT = 2  # before the capture, so that a function that is rarely called is never captured
CHECKED_CALL_COUNT = 2  # the second has other inputs than the capture, so it exposes a frozen value
TOLERANCE = 1e-3  # relative and absolute; the order of atomic additions varies between calls
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
SYNCHRONIZING_OPERATORS = ("aten::_linalg_check_errors", "aten::_linalg_eigh", "aten::_linalg_svd")
INDEXING_OPERATORS = ("aten::index.Tensor", "aten::index_put", "aten::index_put_")
COPYING_OPERATORS = ("aten::_to_copy", "aten::copy_", *INDEXING_OPERATORS)

logger = logging.getLogger(__name__)


class GraphedFunction:
    """Calls `function` on CUDA tensors of fixed shapes: eagerly at first, and then as a graph.

    `function` may be called more than once for each call, so it must be idempotent. It stays eager if it
    synchronises with the host, if the capture fails, if a replay differs from it, or unless `is_enabled`.
    The outputs are valid until the next call of any graph.
    """

    def __init__(self, function: Callable[..., Any], *, is_enabled: bool = True) -> None:
        self._function, self._is_enabled = function, is_enabled
        self._call_count = 0
        self._graph: Any = None
        self._inputs: list[Tensor] = []
        self._outputs: Any = None

    def __call__(self, *inputs: Tensor) -> Any:
        if self._call_count == 0:
            with pause_timer():  # cuDNN selects its kernels, and lazy state is allocated
                self._function(*_clone_tensors(inputs))
        elif self._is_enabled and 0 <= self._call_count - EAGER_CALL_COUNT < CHECKED_CALL_COUNT:
            with pause_timer():
                if (reason := self._check_graph(inputs)) is not None:
                    _warn_eager_step(reason)
                    self._is_enabled, self._graph, self._inputs, self._outputs = False, None, [], None
        self._call_count += 1
        return self._function(*inputs) if self._graph is None else self._replay_graph(inputs)

    def _check_graph(self, inputs: tuple[Tensor, ...]) -> str | None:
        """Capture the graph if there is none. Return why it cannot replace the function, or None."""
        with HostAccessRecorder() as recorder:
            expected = _clone_tensors(self._function(*_clone_tensors(inputs)))
        if recorder.operators:  # it would abort the capture, which can leave the allocator unusable
            return f"{recorder.operators[0]} synchronises with the host"
        if self._graph is None:
            self._inputs = _clone_tensors(list(inputs))
            try:
                self._graph, self._outputs = capture_graph(self._function, self._inputs)
            except RuntimeError as error:
                return f"the capture failed: {error}"
        pairs = zip(tree_leaves(self._replay_graph(inputs)), tree_leaves(expected), strict=True)
        is_equal = all(
            torch.allclose(*pair, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True) for pair in pairs
        )
        return None if is_equal else f"its replay differs from the eager result by more than {TOLERANCE}"

    def _replay_graph(self, inputs: tuple[Tensor, ...]) -> Any:
        for static, tensor in zip(self._inputs, inputs, strict=True):
            static.copy_(tensor)
        self._graph.replay()
        return self._outputs


@cache  # each batch size has the same reason
def _warn_eager_step(reason: str) -> None:
    logger.warning("A step runs without a CUDA graph, and so more slowly: %s", reason)


def _clone_tensors(tree: Any) -> Any:
    """Copy the tensors in `tree`, since a function may modify its inputs and return views of its state."""
    return tree_map_only(Tensor, Tensor.clone, tree)


class HostAccessRecorder(TorchDispatchMode):
    """Lists in `operators` those that read a device's values on the host, or copy between the two."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[str] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _is_host_access(func, args, tree_leaves((args, kwargs, result))):
            self.operators.append(func.name())
        return result


def _is_host_access(operator: Any, args: Any, leaves: list[Any]) -> bool:
    """Return whether `operator` with `args` accesses the host. `leaves` are all its inputs and outputs."""
    name = operator.name()
    if name in INDEXING_OPERATORS:  # only a mask makes the number of elements depend on data
        if any(index is not None and index.dtype == torch.bool for index in args[1]):
            return True
    elif (
        name == "aten::lift_fresh"
    ):  # `torch.tensor` and list indices are uploaded before they are dispatched
        return not args[0].is_cpu
    elif name in SYNCHRONIZING_OPERATORS or not SYNCHRONIZING_TAGS.isdisjoint(operator.tags):
        return True
    # Other operators than these pass a scalar on the host as an argument of their kernel.
    copies_scalars = name in COPYING_OPERATORS
    return len({x.device for x in leaves if isinstance(x, Tensor) and (x.ndim or copies_scalars)}) > 1
