"""Changes to a stored run's settings that leave it the same run."""

from collections.abc import Sequence
from typing import Any

from rlframe.config.nested import flatten, is_under
from rlframe.config.schema import Settings
from rlframe.errors import UsageError
from rlframe.runs.identity import OUTSIDE
from rlframe.sweeps.overrides import parse

# The others outside the identity have done their work by the time a run is stored.
_AMENDABLE = [key for key in OUTSIDE if key not in ("output_dir", "restart", "preset", "algo.on_policy")]


def parse_amendments(overrides: Sequence[str]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for override in parse(overrides):
        key = override.key_or_group
        if not is_under(key, *_AMENDABLE):
            raise UsageError(
                f"{override.input_line}: resume keeps each run's own settings. "
                f"It can change only these, which do not affect learning: {', '.join(_AMENDABLE)}."
            )
        if override.is_sweep_override():
            raise UsageError(f"{override.input_line}: resume takes one value for each setting.")
        changes |= flatten({key: None if override.is_delete() else override.value()})
    return changes


def amended(settings: Settings, changes: dict[str, Any]) -> Settings:
    values: dict[str, Any] = settings.to_dict() | {"restart": False}
    for key, value in changes.items():
        *parents, leaf = key.split(".")
        section = values
        for name in parents:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[leaf] = value
    return Settings.from_dict(values)
