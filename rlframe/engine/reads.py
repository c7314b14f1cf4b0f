"""Finding the Python values that a function reads, and those that it changes, while it is traced.

Python tells a profiler about each call. A function can reach only its arguments and globals, and from there
the attributes whose names are in its code. So at each call, `Reads` follows those names and remembers what
it finds in each `Slot`. That is more than the function really reads. Slots of objects that the traced code
has made itself are dropped at the end, and the rest become the `Guard`.
"""

import argparse
import builtins
import dataclasses
import dis
import functools
import gc
import random
import signal
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from rlframe.engine.refusals import Refusal, current_line, is_users, users_line
from rlframe.engine.slots import ABSENT, PLAIN, Content, Reader, Slot
from rlframe.engine.symbols import CONVERTERS, Symbol

_ATOMS = {*PLAIN, Symbol, object, types.GetSetDescriptorType, types.CodeType}
_RANDOM = (np.random.Generator, np.random.RandomState, random.Random)
_MOST_ITEMS, _MOST_BYTES = 2_000, 100_000  # comparing more before each call would cost more than it saves
# fmt: off
_PURE_PACKAGES = {
    "builtins", "torch", "numpy", "math", "cmath", "operator", "_operator", "itertools", "functools",
    "_functools", "collections", "_collections", "_abc", "_warnings", "sys", "re", "_sre", "_weakref",
    "_contextvars", "_bisect", "_heapq", "_thread", "_statistics", "typing", "_typing", "pybind11_builtins",
}
_MACHINERY = (
    "rlframe.engine.", "torch.jit", "torch._library", "torch._ops", "torch.utils._python_dispatch",
    "antlr4", "omegaconf.grammar",
)
# fmt: on
_BY_NAME = {"getattr", "hasattr", "vars", "__dict__", "attrgetter"}
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_SETS_ATTRIBUTE = torch.nn.Module.__setattr__.__code__
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Reads:
    def __init__(self, on_slot: Callable[[Slot], None], on_object: Callable[[Any], None]) -> None:
        """The two functions are told of each new slot and each object, and may put stand-ins in slots."""
        self._on_slot, self._on_object = on_slot, on_object
        self.slots: dict[tuple[int, Any], Slot] = {}
        self.contents: dict[int, Content] = {}
        self.tensors: dict[int, Tensor] = {}
        self.users_tensors: set[int] = set()
        self.generators: set[torch.Generator] = set()
        self.readers: dict[Any, Any] = {}
        self.has_named_grad = False
        """Whether any code so far, other than autograd's, may have read a `grad`."""
        self.refusal: Refusal | None = None
        self.skipped: types.FrameType | None = None
        """A running call that is no part of the trace."""
        # A signal's handler may run at any moment.
        self._skipped_codes = {_code_of(signal.getsignal(each)) for each in signal.valid_signals()}
        self._cached_codes: set[types.CodeType] = set()
        self._seen: dict[tuple[int, int], Any] = {}
        self._in_classes: dict[tuple[type, Any], Any] = {}
        self._parts: dict[int, list[Any]] = defaultdict(list)
        self._old: set[int] = set()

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
            self.skipped = None
            self._drop_what_is_new()
            if was_collecting:
                gc.enable()
            getattr(profiler, "enable", lambda: sys.setprofile(profiler))()

    def follow(self, target: Any, *names: str) -> None:
        """Reads these attributes of an object that existed before the trace, and of what they lead to."""
        self._old.add(id(target))
        self._walk(target, Reader(None, frozenset(names), frozenset(names)), None, False)

    def users_line_naming(self, *names: str) -> str | None:
        readers = [each for each in list(self.readers.values()) if each and each.is_users and each.code]
        return next(
            (each.line_naming(name) for each in readers for name in names if name in each.names), None
        )

    # Python's events

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self.skipped:
            self.skipped = None if frame is self.skipped and event == "return" else self.skipped
        elif event == "call":
            self._on_call(frame, frame.f_code)
        elif event == "return":
            if argument is not None and frame.f_back and (reader := self._reader_of(frame.f_back)):
                self._walk(argument, reader, None, False)
        elif event == "c_call" and (reader := self._reader_of(frame)):
            self._check_builtin(argument, frame, reader)

    def _on_call(self, frame: types.FrameType, code: types.CodeType) -> None:
        if code in self._skipped_codes or code.co_filename.startswith("<frozen importlib"):
            self.skipped = frame
        elif code in self._cached_codes:  # later calls will get this result, so it is a constant
            if any(isinstance(each, Tensor) for each in frame.f_locals.values()):
                self.refuse(f"{current_line(frame)} caches a function of tensors. Remove the cache")
            self.skipped = frame
        elif code is _SETS_ATTRIBUTE:
            self._walk_by_name(frame.f_locals["self"], frame.f_locals["name"], frame.f_back)
        elif reader := self._reader_of(frame):
            for value in list(frame.f_locals.values()):
                self._walk(value, reader, None, False)

    def _reader_of(self, frame: types.FrameType) -> Reader | None:
        code, namespace = frame.f_code, frame.f_globals
        if (key := (id(code), id(namespace))) not in self.readers:
            module = namespace.get("__name__", "")
            is_followed = not module.startswith(_MACHINERY) and code is not _SETS_ATTRIBUTE
            self.readers[key] = reader = _new_reader(frame, module) if is_followed else None
            if reader:
                self.has_named_grad |= "grad" in reader.names and not module.startswith("torch.autograd")
                self._read_globals(namespace, code, reader)
        return self.readers[key]

    def _read_globals(self, namespace: dict, code: types.CodeType, reader: Reader) -> None:
        self._old.add(id(namespace))
        if reader.is_users:
            names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
        else:  # quicker, and a library's globals seldom change
            builtin = {
                *CONVERTERS,
                *(("getattr", "hasattr", "setattr") if reader.package == "rlframe" else ()),
            }
            names = {name for name in code.co_names if name in namespace or name in builtin} & reader.names
        for name in names:
            slot = self._slot(namespace, name, None, reader, not reader.is_users)
            if name in ("getattr", "hasattr", "setattr") and slot.get() is ABSENT:
                slot.replace(self._by_name(getattr(builtins, name)))
            self._walk_slot(slot, reader, not reader.is_users)

    def _by_name(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Stands for `getattr` and its kin in a module, where the name may be computed."""

        def call(target: Any, name: str, *rest: Any) -> Any:
            if profiler := sys.getprofile():
                sys.setprofile(None)
                self._walk_by_name(target, name, sys._getframe(1))
                sys.setprofile(profiler)
            return function(target, name, *rest)

        return call

    def _walk_by_name(self, target: Any, name: str, frame: Any) -> None:
        if caller := self._reader_of(frame):
            if (key := (id(caller), name)) not in self.readers:
                names, strings = caller.names | {name}, frozenset({name})
                self.readers[key] = dataclasses.replace(caller, names=names, strings=strings)
            self._walk(target, self.readers[key], None, False)

    def _check_builtin(self, function: Any, frame: types.FrameType, reader: Reader) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        if isinstance(owner, torch.Generator):
            self.refuse(
                f"{current_line(frame)} saves or sets the state of a random generator. Leave it running"
            )
        if reader.package == "torch":
            return
        if isinstance(owner, Tensor):
            if name in ("numpy", "tolist", "data_ptr"):
                self.refuse(f"{current_line(frame)} calls .{name}(). Compute with tensors instead")
            return
        defining = (base for base in type(owner).__mro__ if name in vars(base))
        module = function.__module__ or next(defining, object).__module__
        if module.partition(".")[0] not in _PURE_PACKAGES or name in ("print", "input", "globals", "eval"):
            call = name if reader.is_users else f"a function that needs {name}"
            self.refuse(f"{current_line(frame)} calls {call}, which is no tensor operation. Use a callback")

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
            self._note_hidden_state(target, reader, via)
        if isinstance(target, dict | list | set | deque | np.ndarray):
            self._walk_container(target, reader, via, is_cache)
        elif isinstance(target, tuple | frozenset):
            self._walk_parts(target, target, reader, via, is_cache)
        elif kind in _PARTS:
            parts = (getattr(target, name) for name in _PARTS[kind])
            parts = (each for each in parts if type(each) is not types.ModuleType)
            return self._walk_parts(target, parts, reader, via, is_cache)
        elif kind is types.FunctionType:
            return self._walk_function(target, reader)
        if kind not in (dict, list, tuple, np.ndarray):
            self._walk_attributes(target, reader, is_cache)
        return None

    def _note_hidden_state(self, target: Any, reader: Reader, via: Slot) -> None:
        """Looks for objects whose state lies in compiled code."""
        is_random = isinstance(target, _RANDOM) or target is np.random or target is random
        if is_random and reader.package not in sys.stdlib_module_names:
            name = "NumPy or random" if reader.called_from else via.describe()[1]
            self.refuse(
                f"{reader.line_naming(via.key)} draws from {name}. Draw from torch, or before the step"
            )
        elif isinstance(target, torch.Generator):
            self.generators.add(target)
        elif type(target) is functools._lru_cache_wrapper and reader.is_users:
            self._cached_codes.add(_code_of(target.__wrapped__))
        elif (
            reader.is_users and isinstance(target, Iterator) and id(target) not in map(id, gc.get_objects(0))
        ):
            self.refuse("{} uses the iterator {}. Advance it in a callback instead".format(*via.describe()))

    def _walk_tensor(self, tensor: Tensor, reader: Reader, via: Slot | None) -> None:
        if via:
            self.tensors[id(tensor)] = tensor
            if reader.is_users:
                self.users_tensors.add(id(tensor))
            hooks = filter(None, (tensor._backward_hooks, tensor._post_accumulate_grad_hooks))
            self._walk_parts(tensor, hooks, reader, via, False)
        if reader.is_users and vars(tensor):
            self._walk_attributes(tensor, reader, False)

    def _walk_parts(
        self, whole: Any, parts: Iterable, reader: Reader, via: Slot | None, is_cache: bool
    ) -> None:
        for part in parts:
            self._parts[id(whole)].append(part)
            self._walk(part, reader, via, is_cache)

    def _walk_function(self, function: types.FunctionType, reader: Reader) -> None:
        if is_users(function.__globals__):
            own, cells = Reader(function.__code__, reader.names, is_users=True), function.__closure__ or ()
            self._parts[id(function)] += [function.__kwdefaults__, *(function.__defaults__ or ()), *cells]
            for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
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
        if id(container) not in self.contents:
            self.contents[id(container)] = Content.of(container, via)
        copy = self.contents[id(container)].copy
        if isinstance(container, dict | list):
            for key in copy if isinstance(container, dict) else range(len(copy)):
                self._walk_slot(self._slot(container, key, via, reader, is_cache), reader, is_cache, via)
        if not is_array and not isinstance(container, list):  # the keys of a dict, or the items of the others
            self._walk_parts(container, copy, reader, via, is_cache)

    def _walk_attributes(self, target: Any, reader: Reader, is_cache: bool) -> None:
        is_class = isinstance(target, type)
        in_classes = self._in_classes_of(target if is_class else type(target), reader, is_cache)
        fields = {name for name, slots in in_classes.items() if any(type(s.value) in _FIELDS for s in slots)}
        for slots in in_classes.values():
            for slot in slots:
                self._walk_slot(slot, reader, is_cache or slot.is_cache)
        if is_class:
            return
        is_config = reader.is_users and _is_config(target)  # which may be read whole, as by `asdict`
        if (
            reader.is_users
            and not isinstance(target, Tensor)
            and type(target).__module__ not in _PURE_PACKAGES
        ):
            for name in {*fields, *(getattr(target, "__slots__", ()) if is_config else ())}:
                self._walk_slot(self._slot(target, name, target, reader, is_cache), reader, is_cache)
        if not type(target).__dictoffset__:
            return
        own = object.__getattribute__(target, "__dict__")
        self._parts[id(target)].append(own)
        is_module = type(target) is types.ModuleType
        # torch's own code adds no attributes, so a name that an object lacks matters only as an override.
        may_add = reader.is_users or (reader.package != "torch" and not is_module)
        is_whole = is_config or (reader.reads_any and not is_module)
        unnamed = [name for name, value in own.items() if _is_setting(value, is_config)] if is_whole else ()
        for name in (*reader.names, *unnamed):
            if may_add or name in own or name in in_classes or name in reader.strings:
                slot = self._slot(
                    own, name, target, reader, is_cache or name == "_flags_cache"
                )  # OmegaConf's
                slot.matters = slot.matters or name in in_classes or reader.is_users or name in reader.strings
                self._walk_slot(slot, reader, is_cache or slot.is_cache)

    def _in_classes_of(self, cls: type, reader: Reader, is_cache: bool) -> dict[str, list[Slot]]:
        """For each name, the slots of the class and of each base that has it, which `super()` may reach."""
        if (cls, reader) not in self._in_classes:
            for name in reader.names:
                if (cls, name) not in self._in_classes:
                    bases = [base for base in cls.__mro__ if name in vars(base)]
                    bases += [cls] if bases and cls not in bases else []
                    self._in_classes[cls, name] = [
                        self._slot(each, name, each, reader, is_cache) for each in bases
                    ]
                    self._old.update(map(id, bases))
            found = {name: self._in_classes[cls, name] for name in reader.names}
            self._in_classes[cls, reader] = {name: slots for name, slots in found.items() if slots}
        return self._in_classes[cls, reader]

    def _slot(self, owner: Any, key: Any, holder: Any, reader: Reader, is_cache: bool) -> Slot:
        if (slot := self.slots.get((id(owner), key))) is None:
            slot = self.slots[id(owner), key] = Slot(owner, key, holder, reader, is_cache)
            slot.value = slot.get()
            slot.matters = slot.value is not ABSENT or isinstance(owner, type) or holder is None
            self._parts[id(owner)].append(slot.value)
            self._on_slot(slot)
        elif reader.rank(key) > slot.reader.rank(key):
            slot.reader, slot.is_cache = reader, slot.is_cache and not reader.is_users
        return slot

    def _walk_slot(self, slot: Slot, reader: Reader, is_cache: bool, via: Slot | None = None) -> None:
        if slot.stand_in is ABSENT:
            self._walk(slot.value, reader, via or slot, is_cache)

    # Afterwards

    def _drop_what_is_new(self) -> None:
        """A dict may be new to the collector and yet old, so it counts as old if an old object held it."""
        young = set(map(id, gc.get_objects(0)))
        reached = (each for each, _ in self._seen.values() if gc.is_tracked(each) and type(each) is not dict)
        self._old |= set(map(id, reached)) - young
        pending = list(self._old)
        while pending:
            found = set(map(id, self._parts.get(pending.pop(), ()))) - self._old
            self._old |= found
            pending += found
        self.slots = {key: slot for key, slot in self.slots.items() if key[0] in self._old}
        self.contents = {key: each for key, each in self.contents.items() if key in self._old}
        self.tensors = {key: each for key, each in self.tensors.items() if key in self._old}

    def undo(self, is_scratch: Callable[[Any, Any], bool]) -> Slot | None:
        """Takes back the stand-ins and all that the traced code changed. Returns one of the side effects."""
        changed = []
        for slot in self.slots.values():
            if slot.has_changed():
                slot.matters = not slot.is_cache and not is_scratch(slot.holder, slot.key)
                changed += [slot] if slot.matters else []
        for key, content in list(self.contents.items()):
            if not content.holds() and content.slot and content.slot.is_cache:
                del self.contents[key]
            elif not content.holds():
                changed += [content.slot] if content.slot else []
                content.restore()
        for slot in self.slots.values():
            if not slot.holds() and not (slot.is_cache and slot.stand_in is ABSENT):
                slot.set(slot.value)
        return min(changed, key=lambda slot: (not slot.reader.is_users, slot.describe()), default=None)


def _new_reader(frame: types.FrameType, module: str) -> Reader:
    code, is_own = frame.f_code, is_users(frame.f_globals)
    texts = (
        (each for each in code.co_consts if type(each) is str) if _BY_NAME.intersection(code.co_names) else ()
    )
    strings = frozenset(part for each in texts for part in each.split(".") if part.isidentifier())
    names = frozenset(each for each in {*code.co_names, *strings} if not each.startswith("__"))
    reads_any = is_own and not {"vars", "__dict__"}.isdisjoint(code.co_names)
    called_from = None if is_own else users_line(frame)
    return Reader(code, names, strings, module.partition(".")[0], is_own, called_from, reads_any)


def _is_config(target: Any) -> bool:
    """Whether the object is only a bundle of values."""
    kind = type(target)
    if dataclasses.is_dataclass(kind) or kind in (types.SimpleNamespace, argparse.Namespace):
        return True
    is_users_class = is_users(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
    methods = (name for base in kind.__mro__ for name, value in vars(base).items() if callable(value))
    return is_users_class and all(name.startswith("__") for name in methods)


def _is_setting(value: Any, is_in_config: bool) -> bool:
    return type(value) in PLAIN or (is_in_config and (type(value) in (tuple, dict) or _is_config(value)))


def _code_of(function: Any) -> Any:
    return getattr(getattr(function, "func", function), "__code__", None)
