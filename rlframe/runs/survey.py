"""The true state of runs. A killed process cannot correct its status.json, so the lock and SLURM decide."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from rlframe.errors import RlframeError
from rlframe.runs.folder import RunFolder
from rlframe.runs.inputs.project import Projects
from rlframe.runs.queue import QueueEntry
from rlframe.runs.status import State, Status
from rlframe.system import slurm
from rlframe.text import plural

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunInfo:
    """A run as a survey finds it. Its `state` may be truer than that of its `status`."""

    folder: RunFolder
    state: State | Literal["damaged"]
    status: Status | None = None
    entry: QueueEntry | None = None
    error: str | None = None
    is_unconfirmed: bool = False
    """Its SLURM job could not be looked up, and may be gone."""

    @property
    def is_live(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def is_pruned(self) -> bool:
        return self.state == "interrupted" and self.status is not None and self.status.pruned is not None

    @property
    def logs(self) -> list[str]:
        """A job that died before its run began has only the launcher's."""
        own = [f"{self.folder}/{self.folder.log_file.name}"] if self.folder.log_file.exists() else []
        return own + ([self.entry.log] if self.entry and self.entry.log else [])

    def changed_inputs(self, projects: Projects) -> list[str]:
        """The code and data that are no longer as the run had them."""
        with suppress(OSError):
            return [each.label for each in projects.changed_since(self.folder.read_inputs())]
        return []

    def to_dict(self, projects: Projects) -> dict[str, Any]:
        stored = self.status.model_dump(mode="json") if self.status else {}
        job: dict[str, Any] = (
            {"slurm_job": self.entry.slurm_job} if self.entry and self.entry.slurm_job else {}
        )
        job |= {"unconfirmed": True} if self.is_unconfirmed else {}
        job |= {"changed_code": changed} if (changed := self.changed_inputs(projects)) else {}
        return stored | job | {"state": self.state, "error": self.error, "path": str(self.folder.path)}


def survey(folders: Iterable[RunFolder], *, insist: bool = False) -> list[RunInfo]:
    """If SLURM cannot be asked about a job, `insist` raises SlurmError. Otherwise the job counts as alive."""
    infos = [_on_this_disk(folder) for folder in folders]
    by_cluster: dict[str | None, dict[int, str]] = defaultdict(dict)
    for index, info in enumerate(infos):
        if info.entry and (job := _awaited_job(info)):
            by_cluster[info.entry.cluster][index] = job
    for cluster, jobs in by_cluster.items():
        try:
            states = slurm.job_states(jobs.values(), cluster)
        except slurm.SlurmError as error:
            if insist:
                raise
            _warn_of_unknown_jobs(len(jobs), cluster, error)
            for index in jobs:
                infos[index] = _unconfirmed(infos[index])
        else:
            for index, job in jobs.items():
                infos[index] = _given_its_job(infos[index], states.get(job))
    return infos


def _on_this_disk(folder: RunFolder) -> RunInfo:
    try:
        status = folder.read_status()
        if status and status.state == "finished":
            return RunInfo(folder, "finished", status)
        entry = QueueEntry.read(folder)
        if folder.holder():
            return RunInfo(folder, "running", status, entry)
        status = folder.read_status()  # it may have ended since the first look
    except (RlframeError, OSError) as error:
        with suppress(OSError):
            if folder.holder():
                return RunInfo(folder, "running")
        return RunInfo(folder, "damaged", error=str(error))
    if status and status.state in ("finished", "failed"):
        return RunInfo(folder, status.state, status, entry, status.error)
    if entry and not entry.slurm_job and entry.submitter_is_alive():
        return RunInfo(folder, "queued", status, entry)
    return RunInfo(folder, "interrupted", status, entry)


def _awaited_job(info: RunInfo) -> str | None:
    if not (info.entry and info.entry.slurm_job and info.state == "interrupted"):
        return None
    is_own = info.entry.slurm_job == slurm.own_job() and info.entry.cluster in (None, slurm.own_cluster())
    return None if is_own else info.entry.slurm_job  # a requeued job does not wait for itself


def _unconfirmed(info: RunInfo) -> RunInfo:
    is_running = info.status is not None and info.status.state == "running"
    return replace(info, state="running" if is_running else "queued", is_unconfirmed=True)


def _warn_of_unknown_jobs(runs: int, cluster: str | None, error: slurm.SlurmError) -> None:
    log.warning(
        f"SLURM cannot be asked about {plural(runs, 'run')}{f' on the cluster {cluster}' if cluster else ''} "
        f"({error}). They count as queued or running, and sweeps leave them alone. "
        "If a run's job is gone, delete the .ticket in its folder."
    )


def _given_its_job(info: RunInfo, job_state: str | None) -> RunInfo:
    if job_state is None:
        return info
    stored = info.status.state if info.status else "queued"
    if job_state not in slurm.ENDED:
        # Some network file systems show a lock only on the node that holds it.
        return replace(info, state="running" if (stored, job_state) == ("running", "RUNNING") else "queued")
    info = _on_this_disk(info.folder)  # the job may have ended after the first look
    unrecorded = info.status and info.status.has_no_outcome
    if job_state in slurm.CRASHED and info.state == "interrupted" and unrecorded:
        return replace(info, state="failed", error=f"SLURM job {_awaited_job(info)} ended as {job_state}.")
    return info
