"""`check`: rehearse a run in a scratch folder, and say whether it can be trusted to resume."""

import tempfile
import textwrap
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.utils import env_override
from hydra.types import RunMode

from rlframe.cli.train import parse_command_line
from rlframe.config.compose import AS_RLFRAME, checked_job, composing
from rlframe.config.hydra_internals import create_hydra
from rlframe.config.job import Job
from rlframe.config.targets import import_from_working_directory
from rlframe.errors import WORKER_NOTE, RunError, UsageError
from rlframe.text import plural

if TYPE_CHECKING:
    from rlframe.envs.trials import Verdict

_HELP = """usage: python -m rlframe check [--config-name NAME] [--config-dir DIR] [KEY=VALUE ...]

Takes the overrides of one run, and rehearses a short version of it in a scratch folder. It tests the env's
API, whether the env and the training repeat, whether evaluation is steady, and a resume after a kill.
The exit code is 0 if all is well, 1 if not, and 2 for bad input."""


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(_HELP)
        return
    flags, overrides = parse_command_line(arguments)
    if flags.multirun or flags.cfg or flags.info:
        raise UsageError(
            "check rehearses one run. Give one value for each setting, and no -m, --cfg or --info."
        )
    import_from_working_directory()
    with composing(overrides):
        hydra = create_hydra(flags.config_path, flags.config_dir)
        job = checked_job(
            hydra.compose_config(flags.config_name or "config", [AS_RLFRAME, *overrides], RunMode.RUN)
        )
    from rlframe.envs.factory import NO_RECORDING_VARIABLE

    failures, variables = 0, job.env_set | {NO_RECORDING_VARIABLE: "1"}
    with tempfile.TemporaryDirectory(prefix="rlframe-check-") as scratch, env_override(variables):
        for name, verdict in _verdicts(job, Path(scratch)):
            failures += verdict.outcome == "FAIL"
            text = "\n".join([verdict.finding, *([f"Fix: {verdict.fix}"] if verdict.fix else [])])
            print(f"  {verdict.outcome:<5} {name:<21}{textwrap.indent(text, ' ' * 29).lstrip()}", flush=True)
    if failures:
        raise RunError(f"{plural(failures, 'check')} failed.")
    print("No check failed, and a resume was exact. The rehearsal covered only the first few episodes.")


def _verdicts(job: Job, scratch: Path) -> Iterator[tuple[str, "Verdict"]]:
    """Runs the checks in order, and yields each one's name and verdict. Stops once the rest must fail."""
    from rlframe.envs.copies import choose_workers
    from rlframe.envs.factory import make_recipe
    from rlframe.envs.trials import Verdict, check_api, check_repeats

    settings, recipe = job.settings, make_recipe(job.settings.env)
    print(f"Checking {settings.algo.name} on {settings.env.id}.", flush=True)
    try:
        trial = check_api(recipe, settings.env.n)
    except UsageError:
        raise
    except Exception as error:
        lines = getattr(error, "__notes__", None) or traceback.format_exception_only(error)
        yield "API", Verdict("FAIL", "\n".join(lines).removeprefix(WORKER_NOTE))
        return
    yield "API", trial.verdict
    if trial.verdict.outcome == "FAIL":
        return
    yield "repeatable env", (repeats := check_repeats(recipe, settings.env.n, min(trial.steps, 1_000)))
    if repeats.outcome == "FAIL":  # the other checks would only fail for the same reason
        return

    if choose_workers(recipe, settings.env).is_forced:
        yield "separate copies", Verdict("note", "its copies share one simulator, so each gets a process")

    from rlframe.training.rehearsal import Rehearsal

    rehearsal = Rehearsal(job, trial, recipe.max_episode_steps, scratch)
    yield "repeatable training", rehearsal.train()
    if not rehearsal.has_trained:
        return
    yield "engine", rehearsal.engine()
    yield "steady evaluation", rehearsal.evaluate()
    yield from (("true scores", verdict) for verdict in rehearsal.doubts_about_scores())
    if settings.callbacks.checkpoint is None:
        yield "resume", Verdict("FAIL", "this run saves no checkpoints", "Add checkpoint to callbacks.")
    elif settings.env.restore == "reset":
        yield (
            "resume",
            Verdict("FAIL", "env.restore=reset cuts episodes short", "Use auto, if the env allows."),
        )
    else:
        for method in ("replay", "snapshot"):
            yield f"resume by {method}", rehearsal.resume(method)
