import os

import pytest

from sotlab.utils.processes import get_cpu_count, get_default_worker_count


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 64),
        ({"SLURM_CPUS_PER_TASK": "1", "SLURM_CPUS_ON_NODE": "2"}, 1),  # one core with two hyperthreads
        ({"SLURM_CPUS_PER_TASK": "128"}, 64),
        ({"SLURM_CPUS_ON_NODE": "8", "SLURM_TASKS_PER_NODE": "8"}, 8),  # sbatch -n 8, without srun
        ({"SLURM_CPUS_ON_NODE": "8", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 2),
        ({"SLURM_CPUS_ON_NODE": "2", "SLURM_STEP_TASKS_PER_NODE": "4"}, 1),  # srun --overcommit
        ({"SLURM_CPUS_PER_TASK": "8", "SOTLAB_NUM_THREADS": "3"}, 3),
        ({"SLURM_CPUS_PER_TASK": "", "SLURM_CPUS_ON_NODE": "0", "SOTLAB_NUM_THREADS": "all"}, 64),
    ],
)
def test_cpu_count_follows_the_allocation(monkeypatch, variables, expected):
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", variables)
    assert (get_cpu_count(), get_default_worker_count()) == (expected, min(expected, 16))
