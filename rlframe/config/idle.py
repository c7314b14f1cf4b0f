"""Settings that only count beside another one."""

from collections.abc import Collection
from typing import Any

from rlframe.config.nested import select
from rlframe.config.schema import EnvSettings

NORMALIZE_OPTIONS = [key for key in EnvSettings.model_fields if key.startswith(("norm_", "clip_"))]

# A switch, the value at which it is off, how to turn it on, and the keys that wait for it.
_SWITCHES: list[tuple[str, Any, str, list[str]]] = [
    ("env.normalize", False, "=true", NORMALIZE_OPTIONS),
    ("algo.use_sde", False, "=true", ["sde_sample_freq", "use_sde_at_warmup", "policy_kwargs.use_expln"]),
    ("algo.rollout_size", None, "", ["min_horizon"]),
    ("callbacks.best_model.source", "eval", "=train", ["window", "every"]),
    ("callbacks.early_stop.patience", None, "", ["min_delta", "min_evaluations"]),
]


def idle_notes(values: dict[str, Any], chosen: Collection[str]) -> list[str]:
    """`chosen` are the dotted keys that the user set."""
    return [
        f"{key} has no effect without {switch}{on}."
        for switch, off, on, names in _SWITCHES
        if select(values, switch) == off
        for name in names
        if (key := f"{switch.rpartition('.')[0]}.{name}") in chosen
    ]
