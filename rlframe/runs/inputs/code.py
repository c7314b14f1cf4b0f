"""Storing the user's source code in a run's folder, and importing modules from that copy.

A run always executes its stored code, so edits cannot reach its workers, queued jobs or resumes. A stored
module keeps its original `__file__`.
"""

import hashlib
import io
import itertools
import json
import linecache
import os
import sys
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self

from rlframe.config.digests import cache_folder, short_digest
from rlframe.errors import UsageError
from rlframe.runs import store
from rlframe.runs.inputs.modules import (
    References,
    code_digest,
    find_module,
    find_spec,
    is_users,
    references,
    with_parents,
)
from rlframe.runs.inputs.record import Input

MAX_BYTES = 20_000_000
ARCHIVE = "source.zip"

_INDEX = "modules.json"
_MAX_ENTRIES_SEARCHED = 50_000
_NOT_SOURCE = {"pyvenv.cfg", "conda-meta", "status.json", ".sweeps"}  # mark a virtual environment or outputs
_ROOTS = (".git", "pyproject.toml", "setup.py")  # mark the top of a repository
_SKIPPED_NAMES = {"__pycache__", "node_modules", "build"}


@dataclass
class Code:
    """The user's source files in memory. Each is read once, so later edits do not affect it."""

    project: Path
    files: dict[Path, bytes] = field(default_factory=dict)
    modules: dict[str, Path] = field(default_factory=dict)
    """The file of each module name."""
    archived: set[Path] = field(default_factory=set)
    """The files that are in the run's archive."""
    _searched: set[Path] = field(default_factory=set)
    _archive: Path | None = None

    def name_of(self, path: Path) -> str:
        """The path, relative to the project if the two would be moved and copied together."""
        is_near = path.is_relative_to(self._repository) or (
            path.suffix == ".py" and path.is_relative_to(self.project.parent) and self.project.parent.name
        )
        return os.path.relpath(path, self.project) if is_near else str(path)

    def path_of(self, name: str | None) -> Path:
        """The inverse of `name_of`."""
        return Path(os.path.normpath(self.project / str(name)))

    @cached_property
    def _repository(self) -> Path:
        folders = (each for each in (self.project, *self.project.parents) if each != Path.home())
        roots = (
            each for each in folders if each.name and any(map(os.path.exists, map(each.joinpath, _ROOTS)))
        )
        return next(roots, self.project)

    def folders_around(self, file: Path) -> list[Path]:
        """The folders from which a module's paths may start: the project's, its own, and those above it."""
        above = (each for each in file.parents if each.is_relative_to(self._repository))
        return [self.project, *file.parents[:2], *above]

    def as_input(self, module: str, file: Path) -> Input:
        if (source := self.read(file)) is None:
            return Input("module", module, None, self.name_of(file))
        sha256 = hashlib.sha256(source).hexdigest()
        digest = code_digest(source) if file.suffix == ".py" else sha256
        return Input("module", module, digest, self.name_of(file), sha256, self.modules.get(module) == file)

    def read(self, file: Path) -> bytes | None:
        if file not in self.files:
            try:
                content = file.read_bytes()
            except OSError:
                return None
            if file.suffix != ".py":  # a compiled module is an input, and is not stored
                return content
            self.files[file] = content
        return self.files[file]

    def find(self, module: str) -> Path | None:
        """The file of a module, or None if it is not one of the user's."""
        if module not in self.modules:
            file = find_module(module) if module != "__main__" else None
            if not (file and is_users(file) and file.is_file()):
                return None
            self.modules[module] = file
        return self.modules[module]

    def references_of(self, module: str, file: Path) -> References:
        source = self.read(file) if file.suffix == ".py" else None
        return references(source or b"", module if file.stem == "__init__" else module.rpartition(".")[0])

    def imported_by(self, names: Iterable[str]) -> dict[str, Path]:
        """The user's modules among `names`, and those that their source may import, recursively."""
        found: dict[str, Path] = {}
        seen: set[str] = set()
        waiting, size = list(names), 0
        while waiting:
            for name in set(with_parents(waiting.pop())) - seen:
                seen.add(name)
                if file := self.find(name):
                    size += len(self.files[file]) if file in self.files else _source_size(file)
                    _refuse_beyond_limit(size, file)
                    found[name], named = file, self.references_of(name, file)
                    entry_points = (text.partition(":")[0] for text in named.texts if ":" in text)
                    waiting += [*named.imports, *(text for text in entry_points if _is_dotted_name(text))]
        return found

    def collect(self, names: Iterable[str], outputs: Path) -> None:
        """Reads these modules and their imports, and nearby source files that a dynamic import may need."""
        if not (imported := self.imported_by(names)):
            return
        roots = [Path(entry).absolute() for entry in sys.path]
        packages = [
            file.parent for name, file in imported.items() if "." not in name and file.stem == "__init__"
        ]
        room = MAX_BYTES - sum(map(len, self.files.values()))
        for base, top in [*((top.parent, top) for top in packages), *((root, root) for root in roots)]:
            if top in self._searched or not is_users(top):
                continue
            self._searched.add(top)
            for file in _source_files(top, outputs):
                if file not in self.files and (size := _source_size(file)) <= room:
                    room -= size
                    self.read(file)
                name = ".".join(file.relative_to(base).with_suffix("").parts).removesuffix(".__init__")
                if file in self.files and _is_dotted_name(name) and find_module(name) == file:
                    self.modules.setdefault(name, file)

    def save(self, folder: Path) -> None:
        """Writes source.zip. The runs of one command share it through hard links, where those work."""
        if not self.files:
            return
        folder.mkdir(exist_ok=True)
        with store.writing_atomically(folder / ARCHIVE) as temporary:
            if self._archive and self.archived == self.files.keys():
                with suppress(OSError):
                    temporary.hardlink_to(self._archive)
            if not temporary.exists():
                temporary.write_bytes(self._zipped())
        self._archive, self.archived = folder / ARCHIVE, set(self.files)

    @classmethod
    def load(cls, folder: Path, project: Path, modules: Iterable[Input]) -> Self:
        """Reads a run's stored code. Some of the `modules` that it imported may be outside the archive."""
        code = cls(project)
        if content := store.read_if_there(folder / ARCHIVE):
            try:
                with zipfile.ZipFile(io.BytesIO(content)) as archive:
                    index = json.loads(archive.read(_INDEX))
                    code.files = {code.path_of(name): archive.read(_member(name)) for name in index["files"]}
            except (zipfile.BadZipFile, KeyError, ValueError):
                raise store.DamagedError(
                    f"{folder / ARCHIVE} is damaged. Restore it from a copy, or repeat the run's command"
                ) from None
            code.modules = {name: code.path_of(path) for name, path in index["modules"].items()}
            code.archived = set(code.files)
        for module in modules:
            file = code.path_of(module.path)
            if file not in code.files and (late := store.read_if_there(folder / f"{module.sha256}.py")):
                code.files[file] = late
            if file in code.files:
                code.modules[module.name] = file
        return code

    def _zipped(self) -> bytes:
        index = {
            "files": sorted(map(self.name_of, self.files)),
            "modules": {
                name: self.name_of(file) for name, file in self.modules.items() if file in self.files
            },
        }
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(_INDEX, json.dumps(index, indent=2))
            for file, content in sorted(self.files.items()):
                archive.writestr(_member(self.name_of(file)), content)
        return buffer.getvalue()


