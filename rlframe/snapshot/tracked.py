"""One object that existed at the start, and telling which of its parts have changed since."""

import io
import operator
import pickle
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from rlframe.snapshot import contents
from rlframe.snapshot.contents import CONTENT, POSITION, STATE, Block, Items, Kind, kind_of, linked

OWN_STATE, CLASS = "[state_dict]", "__class__"
_BULK_ITEMS = 4_000  # a longer container is data, whose items are watched together
_MOST_CONSTANT_BYTES = 1 << 16


@dataclass(slots=True)
class TrackedObject:
    name: str
    value: Any
    kind: Kind
    root: str | None
    """None for what is reached through a class or a module, which everything in the process shares."""
    is_users: bool = False
    is_under_state_dict: bool = False
    """It or an object that holds it has `state_dict`, which answers for what cannot be saved."""
    is_in_space: bool = False
    skip: Collection[str] = ()
    names_in_use: set[str] | None = None
    """Of a module's globals, those that the code names."""
    marks: dict[str, Any] = field(default_factory=dict)
    """Each part as it was at the start."""
    changed: dict[str, None] = field(default_factory=dict)
    """A part stays in here for good, so that any later snapshot can be laid over an earlier one."""
    blocks: dict[str, Block] | None = None
    """If it is nothing but memory. They are cut once, since a simulator has hundreds of arrays."""
    first_class: type = field(init=False)
    """An object may be given another class, as torch's parametrizations do to a layer."""

    def __post_init__(self) -> None:
        self.first_class = type(self.value)

    def read(self) -> dict[str, Any]:
        value = self.value
        if self.names_in_use is not None:
            return {
                name: value[name] for name in sorted(self.names_in_use & value.keys()) if name[:2] != "__"
            }
        if self.kind is Kind.MUJOCO and self.marks:
            return {key: getattr(value, key) for key in self.marks}
        parts = contents.read(value, self.kind)
        if self.kind is Kind.TENSOR and CONTENT not in self.skip:
            parts |= contents.tensor_memory(value)
        if self.kind is Kind.PLAIN and (type(value) is not self.first_class or CLASS in self.changed):
            parts[CLASS] = type(value)
        for key in self.skip:
            parts.pop(key, None)
        return parts

    def write(self, key: str, part: Any) -> None:
        if self.kind is Kind.MODULE:
            self.value[key] = part
        elif key == CLASS:
            object.__setattr__(self.value, CLASS, part)
        else:
            contents.write(self.value, self.kind, key, part)

    def remove(self, key: str) -> None:
        if self.kind is Kind.MODULE:
            self.value.pop(key, None)
        elif key == CLASS:
            self.write(CLASS, self.first_class)
        else:
            contents.remove(self.value, self.kind, key)

    def must_be_replaced(self) -> bool:
        """A native object cannot be written in place. Once it has changed, its holders are given a copy."""
        if self.kind is not Kind.NATIVE or self.marks[CONTENT] is None:
            return False
        if not self.changed and pickled_digest(self.value) != self.marks[CONTENT]:
            self.changed[CONTENT] = None
        return bool(self.changed)

    def is_untouched_memory(self) -> bool:
        if self.blocks is None or self.changed:
            return False
        for key, block in self.blocks.items():  # noqa: SIM110  (a generator would take as long as the digests)
            if block.digest() != self.marks[key]:
                return False
        return True

    def parts_to_save(self, replaced: set[int], constants: bool) -> Iterator[tuple[str, str, Any]]:
        """Each key, whether that part is "changed", "constant" or "removed", and the part."""
        if self.kind is Kind.NATIVE:
            return
        marks, changed = self.marks, self.changed
        if self.blocks is not None and not constants:
            for key, block in self.blocks.items():
                if key in changed or block.digest() != marks[key]:
                    changed[key] = None
                    yield key, "changed", block
            return
        parts = self.read()
        constants = constants and self.is_users and not self.is_under_state_dict
        for key, part in parts.items():
            if key in changed or key not in marks or not is_as_marked(part, marks[key], replaced):
                changed[key] = None
                yield key, "changed", part
            elif constants and self._is_worth_keeping(key, part):
                yield key, "constant", part
        if changed or len(marks) != len(parts):
            yield from (
                (key, "removed", None) for key in marks | changed if key not in parts and key != POSITION
            )

    def first_state(self) -> int:
        """A digest of how a random generator began."""
        return xxhash.xxh3_64_intdigest(self.marks.get(STATE, b""))

    def _is_worth_keeping(self, key: str, part: Any) -> bool:
        """A constant may have come from a seed or a clock. Large data, code and paths are made again."""
        if self.kind is Kind.FUNCTION or self.is_in_space or is_path(part):
            return False
        if type(part) is Block:
            return self.kind is Kind.TENSOR or self.value.nbytes <= _MOST_CONSTANT_BYTES
        if type(part) is Items:
            return 0 < len(part) <= _BULK_ITEMS
        return key == STATE or (isinstance(part, int | float | str | np.generic) and len(str(part)) < 1_000)


def mark(part: Any) -> Any:
    """What a part is compared with later: the object itself, or a digest of its data."""
    if type(part) is Block:
        return part.digest()
    if type(part) is Items and len(part) > _BULK_ITEMS:
        return pickled_digest(list(part)) or part
    return part


def is_as_marked(part: Any, marked: Any, replaced: Collection[int] = ()) -> bool:
    cls = type(part)
    if cls is Block or (cls is Items and type(marked) is int):
        return bool(mark(part) == marked)
    if replaced and _holds_any(part, replaced):
        return False
    if cls is not Items:
        return _is_same(part, marked)
    return len(part) == len(marked) and (
        all(map(operator.is_, part, marked)) or all(map(_is_same, part, marked))
    )


def is_path(value: Any) -> bool:
    return isinstance(value, PurePath) or (isinstance(value, str) and value.startswith("/"))


def pickled_digest(value: Any, arrays: list[np.ndarray] | None = None) -> int | None:
    """None if it cannot be pickled. `arrays` takes those whose memory it holds."""
    hasher = _Hasher()

    def take(buffer: pickle.PickleBuffer) -> None:
        hasher.write(buffer)
        if arrays is not None and isinstance(array := memoryview(buffer).obj, np.ndarray):
            arrays.append(array)

    with suppress(Exception):  # a user's __reduce__ may raise anything
        cloudpickle.Pickler(hasher, protocol=5, buffer_callback=take).dump(value)
        return hasher.hash.intdigest()
    return None


class _Hasher(io.RawIOBase):
    def __init__(self) -> None:
        self.hash = xxhash.xxh3_64()

    def write(self, data: Any) -> int:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)
        return 0


def _is_same(value: Any, other: Any) -> bool:
    return value is other or (
        type(value) is type(other) and kind_of(value) is Kind.ATOM and bool(value == other)
    )


def _holds_any(part: Any, ids: Collection[int]) -> bool:
    if type(part) is Items or kind_of(part) is Kind.LINK:
        return any(_holds_any(each, ids) for each in (part if type(part) is Items else linked(part)))
    return id(part) in ids
