"""Finding the Python values that a function reads, and those that it changes, while it is traced.

Python tells a profiler about each call. A function can reach only its arguments and globals, and from there
only the attributes whose names are in its code. So at each call, `Reads` follows those names and remembers
what it finds in each `Slot`. That is more than the function reads, and never less. Slots of objects that
the traced code has made itself are dropped at the end, and the rest become the `Guard`.
"""

import builtins
import functools
import gc
import random
import signal
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from rlframe.engine.refusals import Refusal, current_line, is_users, line_naming
from rlframe.engine.symbols import CONVERTERS, NUMBERS, Symbol

ABSENT: Any = object()
_ATOMS = {*NUMBERS, Symbol, bool, str, bytes, type(None), object, types.GetSetDescriptorType, types.CodeType}
_RANDOM = (np.random.Generator, np.random.RandomState, random.Random)
_MOST_ITEMS, _MOST_BYTES = 2_000, 100_000  # comparing more before each call would cost more than it saves
# fmt: off
_PURE_PACKAGES = {
    "builtins", "torch", "numpy", "math", "cmath", "operator", "_operator", "itertools", "functools",
    "_functools", "collections", "_collections", "_abc", "_warnings", "sys", "re", "_sre", "_weakref",
    "_contextvars", "_bisect", "_heapq", "_thread", "_statistics", "typing", "_typing", "pybind11_builtins",
}
# fmt: on
_MACHINERY = ("rlframe.engine.", "torch.jit", "torch._library", "torch._ops", "torch.utils._python_dispatch")
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_SETS_ATTRIBUTE = Module.__setattr__.__code__
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


@dataclass(eq=False)
class Reader:
    """A piece of code, with the names that it can follow."""

    code: types.CodeType
    names: frozenset[str]
    strings: frozenset[str] = frozenset()
    """Those of the names that it has as strings, and so may test for with `hasattr`."""
    package: str = "torch"
    is_users: bool = False


@dataclass(eq=False, slots=True)
class Slot:
    """A place that holds one value: a key of a dict, list or class, or a closure's cell."""

    owner: Any
    key: Any
    holder: Any
    """The object whose attribute it is."""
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
        return vars(owner).get(self.key, ABSENT) if isinstance(owner, type) else _content_of(owner)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict | list):
            self.owner.__delitem__(self.key) if value is ABSENT else self.owner.__setitem__(self.key, value)
        else:
            name = self.key if isinstance(self.owner, type) else "cell_contents"
            delattr(self.owner, name) if value is ABSENT else setattr(self.owner, name, value)

    def replace(self, stand_in: Any) -> None:
        self.stand_in = stand_in
        self.set(stand_in)

    def has_changed(self) -> bool:
        return self.get() is not (self.value if self.stand_in is ABSENT else self.stand_in)

    def describe(self) -> tuple[str, str]:
        """The line that names the slot, and its name."""
        if isinstance(self.holder, Slot):
            return self.holder.describe()
        kind = self.holder if isinstance(self.holder, type) else type(self.holder)
        name = (
            self.key
            if self.holder is None
            else f"{getattr(self.holder, '__name__', kind.__name__)}.{self.key}"
        )
        return line_naming(self.reader.code, self.key), name


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


