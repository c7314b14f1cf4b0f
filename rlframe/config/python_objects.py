"""Classes and functions with no import path, such as a notebook's: naming them, and noticing a change."""

import dis
import hashlib
import io
import itertools
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from omegaconf import OmegaConf

from rlframe.config import secrets
from rlframe.config.interpolation import detached
from rlframe.errors import UsageError

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, Path)
_MUTATORS = ("append", "extend", "add")
_BOOKKEEPING = {"__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl"}

# By env.id: what `rlframe.train(env=...)` was given, or the file in a run's folder that holds it.
_envs: dict[str, Callable[..., Any] | Path] = {}
_pickled_envs: dict[str, bytes] = {}
# The digest that a definition had before a run changed the counters or generators that it reads.
_digests_before_runs: dict[str, str] = {}


def import_path(thing: Any) -> str | None:
    """The path by which another process would find this same object."""
    name = getattr(thing, "__qualname__", "")
    is_found = _is_in_a_library(thing) and getattr(sys.modules[thing.__module__], name, None) is thing
    return f"{thing.__module__}.{name}" if is_found else None


def id_for_env(creator: Any) -> str:
    """The env.id of a class or factory. With no import path it holds a digest, so new code is a new run."""
    if isinstance(creator, str):
        return creator
    if not callable(creator):
        raise UsageError(
            "env= takes a class, or a function that returns a new env each time, "
            f"and not an instance of {type(creator).__name__}. A run needs several envs."
        )
    if path := import_path(creator):
        return path
    name = getattr(getattr(creator, "func", creator), "__name__", type(creator).__name__).strip("<>")
    env_id = f"{name}@{_Description().digest(creator)[:12]}"
    _envs[env_id] = creator
    _pickled_envs.pop(env_id, None)
    return env_id


def find_env(env_id: str) -> Callable[..., Any] | None:
    found = _envs.get(env_id)
    return _Unpickler(io.BytesIO(found.read_bytes())).load() if isinstance(found, Path) else found


def is_given(env_id: str) -> bool:
    """Whether the id stands for an env that was given from Python."""
    return env_id in _envs


def given_env(env_id: str) -> Callable[..., Any] | None:
    """As `find_env`, without loading a stored one."""
    return creator if callable(creator := _envs.get(env_id)) else None


def pickled_env(env_id: str) -> bytes | None:
    """The content of env.pkl. Call it first before the env is made, which may fill caches and logs."""
    if not callable(creator := _envs.get(env_id)):
        return None
    try:
        if env_id not in _pickled_envs:
            _pickled_envs[env_id] = _pickle_for_shipping(creator)
        return _pickled_envs[env_id]
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"env= cannot be saved with the run: {error}. Let the env open such things in its constructor."
        ) from None


def _pickle_for_shipping(creator: Callable[..., Any]) -> bytes:
    """cloudpickle takes along all that a function refers to. This leaves out what need not travel."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, thing: Any) -> tuple[str, bytes] | None:
            if thing is os.environ:  # as after `from os import environ`
                return "environ", b""
            is_value = type(thing) is str and not thing.endswith(".py")  # a function names its file
            if is_value and (concealed := secrets.conceal(thing)) != thing:
                return "secret", os.fsencode(concealed)
            return None

        def reducer_override(self, thing: Any) -> Any:
            if OmegaConf.is_config(thing) and thing._get_parent() is not None:  # it holds the whole config
                return OmegaConf.create, (detached(thing),)
            return super().reducer_override(thing)

    Pickler(file := io.BytesIO()).dump(creator)
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, reference: tuple[str, bytes]) -> Any:
        kind, text = reference
        return os.environ if kind == "environ" else secrets.reveal(os.fsdecode(text))


def offer_pickled_env(env_id: str, file: Path) -> None:
    """The file is loaded only if the env is made, so reading a run's settings runs none of its code."""
    if "@" in env_id and not callable(_envs.get(env_id)) and file.is_file():
        _envs[env_id] = file


def digest_of(definition: Any) -> str:
    """Of its code, and of the global and enclosed values that it reads."""
    digest = _Description().digest(definition)
    return _digests_before_runs.get(digest, digest)


