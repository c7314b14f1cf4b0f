"""Starting the runs that need it, and waiting for them."""

import logging
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rlframe.config.job import Job
from rlframe.errors import RlframeError, unwritable_output_dir
from rlframe.runs import lock
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import run_id
from rlframe.runs.overview import count_states
from rlframe.runs.queue import SUBMITTER_LOCK, QueueEntry
from rlframe.runs.status import Status
from rlframe.runs.store import DamagedError
from rlframe.runs.survey import RunInfo, survey
from rlframe.sweeps.launching import Launch
from rlframe.sweeps.task import Judge
from rlframe.system import slurm
from rlframe.system.signals import StopRequest

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 30


@dataclass(frozen=True)
class Planned:
    job: Job
    folder: RunFolder
    label: str
    """How a message names this job among the others."""


def dispatch(
    runs: Sequence[tuple[Planned, RunInfo]],
    launch: Launch,
    output_dir: Path,
    stop: StopRequest,
    judge: Judge | None = None,
) -> list[RunFolder]:
    """Queues and starts the runs, but for any that another command has taken since it stood so."""
    with _sweep_folder(launch, output_dir) as sweep:
        queued = {}
        try:
            for planned, info in runs:
                stop.check()
                if _enqueue(planned, info, sweep):
                    queued[planned.folder] = planned.job.settings
            if queued:
                launch.start(queued, sweep, stop, judge)
        finally:
            for folder in queued:
                _withdraw(folder, sweep)
    return list(queued)


def wait_for(folders: Sequence[RunFolder], stop: StopRequest) -> None:
    """Until none is queued or running, or a signal comes."""
    began, reported = time.monotonic(), None
    while not stop.interruption:
        try:
            infos = survey(folders, insist=True)
            if not any(info.is_live for info in infos):
                return _record_crashes(infos)
            report = f"Waiting for {count_states(infos)}"
        except slurm.SlurmError as error:
            report = f"Waiting for SLURM to answer: {error}"
        if report != reported:
            log.info(reported := report)
        # A long sweep has no need to ask the controller every second.
        now = time.monotonic()
        next_look = now + min(1 + (now - began) / 30, _LONGEST_PAUSE_SECONDS)
        while time.monotonic() < next_look and not stop.interruption:
            time.sleep(0.1)
    return None


@contextmanager
def _sweep_folder(launch: Launch, output_dir: Path) -> Iterator[Path]:
    parent = launch.sweep_folder(output_dir)
    try:
        parent.mkdir(parents=True, exist_ok=True)
        sweep = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_%H-%M-%S_"), dir=parent))
        shutil.copymode(parent, sweep)  # a colleague's `status` looks at the lock
    except OSError as error:
        raise unwritable_output_dir(error) from None
    try:
        with lock.holding(sweep / SUBMITTER_LOCK):
            yield sweep
    finally:
        if not launch.keeps_logs:
            shutil.rmtree(sweep, ignore_errors=True)
            with suppress(OSError):  # another sweep is using it
                parent.rmdir()


def _enqueue(planned: Planned, info: RunInfo, sweep: Path) -> bool:
    folder, settings = planned.folder, planned.job.settings
    with suppress(lock.RunHeldError), folder.claimed():
        status = None
        with suppress(DamagedError):  # the run rebuilds it from the checkpoints
            status = folder.read_status()
        if (status and status.state == "finished") or QueueEntry.read(folder) not in (None, info.entry):
            return False
        status = status or Status(
            id=run_id(settings), state="queued", total_timesteps=settings.total_timesteps
        )
        status.state, status.error, status.pruned = "queued", None, None
        folder.write_settings(settings)
        QueueEntry(str(sweep)).write(folder)
        status.write(folder.status_file)
        return True
    return False


def _withdraw(folder: RunFolder, sweep: Path) -> None:
    """Unless SLURM has the run, no one is coming for it once the launcher has returned."""
    entry = QueueEntry.read(folder)
    if entry is None or entry.sweep != str(sweep) or entry.slurm_job:
        return
    with suppress(RlframeError, OSError), folder.claimed():
        status = folder.read_status()
        if status and status.state in ("queued", "running"):
            status.state = "interrupted"
            status.write(folder.status_file)
        if not entry.log:
            folder.queue_file.unlink()


def _record_crashes(infos: Iterable[RunInfo]) -> None:
    """SLURM soon forgets that a job failed, and the job died without saying so."""
    for info in infos:
        folder, seen = info.folder, info.status
        if info.state == "failed" and seen and seen.state != "failed":
            with suppress(RlframeError, OSError), folder.claimed():
                if QueueEntry.read(folder) == info.entry:
                    seen.model_copy(update={"state": "failed", "error": info.error}).write(folder.status_file)
