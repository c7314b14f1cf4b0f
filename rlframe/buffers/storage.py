"""Buffer rows on disk: plain records in files that checkpoints share.

Rows are numbered from the first ever added, so row r sits at r % rows_per_env in memory.
A segment is a stretch of rows at the start of one file, and never changes once a checkpoint names it.
"""

import json
import os
import secrets
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from rlframe.envs.snapshot import pickling
from rlframe.runs import store
from rlframe.runs.retention import BUFFER_INDEX

EXTRAS, WHOLE = "buffer.npz", "buffer.pkl"  # in a checkpoint, beside the index
ATTRIBUTES_MARK = b"attributes: "  # then a line of JSON with their names, and a pickle for each

# A save gets a file of its own, which limits what one bad byte costs. Past this many files it
# appends to the last one, up to this share of the buffer, so that the count stays bounded.
_FILES = 32
_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class Segment:
    file: str
    start: int
    rows: int
    crc32: int

    @property
    def end(self) -> int:
        return self.start + self.rows


@dataclass(frozen=True)
class RowIndex:
    """What a checkpoint's buffer.json holds: where rows [start, end) are."""

    record: np.dtype
    capacity: int
    end: int
    segments: tuple[Segment, ...] = ()

    @property
    def start(self) -> int:
        return max(0, self.end - self.capacity)

    def to_json(self) -> dict[str, Any]:
        fields = [
            (name, self.record[name].base.str, self.record[name].shape) for name in self.record.names or ()
        ]
        segments = [asdict(segment) for segment in self.segments]
        return {"record": fields, "capacity": self.capacity, "end": self.end, "segments": segments}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        record = np.dtype([(name, dtype, tuple(shape)) for name, dtype, shape in values["record"]])
        return cls(record, values["capacity"], values["end"], tuple(Segment(**s) for s in values["segments"]))


def write_rows(folder: Path, arrays: Mapping[str, np.ndarray], end: int, saved: RowIndex | None) -> RowIndex:
    """Writes the rows before `end` that `saved` lacks. They count once a committed checkpoint names them."""
    record = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in arrays.items()])
    index = RowIndex(record, len(next(iter(arrays.values()))), end)
    segments = [segment for segment in (saved.segments if saved else ()) if segment.end > index.start]
    if not all(_is_there(folder, segment, record) for segment in segments):
        segments = []  # someone has deleted rows that are still in memory
    # Rows that the next save will replace as a whole have no need of many files, each with its fsync.
    is_lapped = saved is not None and end - saved.end >= index.capacity
    rows_per_file = index.capacity if is_lapped else -(-index.capacity // _FILES)
    row = segments[-1].end if segments else index.start
    folder.mkdir(exist_ok=True)
    while row < end:
        if len(segments) < _FILES or segments[-1].rows >= rows_per_file:
            segments.append(Segment(f"{row}-{secrets.token_hex(4)}.rows", row, 0, 0))
        row = min(end, segments[-1].start + rows_per_file)
        segments[-1] = _extend(folder, segments[-1], row, arrays, record)
    store.fsync(folder)
    return replace(index, segments=tuple(segments))


@store.patient
def is_intact(folder: Path, segment: Segment, record: np.dtype) -> bool:
    try:
        with (folder / segment.file).open("rb") as file:
            deque(read_rows(file, segment, record), maxlen=0)
    except (*store.MISSING, store.DamagedError):
        return False
    return True


def read_rows(file: BinaryIO, segment: Segment, record: np.dtype) -> Iterator[tuple[int, np.ndarray]]:
    """Chunks of records, each with the number of its first row. At the end it checks their checksum."""
    crc = 0
    for start, stop in _chunks(segment.start, segment.end, record):
        data = file.read((stop - start) * record.itemsize)  # NumPy's own reader takes an error for the end
        if len(data) < (stop - start) * record.itemsize:
            raise store.DamagedError(f"buffer/{segment.file} is missing or damaged")
        crc = zlib.crc32(data, crc)
        yield start, np.frombuffer(data, record)
    if crc != segment.crc32:
        raise store.DamagedError(f"buffer/{segment.file} is missing or damaged")


def _is_there(folder: Path, segment: Segment, record: np.dtype) -> bool:
    file = folder / segment.file
    return file.exists() and file.stat().st_size >= segment.rows * record.itemsize


def _extend(
    folder: Path, segment: Segment, end: int, arrays: Mapping[str, np.ndarray], record: np.dtype
) -> Segment:
    crc = segment.crc32
    with (folder / segment.file).open("ab") as file:
        file.truncate(segment.rows * record.itemsize)  # drops what an abandoned checkpoint appended
        for start, stop in _chunks(segment.end, end, record):
            chunk = np.empty(stop - start, record)
            for name, array in arrays.items():
                chunk[name] = array[np.arange(start, stop) % len(array)]
            data = chunk.view(np.uint8).data
            crc = zlib.crc32(data, crc)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return replace(segment, rows=end - segment.start, crc32=crc)


def _chunks(start: int, end: int, record: np.dtype) -> Iterator[tuple[int, int]]:
    rows = max(1, _CHUNK_BYTES // record.itemsize)
    return ((first, min(first + rows, end)) for first in range(start, end, rows))


def read_index(checkpoint: Path) -> RowIndex | None:
    content = store.read_if_there(checkpoint / BUFFER_INDEX)
    return None if content is None else RowIndex.from_json(json.loads(content))


def read_attributes(opened: BinaryIO, resolve: Callable[[str], Any]) -> dict[str, Any] | None:
    """Of a buffer that was pickled whole, less those with names that `resolve` lacks. None for format 1."""
    if opened.read(len(ATTRIBUTES_MARK)) != ATTRIBUTES_MARK:
        opened.seek(0)
        return None
    pairs = zip(json.loads(opened.readline()), pickling.loads(opened, resolve), strict=False)
    return {key: value for key, (value, unknown) in pairs if not unknown}
