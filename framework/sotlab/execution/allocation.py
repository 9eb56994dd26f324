"""Which workers exist, and which of them runs the next batch."""

import math
from collections import Counter
from fractions import Fraction
from functools import cached_property

from sotlab.execution import scaling
from sotlab.execution.queues import TrackerQueue
from sotlab.execution.sharing import SHARED_BATCH_SIZE
from sotlab.execution.workers import WorkerHandle
from sotlab.inference.devices import DeviceConfig, read_free_gpu_bytes
from sotlab.utils.processes import get_cpu_count, get_default_worker_count
from sotlab.worker.tracker_host import SharingOffer


class WorkerAllocator:
    """Runs a worker on each core for CPU trackers, and on each GPU as many as a tracker's scaler allows.

    Each worker takes a fraction of a resource: the CPU, a GPU, or all of `worker_limit` if the user sets one.
    A server takes a GPU's share for its clients. An idle worker keeps its model until it is in the way.
    """

    def __init__(self, devices: DeviceConfig, worker_limit: int | None) -> None:
        self._devices, self._has_stdin = devices, worker_limit == 0
        self._worker_limit = None if worker_limit is None else max(worker_limit, 1)
        self._gpus: tuple[str | None, ...] = devices.gpus or (None,)
        self._initial_gpu_bytes: int | None = None  # free before the first worker that may use a GPU
        self.shared_batch_size = min(SHARED_BATCH_SIZE, devices.batch_size)
        self.workers: list[WorkerHandle] = []

    @cached_property
    def _core_count(self) -> int:
        return get_default_worker_count()

    def count_slots(self, queue: TrackerQueue) -> int:
        """Return how many workers of `queue` with a network of their own may run at once."""
        scaler, gpu_count = queue.scaler, len(self._gpus)
        if (limit := self._worker_limit) is not None:
            return limit if scaler.max_count is None else min(limit, scaler.max_count * gpu_count)
        return self._core_count if queue.uses_gpu is False else scaler.count * gpu_count

    def count_threads(self, queue: TrackerQueue, waiting_count: int) -> int:
        """Return the cores for a worker of `queue`, while `waiting_count` batches have no worker."""
        busy_count = sum(worker.is_busy for worker in self.workers)
        if queue.uses_gpu:
            return max(get_cpu_count() // max(busy_count, self.count_slots(queue)), 1)
        return max(self._core_count // (busy_count + waiting_count), 1) if self._worker_limit is None else 1

    def is_in_use(self, worker: WorkerHandle) -> bool:
        """Return whether `worker` is busy, or is a server whose clients are busy or about to be."""
        if worker.is_busy or not worker.is_server:
            return worker.is_busy
        return worker.queue.needs_server or any(client.is_busy for client in self._list_clients(worker))

    def acquire_worker(self, queue: TrackerQueue, *, as_server: bool = False) -> WorkerHandle | None:
        """Return an idle or a new worker for `queue`, or None if its resource is taken."""
        idle = [worker for worker in self.workers if worker.server is None and not self.is_in_use(worker)]
        for worker in idle:
            is_reusable = worker.queue is queue and not worker.is_server
            if is_reusable and self._free_fraction(queue, worker.gpu, as_server, worker):
                return worker
        gpu_loads = Counter(w.gpu for w in self.workers if w.queue.uses_gpu is not False and w not in idle)
        for gpu in sorted(self._gpus, key=gpu_loads.__getitem__):
            if self._free_fraction(queue, gpu, as_server):
                return self._start_worker(queue, gpu, None)
        return None

    def acquire_server(self, queue: TrackerQueue) -> WorkerHandle | None:
        """Return a worker that is to become a server, if `queue` has the batches for another one."""
        server_count = sum(worker.is_server for worker in self.workers if worker.queue is queue)
        is_needed = len(queue.batches) > server_count * self.shared_batch_size
        return self.acquire_worker(queue, as_server=True) if is_needed else None

    def acquire_client(self, queue: TrackerQueue) -> WorkerHandle | None:
        """Return an idle or a new client of the least loaded server of `queue`, or None if all are full."""
        servers = [worker for worker in self.workers if worker.queue is queue and worker.client_limit]
        loads = {server: sum(client.is_busy for client in self._list_clients(server)) for server in servers}
        for server in sorted(servers, key=loads.__getitem__):
            if loads[server] < server.client_limit:
                idle = (client for client in self._list_clients(server) if not client.is_busy)
                return next(idle, None) or self._start_worker(queue, server.gpu, server)
        return None

    def plan_clients(self, server: WorkerHandle, offer: SharingOffer) -> None:
        """Set the `client_limit` of `server` from its `offer`. It stays 0 if too few fit into memory."""
        gpu_count, size = len(self._gpus), self.shared_batch_size
        if self._worker_limit is not None:
            server.client_limit = math.ceil(self._worker_limit / gpu_count)
            return
        # A client is smaller than the server, which has the CUDA runtime, so the limit may grow later.
        fitting_count = scaling.count_workers_in_host_memory(server.supervisor.pid, gpu_count)
        if 2 * fitting_count >= size or server.queue.sharing.is_required:
            server.required_client_count = scaling.count_required_clients(offer, size)
            server.client_limit = max(min(server.required_client_count, fitting_count), 1)

    def record_frames(self, worker: WorkerHandle, frame_count: int) -> None:
        """Record that `worker` has tracked `frame_count` more frames, and allow more workers if that pays."""
        queue = worker.queue
        if self._worker_limit is not None or not frame_count:
            return
        is_scalable = queue.uses_gpu and not queue.capabilities.supports_batching
        if worker.server is not None:
            self._add_clients(worker, worker.server)
        elif is_scalable and queue.scaler.record_frames(worker, frame_count, len(self._gpus)):
            self._add_gpu_workers(worker)

    def _add_clients(self, client: WorkerHandle, server: WorkerHandle) -> None:
        """Raise the limit of `server` by what fits beside `client`, once all its clients have loaded."""
        if server.client_limit >= server.required_client_count:
            return
        loaded = [c for c in self._list_clients(server) if c.has_tracked or any(c.started.values())]
        if len(loaded) == server.client_limit:
            added_count = scaling.count_workers_in_host_memory(client.supervisor.pid, len(self._gpus))
            server.client_limit = min(server.client_limit + added_count, server.required_client_count)
            server.required_client_count = server.client_limit

    def _add_gpu_workers(self, worker: WorkerHandle) -> None:
        """Take the next step of the scaler of `worker`, as far as memory and the cores allow."""
        queue, gpu_count = worker.queue, len(self._gpus)
        count, free_bytes, added_count = queue.scaler.count, read_free_gpu_bytes(self._devices), 0
        if free_bytes is not None and self._initial_gpu_bytes is not None:
            added_count = min(
                scaling.count_fitting_workers(free_bytes, (self._initial_gpu_bytes - free_bytes) / count),
                scaling.count_workers_in_host_memory(worker.supervisor.pid, gpu_count),
            )
        queue.scaler.increase_count(min(count + added_count, self._core_count // gpu_count))

    def list_gpu_workers(self, gpu: str | None) -> list[WorkerHandle]:
        """Return the workers that may hold memory on `gpu`."""
        on_gpu = [worker for worker in self.workers if worker.queue.uses_gpu is not False]
        return [worker for worker in on_gpu if worker.gpu == gpu and worker.server is None]

    def stop_workers(self, workers: list[WorkerHandle], *, graceful: bool = True) -> None:
        """Kill `workers` and their clients. If `graceful`, idle ones with user code first flush files."""
        workers = [worker for worker in self.workers if worker in workers or worker.server in workers]
        self.workers = [worker for worker in self.workers if worker not in workers]
        idle = [worker for worker in workers if graceful and not worker.is_busy]
        exiting = [worker for worker in idle if not worker.queue.config.is_built_in]
        try:
            for worker in exiting:
                worker.send_request(None)
            for worker in exiting:
                worker.wait_for_exit()
            for worker in workers:
                worker.queue.script.read_journal(worker.scratch_directory)
        finally:
            for worker in workers:
                worker.control_pipe.close()
        for worker in workers:
            worker.supervisor.wait()
            worker.connection.close()

    def _list_clients(self, server: WorkerHandle) -> list[WorkerHandle]:
        return [worker for worker in self.workers if worker.server is server]

    def _free_fraction(
        self, queue: TrackerQueue, gpu: str | None, as_server: bool, reused: WorkerHandle | None = None
    ) -> bool:
        """Stop idle workers, except `reused`, until one of `queue` fits on `gpu`. Return whether it does."""
        resource, capacity = self._get_resource(queue, gpu), 1 - self._get_fraction(queue, as_server)
        fractions = {
            worker: self._get_fraction(worker.queue, worker.is_server)
            for worker in self.workers
            if worker is not reused and worker.server is None
            if self._get_resource(worker.queue, worker.gpu) == resource
        }
        load, evicted = sum(fractions.values()), []
        for worker, fraction in fractions.items():
            if load > capacity and not self.is_in_use(worker):
                load -= fraction
                evicted.append(worker)
        if load <= capacity:
            self.stop_workers(evicted)
        return load <= capacity

    def _get_resource(self, queue: TrackerQueue, gpu: str | None) -> tuple[str | None, ...]:
        if self._worker_limit is not None:
            return ()
        return ("cpu",) if queue.uses_gpu is False else ("gpu", gpu)

    def _get_fraction(self, queue: TrackerQueue, is_server: bool) -> Fraction:
        """Return the part of its resource that one worker of `queue` takes."""
        is_per_gpu = self._worker_limit is None and queue.uses_gpu is not False
        slot_count = len(self._gpus) if is_server else self.count_slots(queue)
        return Fraction(len(self._gpus) if is_per_gpu else 1, slot_count)

    def _start_worker(
        self, queue: TrackerQueue, gpu: str | None, server: WorkerHandle | None
    ) -> WorkerHandle:
        on_gpu = queue.uses_gpu is not False and server is None
        if on_gpu and self._initial_gpu_bytes is None and not queue.capabilities.supports_batching:
            self._initial_gpu_bytes = read_free_gpu_bytes(self._devices)
        worker = WorkerHandle(queue, self._devices, gpu, server, has_stdin=self._has_stdin)
        self.workers.append(worker)
        if on_gpu and len(peers := self.list_gpu_workers(gpu)) > 1:
            for peer in peers:
                peer.had_gpu_peers = peer.queue.shares_device = True
        return worker
