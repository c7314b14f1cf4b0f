"""The .npz format, read without pickle."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from rlframe.buffers.frames import FrameArray, chunks
from rlframe.datasets.columns import check_headers, dataset_of, note_unused, recognise
from rlframe.datasets.dataset import Dataset
from rlframe.errors import UsageError


def read_npz(path: Path) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {
                name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")
            }
            spellings = recognise(members)
            headers = {key: _header(archive, members[key]) for key in spellings.values()}
            check_headers(headers, spellings)
            columns = {}
            for name, key in spellings.items():
                with archive.open(members[key]) as file:
                    columns[name] = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise UsageError(f"cannot be read: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise UsageError(
            f"is not a whole .npz archive ({error}). Transitions come from an .npz, a Minari dataset, "
            "D4RL's .hdf5, imitation's rollouts, a .pkl from SB3's save_replay_buffer, or a run's folder."
        ) from None
    dataset = dataset_of(columns, spellings)
    note_unused(dataset, members.keys() - spellings.values())
    return dataset


def write_npz(path: Path, columns: dict[str, np.ndarray]) -> None:
    """Piece by piece, since images that were compressed may not fit in memory. They get deflated."""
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
