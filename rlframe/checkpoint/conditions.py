"""What a run's arithmetic depends on besides its settings. A resume is exact only if these hold still."""

from typing import Any

import torch
from gymnasium import spaces

from rlframe.algos.build import BuiltModel
from rlframe.envs.pool import EnvPool
from rlframe.envs.vec_wrappers import has_images
from rlframe.runs import provenance
from rlframe.system.resources import MAX_DEFAULT_THREADS, usable_cpus


def default_threads(observation_space: spaces.Space) -> int:
    """On one thread a run has the same bits alone and in a sweep. Convolutions are too slow for that."""
    return min(usable_cpus(), MAX_DEFAULT_THREADS) if has_images(observation_space) else 1


def current_conditions(built: BuiltModel, pool: EnvPool) -> dict[str, Any]:
    device = built.model.device
    return {
        "versions": provenance.versions("numba" if built.engine else None),
        "processor": provenance.processor(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "engine": "sb3" if built.why_not_fast else "fast",
        "workers": pool.workers,
    }


def changes(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The worker count is left to the envs, since it matters only to some."""
    keys = ("processor", "device", "threads", "engine")
    before, after = ({key: each[key] for key in keys} | each["versions"] for each in (earlier, now))
    found = [
        f"{key} changed from {before[key]} to {after[key]}"
        for key in before
        if after.get(key, before[key]) != before[key]
    ]
    if before["engine"] == after["engine"] == "fast" and "numba" not in before:  # before version 0.3
        found.append("the fast engine's arithmetic has changed")
    return found
