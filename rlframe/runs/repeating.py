"""A command for a run that exists: starting over, and saying what differs from the last time."""

import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from rlframe.config.job import Job
from rlframe.errors import RlframeError, UsageError
from rlframe.runs import provenance
from rlframe.runs.folder import RunFolder
from rlframe.runs.scoring import OF_THE_HISTORY, differing
from rlframe.text import format_setting, plural

log = logging.getLogger(__name__)

_MOST_KEYS_SHOWN = 4


def start_over(folder: RunFolder) -> None:
    if int(os.environ.get("SLURM_RESTART_COUNT") or 0):
        log.info("restart=true applied when this job first started. After a requeue the run resumes.")
    elif folder.exists:
        log.info(f"Moved the existing run to {RunFolder(folder.set_aside())}")


def warn_of_other_variables(job: Job, folder: RunFolder) -> None:
    if not (job.composed and folder.hydra.is_dir()):
        return
    hydra_job = job.composed["hydra"]["job"]
    # Such as ${hydra:job.num}, which is meant to differ from one command to the next.
    passing = [name for name, value in hydra_job["env_set"].items() if re.search(r"\$\{hydra[:.]\w", value)]
    with suppress(UsageError, OSError):
        before = folder.read_env_set()
        names = sorted((before | job.env_set).keys() - {*passing, *hydra_job["env_copy"]})
        if changed := [name for name in names if before.get(name) != job.env_set.get(name)]:
            log.warning(
                f"hydra.job.env_set differs from this run's last command in {', '.join(changed)}, and is "
                "outside its identity. If that changes what is learned, add name=<any text>."
            )


def warn_of_edited_code(finished: Iterable[RunFolder]) -> None:
    if stale := [
        modules for folder in finished if (modules := provenance.changed_since(folder.provenance_file))
    ]:
        names = ", ".join(sorted(set().union(*stale)))
        log.warning(
            f"{names} changed after {plural(len(stale), 'finished run')}, whose results are the old code's."
        )


def warn_of_other_scoring(finished: Iterable[tuple[Job, RunFolder]]) -> None:
    """Such settings name no new run, and a finished one can no longer follow them."""
    unheeded = []
    for job, folder in finished:
        with suppress(RlframeError, OSError):
            stored = folder.read_settings()
            asked = [
                f"{key}={format_setting(value)}" if value is not None else f"~{key}"
                for key, value in differing(stored, job.settings, OF_THE_HISTORY).items()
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
