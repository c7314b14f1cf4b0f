"""Minari datasets, read and written by the minari package."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from rlframe.buffers.rows import as_columns
from rlframe.config.targets import require_extra
from rlframe.datasets.columns import dataset_of
from rlframe.datasets.dataset import Dataset
from rlframe.errors import UsageError
from rlframe.system.resources import refuse_beyond_memory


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
