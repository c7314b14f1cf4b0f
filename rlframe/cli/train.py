"""The command without a verb: Hydra composes a config, and the run or the sweep that it names is trained."""

import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import hydra
from hydra._internal.callbacks import Callbacks
from hydra._internal.utils import get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from rlframe.cli.terminal import showing_progress
from rlframe.config.compose import checked_job, composing
from rlframe.config.job import Job
from rlframe.config.overrides import key_of, normalize_override
from rlframe.errors import Interrupted, UsageError
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import path_for
from rlframe.runs.queue import QueueEntry
from rlframe.sweeps.overrides import first_job, is_for_hydra
from rlframe.system import slurm
from rlframe.system.signals import StopRequest, raising_on_signals
from rlframe.system.slurm import NO_CHECKPOINTS, requeue_if_due
from rlframe.training.run import run_job

log = logging.getLogger(__name__)

# What conf/config.yaml tells Hydra, for when the primary config is a run's stored one.
_NO_HYDRA_FILES = [
    "hydra.run.dir=.",
    "hydra.sweep.dir=auto",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
]
_MULTIRUN = {"-m", "--multirun", "hydra.mode=MULTIRUN"}


def main(arguments: list[str]) -> None:
    with requeueing() as jobs:
        if job := _compose_and_sweep(arguments):
            jobs.append(job)
            train_on_terminal(job)


def train_on_terminal(job: Job) -> RunFolder:
    folder = RunFolder(path_for(job))
    with showing_progress() as show:
        run_job(job, folder, show)
    return folder


@contextmanager
def requeueing() -> Iterator[list[Job]]:
    """For a command inside the user's own SLURM job. The list takes the jobs, once they are known."""
    jobs: list[Job] = []
    try:
        with raising_on_signals():
            yield jobs
    except Interrupted as interruption:
        is_futile = interruption.signal == signal.SIGUSR2 and any(
            job.settings.callbacks.checkpoint is None for job in jobs
        )
        with StopRequest():  # SLURM answers a requeue with another signal
            if is_futile:
                requeue_if_due(interruption, lambda job: log.warning(NO_CHECKPOINTS))
            elif requeue_if_due(interruption):
                for job in jobs:  # so that, until the job is back or has ended, sweeps leave its run alone
                    with suppress(OSError):
                        QueueEntry(slurm_job=slurm.own_job()).write(RunFolder(path_for(job)))
        raise


def _compose_and_sweep(arguments: list[str]) -> Job | None:
    """Carries out a sweep or one of Hydra's own flags, or returns the job of a single run."""
    flags, overrides = _split([word for word in arguments if word not in _MULTIRUN])
    if unknown := [word for word in get_args_parser().parse_known_args(flags)[1] if word.startswith("-")]:
        raise UsageError(
            f"{unknown[0]} is not a flag. A setting is written key=value, as in algo=ppo env.id=CartPole-v1 "
            "seed=1 total_timesteps=1e5; --help has more."
        )
    if any(flag.startswith(("-cp", "--config-path")) for flag in flags):
        overrides = _NO_HYDRA_FILES + overrides
    with composing(overrides):
        first = first_job(overrides)
        if (composed := _ask_hydra(flags, first)) is None:
            return None
        config, hydra_config, loader = composed
        name, asked = hydra_config.job.config_name, not _MULTIRUN.isdisjoint(arguments)
        choices = hydra_config.runtime.choices
        is_plain = choices.get("hydra/launcher") == "basic" and choices.get("hydra/sweeper") == "grid"
        if asked or first != overrides or not is_plain or hydra_config.sweeper.params:
            master = loader.load_configuration(name, first, RunMode.RUN)
            if asked or master.hydra.mode == RunMode.MULTIRUN:
                _sweep(loader, master, [each for each in overrides if not is_for_hydra(each)])
                return None
            loader.load_configuration(name, overrides, RunMode.RUN)  # which refuses a list of values
        for override in overrides:
            if key_of(override).replace("/", ".").startswith(("hydra.launcher", "hydra.sweeper")):
                raise UsageError(f"{override} applies only to a sweep. Add -m, also for one run.")
        return checked_job(config, hydra_config)


def _ask_hydra(flags: list[str], overrides: list[str]) -> tuple[DictConfig, DictConfig, ConfigLoader] | None:
    """Always as a single run: Hydra's sweepers would write files and start jobs before all are checked."""
    composed: list[tuple] = []

    @hydra.main("pkg://rlframe.conf", "config", version_base="1.3")
    def collect(config: DictConfig) -> None:
        composed.append((config, HydraConfig.get(), GlobalHydra.instance().config_loader()))

    sys.argv[1:] = [*flags, *overrides, "hydra.mode=RUN"]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors rather than print them
    collect()
    return composed[0] if composed else None


def _sweep(loader: ConfigLoader, master: DictConfig, overrides: Sequence[str]) -> None:
    from rlframe.sweeps.composer import Composer
    from rlframe.sweeps.optuna import tune
    from rlframe.sweeps.sweep import sweep_grid

    callbacks, name = Callbacks(master), master.hydra.job.config_name
    callbacks.on_multirun_start(config=master, config_name=name)
    (tune if "n_trials" in master.hydra.sweeper else sweep_grid)(Composer(loader, master), overrides)
    callbacks.on_multirun_end(config=master, config_name=name)


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Hydra's parser wants the overrides side by side, and users put flags among them."""
    overrides = [word for word in arguments if word.startswith("~") or ("=" in word and word[0] != "-")]
    return [word for word in arguments if word not in overrides], list(map(normalize_override, overrides))
