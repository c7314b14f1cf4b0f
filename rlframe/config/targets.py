"""Finding and calling the user's own classes and functions by import path."""

import importlib
import inspect
import shlex
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlframe.config.secrets import reveal
from rlframe.errors import UsageError, did_you_mean


def import_module(name: str, key: str) -> Any:
    """Errors inside the module keep their traceback; only its absence is bad input."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{key}: {name!r} is not the name of a module. Write it as package.module.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"{key}: there is no module {error.name}. Install it, or run from the directory that holds it."
        ) from None


def require_extra(extra: str, modules: Iterable[str], needed_by: str) -> None:
    if not all(map(find_spec, modules)):
        raise UsageError(
            f"{needed_by} needs the {extra} extra. Install it with:\n"
            f"  {shlex.quote(sys.executable)} -m pip install 'rlframe[{extra}]'"
        )


def locate(path: str, key: str) -> Any:
    """The object at module.Name or module:Name. `key` is the setting that names it."""
    path = reveal(path)
    module_name, _, name = path.rpartition(":" if ":" in path else ".")
    if not module_name:
        raise UsageError(f"{key}: {path!r} is not an import path. Write it as module.Name.")
    module = import_module(module_name, key)
    if not hasattr(module, name):
        raise UsageError(f"{key}: {module_name} has no {name}.{did_you_mean(name, dir(module))}")
    return getattr(module, name)


def check_arguments(function: Callable[..., Any], names: Iterable[str], key: str) -> None:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for name in names:
        if name not in parameters:
            owner = getattr(function, "__name__", "it")
            raise UsageError(f"{key}.{name}: {owner} takes no such argument.{did_you_mean(name, parameters)}")


def instantiate_within(values: dict[str, Any]) -> dict[str, Any]:
    """`values`, with every nested {_target_: ...} built by Hydra, and the text behind each secret."""
    values = reveal(values)
    if "'_target_'" not in repr(values):
        return values
    from hydra.utils import instantiate  # env workers rarely need Hydra, and start faster without it

    return instantiate(values, _convert_="all")


def factory(spec: dict[str, Any], key: str, positional: int = 0) -> Callable[..., Any]:
    """The `_target_` of `spec` with its other keys bound, waiting for `positional` arguments."""
    target = locate(spec["_target_"], key)
    arguments = {name: value for name, value in spec.items() if name != "_target_"}
    if not callable(target):
        raise UsageError(f"{key}: {spec['_target_']} is not a class or a function.")
    check_arguments(target, arguments, key)
    try:
        inspect.signature(target).bind(*[None] * positional, **arguments)
    except TypeError as error:
        raise UsageError(f"{key}: {spec['_target_']}: {error}.") from None
    return partial(target, **instantiate_within(arguments))


def import_from_working_directory() -> None:
    """`python -m rlframe` finds the user's modules there, and so must the console script and the API."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
