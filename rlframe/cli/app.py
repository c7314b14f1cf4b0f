"""rlframe as a Hydra application: launching one run or a sweep, and the task that each Hydra job runs."""

import logging
import os
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlframe.cli.terminal import printing_messages, showing_progress
from rlframe.config.compose import AS_RLFRAME, checked_job, composing
from rlframe.config.hydra_internals import Hydra, run_alone
from rlframe.config.limits import check_sweep
from rlframe.config.overrides import first_job, key_of, parse
from rlframe.config.targets import import_from_working_directory
from rlframe.errors import UsageError
from rlframe.runs.finding import find_run
from rlframe.runs.folder import RunFolder, leaving_no_empty_folder
from rlframe.runs.identity import run_id
from rlframe.runs.inputs.declared import project_of
from rlframe.runs.inputs.project import Project
from rlframe.runs.status import Status
from rlframe.sweeps.job import Submitter, current_assignment
from rlframe.sweeps.plan import refuse_minimising
from rlframe.system.output import ignoring_output_errors
from rlframe.system.resources import holding_a_slot
from rlframe.training.lifecycle import run_job

log = logging.getLogger(__name__)


def launch(hydra: Hydra, config_name: str, overrides: Sequence[str], *, multirun: bool | None) -> Path | None:
    """Trains one run and returns its folder, or runs a sweep. With `multirun=None`, hydra.mode decides."""
    import_from_working_directory()
    typed, overrides = overrides, [AS_RLFRAME, *overrides]
    with ignoring_output_errors(), printing_messages(), _explaining_hydras_errors(typed):
        with composing(typed):
            config = hydra.compose_config(config_name, first_job(overrides), RunMode.RUN)
        corrections = _undo_directory_settings(config)
        if multirun or (multirun is None and config.hydra.mode == RunMode.MULTIRUN):
            if str(config.hydra.sweeper.get("_target_")).endswith(".BasicSweeper"):
                check_sweep(parse(typed, hydra.config_loader))
            refuse_minimising(config.hydra.sweeper, typed)
            if _needs_hydra_logging(config):
                # Before the user's overrides, which take precedence.
                overrides.insert(1, "hydra/hydra_logging=default")
            task = Task(project=None if _has_own_sweeper(config) else _read_project(config))
            hydra.multirun(config_name, task, [*overrides, *corrections, "hydra.mode=MULTIRUN"])
            return None
        _refuse_settings_of_a_sweep(typed)
        with composing(typed):  # bad input is reported before Hydra makes a folder or calls a callback
            if corrections or first_job(overrides) != overrides:
                config = hydra.compose_config(config_name, [*overrides, *corrections], RunMode.RUN)
            config.hydra.mode = RunMode.RUN
            folder = _folder_of(config)  # an early check; `train_config` finds the run for good
        with leaving_no_empty_folder(folder):
            run_alone(hydra, config, task := Task())
        return task.last_run


@dataclass
class Task:
    """Hydra's task function."""

    submitter: Submitter = field(default_factory=Submitter)
    project: Project | None = None
    """The code at the start of the sweep, for other sweepers. rlframe's own store it with each run."""
    last_run: Path | None = None

    def __call__(self, config: DictConfig) -> float | None:
        """Returns the objective for a sweeper: the last evaluation's return, or else that of training."""
        self.submitter.apply_to_this_process()
        if assignment := current_assignment.get():
            folder, status = assignment.folder, assignment.run()
        else:
            folder, status = train_config(config, self.project)
        self.last_run = folder.path
        return status.train_return if status.eval_return is None else status.eval_return


