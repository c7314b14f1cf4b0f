"""Keeping large data out of a snapshot's pickle, so that data which stays the same is stored only once.

The data becomes blobs, each named by a digest of its content. Long byte strings, which is how arrays and
tensors pickle, are cut at fixed offsets. Long containers are cut into chunks of items, and a chunk is pickled
again only if it has changed. So a snapshot of a growing history pickles only the end of that history.
"""

import gc
import io
import operator
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from rlframe.config import secrets
from rlframe.snapshot.contents import Kind, kind_of

LEAST_BYTES = 1 << 14
"""A shorter byte string stays in the snapshot's pickle."""
LEAST_ITEMS = 16
"""A container with fewer items stays in the snapshot's pickle."""
_BLOB_BYTES, _CHUNK_BYTES = 1 << 18, 1 << 15
_MANY_ITEMS = 4096  # a container this long always gets chunks of its own, even inside another's item
_MOST_ITEMS_AT_ONCE = 256
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, tuple})


class Blobs(dict[str, bytes]):
    """A snapshot's blobs, by name. A checkpoint recognises this class, and stores the contents apart."""


@dataclass(frozen=True)
class Reference:
    """Stands for a blob in a pickle."""

    name: str

    @classmethod
    def to(cls, content: bytes | memoryview) -> "Reference":
        return cls(f"blob {xxh3_128_hexdigest(content)}")


class Chunk:
    """Consecutive items of a container, from `start` on, pickled on their own.

    A chunk copies only plain data. Any other object is one of its `externals`, which the snapshot's own
    pickle holds. So is any object for which `is_external` is true, since a copy would lose its identity.
    """

    def __init__(self, items: Sequence[Any], start: int, is_external: Callable[[Any], bool]) -> None:
        pickler = _ChunkPickler(file := io.BytesIO(), is_external)
        end = start
        while end < len(items) and file.tell() < _CHUNK_BYTES:
            batch = tuple(items[end : end + min(end - start + 1, _MOST_ITEMS_AT_ONCE)])
            pickler.dump(batch)
            end += len(batch)
        self.items, self.content = items[start:end], file.getvalue()
        self.reference = Reference.to(self.content)
        self.externals = tuple(pickler.externals)
        self.mutable_ids = frozenset(pickler.mutables)
        mutables = pickler.mutables.values()
        self._lists = [each for each in mutables if type(each) is list]
        self._dicts = [each for each in mutables if type(each) is dict]
        self._arrays = [each for each in mutables if type(each) is np.ndarray]
        self._instances = [each for each in mutables if type(each) not in (list, dict, np.ndarray)]
        self._parts_then, self._digest_then = self._parts(), self._digest()

    @property
    def is_full(self) -> bool:
        return len(self.content) >= _CHUNK_BYTES

    def still_describes(self, items: Sequence[Any], start: int) -> bool:
        """Whether `items` still has this chunk's items at `start`, with nothing changed inside them."""
        end = start + len(self.items)
        return (
            (self.is_full or end == len(items))
            and _are_identical(self.items, items[start:end])
            and _are_identical(self._parts_then, self._parts())
            and self._digest_then == self._digest()
        )

    # The next two methods visit every item of a history at each snapshot, so they avoid Python loops.

    def _parts(self) -> list[Any]:
        contents = chain(self._lists, self._dicts, map(dict.values, self._dicts))
        return [*chain.from_iterable(contents), *gc.get_referents(*self._instances)]

    def _digest(self) -> int:
        lengths = np.fromiter(map(len, self._lists + self._dicts), np.int64)
        return xxh3_64_intdigest(b"".join(map(np.ndarray.tobytes, [lengths, *self._arrays])))


class BlobCache:
    """The blobs and chunks of the last snapshot, which the next one reuses."""

    def __init__(self) -> None:
        self.blobs = Blobs()
        self.chunks: dict[tuple[int, int], list[Chunk]] = {}
        """The key is the index at which a chunk starts, and the id of its first item."""


