"""One task of a SLURM job array, on its node: it runs Hydra jobs in turn, and requeues itself if stopped."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, setup_globals
from hydra.core.utils import run_job as run_hydra_job
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from rlframe.config.secrets import ConcealingFormatter, conceal, conceal_override
from rlframe.errors import Interrupted, RunError
from rlframe.runs import store
from rlframe.runs.queue import can_make_progress, requeue_if_due
from rlframe.system import slurm
from rlframe.system.output import ignoring_output_errors
from rlframe.system.signals import StopRequest

if TYPE_CHECKING:
    import submitit
    from submitit.core.utils import JobPaths

log = logging.getLogger(__name__)


@dataclass
class ArrayTask:
    """What submitit pickles and runs. The configs are composed at submission, so later edits do not count."""

    configs: list[DictConfig]
    context: HydraContext
    task: TaskFunction
    hydra_state: Any
    signal_delay_s: int

    def __call__(self) -> None:
        import cloudpickle
        import submitit

        Singleton.set_state(self.hydra_state)
        setup_globals()
        _log_to_stdout()
        job = submitit.JobEnvironment()
        returns = read_returns(job.paths)
        if len(returns) == len(self.configs):  # the job had ended, and the user has requeued it
            returns = []
        ended_earlier = len(returns)
        # submitit ignores SIGTERM, and on SIGUSR2 exits inside its handler, with no time to save.
        with ignoring_output_errors(), StopRequest(quiet=True) as stop:
            try:
                for config in self.configs[ended_earlier:]:
                    returns.append(self._run(config, job.job_id))
                    store.write_atomically(_returns_file(job.paths), cloudpickle.dumps(returns))
            except Interrupted as interruption:
                if len(returns) > ended_earlier:
                    interruption.run = None  # an earlier run has finished, so a requeue is not in vain
                self._requeue(interruption, stop)
                raise SystemExit(interruption.exit_code) from None  # submitit takes a return as the job's end
        for each in returns:
            each.return_value  # noqa: B018 - raises a failure, which SLURM would otherwise show as COMPLETED

    def checkpoint(self) -> "submitit.helpers.DelayedSubmission":
        """submitit requeues only a task that has this method."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)

    def _run(self, config: DictConfig, job_id: str) -> JobReturn:
        config = config.copy()  # submitit pickles this task again when it requeues
        config.hydra.job.id = job_id
        result = run_hydra_job(self.task, config, "hydra.sweep.dir", "hydra.sweep.subdir", self.context)
        result.overrides = list(map(conceal_override, result.overrides or []))  # Hydra prints them on failure
        try:
            result.return_value  # noqa: B018
        except Exception as error:  # the submitter may be unable to unpickle this class
            print(conceal("".join(traceback.format_exception(error))), end="", file=sys.stderr)
            result.return_value = RunError(conceal(f"Job {job_id} failed: {error}"))
        return result

    def _requeue(self, interruption: Interrupted, stop: StopRequest) -> None:
        from submitit.core.utils import UncompletedJobError

        def through_submitit(job: str) -> None:
            """submitit's handler counts one attempt towards max_num_timeout, even if it is retried."""
            try:
                stop.replaced_handlers[signal.SIGUSR2](signal.SIGUSR2, None)
            except UncompletedJobError:
                log.warning("Not requeued: hydra.launcher.max_num_timeout is used up. Repeat the command.")
            except subprocess.SubprocessError as error:  # submitit does not say why scontrol failed
                raise slurm.SlurmBusyError(str(error)) from None

        if os.environ.get("SUBMITIT_EXECUTOR") == "slurm":
            requeue_if_due(interruption, through_submitit, self.signal_delay_s)
        elif interruption.signal == signal.SIGUSR2 and can_make_progress(interruption):
            through_submitit("")


def read_returns(paths: "JobPaths") -> list[JobReturn]:
    """The results of those Hydra jobs in an array task that have ended, in order."""
    content = store.read_if_there(_returns_file(paths))
    return [] if content is None else pickle.loads(content)


def _returns_file(paths: "JobPaths") -> Path:
    return paths.folder / f"{paths.job_id}_returns.pkl"


def _log_to_stdout() -> None:
    printer, logger = logging.StreamHandler(sys.stdout), logging.getLogger("rlframe")
    printer.setFormatter(ConcealingFormatter())
    printer.setLevel(logging.INFO)
    logger.addHandler(printer)
    logger.setLevel(logging.DEBUG)
