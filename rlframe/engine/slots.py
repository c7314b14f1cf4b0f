"""The places in Python's objects that traced code can read, and the code that reads them."""

import types
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlframe.engine.refusals import line_naming
from rlframe.engine.symbols import NUMBERS

ABSENT: Any = object()
PLAIN = {*NUMBERS, bool, str, bytes, type(None)}


@dataclass(eq=False)
class Reader:
    """A piece of code, with the names that it can follow."""

    code: types.CodeType | None
    names: frozenset[str]
    strings: frozenset[str] = frozenset()
    """Those of the names that it has as strings, and so may test for with `hasattr`."""
    package: str = "torch"
    is_users: bool = False
    called_from: str | None = None
    """For a library's code, the line of the user's that led to it."""
    reads_any: bool = False
    """Whether it may read attributes that it does not name, as through `vars`."""

    def rank(self, name: Any) -> tuple[bool, ...]:
        """Of several readers of a slot, a message names the one that ranks highest."""
        return self.is_users, self.is_users and name in self.names, self.called_from is not None

    def line_naming(self, name: Any) -> str:
        return self.called_from or (line_naming(self.code, name) if self.code else "the traced code")


@dataclass(eq=False, slots=True)
class Slot:
    """A place that holds one value: a key of a dict, list or class, a closure's cell, or a field."""

    owner: Any
    key: Any
    holder: Any
    """The object whose attribute it is, or the slot of the container whose item it is."""
    reader: Reader
    is_cache: bool
    """Whether a library has reached it from its own globals. A change to it is then no side effect."""
    value: Any = ABSENT
    stand_in: Any = ABSENT
    matters: bool = True
    is_input: bool = False

    def get(self) -> Any:
        owner = self.owner
        if isinstance(owner, dict):
            return dict.get(owner, self.key, ABSENT)
        if isinstance(owner, list):
            return owner[self.key] if self.key < len(owner) else ABSENT
        if isinstance(owner, type):
            return vars(owner).get(self.key, ABSENT)
        try:
            return getattr(owner, self._field)
        except (AttributeError, ValueError):  # the second is from an empty cell
            return ABSENT

    def set(self, value: Any) -> None:
        owner = self.owner
        if isinstance(owner, dict | list):
            owner.__delitem__(self.key) if value is ABSENT else owner.__setitem__(self.key, value)
        else:  # past the `__setattr__` of a frozen dataclass
            base: Any = type if isinstance(owner, type) else object
            base.__delattr__(owner, self._field) if value is ABSENT else base.__setattr__(
                owner, self._field, value
            )

    @property
    def _field(self) -> str:
        return "cell_contents" if type(self.owner) is types.CellType else self.key

    @property
    def is_field(self) -> bool:
        return not isinstance(self.owner, dict | list | type)

    def replace(self, stand_in: Any) -> None:
        self.stand_in = stand_in
        self.set(stand_in)

    def holds(self, value: Any = None) -> bool:
        """Whether it holds `value`, or else its first. A native field gives a new object each time."""
        found, value = self.get(), self.value if value is None else value
        if found is value or type(found) is not type(value) or not self.is_field:
            return found is value
        if isinstance(found, np.ndarray):
            return found.__array_interface__ == value.__array_interface__
        return type(found) in PLAIN and bool(found == value)

    def has_changed(self) -> bool:
        return not self.holds(None if self.stand_in is ABSENT else self.stand_in)

    def describe(self) -> tuple[str, str]:
        """The line that names the slot, and its name. A library's attributes would tell a user nothing."""
        if isinstance(self.holder, Slot):
            return self.holder.describe()
        if self.holder is None:
            return self.reader.line_naming(self.key), self.key
        kind = getattr(self.holder, "__name__", type(self.holder).__name__)
        return self.reader.line_naming(
            self.key
        ), f"the {kind}" if self.reader.called_from else f"{kind}.{self.key}"


class Content(NamedTuple):
    """A container or an array that is read whole, with a copy of it and the slot that holds it."""

    container: Any
    copy: Any
    slot: Slot | None

    @classmethod
    def of(cls, container: Any, slot: Slot | None) -> "Content":
        kind = (
            np.array if isinstance(container, np.ndarray) else dict if isinstance(container, dict) else list
        )
        return cls(container, kind(container), slot)

    @property
    def has_slots(self) -> bool:
        return isinstance(self.container, dict | list)

    def holds(self) -> bool:
        """Where the items are slots, this looks only at the size."""
        container, copy, _ = self
        if isinstance(container, np.ndarray):
            return container.tobytes() == copy.tobytes()
        return len(container) == len(copy) and (
            self.has_slots or list(map(id, container)) == list(map(id, copy))
        )

    def restore(self) -> None:
        container, copy, _ = self
        if isinstance(container, np.ndarray):
            container[...] = copy
        else:
            container.clear()
            container.extend(copy) if isinstance(container, list | deque) else container.update(copy)
