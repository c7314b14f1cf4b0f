"""One job of a sweep, in whichever process the launcher has started for it."""

import importlib
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import TaskFunction
from omegaconf import DictConfig

from rlframe.config import secrets
from rlframe.config.job import Job
from rlframe.errors import Interrupted, RlframeError, RunError
from rlframe.runs import queue
from rlframe.runs.folder import RunFolder
from rlframe.runs.lock import RunHeldError
from rlframe.runs.status import Status
from rlframe.system.output import ignoring_output_errors
from rlframe.system.resources import CPU_SHARE, holding_a_slot
from rlframe.system.signals import StopRequest, TrialPruned, die_with, run_forked
from rlframe.text import printable
from rlframe.training.lifecycle import run_job

log = logging.getLogger(__name__)

STOP_FILE = "stop"  # in the sweep's folder; tells all jobs to stop
_THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_SLOW_IMPORTS = ("rlframe.training.trainer", "torch._dynamo")  # torch's optimisers import _dynamo lazily

Pruner = Callable[[RunFolder, StopRequest, Status], None]
"""Is called at each change of a run's status, and may ask the run to stop."""


@dataclass(frozen=True)
class Submitter:
    """What a job needs to know about the process in which the user gave the command."""

    pid: int = field(default_factory=os.getpid)
    command: list[str] = field(default_factory=lambda: list(sys.orig_argv))
    import_path: list[str] = field(default_factory=lambda: list(sys.path))

    def __getstate__(self) -> dict[str, Any]:
        """Conceals secrets before pickling: the command holds those of all jobs, and a job knows its own."""
        return vars(self) | {"command": list(map(secrets.conceal_override, self.command))}

    def apply_to_this_process(self) -> None:
        """Lets a launcher's worker import the user's modules, and record the user's command as its own."""
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        sys.orig_argv = self.command


@dataclass(frozen=True)
class Assignment:
    """The run that a job must train, with the settings that were stored when the sweep was planned.

    The job's config could resolve differently by now, if it uses the time or continues from a live run.
    """

    folder: RunFolder
    stop: StopRequest
    pruner: Pruner | None

    def run(self) -> Status:
        watch = partial(self.pruner, self.folder, self.stop) if self.pruner else lambda status: None
        with holding_a_slot():
            return run_job(Job(self.folder.read_settings()), self.folder, watch)


current_assignment: ContextVar[Assignment | None] = ContextVar("current_assignment", default=None)


@dataclass
class SweepJob:
    """Wraps Hydra's task function. It runs in a forked process, so that a crash ends no other job."""

    task: TaskFunction
    sweep: Path
    """The sweep's folder."""
    pruner: Pruner | None = None
    cpus: int | None = None
    """Each job's share of the cores, if jobs run side by side on one machine."""
    in_pool: bool = False
    submitter: Submitter = field(default_factory=Submitter)

    def __call__(self, config: DictConfig) -> Any:
        """Returns the task's result, or None if the run was pruned or another command has taken it."""
        folder = RunFolder(HydraConfig.get().sweep.subdir)
        secrets.remember(HydraConfig.get().job.env_set)
        is_pool_worker = self.in_pool and os.getpid() != self.submitter.pid
        if is_pool_worker:
            _prepare_pool_worker(self.submitter.pid)
        with ignoring_output_errors(), StopRequest() as stop:
            if not queue.is_queued_by(self.sweep, folder):
                return None
            if stop.interruption or (self.sweep / STOP_FILE).exists():
                outcome, value = "interrupted", None
            elif is_pool_worker:  # only two lines are printed, since parallel runs' summaries would mix
                _print_state("started", folder)
                outcome, value = self._run(config, folder, stop)
                _print_state(outcome, folder)
            else:
                outcome, value = self._run(config, folder, stop)
        # If a pool worker raised the interruption, joblib would kill the other workers before they save.
        if outcome == "interrupted" and stop.interruption and not is_pool_worker:
            stop.interruption.run = folder.path
            raise stop.interruption
        if outcome in ("interrupted", "failed"):
            raise RunError(value or f"{folder} stopped before the end.")
        return value

    def _run(self, config: DictConfig, folder: RunFolder, stop: StopRequest) -> tuple[str, Any]:
        """Returns the outcome, with the task's result or an error message."""
        result, code = fork_with_torch(
            partial(self._in_child, config, Assignment(folder, stop, self.pruner)),
            stop,
            should_stop=(self.sweep / STOP_FILE).exists,
        )
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        outcome, value = result or ("failed", f"The run's process {cause}.")
        if outcome == "failed":
            log.info(f"Failed: {value}\n  log      {folder}/{folder.log_file.name}")
            queue.record_failure(folder, value)
        if "SUBMITIT_EXECUTOR" not in os.environ:  # otherwise the job may yet be requeued
            queue.withdraw(folder, self.sweep)
        return outcome, value

    def _in_child(self, config: DictConfig, assignment: Assignment) -> tuple[str, Any]:
        if self.cpus:
            # joblib sets these to the job's share, and each env worker would inherit that many threads.
            ours = [name for name in _THREAD_POOLS if name not in HydraConfig.get().job.env_set]
            os.environ.update(dict.fromkeys(ours, "1") | {CPU_SHARE: str(self.cpus)})
        self.submitter.apply_to_this_process()
        current_assignment.set(assignment)
        try:
            return "finished", self.task(config)
        except TrialPruned:
            return "pruned", None
        except Interrupted:
            return "interrupted", None
        except RunHeldError as error:
            log.info(f"Left alone: {error}")
            return "left alone", None
        except (Exception, SystemExit) as error:
            message = str(error) if isinstance(error, RlframeError) else f"{type(error).__name__}: {error}"
            return "failed", secrets.conceal(message)


def fork_with_torch(
    work: Callable[[], Any], stop: StopRequest, should_stop: Callable[[], bool] = lambda: False
) -> tuple[Any, int]:
    """Runs `work` in a forked child, and returns its result and exit code.

    The parent imports torch once for all its children. It must never compute, since OpenMP does not survive a
    fork.
    """
    for module in _SLOW_IMPORTS:
        importlib.import_module(module)
    return run_forked(work, stop, should_stop)


@cache
def _prepare_pool_worker(submitter_pid: int) -> None:
    """Catches signals for the worker's whole life. A Ctrl-C between two jobs would break the pool."""
    die_with(submitter_pid)
    StopRequest(quiet=True).__enter__()


def _print_state(state: str, folder: RunFolder) -> None:
    print(printable(f"{state:<12} {folder}") + "\n", end="", flush=True)  # one write keeps the line whole
