"""What a launcher runs: one stored run, wherever the launcher has put the process."""

import copy
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from urllib.parse import quote, unquote

from omegaconf import DictConfig, open_dict, read_write

from rlframe.config.job import Job
from rlframe.errors import Interrupted, RlframeError
from rlframe.runs.folder import RunFolder
from rlframe.runs.lock import RunHeldError
from rlframe.runs.queue import QueueEntry
from rlframe.runs.status import State, Status
from rlframe.system import slurm
from rlframe.system.processes import die_with, run_forked
from rlframe.system.resources import CPU_SHARE
from rlframe.system.signals import StopRequest
from rlframe.system.slurm import NO_CHECKPOINTS, requeue_if_due
from rlframe.text import printable
from rlframe.training.run import run_job

log = logging.getLogger(__name__)

STOP_FILE = "stop"
_THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

Judge = Callable[[RunFolder, StopRequest, Status], None]
"""Sees each change of a run's status, and may ask it to stop."""


class StoredRuns:
    """Stands in for Hydra's config loader in launchers, so that no job reads a YAML file but its own."""

    @staticmethod
    def overrides_for(folder: RunFolder) -> list[str]:
        return [f"run={quote(str(folder.path))}"]  # in which OmegaConf can find no interpolation

    def load_sweep_config(self, master: DictConfig, overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(master)
        with read_write(config), open_dict(config):
            config.run = overrides[0].removeprefix("run=")
        return config


@dataclass
class Task:
    """Never raises an Exception: Hydra would hide the other jobs behind it."""

    sweep: Path
    submitter: int
    judge: Judge | None = None
    cpus: int | None = None
    """Each job's share, where they run side by side on one machine."""
    through_submitit: bool = False
    in_pool: bool = False
    import_path: list[str] = field(default_factory=lambda: list(sys.path))
    """The submitter's, on which the user's modules were found when the job was checked."""

    def __call__(self, config: DictConfig) -> None:
        folder = RunFolder(unquote(config.run))
        if self.through_submitit:
            self._as_submitit_job(folder)
        elif self.in_pool and os.getpid() != self.submitter:
            self._as_pool_job(folder, _pool_worker_stop(self.submitter))
        else:
            with StopRequest() as stop:
                self._run(folder, stop)

    def _as_pool_job(self, folder: RunFolder, stop: StopRequest) -> None:
        """One line at each end, since the summaries of parallel runs would interleave."""
        if state := self._run(folder, stop, lambda: _say(f"started      {folder}")):
            _say(f"{state:<12} {folder}")

    def _as_submitit_job(self, folder: RunFolder) -> None:
        logger = logging.getLogger("rlframe")
        printer = logging.StreamHandler(sys.stdout)
        printer.setLevel(logging.INFO)
        logger.addHandler(printer)
        logger.setLevel(logging.DEBUG)
        # submitit ignores SIGTERM, and on SIGUSR2 exits inside its handler, with no time to save.
        with StopRequest(quiet=True) as stop:
            state = self._run(folder, stop)
            if stop.interruption and state not in ("finished", "failed") and self._is_still_ours(folder):
                self._requeue(folder, stop, stop.interruption)
                raise SystemExit(stop.interruption.exit_code)  # submitit takes a result for the job's end
        if state == "failed":
            raise SystemExit(1)  # or SLURM would show the job as COMPLETED

    def _requeue(self, folder: RunFolder, stop: StopRequest, interruption: Interrupted) -> None:
        from submitit.core.utils import UncompletedJobError

        def at_time_limit(job: str) -> None:
            if folder.read_settings().callbacks.checkpoint is None:
                log.warning(NO_CHECKPOINTS)
                return
            try:
                stop.replaced_handlers[signal.SIGUSR2](signal.SIGUSR2, None)  # counts towards max_num_timeout
            except UncompletedJobError:
                log.warning("Not requeued: hydra.launcher.max_num_timeout is used up. Repeat the command.")
            except subprocess.SubprocessError as error:
                raise slurm.SlurmError(str(error)) from None

        if os.environ.get("SUBMITIT_EXECUTOR") == "slurm":
            requeue_if_due(interruption, at_time_limit)
        elif interruption.signal == signal.SIGUSR2:
            at_time_limit("")

    def _run(
        self, folder: RunFolder, stop: StopRequest, on_start: Callable[[], None] = lambda: None
    ) -> State | None:
        """The state in which the run ended, or None if it was not this job's to run."""
        stop_file = self.sweep / STOP_FILE
        if stop.interruption or stop_file.exists() or not self._is_still_ours(folder):
            return None
        on_start()
        state, code = run_forked(partial(self._train, folder, stop), stop, stop_file.exists)
        if state is None:
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            state = "failed"
            _record_failure(folder, f"The run's process {cause}.")
        if not self.through_submitit and self._is_still_ours(folder):
            folder.queue_file.unlink(missing_ok=True)
        return state

    def _train(self, folder: RunFolder, stop: StopRequest) -> State:
        if self.cpus:
            # joblib sets these to the job's share, and each env worker would inherit that many threads.
            os.environ.update(dict.fromkeys(_THREAD_POOLS, "1") | {CPU_SHARE: str(self.cpus)})
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        watch = partial(self.judge, folder, stop) if self.judge else lambda status: None
        try:
            run_job(Job(folder.read_settings()), folder, watch)
        except Interrupted:
            return "interrupted"
        except RunHeldError as error:
            log.info(f"Left alone: {error}")
            return "running"
        except (Exception, SystemExit) as error:
            message = str(error) if isinstance(error, RlframeError) else f"{type(error).__name__}: {error}"
            _record_failure(folder, message)
            return "failed"
        return "finished"

    def _is_still_ours(self, folder: RunFolder) -> bool:
        """The run may have been moved, finished by hand, or queued again by a later command."""
        entry = QueueEntry.read(folder)
        return entry is not None and entry.sweep == str(self.sweep)


@cache
def _pool_worker_stop(submitter: int) -> StopRequest:
    """Held for the worker's life: between two jobs, Ctrl-C would otherwise break the whole pool."""
    die_with(submitter)
    return StopRequest(quiet=True).__enter__()


def _record_failure(folder: RunFolder, message: str) -> None:
    log.info(f"Failed: {message}\n  log      {folder}/{folder.log_file.name}")
    # The run has recorded it already, unless it was killed or never began.
    with suppress(RlframeError, OSError), folder.claimed():
        status = folder.read_status()
        if status and status.state not in ("finished", "failed"):
            status.state, status.error = "failed", message
            status.write(folder.status_file)
            with folder.log_file.open("a", encoding="utf-8") as file:
                print(message, file=file)


def _say(line: str) -> None:
    print(printable(line) + "\n", end="", flush=True)  # one write, so that two workers' lines stay whole
