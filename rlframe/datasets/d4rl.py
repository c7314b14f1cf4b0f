"""HDF5 files in D4RL's layout: flat arrays, which often lack the next observations."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from rlframe.buffers.rows import column_name
from rlframe.config.targets import require_extra
from rlframe.datasets.columns import check_headers, dataset_of, note_unused, recognise
from rlframe.datasets.dataset import Dataset
from rlframe.errors import UsageError

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE or path.suffix.lower() in (".hdf5", ".h5")


def read_d4rl(path: Path, step_limit: Callable[[], int | None]) -> Dataset:
    """`step_limit` gives the env's, for the oldest files, which say nothing of time limits."""
    require_extra("datasets", ["h5py"], "An HDF5 file")
    import h5py

    try:
        with h5py.File(path, "r") as file:
            arrays: dict[str, h5py.Dataset] = {}
            file.visititems(lambda key, node: arrays.update({key: node} if hasattr(node, "dtype") else {}))
            spellings = recognise(arrays, may_lack_next=True)
            check_headers(
                {key: (arrays[key].shape, arrays[key].dtype) for key in spellings.values()}, spellings
            )
            columns = {name: arrays[key][()] for name, key in spellings.items()}
    except OSError as error:
        raise UsageError(f"is not a whole HDF5 file ({error}). Copy or download it again.") from None
    dataset = dataset_of(columns, spellings)
    if not dataset.part("next_observations"):
        if "truncations" not in spellings:
            _add_time_limits(dataset, step_limit())
        _take_next_from_following_rows(dataset)
    note_unused(dataset, {key.partition("/")[0] for key in arrays.keys() - spellings.values()})
    return dataset


def _add_time_limits(dataset: Dataset, limit: int | None) -> None:
    if not limit:
        dataset.notes.append("it has no timeouts and the env no time limit, so only terminals end episodes.")
        return
    steps = np.arange(1, len(dataset) + 1) - np.repeat(*dataset.episodes())
    at_limit = steps % limit == 0
    dataset.columns["truncations"] |= at_limit
    dataset.breaks |= at_limit
    if dataset.ends_are_ambiguous:
        dataset.columns["terminations"] &= ~at_limit
        dataset.ends_are_ambiguous = False
    dataset.notes.append(f"it has no timeouts, so an episode is taken to end at the env's {limit:,} steps.")


def _take_next_from_following_rows(dataset: Dataset) -> None:
    """An episode's last observation is not in the file. After a terminal step, no target depends on it."""
    columns, rows = dataset.columns, np.arange(len(dataset))
    is_dropped = dataset.breaks & ~columns["terminations"]
    if is_dropped.all():
        raise UsageError("it has no next observations, and no row that another of its episode follows.")
    is_now_last = np.append(is_dropped[1:], False) & ~dataset.breaks
    columns["truncations"] |= is_now_last
    kept, following = rows[~is_dropped], np.where(dataset.breaks, rows, rows + 1)[~is_dropped]
    observations = dataset.part("observations")
    for name in list(columns):
        columns[name] = columns[name][kept]
    columns |= {column_name("next_observations", key): part[following] for key, part in observations.items()}
    dataset.breaks = (dataset.breaks | is_now_last)[kept]
    dataset.notes.append(
        f"it has no next observations, so each comes from the following row. That leaves out the last step "
        f"of {is_dropped.sum():,} episodes that did not end in a terminal state."
    )
