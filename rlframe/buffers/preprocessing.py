"""Checking a dataset against an env, and bringing it into the form in which the buffer stores it."""

import math
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import StackedObservations

from rlframe.buffers.dataset import OBSERVATIONS, Dataset, chunks, column_name, refuse_rows
from rlframe.envs.vec_wrappers import parts_of
from rlframe.errors import UsageError

_ROUNDING = 1e-5  # of an action's range: a bound that passed through another float type may lie outside


@dataclass(frozen=True)
class EnvSpaces:
    """What a dataset must agree with."""

    raw_space: spaces.Space
    """Of one env's observations."""
    stored_space: spaces.Space
    """The same with frames stacked and channels first, as the buffer holds them."""
    action_space: spaces.Space
    frame_stack: int = 1
    max_episode_steps: int | None = None
    own_spaces: tuple[spaces.Space, spaces.Space] | None = None
    """Of observations and actions, with discrete values that may start elsewhere than at 0."""


def preprocess(dataset: Dataset, env_spaces: EnvSpaces) -> None:
    """Works in place. A dataset that does not suit the env is refused at its first bad row."""
    if dataset.ends_are_ambiguous:
        _tell_time_limits_apart(dataset, env_spaces.max_episode_steps)
    if env_spaces.own_spaces and not dataset.is_zero_based:
        for name, own in dataset.discrete_columns(*env_spaces.own_spaces).items():
            _reshape(dataset, name, own)
            _check_values(dataset, name, own)
            dataset.columns[name] = dataset.columns[name].astype(np.int64) - own.start
    _check_values(dataset, "rewards", None)
    _preprocess_actions(dataset, env_spaces.action_space)
    raw, stored = parts_of(env_spaces.raw_space), parts_of(env_spaces.stored_space)
    if dataset.part("observations").keys() != stored.keys():
        have, need = (
            ", ".join(column_name("observations", key) for key in keys)
            for keys in (dataset.part("observations"), stored)
        )
        raise UsageError(f"it has {have}, and this env needs {need}.")
    for key, space in stored.items():
        _preprocess_observations(dataset, key, raw.get(key, space), space, env_spaces.frame_stack)


def _tell_time_limits_apart(dataset: Dataset, limit: int | None) -> None:
    starts, lengths = dataset.episodes()
    last_rows = (starts + lengths - 1)[lengths == limit]
    terminations = dataset.columns["terminations"]
    at_limit = last_rows[terminations[last_rows]]
    terminations[at_limit], dataset.columns["truncations"][at_limit] = False, True
    rule = (
        f"{len(at_limit):,} at the env's limit of {limit} steps are taken as truncations, and "
        if limit
        else ""
    )
    if len(at_limit) or terminations.any():
        dataset.notes.append(
            f"dones does not say how episodes ended. Of those ends, {rule}{terminations.sum():,} "
            "are taken as terminal. Add timeouts to say otherwise."
        )


def _preprocess_actions(dataset: Dataset, space: spaces.Space) -> None:
    size = math.prod(space.shape or ())
    if dataset.columns["actions"].shape[1:] != (size,):
        _reshape(dataset, "actions", space)
    actions = dataset.columns["actions"] = dataset.columns["actions"].reshape(len(dataset), size)
    _check_values(dataset, "actions", space)
    if not isinstance(space, spaces.Box):
        return
    name, low, high = dataset.spellings.get("actions", "actions"), space.low.ravel(), space.high.ravel()
    if dataset.scaled_from is not None:
        problem = "outside [-1, 1], to which SB3 scales the actions in a buffer."
        refuse_rows(np.abs(actions) > 1 + 2 * _ROUNDING, name, actions, problem)
        if np.array_equal([bound.ravel() for bound in dataset.scaled_from], [low, high]):
            return
        actions = dataset.env_actions().reshape(len(dataset), size)
    slack = _ROUNDING * (high - low)
    problem = f"outside the env's bounds, {low} to {high}. Give actions in its own units, clipped to those."
    refuse_rows((actions < low - slack) | (actions > high + slack), name, actions, problem)
    scaled = np.empty(actions.shape, np.float32)
    for rows in chunks(len(dataset), actions):
        scaled[rows] = np.clip(
            2.0 * ((actions[rows] - low) / np.where(high > low, high - low, 1)) - 1.0, -1, 1
        )
    dataset.columns["actions"], dataset.scaled_from = scaled, (space.low, space.high)


