"""A command for a run that exists: starting over, and saying what differs from the last time."""

import itertools
import logging
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rlframe.config.job import Job
from rlframe.config.nested import select
from rlframe.config.roles import Role
from rlframe.config.schema import Settings, keys_with
from rlframe.errors import RlframeError, UsageError
from rlframe.runs import store
from rlframe.runs.folder import RunFolder
from rlframe.runs.status import Status
from rlframe.system import slurm
from rlframe.text import format_setting, plural

log = logging.getLogger(__name__)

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
        if select(values, key) == default != select(stored, key, default) and not job.types(key):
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


def warn_of_other_scoring(finished: Iterable[tuple[Job, RunFolder]]) -> None:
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
        if value is not None and (job.types(key) or key.startswith("env.eval_kwargs.")):
            raise UsageError(
                f"{folder} has finished, and its scores were measured without {key}={format_setting(value)}. "
                "`python -m rlframe eval` scores its models in other ways, and name=<any text> trains again."
            )
