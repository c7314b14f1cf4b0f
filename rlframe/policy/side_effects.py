"""Undoing what a user's code changes while a policy is evaluated, so that training goes on unaffected."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from rlframe.algos.patches import (
    GLOBAL_MODULE_HOOKS,
    MODULE_HOOKS,
    is_library_code,
    method_names,
)
from rlframe.snapshot import Baseline
from rlframe.snapshot.walk import OwnCode


def remember_model(model: BaseAlgorithm, vec_wrappers: Sequence[Any]) -> Callable[[], None]:
    """Returns a function that puts back the model's state, and that of the classes and modules it uses.

    A `predict` may count visits, and a network or a vector wrapper may keep statistics. The envs and the
    buffers are not covered.
    """
    modules = list(model.policy.modules())
    users_code = [part for part in (*vec_wrappers, *modules) if OwnCode([part]).is_own(part)]
    users_code += _users_functions(model, modules)
    if not users_code:
        return lambda: None
    roots = {"model": model} | {f"part{index}": part for index, part in enumerate(users_code)}
    context = {
        name: vars(model).get(name) for name in ("env", "replay_buffer", "rollout_buffer", "_envs_of_run")
    }
    optimizers = (vars(module).get("optimizer") for module in modules)
    skip: dict[int, Collection[str]] = {
        id(each): ("state",) for each in optimizers if isinstance(each, torch.optim.Optimizer)
    }
    skip |= {id(weights): ("grad",) for weights in model.policy.parameters()}
    return Baseline(roots, context, skip, model.device).remember(large_arrays=True)


def _users_functions(model: BaseAlgorithm, modules: list[torch.nn.Module]) -> list[Any]:
    """The overrides, patches and hooks that `predict` may reach."""
    parts = [*modules, *(module.action_dist for module in modules if hasattr(module, "action_dist"))]
    methods = [model.predict, *(getattr(part, name) for part in parts for name in method_names(type(part)))]
    hooks = [*GLOBAL_MODULE_HOOKS, *(getattr(module, name) for module in modules for name in MODULE_HOOKS)]
    return [each for each in methods if not is_library_code(each)] + [
        hook for by_id in hooks for hook in by_id.values()
    ]
