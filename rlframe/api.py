"""The Python entry points. Each imports what it needs when called, so that `import rlframe` is quick."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlframe.policy.agent import Agent


def train(overrides: Sequence[str] | str = ()) -> Path:
    """Trains, resumes or finds finished the run that the command line would, and returns its folder.

    Raises RlframeError for bad settings or a run that cannot go on, and Interrupted after a signal.
    """
    import shlex

    from rlframe.cli.train import train_on_terminal
    from rlframe.config.compose import compose_job

    words = shlex.split(overrides) if isinstance(overrides, str) else overrides
    return train_on_terminal(compose_job(words)).path


def load(run_dir: str | os.PathLike[str], which: str | int | None = None, device: str = "cpu") -> "Agent":
    """A run's policy with its own statistics, ready for raw observations.

    `which` is "best", "final" or a checkpoint's step. By default it is the first of best, final and
    the newest checkpoint that exists. Models hold pickles: load only runs that you trust.
    """
    from rlframe.policy.agent import load_agent

    return load_agent(run_dir, which, device)
