"""The command without a verb: Hydra composes a config, and the run that it names is trained."""

import os
import sys

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from rlframe.cli.terminal import showing_progress
from rlframe.config.compose import checked_job, explaining_config_errors
from rlframe.config.job import Job
from rlframe.config.overrides import normalize_override
from rlframe.runs.folder import RunFolder
from rlframe.runs.naming import path_for
from rlframe.training.run import run_job

# What conf/config.yaml tells Hydra, for when the primary config is a run's stored one.
_NO_HYDRA_FILES = ["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none"]


def main(arguments: list[str]) -> None:
    flags, overrides = _split(arguments)
    if any(flag.startswith(("-cp", "--config-path")) for flag in flags):
        overrides += _NO_HYDRA_FILES
    composed = []

    @hydra.main("pkg://rlframe.conf", "config", version_base="1.3")
    def collect(config: DictConfig) -> None:
        composed.append((config, HydraConfig.get()))

    sys.argv[1:] = [*flags, *overrides]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors rather than print them
    with explaining_config_errors(overrides):
        collect()
        jobs = [checked_job(config, hydra_config) for config, hydra_config in composed]
    for job in jobs:
        train_on_terminal(job)


def train_on_terminal(job: Job) -> RunFolder:
    folder = RunFolder(path_for(job))
    with showing_progress() as show:
        run_job(job, folder, show)
    return folder


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Hydra's parser wants the overrides side by side, and users put flags among them."""
    overrides = [word for word in arguments if word.startswith("~") or ("=" in word and word[0] != "-")]
    return [word for word in arguments if word not in overrides], list(map(normalize_override, overrides))
