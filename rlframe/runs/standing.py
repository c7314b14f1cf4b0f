"""Where runs really stand. A killed process cannot correct its status.json, so the lock and SLURM decide."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from rlframe.errors import RlframeError
from rlframe.runs.folder import RunFolder
from rlframe.runs.status import State, Status
from rlframe.runs.ticket import Ticket
from rlframe.system import slurm

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Standing:
    folder: RunFolder
    state: State | Literal["damaged"]
    status: Status | None = None
    ticket: Ticket | None = None
    error: str | None = None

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
        return own + ([self.ticket.log] if self.ticket and self.ticket.log else [])

    def to_dict(self) -> dict[str, Any]:
        stored = self.status.model_dump(mode="json") if self.status else {}
        job = {"slurm_job": self.ticket.slurm_job} if self.ticket and self.ticket.slurm_job else {}
        return stored | job | {"state": self.state, "error": self.error, "path": str(self.folder.path)}


def survey(folders: Iterable[RunFolder], *, insist: bool = False) -> list[Standing]:
    """If SLURM does not answer, `insist` raises SlurmError. Otherwise its jobs count as gone."""
    standings = [_on_this_disk(folder) for folder in folders]
    try:
        states = slurm.job_states(job for standing in standings if (job := _awaited_job(standing)))
    except slurm.SlurmError as error:
        if insist:
            raise
        log.warning(f"SLURM does not answer, so runs that were queued there count as interrupted: {error}")
        states = {}
    return [_given_its_job(each, states.get(_awaited_job(each) or "")) for each in standings]


def _on_this_disk(folder: RunFolder) -> Standing:
    try:
        status = folder.read_status()
        if status and status.state == "finished":
            return Standing(folder, "finished", status)
        ticket = Ticket.read(folder)
        if folder.holder():
            return Standing(folder, "running", status, ticket)
        status = folder.read_status()  # it may have ended since the first look
    except (RlframeError, OSError) as error:
        with suppress(OSError):
            if folder.holder():
                return Standing(folder, "running")
        return Standing(folder, "damaged", error=str(error))
    if status and status.state in ("finished", "failed"):
        return Standing(folder, status.state, status, ticket, status.error)
    if ticket and not ticket.slurm_job and ticket.submitter_is_alive():
        return Standing(folder, "queued", status, ticket)
    return Standing(folder, "interrupted", status, ticket)


def _awaited_job(standing: Standing) -> str | None:
    job = standing.ticket.slurm_job if standing.ticket and standing.state == "interrupted" else None
    return None if job == slurm.own_job() else job  # a requeued job does not wait for itself


def _given_its_job(standing: Standing, job_state: str | None) -> Standing:
    if job_state is None:
        return standing
    stored = standing.status.state if standing.status else "queued"
    if job_state not in slurm.ENDED:
        # Some network file systems show a lock only on the node that holds it.
        return replace(
            standing, state="running" if (stored, job_state) == ("running", "RUNNING") else "queued"
        )
    standing = _on_this_disk(standing.folder)  # the job may have ended after the first look
    unrecorded = standing.status and standing.status.state in ("queued", "running")
    if job_state in slurm.CRASHED and standing.state == "interrupted" and unrecorded:
        return replace(
            standing, state="failed", error=f"SLURM job {_awaited_job(standing)} ended as {job_state}."
        )
    return standing
