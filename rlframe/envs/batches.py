"""Observations and actions as the model has them: in batches, and with discrete values counted from 0."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlframe.envs.mistakes import can_be_reshaped


def batch(space: spaces.Space, observations: Sequence[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: batch(part, [each[key] for each in observations]) for key, part in space.items()}
    return shaped(np.array(observations, space.dtype), space)


def shaped(rows: np.ndarray, space: spaces.Space) -> np.ndarray:
    if rows.shape[1:] == space.shape:
        return rows
    if not can_be_reshaped(rows.shape[1:], space.shape or ()):
        raise ValueError(f"rows of shape {rows.shape[1:]} do not fit {space}")
    return rows.reshape(len(rows), *(space.shape or ()))


def row_of(observations: Any, row: int) -> Any:
    """A copy."""
    if isinstance(observations, dict):
        return {key: row_of(part, row) for key, part in observations.items()}
    return observations[row].copy()


def join(batches: Sequence[Any]) -> Any:
    if len(batches) == 1:
        return batches[0]
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


def start_of(space: spaces.Space) -> Any:
    """The first value of a discrete space, by key for a Dict. None if all of it starts at 0."""
    if isinstance(space, spaces.Dict):
        starts = {key: start_of(part) for key, part in space.items()}
        return {key: start for key, start in starts.items() if start is not None} or None
    is_discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    return space.start if is_discrete and np.any(space.start) else None  # type: ignore[attr-defined]


def zero_based(space: spaces.Space) -> spaces.Space:
    """SB3 takes every discrete space to start at 0."""
    if start_of(space) is None:
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, zero_based(part)) for key, part in space.items()])
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec)
    return spaces.Discrete(space.n)  # type: ignore[attr-defined]


def from_zero(observations: Any, start: Any) -> Any:
    """One observation or a batch, for the `zero_based` space."""
    if isinstance(start, dict):
        return {key: from_zero(part, start.get(key)) for key, part in observations.items()}
    return observations if start is None else np.asarray(observations, np.int64) - start
