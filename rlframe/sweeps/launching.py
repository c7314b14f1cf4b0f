"""Handing stored runs to the Hydra launcher that the user chose."""

import copy
import logging
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

from hydra._internal.callbacks import Callbacks
from hydra.core.config_loader import ConfigLoader
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from rlframe.config.schema import Settings
from rlframe.errors import UsageError
from rlframe.runs import slurm
from rlframe.runs.folder import RunFolder
from rlframe.runs.machine import usable_cpus
from rlframe.runs.ticket import Ticket
from rlframe.sweeps.task import STOP_FILE, Judge, StoredRuns, Task
from rlframe.text import plural
from rlframe.training.signals import StopRequest

log = logging.getLogger(__name__)

_LARGEST_ARRAY = 1_000  # SLURM's default MaxArraySize is 1001


class Launch:
    """Through any launcher that blocks until its jobs have ended. As it is, this serves `basic`."""

    runs_here = True
    keeps_logs = False

    def __init__(self, master: DictConfig) -> None:
        self._config = copy.deepcopy(master)
        OmegaConf.set_readonly(self._config.hydra, False)
        self._options = self._config.hydra.launcher

    def parallel_jobs(self, runs: Sequence[Settings]) -> int:
        """How many of these runs it makes sense to start together."""
        return 1

    def sweep_folder(self, output_dir: Path) -> Path:
        """Where each launch makes a folder of its own."""
        chosen = self._config.hydra.sweep.dir
        return output_dir / ".sweeps" if chosen == "auto" else Path(chosen).expanduser().absolute()

    def start(
        self, runs: dict[RunFolder, Settings], sweep: Path, stop: StopRequest, judge: Judge | None
    ) -> None:
        """Returns when the jobs have ended, or when SLURM has them."""
        self._launch(list(runs), Task(sweep, os.getpid(), judge))

    def close(self) -> None:
        """Ends what the launcher keeps alive between one start and the next."""

    def _launch(self, folders: Sequence[RunFolder], task: Task) -> None:
        config = copy.deepcopy(self._config)
        with open_dict(config):
            config.hydra.sweep.dir, config.hydra.sweep.subdir = str(task.sweep).replace("${", r"\${"), "."
        context = HydraContext(cast(ConfigLoader, StoredRuns()), Callbacks(config))
        launcher = Plugins.instance().instantiate_launcher(context, task, config)
        for result in launcher.launch(list(map(StoredRuns.overrides_for, folders)), initial_job_idx=0):
            result.return_value  # noqa: B018 - raises what the task raised, which would be a bug in it


class PoolLaunch(Launch):
    def __init__(self, master: DictConfig) -> None:
        super().__init__(master)
        self._wanted: int = self._options.n_jobs
        self._has_pool = False
        if self._wanted == 0:
            raise UsageError("hydra.launcher.n_jobs=0 would run nothing. Give a number, or -1 for all cores.")

    def parallel_jobs(self, runs: Sequence[Settings]) -> int:
        if self._wanted > 0:
            return self._wanted
        return max(1, (usable_cpus() + 1 + self._wanted) // _most_cpus(runs))  # joblib's -2 spares a core

    def start(
        self, runs: dict[RunFolder, Settings], sweep: Path, stop: StopRequest, judge: Judge | None
    ) -> None:
        settings = list(runs.values())
        self._options.n_jobs = parallel = min(len(runs), self.parallel_jobs(settings))
        task = Task(sweep, os.getpid(), judge, _share_of_cpus(settings, parallel), in_pool=True)
        self._has_pool |= parallel > 1
        with _passing_on_signals(stop, sweep):
            try:
                self._launch(list(runs), task)
            except BrokenExecutor:
                if not stop.interruption:  # which may have caught a worker as it started
                    log.warning("A worker of the pool was killed, and joblib has stopped the others.")

    def close(self) -> None:
        if self._has_pool:  # whose idle workers would hold up a forked submitter's exit for minutes
            from joblib.externals.loky import get_reusable_executor

            get_reusable_executor(reuse=True).shutdown(kill_workers=True)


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
        return max(1, usable_cpus() // _most_cpus(runs))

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
        cpus = _share_of_cpus(list(runs.values()), len(runs))
        task = Task(sweep, os.getpid(), judge, cpus, through_submitit=True)
        with _passing_on_signals(stop, sweep):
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
            if folder.ticket_file.exists():  # unless it has finished already
                Ticket(str(task.sweep), slurm_id(job), str(errors)).write(folder)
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
        if not options.cpus_per_gpu and _most_cpus(runs) > (options.cpus_per_task or 1):
            log.warning(
                f"threads or env.workers asks for {_most_cpus(runs)} CPUs, and each job has "
                f"{options.cpus_per_task or 1}. Raise hydra.launcher.cpus_per_task."
            )


def choose_launch(master: DictConfig) -> Launch:
    kinds = {"JoblibLauncher": PoolLaunch, "LocalLauncher": SubmititLaunch, "SlurmLauncher": SlurmLaunch}
    return kinds.get(str(master.hydra.launcher._target_).rpartition(".")[2], Launch)(master)


def _most_cpus(runs: Sequence[Settings]) -> int:
    """A trainer waits while its workers step, so a run needs the larger of the two counts, not their sum."""
    counts = (count for run in runs for count in (run.threads, run.env.workers))
    return max([1, *(count for count in counts if isinstance(count, int))])


def _share_of_cpus(runs: Sequence[Settings], parallel: int) -> int:
    cpus, wanted = usable_cpus(), parallel * _most_cpus(runs)
    if parallel > 1 and wanted > cpus:
        log.warning(
            f"{parallel} jobs at once need {wanted} CPUs, and there are {cpus}. "
            "hydra/launcher=local without n_jobs starts only as many as fit."
        )
    return max(1, cpus // parallel)


@contextmanager
def _passing_on_signals(stop: StopRequest, sweep: Path) -> Iterator[None]:
    """A signal to the submitter alone must stop the jobs too, and the launcher hides their processes."""
    with patch.object(stop, "on_signal", (sweep / STOP_FILE).touch):
        stop.check()
        yield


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
