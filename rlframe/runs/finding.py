"""Which run a command means: the one with its settings and its inputs, or else a new one beside it."""

import itertools
import logging
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from rlframe.config.job import Job
from rlframe.config.nested import select
from rlframe.config.roles import Role
from rlframe.config.schema import Settings, keys_with
from rlframe.config.sources import run_folder_of
from rlframe.errors import RlframeError, UsageError
from rlframe.runs import store
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import new_path, paths_of, version_of
from rlframe.runs.inputs.code import refuse_stale_modules, stop_falling_back
from rlframe.runs.inputs.declared import declared_inputs, named_modules
from rlframe.runs.inputs.project import Project
from rlframe.runs.inputs.record import DECLARED, Edit, Input, Record, by_key, describe
from rlframe.runs.status import Status
from rlframe.system import slurm
from rlframe.text import format_setting, plural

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


def store_inputs(folder: RunFolder, job: Job, project: Project | None) -> None:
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


def accept_changed_inputs(
    folder: RunFolder, job: Job, project: Project, *, keeping_declared: bool = False
) -> list[Input]:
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


_MOST_KEYS_SHOWN = 4


def start_over(folder: RunFolder) -> None:
    if _was_restarted_by_an_earlier_attempt(folder):
        log.info("restart=true applied when this job first started. After a requeue the run resumes.")
    elif folder.exists:
        log.info(f"Moved the existing run to {RunFolder(folder.set_aside())}")


def _was_restarted_by_an_earlier_attempt(folder: RunFolder) -> bool:
    """SLURM also counts attempts that never reached this command, as after a node's failure."""
    if int(os.environ.get("SLURM_RESTART_COUNT") or 0) and (job := slurm.own_job()):
        with suppress(store.DamagedError):
            return bool((status := folder.read_status()) and status.restarted_in_job == job)
    return False


def with_stored_retention(job: Job, folder: RunFolder) -> Job:
    """A command that leaves settings at their defaults must not delete what the run was told to keep."""
    stored = None
    with suppress(RlframeError):  # a new run, or a config that this command is about to write anew
        stored = None if job.settings.restart or job.is_stored else folder.read_settings().to_dict()
    if stored is None:
        return job
    values, inherited = job.settings.to_dict(), {}
    for key, default in keys_with(Role.RETENTION).items():
        if select(values, key) == default != select(stored, key, default) and not job.is_overridden(key):
            section, _, name = key.rpartition(".")
            select(values, section)[name] = inherited[key] = select(stored, key)
    notes = [
        f"{key}={value} still applies, as in the run's last command." for key, value in inherited.items()
    ]
    return replace(job, settings=Settings.from_dict(values), notes=[*job.notes, *notes]) if notes else job


def set_unresumable_progress_aside(folder: RunFolder, status: Status) -> None:
    """A run without a checkpoint starts again, so its logs and models go to <its name>.old<N> first.

    The folder itself stays, since it holds the lock and may be the output directory of a sweep's job.
    """
    if folder.checkpoint_steps():
        return
    models = [folder.best, folder.displaced, folder.path / "top"]
    has_logs = any(file.stat().st_size for file in store.entries(folder.path, "progress.csv"))
    if not (status.step > status.first_step or has_logs or folder.best.exists()):
        return
    names = (folder.path.with_name(f"{folder.path.name}.old{number}") for number in itertools.count(1))
    aside = next(path for path in names if not path.exists())
    with store.writing_atomically(aside) as copy:
        unwanted = shutil.ignore_patterns(f"{folder.lock_file.name}*", folder.queue_file.name)
        shutil.copytree(folder.path, copy, symlinks=True, ignore=unwanted, copy_function=_copy_to_disk)
    for path in models:
        store.discard(path)
    for pattern in ("progress.csv", "held_out*.json", "wandb_id.txt"):  # W&B gets a new run too
        for file in store.entries(folder.path, pattern):
            file.unlink()
    status.forget_progress()
    status.write(folder.status_file)
    log.warning(f"This run has no checkpoint, so it starts again. What it had is in {RunFolder(aside)}")


def _copy_to_disk(source: str, target: str) -> None:
    store.fsync(Path(shutil.copy2(source, target)))


def check_scoring_settings(finished: Iterable[tuple[Job, RunFolder]]) -> None:
    """Evaluation settings name no new run, and a finished one can no longer follow them.

    Refuses a command that asks for another kind of score, since the stored one would pass for its answer.
    """
    unheeded = []
    for job, folder in finished:
        try:
            stored = folder.read_settings()
        except (RlframeError, OSError):
            continue
        _refuse_another_kind_of_score(job, folder, stored)
        settings = with_stored_retention(job, folder).settings
        asked = [
            f"{key}={format_setting(value)}" if value is not None else f"~{key}"
            for key, value in settings.changes_since(stored, *keys_with(Role.CHANGES_LOGS)).items()
            if value is not None or key.startswith("env.eval_kwargs.")
        ]
        unheeded += [asked] if asked else []
    if unheeded:
        names = list(dict.fromkeys(name for asked in unheeded for name in asked))
        log.warning(
            f"{plural(len(unheeded), 'run')} finished without {', '.join(names[:_MOST_KEYS_SHOWN])}"
            f"{', ...' * (len(names) > _MOST_KEYS_SHOWN)}, and the logs and the best model stay as they are. "
            "`eval` scores saved models anew, and name=<any text> trains again."
        )


def _refuse_another_kind_of_score(job: Job, folder: RunFolder, stored: Settings) -> None:
    for key, value in job.settings.changes_since(stored, *keys_with(Role.CHANGES_SCORE)).items():
        if value is not None and (job.is_overridden(key) or key.startswith("env.eval_kwargs.")):
            raise UsageError(
                f"{folder} has finished, and its scores were measured without {key}={format_setting(value)}. "
                "`python -m rlframe eval` scores its models in other ways, and name=<any text> trains again."
            )
