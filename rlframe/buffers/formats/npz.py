"""The .npz format, read without pickle and in the spellings that other libraries use."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rlframe.buffers.dataset import OBSERVATIONS, Dataset, column_name, refuse_rows
from rlframe.errors import UsageError
from rlframe.system.resources import refuse_beyond_memory

_SPELLINGS = {
    "observations": ("observation", "obs", "states"),
    "next_observations": ("next_observation", "next_obs", "next_states"),
    "actions": ("action", "acts"),
    "rewards": ("reward", "rews"),
    "terminations": ("terminated", "terminals", "terminal"),
    "truncations": ("truncated", "timeouts", "timeout"),
    "dones": ("done",),
}
_FIELD_OF = {spelling: field for field, others in _SPELLINGS.items() for spelling in (field, *others)}
_FLAGS = ("terminations", "truncations", "dones")


def read_npz(path: Path) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {
                name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")
            }
            spellings = _recognise(members)
            headers = {key: _header(archive, members[key]) for key in spellings.values()}
            refuse_beyond_memory(sum(math.prod(shape) * dtype.itemsize for shape, dtype in headers.values()))
            _check_headers(headers, spellings)
            columns = {}
            for name, key in spellings.items():
                with archive.open(members[key]) as file:
                    columns[name] = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise UsageError(f"cannot be read: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise UsageError(
            f"is not a whole .npz archive ({error}). Transitions come from an .npz, a Minari dataset, "
            "a .pkl from SB3's save_replay_buffer, or a run's folder."
        ) from None
    dataset = dataset_of(columns, spellings)
    if unused := sorted(members.keys() - spellings.values()):
        dataset.notes.append(f"these keys are not used: {', '.join(unused)}.")
    return dataset


def dataset_of(columns: dict[str, np.ndarray], spellings: dict[str, str]) -> Dataset:
    """From columns of one length, with any of the three flags."""
    for name in ("rewards", *_FLAGS):
        if name in columns:
            columns[name] = _one_per_row(columns[name], spellings.get(name, name))
    flags = {name: _flag(columns.pop(name), spellings.get(name, name)) for name in _FLAGS if name in columns}
    never = np.zeros(len(columns["rewards"]), bool)
    truncations, dones = flags.get("truncations", never), flags.get("dones", never)
    # As in SB3, `dones` covers both ends. As in Gymnasium, a step that has both flags is terminal.
    terminations = flags.get("terminations", dones & ~truncations)
    columns |= {"terminations": terminations, "truncations": truncations | (dones & ~terminations)}
    breaks = terminations | truncations | dones
    breaks[-1] = True
    return Dataset(columns, breaks, ends_are_ambiguous=list(flags) == ["dones"], spellings=spellings)


def write_npz(path: Path, columns: dict[str, np.ndarray]) -> None:
    with path.open("wb") as file:  # given a name, NumPy would add a suffix
        np.savez(file, allow_pickle=False, **columns)


def _recognise(keys: Iterable[str]) -> dict[str, str]:
    """The archive's key for each column."""
    spellings: dict[str, str] = {}
    for key in keys:
        spelling, *part = re.split(r"[/.]", key, maxsplit=1)
        field = _FIELD_OF.get(spelling.lower())
        if field is None or (part and field not in OBSERVATIONS):
            continue
        name = column_name(field, part[0] if part else None)
        if name in spellings:
            raise UsageError(f"{spellings[name]} and {key} are two names for {name}. Keep one.")
        spellings[name] = key
    needed = {"actions", "rewards"} if "dones" in spellings else {"actions", "rewards", "terminations"}
    parts = {name.partition("/")[2] or None for name in spellings if name.startswith(OBSERVATIONS)} or {None}
    needed |= {column_name(field, part) for field in OBSERVATIONS for part in parts}
    if missing := sorted(needed - spellings.keys()):
        raise UsageError(
            f"has no {' and no '.join(missing)}. It needs observations, actions, rewards, next_observations, "
            f"terminations and truncations, and its keys are: {', '.join(keys) or 'none'}."
        )
    return spellings


def _header(archive: zipfile.ZipFile, member: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(member) as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read(file)
    return shape, dtype


def _check_headers(headers: dict[str, tuple[tuple[int, ...], np.dtype]], spellings: dict[str, str]) -> None:
    for key, (shape, dtype) in headers.items():
        if dtype.kind not in "biuf":
            kind = "Python objects, which only pickle could read" if dtype.hasobject else f"{dtype} values"
            raise UsageError(
                f"{key} holds {kind}. Save one array of numbers with a row for each transition, "
                "and a Dict observation as one such array a key, named observations/<key>."
            )
        if not shape or not shape[0]:
            raise UsageError(f"{key} has shape {shape}, so there are no transitions in it.")
    rewards = spellings["rewards"]
    rows = headers[rewards][0][0]
    for key, (shape, _) in headers.items():
        if shape[0] != rows:
            raise UsageError(
                f"{key} has {shape[0]} rows and {rewards} has {rows}, so row {min(shape[0], rows)} is "
                "incomplete. Every array has one row for each transition."
            )
    for name, key in spellings.items():
        following = spellings.get(f"next_{name}", key)
        shapes = headers[key][0], headers[following][0]
        if shapes[0] != shapes[1]:
            raise UsageError(f"{key} has shape {shapes[0]} and {following} {shapes[1]}. They must match.")


def _one_per_row(column: np.ndarray, name: str) -> np.ndarray:
    if column.size != len(column):
        raise UsageError(
            f"{name} has shape {column.shape}, and takes one number a row: ({len(column)},). "
            "Put the rows of several envs one env after another."
        )
    return column.reshape(len(column))


def _flag(column: np.ndarray, name: str) -> np.ndarray:
    refuse_rows((column != 0) & (column != 1), name, column, "and a flag is 0 or 1.")
    return column.astype(bool)
