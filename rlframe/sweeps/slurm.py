"""The SLURM launcher: submits Hydra's jobs as job arrays through submitit, within the site's limits."""

import logging
import os
import re
import shutil
import signal
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from rlframe.config.secrets import has_secrets
from rlframe.errors import RunError, UsageError
from rlframe.sweeps.array_task import ArrayTask, read_returns
from rlframe.system import slurm
from rlframe.system.signals import StopRequest
from rlframe.text import plural

if TYPE_CHECKING:
    import submitit

log = logging.getLogger(__name__)

_SBATCH_RETRY_SECONDS = 60
# sbatch has one exit code for all errors, so only its output tells which limit was met.
_SUBMIT_LIMIT = re.compile(r"\w*(?:Max|Grp)Submit\w*")
_ARRAY_LIMIT = "Invalid job array specification"
# submitit takes these under their own names, and the others with the cluster's name in front.
_COMMON_OPTIONS = (
    *("name", "timeout_min", "nodes", "tasks_per_node", "stderr_to_stdout"),
    *("cpus_per_task", "gpus_per_node", "mem_gb"),
)
_SETUP = [
    # SLURM 22.05 and 23.02 would bind the task to one CPU.
    'if [ -n "$SLURM_CPUS_PER_TASK" ]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi',
    "export SLURM_EXPORT_ENV=ALL",  # under --export=NONE, srun would drop what the user's setup has set
]
# The SBATCH_* variables that would override each option. By default, that is the option's name in capitals.
_MEMORY = ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"]
_SBATCH_VARIABLES = {
    **dict.fromkeys(["mem_gb", "mem", "mem_per_cpu", "mem_per_gpu"], _MEMORY),
    **dict.fromkeys(["timeout_min", "time"], ("TIMELIMIT",)),
    **dict.fromkeys(["requeue", "no_requeue"], ("REQUEUE", "NO_REQUEUE")),
    "name": ["JOB_NAME"],
    "signal_delay_s": ["SIGNAL"],
    "array_parallelism": ["ARRAY_INX", "WAIT"],
    "submitit_folder": ["OUTPUT", "ERROR", "OPEN_MODE"],
}