class Reads:
    def __init__(self, on_slot: Callable[[Slot], None], on_object: Callable[[Any], None]) -> None:
        """The two functions are told of each new slot and each object, and may put stand-ins in slots."""
        self._on_slot, self._on_object = on_slot, on_object
        self.slots: dict[tuple[int, Any], Slot] = {}
        self.copies: dict[int, tuple[Any, Any, Slot | None]] = {}
        """Each container or array that is read whole, with a copy of it and the slot that holds it."""
        self.tensors: dict[int, Tensor] = {}
        self.users_tensors: set[int] = set()
        self.fields: list[tuple[Any, str, Any]] = []
        """Attributes that are in no dict, with their values."""
        self.refusal: Refusal | None = None
        self._readers: dict[Any, Reader] = {}
        self._seen: dict[tuple[int, int], Any] = {}
        self._in_classes: dict[tuple[type, str], list[Slot]] = {}
        self._by_reader: dict[tuple[type, Reader], dict[str, list[Slot]]] = {}
        self._parts: dict[int, list[Any]] = defaultdict(list)
        self._old: set[int] = set()
        self._skipped: types.FrameType | None = None
        self._handlers = {_code_of(signal.getsignal(each)) for each in signal.valid_signals()}

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or Refusal(reason)
        raise self.refusal

    @contextmanager
    def watching(self) -> Iterator[None]:
        """With the collector off, its youngest generation is exactly the objects made inside the block."""
        profiler, was_collecting = sys.getprofile(), gc.isenabled()
        gc.collect(0)
        gc.disable()
        try:
            sys.setprofile(self._on_event)
            yield
        finally:
            sys.setprofile(None)
            self._drop_what_is_new()
            if was_collecting:
                gc.enable()
            getattr(profiler, "enable", lambda: sys.setprofile(profiler))()

    def follow(self, target: Any, *names: str, code: types.CodeType | None = None) -> None:
        """Reads these attributes of an object that existed before the trace, and of what they lead to."""
        self._old.add(id(target))
        self._walk(
            target, Reader(code or _content_of.__code__, frozenset(names), frozenset(names)), None, False
        )

    # Python's events

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._skipped:
            self._skipped = None if frame is self._skipped and event == "return" else self._skipped
        elif event == "call":
            if frame.f_code in self._handlers or frame.f_code.co_filename.startswith("<frozen importlib"):
                self._skipped = frame
            elif frame.f_code is _SETS_ATTRIBUTE:
                self._walk_by_name(frame.f_locals["self"], frame.f_locals["name"], frame.f_back)
            elif reader := self._reader_of(frame):
                for value in list(frame.f_locals.values()):
                    self._walk(value, reader, None, False)
        elif event == "return":
            if argument is not None and frame.f_back and (reader := self._reader_of(frame.f_back)):
                self._walk(argument, reader, None, False)
        elif event == "c_call" and (reader := self._reader_of(frame)) and reader.package != "torch":
            self._check_builtin(argument, frame)

    def _reader_of(self, frame: types.FrameType) -> Reader | None:
        code, namespace = frame.f_code, frame.f_globals
        key = (id(code), id(namespace))
        if key not in self._readers:
            module, reader = namespace.get("__name__", ""), None
            if not module.startswith(_MACHINERY) and code is not _SETS_ATTRIBUTE:
                by_name = {"getattr", "hasattr", "vars", "__dict__"}.intersection(code.co_names)
                strings = frozenset(
                    each for each in code.co_consts if by_name and type(each) is str and each.isidentifier()
                )
                names = frozenset(each for each in {*code.co_names, *strings} if not each.startswith("__"))
                reader = Reader(code, names, strings, module.partition(".")[0], is_users(namespace))
            self._readers[key] = reader  # type: ignore[assignment]
            if reader:
                self._read_globals(namespace, reader)
        return self._readers[key]

    def _read_globals(self, namespace: dict, reader: Reader) -> None:
        self._old.add(id(namespace))
        for name in reader.names.intersection(reader.code.co_names):
            if name in namespace or reader.is_users or reader.package == "rlframe" or name in CONVERTERS:
                slot = self._slot(namespace, name, None, reader, not reader.is_users)
                if name in ("getattr", "hasattr", "setattr") and slot.get() is ABSENT:
                    slot.replace(self._by_name(getattr(builtins, name)))
                self._walk_slot(slot, reader, not reader.is_users)

    def _by_name(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Stands for `getattr` and its kin in a module, where the name may be computed."""

        def call(target: Any, name: str, *rest: Any) -> Any:
            profiler = sys.getprofile()
            sys.setprofile(None)
            self._walk_by_name(target, name, sys._getframe(1))
            sys.setprofile(profiler)
            return function(target, name, *rest)

        return call

    def _walk_by_name(self, target: Any, name: str, frame: Any) -> None:
        if caller := self._reader_of(frame):
            key = (id(caller), name)
            if key not in self._readers:
                self._readers[key] = replace(caller, names=caller.names | {name}, strings=frozenset({name}))
            self._walk(target, self._readers[key], None, False)

    def _check_builtin(self, function: Any, frame: types.FrameType) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        if isinstance(owner, Tensor):
            if name in ("numpy", "tolist", "data_ptr"):
                self.refuse(f"{current_line(frame)} calls .{name}(). Compute with tensors instead")
            return
        defining = (base for base in type(owner).__mro__ if name in vars(base))
        module = function.__module__ or next(defining, object).__module__
        if module.partition(".")[0] not in _PURE_PACKAGES or name in ("print", "input", "globals", "eval"):
            self.refuse(
                f"{current_line(frame)} calls {name}, which is no tensor operation. Move that to a callback"
            )

    # Following names

    def _walk(self, target: Any, reader: Reader, via: Slot | None, is_cache: bool) -> None:
        kind = type(target)
        if kind in _ATOMS or (key := (id(target), id(reader))) in self._seen:
            return None
        self._seen[key] = (target, reader)
        self._on_object(target)
        if isinstance(target, Tensor):
            return self._walk_tensor(target, reader, via)
        if via and reader.package != "torch":
            self._refuse_hidden_state(target, reader, via)
        if isinstance(target, dict | list | set | deque | np.ndarray):
            self._walk_container(target, reader, via, is_cache)
        elif isinstance(target, tuple | frozenset):
            self._walk_parts(target, target, reader, via, is_cache)
        elif kind in _PARTS:
            parts = [getattr(target, name) for name in _PARTS[kind]]
            return self._walk_parts(
                target, [p for p in parts if type(p) is not types.ModuleType], reader, via, is_cache
            )
        elif kind is types.FunctionType:
            return self._walk_function(target, reader, is_cache)
        if kind not in (dict, list, tuple, np.ndarray):
            self._walk_attributes(target, reader, is_cache)
        return None

    def _refuse_hidden_state(self, target: Any, reader: Reader, via: Slot) -> None:
        if isinstance(target, _RANDOM) or target is np.random or target is random:
            line, name = line_naming(reader.code, via.key), via.describe()[1]
            self.refuse(f"{line} draws from {name}. Draw from torch instead, as with torch.randn_like")
        if (
            reader.is_users
            and isinstance(target, Iterator)
            and not any(target is each for each in gc.get_objects(0))
        ):
            self.refuse("{} uses the iterator {}. Advance it in a callback instead".format(*via.describe()))

    def _walk_tensor(self, tensor: Tensor, reader: Reader, via: Slot | None) -> None:
        if via:
            self.tensors[id(tensor)] = tensor
            if reader.is_users:
                self.users_tensors.add(id(tensor))
            hooks = filter(None, (tensor._backward_hooks, tensor._post_accumulate_grad_hooks))
            self._walk_parts(tensor, list(hooks), reader, via, False)
        if reader.is_users and vars(tensor):
            self._walk_attributes(tensor, reader, False)

    def _walk_parts(
        self, whole: Any, parts: Iterable, reader: Reader, via: Slot | None, is_cache: bool
    ) -> None:
        for part in parts:
            self._parts[id(whole)].append(part)
            self._walk(part, reader, via, is_cache)

    def _walk_function(self, function: types.FunctionType, reader: Reader, is_cache: bool) -> None:
        if is_users(function.__globals__):
            own = Reader(function.__code__, reader.names, is_users=True)
            self._parts[id(function)] += [function.__defaults__, function.__kwdefaults__]
            self._parts[id(function)] += [*(function.__defaults__ or ()), *(function.__closure__ or ())]
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self._walk_slot(self._slot(cell, name, None, own, False), reader, False)
            self._walk_attributes(function, reader, False)

    def _walk_container(self, container: Any, reader: Reader, via: Slot | None, is_cache: bool) -> None:
        is_array = isinstance(container, np.ndarray)
        if container.nbytes > _MOST_BYTES if is_array else len(container) > _MOST_ITEMS:
            if via and reader.is_users:
                self.refuse(
                    "{} reads {}, which is too large to watch. Keep it as a tensor".format(*via.describe())
                )
            return
        if id(container) not in self.copies:
            copy = (
                container.copy()
                if is_array
                else dict(container)
                if isinstance(container, dict)
                else list(container)
            )
            self.copies[id(container)] = (container, copy, via)
        copy = self.copies[id(container)][1]
        if isinstance(container, dict | list):
            for key in copy if isinstance(container, dict) else range(len(copy)):
                self._walk_slot(self._slot(container, key, via, reader, is_cache), reader, is_cache, via)
        if not is_array and not isinstance(container, list):  # the keys of a dict, or the items of the others
            self._walk_parts(container, copy, reader, via, is_cache)

    def _walk_attributes(self, target: Any, reader: Reader, is_cache: bool) -> None:
        is_class = isinstance(target, type)
        has_dict = not is_class and type(target).__dictoffset__
        own: Any = object.__getattribute__(target, "__dict__") if has_dict else None
        if own is not None:
            self._parts[id(target)].append(own)
        # torch's own code adds no attributes, so a name that an object lacks matters only as an override.
        may_add = reader.is_users or (reader.package != "torch" and type(target) is not types.ModuleType)
        in_classes = self._in_classes_of(target if is_class else type(target), reader, is_cache)
        for name, inherited in in_classes.items():
            for slot in inherited:
                self._walk_slot(slot, reader, is_cache or slot.is_cache)
                if type(slot.value) in _FIELDS and not is_class:
                    self._walk_field(target, name, reader, slot)
        for name in reader.names if own is not None else ():
            if may_add or name in own or name in in_classes or name in reader.strings:
                slot = self._slot(
                    own, name, target, reader, is_cache or name == "_flags_cache"
                )  # OmegaConf's
                slot.matters = slot.matters or name in in_classes or reader.is_users or name in reader.strings
                self._walk_slot(slot, reader, is_cache or slot.is_cache)

    def _in_classes_of(self, cls: type, reader: Reader, is_cache: bool) -> dict[str, list[Slot]]:
        if (cls, reader) not in self._by_reader:
            found = {name: self._in_class(cls, name, reader, is_cache) for name in reader.names}
            self._by_reader[cls, reader] = {name: slots for name, slots in found.items() if slots}
        return self._by_reader[cls, reader]

    def _in_class(self, cls: type, name: str, reader: Reader, is_cache: bool) -> list[Slot]:
        """The slots of each base that has the name, which `super()` may reach, and of the class itself."""
        if (cls, name) not in self._in_classes:
            bases = [base for base in cls.__mro__ if name in vars(base)]
            bases += [cls] if bases and cls not in bases else []
            self._in_classes[cls, name] = [self._slot(each, name, each, reader, is_cache) for each in bases]
            self._old.update(map(id, bases))
        return self._in_classes[cls, name]

    def _walk_field(self, target: Any, name: str, reader: Reader, slot: Slot) -> None:
        if (
            reader.is_users
            and not isinstance(target, Tensor)
            and type(target).__module__ not in _PURE_PACKAGES
        ):
            self.fields.append((target, name, value := getattr(target, name, ABSENT)))
            self._walk_parts(target, [value], reader, slot, False)

    def _slot(self, owner: Any, key: Any, holder: Any, reader: Reader, is_cache: bool) -> Slot:
        if (slot := self.slots.get((id(owner), key))) is None:
            slot = self.slots[id(owner), key] = Slot(owner, key, holder, reader, is_cache)
            slot.value = slot.get()
            slot.matters = slot.value is not ABSENT or isinstance(owner, type) or holder is None
            self._parts[id(owner)].append(slot.value)
            self._on_slot(slot)
        elif reader.is_users and not slot.reader.is_users:
            slot.reader, slot.is_cache = reader, False
        return slot

    def _walk_slot(self, slot: Slot, reader: Reader, is_cache: bool, via: Slot | None = None) -> None:
        if slot.stand_in is ABSENT:
            self._walk(slot.value, reader, via or slot, is_cache)

    # Afterwards

    def _drop_what_is_new(self) -> None:
        """A dict may be new to the collector and yet old, so it counts as old if an old object held it."""
        young = set(map(id, gc.get_objects(0)))
        reached = [each for each, _ in self._seen.values()]
        self._old.update(
            id(o) for o in reached if gc.is_tracked(o) and id(o) not in young and type(o) is not dict
        )
        pending = list(self._old)
        while pending:
            found = set(map(id, self._parts.get(pending.pop(), ()))) - self._old
            self._old |= found
            pending += found
        self.slots = {key: slot for key, slot in self.slots.items() if key[0] in self._old}
        self.copies = {key: each for key, each in self.copies.items() if key in self._old}
        self.tensors = {key: each for key, each in self.tensors.items() if key in self._old}
        self.fields = [each for each in self.fields if id(each[0]) in self._old]

    def undo(self, is_scratch: Callable[[Any, Any], bool]) -> Slot | None:
        """Takes back the stand-ins and all that the traced code changed. Returns the first side effect."""
        changed = []
        for container, copy, via in list(self.copies.values()):
            if not has_content(container, copy) and via and via.is_cache:
                del self.copies[id(container)]
            elif not has_content(container, copy):
                changed.append(via)
                _refill(container, copy)
        for slot in self.slots.values():
            if slot.has_changed():
                slot.matters = not slot.is_cache and not is_scratch(slot.holder, slot.key)
                changed += [slot] if slot.matters else []
            if slot.get() is not slot.value and not (slot.is_cache and slot.stand_in is ABSENT):
                slot.set(slot.value)
        for target, name, value in self.fields:
            if not is_same_field(target, name, value):
                changed.append(self._in_classes[type(target), name][0])
                setattr(target, name, value)
        self.follow(RemovableHandle, "next_id")  # torch numbers every hook that anyone registers
        return min(filter(None, changed), key=lambda slot: not slot.reader.is_users, default=None)


def has_content(container: Any, copy: Any) -> bool:
    """For a dict or a list, whose items are slots, this looks only at the size."""
    if isinstance(container, np.ndarray):
        return container.tobytes() == copy.tobytes()
    is_same_size = len(container) == len(copy)
    return is_same_size and (
        isinstance(container, dict | list) or list(map(id, container)) == list(map(id, copy))
    )


def is_same_field(target: Any, name: str, value: Any) -> bool:
    found = getattr(target, name, ABSENT)
    if isinstance(found, np.ndarray):
        return isinstance(value, np.ndarray) and found.__array_interface__ == value.__array_interface__
    return found is value or (type(found) in _ATOMS and found == value)


def _refill(container: Any, copy: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = copy
    else:
        container.clear()
        container.extend(copy) if isinstance(container, list | deque) else container.update(copy)


def _code_of(handler: Any) -> Any:
    """A signal's handler may run at any moment, and is no part of the traced code."""
    return getattr(getattr(handler, "func", handler), "__code__", None)
