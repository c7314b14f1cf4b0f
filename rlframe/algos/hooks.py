"""Stepping into SB3's training loop without changing the model's class."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from sb3_contrib import ARS
from stable_baselines3.common.base_class import BaseAlgorithm

from rlframe.errors import UsageError


def replaced_methods(model: BaseAlgorithm) -> list[str]:
    return [name for name in vars(model) if callable(getattr(type(model), name, None))]


def keep_hooks_out_of_saves(model: BaseAlgorithm) -> None:
    """`model.save` pickles every attribute, and its zip must load where rlframe is not installed."""
    excluded = model._excluded_save_params
    vars(model)["_excluded_save_params"] = lambda: [*excluded(), *replaced_methods(model)]


def call_at_boundaries(model: BaseAlgorithm, hook: Callable[[], None]) -> None:
    """Calls `hook` on entry to each collection, the one moment at which a run's state is whole.

    In `on_step` the transition is not yet stored. At `on_rollout_end` an update is pending.
    At `on_rollout_start` gSDE has already drawn its noise.
    """
    name = "_do_one_update" if isinstance(model, ARS) else "collect_rollouts"
    if not hasattr(model, name):
        raise UsageError(
            f"algo._target_: {type(model).__name__} has no collect_rollouts, where runs are saved. "
            "Derive it from SB3's OnPolicyAlgorithm or OffPolicyAlgorithm."
        )
    collect = getattr(model, name)

    def collect_after_hook(*args: Any, **kwargs: Any) -> Any:
        hook()
        return collect(*args, **kwargs)

    setattr(model, name, collect_after_hook)


@cache
def postpone_torch_compiler() -> None:
    """An optimiser imports it, which takes seconds, only to tell it to keep out of these methods."""

    def guarded_if_need_be(guarded: Any) -> Any:
        @wraps(guarded)
        def method(*args: Any, **kwargs: Any) -> Any:
            return (guarded if "torch._dynamo" in sys.modules else guarded.__wrapped__)(*args, **kwargs)

        return method

    for name in ("add_param_group", "state_dict", "load_state_dict", "zero_grad"):
        if hasattr(guarded := getattr(torch.optim.Optimizer, name), "__wrapped__"):
            setattr(torch.optim.Optimizer, name, guarded_if_need_be(guarded))
