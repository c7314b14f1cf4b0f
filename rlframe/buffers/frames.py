"""An array of images that holds each frame once, compressed without loss.

An image is a stack of frames, and the array holds a reference to the bytes of each. Neighbouring stacks
refer to the same bytes, which Python frees when the last row that needs them is overwritten. Frames are
matched by content, so episode ends, lost lives and a user's own stacking need no bookkeeping.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import zstandard
from xxhash import xxh3_128_digest

from rlframe.errors import about
from rlframe.system.resources import refuse_beyond_memory

REFERENCE_BYTES = 8
FRAME_OVERHEAD = 48  # of a bytes object and its allocation

_BLANK = b""  # a frame of zeros, as in a row that was never written
_CHUNK_BYTES = 4 << 20
_LARGE_BYTES = 64 << 20
_BYTES_TO_LOCATE = 48  # the index arrays that `FrameArray._locate` makes for one element


def _refuse_if_too_many(nbytes: int) -> None:
    if nbytes > _LARGE_BYTES:
        with about("The replay buffer holds its images compressed, and something asked for many at once"):
            refuse_beyond_memory(nbytes)


@dataclass
class FrameCodec:
    """Cuts one kind of image into frames and compresses them.

    `observations` and `next_observations` share it.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    count: int = 1
    """The number of frames in an image."""
    axis: int = 0
    """The axis that the frames are stacked along."""
    background: bytes = field(default=b"", compare=False, repr=False)
    """The first image, as zstd's dictionary. It makes Atari's frames up to four times smaller."""

    def __post_init__(self) -> None:
        self.frame_bytes = math.prod(self.shape) * self.dtype.itemsize // self.count
        self._lines = math.prod(self.shape[: self.axis])
        self._line_length = math.prod(self.shape[self.axis :]) // self.count
        # Caches of the latest call's frames, since the next call has mostly the same ones.
        self._packed: dict[bytes, bytes] = {}
        self._unpacked: dict[bytes, bytes] = {}
        self._use(self.background)

    def pack(self, images: np.ndarray) -> np.ndarray:
        """Compresses images shaped (..., *shape) into an object array of frames, shaped (..., count)."""
        cells, size = images.shape[: images.ndim - len(self.shape)], self.frame_bytes
        if self._lines > 1:
            images = images.reshape(-1, self._lines, self.count, self._line_length).swapaxes(1, 2)
        data = memoryview(np.ascontiguousarray(images, self.dtype).reshape(-1).view(np.uint8).data)
        frames = [data[at : at + size] for at in range(0, len(data), size)]
        if not self.background:
            self._use(b"".join(dict.fromkeys(map(bytes, frames[: self.count]))))
        earlier, self._packed, packed = self._packed, {}, []
        for frame in frames:
            if (digest := xxh3_128_digest(frame)) not in self._packed:
                self._packed[digest] = earlier.get(digest) or self._compress(frame)
            packed.append(self._packed[digest])
        return np.fromiter(packed, object, len(packed)).reshape(*cells, self.count)

    def unpack(self, frames: np.ndarray) -> np.ndarray:
        """The inverse of `pack`."""
        wanted, earlier = frames.ravel().tolist(), self._unpacked
        _refuse_if_too_many(size := len(wanted) * self.frame_bytes)
        unpacked = {frame: earlier.get(frame) or self._decompress(frame) for frame in set(wanted)}
        self._unpacked = {} if size > _LARGE_BYTES else unpacked
        flat = np.frombuffer(bytearray().join(map(unpacked.__getitem__, wanted)), self.dtype)
        by_line = flat.reshape(-1, self.count, self._lines, self._line_length).swapaxes(1, 2)
        return np.ascontiguousarray(by_line).reshape(*frames.shape[:-1], *self.shape)

    def adopt(self, other: Self) -> bool:
        """Takes `other`'s dictionary if this codec has none yet.

        Returns whether it can decode `other`'s frames.
        """
        if self == other and not self.background:
            self._use(other.background)
        return self == other and other.background in (self.background, b"")

    def _use(self, background: bytes) -> None:
        self.background = background
        dictionary = zstandard.ZstdCompressionDict(background, zstandard.DICT_TYPE_RAWCONTENT)
        self._compressor = zstandard.ZstdCompressor(level=1, dict_data=dictionary)
        self._decompressor = zstandard.ZstdDecompressor(dictionary)

    def _compress(self, frame: memoryview) -> bytes:
        """A frame that does not shrink is stored raw, and `_decompress` recognises it by its length."""
        # zstandard's result keeps its worst-case allocation, so a copy takes less memory.
        return bytes(min(frame, memoryview(self._compressor.compress(frame)), key=len))

    def _decompress(self, frame: bytes) -> bytes:
        if frame == _BLANK:
            return bytes(self.frame_bytes)
        return frame if len(frame) == self.frame_bytes else self._decompressor.decompress(frame)


