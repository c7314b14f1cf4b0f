"""What the tests of sweeps share."""

import json
import textwrap
from pathlib import Path

from cases import CLIPPED, TINY
from hydra.types import RunMode

from rlframe.config.compose import AS_RLFRAME
from rlframe.config.hydra_internals import create_hydra
from rlframe.runs.folder import find_runs
from rlframe.sweeps.plan import Planner

QUICK = [*TINY, "algo=ppo", *CLIPPED]
HELD = "env.id=sweep_toys.HeldWalk"


def write(path, text, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text).lstrip("\n"), **options)


def finish(command, code=0):
    assert command.wait() == code, command.output
    assert "Traceback" not in command.output
    return command.output


def planner_for(*overrides):
    hydra = create_hydra()
    return Planner(hydra.config_loader, hydra.compose_config("config", [AS_RLFRAME, *overrides], RunMode.RUN))


def stored(output_dir):
    """Each run's status.json, by its folder."""
    folders = find_runs(output_dir) if output_dir.exists() else []
    return {
        each.path: json.loads(each.status_file.read_text()) for each in folders if each.status_file.exists()
    }


def states(output_dir):
    return sorted(status["state"] for status in stored(output_dir).values())


def training(output_dir):
    """The runs that are past their first step."""
    return [
        run for run, status in stored(output_dir).items() if status["state"] == "running" and status["step"]
    ]


def twin(run, output_dir):
    """The run of the same settings under another output_dir."""
    (found,) = output_dir.glob(f"*/*/*-{run.name.rpartition('-')[2]}")
    return found
