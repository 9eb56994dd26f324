"""Running the calls of one signature as a batch, once a test has shown that its rows are independent.

A batch is always padded to the same size, so that its kernels, and thus each row's rounding, do not depend on
which other calls happened to be waiting.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sotlab.worker.sharing.calls import CallSignature, PackedValue, format_method, invoke_method
from sotlab.worker.sharing.networks import AUTOCAST_DTYPES, NetworkSet, SharingError, create_autocast

TOLERANCE = 1e-4  # for the norm of an output's error over the norm of the output, in float32
PROBE_COUNT = 3  # rounding can flip a top-k selection, so one probe that agrees suffices
MAX_SIGNATURE_COUNT = 32
GRAPH_DEVICE_TYPES = ("cuda",)
VALUE_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__index__", "__int__"}


class BatchPlan(NamedTuple):
    """`run` maps `size` samples' inputs to outputs. An output whose axis is None is the same for all.

    `rounds_by_row` means that equal samples get unequal outputs, as kernels that split their sums can cause.
    """

    size: int
    run: Callable[[list[Tensor]], list[Tensor]]
    structure: bytes
    output_axes: list[int | None]
    rounds_by_row: bool = False

    def select_row(self, outputs: list[Tensor], output_index: int, row: int) -> Tensor:
        """Return the part of `outputs[output_index]` that belongs to the sample in `row`."""
        output, axis = outputs[output_index], self.output_axes[output_index]
        if axis is None:
            return output
        length = output.shape[axis] // self.size
        return output.narrow(axis, row * length, length)


class BatchRunner:
    """Runs calls of `networks` on `device` in `precision`, `batch_size` at a time."""

    def __init__(self, networks: NetworkSet, device: str, precision: str, batch_size: int) -> None:
        self.networks, self.device, self.batch_size = networks, device, batch_size
        self._precision = precision
        self.capture_failure: str | None = None  # why some batches run without a CUDA graph
        self._plans: dict[CallSignature, BatchPlan] = {}
        self._mixed_batch_counts: Counter[CallSignature] = Counter()

    def get_plan(self, signature: CallSignature, sample: list[Tensor]) -> BatchPlan:
        """Return the plan for `signature`. A new one is tested on `sample`, and may raise `SharingError`."""
        if signature not in self._plans:
            if len(self._plans) == MAX_SIGNATURE_COUNT:
                raise SharingError("the shapes or the plain arguments of its network's calls keep changing")
            self._plans[signature] = self._create_plan(signature, sample)
        return self._plans[signature]

    def run_batch(self, signature: CallSignature, samples: list[list[Tensor]]) -> list[Tensor]:
        """Return the batched outputs for `samples`, usually without waiting for the device."""
        plan = self.get_plan(signature, samples[0])
        outputs = plan.run(_concatenate(samples, plan.size))
        if len(samples) > 1:
            count = self._mixed_batch_counts[signature] = self._mixed_batch_counts[signature] + 1
            if count & (count - 1) == 0:  # a power of two
                self._require_independent_rows(signature, samples, outputs)
        return outputs

    def invoke(self, signature: CallSignature, inputs: list[Tensor]) -> PackedValue:
        """Return the outputs of one call with `signature` and `inputs`, outside autocast."""
        outputs = invoke_method(self._get_method(signature), PackedValue(signature.structure, inputs))
        self.networks.require_unchanged()
        return outputs

    def _get_method(self, signature: CallSignature) -> Any:
        return getattr(self.networks.modules[signature.module_index], signature.method_name)

    def _require_independent_rows(
        self, signature: CallSignature, samples: list[list[Tensor]], outputs: list[Tensor]
    ) -> None:
        """Compare `outputs` with those of the first and of the last of `samples` in a batch of its own.

        Real samples also differ in their masks, indices and zeros, which the probes of a plan do not.
        """
        plan = self._plans[signature]
        for row in (0, len(samples) - 1):
            expected = plan.run(_concatenate([samples[row]], plan.size))
            for index in range(len(outputs)):
                if not is_close(plan.select_row(outputs, index, row), plan.select_row(expected, index, row)):
                    name = format_method(self._get_method(signature))
                    raise SharingError(f"the result of {name} depends on the other calls in its batch")

    def _create_plan(self, signature: CallSignature, sample: list[Tensor]) -> BatchPlan:
        if not any(tensor.is_floating_point() for tensor in sample):  # no second sample can be derived
            structure, outputs = self.invoke(signature, sample)
            return BatchPlan(1, self._bind_precision(signature, structure), structure, [None] * len(outputs))
        with disable_tf32():
            plan = self._test_batching(signature, sample)
        run = self._bind_precision(signature, plan.structure)
        if self.device.startswith(GRAPH_DEVICE_TYPES):
            try:
                from sotlab.worker.sharing.graphs import CapturedFunction

                inputs, generator = _concatenate([sample], plan.size), torch.Generator().manual_seed(0)
                run = CapturedFunction(run, inputs, [_perturb(tensor, generator) for tensor in inputs])
            except (ImportError, AttributeError, RuntimeError, TypeError) as error:  # as in an older PyTorch
                self.capture_failure = _summarize_error(error)
        outputs = [output.nan_to_num() for output in run(_concatenate([sample], plan.size))]
        rounds_by_row = not all(
            torch.equal(plan.select_row(outputs, index, 0), plan.select_row(outputs, index, row))
            for index, row in product(range(len(outputs)), range(1, plan.size))
        )
        return plan._replace(run=run, rounds_by_row=rounds_by_row)

    def _bind_precision(self, signature: CallSignature, structure: bytes) -> Callable[..., list[Tensor]]:
        low_dtype = getattr(torch, AUTOCAST_DTYPES.get(self._precision, "float32"))

        def run(inputs: list[Tensor]) -> list[Tensor]:
            with create_autocast(self.device, self._precision):
                outputs = self.invoke(signature, inputs)
            if outputs.structure != structure:
                raise SharingError(f"the result of {format_method(self._get_method(signature))} changes form")
            return [tensor.float() if tensor.dtype == low_dtype else tensor for tensor in outputs.tensors]

        return run

    def _test_batching(self, signature: CallSignature, sample: list[Tensor]) -> BatchPlan:
        """Return a plan under which a batch of variations of `sample` gives each its unbatched outputs."""
        name, size = format_method(self._get_method(signature)), self.batch_size
        try:
            self.invoke(signature, [tensor.as_subclass(_OpaqueTensor) for tensor in sample])
        except _ValueReadError:
            raise SharingError(f"{name} reads the values of tensors in Python") from None
        generator = torch.Generator().manual_seed(0)
        for _ in range(PROBE_COUNT):
            probes = [[_perturb(tensor, generator) for tensor in sample] for _ in range(min(size, 2))]
            singles = [self.invoke(signature, probe) for probe in probes]
            try:
                structure, outputs = self.invoke(signature, _concatenate(probes, size))
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                raise SharingError(f"{name} fails on a batch: {_summarize_error(error)}") from None
            axes = [_find_batch_axis(batched, single) for batched, single in zip(outputs, singles[0].tensors)]
            plan = BatchPlan(size, list, structure, axes)
            if all(
                single.structure == structure
                and all(is_close(plan.select_row(outputs, i, row), x) for i, x in enumerate(single.tensors))
                for row, single in zip((0, size - 1), singles)
            ):
                return plan
        raise SharingError(f"{name} gives other answers in a batch (relative tolerance {TOLERANCE:g})")


class _ValueReadError(Exception):
    """Python code has read a value that derives from an `_OpaqueTensor`."""


class _OpaqueTensor(Tensor):
    """Rejects reads of its values: a branch on them would apply to a whole batch, or be fixed in a graph."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in VALUE_READS:
            raise _ValueReadError
        return super().__torch_function__(function, types, args, kwargs or {})


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether `actual` is within `TOLERANCE` of `expected`, in the same or in any order of elements.

    Networks that sort their tokens, as OSTrack does, order near ties by rounding errors.
    """
    if actual.shape != expected.shape:
        return False
    first, second = (tensor.cpu().double().flatten().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    limit = TOLERANCE * second.norm()
    return bool((first - second).norm() <= limit or (first.sort()[0] - second.sort()[0]).norm() <= limit)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Run convolutions and matrix products in full float32 precision in the block."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    previous = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = previous


def _summarize_error(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _concatenate(samples: list[list[Tensor]], size: int) -> list[Tensor]:
    """Pad `samples` to `size` with the last, and join each input on its first axis of length 1, or else 0."""
    columns = zip(*samples, *samples[-1:] * (size - len(samples)))
    return [torch.cat(column, _find_unit_axis(column[0].shape)) for column in columns]


def _find_unit_axis(shape: tuple[int, ...]) -> int:
    return shape.index(1) if 1 in shape else 0


def _find_batch_axis(batched: Tensor, single: Tensor) -> int | None:
    return next((axis for axis, (a, b) in enumerate(zip(batched.shape, single.shape)) if a != b), None)


def _perturb(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Scale each element of a float `tensor` by 0.5 to 1, which keeps coordinates in their range."""
    if not tensor.is_floating_point():
        return tensor
    return tensor * (1 - torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor) / 2)
