import os
from types import SimpleNamespace

import pytest
from hydra_plugins.hydra_joblib_launcher.joblib_launcher import JoblibLauncher
from submitit.local.local import LocalExecutor

from sotlab.cli import launchers
from sotlab.utils.processes import CPU_LIMIT_VARIABLE, get_cpu_count


@pytest.fixture(autouse=True)
def twelve_granted_cpus(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "12")
    monkeypatch.delenv(CPU_LIMIT_VARIABLE, raising=False)


@pytest.mark.parametrize(
    ("job_limit", "job_count", "expected"),
    [
        (2, 9, (2, 6)),
        (-1, 3, (12, 4)),
        (-1, 40, (12, 1)),
        (-7, 40, (6, 2)),
        (20, 20, (20, 1)),
        (1, 5, (1, 12)),
    ],
)
def test_joblib_divides_the_cpus_among_its_jobs(monkeypatch, job_limit, job_count, expected):
    monkeypatch.setattr(JoblibLauncher, "launch", lambda self, *_: (self.joblib["n_jobs"], get_cpu_count()))
    assert launchers.JoblibLauncher(n_jobs=job_limit).launch([[]] * job_count, 0) == expected
    assert CPU_LIMIT_VARIABLE not in os.environ


@pytest.mark.parametrize(("cpus_per_task", "expected"), [(None, 4), (1, 1), (50, 12)])
def test_local_submitit_jobs_get_their_cpus(monkeypatch, tmp_path, cpus_per_task, expected):
    counts = []

    def submit_jobs(_, submissions):
        counts.append(get_cpu_count())
        raise InterruptedError

    monkeypatch.setattr(LocalExecutor, "_internal_process_submissions", submit_jobs)
    launcher = launchers.LocalLauncher(submitit_folder=str(tmp_path), cpus_per_task=cpus_per_task)
    launcher.config = SimpleNamespace(hydra=SimpleNamespace(sweep={}))
    with pytest.raises(InterruptedError):
        launcher.launch([[]] * 3, 0)
    assert counts == [expected] and CPU_LIMIT_VARIABLE not in os.environ
