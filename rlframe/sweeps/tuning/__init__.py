"""Searching for good settings with Optuna, which is an extra."""

import shlex
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from rlframe.errors import UsageError
from rlframe.sweeps.composer import Composer


def tune(composer: Composer, overrides: Sequence[str]) -> None:
    if not find_spec("optuna"):
        raise UsageError(
            "hydra/sweeper=optuna needs the optuna extra. Install it with:\n"
            f"  {shlex.quote(sys.executable)} -m pip install 'rlframe[optuna]'"
        )
    from rlframe.sweeps.tuning.tuner import Tuner

    Tuner(composer, overrides).run()
