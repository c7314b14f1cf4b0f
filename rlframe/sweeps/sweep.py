"""A sweep from start to end: plan, check, start, wait, report."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from omegaconf import DictConfig

from rlframe.errors import RunError, UsageError
from rlframe.runs import provenance
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import path_for, run_id
from rlframe.runs.overview import overview
from rlframe.runs.survey import RunInfo, survey
from rlframe.sweeps.composer import Composer
from rlframe.sweeps.dispatch import Planned, dispatch, wait_for
from rlframe.sweeps.launching import Launch, PoolLaunch
from rlframe.sweeps.options import GridOptions
from rlframe.sweeps.overrides import grid
from rlframe.sweeps.preflight import Problems, check_builds, refuse
from rlframe.sweeps.submitting import SlurmLaunch, SubmititLaunch
from rlframe.system.signals import StopRequest
from rlframe.text import plural
from rlframe.training.run import import_from_working_directory, start_over

log = logging.getLogger(__name__)


def sweep_grid(composer: Composer, overrides: Sequence[str]) -> None:
    options, launch = GridOptions.of(composer.master), choose_launch(composer.master)
    combinations = grid(options.with_params(overrides), composer.loader)
    plan = plan_runs(composer, combinations)
    if len(plan) < len(combinations):
        log.info(
            f"Note: these {len(combinations):,} combinations are only {plural(len(plan), 'distinct run')}."
        )
    complete(plan, launch, options, Path(plan[0].job.settings.output_dir))


def choose_launch(master: DictConfig) -> Launch:
    kinds = {"JoblibLauncher": PoolLaunch, "LocalLauncher": SubmititLaunch, "SlurmLauncher": SlurmLaunch}
    return kinds.get(str(master.hydra.launcher._target_).rpartition(".")[2], Launch)(master)


def plan_runs(composer: Composer, combinations: Sequence[Sequence[str]]) -> list[Planned]:
    """One entry for each distinct run, or an error about every job that is not valid."""
    common = set(combinations[0]).intersection(*combinations)
    plan: dict[tuple[str, str], Planned] = {}
    problems: Problems = {}
    for overrides in combinations:
        label = " ".join(override for override in overrides if override not in common)
        try:
            job = composer.job(overrides)
        except UsageError as error:
            problems.setdefault(str(error), []).append(label)
            continue
        key = job.settings.output_dir, run_id(job.settings)
        plan.setdefault(key, Planned(job, RunFolder(path_for(job)), label))
    refuse(problems)
    return list(plan.values())


def complete(plan: Sequence[Planned], launch: Launch, options: GridOptions, output_dir: Path) -> None:
    """Runs what is neither finished nor in other hands, and ends with a table of all."""
    if not options.wait and launch.runs_here:
        raise UsageError(
            "hydra.sweeper.wait=false needs hydra/launcher=slurm: local jobs end with the command."
        )
    import_from_working_directory()
    folders = [planned.folder for planned in plan]
    runs = list(zip(plan, survey(folders), strict=True))
    due = [(planned, info) for planned, info in runs if _is_due(planned, info)]
    _announce(runs, len(due))
    started = []
    with StopRequest() as stop, closing(launch):
        if due:
            launch.sweep_folder(output_dir)  # which refuses a path that the launcher cannot use
            if options.preflight:
                jobs = [(planned.label, planned.job) for planned, _ in due]
                check_builds(jobs, stop, runs_here=launch.runs_here)
            for planned, _ in due:
                if planned.job.settings.restart:
                    start_over(planned.folder)
            started = dispatch(due, launch, output_dir, stop)
        if options.wait and not launch.runs_here:
            wait_for(started, stop)
        infos = survey(folders)
        log.info(f"\n{overview(infos)}")
        _conclude(infos, stop)


def _is_due(planned: Planned, info: RunInfo) -> bool:
    if not planned.job.settings.restart:
        return info.state != "finished" and not info.is_live
    if info.is_live:
        raise UsageError(f"restart=true: {planned.folder} is {info.state}. Stop it first.")
    return True


def _announce(runs: Sequence[tuple[Planned, RunInfo]], due: int) -> None:
    live = sum(info.is_live for _, info in runs)
    counts = {"to run": due, "already finished": len(runs) - due - live, "running or queued elsewhere": live}
    log.info(f"{plural(len(runs), 'run')}: {', '.join(f'{n:,} {kind}' for kind, n in counts.items() if n)}.")
    for note in dict.fromkeys(note for planned, _ in runs for note in planned.job.notes):
        log.info(f"Note: {note}")
    warn_of_edited_code(
        each.folder for each, info in runs if info.state == "finished" and not each.job.settings.restart
    )


def warn_of_edited_code(finished: Iterable[RunFolder]) -> None:
    recorded = (provenance.latest_start(folder.provenance_file).get("code", {}) for folder in finished)
    if stale := [modules for modules in map(provenance.changed_modules, recorded) if modules]:
        names = ", ".join(sorted(set().union(*stale)))
        log.warning(
            f"{names} changed after {plural(len(stale), 'finished run')}, whose results are the old code's."
        )


def _conclude(infos: Sequence[RunInfo], stop: StopRequest) -> None:
    if any(info.is_live for info in infos):
        log.info("The queued and running ones go on. `python -m rlframe status` shows where they stand.")
    if stop.interruption:
        log.info(f"Interrupted by {stop.interruption.signal.name}. The same command goes on from here.")
    stop.check()
    if failed := sum(info.state in ("failed", "damaged") for info in infos):
        raise RunError(
            f"{plural(failed, 'run')} failed. The same command tries again from the last checkpoint."
        )
    if stopped := sum(info.state == "interrupted" for info in infos):
        raise RunError(
            f"{plural(stopped, 'run')} stopped before the end. The same command goes on from there."
        )