class Splitter:
    """Cuts the large data of one pickle into blobs. No chunk copies an object of either set of ids."""

    def __init__(self, cache: BlobCache, named_ids: Collection[int], external_ids: set[int]) -> None:
        self._cache, self._named_ids, self._external_ids = cache, named_ids, external_ids
        self._blobs = Blobs()
        self._chunks: dict[Chunk, tuple[int, int]] = {}

    def split_bytes(self, content: bytes) -> tuple[Reference, ...]:
        references = []
        for start in range(0, len(content), _BLOB_BYTES):
            part = memoryview(content)[start : start + _BLOB_BYTES]
            references.append(reference := Reference.to(part))
            self._blobs[reference.name] = self._cache.blobs.get(reference.name) or bytes(part)
        return tuple(references)

    def split_items(self, items: Sequence[Any]) -> tuple[tuple[Reference, tuple[Any, ...]], ...]:
        """Each chunk's blob and externals, for `items_of`, or nothing if the items take little room."""
        chunks, start = [], 0
        while start < len(items):
            key = start, id(items[start])
            known = (each for each in self._cache.chunks.get(key, ()) if self._can_reuse(each, items, start))
            chunk = next(known, None) or Chunk(items, start, self._is_external)
            if start == 0 and not chunk.is_full and len(items) < _MANY_ITEMS:
                return ()
            if chunk not in self._cache.chunks.setdefault(key, []):
                self._cache.chunks[key].append(chunk)
            self._chunks[chunk], self._blobs[chunk.reference.name] = key, chunk.content
            chunks.append(chunk)
            start += len(chunk.items)
        return tuple((chunk.reference, chunk.externals) for chunk in chunks)

    def add_copied_ids(self, pickled_ids: set[int]) -> set[int]:
        """Adds to `pickled_ids` the objects that chunks hold copies of.

        Returns the ids that were copied twice.
        """
        twice: set[int] = set()
        for chunk in self._chunks:
            twice |= pickled_ids & chunk.mutable_ids
            pickled_ids |= chunk.mutable_ids
        return twice

    def finish(self) -> Blobs:
        """Returns the blobs of this pickle, and drops all others from the cache."""
        self._cache.blobs, self._cache.chunks = self._blobs, {}
        for chunk, key in self._chunks.items():
            self._cache.chunks.setdefault(key, []).append(chunk)
        return self._blobs

    def _can_reuse(self, chunk: Chunk, items: Sequence[Any], start: int) -> bool:
        is_free = chunk not in self._chunks and self._external_ids.isdisjoint(chunk.mutable_ids)
        return is_free and chunk.still_describes(items, start)

    def _is_external(self, value: Any) -> bool:
        return id(value) in self._named_ids or id(value) in self._external_ids


def items_of(content: bytes, externals: Sequence[Any]) -> list[Any]:
    """Unpickles the items of a chunk."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return externals[index]

    items, unpickler = [], Unpickler(file := io.BytesIO(content))
    while file.tell() < len(content):
        items += unpickler.load()
    return items


def without(blobs: Blobs, known: Collection[str]) -> Blobs:
    """Leaves out the contents of the blobs that the receiver has. `filled_in` puts them back."""
    return Blobs({name: b"" if name in known else content for name, content in blobs.items()})


def filled_in(blobs: Blobs, known: Mapping[str, bytes]) -> Blobs:
    return Blobs({name: content or known[name] for name, content in blobs.items()})


class _ChunkPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, is_external: Callable[[Any], bool]) -> None:
        super().__init__(file, protocol=4)
        self._is_external = is_external
        self._indices: dict[int, int] = {}
        self.externals: list[Any] = []
        self.mutables: dict[int, Any] = {}
        """By id, the objects in the pickle that could change later."""

    def persistent_id(self, value: Any) -> int | None:
        cls: Any = type(value)
        is_secret = cls is str and secrets.conceal_for_resume(value) != value  # the main pickle hides it
        if (cls in _IMMUTABLE and not is_secret) or _is_number_or_record(cls):
            return None
        if not is_secret and _is_plain_data(value) and not self._is_external(value):
            self.mutables[id(value)] = value
            if cls.__dictoffset__:
                self.mutables[id(vars(value))] = vars(value)
            return None
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self.externals)
            self.externals.append(value)
        return self._indices[id(value)]


@lru_cache(maxsize=4096)
def _is_number_or_record(cls: type) -> bool:
    """Whether `cls` is one of NumPy's scalar types or a named tuple."""
    return issubclass(cls, np.number | np.bool_) or (hasattr(cls, "_fields") and cls.__bases__ == (tuple,))


def _is_plain_data(value: Any) -> bool:
    cls: Any = type(value)
    if cls is list or cls is dict:
        return len(value) < _MANY_ITEMS
    if cls is np.ndarray:
        owns_memory = value.base is None or type(value.base) is bytes
        return owns_memory and value.flags.forc and value.nbytes < LEAST_BYTES and not value.dtype.hasobject
    return kind_of(value) is Kind.PLAIN and _pickles_as_its_attributes(cls)


@lru_cache(maxsize=4096)
def _pickles_as_its_attributes(cls: type) -> bool:
    methods = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
    is_default = all(getattr(cls, name, None) is getattr(object, name, None) for name in methods)
    return is_default and not cls.__module__.startswith(("rlframe.", "threading", "_thread"))


def _are_identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
