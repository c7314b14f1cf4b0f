"""Classes and functions that have no import path, such as those of a notebook or of the running script.

A config can only hold text, so an env of this kind gets an id that ends in a digest of its code, and is
pickled into the run's env.pkl. The same digests tell when such a definition has been edited.
"""

import dis
import hashlib
import io
import itertools
import os
import pickle
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from omegaconf import OmegaConf

from rlframe.config import secrets
from rlframe.config.interpolation import detached
from rlframe.errors import UsageError

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, Path)
_MUTATORS = ("append", "extend", "add")
_IGNORED_CLASS_ATTRIBUTES = {
    "__doc__",
    "__dict__",
    "__weakref__",
    "__firstlineno__",
    "__slotnames__",
    "_abc_impl",
}

# By env.id: what `rlframe.train(env=...)` was given, or the file in a run's folder that holds it.
_envs: dict[str, Callable[..., Any] | Path] = {}
_pickled_envs: dict[str, bytes] = {}
# Maps a definition's digest after a run to its digest before. Training may advance counters or random
# generators that the definition reads, and that must not count as an edit.
_digests_before_runs: dict[str, str] = {}


def import_path(thing: Any) -> str | None:
    """The path by which another process could import this same object, or None."""
    name = getattr(thing, "__qualname__", "")
    is_found = _is_in_importable_module(thing) and getattr(sys.modules[thing.__module__], name, None) is thing
    return f"{thing.__module__}.{name}" if is_found else None


def id_for_env(creator: Any) -> str:
    """The env.id for an env class or factory. Without an import path, the id holds a digest of its code."""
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
    env_id = f"{name}@{_Fingerprinter().digest(creator)[:12]}"
    _envs[env_id] = creator
    _pickled_envs.pop(env_id, None)
    return env_id


def find_env(env_id: str) -> Callable[..., Any] | None:
    """The env factory registered under this id, loading it from env.pkl if need be."""
    found = _envs.get(env_id)
    return _Unpickler(io.BytesIO(found.read_bytes())).load() if isinstance(found, Path) else found


def is_given(env_id: str) -> bool:
    """Whether the id stands for an env that was given from Python."""
    return env_id in _envs


def given_env(env_id: str) -> Callable[..., Any] | None:
    """The env factory that was passed to `rlframe.train` in this process. Never loads env.pkl."""
    return creator if callable(creator := _envs.get(env_id)) else None


def pickled_env(env_id: str) -> bytes | None:
    """The content of env.pkl, which is cached. Call it before making the env, which may change globals."""
    if not callable(creator := _envs.get(env_id)):
        return None
    try:
        if env_id not in _pickled_envs:
            _pickled_envs[env_id] = _pickle_env(creator)
        return _pickled_envs[env_id]
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"env= cannot be saved with the run: {error}. Create that object in the env's constructor."
        ) from None


def _pickle_env(creator: Callable[..., Any]) -> bytes:
    """Pickles an env factory with the values that it refers to, but without secrets and `os.environ`."""
    import cloudpickle

    credentials = secrets.credentials()

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, thing: Any) -> tuple[str, bytes] | None:
            if thing is os.environ:  # as after `from os import environ`
                return "environ", b""
            if type(thing) is not str or thing.endswith(".py"):  # a code object's file name must stay
                return None
            # As after `HEADER = f"Bearer {os.environ['API_KEY']}"`.
            held = {
                text: secrets.placeholder(name, text) for text, name in credentials.items() if text in thing
            }
            concealed = secrets.conceal(secrets.replace_texts(thing, held))
            return None if concealed == thing else ("secret", os.fsencode(concealed))

        def reducer_override(self, thing: Any) -> Any:
            if OmegaConf.is_config(thing) and thing._get_parent() is not None:  # it would take its root along
                return OmegaConf.create, (detached(thing),)
            return super().reducer_override(thing)

    Pickler(file := io.BytesIO()).dump(creator)
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    """Puts back what `_pickle_env` left out."""

    def persistent_load(self, reference: tuple[str, bytes]) -> Any:
        kind, text = reference
        return os.environ if kind == "environ" else secrets.reveal(os.fsdecode(text))


