"""Which run a command means: the one with its settings and its inputs, or else a new one beside it."""

import logging
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rlframe.config.job import Job
from rlframe.config.sources import run_folder_of
from rlframe.errors import RlframeError, UsageError
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import new_path, paths_of, version_of
from rlframe.runs.inputs.declared import declared_inputs, named_modules
from rlframe.runs.inputs.importing import refuse_stale_modules, stop_falling_back
from rlframe.runs.inputs.project import Project
from rlframe.runs.inputs.record import DECLARED, Edit, Input, Record, by_key, describe
from rlframe.runs.status import Status

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    folder: RunFolder
    older: RunFolder | None = None
    """For a new run, the latest with the same settings and other inputs."""
    changes: list[Input] = field(default_factory=list)
    """Since that one."""

    @property
    def announcement(self) -> str:
        return (
            f"Starting a new run: {describe(self.changes)} changed after {self.older}. "
            "To take that run instead, add any_code=true."
        )


@dataclass(frozen=True)
class _Candidate:
    folder: RunFolder
    status: Status | None
    created: float
    changes: list[Input]

    @property
    def is_finished(self) -> bool:
        return self.status is not None and self.status.state == "finished"

    @property
    def preference(self) -> tuple[float, ...]:
        """For any_code=true, which is often added after a new run has been started and stopped again."""
        is_same_command = not any(each.kind in ("variable", "order") for each in self.changes)
        progress = self.status.step if self.status and not self.is_finished else 0
        return is_same_command, self.is_finished, progress, not self.changes, self.created

    @property
    def is_empty(self) -> bool:
        """Such as a run that failed as its env was built. The mended code may have its folder."""
        has_progress = (self.status and self.status.step) or self.folder.checkpoint_steps()
        return not (has_progress or self.folder.best.exists() or _may_be_live(self.folder, self.status))


def find_run(job: Job, project: Project, taken: Collection[Path] = ()) -> Found:
    """`taken` are the folders of the sweep's other jobs with these settings, which have other inputs."""
    stop_falling_back()
    paths, declared = paths_of(job.settings), inputs_of_command(job)
    if loaded := named_modules(job.settings) & sys.modules.keys():
        refuse_stale_modules(project.code, project.code.imported_by(loaded))
    candidates = [_assess(RunFolder(path), project, declared) for path in paths if path not in taken]
    if fitting := [each for each in candidates if job.settings.any_code or not each.changes]:
        return Found(max(fitting, key=lambda each: each.preference).folder)
    others = sorted((each for each in candidates if not each.is_empty), key=lambda each: each.created)
    version = 1 + max((version_of(path.name) for path in (*paths, *taken)), default=0)
    empty = (each.folder for each in candidates if each.is_empty)
    folder = next(empty, None) or RunFolder(new_path(job, version))
    return Found(folder, others[-1].folder, others[-1].changes) if others else Found(folder)


def inputs_of_command(job: Job) -> list[Input]:
    return [*declared_inputs(job), *_source_inputs(job)]


def take_up(folder: RunFolder, job: Job, project: Project | None) -> None:
    """Stores the code and the inputs with which a run is to start or go on. Call it under the run's lock.

    Without a `project`, the run keeps the code and the declared inputs that it has.
    """
    old, steps = folder.read_inputs(), folder.checkpoint_steps()
    if project is None and not (steps or folder.inputs_file.exists()):
        project = Project.at(Path.cwd())
    declared = inputs_of_command(job) if project else None
    project = project or Project.stored_in(folder)
    code, named = project.code, named_modules(job.settings)
    if declared is not None or not code.archived:
        project.read_code_of(job.settings)
    record = Record(
        str(code.project), project.time, by_key(old.of_kind(*DECLARED) if declared is None else declared)
    )
    if steps or declared is None:
        record.created = old.created
    if steps:
        record.inputs, record.written, record.edits = (
            project.updated(old.inputs, declared),
            old.written,
            old.edits,
        )
        if changes := project.changes(old, declared):
            refuse_changes(folder, job, changes)
            record.edits.append(Edit(describe(changes), steps[-1]))
    record.expected = by_key(code.as_input(*each) for each in code.imported_by(named).items())
    if declared is not None or code.archived != code.files.keys():
        code.save(folder.code)
    record.write(folder.inputs_file)


def refuse_changes(folder: RunFolder, job: Job, changes: list[Input]) -> None:
    if job.settings.any_code:
        return
    missing = [each for each in changes if each.digest is None]
    what = (
        f"{describe(missing)} cannot be found" if missing else f"{describe(changes)} changed after it began"
    )
    raise UsageError(
        f"{folder} cannot go on as the same run: {what}. Put back what it had, repeat its command for a "
        "new run, or add any_code=true to go on with what there is now."
    )


def accept(folder: RunFolder, job: Job, project: Project, *, keeping_declared: bool = False) -> list[Input]:
    """For any_code=true on a finished run, which then stands for these inputs too. Returns what differs."""
    record, declared = folder.read_inputs(), None if keeping_declared else inputs_of_command(job)
    if changes := project.changes(record, declared):
        refuse_changes(folder, job, changes)
        code = project.code
        modules = (code.as_input(*each) for each in code.imported_by(named_modules(job.settings)).items())
        record.accepted.append(by_key(modules) | project.updated(record.inputs, declared))
        try:
            record.write(folder.inputs_file)
        except OSError as error:
            log.warning(f"{folder} cannot remember any_code=true: {error.strerror}.")
    return changes


def _assess(folder: RunFolder, project: Project, declared: list[Input]) -> _Candidate:
    status = None
    with suppress(RlframeError, OSError):  # training reports that, or mends it
        status = folder.read_status()
    record = folder.read_inputs()
    changes = project.changes(record, declared)
    if not changes and _may_be_live(folder, status):
        changes = project.changes_in(record.expected)
    return _Candidate(folder, status, record.created, changes)


def _may_be_live(folder: RunFolder, status: Status | None) -> bool:
    if status and status.state == "finished":
        return False
    return (status is not None and status.state != "failed" and folder.queue_file.exists()) or bool(
        folder.holder()
    )


def _source_inputs(job: Job) -> Iterator[Input]:
    """A source run's id stands for its settings alone."""
    settings = job.settings
    prefill = {
        f"buffer.prefill.{n}": each
        for n, each in enumerate(settings.buffer.prefill if settings.buffer else ())
    }
    for key, source in ({"continue_from": settings.continue_from} | prefill).items():
        if source and source.run_id and (run := RunFolder(run_folder_of(source.location))).exists:
            yield Input("source", key, run.read_inputs().fingerprint)
