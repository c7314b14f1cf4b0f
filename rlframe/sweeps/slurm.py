"""The SLURM launcher: Hydra's jobs as job arrays through submitit, each of which requeues itself."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from rlframe.errors import Interrupted, RunError, UsageError
from rlframe.runs.requeue import can_make_progress, requeue_if_due
from rlframe.system import slurm
from rlframe.system.signals import StopRequest
from rlframe.text import plural

if TYPE_CHECKING:
    import submitit

log = logging.getLogger(__name__)

_LARGEST_ARRAY = 1_000  # SLURM's default MaxArraySize is 1001
# submitit takes these under their own names, and the others with the cluster's name in front.
_COMMON_OPTIONS = (
    *("name", "timeout_min", "nodes", "tasks_per_node", "stderr_to_stdout"),
    *("cpus_per_task", "gpus_per_node", "mem_gb"),
)


class Submitit:
    """Serves any sweeper through `launch`. rlframe's own use `submit`, and then watch the run folders."""

    def __init__(self, cluster: str, context: HydraContext, task: TaskFunction, master: DictConfig) -> None:
        """`cluster` is "slurm", or "local" for submitit's stand-in on this machine."""
        self._cluster, self._context, self._task, self._master = cluster, context, task, master
        self._options: Any = OmegaConf.to_container(master.hydra.launcher, resolve=True)
        check_options(cluster, master.hydra.launcher, Path(master.hydra.sweep.dir))

    def launch(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        jobs = list(self.submit(job_overrides, first_number))
        self.wait(jobs)
        return [_result_of(job, overrides) for job, overrides in zip(jobs, job_overrides, strict=True)]

    def submit(
        self, job_overrides: Sequence[Sequence[str]], first_number: int = 0
    ) -> Iterator["submitit.Job"]:
        """Yields the jobs in order, each as soon as SLURM has its array."""
        from submitit.core.utils import FailedJobError

        executor, ids = self._executor(), []
        surroundings = _outside_this_job if self._cluster == "slurm" else _ignoring_ctrl_c
        for first in range(0, len(job_overrides), _LARGEST_ARRAY):
            chunk = enumerate(job_overrides[first : first + _LARGEST_ARRAY], first_number + first)
            tasks = [self._array_task(overrides, number) for number, overrides in chunk]
            try:
                with surroundings(), redirect_stderr(StringIO()):  # submitit prints what it also raises
                    jobs = executor.submit_array(tasks)
            except FailedJobError as error:
                raise UsageError(
                    f"SLURM refused the jobs. Check the hydra.launcher settings.\n{error}"
                ) from None
            ids += [job.job_id for job in jobs]
            yield from jobs
        if self._cluster == "slurm":
            arrays = " ".join(slurm.arrays_of(ids))
            log.info(f"Submitted {plural(len(ids), 'run')} as SLURM job {arrays}. To stop: scancel {arrays}")

    def wait(self, jobs: Sequence["submitit.Job"]) -> None:
        """submitit alone would wait for ever for a job that died on a cluster without accounting."""
        if self._cluster != "slurm":
            while not all(job.done() for job in jobs):
                time.sleep(0.2)
            return
        for pause in slurm.pauses():
            with suppress(slurm.SlurmError):
                if set(slurm.job_states(job.job_id for job in jobs).values()) <= slurm.ENDED:
                    return
            time.sleep(pause)

    def _array_task(self, overrides: Sequence[str], number: int) -> "ArrayTask":
        config = self._context.config_loader.load_sweep_config(self._master, list(overrides))
        config.hydra.job.num = number
        return ArrayTask(config, self._context, self._task, Singleton.get_state())

    def _executor(self) -> "submitit.AutoExecutor":
        import submitit

        options, cluster = dict(self._options), self._cluster
        del options["_target_"]
        if cluster == "slurm" and options["signal_delay_s"] >= 60 * options["timeout_min"]:
            options["signal_delay_s"] = 30 * options["timeout_min"]
            log.warning(
                f"hydra.launcher.signal_delay_s is no less than the time limit, so each job would be "
                f"stopped as it started. Using {options['signal_delay_s']} s."
            )
        attempts = (
            {f"{cluster}_max_num_timeout": options.pop("max_num_timeout")} if cluster == "slurm" else {}
        )
        executor = submitit.AutoExecutor(options.pop("submitit_folder"), cluster, **attempts)
        executor.update_parameters(
            **{key if key in _COMMON_OPTIONS else f"{cluster}_{key}": value for key, value in options.items()}
        )
        return executor


def check_options(cluster: str, options: DictConfig, log_folder: Path) -> None:
    for key in ("nodes", "tasks_per_node"):
        if options[key] != 1:
            raise UsageError(f"hydra.launcher.{key}: a run is one task on one node. Leave it at 1.")
    if options.timeout_min < 1:
        raise UsageError("hydra.launcher.timeout_min must be at least 1.")
    if cluster == "slurm" and not (shutil.which("sbatch") and shutil.which("srun")):
        raise UsageError("There is no sbatch here. Submit from a login node, or use hydra/launcher=local.")
    if (
        any(text in str(log_folder) for text in ("%", "${", "\\", "'", '"'))
        or not str(log_folder).isprintable()
    ):
        raise UsageError(
            f"submitit cannot keep its logs in {str(log_folder)!r}, since it or SLURM reads some of those "
            "characters as patterns. Set hydra.sweep.dir to a plainer path."
        )


@dataclass
class ArrayTask:
    """What one task of an array runs. Its config was composed at submission, so no edit reaches it."""

    config: DictConfig
    context: HydraContext
    task: TaskFunction
    hydra_state: Any

    def __call__(self) -> JobReturn:
        import submitit

        Singleton.set_state(self.hydra_state)
        setup_globals()
        _log_to_stdout()
        config = self.config.copy()  # submitit pickles this task again when it requeues
        config.hydra.job.id = submitit.JobEnvironment().job_id
        # submitit ignores SIGTERM, and on SIGUSR2 exits inside its handler, with no time to save.
        with StopRequest(quiet=True) as stop:
            try:
                result = run_job(self.task, config, "hydra.sweep.dir", "hydra.sweep.subdir", self.context)
            except Interrupted as interruption:
                _requeue(interruption, stop)
                raise SystemExit(
                    interruption.exit_code
                ) from None  # submitit takes a result for the job's end
        result.return_value  # noqa: B018 - raises a failure, which SLURM would otherwise show as COMPLETED
        return result

    def checkpoint(self) -> "submitit.helpers.DelayedSubmission":
        """submitit requeues only a task that has this."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def _requeue(interruption: Interrupted, stop: StopRequest) -> None:
    from submitit.core.utils import UncompletedJobError

    def through_submitit(job: str) -> None:
        """Its own handler counts the attempt towards max_num_timeout."""
        try:
            stop.replaced_handlers[signal.SIGUSR2](signal.SIGUSR2, None)
        except UncompletedJobError:
            log.warning("Not requeued: hydra.launcher.max_num_timeout is used up. Repeat the command.")
        except subprocess.SubprocessError as error:
            raise slurm.SlurmError(str(error)) from None

    if os.environ.get("SUBMITIT_EXECUTOR") == "slurm":
        requeue_if_due(interruption, through_submitit)
    elif interruption.signal == signal.SIGUSR2 and can_make_progress(interruption):
        through_submitit("")


def _result_of(job: "submitit.Job", overrides: Sequence[str]) -> JobReturn:
    from submitit.core.utils import FailedJobError

    if job.paths.result_pickle.exists():
        with suppress(FailedJobError):
            return job.result()
    failure = JobReturn(list(overrides), status=JobStatus.FAILED)
    failure.return_value = RunError(f"Job {job.job_id} failed or was cancelled. See {job.paths.folder}.")
    return failure


@contextmanager
def _outside_this_job() -> Iterator[None]:
    """Jobs submitted from a job would inherit its allocation's variables, which srun then contradicts."""
    names = [name for name in os.environ if name.startswith("SLURM_") and name != "SLURM_CONF"]
    allocation = {name: os.environ.pop(name) for name in names} if slurm.own_job() else {}
    try:
        yield
    finally:
        os.environ.update(allocation)


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """submitit's local controllers inherit this, and would otherwise kill their jobs."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _log_to_stdout() -> None:
    printer, logger = logging.StreamHandler(sys.stdout), logging.getLogger("rlframe")
    printer.setLevel(logging.INFO)
    logger.addHandler(printer)
    logger.setLevel(logging.DEBUG)