def _preprocess_observations(
    dataset: Dataset, key: str | None, raw: spaces.Space, stored: spaces.Space, frame_stack: int
) -> None:
    names = [column_name(field, key) for field in OBSERVATIONS]
    is_raw = raw.shape != stored.shape and dataset.columns[names[0]].shape[1:] != stored.shape
    for name in names:
        _reshape(dataset, name, raw if is_raw else stored)
        _check_values(dataset, name, raw if is_raw else stored)
    if not is_raw:
        return
    if frame_stack > 1 and isinstance(raw, spaces.Box):
        _stack_frames(dataset, names, raw, frame_stack)
    for name in names:
        column = dataset.columns[name]
        if column.ndim == 4 and column.shape[1:] != stored.shape:
            dataset.columns[name] = column.transpose(0, 3, 1, 2)
        _reshape(dataset, name, stored)  # refuses if env.vec_wrappers shape them further


def _stack_frames(dataset: Dataset, names: list[str], raw: spaces.Box, depth: int) -> None:
    """As VecFrameStack does, with zeros before an episode's first frame."""
    axis = StackedObservations.compute_stacking(depth, raw)[1]
    frames, rows = dataset.columns[names[0]], np.arange(len(dataset))
    steps_in = rows - np.repeat(*dataset.episodes())
    history = []
    for back in range(depth - 1, -1, -1):
        history.append(frames[np.maximum(rows - back, 0)])
        history[-1][steps_in < back] = 0
    dataset.columns[names[0]] = np.concatenate(history, axis)
    dataset.columns[names[1]] = np.concatenate([*history[1:], dataset.columns[names[1]]], axis)


def _reshape(dataset: Dataset, name: str, space: spaces.Space) -> None:
    """Only a single number may come in another shape."""
    column, shape = dataset.columns[name], space.shape or ()
    if column.shape[1:] != shape and not math.prod(column.shape[1:]) == math.prod(shape) == 1:
        raise UsageError(
            f"{dataset.spellings.get(name, name)}: row 0 has shape {column.shape[1:]}, and this env's "
            f"{space} needs {shape}. Was it recorded in another env, or with other wrappers?"
        )
    dataset.columns[name] = column.reshape(len(column), *shape)


def _check_values(dataset: Dataset, name: str, space: spaces.Space | None) -> None:
    column, name = dataset.columns[name], dataset.spellings.get(name, name)
    whole_range = _whole_range(space)
    for rows in chunks(len(column), column):
        values = column[rows]
        if values.dtype.kind == "f":  # networks work in float32, where a larger number is infinite
            is_finite = np.abs(values) <= np.finfo(np.float32).max
            refuse_rows(
                ~is_finite, name, values, "which is not a finite float32. Fix or drop the row.", rows.start
            )
        if whole_range is not None:
            bad = (values < whole_range[0]) | (values > whole_range[1])
            if values.dtype.kind == "f":
                bad |= values != np.round(values)
            problem = f"and this env has whole numbers from {whole_range[0]} to {whole_range[1]} there."
            refuse_rows(bad, name, values, problem, rows.start)


def _whole_range(space: spaces.Space | None) -> tuple[np.ndarray | int, np.ndarray | int] | None:
    if isinstance(space, spaces.Discrete):
        return int(space.start), int(space.start + space.n - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    if isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind in "iu":
        return int(np.iinfo(space.dtype).min), int(np.iinfo(space.dtype).max)
    return None
