"""The replay buffer's state: new and rewritten rows if its class offers rows, and otherwise everything."""

import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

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
    index = read_index(checkpoint)
    return [s for s in index.segments if not is_intact(rows_folder, s)] if index else []


class BufferState:
    def __init__(self, model: OffPolicyAlgorithm, learner: LearnerState, rows_folder: Path) -> None:
        assert model.replay_buffer is not None
        self._learner = learner
        self._model, self._buffer, self._folder = model, model.replay_buffer, rows_folder
        self._saved: RowIndex | None = None
        self._saved_step = 0
        self._staged: RowIndex | None = None
        self._digests = RowDigests()
        self._rewritten: np.ndarray | None = None

    def save(self, checkpoint: Path) -> list[str]:
        """Returns what could not be saved."""
        buffer = self._follow_the_model()
        if not has_rows(type(buffer)):
            return self._save_whole(checkpoint, but=[])
        # `pos` cannot show a full lap, so the steps say how many rows are new.
        step = self._model.num_timesteps
        end = self._saved.end + (step - self._saved_step) // buffer.n_envs if self._saved else -1
        if end < 0 or (end % buffer.buffer_size, end >= buffer.buffer_size) != (buffer.pos, buffer.full):
            self._saved, end = None, buffer.pos + buffer.buffer_size * buffer.full
        index = write_rows(self._folder, row_arrays(buffer), end, self._saved, self._find_rewritten_rows())
        (checkpoint / BUFFER_INDEX).write_text(json.dumps(index.to_json()))
        np.savez(checkpoint / EXTRAS, allow_pickle=False, **self._extras())
        self._staged = index
        if type(buffer) not in STOCK_CLASSES:
            return self._save_whole(checkpoint, but=row_attributes(buffer))
        if isinstance(buffer, HerReplayBuffer) and buffer.copy_info_dict:
            return self._learner.save_buffer(checkpoint / WHOLE, {"infos": buffer.infos})
        return []

    def mark_committed(self) -> None:
        """Until then a failed sync may have lost the new rows, and the next attempt writes them again."""
        if self._staged:
            self._saved, self._saved_step, self._staged = self._staged, self._model.num_timesteps, None
            self._rewritten = None

    @store.retrying
    def load(self, checkpoint: Path, damaged: list[Segment]) -> str | None:
        """Returns the reason if the buffer is not as it was."""
        self._follow_the_model()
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

    def load_from_other_run(self, checkpoint: Path, rows_folder: Path) -> str | None:
        return BufferState(self._model, self._learner, rows_folder).load(checkpoint, [])

    def truncate_open_episodes(self) -> None:
        """Ends each column's episode at its newest row, so that what is added next is not joined to it."""
        buffer = self._buffer
        if buffer.size() == 0:
            return
        self._saved = None  # that row is on disk already
        columns = np.flatnonzero(buffer.dones[buffer.pos - 1] == 0)
        buffer.dones[buffer.pos - 1, columns] = 1
        if (
            buffer.handle_timeout_termination
        ):  # otherwise SB3 never clears the flag, and every end is terminal
            buffer.timeouts[buffer.pos - 1, columns] = 1
        if isinstance(buffer, HerReplayBuffer):
            for column in columns:
                buffer._compute_episode_length(int(column))

    def _find_rewritten_rows(self) -> np.ndarray | None:
        """A mask of those that have changed since the last commit. SB3 and rlframe only add rows."""
        buffer = self._buffer
        if not self._learner.runs_users_code:
            return None
        changed = self._digests.update(row_arrays(buffer), buffer.size())
        if buffer.optimize_memory_usage:  # `add` has put the next observation there, which `_extras` saves
            changed[buffer.pos] = False
        if self._rewritten is not None and len(self._rewritten) == len(changed):  # from a save that failed
            changed |= self._rewritten
        self._rewritten = changed
        return changed

    def _follow_the_model(self) -> ReplayBuffer:
        """A callback may have given it another buffer, as `load_replay_buffer` does."""
        if (buffer := self._model.replay_buffer) is not self._buffer and buffer is not None:
            self._buffer, self._saved = buffer, None
        return self._buffer

    def _save_whole(self, checkpoint: Path, but: list[str]) -> list[str]:
        parts = {key: part for key, part in vars(self._buffer).items() if key not in (*_REBUILT, *but)}
        return self._learner.save_buffer(checkpoint / WHOLE, parts)

    def _fill(self, index: RowIndex, segments: tuple[Segment, ...], first: int, at: int) -> None:
        def opened() -> Iterator[tuple[Segment, BinaryIO]]:
            for segment in segments:
                with (self._folder / segment.file).open("rb") as file:
                    yield segment, file

        if index.codecs:  # whose size no one could check in advance
            with about("The checkpoint's replay buffer"):
                refuse_beyond_memory(index.bytes_from(first))
        buffer, saved = self._buffer, index.record.names or ()
        arrays = {name: array for name, array in row_arrays(buffer).items() if name in saved}
        read_rows(arrays, index, opened(), first, at)
        held = segments[-1].end - first if segments else 0
        buffer.pos, buffer.full = (at + held) % index.capacity, held == index.capacity

    def _salvage(self, index: RowIndex, damaged: list[Segment]) -> str:
        stretches: list[list[Segment]] = [[]]
        for segment in index.segments:
            if segment in damaged:
                stretches.append([])
            else:
                stretches[-1].append(segment)
        longest = max(stretches, key=lambda stretch: sum(segment.rows for segment in stretch))
        # HER's episodes are tied to positions, and so may be whatever else a user's class keeps.
        if longest and type(self._buffer) in set(STOCK_CLASSES) - {HerReplayBuffer}:
            self._fill(index, tuple(longest), first=max(index.start, longest[0].start), at=0)
            self.truncate_open_episodes()
        kept, had = (rows * self._buffer.n_envs for rows in (self._buffer.size(), index.end - index.start))
        return f"buffer/{damaged[0].file} is damaged, which left {kept:,} of the buffer's {had:,} transitions"

    def _extras(self) -> dict[str, Any]:
        """What `add` changes outside the row that it writes."""
        buffer = self._buffer
        extras: dict[str, Any] = {"sample_crc32": self._sample_checksum()}
        if buffer.optimize_memory_usage:
            extras["next_observation"] = buffer.observations[buffer.pos]
        if isinstance(buffer, HerReplayBuffer):
            lengths = buffer.ep_length.T.ravel()  # in runs, an episode each
            starts = np.flatnonzero(np.diff(lengths, prepend=-1))
            extras |= {"run_starts": starts, "run_values": lengths[starts], "open": buffer._current_ep_start}
        return extras

    def _load_extras(self, extras: Any) -> None:
        buffer = self._buffer
        if buffer.optimize_memory_usage:
            buffer.observations[buffer.pos] = extras["next_observation"]
        if isinstance(buffer, HerReplayBuffer):
            counts = np.diff(extras["run_starts"], append=buffer.ep_length.size)
            buffer.ep_length[:] = np.repeat(extras["run_values"], counts).reshape(buffer.n_envs, -1).T
            buffer._current_ep_start[:] = extras["open"]

    def _sample_checksum(self) -> int:
        size, crc = self._buffer.size(), 0
        for array in row_arrays(self._buffer).values():
            for row in range(0, size, max(1, size // _SAMPLED_ROWS)):
                crc = zlib.crc32(array[row, row % self._buffer.n_envs].tobytes(), crc)
        return crc
