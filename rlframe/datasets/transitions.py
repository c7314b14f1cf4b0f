"""The .npz format, and `rlframe.Transitions`, with which users record data in that format."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlframe.buffers.frames import FrameArray, chunks
from rlframe.datasets.dataset import Dataset, check_headers, dataset_of, note_unused, recognise, refuse_rows
from rlframe.envs.spaces import as_columns
from rlframe.errors import UsageError, about
from rlframe.runs.store import writing_output

_ONE_PER_ROW = {"rewards": np.float64, "terminations": bool, "truncations": bool}


class Transitions:
    """Transitions in the env's own units, for `buffer.prefill`. What is added is copied."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[np.ndarray]] = {}
        self._rows = 0

    def __len__(self) -> int:
        return self._rows

    def __repr__(self) -> str:
        return f"<Transitions: {self._rows:,}>"

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
    ) -> None:
        """Adds one step of one env. `terminated` and `truncated` are the flags that `env.step` returned."""
        step = as_columns("observations", observation) | as_columns("next_observations", next_observation)
        step |= {"actions": action, "rewards": reward, "terminations": terminated, "truncations": truncated}
        self._append({name: [value] for name, value in step.items()})

    def add_episode(self, observations: Any, actions: Any, rewards: Any, *, terminated: bool) -> None:
        """Adds an episode. `observations` starts with that of `reset`, so it is one longer than the others.

        `terminated` is False for an episode that a time limit, or anything else, cut short.
        """
        steps = len(rewards)
        if (
            not isinstance(observations, Mapping)
            and len(observations)
            and isinstance(observations[0], Mapping)
        ):
            observations = {key: [each[key] for each in observations] for key in observations[0]}
        columns = {"actions": actions, "rewards": rewards}
        for name, values in as_columns("observations", observations).items():
            if not steps or (len(values), len(actions)) != (steps + 1, steps):
                raise UsageError(
                    "An episode has at least one step, and one more observation than actions and rewards. "
                    f"This one has {len(values)} {name}, {len(actions)} actions and {steps} rewards."
                )
            columns |= {name: values[:-1], f"next_{name}": values[1:]}
        is_last = np.arange(steps) == steps - 1
        flags = {"terminations": is_last & bool(terminated), "truncations": is_last & (not terminated)}
        self._append(columns | flags)
        if self._rows > steps:  # steps added one by one may have left an episode open
            self._pieces["truncations"][-2][-1] |= ~self._pieces["terminations"][-2][-1]

    def arrays(self) -> dict[str, np.ndarray]:
        """A copy of the columns, by their names in the .npz."""
        return {name: np.concatenate(pieces) for name, pieces in self._pieces.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        if not self._rows:
            raise UsageError("There are no transitions to save. Add some first.")
        with writing_output(Path(path).expanduser()) as temporary:
            write_npz(temporary, self.arrays())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads any .npz that `buffer.prefill` accepts and that tells terminations from truncations."""
        transitions = cls()
        with about(path):
            dataset = read_npz(Path(path).expanduser())
            if dataset.ends_are_ambiguous and dataset.columns["terminations"].any():
                raise UsageError(
                    "dones alone cannot tell a time limit from a terminal state. Add timeouts to the file, "
                    "or give it to buffer.prefill, which knows the env's time limit."
                )
            transitions._append(dataset.columns)
        return transitions

    def _append(self, columns: Mapping[str, Any]) -> None:
        """Appends rows. All columns are checked first, so an error leaves the object unchanged."""
        if self._pieces and columns.keys() != self._pieces.keys():
            odd = sorted(columns.keys() ^ self._pieces.keys())[0]
            raise UsageError(f"{odd}: row {self._rows} and the rows before it do not have the same keys.")
        rows = len(columns["rewards"])
        checked = {name: self._checked(name, values, rows) for name, values in columns.items()}
        for name, piece in checked.items():
            self._pieces.setdefault(name, []).append(piece)
        self._rows += rows

    def _checked(self, name: str, values: Any, rows: int) -> np.ndarray:
        try:
            piece = np.array(values)
        except ValueError:
            piece = np.array(None)
        if piece.dtype.kind not in "biuf":
            raise UsageError(
                f"{name}: row {self._rows} is not an array of numbers of one shape. "
                "Mind that env.reset() returns a pair, (observation, info)."
            )
        refuse_rows(~np.isfinite(piece), name, piece, "which is not a finite number.", self._rows)
        if name in _ONE_PER_ROW:
            if piece.size != rows:
                raise UsageError(f"{name}: row {self._rows} is not one number. Add each env's steps in turn.")
            return piece.reshape(rows).astype(_ONE_PER_ROW[name])
        if self._pieces and piece.shape[1:] != (shape := self._pieces[name][0].shape[1:]):
            raise UsageError(
                f"{name}: row {self._rows} has shape {piece.shape[1:]}, and earlier rows {shape}."
            )
        return piece


def read_npz(path: Path) -> Dataset:
    """Reads an .npz without pickle."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {
                name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")
            }
            source_names = recognise(members)
            headers = {key: _header(archive, members[key]) for key in source_names.values()}
            check_headers(headers, source_names)
            columns = {}
            for name, key in source_names.items():
                with archive.open(members[key]) as file:
                    columns[name] = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise UsageError(f"cannot be read: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise UsageError(
            f"is not a whole .npz archive ({error}). Transitions come from an .npz, a Minari dataset, "
            "D4RL's .hdf5, imitation's rollouts, a .pkl from SB3's save_replay_buffer, or a run's folder."
        ) from None
    dataset = dataset_of(columns, source_names)
    note_unused(dataset, members.keys() - source_names.values())
    return dataset


def write_npz(path: Path, columns: dict[str, np.ndarray]) -> None:
    """Writes in chunks, since a FrameArray may not fit in memory unpacked. Such images are deflated."""
    has_frames = any(isinstance(column, FrameArray) for column in columns.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED * has_frames, compresslevel=1) as archive:
        for name, column in columns.items():
            header = {"descr": column.dtype.str, "fortran_order": False, "shape": column.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines(column[rows].tobytes() for rows in chunks(len(column), column))


def _header(archive: zipfile.ZipFile, member: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(member) as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read(file)
    return shape, dtype
