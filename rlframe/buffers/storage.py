"""Saves a replay buffer's rows incrementally, in files that all checkpoints share.

Rows are numbered from the first ever added, so row r sits at r % rows_per_env in memory. On disk a row is one
NumPy record. A segment is a range of rows at the start of one file, and never changes once a checkpoint names
it.

If the buffer holds compressed frames, the records come in chunks. Each chunk has a header, the lengths of its
frames, its records, which refer to frames by number, and then the frames, compressed as they are in memory.
"""

import base64
import io
import json
import secrets
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import zstandard
from xxhash import xxh3_64_intdigest

from rlframe.buffers.frames import FrameArray, FrameCodec, copy_rows
from rlframe.runs import migrations, store
from rlframe.runs.retention import BUFFER_INDEX
from rlframe.snapshot import pickling

EXTRAS, WHOLE = "buffer.npz", "buffer.pkl"  # in a checkpoint, beside the index
ATTRIBUTES_MARK = b"attributes: "  # then a line of JSON with their names, and a pickle for each

# Each save gets a file of its own, which limits what one bad byte costs. Past this many files, a save
# appends to the last file until that holds 1 / _FILES of the buffer, so that the count stays bounded.
_FILES = 32
_CHUNK_BYTES = 4 << 20
_CHUNK_FRAME_BYTES = 64 << 20  # before compression; each chunk repeats the frames of its first stacks
_CHUNK_HEADER = struct.Struct("<QQ")  # the numbers of rows and of frames
_BLOCK_ROWS = 1024  # that `RowDigests` compares at once
_NUMBER = np.dtype("<u4")


@dataclass(frozen=True)
class Segment:
    """`rows` rows from row `start` on, in the first `size` bytes of `file`."""

    file: str
    start: int
    rows: int
    crc32: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.rows


