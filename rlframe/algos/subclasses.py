"""Giving any SB3 algorithm rlframe's behaviour: a stock class, a user's subclass of one, or a new one.

For `class Mine(stable_baselines3.SAC)`, a run uses a class with the bases `(Mine, rlframe.algos.SAC)`.
Python then looks for a method in `Mine`, in rlframe's SAC and in SB3's, in that order. So the user's
overrides run, and their calls of `super()` reach rlframe's methods.
"""

from functools import cache
from typing import Any

import sb3_contrib
import stable_baselines3 as sb3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rlframe import algos
from rlframe.algos.base import Algorithm
from rlframe.algos.dqn import QLearning
from rlframe.errors import UsageError

COUNTERPARTS: dict[type, type[Algorithm]] = {
    sb3.A2C: algos.A2C,
    sb3.DDPG: algos.DDPG,
    sb3.DQN: algos.DQN,
    sb3.PPO: algos.PPO,
    sb3.SAC: algos.SAC,
    sb3.TD3: algos.TD3,
    sb3_contrib.ARS: algos.ARS,
    sb3_contrib.CrossQ: algos.CrossQ,
    sb3_contrib.MaskablePPO: algos.MaskablePPO,
    sb3_contrib.QRDQN: algos.QRDQN,
    sb3_contrib.RecurrentPPO: algos.RecurrentPPO,
    sb3_contrib.TQC: algos.TQC,
    sb3_contrib.TRPO: algos.TRPO,
    OffPolicyAlgorithm: algos.OffPolicy,
    OnPolicyAlgorithm: algos.OnPolicy,
    BaseAlgorithm: Algorithm,  # type: ignore[type-abstract]
}


@cache
def rlframe_class(cls: type[BaseAlgorithm]) -> type[Algorithm]:
    """The class that a run builds where `algo._target_` names `cls`."""
    ours = next(COUNTERPARTS[base] for base in cls.__mro__ if base in COUNTERPARTS)
    if ours is Algorithm and not hasattr(cls, "collect_rollouts"):
        raise UsageError(
            f"algo._target_: {cls.__name__} has no collect_rollouts, where runs are saved. "
            "Derive it from SB3's OnPolicyAlgorithm or OffPolicyAlgorithm."
        )
    if cls in COUNTERPARTS:
        return ours
    above = [
        mixin for name, kind, mixin in _ABOVE_OVERRIDES if issubclass(ours, kind) and _overrides(cls, name)
    ]
    below = [] if issubclass(cls, ours) else [ours]
    if not above and not below:
        return cls  # type: ignore[return-value]
    # Snapshots save a class's attributes under its qualified name, which must stay that of the user's own.
    names = {"__module__": cls.__module__, "__qualname__": f"<{cls.__qualname__} in rlframe>"}
    return type(cls.__name__, (*above, _PickledByUsersClass, cls, *below), names | {"_users_class": cls})


def _overrides(cls: type, name: str) -> bool:
    owner = next((base for base in cls.__mro__ if name in vars(base)), None)
    return owner is not None and owner not in COUNTERPARTS and not owner.__module__.startswith("rlframe.")


class _PickledByUsersClass:
    """Pickle cannot find a class that was made at run time, so it is told how to make it again."""

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return new_model, (self._users_class,), self.__getstate__()


def new_model(cls: type[BaseAlgorithm]) -> Algorithm:
    """Pickles name this function."""
    return object.__new__(rlframe_class(cls))


# These few steps must happen whether or not an override calls `super()`, so they go above the user's class.


class _BoundaryBeforeCollecting:
    def collect_rollouts(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._one_collection():
            return super().collect_rollouts(*args, **kwargs)  # type: ignore[misc]


class _BoundaryBeforeSearching:
    def _do_one_update(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._one_collection():
            return super()._do_one_update(*args, **kwargs)  # type: ignore[misc]


class _TargetUpdatesDuringTraining:
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._target_updates_due and "gradient_steps" in kwargs):
            return super().train(*args, **kwargs)  # type: ignore[misc]
        for steps in self._split_at_target_updates(kwargs["gradient_steps"]):
            super().train(*args, **kwargs | {"gradient_steps": steps})  # type: ignore[misc]
        return None


class _RunLeftOutOfSaves:
    def _excluded_save_params(self: Any) -> list[str]:
        return [*super()._excluded_save_params(), *self.attributes_of_run()]  # type: ignore[misc]


_ABOVE_OVERRIDES: list[tuple[str, type, type]] = [
    ("collect_rollouts", Algorithm, _BoundaryBeforeCollecting),
    ("_do_one_update", algos.ARS, _BoundaryBeforeSearching),
    ("train", QLearning, _TargetUpdatesDuringTraining),
    ("_excluded_save_params", Algorithm, _RunLeftOutOfSaves),
]
