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

from hydra.utils import instantiate

from rlframe.config.secrets import reveal
from rlframe.errors import UsageError, did_you_mean

_added_directory: str | None = None


def import_module(name: str, key: str) -> Any:
    """Imports a module that the setting `key` names. Errors inside the module keep their traceback."""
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
    """Raises a UsageError with the pip command if any of an optional extra's `modules` is missing."""
    if not all(map(find_spec, modules)):
        raise UsageError(
            f"{needed_by} needs the {extra} extra. Install it with:\n"
            f"  {shlex.quote(sys.executable)} -m pip install 'rlframe[{extra}]'"
        )


def locate(path: str, key: str) -> Any:
    """Imports the object at `module.Name` or `module:Name`. `key` is the setting that names it."""
    path = reveal(path)
    module_name, _, name = path.rpartition(":" if ":" in path else ".")
    if not module_name:
        raise UsageError(f"{key}: {path!r} is not an import path. Write it as module.Name.")
    module = import_module(module_name, key)
    if not hasattr(module, name) and module_name == "__main__":
        raise UsageError(
            f"{key}: the running program defines no {name}. A script's class exists only in that "
            "script, so run the script, or move the class into a module."
        )
    if not hasattr(module, name):
        raise UsageError(f"{key}: {module_name} has no {name}.{did_you_mean(name, dir(module))}")
    return getattr(module, name)


def check_arguments(function: Callable[..., Any], names: Iterable[str], key: str) -> None:
    """Refuses keyword arguments that `function` does not take, suggesting the nearest name."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for name in names:
        if name not in parameters:
            owner = getattr(function, "__name__", "it")
            raise UsageError(f"{key}.{name}: {owner} takes no such argument.{did_you_mean(name, parameters)}")


def instantiate_within(values: dict[str, Any]) -> dict[str, Any]:
    """Reveals the secrets in `values`, and has Hydra build every nested {_target_: ...}."""
    values = reveal(values)
    if "'_target_'" not in repr(values):
        return values
    return instantiate(values, _convert_="all")


def factory(spec: dict[str, Any], key: str, positional: int = 0) -> Callable[..., Any]:
    """Binds the other keys of `spec` to its `_target_`. The caller will pass `positional` more arguments."""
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
    """Adds the working directory to sys.path, as `python -m` does, for the console script and the API.

    It replaces the directory of an earlier call, whose modules would otherwise hide those of the same name.
    """
    global _added_directory
    if _added_directory != (directory := str(Path.cwd())) and _added_directory in sys.path:
        sys.path.remove(_added_directory)
        _added_directory = None
    if directory not in sys.path:
        sys.path.append(_added_directory := directory)