class FrameArray(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for a NumPy array shaped (..., *image). Indexing and pickling give NumPy arrays."""

    def __init__(self, frames: np.ndarray, codec: FrameCodec) -> None:
        self.frames, self.codec, self.dtype = frames, codec, codec.dtype
        self.shape = (*frames.shape[:-1], *codec.shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    @classmethod
    def zeros(cls, cells: Sequence[int], codec: FrameCodec) -> Self:
        frames = np.empty((*cells, codec.count), object)
        frames.fill(_BLANK)
        return cls(frames, codec)

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, key: Any) -> np.ndarray:
        key = key if isinstance(key, tuple) else (key,)
        if split := self._split(key):
            found = self.codec.unpack(self.frames[split[0]])[split[1]]
        else:
            cells, places = self._locate(key)
            found = self._flat(self.codec.unpack(self.frames[cells]))[places]
        # NumPy would return a view here. A write to this copy would be lost, so it must raise.
        if isinstance(found, np.ndarray) and not any(map(np.ndim, key)):
            found.flags.writeable = False
        return found

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) is int and type(value) is np.ndarray and value.shape == self.shape[1:]:  # as in `add`
            self.frames[key] = self.codec.pack(value)
            return
        key = key if isinstance(key, tuple) else (key,)
        if (split := self._split(key)) and all(part in (..., slice(None)) for part in split[1]):
            cells = split[0]
            if isinstance(value, FrameArray) and self.codec.adopt(value.codec):
                self.frames[cells] = value.frames
                return
            images = np.broadcast_to(value, (*self.frames[cells].shape[:-1], *self.codec.shape))
        else:
            cells, places = self._locate(key)
            images = self.codec.unpack(self.frames[cells])
            self._flat(images)[places] = value
        self.frames[cells] = self.codec.pack(images)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.codec.unpack(self.frames), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, FrameArray) for each in kwargs.get("out", ())):
            return NotImplemented
        unpacked = [each[:] if isinstance(each, FrameArray) else each for each in inputs]
        return getattr(ufunc, method)(*unpacked, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as a plain array, so that stock SB3 loads what `save_replay_buffer` writes."""
        return np.asarray(self).__reduce_ex__(protocol)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[:], name)

    def reshape(self, *shape: Any) -> Any:
        """The result stays compressed if the new shape ends in the shape of an image."""
        wanted, image = np.hstack(shape).tolist(), self.codec.shape
        if tuple(wanted[-len(image) :]) != image:
            return self[:].reshape(wanted)
        return FrameArray(self.frames.reshape(*wanted[: -len(image)], self.codec.count), self.codec)

    def _split(self, key: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
        """Splits an index into the part that picks images and the part within each, if possible."""
        depth, key = self.frames.ndim - 1, self._normalize_key(key)
        outer, inner = key[:depth], key[depth:]
        slices = [isinstance(part, slice) for part in outer]
        if not all(
            is_slice or np.asarray(part).dtype.kind in "iu"
            for part, is_slice in zip(outer, slices, strict=True)
        ):
            return None
        # Beside an index array NumPy treats an integer as another one, which can reorder the result's axes.
        within = slice if any(map(np.ndim, outer)) and any(slices) else slice | int
        if not all(isinstance(part, within) for part in inner):
            return None
        return outer, (..., *inner, *[slice(None)] * (len(self.codec.shape) - len(inner)))

    def _normalize_key(self, key: tuple[Any, ...]) -> tuple[Any, ...]:
        """Replaces a leading boolean mask with its indices, and an ellipsis with slices."""
        if key and isinstance(mask := key[0], np.ndarray) and mask.dtype == bool and mask.ndim:
            key = (*mask.nonzero(), *key[1:]) if mask.shape == self.shape[: mask.ndim] else key
        dots = [at for at, part in enumerate(key) if part is ...]
        if len(dots) == 1 and len(key) <= self.ndim:
            return (*key[: dots[0]], *[slice(None)] * (self.ndim - len(key) + 1), *key[dots[0] + 1 :])
        return key

    def _locate(self, key: tuple[Any, ...]) -> tuple[Any, Any]:
        """Handles any index, slowly.

        Returns the images that it touches, and its elements' places within them.
        """
        cells, image = self.frames.shape[:-1], self.codec.shape
        _refuse_if_too_many(_BYTES_TO_LOCATE * np.size(np.broadcast_to(False, self.shape)[key]))
        numbers = np.arange(math.prod(cells)).reshape(*cells, *[1] * len(image))
        touched, which = np.unique(np.broadcast_to(numbers, self.shape)[key], return_inverse=True)
        within = np.broadcast_to(np.arange(math.prod(image)).reshape(image), self.shape)[key]
        return np.unravel_index(touched, cells), (which.reshape(np.shape(within)), within)

    def _flat(self, images: np.ndarray) -> np.ndarray:
        return images.reshape(len(images), math.prod(self.codec.shape))


# These take a NumPy array or a FrameArray, and leave the second compressed.


def rows_of(array: Any, rows: Any) -> Any:
    return FrameArray(array.frames[rows], array.codec) if isinstance(array, FrameArray) else array[rows]


def concatenated(arrays: Sequence[Any]) -> Any:
    first = arrays[0]
    if all(isinstance(array, FrameArray) and array.codec is first.codec for array in arrays):
        return FrameArray(np.concatenate([array.frames for array in arrays]), first.codec)
    return np.concatenate(arrays)


def chunks(rows: int, *like: Any) -> Iterator[slice]:
    """Slices of `rows` rows, so small that temporary copies of the arrays in `like` take little memory."""
    size = max(1, _CHUNK_BYTES // max(1, *(rows_of(array, slice(1)).nbytes for array in like)))
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def copy_rows(
    targets: Mapping[str, Any], places: np.ndarray, sources: Mapping[str, Any], picks: np.ndarray
) -> None:
    """Copies the rows `picks` of each source to the rows `places` of the target with the same name.

    All arrays advance together, so that observations and next observations come to share their frames.
    """
    for part in chunks(len(places), *targets.values()):
        for name, target in targets.items():
            target[places[part]] = rows_of(sources[name], picks[part]).reshape(-1, *target.shape[1:])
