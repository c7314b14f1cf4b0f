"""The dataset formats of other libraries: D4RL's HDF5 files, imitation's rollouts, and Minari.

Only Minari's datasets need their library to be installed.
"""

import math
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from rlframe.config.targets import require_extra
from rlframe.datasets.dataset import Dataset, check_headers, dataset_of, note_unused, recognise
from rlframe.envs.spaces import as_columns, column_name
from rlframe.errors import UsageError
from rlframe.system.resources import refuse_beyond_memory

_NO_REWARDS = "its rollouts have no rewards, which a replay buffer needs. Record them with rollout.rollout()."
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


# D4RL


def is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE or path.suffix.lower() in (".hdf5", ".h5")


def read_d4rl(path: Path, step_limit: Callable[[], int | None]) -> Dataset:
    """Reads flat arrays in D4RL's layout, which often lack the next observations.

    `step_limit` returns the env's time limit. It is called only for a file without timeouts.
    """
    require_extra("datasets", ["h5py"], "An HDF5 file")
    import h5py

    try:
        with h5py.File(path, "r") as file:
            arrays: dict[str, h5py.Dataset] = {}
            file.visititems(lambda key, node: arrays.update({key: node} if hasattr(node, "dtype") else {}))
            source_names = recognise(arrays, may_lack_next=True)
            check_headers(
                {key: (arrays[key].shape, arrays[key].dtype) for key in source_names.values()}, source_names
            )
            columns = {name: arrays[key][()] for name, key in source_names.items()}
    except OSError as error:
        raise UsageError(f"is not a whole HDF5 file ({error}). Copy or download it again.") from None
    dataset = dataset_of(columns, source_names)
    if not dataset.part("next_observations"):
        if "truncations" not in source_names:
            _add_time_limits(dataset, step_limit())
        _take_next_from_following_rows(dataset)
    note_unused(dataset, {key.partition("/")[0] for key in arrays.keys() - source_names.values()})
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
    """Makes each row's next observation from the following row.

    An episode's last observation is not in the file, so its last step is dropped. A terminal step is kept,
    since no target depends on its next observation.
    """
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


# imitation


class ImitationObject:
    """Stands in for imitation's classes in a pickle."""


def is_imitations_npz(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return {"obs.npy", "acts.npy", "indices.npy", "terminal.npy"} <= set(archive.namelist())
    return False


def read_arrow_folder(files: list[Path]) -> Dataset:
    """Reads what imitation's `serialize.save` writes: a Hugging Face dataset with a row for each episode."""
    require_extra("datasets", ["pyarrow"], "A folder of imitation's rollouts")
    import pyarrow

    refuse_beyond_memory(3 * sum(file.stat().st_size for file in files))
    try:
        tables = [pyarrow.ipc.open_stream(file.read_bytes()).read_all() for file in files]
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"is not a whole dataset ({error}). Copy or download it again.") from None
    return _from_episodes([episode for table in tables for episode in _rows_of(table)])


def read_imitations_npz(path: Path) -> Dataset:
    """Reads imitation's .npz, which has all episodes concatenated and the `indices` to split them at."""
    try:
        with np.load(path) as saved, zipfile.ZipFile(path) as archive:
            refuse_beyond_memory(3 * sum(member.file_size for member in archive.infolist()))
            at = saved["indices"].astype(int)
            fields = {name: np.split(saved[name], at) for name in ("acts", "rews") if name in saved}
            fields |= {
                "obs": np.split(saved["obs"], at + np.arange(1, len(at) + 1)),
                "terminal": saved["terminal"],
            }
            episodes = [dict(zip(fields, each, strict=True)) for each in zip(*fields.values(), strict=True)]
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"is not a whole archive of imitation's rollouts ({error}).") from None
    return _from_episodes(episodes)


def holds_rollouts(unpickled: Any) -> bool:
    first = unpickled[0] if isinstance(unpickled, list | tuple) and unpickled else unpickled
    return isinstance(first, ImitationObject)


def read_unpickled_rollouts(unpickled: Any) -> Dataset:
    """Reads a list of trajectories, or the result of imitation's `flatten_trajectories_with_rew`."""
    if not isinstance(unpickled, ImitationObject):
        return _from_episodes([vars(episode) for episode in unpickled])
    if "next_obs" not in (fields := vars(unpickled)):
        return _from_episodes([fields])
    if "rews" not in fields:
        raise UsageError(_NO_REWARDS)
    columns = {"actions": fields["acts"], "rewards": fields["rews"], "dones": fields["dones"]}
    columns |= _parts("observations", fields["obs"]) | _parts("next_observations", fields["next_obs"])
    return _checked(columns)


