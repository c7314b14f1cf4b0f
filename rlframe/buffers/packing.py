"""Which transition goes in which cell of a buffer, whose `env.n` columns all have one height.

Episodes are dealt in order, each to the shortest column, so that the oldest are overwritten first.
Columns come level in one of two ways. Cutting an episode at the top of a column wastes no room, and
the cut is a truncation. Repeating the ends of episodes takes room, and changes no n-step return.
"""

import heapq
import itertools
from dataclasses import dataclass

import numpy as np

from rlframe.buffers.table import episodes_of, spans

# Repeats weigh on sampling and on memory. They may outnumber the transitions only up to this count.
_MAX_REPEATS = 100_000

Pieces = list[tuple[int, int]]  # of episodes: the first row and the length


@dataclass(frozen=True)
class Packing:
    rows: np.ndarray
    """The table's row for each cell, shaped (height, env.n)."""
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
