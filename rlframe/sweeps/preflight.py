"""Building each job in miniature, to find the bad input that settings alone do not show."""

from collections.abc import Sequence
from contextlib import suppress

from rlframe.config.job import Job
from rlframe.config.schema import Settings
from rlframe.errors import UsageError
from rlframe.runs.identity import run_id
from rlframe.system.processes import run_forked
from rlframe.system.signals import StopRequest

_MOST_SHOWN = 5

Problems = dict[str, list[str]]
"""Each message, and the jobs that it is about."""


def check_builds(jobs: Sequence[tuple[str, Job]], stop: StopRequest, *, runs_here: bool) -> None:
    """`jobs` come with the labels to report them by."""
    problems, _ = run_forked(lambda: _problems(jobs, stop, runs_here), stop)
    stop.check()
    refuse(problems or {})  # after a crash in the user's code, the job that causes it fails alone


def refuse(problems: Problems) -> None:
    if not problems:
        return
    lines = ["Nothing was started."]
    for message, labels in list(problems.items())[:_MOST_SHOWN]:
        others = f" and {len(labels) - 1:,} more" if len(labels) > 1 else ""
        lines.append(f"With {labels[0]}{others}: {message}" if labels[0] else message)
    if len(problems) > _MOST_SHOWN:
        lines.append(f"There are {len(problems) - _MOST_SHOWN:,} more problems.")
    raise UsageError("\n".join(lines))


def _problems(jobs: Sequence[tuple[str, Job]], stop: StopRequest, runs_here: bool) -> Problems:
    verdicts: dict[tuple[str, str], str | None] = {}
    problems: Problems = {}
    for label, job in jobs:
        if stop.interruption:
            break
        settings = job.settings.model_copy(update={"seed": 0, "name": None})
        kind = run_id(settings), settings.device
        if kind not in verdicts:
            verdicts[kind] = _problem(settings, runs_here)
        if problem := verdicts[kind]:
            problems.setdefault(problem, []).append(label)
    return problems


def _problem(settings: Settings, runs_here: bool) -> str | None:
    from rlframe.algos.checks import check_device
    from rlframe.training.assembly import assembled

    with suppress(Exception, SystemExit):  # from the user's own code: that job fails, and the others go on
        try:
            if runs_here:
                check_device(settings.device)
            with assembled(_miniature(settings), {}):
                pass
        except UsageError as error:
            return str(error)
    return None


def _miniature(settings: Settings) -> Settings:
    """Needs no GPU and next to no memory, since the job may be meant for a larger machine."""
    from rlframe.envs.factory import make_recipe

    env = settings.env.model_copy(update={"n": min(settings.env.n, 2), "workers": 0})
    buffer = settings.buffer
    if buffer:
        rows = (make_recipe(env).max_episode_steps or 1) + 1 if buffer.her else 2
        buffer = buffer.model_copy(update={"policy": "per_env", "size": rows})
    return settings.model_copy(update={"env": env, "buffer": buffer, "device": "cpu", "threads": 1})
