from types import SimpleNamespace

import pytest

from sotlab.execution.scaling import WorkerScaler, count_required_clients
from sotlab.inference import devices
from sotlab.worker.tracker_host import SharingOffer
from tests.support import write_lines


def simulate_scaling(rates, limit):
    """Return the final worker count, if `rates` gives the total frames per second of each count."""
    clock = SimpleNamespace(time=0.0)
    scaler = WorkerScaler(lambda: clock.time)
    for _ in range(100):
        count = scaler.count
        for worker in range(count):
            clock.time += 0.2 / count
            if scaler.record_frames(worker, rates[count] * 0.2 / count, 1):
                scaler.increase_count(limit)
                break
    return scaler.count


@pytest.mark.parametrize(
    ("rates", "limit", "expected"),
    [
        ({1: 100, 4: 300, 8: 500, 16: 700}, 16, 16),
        ({1: 100, 4: 300, 8: 310}, 16, 8),
        ({1: 100, 4: 300, 8: 250}, 16, 4),
        ({1: 100, 4: 80}, 16, 1),
        ({1: 100, 3: 300}, 3, 3),
        ({1: 100}, 1, 1),
    ],
)
def test_worker_count_follows_throughput_within_the_limit(rates, limit, expected):
    assert simulate_scaling(rates, limit) == expected


@pytest.mark.parametrize(("batch_seconds", "expected"), [(0.05, 16), (0.003, 24), (0.0001, 32)])
def test_fast_batches_need_more_clients(batch_seconds, expected):
    assert count_required_clients(SharingOffer(0.008, 0.002, batch_seconds), 8) == expected


@pytest.mark.parametrize(
    ("line", "directory", "limit_name", "usage"),
    [
        ("0::/slurm/job/step", "slurm/job", "memory.max", "anon"),
        ("4:memory:/slurm/job/step", "memory/slurm/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_free_memory_respects_a_parent_cgroup(tmp_path, monkeypatch, line, directory, limit_name, usage):
    monkeypatch.setattr(devices, "CGROUP_FILE", write_lines(tmp_path / "cgroup", "5:cpu:/other", line))
    monkeypatch.setattr(devices, "CGROUP_ROOT", tmp_path)
    for name, limit in ((directory, 5000), (f"{directory}/step", "max")):
        write_lines(tmp_path / name / limit_name, limit)
        write_lines(tmp_path / name / "memory.stat", f"{usage} 1200", "file 3000")
    assert devices.read_free_host_bytes() == 3800
