"""Fills a replay buffer with a dataset, in three steps.

`preprocess` checks the dataset against the env, and converts it to the form that the buffer stores. `pack`
decides which transition goes in which cell, and `fill` writes them.
"""

import heapq
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import StackedObservations

from rlframe.buffers.frames import FrameArray, FrameCodec, chunks, copy_rows, rows_of
from rlframe.buffers.rows import STOCK_CLASSES, row_arrays
from rlframe.datasets.dataset import Dataset, episodes_of, refuse_rows, spans
from rlframe.envs.spaces import (
    OBSERVATIONS,
    channels_order,
    column_name,
    env_action_space,
    is_integer_box,
    parts_of,
)
from rlframe.errors import UsageError

_ROUNDING = 1e-5  # of an action's range: a bound that passed through another float type may lie outside
# Repeats weigh on sampling and on memory. They may outnumber the transitions only up to this count.
_MAX_REPEATS = 100_000

Pieces = list[tuple[int, int]]  # the first row and the length of each piece of an episode


@dataclass(frozen=True)
class EnvSpaces:
    """The properties of an env that a dataset must agree with."""

    raw_space: spaces.Space
    """The space of one env's observations."""
    stored_space: spaces.Space
    """The observation space as the buffer holds it, with frames stacked and channels first."""
    action_space: spaces.Space
    frame_stack: int = 1
    max_episode_steps: int | None = None
    own_spaces: tuple[spaces.Space, spaces.Space] | None = None
    """The observation and action spaces as the env declares them, which need not start at 0."""
    codecs: Mapping[str | None, FrameCodec] = field(default_factory=dict)
    """The codecs of the images that the buffer compresses."""


def preprocess(dataset: Dataset, env_spaces: EnvSpaces) -> None:
    """Converts the dataset in place. One that does not suit the env is refused at its first bad row."""
    if dataset.ends_are_ambiguous:
        _refuse_unknown_limit(dataset, env_spaces.max_episode_steps)
        dataset.infer_truncations(env_spaces.max_episode_steps)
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
    """Refuses ambiguous ends if several episodes share the greatest length, as under an undeclared limit."""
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
    """Checks the actions, and scales continuous ones to [-1, 1], as SB3 stores them."""
    size = math.prod(space.shape or ())
    if dataset.columns["actions"].shape[1:] != (size,):
        _reshape(dataset, "actions", space)
    actions = dataset.columns["actions"] = dataset.columns["actions"].reshape(len(dataset), size)
    _check_values(dataset, "actions", space)
    if not isinstance(space, spaces.Box):
        return
    own: Any = env_action_space(space)
    name, low, high = dataset.source_name("actions"), own.low.ravel(), own.high.ravel()
    if is_integer_box(own):  # an integer dtype could overflow in the arithmetic below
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
    """Checks one part of the observations, and stacks, transposes and compresses it as the buffer needs."""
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
                piece.transpose(0, 3, 1, 2) if is_channels_last else piece, dataset.source_name(name), stored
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
    dataset.columns[name] = _reshaped(dataset.columns[name], dataset.source_name(name), space)


def _reshaped(column: np.ndarray, name: str, space: spaces.Space) -> np.ndarray:
    """Refuses rows of another shape than the space's, unless each holds a single number."""
    shape = space.shape or ()
    if column.shape[1:] != shape and not math.prod(column.shape[1:]) == math.prod(shape) == 1:
        raise UsageError(
            f"{name}: row 0 has shape {column.shape[1:]}, and this env's {space} needs {shape}. "
            "Was it recorded in another env, or with other wrappers?"
        )
    return column.reshape(len(column), *shape)


def _check_values(dataset: Dataset, name: str, space: spaces.Space | None) -> None:
    column, name = dataset.columns[name], dataset.source_name(name)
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


@dataclass(frozen=True)
class Packing:
    """Which transition goes in which cell of the buffer."""

    rows: np.ndarray
    """The dataset's row for each cell, shaped (height, env.n)."""
    ends: np.ndarray
    """A mask of the cells after which a column does not continue the same episode."""
    cuts: int
    repeats: int