def save_late_module(folder: Path, source: bytes) -> None:
    """Stores a module that was first found after the archive had been written."""
    folder.mkdir(exist_ok=True)
    store.write_atomically(folder / f"{hashlib.sha256(source).hexdigest()}.py", source)


def _member(name: str) -> str:
    """The name of a file inside source.zip."""
    if name.startswith("/"):
        return f"elsewhere{name}"
    return name.replace("../", "parent/") if name.startswith("../") else f"project/{name}"


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _source_size(file: Path) -> int:
    with suppress(OSError):  # such as a broken link
        return file.stat().st_size if file.suffix == ".py" else 0
    return 0


def _refuse_beyond_limit(size: int, file: Path) -> None:
    if size > MAX_BYTES:
        raise UsageError(
            f"With {file}, the modules that this run imports exceed {MAX_BYTES // 10**6} MB, which is the "
            "most that a run stores. Move tables into data files, or install the library with pip."
        )


def _source_files(top: Path, outputs: Path) -> Iterator[Path]:
    """The .py files under `top`, breadth first. Two levels of folders without any are taken for data."""
    waiting, budget = deque([(top, 0)]), _MAX_ENTRIES_SEARCHED
    while waiting and budget > 0:
        folder, levels_without_source = waiting.popleft()
        with suppress(OSError), os.scandir(folder) as listing:
            entries = sorted(
                itertools.islice(listing, _MAX_ENTRIES_SEARCHED // 10), key=lambda each: each.name
            )
            budget -= len(entries)
            if folder != top and any(each.name in _NOT_SOURCE for each in entries):
                continue
            visible = [each for each in entries if each.name[0] != "." and each.name not in _SKIPPED_NAMES]
            files = [Path(each) for each in visible if each.name.endswith(".py") and each.is_file()]
            yield from files
            levels = 0 if files or folder == top else levels_without_source + 1
            inner = (Path(each) for each in visible if levels < 2 and each.is_dir(follow_symlinks=False))
            waiting += [(path, levels) for path in inner if path != outputs and is_users(path)]


# Importing from the stored code


class StoredCodeFinder:
    """A sys.meta_path finder that serves stored code, and calls `on_import` before a user's module runs."""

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
        uses_numba = any(each.startswith("numba") for each in self._code.references_of(name, file).imports)
        compiled_as = self._copy_for_numba(file) if uses_numba else file
        return spec_from_file_location(name, file, loader=_Loader(name, compiled_as, source))

    def _copy_for_numba(self, file: Path) -> Path:
        """A copy of a stored module, in a folder of its own for each version of the user's code.

        numba keeps what it has compiled beside a function's source file, for as long as that file is
        unchanged. Under the original's path, the stored code and today's would get each other's functions.
        """
        sources = sorted(hashlib.sha256(source).hexdigest() for source in self._code.files.values())
        copy = cache_folder() / "numba" / short_digest([str(file), *sources]) / file.name
        with suppress(OSError):
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                store.write_atomically(copy, self._code.files[file])
            return copy
        return file

    def remove(self) -> None:
        """Uninstalls the finder and unloads its modules, so that the next run imports its own."""
        with suppress(ValueError):
            sys.meta_path.remove(self)
        for name, file in self._served.items():
            _unload(name)
            linecache.cache.pop(str(file), None)
        registry = getattr(sys.modules.get("gymnasium"), "registry", {})
        for env_id in registry.keys() - self._env_ids:  # the next import will register these again
            entry_point = registry[env_id].entry_point
            if getattr(entry_point, "__module__", str(entry_point).partition(":")[0]) in self._served:
                del registry[env_id]

    def _choose(self, name: str, on_disk: Path | None) -> Path | None:
        """The file to import as `name`, or None to leave the module to Python."""
        stored = self._code.modules.get(name)
        if on_disk is None or not is_users(on_disk):
            return stored
        base = on_disk.parents[name.count(".") + (on_disk.stem == "__init__")]
        is_on_a_new_path = base not in self._import_path  # the user's code has added it to sys.path
        return on_disk if stored is None or is_on_a_new_path or on_disk in self._code.files else stored


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: Path, source: bytes) -> None:
        super().__init__(name, str(file))
        self._source = source

    def get_source(self, fullname: str) -> str:
        return decode_source(self._source)

    def get_code(self, fullname: str) -> CodeType:
        code = self.source_to_code(self._source, self.path)
        # linecache never refreshes an entry without an mtime, so tracebacks show the lines that really ran.
        lines = self.get_source(fullname).splitlines(keepends=True)
        linecache.cache[str(self.path)] = len(self._source), None, lines, str(self.path)
        return code


