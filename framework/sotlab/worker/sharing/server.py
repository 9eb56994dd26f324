"""The side of the device: a thread that gathers the clients' calls into batches, and answers them."""

from __future__ import annotations

import pickle
import select
import socket
import threading
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sotlab.worker.ipc import to_remote_error
from sotlab.worker.shared_memory import SharedBuffer
from sotlab.worker.sharing.batches import BatchPlan, BatchRunner
from sotlab.worker.sharing.calls import (
    CallReply,
    CallRequest,
    CallSignature,
    MessageChannel,
    OutputHandle,
    describe_tensor,
)
from sotlab.worker.sharing.networks import SharingError

MIN_HELD_ELEMENTS = 2**14  # a float output this large stays on the device unless the tracker reads it
MAX_RUNNING_BATCHES = 2  # one is prepared while the other runs
LINGER_FRACTION, MAX_LINGER_SECONDS = 0.5, 0.05  # a partial batch waits this part of the last batch's time


@dataclass(eq=False)
class ClientState:
    channel: MessageChannel
    buffer: SharedBuffer | None = None
    held_outputs: dict[OutputHandle, Tensor] = field(default_factory=dict)
    is_active: bool = False  # False while its tracker is being constructed


class PendingCall(NamedTuple):
    client: ClientState
    call_index: int
    inputs: list[Tensor]
    arrival_time: float


class RunningBatch(NamedTuple):
    """Those of `outputs` whose index is in `held_indices` are on the device, the others after `event`."""

    calls: list[PendingCall]
    plan: BatchPlan
    outputs: list[Tensor]
    held_indices: set[int]
    event: Any
    start_time: float


class NetworkServer:
    """Answers, with `runner`, the clients that connect to the Unix socket `address`."""

    def __init__(self, address: str, runner: BatchRunner) -> None:
        self._runner, self._is_cuda = runner, runner.device.startswith("cuda")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen()
        self._clients: dict[MessageChannel, ClientState] = {}
        self._pending: dict[CallSignature, list[PendingCall]] = defaultdict(list)
        self._running: deque[RunningBatch] = deque()
        self._batch_seconds = self._finish_time = 0.0
        self._error: SharingError | None = None

    def start(self) -> None:
        """Serve in a thread, until the process exits."""
        threading.Thread(target=self._serve_forever, daemon=True).start()

    def _serve_forever(self) -> None:
        try:
            while True:
                self._serve_once()
        except Exception as error:  # the network or the device may be corrupt, so nothing more is run
            reason = error if isinstance(error, SharingError) else to_remote_error(error)
            self._error = SharingError(str(reason))
        for client in self._clients.values():  # an idle one reads it in place of its next reply
            self._send_reply(client, self._error)
        while True:
            self._receive_messages(None)

    def _serve_once(self) -> None:
        """Start a full batch, or else finish a running one, or else start a partial one that is due."""
        self._receive_messages(0)
        now = perf_counter()
        waits = {key: sum(now - call.arrival_time for call in calls) for key, calls in self._pending.items()}
        signature = max(waits, key=waits.__getitem__, default=None)
        calls = [] if signature is None else self._pending[signature]
        if len(calls) >= self._runner.batch_size and len(self._running) < MAX_RUNNING_BATCHES:
            self._start_batch(signature)
        elif self._running:
            self._finish_batch(self._running.popleft())
        elif not calls:
            self._receive_messages(None)
        elif (timeout := self._compute_linger_timeout(calls[0])) > 0:
            self._receive_messages(timeout)
        else:
            self._start_batch(signature)

    def _compute_linger_timeout(self, oldest: PendingCall) -> float:
        """Return how much longer to wait for calls: a partial batch costs as much as a full one."""
        if sum(map(len, self._pending.values())) >= sum(c.is_active for c in self._clients.values()):
            return 0
        linger = min(LINGER_FRACTION * self._batch_seconds, MAX_LINGER_SECONDS)
        return max(oldest.arrival_time, self._finish_time) + linger - perf_counter()

    def _receive_messages(self, timeout: float | None) -> None:
        sources: list[Any] = [self._listener, *self._clients]
        for source in select.select(sources, [], [], timeout)[0]:
            if source is self._listener:
                channel = MessageChannel(self._listener.accept()[0])
                self._clients[channel] = ClientState(channel)
                continue
            client = self._clients[source]
            try:
                message = source.receive_message()
            except (EOFError, OSError, pickle.UnpicklingError):  # its run has ended, or it was killed
                self._clients.pop(source).channel.close()
                continue
            if self._error is not None:
                self._send_reply(client, self._error)
            elif isinstance(message, OutputHandle):
                self._send_reply(client, _to_array(client.held_outputs[message].cpu()))
            else:
                self._add_call(client, message)

    def _add_call(self, client: ClientState, request: CallRequest) -> None:
        if request.network_digest != self._runner.networks.digest:
            raise SharingError("its network differs between processes or sequences")
        for handle in request.released:
            del client.held_outputs[handle]
        client.buffer, client.is_active = client.buffer or SharedBuffer(Path(request.buffer_path)), True
        buffer = client.buffer.map_bytes(request.buffer_size)
        inputs = [
            client.held_outputs[source]
            if isinstance(source, OutputHandle)
            else self._upload(torch.from_numpy(layout.view_buffer(buffer, source)))
            for source, layout in zip(request.sources, request.signature.layouts)
        ]
        self._pending[request.signature].append(
            PendingCall(client, request.call_index, inputs, perf_counter())
        )

    def _upload(self, tensor: Tensor) -> Tensor:
        if self._is_cuda:
            return tensor.pin_memory().to(self._runner.device, non_blocking=True)
        return tensor.to(self._runner.device)

    def _start_batch(self, signature: Any) -> None:
        waiting = self._pending.pop(signature)
        plan = self._runner.get_plan(signature, waiting[0].inputs)
        calls, start_time = waiting[: plan.size], perf_counter()
        if waiting[plan.size :]:
            self._pending[signature] = waiting[plan.size :]
        outputs = self._runner.run_batch(signature, [call.inputs for call in calls])
        held = {
            index
            for index, output in enumerate(outputs)
            if output.is_floating_point() and output.numel() >= MIN_HELD_ELEMENTS * plan.size
        }
        outputs = [x if i in held else x.to("cpu", non_blocking=self._is_cuda) for i, x in enumerate(outputs)]
        event = torch.cuda.current_stream().record_event() if self._is_cuda else None
        self._running.append(RunningBatch(calls, plan, outputs, held, event, start_time))

    def _finish_batch(self, batch: RunningBatch) -> None:
        if batch.event is not None:
            batch.event.synchronize()
        now = perf_counter()
        self._batch_seconds, self._finish_time = now - max(batch.start_time, self._finish_time), now
        for row, call in enumerate(batch.calls):
            outputs: list[Any] = []
            for index in range(len(batch.outputs)):
                output = batch.plan.select_row(batch.outputs, index, row)
                if index in batch.held_indices:
                    call.client.held_outputs[OutputHandle(call.call_index, index)] = output
                    outputs.append(describe_tensor(output))
                else:
                    outputs.append(_to_array(output))
            reply = CallReply(batch.plan.structure, outputs, self._batch_seconds, batch.plan.rounds_by_row)
            self._send_reply(call.client, reply)

    def _send_reply(self, client: ClientState, reply: Any) -> None:
        with suppress(OSError):  # its worker was killed
            client.channel.send_message(reply)


def _to_array(tensor: Tensor) -> Any:
    return tensor.detach().contiguous().numpy()
