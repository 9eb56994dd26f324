"""Transfers of networks and batches between the host and a device. PyTorch is imported lazily."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np

from sotlab.utils.clock import pause_timer

if TYPE_CHECKING:
    import torch

_verified_networks: WeakSet[torch.nn.Module] = WeakSet()  # each has all its tensors on one device


def prepare_network(network: Any, device: torch.device | None) -> torch.device | None:
    """Put `network` in evaluation mode on `device`, and return the device for its inputs."""
    import torch

    if not isinstance(network, torch.nn.Module):
        return device
    if network.training:  # batch statistics would let one sequence change another's outputs
        network.eval()
    if device is None:
        return next((weight.device for weight in network.parameters()), None)
    first_tensors = islice(chain(network.parameters(), network.buffers()), 1)
    if network in _verified_networks and all(tensor.device == device for tensor in first_tensors):
        return device
    if any(tensor.device != device for tensor in chain(network.parameters(), network.buffers())):
        with pause_timer():
            network.to(device)
        _verified_networks.clear()  # they may share some of its tensors
    _verified_networks.add(network)
    return device


def stack_samples(samples: Sequence[Any], device: torch.device | None) -> torch.Tensor:
    """Stack the arrays, numbers or tensors in `samples` on `device`, without waiting for a CUDA device."""
    import torch

    if isinstance(samples[0], torch.Tensor):
        return move_tensor(torch.stack(list(samples)), device)
    return move_tensor(torch.from_numpy(np.array(samples, order="C")), device)


def move_tensor(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    """Return `tensor` on `device`. An upload to a CUDA device is asynchronous, from pinned memory."""
    import torch

    if device is None:
        return tensor
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    if device.type == "mps" and tensor.dtype == torch.float64:
        tensor = tensor.float()  # Apple's GPUs have no double precision
    return tensor.to(device)


def widen_half(value: Any) -> Any:
    """Return `value` in float32 if it is a tensor in half precision, and otherwise unchanged."""
    import torch

    is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def validate_outputs(outputs: Sequence[Any], batch_size: int) -> None:
    """Raise `TypeError` unless each of `outputs` is a tensor with `batch_size` rows."""
    import torch

    for output in outputs:
        if not isinstance(output, torch.Tensor) or output.shape[:1] != (batch_size,):
            expected = f"a network must return tensors with the batch of {batch_size} on their first axis"
            raise TypeError(f"{expected}, but returned {getattr(output, 'shape', type(output).__name__)}")


def download_rows(tensors: Sequence[torch.Tensor], row_count: int) -> list[list[Any]]:
    """Return the first `row_count` rows of each of `tensors` as arrays, with one host synchronisation.

    Each row is a copy, so that keeping one does not keep the whole batch alive.
    """
    import torch

    copies = [widen_half(tensor.detach()).to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return [[row.copy() for row in copy.numpy()[:row_count]] for copy in copies]
