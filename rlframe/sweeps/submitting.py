"""The launchers that go through submitit: SLURM, and its local stand-in."""

import logging
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

from omegaconf import DictConfig

from rlframe.config.schema import Settings
from rlframe.errors import UsageError
from rlframe.runs.folder import RunFolder
from rlframe.runs.queue import QueueEntry
from rlframe.sweeps.launching import Launch, most_cpus, passing_on_signals, share_of_cpus
from rlframe.sweeps.task import Judge, Task
from rlframe.system import slurm
from rlframe.system.resources import usable_cpus
from rlframe.system.signals import StopRequest
from rlframe.text import plural

log = logging.getLogger(__name__)

_LARGEST_ARRAY = 1_000  # SLURM's default MaxArraySize is 1001


class SubmititLaunch(Launch):
    """submitit_local, which starts every job at once."""

    keeps_logs = True

    def __init__(self, master: DictConfig) -> None:
        super().__init__(master)
        for key in ("nodes", "tasks_per_node"):
            if self._options[key] != 1:
                raise UsageError(f"hydra.launcher.{key}: a run is one task on one node. Leave it at 1.")
        if self._options.timeout_min < 1:
            raise UsageError("hydra.launcher.timeout_min must be at least 1.")

    def parallel_jobs(self, runs: Sequence[Settings]) -> int:
        return max(1, usable_cpus() // most_cpus(runs))

    def sweep_folder(self, output_dir: Path) -> Path:
        folder = super().sweep_folder(output_dir)
        if any(text in str(folder) for text in ("%", "${", "\\", "'", '"')) or not str(folder).isprintable():
            raise UsageError(
                f"submitit cannot keep its logs in {str(folder)!r}, since it or SLURM reads some of those "
                "characters as patterns. Set hydra.sweep.dir to a plainer path."
            )
        return folder

    def start(
        self, runs: dict[RunFolder, Settings], sweep: Path, stop: StopRequest, judge: Judge | None
    ) -> None:
        cpus = share_of_cpus(list(runs.values()), len(runs))
        task = Task(sweep, os.getpid(), judge, cpus, through_submitit=True)
        with passing_on_signals(stop, sweep):
            with _ignoring_ctrl_c():  # inherited by submitit's controllers, which would kill their jobs
                jobs = self._submit(list(runs), task, lambda job: None)
            while not all(job.done() for job in jobs):
                time.sleep(0.2)

    def _submit(
        self, folders: list[RunFolder], task: Task, slurm_id: Callable[[Any], str | None]
    ) -> list[Any]:
        import submitit

        jobs: list[Any] = []

        def map_array(executor: Any, *arguments: Any) -> list[Any]:
            jobs.extend(submitit.Executor.map_array(executor, *arguments))
            return []

        # Hydra's launcher keeps the jobs to itself and waits for their results: for ever, if a job dies
        # on a cluster without accounting. The run folders hold the results anyway.
        with patch.object(submitit.AutoExecutor, "map_array", map_array):
            self._launch(folders, task)
        for folder, job in zip(folders, jobs, strict=True):
            errors = job.paths.stdout if self._options.stderr_to_stdout else job.paths.stderr
            if folder.queue_file.exists():  # unless it has finished already
                QueueEntry(str(task.sweep), slurm_id(job), str(errors)).write(folder)
        return jobs


class SlurmLaunch(SubmititLaunch):
    runs_here = False
    _TRIALS_AT_ONCE = 8

    def __init__(self, master: DictConfig) -> None:
        super().__init__(master)
        if not (shutil.which("sbatch") and shutil.which("srun")):
            raise UsageError(
                "There is no sbatch here. Submit from a login node, or use hydra/launcher=local."
            )
        options = self._options
        if options.signal_delay_s >= 60 * options.timeout_min:
            options.signal_delay_s = 30 * options.timeout_min
            log.warning(
                f"hydra.launcher.signal_delay_s is no less than the time limit, so each job would be "
                f"stopped as it started. Using {options.signal_delay_s} s."
            )

    def parallel_jobs(self, runs: Sequence[Settings]) -> int:
        return self._TRIALS_AT_ONCE

    def start(
        self, runs: dict[RunFolder, Settings], sweep: Path, stop: StopRequest, judge: Judge | None
    ) -> None:
        from submitit.core.utils import FailedJobError

        self._warn_of_limits(list(runs.values()))
        task, folders, jobs = Task(sweep, os.getpid(), judge, through_submitit=True), list(runs), []
        try:
            with _outside_this_job(), redirect_stderr(StringIO()):  # submitit prints what it also raises
                for first in range(0, len(folders), _LARGEST_ARRAY):
                    jobs += self._submit(
                        folders[first : first + _LARGEST_ARRAY], task, lambda job: job.job_id
                    )
        except FailedJobError as error:
            raise UsageError(f"SLURM refused the jobs. Check the hydra.launcher settings.\n{error}") from None
        arrays = " ".join(slurm.arrays_of(job.job_id for job in jobs))
        log.info(f"Submitted {plural(len(jobs), 'run')} as SLURM job {arrays}. To stop: scancel {arrays}")

    def _warn_of_limits(self, runs: Sequence[Settings]) -> None:
        options = self._options
        if options.max_num_timeout == 0:
            log.info(
                "Note: with hydra.launcher.max_num_timeout=0, a run that meets the time limit is saved "
                "but not requeued. hydra/launcher=slurm requeues it."
            )
        if not options.cpus_per_gpu and most_cpus(runs) > (options.cpus_per_task or 1):
            log.warning(
                f"threads or env.workers asks for {most_cpus(runs)} CPUs, and each job has "
                f"{options.cpus_per_task or 1}. Raise hydra.launcher.cpus_per_task."
            )


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


@contextmanager
def _outside_this_job() -> Iterator[None]:
    """Jobs submitted from a job would inherit its allocation's variables, which srun then contradicts."""
    with patch.dict(os.environ):
        if slurm.own_job():
            for name in [name for name in os.environ if name.startswith("SLURM_") and name != "SLURM_CONF"]:
                del os.environ[name]
        yield
