"""Saving and loading the replay buffer.

A buffer that stores rows as SB3's do is saved incrementally: each checkpoint writes only the new and the
rewritten rows, to files under buffer/ that checkpoints share. Any other buffer is pickled whole.
"""

import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from rlframe.algos.base import Algorithm
from rlframe.buffers.rows import STOCK_CLASSES, has_rows, row_arrays, row_attributes
from rlframe.buffers.storage import (
    EXTRAS,
    WHOLE,
    RowDigests,
    RowIndex,
    Segment,
    is_intact,
    read_index,
    read_rows,
    write_rows,
)
from rlframe.checkpoint.learner import LearnerState
from rlframe.errors import about
from rlframe.runs import store
from rlframe.runs.retention import BUFFER_INDEX
from rlframe.system.resources import refuse_beyond_memory

_REBUILT = ("env", "device", "observation_space", "action_space")
_SAMPLED_ROWS = 64


def damaged_segments(checkpoint: Path, rows_folder: Path) -> list[Segment]:
    """The row files that the checkpoint needs and that are missing or damaged."""
    index = read_index(checkpoint)
    return [s for s in index.segments if not is_intact(rows_folder, s)] if index else []


class BufferState:
    """Saves and loads a model's replay buffer, and remembers which rows are already on disk."""

    def __init__(self, model: Algorithm, learner: LearnerState, rows_folder: Path) -> None:
        buffer = model.get_replay_buffer()
        assert buffer is not None
        self._model, self._buffer, self._learner, self._folder = model, buffer, learner, rows_folder
        self._saved: RowIndex | None = None
        self._saved_step = 0
        self._staged: RowIndex | None = None
        self._digests = RowDigests()
        self._rewritten: np.ndarray | None = None

    def save(self, checkpoint: Path) -> list[str]:
        """Returns descriptions of whatever could not be saved."""
        buffer = self._current_buffer()
        if not has_rows(type(buffer)):
            return self._save_whole(checkpoint, exclude=[])
        # `pos` wraps around, so the step count says how many rows are new. If the two disagree, save all.
        step = self._model.num_timesteps
        end = self._saved.end + (step - self._saved_step) // buffer.n_envs if self._saved else -1
        if end < 0 or (end % buffer.buffer_size, end >= buffer.buffer_size) != (buffer.pos, buffer.full):
            self._saved, end = None, buffer.pos + buffer.buffer_size * buffer.full
        index = write_rows(self._folder, row_arrays(buffer), end, self._saved, self._find_rewritten_rows())
        (checkpoint / BUFFER_INDEX).write_text(json.dumps(index.to_json()))
        np.savez(checkpoint / EXTRAS, allow_pickle=False, **self._save_extras())
        self._staged = index
        if type(buffer) not in STOCK_CLASSES:
            return self._save_whole(checkpoint, exclude=row_attributes(buffer))
        if isinstance(buffer, HerReplayBuffer) and buffer.copy_info_dict:
            return self._learner.save_buffer(checkpoint / WHOLE, {"infos": buffer.infos})
        return []

    @store.retrying
    def load(self, checkpoint: Path, damaged: list[Segment]) -> str | None:
        """Returns a reason if the buffer could not be restored exactly."""
        self._current_buffer()
        index = read_index(checkpoint)
        if index and damaged:
            return self._salvage(index, damaged)
        if (checkpoint / WHOLE).exists():
            self._learner.load_buffer(checkpoint / WHOLE)
        elif index is None:
            return "the replay buffer was not saved, or was pruned"
        if index is None:
            return None
        self._fill(index, index.segments, first=index.start, at=index.start % index.capacity)
        with np.load(io.BytesIO((checkpoint / EXTRAS).read_bytes())) as extras:
            self._load_extras(extras)
            if extras["sample_crc32"] != self._sample_checksum():
                return "something had rewritten old rows of the replay buffer, and that was not saved"
        self._digests, self._rewritten = RowDigests(), None
        if self._learner.runs_users_code:
            self._digests.update(row_arrays(self._buffer), self._buffer.size())
        self._saved, self._saved_step = index, self._model.num_timesteps
        return None

    def mark_committed(self) -> None:
        """Call after the commit. Before it, a failed sync may lose the new rows, so a retry rewrites them."""
        if self._staged:
            self._saved, self._saved_step, self._staged = self._staged, self._model.num_timesteps, None
            self._rewritten = None

    def load_from_other_run(self, checkpoint: Path, rows_folder: Path) -> str | None:
        return BufferState(self._model, self._learner, rows_folder).load(checkpoint, [])

    def truncate_open_episodes(self) -> None:
        """Marks each env's newest row as truncated, so that the next episode is not joined to it."""
        buffer = self._buffer
        if buffer.size() == 0:
            return
        self._saved = None  # the newest row is on disk already, so the next save writes all rows again
        columns = np.flatnonzero(buffer.dones[buffer.pos - 1] == 0)
        buffer.dones[buffer.pos - 1, columns] = 1
        # Without this option SB3 never clears `timeouts`, and takes every episode's end as terminal.
        if buffer.handle_timeout_termination:
            buffer.timeouts[buffer.pos - 1, columns] = 1
        if isinstance(buffer, HerReplayBuffer):
            for column in columns:
                buffer._compute_episode_length(int(column))

    def _find_rewritten_rows(self) -> np.ndarray | None:
        """A mask of the rows that have changed since the last commit. Only the user's code rewrites rows."""
        buffer = self._buffer
        if not self._learner.runs_users_code:
            return None
        changed = self._digests.update(row_arrays(buffer), buffer.size())
        if buffer.optimize_memory_usage:  # `add` has put the next observation there, saved as an extra
            changed[buffer.pos] = False
        if self._rewritten is not None and len(self._rewritten) == len(changed):  # from a save that failed
            changed |= self._rewritten
        self._rewritten = changed
        return changed

    def _current_buffer(self) -> ReplayBuffer:
        """The model's buffer, which a callback may have replaced, as `load_replay_buffer` does."""
        if (buffer := self._model.get_replay_buffer()) is not self._buffer and buffer is not None:
            self._buffer, self._saved = buffer, None
        return self._buffer

    def _save_whole(self, checkpoint: Path, exclude: list[str]) -> list[str]:
        parts = {key: part for key, part in vars(self._buffer).items() if key not in (*_REBUILT, *exclude)}
        return self._learner.save_buffer(checkpoint / WHOLE, parts)

    def _fill(self, index: RowIndex, segments: tuple[Segment, ...], first: int, at: int) -> None:
        """Reads the saved rows from number `first` on into the buffer, starting at position `at`."""

        def opened() -> Iterator[tuple[Segment, BinaryIO]]:
            for segment in segments:
                with (self._folder / segment.file).open("rb") as file:
                    yield segment, file

        if index.codecs:  # the size of compressed frames could not be checked when the buffer was built
            with about("The checkpoint's replay buffer"):
                refuse_beyond_memory(index.bytes_from(first))
        buffer, saved = self._buffer, index.record.names or ()
        arrays = {name: array for name, array in row_arrays(buffer).items() if name in saved}
        read_rows(arrays, index, opened(), first, at)
        held = segments[-1].end - first if segments else 0
        buffer.pos, buffer.full = (at + held) % index.capacity, held == index.capacity

    def _salvage(self, index: RowIndex, damaged: list[Segment]) -> str:
        """Loads the longest undamaged stretch of rows, and returns a description of the loss."""
        stretches: list[list[Segment]] = [[]]
        for segment in index.segments:
            if segment in damaged:
                stretches.append([])
            else:
                stretches[-1].append(segment)
        longest = max(stretches, key=lambda stretch: sum(segment.rows for segment in stretch))
        # The rows move to the buffer's start, which would break HER's episodes and maybe a user's class.
        if longest and type(self._buffer) in set(STOCK_CLASSES) - {HerReplayBuffer}:
            self._fill(index, tuple(longest), first=max(index.start, longest[0].start), at=0)
            self.truncate_open_episodes()
        kept, had = (rows * self._buffer.n_envs for rows in (self._buffer.size(), index.end - index.start))
        return f"buffer/{damaged[0].file} is damaged, which left {kept:,} of the buffer's {had:,} transitions"

    def _save_extras(self) -> dict[str, Any]:
        """The state that `add` changes outside the row that it writes, and a checksum of the buffer."""
        buffer = self._buffer
        extras: dict[str, Any] = {"sample_crc32": self._sample_checksum()}
        if buffer.optimize_memory_usage:
            extras["next_observation"] = buffer.observations[buffer.pos]
        if isinstance(buffer, HerReplayBuffer):
            lengths = buffer.ep_length.T.ravel()  # run-length encoded: one run for each episode
            starts = np.flatnonzero(np.diff(lengths, prepend=-1))
            extras |= {"run_starts": starts, "run_values": lengths[starts], "open": buffer._current_ep_start}
        if priorities := getattr(self._model, "_priorities", None):
            priorities.add_new_rows(buffer, self._model.num_timesteps)
            extras |= priorities.state_dict()
        return extras

    def _load_extras(self, extras: Any) -> None:
        buffer = self._buffer
        if buffer.optimize_memory_usage:
            buffer.observations[buffer.pos] = extras["next_observation"]
        if isinstance(buffer, HerReplayBuffer):
            counts = np.diff(extras["run_starts"], append=buffer.ep_length.size)
            buffer.ep_length[:] = np.repeat(extras["run_values"], counts).reshape(buffer.n_envs, -1).T
            buffer._current_ep_start[:] = extras["open"]
        if priorities := getattr(self._model, "_priorities", None):
            priorities.load_state_dict(buffer, extras)

    def _sample_checksum(self) -> int:
        """A checksum of a few rows from all over the buffer, which shows whether it was loaded as it was."""
        size, crc = self._buffer.size(), 0
        for array in row_arrays(self._buffer).values():
            for row in range(0, size, max(1, size // _SAMPLED_ROWS)):
                crc = zlib.crc32(array[row, row % self._buffer.n_envs].tobytes(), crc)
        return crc
