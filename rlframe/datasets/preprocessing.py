"""Checking a dataset against an env, and bringing it into the form in which the buffer stores it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import StackedObservations

from rlframe.buffers.frames import FrameArray, FrameCodec, chunks, rows_of
from rlframe.buffers.rows import OBSERVATIONS, column_name
from rlframe.datasets.dataset import Dataset, refuse_rows
from rlframe.envs.spaces import channels_order, env_action_space, is_integer_box, parts_of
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
    codecs: Mapping[str | None, FrameCodec] = field(default_factory=dict)
    """Of the images that the buffer holds as frames."""


def preprocess(dataset: Dataset, env_spaces: EnvSpaces) -> None:
    """Works in place. A dataset that does not suit the env is refused at its first bad row."""
    if dataset.ends_are_ambiguous:
        _refuse_unknown_limit(dataset, env_spaces.max_episode_steps)
        dataset.tell_time_limits_apart(env_spaces.max_episode_steps)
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
        _preprocess_observations(dataset, key, raw.get(key, space), space, env_spaces)


def _refuse_unknown_limit(dataset: Dataset, limit: int | None) -> None:
    """An env may truncate its episodes itself, and then several of them share the greatest length."""
    starts, lengths = dataset.episodes()
    ended = lengths[dataset.columns["terminations"][starts + lengths - 1]]
    longest = lengths.max()
    if limit is None and longest > 1 and (count := (ended == longest).sum()) > 1:
        raise UsageError(
            f"it does not say how its episodes ended, and {count:,} of them end at the greatest length, "
            f"{longest}, as at a time limit. Add timeouts to the data, or set env.kwargs.max_episode_steps="
            f"{longest}. If those ends are terminal, set it to a length that no episode reaches."
        )


def _preprocess_actions(dataset: Dataset, space: spaces.Space) -> None:
    size = math.prod(space.shape or ())
    if dataset.columns["actions"].shape[1:] != (size,):
        _reshape(dataset, "actions", space)
    actions = dataset.columns["actions"] = dataset.columns["actions"].reshape(len(dataset), size)
    _check_values(dataset, "actions", space)
    if not isinstance(space, spaces.Box):
        return
    own: Any = env_action_space(space)
    name, low, high = dataset.spelling("actions"), own.low.ravel(), own.high.ravel()
    if is_integer_box(own):  # whose type may overflow in the arithmetic below
        low, high = low.astype(np.float64), high.astype(np.float64)
    if dataset.scaled_from is not None:
        problem = "outside [-1, 1], to which SB3 scales the actions in a buffer."
        refuse_rows(np.abs(actions) > 1 + 2 * _ROUNDING, name, actions, problem)
        if env_action_space(dataset.scaled_from) == own:
            return
        actions = dataset.env_actions().reshape(len(dataset), size)
    slack = _ROUNDING * (high - low)
    problem = f"outside the env's bounds, {low} to {high}. Give actions in its own units, clipped to those."
    refuse_rows((actions < low - slack) | (actions > high + slack), name, actions, problem)
    if is_integer_box(own):
        refuse_rows(actions % 1 != 0, name, actions, f"and this env takes whole numbers, in {own}.")
    scaled = np.empty(actions.shape, np.float32)
    for rows in chunks(len(dataset), actions):
        scaled[rows] = np.clip(
            2.0 * ((actions[rows] - low) / np.where(high > low, high - low, 1)) - 1.0, -1, 1
        )
    dataset.columns["actions"], dataset.scaled_from = scaled, space


def _preprocess_observations(
    dataset: Dataset, key: str | None, raw: spaces.Space, stored: spaces.Space, env_spaces: EnvSpaces
) -> None:
    names, codec = [column_name(each, key) for each in OBSERVATIONS], env_spaces.codecs.get(key)
    is_raw = raw.shape != stored.shape and dataset.columns[names[0]].shape[1:] != stored.shape
    for name in names:
        _reshape(dataset, name, raw if is_raw else stored)
        _check_values(dataset, name, raw if is_raw else stored)
    if not (is_raw or codec):
        return
    given, rows = [dataset.columns[name] for name in names], np.arange(len(dataset))
    steps_in = rows - np.repeat(*dataset.episodes())
    shape = (len(rows), *(stored.shape or ()))
    made: list[Any] = [
        FrameArray.zeros([len(rows)], codec) if codec else np.empty(shape, each.dtype) for each in given
    ]
    for part in chunks(len(rows), *made):
        pieces = [rows_of(column, part) for column in given]
        if is_raw and env_spaces.frame_stack > 1 and isinstance(raw, spaces.Box):
            depth = env_spaces.frame_stack
            axis = StackedObservations.compute_stacking(depth, raw, channels_order(raw, depth, stored))[1]
            pieces = _stacked(given[0], pieces[1], rows[part], steps_in[part], axis, depth)
        for name, column, piece in zip(names, made, pieces, strict=True):
            is_channels_last = piece.ndim == 4 and piece.shape[1:] != stored.shape
            column[part] = _reshaped(  # refuses if env.vec_wrappers shape them further
                piece.transpose(0, 3, 1, 2) if is_channels_last else piece, dataset.spelling(name), stored
            )
    dataset.columns |= zip(names, made, strict=True)


def _stacked(
    frames: Any, following: Any, rows: np.ndarray, steps_in: np.ndarray, axis: int, depth: int
) -> list[np.ndarray]:
    """These rows' observations and next ones as VecFrameStack gives them, with zeros before an episode."""
    history = []
    for back in range(depth - 1, -1, -1):
        history.append(frames[np.maximum(rows - back, 0)])
        history[-1][steps_in < back] = 0
    return [np.concatenate(history, axis), np.concatenate([*history[1:], following], axis)]


def _reshape(dataset: Dataset, name: str, space: spaces.Space) -> None:
    dataset.columns[name] = _reshaped(dataset.columns[name], dataset.spelling(name), space)


def _reshaped(column: np.ndarray, name: str, space: spaces.Space) -> np.ndarray:
    """Only a single number may come in another shape."""
    shape = space.shape or ()
    if column.shape[1:] != shape and not math.prod(column.shape[1:]) == math.prod(shape) == 1:
        raise UsageError(
            f"{name}: row 0 has shape {column.shape[1:]}, and this env's {space} needs {shape}. "
            "Was it recorded in another env, or with other wrappers?"
        )
    return column.reshape(len(column), *shape)


def _check_values(dataset: Dataset, name: str, space: spaces.Space | None) -> None:
    column, name = dataset.columns[name], dataset.spelling(name)
    if isinstance(space, spaces.Box) and column.dtype == space.dtype == np.uint8:
        return  # no byte can be wrong, and images may be too many to unpack for nothing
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
