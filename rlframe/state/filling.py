"""Writing a table into an empty replay buffer."""

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from rlframe.buffers.layout import STOCK_CLASSES, row_arrays
from rlframe.buffers.packing import Packing
from rlframe.buffers.table import OBSERVATIONS, Table, chunks


def fill(buffer: ReplayBuffer, table: Table, packing: Packing, *, leave_open: bool = False) -> None:
    """With `leave_open`, the envs are about to carry on the episode at the top of each column."""
    terminal, dones = table.columns["terminations"][packing.rows], packing.ends.copy()
    if leave_open:
        dones[-1] = terminal[-1] | table.columns["truncations"][packing.rows[-1]]
    if type(buffer) not in STOCK_CLASSES:
        _add_row_by_row(buffer, table, packing, dones, dones & ~terminal)
        return
    height = len(dones)
    for name, array in row_arrays(buffer).items():
        if name in table.columns:
            for rows in chunks(height, array):
                array[rows] = table.columns[name][packing.rows[rows]].reshape(array[rows].shape)
    buffer.dones[:height] = dones
    if buffer.handle_timeout_termination:  # otherwise SB3 never clears the flag
        buffer.timeouts[:height] = dones & ~terminal
    buffer.pos, buffer.full = height % buffer.buffer_size, height == buffer.buffer_size
    if isinstance(buffer, HerReplayBuffer):
        _index_episodes(buffer, dones)
        if buffer.copy_info_dict:
            buffer.infos[:height] = table.columns["infos"][packing.rows]


def _index_episodes(buffer: HerReplayBuffer, dones: np.ndarray) -> None:
    height = len(dones)
    after = np.arange(1, height + 1)[:, None]
    next_start = np.maximum.accumulate(np.where(dones, after, 0))
    buffer.ep_start[1:height] = next_start[:-1]
    end = np.minimum.accumulate(np.where(dones, after, height + 1)[::-1])[::-1]
    buffer.ep_length[:height] = np.where(end > height, 0, end - buffer.ep_start[:height])
    buffer._current_ep_start[:] = next_start[-1] % buffer.buffer_size


def _add_row_by_row(
    buffer: ReplayBuffer, table: Table, packing: Packing, dones: np.ndarray, timeouts: np.ndarray
) -> None:
    """A user's class may keep priorities or an index of its own, which only its `add` knows about."""
    columns, fields = table.columns, [table.part(field) for field in OBSERVATIONS]
    for rows, done, timeout in zip(packing.rows, dones, timeouts, strict=True):
        parts = [{key: column[rows] for key, column in field.items()} for field in fields]
        observation, following = (part.get(None, part) for part in parts)
        given = columns["infos"][rows] if "infos" in columns else [{}] * len(rows)
        infos = [
            info | {"TimeLimit.truncated": bool(flag)} for info, flag in zip(given, timeout, strict=True)
        ]
        buffer.add(observation, following, columns["actions"][rows], columns["rewards"][rows], done, infos)
