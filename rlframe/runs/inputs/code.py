"""The user's source code as a run stores it."""

import hashlib
import io
import itertools
import json
import os
import sys
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from rlframe.errors import UsageError
from rlframe.runs import store
from rlframe.runs.inputs.modules import (
    References,
    code_digest,
    find_module,
    is_users,
    references,
    with_parents,
)
from rlframe.runs.inputs.record import Input

MOST_BYTES = 20_000_000
ARCHIVE = "source.zip"

_INDEX = "modules.json"
_MOST_ENTRIES_SEARCHED = 50_000
_NOT_SOURCE = {"pyvenv.cfg", "conda-meta", "status.json", ".sweeps"}  # in a virtual environment, or outputs
_SKIPPED_NAMES = {"__pycache__", "node_modules", "build"}


@dataclass
class Code:
    """Source files, each read once, so that no later edit reaches them."""

    project: Path
    files: dict[Path, bytes] = field(default_factory=dict)
    modules: dict[str, Path] = field(default_factory=dict)
    """The file that each name imports."""
    archived: set[Path] = field(default_factory=set)
    """The files that are in the run's archive."""
    _searched: set[Path] = field(default_factory=set)
    _archive: Path | None = None

    def name_of(self, path: Path) -> str:
        """Relative to the project if it lies inside, since projects are moved and copied."""
        return str(path.relative_to(self.project) if path.is_relative_to(self.project) else path)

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
        """The file of one of the user's modules."""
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
        """The user's modules among `names`, and all that their source may import."""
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
        """Reads what these modules import, and the source around them, which a computed name may import."""
        if not (imported := self.imported_by(names)):
            return
        roots = [Path(entry).absolute() for entry in sys.path]
        packages = [
            file.parent for name, file in imported.items() if "." not in name and file.stem == "__init__"
        ]
        room = MOST_BYTES - sum(map(len, self.files.values()))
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
        """The runs of one command share one archive through hard links, where the file system has them."""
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
        """`modules` are those that the run has imported. Some may have come too late for the archive."""
        code = cls(project)
        if content := store.read_if_there(folder / ARCHIVE):
            try:
                with zipfile.ZipFile(io.BytesIO(content)) as archive:
                    index = json.loads(archive.read(_INDEX))
                    code.files = {project / name: archive.read(_member(name)) for name in index["files"]}
            except (zipfile.BadZipFile, KeyError, ValueError):
                raise store.DamagedError(
                    f"{folder / ARCHIVE} is damaged. Restore it from a copy, or repeat the run's command"
                ) from None
            code.modules = {name: project / path for name, path in index["modules"].items()}
            code.archived = set(code.files)
        for module in modules:
            file = project / str(module.path)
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
    """For a module that was not found when the archive was made."""
    folder.mkdir(exist_ok=True)
    store.write_atomically(folder / f"{hashlib.sha256(source).hexdigest()}.py", source)


def _member(name: str) -> str:
    return f"elsewhere{name}" if name.startswith("/") else f"project/{name}"


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _source_size(file: Path) -> int:
    with suppress(OSError):  # such as a broken link
        return file.stat().st_size if file.suffix == ".py" else 0
    return 0


def _refuse_beyond_limit(size: int, file: Path) -> None:
    if size > MOST_BYTES:
        raise UsageError(
            f"With {file}, the modules that this run imports exceed {MOST_BYTES // 10**6} MB, which is the "
            "most that a run stores. Move tables into data files, or install the library with pip."
        )


def _source_files(top: Path, outputs: Path) -> Iterator[Path]:
    """Nearest first. Two levels of folders without a Python file are taken for data, and end the search."""
    waiting, budget = deque([(top, 0)]), _MOST_ENTRIES_SEARCHED
    while waiting and budget > 0:
        folder, levels_without_source = waiting.popleft()
        with suppress(OSError), os.scandir(folder) as listing:
            entries = sorted(
                itertools.islice(listing, _MOST_ENTRIES_SEARCHED // 10), key=lambda each: each.name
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