def pack(breaks: np.ndarray, n_envs: int, max_height: int | None, *, whole_episodes: bool) -> Packing:
    """Distributes the episodes over the buffer's columns, one for each env, which must have the same height.

    Each episode goes to the shortest column, in order, so that the oldest are overwritten first. There are
    two ways to level the columns. Cutting an episode at the top of a column wastes no room, and the cut
    becomes a truncation. Repeating the ends of episodes takes room, but changes no n-step return. With
    `whole_episodes`, episodes are cut only if the repeats would not fit. The transitions themselves must fit
    in `max_height`.
    """
    count = len(breaks)
    episodes = list(zip(*(values.tolist() for values in episodes_of(breaks)), strict=True))
    least = -(-count // n_envs)
    columns, heights = _distribute(episodes, n_envs, count if whole_episodes else least)
    most = max(least, (count + max(count, _MAX_REPEATS)) // n_envs)
    if max(heights) > min(most, max_height or most):
        columns, heights = _distribute(episodes, n_envs, least)
    height, cuts = max(heights), sum(map(len, columns)) - len(episodes)
    repeats = height * n_envs - count

    spread = [(row * count // repeats, 1) for row in range(0 if whole_episodes else repeats)]
    spare = itertools.cycle(spread or episodes)
    pieces: Pieces = []
    for column, filled in zip(columns, heights, strict=True):
        while filled < height:  # at the bottom, where they are the first to be overwritten
            start, length = next(spare)
            taken = min(length, height - filled)
            pieces.append((start + length - taken, taken))
            filled += taken
        pieces += column
    starts, lengths = np.array(pieces).T
    ends = np.zeros(height * n_envs, bool)
    ends[np.cumsum(lengths) - 1] = True
    rows = spans(starts, lengths)
    return Packing(rows.reshape(n_envs, height).T, ends.reshape(n_envs, height).T, cuts, repeats)


def _distribute(episodes: Pieces, n_envs: int, max_height: int) -> tuple[list[Pieces], list[int]]:
    columns: list[Pieces] = [[] for _ in range(n_envs)]
    shortest = [(0, env) for env in range(n_envs)]
    for start, length in episodes:
        while length:
            height, env = shortest[0]
            taken = min(length, max_height - height)
            columns[env].append((start, taken))
            heapq.heapreplace(shortest, (height + taken, env))
            start, length = start + taken, length - taken
    return columns, [height for height, _ in sorted(shortest, key=lambda entry: entry[1])]


def fill(buffer: ReplayBuffer, dataset: Dataset, packing: Packing, *, leave_open: bool = False) -> None:
    """Writes the dataset into the buffer.

    With `leave_open`, the envs will continue each column's last episode.
    """
    terminal, dones = dataset.columns["terminations"][packing.rows], packing.ends.copy()
    if leave_open:
        dones[-1] = terminal[-1] | dataset.columns["truncations"][packing.rows[-1]]
    if type(buffer) not in STOCK_CLASSES:
        _add_row_by_row(buffer, dataset, packing, dones, dones & ~terminal)
        return
    height = len(dones)
    arrays = {name: array for name, array in row_arrays(buffer).items() if name in dataset.columns}
    copy_rows(arrays, np.arange(height), dataset.columns, packing.rows)
    buffer.dones[:height] = dones
    if buffer.handle_timeout_termination:  # otherwise SB3 never clears the flag
        buffer.timeouts[:height] = dones & ~terminal
    buffer.pos, buffer.full = height % buffer.buffer_size, height == buffer.buffer_size
    if isinstance(buffer, HerReplayBuffer):
        _index_episodes(buffer, dones)
        if buffer.copy_info_dict:
            buffer.infos[:height] = dataset.columns["infos"][packing.rows]


def _index_episodes(buffer: HerReplayBuffer, dones: np.ndarray) -> None:
    """Sets HER's `ep_start` and `ep_length` as its own `add` would have."""
    height = len(dones)
    after = np.arange(1, height + 1)[:, None]
    next_start = np.maximum.accumulate(np.where(dones, after, 0))
    buffer.ep_start[1:height] = next_start[:-1]
    end = np.minimum.accumulate(np.where(dones, after, height + 1)[::-1])[::-1]
    buffer.ep_length[:height] = np.where(end > height, 0, end - buffer.ep_start[:height])
    buffer._current_ep_start[:] = next_start[-1] % buffer.buffer_size


def _add_row_by_row(
    buffer: ReplayBuffer, dataset: Dataset, packing: Packing, dones: np.ndarray, timeouts: np.ndarray
) -> None:
    """Fills a user's buffer through its `add`, which may maintain priorities or an index of its own."""
    columns, fields = dataset.columns, [dataset.part(field) for field in OBSERVATIONS]
    for rows, done, timeout in zip(packing.rows, dones, timeouts, strict=True):
        parts = [{key: column[rows] for key, column in field.items()} for field in fields]
        observation, following = (part.get(None, part) for part in parts)
        given = columns["infos"][rows] if "infos" in columns else [{}] * len(rows)
        infos = [
            info | {"TimeLimit.truncated": bool(flag)} for info, flag in zip(given, timeout, strict=True)
        ]
        buffer.add(observation, following, columns["actions"][rows], columns["rewards"][rows], done, infos)
