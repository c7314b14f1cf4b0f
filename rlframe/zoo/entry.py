"""One entry of an RL Zoo file. Each setting is taken out as it is converted, so none goes missing."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rlframe.config.values import reason_of
from rlframe.errors import UsageError
from rlframe.zoo.expressions import ClassName, read_expression

_INSTALLED = ("gymnasium", "stable_baselines3", "sb3_contrib", "torch")


class Entry:
    def __init__(self, name: str, settings: Any) -> None:
        if not isinstance(settings, Mapping):
            raise UsageError("it holds no hyperparameters. Indent them below the env id.")
        self.name = name
        self.remaining = {str(key): value for key, value in settings.items()}
        self.notes: list[str] = []

    def take(self, key: str, default: Any = None) -> Any:
        value = self.remaining.pop(key, None)
        return default if value is None else value

    def take_as(self, kind: Any, key: str, default: Any = None) -> Any:
        value = self.take(key, default)
        return None if value is None else checked(kind, value, key)

    def take_expression(self, key: str) -> Any:
        value = self.take(key)
        return read_expression(value, key) if isinstance(value, str) else value

    def take_mapping(self, key: str) -> dict[str, Any]:
        return as_mapping(self.take_expression(key), key)

    def take_targets(self, key: str) -> list[dict[str, Any]]:
        """Wrappers or callbacks: one or a list, each an import path or {import path: arguments}."""
        given, targets = self.take(key, []), []
        for item in given if isinstance(given, list) else [given]:
            if isinstance(item, dict) and len(item) != 1:
                raise UsageError(f"{key}: {item!r:.80} is not one class. Indent its arguments further.")
            path, arguments = next(iter(item.items())) if isinstance(item, dict) else (item, {})
            arguments = as_data(as_mapping(arguments, key), key)
            targets.append({"_target_": self.import_path(path, key), **arguments})
        return targets

    def import_path(self, name: Any, key: str) -> str:
        path = name.path if isinstance(name, ClassName) else name
        if not (isinstance(path, str) and "." in path and all(map(str.isidentifier, path.split(".")))):
            raise UsageError(f"{key}: {path!r:.80} is not an import path. Write it as module.Name.")
        if (package := path.partition(".")[0]) not in _INSTALLED:
            self.notes.append(f"{key}: {path} needs {package} installed.")
        return path

    def leave_out(self, key: str, reason: str) -> None:
        self.notes.append(f"{key} is left out: {reason}")


def checked(kind: Any, value: Any, key: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise UsageError(f"{key}={value!r:.80}: {reason_of(error.errors()[0])}.") from None


def as_mapping(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise UsageError(f"{key}={value!r:.80}: expected names with values, as in dict(name=value).")
    return dict(value or {})


def as_data(value: Any, key: str) -> Any:
    """`value`, if it means the same in a config as it did to RL Zoo."""
    if isinstance(value, dict):
        if "_target_" in value:
            raise UsageError(
                f"{key}: a config would call what _target_ names, and RL Zoo does not. Remove it."
            )
        return {as_data(name, key): as_data(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [as_data(item, key) for item in value]
    if isinstance(value, ClassName):
        raise UsageError(f"{key}: a config cannot hold {value.path} here. Write out a value, or quote it.")
    if not isinstance(value, str | int | float | None):
        raise UsageError(f"{key}: a config cannot hold {value!r:.80}. Put it in quotes.")
    return value