@contextmanager
def importing_from(finder: StoredCodeFinder, hidden: Iterable[str] = ()) -> Iterator[None]:
    """Installs `finder` for the block. The modules in `hidden` are unloaded, and restored afterwards."""
    stop_falling_back()
    modules = {name: _unload(name) for name in hidden}
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.remove()
        sys.modules.update({name: module for name, module in modules.items() if module})


def fall_back_on(code: Code) -> None:
    """From now on, serves modules that cannot be imported otherwise from `code`."""
    if not any(isinstance(each, _Fallback) and each.has(code) for each in sys.meta_path):
        stop_falling_back()
        sys.meta_path += [_Fallback(code)] if code.files else []


def stop_falling_back() -> None:
    for finder in [each for each in sys.meta_path if isinstance(each, _Fallback)]:
        finder.remove()


class _Fallback(StoredCodeFinder):
    """A finder at the end of sys.meta_path, which Python asks only for modules that it cannot find."""

    def has(self, code: Code) -> bool:
        return code.files == self._code.files


def _unload(name: str) -> ModuleType | None:
    module = sys.modules.pop(name, None)
    parent, _, last = name.rpartition(".")
    if module and getattr(sys.modules.get(parent), "__dict__", {}).get(last) is module:
        delattr(sys.modules[parent], last)  # otherwise `from parent import last` still finds it
    return module
