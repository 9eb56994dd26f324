"""A network call as tensors plus the pickled structure around them, and the messages that carry it."""

from __future__ import annotations

import io
import pickle
import socket
from typing import Any, NamedTuple

import numpy as np
import torch

from sotlab.worker.sharing.networks import InterceptedMethod, SharingError, read_version


class PackedValue(NamedTuple):
    """`structure` is the pickle of a value in which each of `tensors` is replaced by its index."""

    structure: bytes
    tensors: list[torch.Tensor]

    def unpack(self) -> Any:
        """Return a copy of the value that references `tensors`."""
        return _TensorUnpickler(self).load()


class TensorLayout(NamedTuple):
    """`true_count` is that of a mask: rows that select different numbers of elements cannot be batched."""

    shape: tuple[int, ...]
    dtype: str  # its name in both PyTorch and NumPy
    true_count: int = 0

    def view_buffer(self, buffer: np.ndarray, offset: int) -> np.ndarray:
        """Return the array with this layout at `offset` in the bytes of `buffer`."""
        return np.ndarray(self.shape, self.dtype, buffer, offset)


class CallSignature(NamedTuple):
    """Calls can share a batch if they differ only in the values of their tensors."""

    module_index: int
    method_name: str
    structure: bytes
    layouts: tuple[TensorLayout, ...]


class OutputHandle(NamedTuple):
    """Names an output tensor that the server holds for a client."""

    call_index: int
    output_index: int


class CallRequest(NamedTuple):
    """Each of `sources` is a held output, or an offset in the client's file `buffer_path`."""

    network_digest: int
    signature: CallSignature
    sources: list[OutputHandle | int]
    buffer_path: str
    buffer_size: int
    call_index: int
    released: list[OutputHandle]


class CallReply(NamedTuple):
    """Each of `outputs` is a value, or the layout of a held one. `seconds` is the time of its batch."""

    structure: bytes
    outputs: list[np.ndarray | TensorLayout]
    seconds: float
    rounds_by_row: bool


class MessageChannel:
    """Pickled messages over `endpoint`. Tracing would take the `read` calls of a pipe for file access."""

    def __init__(self, endpoint: socket.socket) -> None:
        self._endpoint, self._reader = endpoint, endpoint.makefile("rb")
        self.fileno = endpoint.fileno

    def send_message(self, message: Any) -> None:
        """Send `message`."""
        self._endpoint.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive_message(self) -> Any:
        """Wait for the next message."""
        return pickle.load(self._reader)

    def close(self) -> None:
        """Close the socket."""
        self._reader.close()
        self._endpoint.close()


class _TensorPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.nn.Module):
            raise SharingError(f"a call of its network passes the module {type(value).__name__}")
        if not isinstance(value, torch.Tensor):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, packed: PackedValue) -> None:
        super().__init__(io.BytesIO(packed.structure))
        self.tensors = packed.tensors

    def persistent_load(self, index: int) -> torch.Tensor:
        return self.tensors[index]


def pack_value(value: Any) -> PackedValue:
    """Separate the tensors in `value`, at any depth and in any picklable object, from the rest."""
    file = io.BytesIO()
    pickler = _TensorPickler(file)
    pickler.dump(value)
    return PackedValue(file.getvalue(), pickler.tensors)


def describe_tensor(tensor: torch.Tensor) -> TensorLayout:
    """Return the layout of `tensor`."""
    true_count = int(tensor.sum()) if tensor.dtype == torch.bool else 0
    return TensorLayout(tuple(tensor.shape), str(tensor.dtype).partition(".")[2], true_count)


def invoke_method(method: InterceptedMethod, inputs: PackedValue) -> PackedValue:
    """Call `method` on the packed arguments `inputs`. Return its result, and the arguments it has changed."""
    args, kwargs = inputs.unpack()
    arguments = {**dict(enumerate(args)), **kwargs}
    before = {key: pack_value(value) for key, value in arguments.items()}
    versions = list(map(read_version, inputs.tensors))
    with torch.no_grad():
        result = method.__wrapped__(*args, **kwargs)
    if versions != list(map(read_version, inputs.tensors)):
        raise SharingError(f"{format_method(method)} modifies an input tensor in place")
    changed = {key: value for key, value in arguments.items() if not _is_same(pack_value(value), before[key])}
    return pack_value((result, changed))


def apply_outputs(outputs: PackedValue, args: tuple, kwargs: dict) -> Any:
    """Repeat on `args` and `kwargs` the changes in the `outputs` of `invoke_method`. Return the result."""
    result, changed = outputs.unpack()
    for key, value in changed.items():
        original = kwargs[key] if isinstance(key, str) else args[key]
        if isinstance(original, (list, np.ndarray)):
            original[:] = value
        else:
            target, source = (
                (original, value) if isinstance(original, dict) else (vars(original), vars(value))
            )
            target.clear()
            target.update(source)
    return result


def format_method(method: InterceptedMethod) -> str:
    """Return the name of `method` with that of its class."""
    return f"{type(method.module).__name__}.{method.name}"


def _is_same(first: PackedValue, second: PackedValue) -> bool:
    return first.structure == second.structure and all(a is b for a, b in zip(first.tensors, second.tensors))