@dataclass(frozen=True)
class RowIndex:
    """The content of a checkpoint's buffer.json, which says where the rows [start, end) are stored."""

    record: np.dtype
    capacity: int
    end: int
    segments: tuple[Segment, ...] = ()
    codecs: Mapping[str, FrameCodec] = field(default_factory=dict)
    """The codec of each array that is held as frames."""

    @classmethod
    def of(cls, arrays: Mapping[str, Any], end: int) -> Self:
        codecs = {name: array.codec for name, array in arrays.items() if isinstance(array, FrameArray)}
        fields = [
            (name, _NUMBER, array.frames.shape[1:])
            if name in codecs
            else (name, array.dtype, array.shape[1:])
            for name, array in arrays.items()
        ]
        return cls(np.dtype(fields), len(next(iter(arrays.values()))), end, (), codecs)

    @property
    def start(self) -> int:
        return max(0, self.end - self.capacity)

    def bytes_from(self, row: int) -> int:
        """Roughly how many bytes the rows from `row` on take on disk."""
        return sum(s.size * min(s.rows, s.end - row) // s.rows for s in self.segments if s.end > row)

    def new_arrays(self, height: int) -> dict[str, Any]:
        parts = {name: self.record[name] for name in self.record.names or ()}
        return {
            name: FrameArray.zeros((height, *part.shape[:-1]), self.codecs[name])
            if name in self.codecs
            else np.zeros((height, *part.shape), part.base)
            for name, part in parts.items()
        }

    def to_json(self) -> dict[str, Any]:
        fields = [
            (name, self.record[name].base.str, self.record[name].shape) for name in self.record.names or ()
        ]
        frames = [
            {
                "arrays": [name for name, each in self.codecs.items() if each is codec],
                "layout": (codec.shape, codec.dtype.str, codec.count, codec.axis),
                "background": base64.b64encode(zstandard.compress(codec.background)).decode(),
            }
            for codec in {id(codec): codec for codec in self.codecs.values()}.values()
        ]
        places = {"capacity": self.capacity, "end": self.end, "segments": list(map(asdict, self.segments))}
        return {"record": fields, **places, "frames": frames}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        record = np.dtype([(name, dtype, tuple(shape)) for name, dtype, shape in values["record"]])
        values = migrations.upgrade_buffer_index(values, record.itemsize)
        segments = (Segment(**segment) for segment in values["segments"])
        codecs: dict[str, FrameCodec] = {}
        for each in values["frames"]:
            shape, dtype, count, axis = each["layout"]
            background = zstandard.decompress(base64.b64decode(each["background"]))
            codec = FrameCodec(tuple(shape), np.dtype(dtype), count, axis, background)
            codecs |= dict.fromkeys(each["arrays"], codec)
        return cls(record, values["capacity"], values["end"], tuple(segments), codecs)


def write_rows(
    folder: Path,
    arrays: Mapping[str, Any],
    end: int,
    saved: RowIndex | None,
    rewritten: np.ndarray | None = None,
) -> RowIndex:
    """Writes the rows before `end` that `saved` lacks. They count once a committed checkpoint names them.

    `rewritten` is a mask of positions in the arrays. A segment that has one of those rows gets a new file.
    """
    index = RowIndex.of(arrays, end)
    if saved and not _is_stored_alike(saved, index):
        saved = None
    segments = [segment for segment in (saved.segments if saved else ()) if segment.end > index.start]
    if not all(_is_there(folder, segment) for segment in segments):
        segments = []  # someone has deleted rows that are still in memory
    # If the buffer is overwritten completely between saves, one file will do, and saves many fsyncs.
    is_fully_overwritten = saved is not None and end - saved.end >= index.capacity
    rows_per_file = index.capacity if is_fully_overwritten else -(-index.capacity // _FILES)
    row = segments[-1].end if segments else index.start
    folder.mkdir(exist_ok=True)
    for number, segment in enumerate(segments):
        first = max(segment.start, index.start)
        if rewritten is not None and rewritten[np.arange(first, segment.end) % index.capacity].any():
            segments[number] = _extend(folder, _new_segment(first), segment.end, arrays, index)
    while row < end:
        if len(segments) < _FILES or segments[-1].rows >= rows_per_file:
            segments.append(_new_segment(row))
        row = min(end, segments[-1].start + rows_per_file)
        segments[-1] = _extend(folder, segments[-1], row, arrays, index)
    store.fsync_before_commit(folder)
    return replace(index, segments=tuple(segments))


@store.retrying
def is_intact(folder: Path, segment: Segment) -> bool:
    try:
        with (folder / segment.file).open("rb") as file:
            reader = _Reader(file, segment)
            while reader.left:
                reader.read(min(reader.left, _CHUNK_BYTES))
    except (*store.MISSING, store.DamagedError):
        return False
    return True


def read_rows(
    arrays: Mapping[str, Any],
    index: RowIndex,
    opened: Iterable[tuple[Segment, BinaryIO]],
    first: int,
    at: int,
) -> None:
    """Reads row `first` into position `at` of the arrays, and the later rows after it, wrapping around."""
    height = len(next(iter(arrays.values())))
    shared: dict[bytes, bytes] = {}
    for segment, file in opened:
        reader, start = _Reader(file, segment), segment.start
        while reader.left:
            chunk, count = reader.read_chunk(index, segment.end - start, shared)
            shared = {frame: frame for name in index.codecs for frame in chunk[name].frames[-1].flat}
            picks = np.arange(max(0, first - start), count)
            copy_rows(arrays, (start + picks - first + at) % height, chunk, picks)
            start += count


class _Reader:
    """Reads one segment, and verifies its checksum on reaching the last byte."""

    def __init__(self, file: BinaryIO, segment: Segment) -> None:
        self._file, self._segment, self._crc, self.left = file, segment, 0, segment.size

    def read(self, size: int) -> bytes:
        data = self._file.read(min(size, self.left))  # np.fromfile would mistake an I/O error for the end
        self._crc, self.left = zlib.crc32(data, self._crc), self.left - len(data)
        self._require(len(data) == size and (self.left or self._crc == self._segment.crc32))
        return data

    def read_chunk(
        self, index: RowIndex, most: int, shared: dict[bytes, bytes]
    ) -> tuple[dict[str, Any], int]:
        """Returns up to `most` rows as arrays, and their number. Frames equal to one in `shared` reuse it."""
        rows, lengths = min(most, _chunk_rows(index)), []
        if index.codecs:
            rows, count = _CHUNK_HEADER.unpack(self.read(_CHUNK_HEADER.size))
            lengths = np.frombuffer(self.read(count * _NUMBER.itemsize), _NUMBER).tolist()
        self._require(0 < rows <= most)
        records = np.frombuffer(self.read(rows * index.record.itemsize), index.record)
        chunk: dict[str, Any] = {name: records[name] for name in index.record.names or ()}
        if index.codecs:
            pieces = map(io.BytesIO(self.read(sum(lengths))).read, lengths)
            frames = np.array([shared.get(frame, frame) for frame in pieces], object)
            self._require(all(records[name].max() < len(frames) for name in index.codecs))
            chunk |= {name: FrameArray(frames[records[name]], codec) for name, codec in index.codecs.items()}
        return chunk, rows

    def _require(self, condition: Any) -> None:
        if not condition:
            raise store.DamagedError(f"buffer/{self._segment.file} is missing or damaged")


def _new_segment(start: int) -> Segment:
    return Segment(f"{start}-{secrets.token_hex(4)}.rows", start, 0, 0, 0)


def _is_stored_alike(saved: RowIndex, index: RowIndex) -> bool:
    is_alike = (saved.record, saved.codecs) == (index.record, index.codecs)
    return is_alike and all(codec.adopt(saved.codecs[name]) for name, codec in index.codecs.items())


def _is_there(folder: Path, segment: Segment) -> bool:
    file = folder / segment.file
    return file.exists() and file.stat().st_size >= segment.size


def _extend(folder: Path, segment: Segment, end: int, arrays: Mapping[str, Any], index: RowIndex) -> Segment:
    crc, size, step = segment.crc32, segment.size, _chunk_rows(index)
    with (folder / segment.file).open("ab") as file:
        file.truncate(size)  # drops what an abandoned checkpoint appended
        for start in range(segment.end, end, step):
            for data in _encode(arrays, np.arange(start, min(start + step, end)) % index.capacity, index):
                crc, size = zlib.crc32(data, crc), size + len(data)
                file.write(data)
    store.fsync_before_commit(folder / segment.file)
    return replace(segment, rows=end - segment.start, crc32=crc, size=size)


def _encode(arrays: Mapping[str, Any], rows: np.ndarray, index: RowIndex) -> Iterator[Any]:
    records = np.empty(len(rows), index.record)
    numbers: dict[bytes, int] = {}
    for name, array in arrays.items():
        if name in index.codecs:
            frames = array.frames[rows]
            given = [numbers.setdefault(frame, len(numbers)) for frame in frames.flat]
            records[name] = np.array(given, _NUMBER).reshape(frames.shape)
        else:
            records[name] = array[rows]
    if index.codecs:
        yield _CHUNK_HEADER.pack(len(rows), len(numbers)) + np.array([*map(len, numbers)], _NUMBER).tobytes()
    yield records.view(np.uint8).data
    yield b"".join(numbers)


def _chunk_rows(index: RowIndex) -> int:
    rows = [_CHUNK_BYTES // index.record.itemsize]
    for name, codec in index.codecs.items():
        rows.append(_CHUNK_FRAME_BYTES // (index.record[name].shape[0] * codec.frame_bytes))
    return max(1, min(rows))


def read_index(checkpoint: Path) -> RowIndex | None:
    content = store.read_if_there(checkpoint / BUFFER_INDEX)
    return None if content is None else RowIndex.from_json(json.loads(content))


def read_attributes(opened: BinaryIO, resolve: Callable[[str], Any]) -> dict[str, Any] | None:
    """The attributes in a buffer.pkl, less those that refer to an object which `resolve` does not know.

    Returns None if the file has an older layout, which `migrations` reads.
    """
    if opened.read(len(ATTRIBUTES_MARK)) != ATTRIBUTES_MARK:
        opened.seek(0)
        return None
    pairs = zip(json.loads(opened.readline()), pickling.loads(opened, resolve), strict=False)
    return {key: value for key, (value, unknown) in pairs if not unknown}


class RowDigests:
    """Finds the rows that were rewritten in place, by keeping a digest of each row instead of a copy.

    Blocks of rows are compared first, since that is many times quicker.
    """

    def __init__(self) -> None:
        self._of_blocks: dict[int, list[int]] = {}
        self._of_rows = np.zeros(0, np.uint64)

    def update(self, arrays: Mapping[str, Any], size: int) -> np.ndarray:
        """Looks at the first `size` rows. Returns a mask that is true for each that has changed."""
        capacity = len(next(iter(arrays.values())))
        if len(self._of_rows) != capacity:
            self._of_blocks, self._of_rows = {}, np.zeros(capacity, np.uint64)
        has_changed = np.zeros(capacity, bool)
        for start in range(0, size, _BLOCK_ROWS):
            rows = slice(start, min(start + _BLOCK_ROWS, size))
            parts = [_bytes_by_row(array, rows) for array in arrays.values()]
            digests = [xxh3_64_intdigest(part.data) for part in parts]
            if digests != self._of_blocks.get(start):
                of_rows = np.fromiter(map(xxh3_64_intdigest, np.hstack(parts)), np.uint64)
                has_changed[rows] = of_rows != self._of_rows[rows]
                self._of_blocks[start], self._of_rows[rows] = digests, of_rows
        return has_changed


def _bytes_by_row(array: Any, rows: slice) -> np.ndarray:
    """The rows as a 2-D array of bytes. A compressed frame is given by its hash, which Python caches."""
    if isinstance(array, FrameArray):
        part = np.fromiter(map(hash, array.frames[rows].flat), np.int64)
    else:
        part = np.ascontiguousarray(array[rows])
    return part.reshape(rows.stop - rows.start, -1).view(np.uint8)
