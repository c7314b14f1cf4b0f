"""The patched methods and forward hooks of a policy: listing them, and putting them on a loaded policy.

SB3 saves only a policy's weights and its constructor's arguments. `linked.py` pickles what is listed here.
"""

import logging
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

from sb3_contrib.common.maskable.distributions import MaskableDistribution
from stable_baselines3.common.distributions import Distribution
from torch import nn

from rlframe.algos.patches import replaced_on_instance
from rlframe.errors import UsageError

log = logging.getLogger(__name__)

HOOKS = {"_forward_pre_hooks": "forward pre-hook", "_forward_hooks": "forward hook"}
"""The dicts in which a module keeps its hooks, and what messages call them."""
_OPTIONS = ("with_kwargs", "always_called")  # for each, torch keeps the ids of the hooks that have it
LOST: Any = object()
"""Stands for a patch that could not be pickled."""


class Patch(NamedTuple):
    """Describes a patched method or a hook. Stored models hold these fields, as a plain tuple."""

    owner: str
    """A key of `patchable_parts`."""
    slot: str
    """The method's name, or a key of `HOOKS`."""
    code: str
    """Names the code, by which a patch that the constructor makes is recognised."""
    options: tuple[str, ...] = ()
    only_observes: bool = False

    def __str__(self) -> str:
        owner = self.owner.rstrip(".")
        what = f"{HOOKS[self.slot]} on {owner}" if self.slot in HOOKS else f"patch of {owner}.{self.slot}"
        return f"{what} ({self.code.partition(' ')[0]})"


def patchable_parts(policy: nn.Module) -> dict[str, Any]:
    """The policy's modules and their action distributions. Stored models hold these names."""
    parts: dict[str, Any] = {}
    for path, module in policy.named_modules():
        parts[f"policy.{path}"] = module
        for name, value in vars(module).items():
            if isinstance(value, Distribution | MaskableDistribution):
                parts[f"policy.{path}.{name}" if path else f"policy.{name}"] = value
    return parts


def find_patches(policy: nn.Module) -> Iterator[tuple[Patch, Any]]:
    """Yields each patch with its function. A module's hooks come in the order in which they run."""
    for owner, part in patchable_parts(policy).items():
        for name in replaced_on_instance(part):
            if package_of(method := vars(part)[name]) != "rlframe":  # the engine's last only one collection
                yield Patch(owner, name, _code_name(method)), method
        for slot in HOOKS:
            for key, hook in vars(part).get(slot, {}).items():
                options = tuple(each for each in _OPTIONS if key in vars(part).get(f"{slot}_{each}", ()))
                yield Patch(owner, slot, _code_name(hook), options), hook


def restore_patches(policy: nn.Module, saved: list[tuple[Patch, Any]]) -> None:
    """Gives a newly built policy the saved patches, apart from those that its constructor has made anew."""
    parts = patchable_parts(policy)
    hooks: dict[tuple[str, str], list[tuple[Patch, Any]]] = {}
    for patch, function in saved:
        if (part := parts.get(patch.owner)) is None:
            if not patch.only_observes:
                vars(policy)["_predict"] = partial(_refuse, patch, "the policy's class builds no such part")
        elif patch.slot in HOOKS:
            hooks.setdefault((patch.owner, patch.slot), []).append((patch, function))
        elif patch.slot not in vars(part) or _code_name(vars(part)[patch.slot]) != patch.code:
            vars(part)[patch.slot] = _usable(patch, function)
    for (owner, slot), of_module in hooks.items():
        _restore_hooks(parts[owner], slot, of_module)


def _restore_hooks(module: nn.Module, slot: str, saved: list[tuple[Patch, Any]]) -> None:
    hooks = vars(module)[slot]
    made_anew = {key: _code_name(hook) for key, hook in hooks.items()}
    for patch, function in saved:
        key = next((key for key, code in made_anew.items() if code == patch.code), None)
        if key is not None:
            del made_anew[key]
        elif function is LOST and patch.only_observes:
            continue
        else:
            register = getattr(module, f"register{slot.removesuffix('s')}")
            key = register(_usable(patch, function)).id
            for option in patch.options:
                vars(module)[f"{slot}_{option}"][key] = True
        hooks.move_to_end(key)
    for key in made_anew:  # training had removed or replaced these
        if package_of(hooks[key]) != "torch":  # a lazy layer needs its hook, which then removes itself
            del hooks[key]


def _usable(patch: Patch, function: Any) -> Callable[..., Any]:
    if function is LOST:
        return partial(_refuse, patch, "it holds a callback or something that cannot be pickled")
    return _Observer(patch, function) if patch.only_observes else function


def _refuse(patch: Patch, cause: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError(
        f"The {patch} could not be saved with the model, since {cause}. Without it, this may not be the "
        "policy that was trained. Make the change in a policy class, or with a function that refers only to "
        "the policy and to plain values, and train again."
    )


class _Observer:
    """A hook that only observes. It is turned off if it fails, since its log may exist only in training."""

    def __init__(self, patch: Patch, hook: Callable[..., Any]) -> None:
        self._patch, self._hook, self._has_failed = patch, hook, False

    def __call__(self, *args: Any) -> Any:
        try:
            return None if self._has_failed else self._hook(*args)
        except Exception as error:
            self._has_failed = True
            log.warning(f"The {self._patch} raised {error!r}. It only observes, so it is turned off.")
            return None


def inner_function(function: Any) -> Any:
    """What a call of `function` runs, if that is a partial, a bound method or an object with `__call__`."""
    while isinstance(function, partial | types.MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    call = getattr(type(function), "__call__", None)  # noqa: B004
    return call if isinstance(call, types.FunctionType) else function


def package_of(function: Any) -> str:
    """The package that defines the function. `functools.wraps` would falsify its `__module__`."""
    return str(getattr(inner_function(function), "__globals__", {}).get("__name__", "")).partition(".")[0]


def _code_name(function: Any, outer: tuple[Any, ...] = ()) -> str:
    """Names the function and those that it wraps, in a way that is the same in every process."""
    inner = inner_function(function)
    if not isinstance(inner, types.FunctionType):
        return str(getattr(inner, "__qualname__", type(inner).__qualname__))
    if not isinstance(function, partial | types.MethodType | types.FunctionType):
        return type(function).__qualname__
    names = [inner.__code__.co_qualname]
    for cell in () if inner in outer else inner.__closure__ or ():
        with suppress(ValueError):  # the variable is not assigned yet
            if isinstance(cell.cell_contents, partial | types.MethodType | types.FunctionType):
                names.append(_code_name(cell.cell_contents, (*outer, inner)))
    return " ".join(names)
