"""Helpers for nested dicts and their dotted keys, such as `algo.gamma`."""

from collections.abc import Callable, Mapping
from typing import Any


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns {"a": {"b": 1}} into {"a.b": 1}. Lists stay whole, and empty dicts vanish."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def select(tree: Any, key: str, default: Any = None) -> Any:
    for part in key.split("."):
        if not isinstance(tree, Mapping) or part not in tree:
            return default
        tree = tree[part]
    return tree


def is_under(key: str, *sections: str) -> bool:
    """Whether the dotted `key` equals one of `sections` or lies inside one."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def map_text(tree: Any, change: Callable[[str], Any]) -> Any:
    """A copy in which `change` has been applied to every string value."""
    if isinstance(tree, Mapping):
        return {key: map_text(value, change) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_text(item, change) for item in tree]
    return change(tree) if isinstance(tree, str) else tree