class Submitit:
    """Submits Hydra jobs through submitit.

    `launch` is Hydra's launcher interface, for any sweeper. rlframe's own sweepers call `submit` instead, and
    then watch the run folders.
    """

    def __init__(self, cluster: str, context: HydraContext, task: TaskFunction, master: DictConfig) -> None:
        """`cluster` is "slurm", or "local" for submitit's executor on this machine."""
        self._cluster, self._context, self._task, self._master = cluster, context, task, master
        check_options(cluster, master.hydra.launcher, Path(master.hydra.sweep.dir))
        self._options = cast(dict[str, Any], OmegaConf.to_container(master.hydra.launcher, resolve=True))
        self._runs_per_job: int = self._options.pop("runs_per_job", 1)
        self._sbatch_options = {
            key.replace("-", "_"): value
            for key, value in self._options.get("additional_parameters", {}).items()
        }
        if cluster == "slurm":
            _fit_signal_delay(self._options)

    def slurm_cluster(self) -> str | None:
        """The name of the SLURM cluster that gets the jobs."""
        chosen = (
            self._sbatch_options.get("clusters")
            or os.getenv("SBATCH_CLUSTERS")
            or os.getenv("SLURM_CLUSTERS")
        )
        return chosen or slurm.own_cluster()

    def launch(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        jobs = list(self.submit(job_overrides, first_number))
        self.wait(jobs)
        results = []
        for index, (job, overrides) in enumerate(zip(jobs, job_overrides, strict=True)):
            returns, place = read_returns(job.paths), index % self._runs_per_job
            if place < len(returns):
                result = returns[place]
            else:
                result = JobReturn(list(overrides), status=JobStatus.FAILED)
                result.return_value = RunError(
                    f"Job {job.job_id} failed or was cancelled. See {job.paths.folder}."
                )
            results.append(result)
        return results

    def submit(
        self, job_overrides: Sequence[Sequence[str]], first_number: int = 0
    ) -> Iterator["submitit.Job"]:
        """Yields the submitit job of each Hydra job, in order, as soon as it is submitted."""
        numbered, size = list(enumerate(job_overrides, first_number)), self._runs_per_job
        tasks = [self._array_task(numbered[first : first + size]) for first in range(0, len(numbered), size)]
        self._keep_secrets_private(tasks)
        if self._cluster != "slurm":
            with _ignoring_ctrl_c():
                jobs = self._executor().submit_array(tasks)
            yield from jobs
            return
        ids: list[str] = []
        try:
            for job, task in zip(self._submit_arrays(tasks), tasks, strict=True):
                ids += [job.job_id] * len(task.configs)
                yield from [job] * len(task.configs)
        finally:
            _report_submission(ids, len(numbered))

    def wait(self, jobs: Sequence["submitit.Job"]) -> None:
        """Waits for the jobs to end. Without SLURM's accounting, submitit would not notice a dead job."""
        if self._cluster != "slurm":
            while not all(job.done() for job in jobs):
                time.sleep(0.2)
            return
        for pause in slurm.pauses():
            try:
                states = slurm.job_states((job.job_id for job in jobs), self.slurm_cluster())
                if set(states.values()) <= slurm.ENDED:
                    return
            except slurm.SlurmError:
                if all(job.paths.result_pickle.exists() for job in jobs):
                    return
            time.sleep(pause)

    def _keep_secrets_private(self, tasks: list[ArrayTask]) -> None:
        """Makes submitit's folder private, since its pickles hold the text of hydra.job.env_set."""
        variables: list[Any] = [
            OmegaConf.to_container(config.hydra.job.env_set) for task in tasks for config in task.configs
        ]
        if not any(has_secrets(each.values()) for each in variables):
            return
        folder = Path(self._options["submitit_folder"])
        while "%" in str(folder):  # submitit fills in the job's id
            folder = folder.parent
        if folder.exists() and folder.stat().st_mode & 0o077:
            raise UsageError(
                f"Other users can read {folder}, where submitit would store the text of hydra.job.env_set. "
                "Leave hydra.launcher.submitit_folder at its default, or name a new or a private folder."
            )
        folder.mkdir(0o700, parents=True, exist_ok=True)

    def _submit_arrays(self, tasks: list[ArrayTask]) -> Iterator["submitit.Job"]:
        """Submits the tasks as one or more arrays, and waits whenever the site takes no more jobs.

        SLURM cannot be asked how many more jobs it would take, so a refused array is tried again at half its
        size.
        """
        throttle, overridden = (
            _ArrayThrottle(self._options["array_parallelism"]),
            self._overriding_variables(),
        )
        size = largest = slurm.largest_array()
        submitted, pauses, has_waited = 0, slurm.pauses(), False
        with StopRequest() as stop:
            while submitted < len(tasks):
                stop.check()
                count, at_once, after = throttle.next_array(min(size, len(tasks) - submitted))
                array = tasks[submitted : submitted + count]
                try:
                    with _without_variables(overridden):
                        sbatch = partial(self._sbatch, array, at_once, after)
                        jobs = slurm.retry_while_busy(sbatch, _SBATCH_RETRY_SECONDS)
                except slurm.SlurmError as error:
                    size, limit = max(1, count // 2), _SUBMIT_LIMIT.search(str(error))
                    if _ARRAY_LIMIT in str(error) and count > 1:
                        largest = size
                    elif not limit:
                        raise _explain_refusal(error) from None
                    elif count == 1:
                        if not has_waited:
                            log.info(_waiting_for_room(limit[0], submitted, len(tasks)))
                        has_waited = True
                        sleep(next(pauses), stop)
                    continue
                throttle.add(jobs[0].job_id.partition("_")[0], at_once)
                submitted, size = submitted + count, min(2 * size, largest)
                yield from jobs

    def _sbatch(self, tasks: list[ArrayTask], at_once: int, after: str | None) -> list["submitit.Job"]:
        """Submits one array, which starts once the array `after` has ended.

        Retrying is safe: if an sbatch that timed out did make a job, that job finds no task to load, and
        exits.
        """
        from submitit.core.utils import FailedJobError

        executor = self._executor(
            array_parallelism=at_once,
            setup=[*_SETUP, *(self._options["setup"] or [])],
            # This may replace the user's dependency, for which the earlier array has already waited.
            additional_parameters=self._sbatch_options
            | ({"dependency": f"afterany:{after}"} if after else {}),
        )
        try:
            with redirect_stderr(StringIO()):  # submitit prints what it also raises
                return executor.submit_array(tasks)
        except FailedJobError as error:
            drafts = Path(self._master.hydra.sweep.dir) / ".submitit"
            for draft in [*drafts.glob("*.pkl"), *drafts.glob(".submission_file_*")]:
                if not draft.is_symlink():  # hours of retries would leave thousands of these files
                    draft.unlink(missing_ok=True)
            raise slurm.error_from(str(error).strip()) from None

    def _overriding_variables(self) -> list[str]:
        """The SBATCH_* variables in the shell that sbatch would prefer to the launcher's settings."""
        names = {}
        for key, value in (self._options | self._sbatch_options).items():
            setting = key if key in self._options else f"additional_parameters.{key}"
            for name in (f"SBATCH_{suffix}" for suffix in _SBATCH_VARIABLES.get(key, [key.upper()])):
                if value is not None and name in os.environ:
                    names[name] = setting
        for name, setting in names.items():
            log.info(f"Note: {name}={os.environ[name]} is ignored in favour of hydra.launcher.{setting}.")
        return list(names)

    def _array_task(self, jobs: Sequence[tuple[int, Sequence[str]]]) -> ArrayTask:
        configs = []
        for number, overrides in jobs:
            configs.append(self._context.config_loader.load_sweep_config(self._master, list(overrides)))
            configs[-1].hydra.job.num = number
        delay = self._options.get("signal_delay_s", 0)
        return ArrayTask(configs, self._context, self._task, Singleton.get_state(), delay)

    def _executor(self, **changes: Any) -> "submitit.AutoExecutor":
        import submitit

        options, cluster = self._options | changes, self._cluster
        del options["_target_"]
        attempts = (
            {f"{cluster}_max_num_timeout": options.pop("max_num_timeout")} if cluster == "slurm" else {}
        )
        executor = submitit.AutoExecutor(options.pop("submitit_folder"), cluster, **attempts)
        executor.update_parameters(
            **{key if key in _COMMON_OPTIONS else f"{cluster}_{key}": value for key, value in options.items()}
        )
        return executor


class _ArrayThrottle:
    """Keeps all of a sweep's arrays together within array_parallelism. SLURM only limits each by itself.

    The first arrays divide the number among them. Each later array waits for an earlier one to end, and takes
    over its share.
    """

    def __init__(self, parallelism: int) -> None:
        self._free = parallelism
        self._running: deque[tuple[int, str]] = deque()

    def next_array(self, most_tasks: int) -> tuple[int, int, str | None]:
        """Returns the next array's size, how many of its tasks may run at once, and the array to wait for."""
        share, after = (min(most_tasks, self._free), None) if self._free else self._running[0]
        widest = max([share, *(other for other, _ in self._running)])
        size = max(share, most_tasks * share // widest)  # in proportion, so that the arrays end together
        return min(most_tasks, size), share, after

    def add(self, array: str, share: int) -> None:
        if self._free:
            self._free -= share
        else:
            self._running.popleft()
        self._running.append((share, array))


def check_options(cluster: str, options: DictConfig, log_folder: Path) -> None:
    for key in ("nodes", "tasks_per_node"):
        if options[key] != 1:
            raise UsageError(f"hydra.launcher.{key}: a run is one task on one node. Leave it at 1.")
    for key in ("timeout_min", "array_parallelism", "runs_per_job"):
        if key in options and not (isinstance(options[key], int) and options[key] >= 1):
            raise UsageError(f"hydra.launcher.{key} must be at least 1.")
    if cluster != "slurm" and "runs_per_job" in options:
        raise UsageError("hydra.launcher.runs_per_job needs hydra/launcher=slurm.")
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


def sleep(seconds: float, stop: StopRequest) -> None:
    """Sleeps for `seconds`, or until a signal arrives."""
    end = time.monotonic() + seconds
    while time.monotonic() < end and not stop.interruption:
        time.sleep(0.1)


def _fit_signal_delay(options: dict[str, Any]) -> None:
    if options["signal_delay_s"] >= 60 * options["timeout_min"]:
        options["signal_delay_s"] = 30 * options["timeout_min"]
        log.warning(
            f"hydra.launcher.signal_delay_s is no less than the time limit, so each job would be "
            f"stopped as it started. Using {options['signal_delay_s']} s."
        )


def _explain_refusal(error: slurm.SlurmError) -> Exception:
    if isinstance(error, slurm.SlurmBusyError):
        return RunError(f"SLURM does not answer. Repeat the command later.\n{error}")
    return UsageError(f"SLURM refused the jobs. Check the hydra.launcher settings.\n{error}")


def _waiting_for_room(limit: str, submitted: int, total: int) -> str:
    return (
        f"SLURM has {submitted:,} of {plural(total, 'job')}, and takes no more for now ({limit}). "
        "Keep this command running: it submits the rest as jobs end. "
        "hydra.launcher.runs_per_job makes fewer jobs."
    )


def _report_submission(job_of_each_run: list[str], total: int) -> None:
    if arrays := " ".join(slurm.arrays_of(job_of_each_run)):
        missing = total - len(job_of_each_run)
        runs = f"{len(job_of_each_run):,} of {total:,} runs" if missing else plural(total, "run")
        log.info(f"Submitted {runs} as SLURM job {arrays}. To stop: scancel {arrays}")
        if missing:
            log.info(f"Those jobs keep running. The same command submits the other {missing:,}.")


@contextmanager
def _without_variables(names: list[str]) -> Iterator[None]:
    """Hides these variables from sbatch.

    Inside a SLURM job it also hides the SLURM_* variables, which would describe the wrong allocation to srun.
    """
    if slurm.own_job():
        kept = ("SLURM_CONF", "SLURM_CLUSTERS")
        names = [*names, *(each for each in os.environ if each.startswith("SLURM_") and each not in kept)]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """submitit's local controller processes inherit this handler. Otherwise Ctrl-C would kill their jobs."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
