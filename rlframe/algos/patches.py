"""Telling the libraries' own methods from those that a user has overridden or patched.

rlframe replaces some of SB3's methods. Each replacement first asks whether it would skip any user's code.
"""

import types
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch.nn.modules import module as torch_module

_STOCK_PACKAGES = {"rlframe", "stable_baselines3", "sb3_contrib", "torch"}
_CONTEXT_MANAGER = contextmanager(iter).__code__  # the wrapper that this decorator puts around any function
# fmt: off
_COMPUTING_METHODS = (
    "forward", "forward_actor", "forward_critic", "q1_forward", "extract_features", "obs_to_tensor",
    "predict", "_predict", "predict_values", "evaluate_actions", "get_distribution", "action_log_prob",
    "get_action_dist_params", "_get_action_dist_from_latent", "scale_action", "unscale_action",
    "set_training_mode", "reset_noise", "proba_distribution", "actions_from_params", "log_prob_from_params",
    "get_actions", "sample", "log_prob", "entropy", "get_std", "sample_weights", "get_noise",
)
# fmt: on

MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_MODULE_HOOKS = [getattr(torch_module, f"_global{name}") for name in MODULE_HOOKS]


def is_library_code(function: Any) -> bool:
    """Whether rlframe, SB3 or torch defines the function.

    This looks at the function's globals, since `functools.wraps` gives a patch the original's `__module__`.
    """
    function = getattr(function, "__func__", function)
    if not isinstance(function, types.FunctionType):
        return isinstance(function, types.BuiltinFunctionType)
    package = function.__globals__.get("__name__", "").partition(".")[0]
    if package not in _STOCK_PACKAGES and function.__code__ is not _CONTEXT_MANAGER:
        return False
    return not hasattr(function, "__wrapped__") or is_library_code(function.__wrapped__)


def is_patched(method: Any) -> bool:
    """Whether one of SB3's methods, or a function that it calls by name, has been replaced."""
    if not is_library_code(method):
        return True
    function = getattr(method, "__func__", method)
    return not all(is_library_code(function.__globals__[name]) for name in functions_called_by(function))


@cache
def functions_called_by(function: types.FunctionType) -> list[str]:
    """The names of the module-level functions that `function` calls, such as `polyak_update`."""
    found = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return [name for name, value in found.items() if callable(value) and not isinstance(value, type)]


def replaced_on_instance(instance: Any) -> list[str]:
    """The names of the methods that have been patched on this instance rather than on its class."""
    return [name for name in vars(instance) if callable(getattr(type(instance), name, None))]


def method_names(cls: type) -> list[str]:
    """The methods through which a network or a distribution of this class computes its outputs."""
    return [name for name in _COMPUTING_METHODS if callable(getattr(cls, name, None))]


def never_calls(model: Any, name: str, *alternatives: str) -> bool:
    """Whether a user's override of the method `name` mentions neither that name nor one of `alternatives`."""
    methods = [vars(base)[name] for base in type(model).__mro__ if name in vars(base)]
    codes = [getattr(each, "__code__", None) for each in methods if not is_library_code(each)]
    return any(code and {name, *alternatives}.isdisjoint(code.co_names) for code in codes)
