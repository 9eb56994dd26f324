"""The pool on CUDA GPUs, with simulated workers that answer after random delays."""

import random
from collections import Counter, deque
from types import SimpleNamespace

import pytest

from sotlab.execution import allocation, pool, scaling
from sotlab.execution.queues import TrackerQueue
from sotlab.execution.sharing import ShareReply, ShareRequest
from sotlab.execution.task_runner import BatchRequest, TaskFailure, TaskUpdate, WorkerReady
from sotlab.execution.tracker_config import CHECKOUT_TARGETS, build_tracker_configs
from sotlab.execution.workers import WorkerHandle
from sotlab.inference.devices import DeviceConfig
from sotlab.store.keys import TrackingTask
from sotlab.structures.runs import SequenceContext
from sotlab.worker.tracker_host import Capabilities, SharingOffer

MAX_WORKER_STARTS = 500
FAULTS = ("none", "check", "state", "clients", "sequence", "memory", "cpu")


class FakeWorker(WorkerHandle):
    """Has the fault that its tracker is named after."""

    def __init__(self, simulation, queue, devices, gpu, server, *, has_stdin):
        simulation.start_count += 1
        assert simulation.start_count < MAX_WORKER_STARTS
        self.queue, self.gpu, self.server, self.share_request = queue, gpu, server, None
        self.client_limit = self.required_client_count = 0
        self.had_gpu_peers = self.is_ready = self.has_tracked = False
        self.pending, self.started, self.scratch_directory = None, {}, simulation.directory
        self.messages = deque([WorkerReady(queue.capabilities)])
        self.connection = SimpleNamespace(
            poll=lambda: self.messages and simulation.generator.random() < 0.5,
            receive=self.messages.popleft,
            close=self.messages.clear,
        )
        self.control_pipe = SimpleNamespace(poll=lambda *_: False, close=lambda: None)
        self.supervisor = SimpleNamespace(pid=0, wait=lambda: None)
        self.watchdog = SimpleNamespace(find_exceeded_limit=lambda _: None)

    def send_request(self, request):
        fault = self.queue.name
        if isinstance(request, ShareRequest):
            self.messages.append(ShareReply("it has state" if fault == "check" else SharingOffer(9, 1, 9)))
        for index, task in enumerate(request.tasks if isinstance(request, BatchRequest) else ()):
            outcome = self._find_failure(task) or "run"
            self.messages += [TaskUpdate(index, status, fault != "cpu") for status in (0, 2, outcome)]
        self.messages.append(WorkerReady(self.queue.capabilities))

    def _find_failure(self, task):
        is_client, is_faulty_sequence = self.server is not None, task.sequence.name == "0"
        reasons = {
            "state": is_client and "SharingError: it keeps state (client.py, line 1)",
            "clients": is_client and "ValueError: no GPU",
            "sequence": is_faulty_sequence and "ValueError: empty box",
            "memory": is_faulty_sequence and "CUDA out of memory",
        }
        return (reason := reasons.get(self.queue.name)) and TaskFailure(reason)


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Return a function that tracks two starts on each sequence, and returns the queues and the outcomes."""
    simulation = SimpleNamespace(directory=tmp_path)
    monkeypatch.setattr(allocation, "WorkerHandle", lambda *x, **y: FakeWorker(simulation, *x, **y))
    monkeypatch.setattr(allocation, "read_free_gpu_bytes", lambda _: 2**36)
    monkeypatch.setattr(allocation, "get_default_worker_count", lambda: 16)
    monkeypatch.setattr(scaling, "count_workers_in_host_memory", lambda *_: 12)
    monkeypatch.setattr(scaling, "WINDOW_SECONDS", 0)
    monkeypatch.setattr(pool, "wait", lambda *_: None)
    monkeypatch.setattr(pool.ipc, "receive_message", lambda connection: connection.receive())

    def run(faults, sequence_count, gpu_count=1, workers=None, seed=0, drift_needs_device=False):
        simulation.generator, simulation.start_count = random.Random(seed), 0
        configs = build_tracker_configs(
            {name: {"_target_": CHECKOUT_TARGETS[0]} for name in faults}, "", None
        )
        queues = [TrackerQueue(config, tmp_path, from_script=False) for config in configs]
        devices = DeviceConfig("cuda", ("0", "1")[:gpu_count], batch_size=64)
        start = SimpleNamespace(get_frame_indices=lambda _: range(10))
        sequences = [SimpleNamespace(name=str(i), context=SequenceContext()) for i in range(sequence_count)]
        outcomes = []
        with pool.WorkerPool(queues, devices, SimpleNamespace(workers=workers, timeout=1)) as worker_pool:
            for queue in queues:
                queue.uses_gpu = queue.name != "cpu"
                queue.capabilities = Capabilities(drift_needs_device=drift_needs_device)
                tasks = [TrackingTask(sequence, None, start, {}) for sequence in sequences * 2]
                worker_pool.share_network(queue, tasks if queue.uses_gpu else [])
                queue.batches.extend([task] for task in tasks)
                if seed % 2 or queue is queues[-1]:  # in turn, or all at once
                    outcomes += [
                        event for event in worker_pool.run_batches() if not isinstance(event[2], int)
                    ]
        return queues, outcomes

    return run


def test_each_task_has_one_outcome_and_fails_only_by_its_own_fault(simulate):
    for seed in range(30):
        generator = random.Random(seed)
        faults, sequence_count = generator.sample(FAULTS, 3), generator.choice([1, 3, 30])
        gpu_count, workers = generator.choice([1, 2]), generator.choice([None, None, 1, 4, 9])
        _, outcomes = simulate(faults, sequence_count, gpu_count, workers, seed)
        assert len({task for _, task, _ in outcomes}) == len(outcomes) == 6 * sequence_count
        failures = Counter(worker.queue.name for worker, _, outcome in outcomes if outcome != "run")
        assert failures == {name: 2 for name in faults if name in ("sequence", "memory")}


def test_idle_worker_of_another_tracker_causes_no_endless_retries(simulate):
    _, outcomes = simulate(["none", "memory"], 1, gpu_count=2, workers=6, seed=1)
    assert [outcome == "run" for _, _, outcome in outcomes] == [True, True, False, False]


@pytest.mark.parametrize(("gpu_count", "workers"), [(1, None), (2, None), (2, 16)])
def test_failures_on_one_sequence_leave_the_others_shared_on_every_gpu(simulate, gpu_count, workers):
    (queue,), outcomes = simulate(["sequence"], 30, gpu_count, workers)
    assert queue.sharing.refusal is None
    assert all((worker.server is not None) == (outcome == "run") for worker, _, outcome in outcomes)
    servers = {worker.server for worker, _, _ in outcomes} - {None}
    assert sorted(server.gpu for server in servers) == ["0", "1"][:gpu_count]


def test_drift_module_on_the_gpu_is_not_loaded_by_each_client(simulate):
    _, outcomes = simulate(["none"], 30, drift_needs_device=True)
    assert {worker.server for worker, _, _ in outcomes} == {None}
