"""Gathering the infos of Gymnasium's SyncVectorEnv and AsyncVectorEnv without loss."""

import copy
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv


def gather_infos_whole(bare: VectorEnv) -> None:
    """They give a key the type of the first env's value, so after a cost of 0 another's 0.7 would be 0."""
    if isinstance(bare, SyncVectorEnv | AsyncVectorEnv):
        vars(bare)["_add_info"] = partial(_add_info, bare)


def _add_info(bare: VectorEnv, gathered: dict[str, Any], info: dict[str, Any], row: int) -> dict[str, Any]:
    for key, value in info.items():
        if key == "final_obs":  # the reset comes next, and may write to the same array
            info = info | {key: copy.deepcopy(value)}
        elif type(held := gathered.get(key)) is np.ndarray and held.dtype.kind in "biu":
            dtype = np.asarray(value).dtype
            if dtype.kind not in ("b", held.dtype.kind):
                gathered[key] = held.astype(np.result_type(held, dtype) if dtype.kind in "iuf" else object)
    return type(bare)._add_info(bare, gathered, info, row)
