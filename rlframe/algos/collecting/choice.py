"""Whether a collection may skip SB3's loop. It may not if any of the user's code would be skipped with it.

These questions come up before every collection, which may be a single step, so the answers must be quick.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

from stable_baselines3.common import off_policy_algorithm, on_policy_algorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback

from rlframe.algos.patches import is_library_code

# An override of one of these gets hold of the callback, and may read its `locals`.
_SEE_THE_CALLBACK = ("learn", "_setup_learn", "_init_callback", "collect_rollouts")
# One of these may read `action_dist.distribution`, which the engine provides in SB3's loop only.
_SEE_EACH_STEP = ("_sample_action", "_on_step")
_OF_MODEL = (*_SEE_THE_CALLBACK, *_SEE_EACH_STEP, "_update_info_buffer", "_store_transition")
_HOOKS = ("on_rollout_start", "update_locals", "on_step", "on_rollout_end")
_INNER_HOOKS = ("_on_rollout_start", "update_child_locals", "_on_step", "_on_rollout_end")
_CALLED_BY_SB3S_LOOPS = [
    (off_policy_algorithm, "should_collect_more_steps"),
    (on_policy_algorithm, "obs_as_tensor"),
    *((CallbackList, name) for name in (*_HOOKS, *_INNER_HOOKS)),
    *((BaseCallback, name) for name in _INNER_HOOKS),
]


class IdleCallback(BaseCallback):
    """One of rlframe's SB3 callbacks, which needs no calls during a collection while `is_idle` is true."""

    is_idle = True

    def _on_step(self) -> bool:
        return True


def is_idle(callback: Any) -> bool:
    if type(callback) is ConvertCallback:  # what SB3 makes of `callback=None`
        return callback.callback is None
    return IdleCallback in type(callback).__mro__ and callback.is_idle


def has_stock_loop(model: Any) -> bool:
    """Whether the model would collect in one of SB3's two loops, with no override or patch that matters."""
    methods = _methods_of_loop(type(model))  # type: ignore[arg-type]
    return methods is not None and methods.are_stock(model)


def is_stock(instance: Any, *names: str) -> bool:
    """Whether none of these methods is overridden or patched, either on a class or on the instance."""
    return _methods(type(instance), names).are_stock(instance)  # type: ignore[arg-type]


class _Methods:
    """Some methods of a class, with those that they reach through `super()`."""

    def __init__(self, cls: type, names: tuple[str, ...], others: Iterable[tuple[Any, str]] = ()) -> None:
        """`others` are more classes or modules to look at, each with the name of a function."""
        places = list(others)
        for name in names:
            owners = [cls, *(super(base, cls) for base in cls.__mro__ if name in vars(base))]
            places += [(owner, name) for owner in owners if hasattr(owner, name)]
        self._own_names = names
        self._owners, self._names = zip(*places, strict=True)
        self._verdict: tuple[list[Any], bool] = [], False

    def are_stock(self, instance: Any) -> bool:
        functions = list(map(getattr, self._owners, self._names))
        if functions != self._verdict[0]:
            self._verdict = functions, all(map(is_library_code, functions))
        return self._verdict[1] and vars(instance).keys().isdisjoint(self._own_names)


_methods = cache(_Methods)


@cache
def _methods_of_loop(cls: type) -> _Methods | None:
    """None for a class with another loop, such as MaskablePPO."""
    with_a_loop = [base for base in cls.__mro__ if "collect_rollouts" in vars(base)]
    if any(base.__module__.startswith("sb3_contrib.") for base in with_a_loop):
        return None
    return _Methods(cls, _OF_MODEL, _CALLED_BY_SB3S_LOOPS)