def train_config(config: DictConfig, project: Project | None = None) -> tuple[RunFolder, Status]:
    """Trains or resumes the run that a composed config names, unless it has finished."""
    job, assignment = checked_job(config), current_assignment.get()
    if assignment and run_id(job.settings) == run_id(assignment.folder.read_settings()):
        return assignment.folder, assignment.run()  # the user's own script runs under rlframe's sweeper
    import_from_working_directory()
    project = project or Project.at(project_of(job))
    project.look_at_data_again()
    is_in_a_sweep = HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN
    found = find_run(job, project)
    # Another sweeper may ask for the same run twice in one batch, and needs a score for both jobs.
    while is_in_a_sweep and _wait_if_held(found.folder):
        if (after := find_run(job, project)).folder.path == found.folder.path:
            job = replace(job, settings=job.settings.model_copy(update={"restart": False}))
        found = after
    if found.older:
        log.info(found.announcement)
    with showing_progress() as show, holding_a_slot() if is_in_a_sweep else nullcontext():
        return found.folder, run_job(job, found.folder, show, project)


def _wait_if_held(folder: RunFolder) -> bool:
    """Waits while another process trains the run. Returns whether one did."""
    if holder := folder.holder():
        log.info(f"Waiting for {holder}, which is training {folder}.")
        while folder.holder():
            time.sleep(0.5)
    return holder is not None


def _read_project(config: DictConfig) -> Project:
    project = Project.at(Path.cwd())
    with suppress(UsageError):  # the sweeper may yet fill in what this config lacks
        project.read_code_of(checked_job(config).settings)
    return project


@contextmanager
def _explaining_hydras_errors(overrides: Sequence[str]) -> Iterator[None]:
    """Turns Hydra's errors into usage errors. One from inside the task keeps its traceback for the user."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        if any(frame.f_code is Task.__call__.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise
        with composing(overrides):
            raise


def _undo_directory_settings(config: DictConfig) -> list[str]:
    """Overrides that undo any setting by which Hydra would use another directory than the run's folder."""
    overrides = []
    if config.hydra.job.chdir:
        log.warning("hydra.job.chdir has no effect: rlframe stays in the directory that holds your modules.")
        overrides.append("hydra.job.chdir=false")
    if OmegaConf.to_container(config.hydra.run) != {"dir": "${run_folder:}"}:
        log.warning("hydra.run.dir has no effect: run folders are named by their settings, under output_dir.")
        overrides.append("hydra.run.dir=${run_folder:}")
    written: Any = OmegaConf.to_container(config.hydra.sweep)
    if written["subdir"] != "${run_folder:}":
        log.warning("hydra.sweep.subdir has no effect: run folders are named by their settings.")
        overrides.append("hydra.sweep.subdir=${run_folder:}")
    return overrides


def _needs_hydra_logging(config: DictConfig) -> bool:
    """Whether the sweeper is not rlframe's and Hydra's log is off. Such sweepers report through that log."""
    return not _has_own_sweeper(config) and config.hydra.runtime.choices["hydra/hydra_logging"] == "none"


def _has_own_sweeper(config: DictConfig) -> bool:
    return ".rlframe_plugins." in str(config.hydra.sweeper.get("_target_"))


def _refuse_settings_of_a_sweep(overrides: Sequence[str]) -> None:
    for override in overrides:
        if key_of(override).replace("/", ".").startswith(("hydra.launcher", "hydra.sweeper")):
            raise UsageError(f"{override} applies only to a sweep. Add -m, also for one run.")


def _folder_of(config: DictConfig) -> Path:
    job = checked_job(config)
    return find_run(job, Project.at(project_of(job))).folder.path


def _run_folder(*, _root_: DictConfig) -> str:
    """Resolves ${run_folder:}. Hydra creates the folder before the task can fail, so bad input gives "."."""
    try:
        path = _folder_of(_root_)
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    except (UsageError, OSError):
        return "."
    return str(path) if nearest == path or (nearest.is_dir() and os.access(nearest, os.W_OK)) else "."


def _sweep_folder(name: str, *, _root_: DictConfig) -> str:
    output_dir = Path(str(_root_.get("output_dir", "outputs"))).expanduser().absolute()
    return str(output_dir / ".sweeps" / name)


OmegaConf.register_new_resolver("run_folder", _run_folder, replace=True)
OmegaConf.register_new_resolver("sweep_folder", _sweep_folder, replace=True)
