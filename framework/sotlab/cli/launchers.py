"""Hydra launchers that divide this machine's CPUs among concurrent jobs.

Those for submitit also complete a sweep if the cluster terminates some of its jobs.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus
from hydra_plugins.hydra_joblib_launcher import joblib_launcher
from hydra_plugins.hydra_joblib_launcher.config import JobLibLauncherConf
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf, LocalQueueConf, SlurmQueueConf
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import BaseSubmititLauncher

from sotlab.utils.diagnostics import Diagnostic
from sotlab.utils.processes import CPU_LIMIT_VARIABLE, get_cpu_count

EXECUTOR_ARGUMENTS = ("max_num_timeout", "python")  # submitit takes these in its constructor

_lost_jobs: list[Diagnostic] = []


class JoblibLauncher(joblib_launcher.JoblibLauncher):
    """Gives each of the concurrent jobs an equal share of the CPUs."""

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        cpu_count, job_limit = get_cpu_count(), self.joblib["n_jobs"]
        if job_limit < 0:  # -1 stands for all CPUs, which joblib counts without regard to Slurm
            job_limit = self.joblib["n_jobs"] = max(cpu_count + 1 + job_limit, 1)
        with _limit_cpus(cpu_count // max(min(job_limit, len(job_overrides)), 1)):
            return super().launch(job_overrides, initial_job_idx)


class LocalLauncher(BaseSubmititLauncher):
    """Waits for every job, where Hydra's launcher raises at the first one that has no result."""

    cluster: ClassVar[str] = "local"

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from submitit import AutoExecutor

        assert self.config is not None
        options, prefix = dict(self.params), f"{self.cluster}_"
        arguments = {prefix + key: options.pop(key) for key in EXECUTOR_ARGUMENTS if key in options}
        executor = AutoExecutor(options.pop("submitit_folder"), self.cluster, **arguments)
        common = {field.name for field in fields(BaseQueueConf)}
        parameters = {key if key in common else prefix + key: value for key, value in options.items()}
        executor.update_parameters(**parameters)
        if "mode" in (sweep := self.config.hydra.sweep):
            Path(sweep.dir).chmod(int(str(sweep.mode), 8))
        state = Singleton.get_state()
        with self._limit_job_cpus(len(job_overrides)), executor.batch():  # one job array
            jobs = {
                index: executor.submit(self, list(overrides), "hydra.sweep.dir", index, "", state)
                for index, overrides in enumerate(job_overrides, initial_job_idx)
            }
        return [_wait_for_job(job, index) for index, job in jobs.items()]

    def _limit_job_cpus(self, job_count: int) -> AbstractContextManager[None]:
        """Limit each of `job_count` jobs: submitit starts them all at once, and ignores `cpus_per_task`."""
        return _limit_cpus(self.params["cpus_per_task"] or get_cpu_count() // max(job_count, 1))


class SlurmLauncher(LocalLauncher):
    cluster = "slurm"

    def _limit_job_cpus(self, job_count: int) -> AbstractContextManager[None]:
        return nullcontext()  # each job reads its allocation from Slurm's variables


def register_launchers() -> None:
    """Make `hydra/launcher=joblib`, `submitit_local` and `submitit_slurm` select this module's launchers."""
    plugins = Plugins.instance()
    for name, launcher, config_type in (
        ("joblib", JoblibLauncher, JobLibLauncherConf),
        ("submitit_local", LocalLauncher, LocalQueueConf),
        ("submitit_slurm", SlurmLauncher, SlurmQueueConf),
    ):
        plugins.register(launcher)
        config = config_type(_target_=f"{__name__}.{launcher.__name__}")
        ConfigStore.instance().store(name, config, "hydra/launcher", replace=True)


def pop_lost_jobs() -> list[Diagnostic]:
    """Return an error for each job that the cluster has terminated since the last call."""
    errors, _lost_jobs[:] = list(_lost_jobs), []
    return errors


@contextmanager
def _limit_cpus(cpu_count: int) -> Iterator[None]:
    """Limit the jobs that the block starts to `cpu_count` CPUs each, and at least one."""
    previous = os.environ.get(CPU_LIMIT_VARIABLE)
    os.environ[CPU_LIMIT_VARIABLE] = str(max(min(cpu_count, get_cpu_count()), 1))
    try:
        yield
    finally:
        del os.environ[CPU_LIMIT_VARIABLE]
        os.environ.update({} if previous is None else {CPU_LIMIT_VARIABLE: previous})


def _wait_for_job(job: Any, index: int) -> JobReturn:
    """Return the result of submitit's `job`, or record sweep job `index` as lost and return an empty one."""
    from submitit.core.utils import UncompletedJobError

    try:
        result = job.results()[0]
        _ = result.return_value  # re-raises the job's exception, such as that of the timeout signal
        return result
    except UncompletedJobError as error:
        # submitit has no exception type for a timeout, and its local executor has no such state.
        is_timeout = job.state == "TIMEOUT" or "timed-out" in str(error) or "timed out" in str(error)
        message = (
            f"job {index} {'timed out' if is_timeout else f'was terminated ({job.state})'}; its finished "
            f"runs are stored, so repeat the command to resume"
            f"{', with a larger hydra.launcher.timeout_min' if is_timeout else ''}. Log: {job.paths.stderr}"
        )
        _lost_jobs.append(Diagnostic.error("job_timeout" if is_timeout else "job_terminated", message))
        return JobReturn(status=JobStatus.COMPLETED)
