"""Converts between datasets and SB3's replay buffers: their arrays, and the .pkl of `save_replay_buffer`.

SB3 is imported only to write a .pkl, so that exporting to the other formats needs no torch.
"""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium import spaces

from rlframe.buffers.frames import rows_of
from rlframe.config.schema import Settings
from rlframe.datasets.dataset import Dataset, episodes_of, spans
from rlframe.datasets.third_party import ImitationObject, holds_rollouts, read_unpickled_rollouts
from rlframe.envs.spaces import OBSERVATIONS, as_columns, check_stored_actions
from rlframe.errors import UsageError
from rlframe.system.resources import refuse_beyond_memory

if TYPE_CHECKING:
    from rlframe.datasets.filling import Packing

_COLUMNS = (*OBSERVATIONS, "actions", "rewards", "dones", "timeouts", "next_action_masks")
_REQUIRED = ("observations", "actions", "rewards", "dones", "pos", "full")


@dataclass
class RingBuffer:
    """A replay buffer's arrays, each shaped (rows, env.n, ...), and which of their rows are in use."""

    arrays: dict[str, np.ndarray]
    """Named as in `rows.row_arrays`. A memory-optimised buffer has no next_observations."""
    first: int
    """The position of the oldest row. The others follow it, wrapping around."""
    height: int
    """The number of rows in use."""

    @classmethod
    def from_attributes(cls, saved: Mapping[str, Any]) -> Self:
        if missing := [name for name in _REQUIRED if name not in saved]:
            raise UsageError(
                f"its buffer class does not save SB3's `{missing[0]}`, so rlframe cannot read it."
            )
        arrays: dict[str, np.ndarray] = {}
        for name in _COLUMNS:
            if saved.get(name) is not None:
                arrays |= as_columns(name, saved[name])
        if saved.get("copy_info_dict"):
            arrays["infos"] = saved["infos"]
        if not saved["full"]:
            return cls(arrays, 0, saved["pos"])
        # A memory-optimised buffer has written its newest next observation over the oldest row.
        overwritten = 1 if saved.get("optimize_memory_usage") else 0
        ring = len(arrays["dones"])
        return cls(arrays, (saved["pos"] + overwritten) % ring, ring - overwritten)

    def into_dataset(
        self, action_space: spaces.Space, keeps_timeouts: bool, newest: int | None = None
    ) -> Dataset:
        """Lists the episodes in the order in which they began, keeping only the `newest` transitions if
        given.

        This empties `arrays` as it goes, to save memory.
        """
        if self.height < 1:
            raise UsageError("there are no transitions in its buffer.")
        check_stored_actions(action_space)
        arrays = self.arrays
        ring, n = arrays["dones"].shape
        cells, breaks = self._cells_by_episode(newest)

        def pick(array: np.ndarray, cells: np.ndarray) -> np.ndarray:
            return rows_of(array.reshape(ring * n, *array.shape[2:]), cells)

        dataset = Dataset({}, breaks, is_zero_based=True)
        columns = dataset.columns
        if any(name.partition("/")[0] == "next_observations" for name in arrays):
            dataset.ends_are_ambiguous = not keeps_timeouts
        else:
            columns["next_observations"] = pick(arrays["observations"], (cells + n) % (ring * n))
            dataset.notes.append(
                "a memory-optimised buffer keeps no final observations, so every end is terminal."
            )
        for name in [name for name in arrays if name.partition("/")[0] in (*_COLUMNS, "infos")]:
            columns[name] = pick(arrays.pop(name), cells)
        ended = columns.pop("dones") != 0
        timed_out = ended & (columns.pop("timeouts", 0) != 0)
        columns |= {"terminations": ended & ~timed_out, "truncations": timed_out}
        if isinstance(action_space, spaces.Box):
            dataset.scaled_from = action_space
        return dataset

    def _cells_by_episode(self, newest: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Each transition's index in the flattened arrays, and whether it is its episode's last."""
        ring, n = self.arrays["dones"].shape
        total, oldest = self.height * n, self.first * n
        # Cells are numbered in the order of collection, and listed one env after another.
        cells = np.arange(total).reshape(self.height, n).T.ravel()
        if newest is not None:
            cells = cells[cells >= total - newest]
        dones = np.roll(self.arrays["dones"].ravel() != 0, -oldest)
        starts, lengths = episodes_of(dones[cells] | (cells >= total - n))
        by_age = np.argsort(cells[starts])
        cells = spans(cells[starts[by_age]], lengths[by_age], stride=n)
        breaks = np.zeros(len(cells), bool)
        breaks[np.cumsum(lengths[by_age]) - 1] = True
        return (cells + oldest) % (ring * n), breaks


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return ImitationObject if module.startswith("imitation.") else super().find_class(module, name)


def read_pickle(path: Path) -> Dataset:
    """Reads a pickle of an SB3 replay buffer, or of imitation's rollouts."""
    refuse_beyond_memory(path.stat().st_size)
    try:
        with path.open("rb") as file:
            buffer = _Unpickler(file).load()
    except Exception as error:  # unpickling can raise anything
        raise UsageError(
            f"cannot be unpickled ({type(error).__name__}: {error}). It must be a whole file from SB3's "
            "save_replay_buffer, and its buffer's class must be importable."
        ) from None
    if holds_rollouts(buffer):
        return read_unpickled_rollouts(buffer)
    saved = getattr(buffer, "__dict__", {})
    if not all(name in saved for name in (*_REQUIRED, "action_space")):
        raise UsageError(
            f"holds a {type(buffer).__name__}, not a replay buffer from SB3's save_replay_buffer. "
            "Save arrays of your own as an .npz."
        )
    ring = RingBuffer.from_attributes(saved)
    action_space, keeps_timeouts = saved["action_space"], saved.get("handle_timeout_termination", False)
    saved.clear()  # so that each array is freed once it has been rearranged
    return ring.into_dataset(action_space, keeps_timeouts)


def write_sb3_pickle(
    path: Path,
    dataset: Dataset,
    settings: Settings,
    env_spaces: tuple[spaces.Space, spaces.Space],
    n_envs: int,
    rows_per_env: int,
) -> "Packing":
    """Writes the dataset as one of SB3's own buffer classes, which stock `load_replay_buffer` accepts."""

    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
    from stable_baselines3.common.save_util import save_to_pkl

    from rlframe.buffers.sizing import transition_bytes
    from rlframe.datasets.filling import fill, pack

    assert settings.buffer is not None
    n_steps = settings.algo.n_steps or 1
    buffer_class: type[ReplayBuffer] = (
        DictReplayBuffer if isinstance(env_spaces[0], spaces.Dict) else ReplayBuffer
    )
    arguments: dict[str, Any] = {}
    if settings.buffer.her:
        buffer_class, arguments = HerReplayBuffer, settings.buffer.kwargs | {"env": None}
    elif n_steps > 1:
        buffer_class, arguments = NStepReplayBuffer, {"n_steps": n_steps, "gamma": settings.algo.gamma}
    refuse_beyond_memory(rows_per_env * n_envs * transition_bytes(*env_spaces))
    buffer = buffer_class(rows_per_env * n_envs, *env_spaces, device="cpu", n_envs=n_envs, **arguments)
    packing = pack(dataset.breaks, n_envs, rows_per_env, whole_episodes=bool(arguments))
    fill(buffer, dataset, packing)
    with path.open("wb") as file:
        save_to_pkl(file, buffer)
    return packing
