"""Importing the user's modules from a run's stored code. They keep the `__file__` that they had."""

import linecache
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import psutil

from rlframe.errors import UsageError
from rlframe.runs.inputs.code import Code
from rlframe.runs.inputs.modules import code_digest, find_spec, is_users, loaded_file

_imported_by_the_caller: dict[str, tuple[ModuleSpec | None, str]] = {}
"""The spec and the code digest with which each such module was first seen. A reload gives a new spec."""


class StoredCodeFinder:
    """An entry of sys.meta_path. `on_import` hears of each of the user's modules before it runs."""

    def __init__(self, code: Code, on_import: Callable[[str, Path], None] = lambda name, file: None) -> None:
        self._code, self._on_import = code, on_import
        self._import_path = {Path(entry).absolute() for entry in sys.path}
        self._served: dict[str, Path | None] = {}
        self._env_ids = set(getattr(sys.modules.get("gymnasium"), "registry", ()))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = find_spec(name, path)
        file = self._choose(name, Path(str(spec.origin)).absolute() if spec and spec.has_location else None)
        if file is None:
            if spec is None and any(other.startswith(f"{name}.") for other in self._code.modules):
                self._served[name] = None
                return ModuleSpec(name, None, is_package=True)  # a folder without __init__.py
            return spec
        self._on_import(name, file)
        if file.suffix != ".py" or (source := self._code.read(file)) is None:
            return spec
        self._served[name] = file
        return spec_from_file_location(name, file, loader=_Loader(name, file, source))

    def remove(self) -> None:
        """Also forgets its modules, so that the next run in this process imports its own."""
        with suppress(ValueError):
            sys.meta_path.remove(self)
        for name, file in self._served.items():
            _forget(name)
            linecache.cache.pop(str(file), None)
        registry = getattr(sys.modules.get("gymnasium"), "registry", {})
        for env_id in registry.keys() - self._env_ids:  # which the next import registers again
            entry_point = registry[env_id].entry_point
            if getattr(entry_point, "__module__", str(entry_point).partition(":")[0]) in self._served:
                del registry[env_id]

    def _choose(self, name: str, on_disk: Path | None) -> Path | None:
        stored = self._code.modules.get(name)
        if on_disk is None or not is_users(on_disk):
            return stored
        base = on_disk.parents[name.count(".") + (on_disk.stem == "__init__")]
        is_on_a_new_path = base not in self._import_path  # which the user's code has put in front
        return on_disk if stored is None or is_on_a_new_path or on_disk in self._code.files else stored


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: Path, source: bytes) -> None:
        super().__init__(name, str(file))
        self._source = source

    def get_source(self, fullname: str) -> str:
        return decode_source(self._source)

    def get_code(self, fullname: str) -> CodeType:
        code = self.source_to_code(self._source, self.path)
        # Without a time, the entry is never refreshed, so a traceback shows the lines that really ran.
        lines = self.get_source(fullname).splitlines(keepends=True)
        linecache.cache[str(self.path)] = len(self._source), None, lines, str(self.path)
        return code


@contextmanager
def importing_from(finder: StoredCodeFinder, hidden: Iterable[str] = ()) -> Iterator[None]:
    """`hidden` are modules that are loaded already, from other source. They come back afterwards."""
    stop_falling_back()
    modules = {name: _forget(name) for name in hidden}
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.remove()
        sys.modules.update({name: module for name, module in modules.items() if module})


def fall_back_on(code: Code) -> None:
    """From now on, a module that cannot be imported comes from `code`, in place of any earlier fallback."""
    if not any(isinstance(each, _Fallback) and each.has(code) for each in sys.meta_path):
        stop_falling_back()
        sys.meta_path += [_Fallback(code)] if code.files else []


def stop_falling_back() -> None:
    for finder in [each for each in sys.meta_path if isinstance(each, _Fallback)]:
        finder.remove()


class _Fallback(StoredCodeFinder):
    def has(self, code: Code) -> bool:
        return code.files == self._code.files


def refuse_stale_modules(code: Code, modules: dict[str, Path]) -> None:
    """A script or a notebook may hold a module as it was before an edit."""
    for name, file in modules.items():
        if loaded_file(name) != file or file.suffix != ".py" or (source := code.read(file)) is None:
            continue
        module = sys.modules[name]
        spec, digest = _imported_by_the_caller.get(name, (None, ""))
        if spec and spec is module.__spec__:
            is_stale = digest != code_digest(source)
        else:
            is_newer = file.stat().st_mtime > psutil.Process().create_time() - 1
            is_stale = is_newer and _has_other_functions(module, file, source)
        if is_stale:
            raise UsageError(
                f"{code.name_of(file)} was edited after this process imported it, so a run would train the "
                f"old code under the name of the new. Call importlib.reload({name}), or start Python again."
            )
        _imported_by_the_caller[name] = module.__spec__, code_digest(source)


def _has_other_functions(module: ModuleType, file: Path, source: bytes) -> bool:
    try:
        written = set(map(_behaviour, _nested(compile(source, file, "exec", dont_inherit=True))))
    except SyntaxError:
        return True
    classes = [each for each in vars(module).values() if isinstance(each, type)]
    members = [member for owner in (module, *classes) for member in vars(owner).values()]
    loaded = (each.__code__ for each in members if isinstance(each, FunctionType))
    return any(code.co_filename == str(file) and _behaviour(code) not in written for code in loaded)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _behaviour(code: CodeType) -> tuple[Any, ...]:
    constants = tuple(_behaviour(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.co_code, code.co_names, constants


def _forget(name: str) -> ModuleType | None:
    module = sys.modules.pop(name, None)
    parent, _, last = name.rpartition(".")
    if module and getattr(sys.modules.get(parent), "__dict__", {}).get(last) is module:
        delattr(sys.modules[parent], last)  # or `from parent import last` would still find it
    return module