def _from_episodes(episodes: list[dict[str, Any]]) -> Dataset:
    """imitation's `terminal` is true at a time limit too, so it is read as SB3's `dones`."""
    pieces: dict[str, list[np.ndarray]] = {}
    for number, episode in enumerate(episodes):
        if not {"obs", "acts"} <= episode.keys():
            raise UsageError(
                f"is not imitation's rollouts, which have obs and acts. It has {', '.join(episode)}."
            )
        if "rews" not in episode:
            raise UsageError(_NO_REWARDS)
        steps = len(episode["acts"])
        is_last = np.arange(steps) == steps - 1
        own = {"actions": episode["acts"], "rewards": episode["rews"], "last_rows": is_last}
        own["dones"] = is_last & bool(episode.get("terminal", True))
        for name, values in _parts("observations", episode["obs"]).items():
            if len(values) != steps + 1 or len(episode["rews"]) != steps:
                raise UsageError(
                    f"episode {number} has {steps} actions, {len(episode['rews'])} rewards and {len(values)} "
                    "observations. It needs a reward for each action, and one more observation."
                )
            own |= {name: values[:-1], f"next_{name}": values[1:]}
        for name, values in own.items() if steps else ():
            pieces.setdefault(name, []).append(values)
    if not pieces:
        raise UsageError("there are no transitions in it.")
    try:
        columns = {name: np.concatenate(parts) for name, parts in pieces.items()}
    except ValueError:
        raise UsageError("its episodes differ in shape. Keep those of one env.") from None
    last_rows = columns.pop("last_rows")
    dataset = _checked(columns)
    dataset.breaks |= last_rows
    return dataset


def _checked(columns: dict[str, np.ndarray]) -> Dataset:
    names = {name: name for name in columns}
    check_headers({name: (column.shape, column.dtype) for name, column in columns.items()}, names)
    return dataset_of(columns, {})


def _parts(field: str, observations: Any) -> dict[str, np.ndarray]:
    # imitation's DictObs keeps its arrays in `_d`.
    parts = vars(observations)["_d"] if isinstance(observations, ImitationObject) else observations
    return {name: np.asarray(part) for name, part in as_columns(field, parts).items()}


def _rows_of(table: Any) -> Iterator[dict[str, Any]]:
    for row in range(table.num_rows):
        names = (name for name in table.column_names if name != "infos")
        yield {name: _as_array(table[name][row]) for name in names}


def _as_array(cell: Any) -> Any:
    """Converts an Arrow cell of nested lists to an array, without making a Python object for each pixel."""
    if (values := getattr(cell, "values", None)) is None:
        return cell.as_py()
    shape = [len(values)]
    while len(values) and hasattr(values.type, "value_type"):
        shape.append(len(values[0]))
        values = values.flatten()
    flat = values.to_numpy(zero_copy_only=False)
    if flat.size != np.prod(shape):
        raise UsageError("the steps of one of its episodes differ in shape.")
    return flat.reshape(shape)


# Minari


def require_minari() -> None:
    require_extra("minari", ["minari", "h5py", "PIL"], "A Minari dataset")


def read_minari(data: Path) -> Dataset:
    require_minari()
    from minari import MinariDataset

    try:
        columns = _read_columns(MinariDataset(data))
    except (OSError, ValueError, KeyError, AssertionError, ImportError) as error:
        raise UsageError(f"Minari cannot read it: {error}") from None
    last_rows = columns.pop("last_rows")
    dataset = dataset_of(columns, {})
    dataset.breaks |= last_rows
    return dataset


def _read_columns(source: Any) -> dict[str, np.ndarray]:
    columns: dict[str, np.ndarray] = {}
    total, row = int(source.total_steps), 0
    for episode in source.iterate_episodes():
        steps = len(episode.rewards)
        pieces = {
            name: getattr(episode, name) for name in ("actions", "rewards", "terminations", "truncations")
        }
        pieces["last_rows"] = np.arange(steps) == steps - 1
        for name, values in as_columns("observations", episode.observations).items():
            pieces[name] = values
            if isinstance(values, np.ndarray):
                pieces |= {name: values[:-1], f"next_{name}": values[1:]}
        if odd := [name for name, piece in pieces.items() if not isinstance(piece, np.ndarray)]:
            raise UsageError(f"{odd[0]} is a Tuple, Text or nested Dict, which SB3 cannot learn from.")
        if not columns:
            refuse_beyond_memory(total * sum(math.prod(p.shape[1:]) * p.itemsize for p in pieces.values()))
            columns = {name: np.empty((total, *p.shape[1:]), p.dtype) for name, p in pieces.items()}
        for name, piece in pieces.items():
            columns[name][row : row + steps] = piece
        row += steps
    if not row:
        raise UsageError("there are no transitions in it.")
    return {name: column[:row] for name, column in columns.items()}


def write_minari(
    folder: Path,
    dataset_id: str,
    dataset: Dataset,
    env_spaces: tuple[spaces.Space, spaces.Space],
    env_spec: EnvSpec | None,
    metadata: dict[str, str],
) -> None:
    require_minari()
    import minari
    from minari.dataset.minari_storage import MinariStorage

    folder.mkdir()
    # Minari cannot measure a dataset at a relative path, and its default for images is lossy.
    storage = MinariStorage.new(folder.absolute() / "data", *env_spaces, env_spec, jpeg_encoding=False)
    dataset_id = re.sub(r"[^\w/-]", "_", dataset_id)
    dataset_id += "" if re.search(r"-v\d+$", dataset_id) else "-v0"
    storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__, **metadata})
    storage.update_episodes(_episodes(dataset))


def _episodes(dataset: Dataset) -> Iterator[Any]:
    from minari.data_collector import EpisodeBuffer

    columns, following = dataset.in_env_units(), dataset.part("next_observations")
    for start, length in zip(*dataset.episodes(), strict=True):
        rows = slice(start, start + length)
        parts: Any = {
            key: np.concatenate([column[rows], following[key][rows][-1:]])
            for key, column in dataset.part("observations").items()
        }
        steps: Any = {
            name: columns[name][rows] for name in ("actions", "rewards", "terminations", "truncations")
        }
        yield EpisodeBuffer(observations=parts.get(None, parts), infos={}, **steps)
