"""`resume`: the unfinished runs under a folder, from their stored configs."""

import argparse
import logging
from pathlib import Path

import hydra
from omegaconf import DictConfig

from rlframe.cli.train import requeueing
from rlframe.config.compose import composing
from rlframe.config.job import Job
from rlframe.errors import RlframeError, RunError, UsageError
from rlframe.runs.folder import find_runs
from rlframe.runs.overview import count_states
from rlframe.runs.survey import RunInfo, survey
from rlframe.sweeps.amendments import amended, parse_amendments
from rlframe.sweeps.dispatch import Planned
from rlframe.sweeps.options import GridOptions
from rlframe.sweeps.overrides import is_for_hydra
from rlframe.sweeps.sweep import choose_launch, complete
from rlframe.text import plural

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m rlframe resume",
        description="Resumes the interrupted and failed runs under DIR, each from its own config.yaml.",
    )
    parser.add_argument("dir", metavar="DIR")
    parser.add_argument(
        "overrides",
        metavar="KEY=VALUE",
        nargs="*",
        help="a launcher, as in hydra/launcher=slurm, and settings outside a run's identity, as in threads=2",
    )
    parser.add_argument("-m", "--multirun", action="store_true", help=argparse.SUPPRESS)  # a habit; harmless
    options = parser.parse_intermixed_args(arguments)
    with requeueing(), composing(options.overrides):
        _resume(Path(options.dir).expanduser().absolute(), options.overrides)


def _resume(root: Path, overrides: list[str]) -> None:
    changes = parse_amendments([override for override in overrides if not is_for_hydra(override)])
    master = _compose(list(filter(is_for_hydra, overrides)))
    if "n_trials" in master.hydra.sweeper or master.hydra.sweeper.params:
        raise UsageError("resume starts no new runs. To go on with a study or a grid, repeat its command.")
    options, launch = GridOptions.of(master), choose_launch(master)
    infos = survey(find_runs(root))
    if not infos:
        raise UsageError(f"There are no runs under {root}.")

    plan, unreadable = [], 0
    for folder in (info.folder for info in infos if _is_wanted(info)):
        try:
            stored = folder.read_settings()
        except (RlframeError, OSError) as error:
            unreadable += 1
            log.warning(f"Cannot resume {folder}: {error}")
        else:
            plan.append(Planned(Job(amended(stored, changes)), folder, str(folder)))
    if plan:
        output_dir = Path(plan[0].job.settings.output_dir)
        complete(plan, launch, options, output_dir if root.is_relative_to(output_dir) else root)
    elif not unreadable:
        log.info(f"Nothing to resume. {count_states(infos)}.")
    if unreadable:
        raise RunError(f"{plural(unreadable, 'run')} could not be read.")


def _is_wanted(info: RunInfo) -> bool:
    return info.state != "finished" and not info.is_pruned and not info.folder.is_set_aside


def _compose(overrides: list[str]) -> DictConfig:
    with hydra.initialize_config_module("rlframe.conf", version_base="1.3"):
        return hydra.compose("config", overrides, return_hydra_config=True)
