"""Reading a saved replay buffer as a table, with no model: a checkpoint's, or a pickle of SB3's."""

import pickle
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rlframe.buffers.grid import Grid
from rlframe.buffers.segments import EXTRAS, WHOLE, RowIndex, read_index, read_rows
from rlframe.buffers.table import OBSERVATIONS, Table, as_columns
from rlframe.errors import UsageError
from rlframe.policy.model_zip import read_spaces
from rlframe.runs.retention import BUFFER_INDEX
from rlframe.system.resources import refuse_beyond_memory
from rlframe.warmstart.source_run import SourceRun

_REQUIRED = ("observations", "actions", "rewards", "dones", "pos", "full")


def has_buffer(run: SourceRun) -> bool:
    return any((run.checkpoint / name).exists() for name in (BUFFER_INDEX, WHOLE))


def saved_shape(run: SourceRun) -> tuple[int, int]:
    """The rows for each env that the buffer held, and that it had room for."""
    if index := read_index(run.checkpoint):
        return index.end - index.start, index.capacity
    saved = _whole_attributes(run.checkpoint)
    if "buffer_size" not in saved:
        raise UsageError("its buffer class saves itself with state_dict, in a form that rlframe cannot read.")
    return saved["buffer_size"] if saved["full"] else saved["pos"], saved["buffer_size"]


def read_run_buffer(run: SourceRun, newest: int | None = None) -> Table:
    if run.settings.buffer is None:
        raise UsageError(f"it is a run of {run.settings.algo.name}, which keeps no replay buffer.")
    if not has_buffer(run):
        raise UsageError("it did not save its buffer (callbacks.checkpoint.save_replay_buffer=false).")
    index = read_index(run.checkpoint)
    grid = _grid_of_rows(run, index) if index else _grid_of_attributes(_whole_attributes(run.checkpoint))
    keeps_timeouts = run.settings.buffer.kwargs.get("handle_timeout_termination", True)
    return _table(grid, read_spaces(run.checkpoint / "model.zip")[1], keeps_timeouts, newest)


def read_sb3_pickle(path: Path) -> Table:
    refuse_beyond_memory(path.stat().st_size)
    try:
        with path.open("rb") as file:
            buffer = pickle.load(file)
    except Exception as error:  # unpickling can raise anything
        raise UsageError(
            f"cannot be unpickled ({type(error).__name__}: {error}). It must be a whole file from SB3's "
            "save_replay_buffer, and its buffer's class must be importable."
        ) from None
    saved = getattr(buffer, "__dict__", {})
    if not all(name in saved for name in (*_REQUIRED, "action_space")):
        raise UsageError(
            f"holds a {type(buffer).__name__}, not a replay buffer from SB3's save_replay_buffer. "
            "Save arrays of your own as an .npz."
        )
    grid, actions, keeps_timeouts = (
        _grid_of_attributes(saved),
        saved["action_space"],
        saved.get("handle_timeout_termination", False),
    )
    saved.clear()  # so that each array is freed once it has been rearranged
    return _table(grid, actions, keeps_timeouts, None)


def _table(grid: Grid, action_space: spaces.Space, keeps_timeouts: bool, newest: int | None) -> Table:
    if grid.height < 1:
        raise UsageError("there are no transitions in its buffer.")
    has_next = any(name.startswith("next_") for name in grid.arrays)
    table = grid.into_table(newest)
    if isinstance(action_space, spaces.Box):
        table.scaled_from = action_space.low, action_space.high
    table.ends_are_ambiguous = has_next and not keeps_timeouts
    if not has_next:
        table.notes.append("a memory-optimised buffer keeps no final observations, so every end is terminal.")
    return table


def _grid_of_rows(run: SourceRun, index: RowIndex) -> Grid:
    height, record = index.end - index.start, index.record
    refuse_beyond_memory(height * record.itemsize)
    names = record.names or ()
    # One row more, for the newest observation of a memory-optimised buffer.
    arrays = {name: np.zeros((height + 1, *record[name].shape), record[name].base) for name in names}
    for segment in index.segments:
        crc = 0
        try:
            for start, chunk in read_rows(run.folder.buffer, segment, record):
                crc = zlib.crc32(chunk.view(np.uint8).data, crc)
                live, row = chunk[max(0, index.start - start) :], max(0, start - index.start)
                for name, array in arrays.items():
                    array[row : row + len(live)] = live[name]
        except OSError:
            crc = -1
        if crc != segment.crc32:
            raise UsageError(f"buffer/{segment.file} is missing or damaged. Restore it from a copy.")
    if (run.checkpoint / WHOLE).exists():
        infos = _whole_attributes(run.checkpoint)["infos"]
        arrays["infos"] = infos[np.arange(index.start, index.end + 1) % index.capacity]
    with np.load(run.checkpoint / EXTRAS) as extras:
        if "next_observation" not in extras:
            return Grid(arrays, 0, height)
        arrays["observations"][height] = extras["next_observation"]
    overwritten = int(height == index.capacity)
    return Grid(arrays, overwritten, height - overwritten)


def _grid_of_attributes(saved: Mapping[str, Any]) -> Grid:
    if missing := [name for name in _REQUIRED if name not in saved]:
        raise UsageError(f"its buffer class does not save SB3's `{missing[0]}`, so rlframe cannot read it.")
    arrays: dict[str, np.ndarray] = {}
    for name in (*OBSERVATIONS, "actions", "rewards", "dones", "timeouts"):
        if saved.get(name) is not None:
            arrays |= as_columns(name, saved[name])
    if saved.get("copy_info_dict"):
        arrays["infos"] = saved["infos"]
    if not saved["full"]:
        return Grid(arrays, 0, saved["pos"])
    overwritten = int(bool(saved.get("optimize_memory_usage")))  # the oldest row has the newest observation
    ring = len(arrays["dones"])
    return Grid(arrays, (saved["pos"] + overwritten) % ring, ring - overwritten)


def _whole_attributes(checkpoint: Path) -> dict[str, Any]:
    """Those that the checkpoint holds, less any references to the parts of a live model."""
    with (checkpoint / WHOLE).open("rb") as file:
        (entries,) = _WithoutReferences(file).load().values()
    return {name: value for name, (_, value) in entries.items()}


class _WithoutReferences(pickle.Unpickler):
    def persistent_load(self, reference: Any) -> None:
        return None
