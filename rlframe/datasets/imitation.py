"""Rollouts of the imitation package, in each form that it has saved them in. It need not be installed."""

import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlframe.buffers.rows import as_columns
from rlframe.config.targets import require_extra
from rlframe.datasets.columns import check_headers, dataset_of
from rlframe.datasets.dataset import Dataset
from rlframe.errors import UsageError
from rlframe.system.resources import refuse_beyond_memory

_NO_REWARDS = "its rollouts have no rewards, which a replay buffer needs. Record them with rollout.rollout()."


class Pickled:
    """Stands in for imitation's classes in a pickle."""


def is_imitations_npz(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return {"obs.npy", "acts.npy", "indices.npy", "terminal.npy"} <= set(archive.namelist())
    return False


def read_arrow_folder(files: list[Path]) -> Dataset:
    """What `serialize.save` writes: a Hugging Face dataset with a row for each episode."""
    require_extra("datasets", ["pyarrow"], "A folder of imitation's rollouts")
    import pyarrow

    refuse_beyond_memory(3 * sum(file.stat().st_size for file in files))
    try:
        tables = [pyarrow.ipc.open_stream(file.read_bytes()).read_all() for file in files]
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"is not a whole dataset ({error}). Copy or download it again.") from None
    return _from_episodes([episode for table in tables for episode in _rows_of(table)])


def read_imitations_npz(path: Path) -> Dataset:
    """All episodes end to end, with the `indices` to split them at."""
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
    return isinstance(first, Pickled)


def from_pickle(unpickled: Any) -> Dataset:
    """A list of trajectories, or what `flatten_trajectories_with_rew` makes of one."""
    if not isinstance(unpickled, Pickled):
        return _from_episodes([vars(episode) for episode in unpickled])
    if "next_obs" not in (fields := vars(unpickled)):
        return _from_episodes([fields])
    if "rews" not in fields:
        raise UsageError(_NO_REWARDS)
    columns = {"actions": fields["acts"], "rewards": fields["rews"], "dones": fields["dones"]}
    columns |= _parts("observations", fields["obs"]) | _parts("next_observations", fields["next_obs"])
    return _checked(columns)


def _from_episodes(episodes: list[dict[str, Any]]) -> Dataset:
    """imitation calls an episode terminal at a time limit too, as SB3's `dones` does."""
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
    parts = vars(observations)["_d"] if isinstance(observations, Pickled) else observations  # a DictObs
    return {name: np.asarray(part) for name, part in as_columns(field, parts).items()}


def _rows_of(table: Any) -> Iterator[dict[str, Any]]:
    for row in range(table.num_rows):
        names = (name for name in table.column_names if name != "infos")
        yield {name: _as_array(table[name][row]) for name in names}


def _as_array(cell: Any) -> Any:
    """Of nested lists, without a Python object for each pixel."""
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