def offer_pickled_env(env_id: str, file: Path) -> None:
    """Registers a run's env.pkl without loading it, so that reading settings never runs a run's code."""
    if "@" in env_id and not callable(_envs.get(env_id)) and file.is_file():
        _envs[env_id] = file


def digest_of(definition: Any) -> str:
    """A digest of a definition's code, and of the global and closure values that it reads."""
    digest = _Fingerprinter().digest(definition)
    return _digests_before_runs.get(digest, digest)


@contextmanager
def keeping_digests(definitions: Iterable[Any]) -> Iterator[None]:
    """Wraps a run, so that its changes to these definitions' state do not change their digests."""
    before = [(each, digest_of(each)) for each in definitions]
    try:
        yield
    finally:
        _digests_before_runs.update({_Fingerprinter().digest(each): digest for each, digest in before})


def modules_used_by(things: Any) -> set[str]:
    """The modules that these objects refer to or import."""
    fingerprinter = _Fingerprinter()
    fingerprinter.digest(things)
    return fingerprinter.modules


def _is_in_importable_module(thing: Any) -> bool:
    name = getattr(thing, "__module__", None) or ""
    return name != "__main__" and getattr(sys.modules.get(name), "__spec__", None) is not None


class _Fingerprinter:
    """Digests what decides an object's behaviour, leaving out addresses and line numbers.

    Importable modules, classes and functions count only by name. Their modules are collected in `modules`.
    """

    def __init__(self) -> None:
        self.seen: list[Any] = []
        self.modules: set[str] = set()

    def digest(self, thing: Any) -> str:
        return hashlib.sha256(repr(self._of(thing)).encode()).hexdigest()

    def _of(self, thing: Any) -> Any:
        if isinstance(thing, _PLAIN):
            return repr(thing)
        if thing is os.environ:  # its content differs from one shell to the next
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
        is_inner = "<" in getattr(thing, "__qualname__", "")  # a name does not identify a closure or lambda
        if isinstance(thing, type | FunctionType) and _is_in_importable_module(thing) and not is_inner:
            self.modules.add(thing.__module__)
            return thing.__module__, thing.__qualname__
        for index, other in enumerate(self.seen):
            if thing is other:
                return "met before", index
        self.seen.append(thing)
        return [self._of(part) for part in _parts(thing)]


def _parts(thing: Any) -> list[Any]:
    """The objects that `thing` is made of."""
    match thing:
        case type():
            own = [
                (name, value) for name, value in vars(thing).items() if name not in _IGNORED_CLASS_ATTRIBUTES
            ]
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
            array = thing.__array__()
            content = array.tolist() if array.dtype.hasobject else array.tobytes()  # and not addresses
            return [type(thing), str(thing.dtype), tuple(thing.shape), content]
    with suppress(Exception):  # what pickle would save of it
        rebuild, *state = thing.__reduce_ex__(4)
        items = [list(part) if isinstance(part, Iterator) else part for part in state]
        return [type(thing), getattr(rebuild, "__name__", rebuild), *items]
    return [type(thing)]


def _values_read_by(function: FunctionType) -> list[tuple[str, Any]]:
    """A function's global and closure values, except the counters and lists that it writes to itself.

    Of a script's parsed arguments, only those that it names count, and so not the seed.
    """
    visible = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            visible[name] = cell.cell_contents
    read: set[str] = set()
    written: set[str] = set()
    for this, following in itertools.pairwise(_instructions(function.__code__)):
        if this.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            options = _options_in(visible.get(this.argval))
            if following.opname == "LOAD_ATTR" and following.argval in options:
                read.add(name := f"{this.argval}.{following.argval}")
                visible[name] = options[following.argval]
                continue
            is_log = isinstance(visible.get(this.argval), list | set) and following.argval in _MUTATORS
            (written if is_log else read).add(this.argval)
        elif this.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            written.add(this.argval)
    return [(name, visible[name]) for name in sorted(read - written) if name in visible]


def _options_in(thing: Any) -> dict[str, Any]:
    is_plain = isinstance(thing, Namespace | SimpleNamespace) or is_dataclass(type(thing))
    return getattr(thing, "__dict__", {}) if is_plain else {}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