@contextmanager
def keeping_digests(definitions: Iterable[Any]) -> Iterator[None]:
    """Around a run. What it does to these definitions' state is no edit."""
    before = [(each, digest_of(each)) for each in definitions]
    try:
        yield
    finally:
        _digests_before_runs.update({_Description().digest(each): digest for each, digest in before})


def modules_used_by(things: Any) -> set[str]:
    description = _Description()
    description.digest(things)
    return description.modules


def _is_in_a_library(thing: Any) -> bool:
    name = getattr(thing, "__module__", None) or ""
    return name != "__main__" and getattr(sys.modules.get(name), "__spec__", None) is not None


class _Description:
    """What decides an object's behaviour, without its address or its line numbers."""

    def __init__(self) -> None:
        self.met: list[Any] = []
        self.modules: set[str] = set()
        """Those that it refers to. What they hold counts only by name."""

    def digest(self, thing: Any) -> str:
        return hashlib.sha256(repr(self._of(thing)).encode()).hexdigest()

    def _of(self, thing: Any) -> Any:
        if isinstance(thing, _PLAIN):
            return repr(thing)
        if thing is os.environ:  # whose other variables differ from one shell to the next
            return "os.environ"
        if isinstance(thing, ModuleType):
            self.modules.add(thing.__name__)
            return thing.__name__
        if isinstance(thing, set | frozenset):
            return sorted(repr(self._of(item)) for item in thing)
        if isinstance(thing, tuple):
            return [self._of(item) for item in thing]
        if isinstance(thing, CodeType):
            imports = (each for each in dis.get_instructions(thing) if each.opname == "IMPORT_NAME")
            self.modules.update(each.argval for each in imports)
            return thing.co_code, thing.co_names, thing.co_varnames, self._of(thing.co_consts)
        is_inner = "<" in getattr(
            thing, "__qualname__", ""
        )  # a closure or a lambda, which its name leaves open
        if isinstance(thing, type | FunctionType) and _is_in_a_library(thing) and not is_inner:
            self.modules.add(thing.__module__)
            return thing.__module__, thing.__qualname__
        for index, other in enumerate(self.met):
            if thing is other:
                return "met before", index
        self.met.append(thing)
        return [self._of(part) for part in _parts(thing)]


def _parts(thing: Any) -> list[Any]:
    match thing:
        case type():
            own = [(name, value) for name, value in vars(thing).items() if name not in _BOOKKEEPING]
            return [thing.__name__, thing.__bases__, *own]
        case FunctionType():
            return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, *_values_read_by(thing)]
        case MethodType():
            return [thing.__func__, thing.__self__]
        case staticmethod() | classmethod():
            return [thing.__func__]
        case property():
            return [thing.fget, thing.fset]
        case cached_property():
            return [thing.func]
        case partial():
            return [thing.func, thing.args, thing.keywords]
        case Mapping():
            return list(thing.items())
        case list():
            return thing
    if hasattr(thing, "__array__"):
        with suppress(Exception):
            return [type(thing), str(thing.dtype), tuple(thing.shape), thing.__array__().tobytes()]
    with suppress(Exception):  # what pickle would save of it
        rebuild, *state = thing.__reduce_ex__(4)
        items = [list(part) if isinstance(part, Iterator) else part for part in state]
        return [type(thing), getattr(rebuild, "__name__", rebuild), *items]
    return [type(thing)]


def _values_read_by(function: FunctionType) -> list[tuple[str, Any]]:
    """Its globals and closure, but for the counters and logs that it writes itself."""
    visible = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            visible[name] = cell.cell_contents
    read: set[str] = set()
    written: set[str] = set()
    for this, following in itertools.pairwise(_instructions(function.__code__)):
        if this.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            is_log = isinstance(visible.get(this.argval), list | set) and following.argval in _MUTATORS
            (written if is_log else read).add(this.argval)
        elif this.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            written.add(this.argval)
    return [(name, visible[name]) for name in sorted(read - written) if name in visible]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
