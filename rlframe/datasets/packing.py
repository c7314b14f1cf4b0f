"""Filling a replay buffer with a dataset.

Each array is shaped (rows, env.n, ...), so every env has a column, and the columns have one height.
Episodes are dealt in order, each to the shortest column, so that the oldest are overwritten first.
Columns come level in one of two ways. Cutting an episode at the top of a column wastes no room, and
the cut is a truncation. Repeating the ends of episodes takes room, and changes no n-step return.
"""

import heapq
import itertools
from dataclasses import dataclass

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from rlframe.buffers.frames import copy_rows
from rlframe.buffers.rows import OBSERVATIONS, STOCK_CLASSES, row_arrays
from rlframe.datasets.dataset import Dataset, episodes_of, spans

# Repeats weigh on sampling and on memory. They may outnumber the transitions only up to this count.
_MAX_REPEATS = 100_000

Pieces = list[tuple[int, int]]  # of episodes: the first row and the length


@dataclass(frozen=True)
class Packing:
    """Which transition goes in which cell of the buffer."""

    rows: np.ndarray
    """The dataset's row for each cell, shaped (height, env.n)."""
    ends: np.ndarray
    """The cells after which a column does not carry on the same episode."""
    cuts: int
    repeats: int


def pack(breaks: np.ndarray, n_envs: int, max_height: int | None, *, whole_episodes: bool) -> Packing:
    """With `whole_episodes`, cuts only if the repeats would not fit. The transitions themselves must fit."""
    count = len(breaks)
    episodes = list(zip(*(values.tolist() for values in episodes_of(breaks)), strict=True))
    least = -(-count // n_envs)
    columns, heights = _deal(episodes, n_envs, count if whole_episodes else least)
    most = max(least, (count + max(count, _MAX_REPEATS)) // n_envs)
    if max(heights) > min(most, max_height or most):
        columns, heights = _deal(episodes, n_envs, least)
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


def _deal(episodes: Pieces, n_envs: int, max_height: int) -> tuple[list[Pieces], list[int]]:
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
    """With `leave_open`, the envs are about to carry on the episode at the top of each column."""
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
    """A user's class may keep priorities or an index of its own, which only its `add` knows about."""
    columns, fields = dataset.columns, [dataset.part(field) for field in OBSERVATIONS]
    for rows, done, timeout in zip(packing.rows, dones, timeouts, strict=True):
        parts = [{key: column[rows] for key, column in field.items()} for field in fields]
        observation, following = (part.get(None, part) for part in parts)
        given = columns["infos"][rows] if "infos" in columns else [{}] * len(rows)
        infos = [
            info | {"TimeLimit.truncated": bool(flag)} for info, flag in zip(given, timeout, strict=True)
        ]
        buffer.add(observation, following, columns["actions"][rows], columns["rewards"][rows], done, infos)
