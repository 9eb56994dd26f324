"""The check, on the first frames of two sequences, that a tracker's network can be shared."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from sotlab.structures.tracker import Estimate
from sotlab.worker.sharing.batches import BatchRunner, disable_tf32, is_close
from sotlab.worker.sharing.calls import (
    CallSignature,
    PackedValue,
    apply_outputs,
    describe_tensor,
    format_method,
    invoke_method,
    pack_value,
)
from sotlab.worker.sharing.networks import InterceptedMethod, SharingError

MAX_CALLS_PER_FRAME = 8  # each costs a round trip to the server
TOLERANCE_PIXELS = 1e-3


class RecordedCall(NamedTuple):
    method: InterceptedMethod
    signature: CallSignature
    inputs: list[torch.Tensor]
    outputs: PackedValue


def check_sharing(
    track_prefix: Callable[..., list[tuple[Estimate, float]]], device: str, precision: str, batch_size: int
) -> tuple[BatchRunner, tuple[float, float, float]]:
    """Return a runner for the tracker's network and the seconds of a `SharingOffer`, or raise `SharingError`.

    `track_prefix(handler, index)` returns each frame's estimate and seconds on sequence 0 or 1. The tracker
    must depend on its network only through return values, and those only on the arguments.
    """
    calls: list[RecordedCall] = []
    with disable_tf32():
        expected = track_prefix(partial(_record_call, calls), 0)
        if not calls:
            raise SharingError("it calls no forward method of a PyTorch module")
        if len(calls) > MAX_CALLS_PER_FRAME * len(expected):
            raise SharingError(f"it makes more than {MAX_CALLS_PER_FRAME} network calls per frame")
        actual = track_prefix(partial(_answer_from_record, calls[::-1]), 0)
        if not np.allclose(
            _stack_outputs(actual), _stack_outputs(expected), 0, TOLERANCE_PIXELS, equal_nan=True
        ):
            raise SharingError("its boxes depend on more than the results of its network")
        track_prefix(None, 1)  # replaces a template that the network reads from elsewhere, such as its class
        runner = BatchRunner(calls[0].method.get_owner()[0], device, precision, batch_size)
        for call in reversed(calls):
            _require_repeatable(runner, call)
    frame_seconds, loop_seconds = (min(seconds for _, seconds in frames) for frames in (expected, actual))
    return runner, (frame_seconds, loop_seconds, _time_batches(runner, calls) / len(expected))


def _stack_outputs(frames: list[tuple[Estimate, float]]) -> np.ndarray:
    return np.array([[*estimate.whole_region().box, estimate.confidence] for estimate, _ in frames], float)


def _record_call(calls: list[RecordedCall], method: InterceptedMethod, args: tuple, kwargs: dict) -> Any:
    (networks, module_index), inputs = method.get_owner(), pack_value((args, kwargs))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs.tensors):
        raise SharingError("it computes gradients through its network")
    if torch.is_autocast_enabled():
        raise SharingError("it sets the precision of its network itself")
    if any(module._forward_hooks for module in networks.modules):
        raise SharingError("its network has forward hooks")
    outputs = invoke_method(method, inputs)
    networks.require_unchanged()
    layouts = tuple(map(describe_tensor, inputs.tensors))
    signature = CallSignature(module_index, method.name, inputs.structure, layouts)
    calls.append(RecordedCall(method, signature, _copy_tensors(inputs).tensors, _copy_tensors(outputs)))
    return apply_outputs(outputs, args, kwargs)


def _answer_from_record(calls: list[RecordedCall], method: Any, args: tuple, kwargs: dict) -> Any:
    if not calls or calls[-1].method is not method:
        raise SharingError("its network calls differ between two runs on the same frames")
    return apply_outputs(_copy_tensors(calls.pop().outputs), args, kwargs)


def _require_repeatable(runner: BatchRunner, call: RecordedCall) -> None:
    outputs = runner.invoke(call.signature, _move_inputs(runner, call))
    pairs = outputs.tensors, call.outputs.tensors
    if outputs.structure != call.outputs.structure or not all(map(is_close, *pairs)):
        raise SharingError(f"the result of {format_method(call.method)} depends on more than its arguments")


def _time_batches(runner: BatchRunner, calls: list[RecordedCall]) -> float:
    """Test each signature among `calls`, and return the seconds of a batch for each call."""
    seconds: dict[CallSignature, float] = {}
    for call in calls:
        if call.signature not in seconds:
            inputs = _move_inputs(runner, call)
            runner.get_plan(call.signature, inputs)
            start_time = perf_counter()
            for output in runner.run_batch(call.signature, [inputs])[:1]:
                output.flatten()[:1].cpu()  # waits for the device
            seconds[call.signature] = perf_counter() - start_time
    return sum(seconds[call.signature] for call in calls)


def _move_inputs(runner: BatchRunner, call: RecordedCall) -> list[torch.Tensor]:
    return [tensor.to(runner.device) for tensor in call.inputs]


def _copy_tensors(value: PackedValue) -> PackedValue:
    return PackedValue(value.structure, [tensor.detach().clone() for tensor in value.tensors])
