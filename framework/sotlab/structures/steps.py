"""Generators that yield their network calls, so that the same code runs both alone and in batches.

A deep tracker's step yields a `Request` and is sent the network's output. Wrappers and protocols forward
requests with `yield from`. `run_steps` runs each immediately, and the batch driver runs many together.
PyTorch is imported lazily.
"""

from __future__ import annotations

from collections.abc import Generator as GeneratorType
from contextlib import closing
from dataclasses import dataclass
from math import nan
from typing import TYPE_CHECKING, Any, Generator, TypeVar

from sotlab.structures import tensors
from sotlab.utils.clock import NETWORK, account_time, get_untimed_step_count, read_timer

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


@dataclass
class Request:
    """One call of a network on one sample. Neither the inputs nor the output have a batch axis.

    Requests for the same `network` object, with `inputs` of the same shapes, can share a batch.
    With `stays_on_device`, the output has tensors instead of arrays, for use as inputs of later requests.
    The driver sets `seconds` to this request's fraction of the call's time.
    """

    network: Any
    inputs: tuple[Any, ...]
    seconds: float = 0.0
    stays_on_device: bool = False


Steps = Generator[Request, Any, T]


class PortableNetwork:
    """A network that runs on the CPU without PyTorch, and provides a PyTorch module for other devices."""

    def run_on_cpu(self, inputs: tuple[Any, ...]) -> Any:
        """Return the output for the `inputs` of one sample."""
        raise NotImplementedError

    def get_module(self) -> torch.nn.Module:
        """Return the equivalent PyTorch module."""
        raise NotImplementedError


class Operation:
    """A request's `network` that stacks its inputs itself, for at most `max_rows` requests in one call."""

    max_rows: int | None = None
    supports_numpy = False

    def run_in_numpy(self, requests: list[Request]) -> list[Any]:
        """Return the outputs of `requests` without PyTorch, and set their `seconds`."""
        raise NotImplementedError

    def run_in_torch(self, requests: list[Request], device: torch.device) -> list[Any]:
        """Return the outputs of `requests` from one batch on `device`."""
        raise NotImplementedError


def to_steps(result: Steps[T] | T) -> Steps[T]:
    """Wrap the `result` of a method, which is a plain value or a generator of requests, as a generator."""
    if isinstance(result, GeneratorType):
        return (yield from result)
    return result


def run_steps(steps: Steps[T]) -> T:
    """Run `steps` to completion, without batching, and return its result."""
    try:
        request = next(steps)
        while True:
            try:
                (output,) = run_requests([request])
            except Exception as error:
                request = steps.throw(error)
            else:
                request = steps.send(output)
    except StopIteration as stop:
        return stop.value


def time_steps(steps: Steps[T]) -> Steps[tuple[T, float]]:
    """Return the result of `steps` and its seconds, excluding the other sequences of a batch."""
    seconds, untimed_count = 0.0, get_untimed_step_count()
    output, error = None, None
    with closing(steps):
        while True:
            start_time = read_timer()
            try:
                request = steps.send(output) if error is None else steps.throw(error)
            except StopIteration as stop:
                seconds += read_timer() - start_time
                return stop.value, max(seconds, 0.0) if get_untimed_step_count() == untimed_count else nan
            finally:
                error = (
                    None  # its traceback references this frame, and the cycle would keep the tracker alive
                )
            seconds += read_timer() - start_time
            try:
                output, error = (yield request), None
                seconds += request.seconds
            except Exception as raised:
                output, error = None, raised


def run_requests(requests: list[Request], device: str | None = None) -> list[Any]:
    """Run `requests` for one network and one set of shapes on `device`, by default that of its weights."""
    network, is_cpu = requests[0].network, device in (None, "cpu")
    if is_cpu and isinstance(network, Operation) and network.supports_numpy:
        return network.run_in_numpy(requests)
    if not (is_cpu and isinstance(network, PortableNetwork)):
        import torch

        return run_torch_batch(requests, None if device is None else torch.device(device))
    outputs = []
    with account_time(NETWORK):
        for request in requests:
            start_time = read_timer()
            outputs.append(network.run_on_cpu(request.inputs))
            request.seconds = read_timer() - start_time
    return outputs


def run_torch_batch(requests: list[Request], device: torch.device | None) -> list[Any]:
    """Run `requests` as one PyTorch batch on `device`, as mixed precision needs even on the CPU."""
    import torch

    start_time, network = read_timer(), requests[0].network
    if isinstance(network, Operation):
        outputs = network.run_in_torch(requests, device or torch.get_default_device())
    else:
        module = network.get_module() if isinstance(network, PortableNetwork) else network
        outputs = _run_module(module, requests, device)
    seconds = (read_timer() - start_time) / len(requests)
    for request in requests:
        request.seconds = seconds
    return outputs


def _run_module(module: Any, requests: list[Request], device: torch.device | None) -> list[Any]:
    import torch
    from torch.utils._pytree import tree_flatten, tree_unflatten

    device = tensors.prepare_network(module, device)
    with account_time(NETWORK):
        with torch.inference_mode():
            inputs = [tensors.stack_samples(column, device) for column in zip(*(r.inputs for r in requests))]
            outputs, tree_spec = tree_flatten(module(*inputs))
        tensors.validate_outputs(outputs, len(requests))
        columns: list[Any]
        if requests[0].stays_on_device:  # copies, so that keeping a row does not keep the whole batch alive
            columns = [torch.ops.aten.unbind_copy(tensors.widen_half(output)) for output in outputs]
        else:
            columns = tensors.download_rows(outputs, len(requests))
    return [tree_unflatten([column[i] for column in columns], tree_spec) for i in range(len(requests))]
