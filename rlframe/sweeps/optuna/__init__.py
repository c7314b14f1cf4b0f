"""Searching for good settings with Optuna, which is an extra."""

from collections.abc import Sequence

from rlframe.config.targets import require_extra
from rlframe.sweeps.composer import Composer


def tune(composer: Composer, overrides: Sequence[str]) -> None:
    require_extra("optuna", ["optuna"], "hydra/sweeper=optuna")
    from rlframe.sweeps.optuna.tuner import Tuner

    Tuner(composer, overrides).run()
