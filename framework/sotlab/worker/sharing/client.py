"""The side of a tracking loop: it sends the calls of its network to the server, and waits for each."""

from __future__ import annotations

import math
import socket
from itertools import count
from time import perf_counter
from typing import Any

import numpy as np
import torch

from sotlab.utils.clock import NETWORK, WAITING, account_time, transfer_time
from sotlab.worker.shared_memory import SharedBuffer
from sotlab.worker.sharing.calls import (
    CallReply,
    CallRequest,
    CallSignature,
    MessageChannel,
    OutputHandle,
    PackedValue,
    TensorLayout,
    apply_outputs,
    describe_tensor,
    pack_value,
)
from sotlab.worker.sharing.networks import InterceptedMethod, NetworkSet, SharingError
from sotlab.worker.tracing import journal

ALIGNMENT_BYTES = 64


class NetworkClient:
    """The connection of one run to the server at `address`. Inputs are passed in `buffer`."""

    def __init__(self, address: str, buffer: SharedBuffer) -> None:
        self._buffer, self._call_indices = buffer, count()
        self._initial_values: dict[NetworkSet, list[bytes]] = {}
        self._error: Exception | None = None
        self.rounds_by_row = False  # in any call so far
        self.released: list[OutputHandle] = []
        endpoint = socket.socket(socket.AF_UNIX)
        self._channel = MessageChannel(endpoint)
        with journal.suspend_tracing():
            endpoint.connect(address)

    def call_network(self, method: InterceptedMethod, args: tuple, kwargs: dict) -> Any:
        """Return the server's result of `method` for `args` and `kwargs`."""
        try:
            request = self._create_request(method, pack_value((args, kwargs)))
            start_time = perf_counter()
            with account_time(NETWORK):
                reply: CallReply = self.exchange_message(request)
            transfer_time(NETWORK, WAITING, max(perf_counter() - start_time - reply.seconds, 0))
        except Exception as error:
            self._error = error
            raise
        self.rounds_by_row |= reply.rounds_by_row
        outputs = [
            HeldOutput(self, OutputHandle(request.call_index, index), output).create_placeholder()
            if isinstance(output, TensorLayout)
            else torch.from_numpy(output)
            for index, output in enumerate(reply.outputs)
        ]
        return apply_outputs(PackedValue(reply.structure, outputs), args, kwargs)

    def exchange_message(self, request: CallRequest | OutputHandle) -> Any:
        """Send `request`, and return the reply."""
        try:
            self._channel.send_message(request)
            reply = self._channel.receive_message()
        except (EOFError, OSError):
            reply = SharingError("the process with its network has exited")
        if isinstance(reply, SharingError):
            self._error = reply
            raise reply
        return reply

    def validate_run(self) -> None:
        """Raise any error that the tracker has caught, or `SharingError` if it has changed its weights."""
        if self._error is not None:
            raise self._error
        if any(networks.read_values() != values for networks, values in self._initial_values.items()):
            raise SharingError("it changes the weights of its network")

    def close(self) -> None:
        """Disconnect, upon which the server releases the outputs that it holds for this run."""
        self._channel.close()

    def _create_request(self, method: InterceptedMethod, inputs: PackedValue) -> CallRequest:
        networks, module_index = method.get_owner()
        networks.require_unchanged()
        if networks not in self._initial_values:
            self._initial_values[networks] = networks.read_values()
        sources: list[OutputHandle | int] = []
        layouts, copies, size = [], [], 0
        for tensor in inputs.tensors:
            held = tensor.held_output if isinstance(tensor, OutputPlaceholder) else None
            if held is not None and held.client is self and held.value is None:
                layouts.append(held.layout)
                sources.append(held.handle)
                continue
            if tensor.requires_grad and torch.is_grad_enabled():
                raise SharingError("it computes gradients through its network")
            layouts.append(describe_tensor(tensor))
            sources.append(size)
            copies.append((layouts[-1], size, tensor.detach().numpy()))
            size += math.ceil(copies[-1][-1].nbytes / ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        buffer = self._buffer.map_bytes(max(size, 1))
        for layout, offset, values in copies:
            np.copyto(layout.view_buffer(buffer, offset), values)
        signature = CallSignature(module_index, method.name, inputs.structure, tuple(layouts))
        released = [self.released.pop() for _ in range(len(self.released))]
        location = str(self._buffer.path), len(buffer)
        return CallRequest(networks.digest, signature, sources, *location, next(self._call_indices), released)


class HeldOutput:
    """A large output that stays on the server's device, until the tracker reads or drops it."""

    def __init__(self, client: NetworkClient, handle: OutputHandle, layout: TensorLayout) -> None:
        self.client, self.handle, self.layout = client, handle, layout
        self.value: torch.Tensor | None = None

    def __del__(self) -> None:
        self.client.released.append(self.handle)

    def create_placeholder(self) -> OutputPlaceholder:
        """Return a tensor that stands for this output. It has no data, so it cannot give a wrong value."""
        empty = torch.empty(self.layout.shape, dtype=getattr(torch, self.layout.dtype), device="meta")
        placeholder = torch.Tensor._make_subclass(OutputPlaceholder, empty)
        placeholder.held_output = self
        return placeholder

    def fetch_value(self) -> torch.Tensor:
        """Return the output on the CPU, which is transferred once."""
        if self.value is None:
            self.value = torch.from_numpy(self.client.exchange_message(self.handle))
        return self.value


class OutputPlaceholder(torch.Tensor):
    """Any operation on it applies to the fetched value of `held_output`."""

    held_output: HeldOutput

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_fetch_all(args), **{key: _fetch_all(item) for key, item in (kwargs or {}).items()})


def _fetch_all(value: Any) -> Any:
    if isinstance(value, OutputPlaceholder):
        return value.held_output.fetch_value()
    return type(value)(map(_fetch_all, value)) if type(value) in (list, tuple) else value
