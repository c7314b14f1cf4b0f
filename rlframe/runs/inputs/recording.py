"""Recording each module, package and data file that a run uses, before it is used.

Modules are seen through an import hook, and files through an audit hook.
"""

import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from rlframe.config import secrets
from rlframe.config.python_objects import is_given, keeping_digests
from rlframe.config.schema import Settings
from rlframe.errors import RlframeError
from rlframe.runs import store
from rlframe.runs.folder import RunFolder
from rlframe.runs.inputs import declared
from rlframe.runs.inputs.code import Code, StoredCodeFinder, fall_back_on, importing_from, save_late_module
from rlframe.runs.inputs.modules import is_installed, is_users, loaded_file, package_input
from rlframe.runs.inputs.project import Project
from rlframe.runs.inputs.record import DATA, Edit, Input, Kind, Record

log = logging.getLogger(__name__)

# Native libraries read these formats without an audit event, so a file counts once source code names it.
_READ_NATIVELY = (
    *(".xml", ".mjcf", ".urdf", ".sdf", ".sumocfg"),
    *(".h5", ".hdf5", ".nc", ".parquet", ".onnx", ".fmu"),
)
# A folder into which the run writes more files than this holds outputs, and is not an input.
_MAX_FILES_WRITTEN = 8

Access = Literal["read", "read and write", "write", "list", "make folder"]
_EVENTS = frozenset(
    {"open", "exec", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "os.remove"}
    | {"sqlite3.connect", "ctypes.dlopen"}
)
_CREATING = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_CREAT
_SYSTEM_FOLDERS = (
    *("/proc/", "/sys/", "/dev/", "/etc/"),
    *("/run/", "/lib/", "/usr/lib", "/usr/share/", "/usr/bin/"),
)
_listener: Callable[[Access, str], None] | None = None
_thread = threading.local()
_recorder: "Recorder | None" = None
_fallback: RunFolder | None = None


@contextmanager
def recording(folder: RunFolder, settings: Settings) -> Iterator[None]:
    """Wraps training: runs the stored code, and records its inputs. The run's variables must be set."""
    global _recorder
    recorder = Recorder(folder, Path(settings.output_dir))
    code, named = recorder.project.code, declared.named_modules(settings)
    loaded = _loaded_modules(code, named)
    outdated = _outdated(code, loaded)
    definitions = declared.definitions(settings).values()
    with importing_from(StoredCodeFinder(code, recorder.note_module), outdated), keeping_digests(definitions):
        _recorder = recorder
        try:
            for name, file in () if outdated else loaded.items():
                recorder.note_module(name, file, is_loaded=True)
            recorder.note_packages(named)
            variables = [each.name for each in recorder.refreshed().of_kind("variable")]
            paths = declared.named_paths(settings, variables)
            for path in sorted(paths):
                recorder.note_data("folder" if Path(path).is_dir() else "file", path)
            if paths or definitions or is_given(settings.env.id):
                _listen(recorder.note_access)
            yield
        finally:
            _listen(None)
            _recorder = None


@contextmanager
def using_stored_code(code: Code, settings: Settings) -> Iterator[None]:
    """Like `recording`, but records nothing. For a sweep's preflight; `code` gains any missing modules."""
    outdated = _outdated(code, _loaded_modules(code, declared.named_modules(settings)))
    with importing_from(StoredCodeFinder(code), outdated):
        yield


def fall_back_on_stored_code(folder: RunFolder) -> None:
    """Lets a saved model load where some of the user's modules are missing, by using the stored ones."""
    global _fallback
    if _recorder is None:
        with suppress(RlframeError, OSError):  # the modules on disk may be enough
            fall_back_on(Project.stored_in(folder).code)
            _fallback = folder


def state_for_a_worker() -> str:
    """The argument for `set_up_worker`, with which a new process imports and records as this one does."""
    if _recorder:
        return json.dumps([str(_recorder.folder.path), str(_recorder.outputs)])
    return json.dumps([str(_fallback.path)] if _fallback else [])


def set_up_worker(state: str) -> None:
    global _recorder
    match json.loads(state):
        case [folder, outputs]:
            _recorder = Recorder(RunFolder(folder), Path(outputs))
            sys.meta_path.insert(0, StoredCodeFinder(_recorder.project.code, _recorder.note_module))
            _listen(_recorder.note_access)
        case [folder]:
            fall_back_on_stored_code(RunFolder(folder))


def note_env_package(module: str) -> None:
    """Records the package behind a registered env id, which no setting names."""
    if _recorder:
        _recorder.note_packages([module])


def current_record() -> Record:
    """The record of the run that is training in this process."""
    return _recorder.refreshed() if _recorder else Record()


def inherit(twin: Record, edit: Edit | None) -> None:
    """Adds the inputs of the shorter run whose last checkpoint this run starts from."""
    if _recorder:
        _recorder.inherit(twin, edit)


def check_data() -> None:
    """Finds the changes to data that raise no audit event, as in folders and natively read files."""
    if _recorder:
        _recorder.check_data()


def data_changed_in_mid_run() -> list[str]:
    check_data()
    return list(dict.fromkeys(edit.reason for edit in current_record().edits if edit.step is None))


class Recorder:
    """Appends to a run's inputs.jsonl. Each of the run's processes has its own recorder."""

    def __init__(self, folder: RunFolder, outputs: Path) -> None:
        self.folder, self.outputs, self.project = folder, outputs, Project.stored_in(folder)
        self._record, self._bytes_read = Record(), 0
        self._seen: dict[tuple[Kind, str], tuple[int, int] | None] = {}
        """Each path's size and modification time when this process last checked it."""

    def note_module(self, name: str, file: Path, is_loaded: bool = False) -> None:
        """Records a module with the packages and data files that its source names.

        A module that `is_loaded` has already opened its files unobserved, so any file that its top level
        names counts.
        """
        code = self.project.code
        if ("module", name) not in self.refreshed().inputs:
            code.find(name)
            module = code.as_input(name, file)
            if file in code.files and file not in code.archived:
                save_late_module(self.folder.code, code.files[file])
            self._append(module.to_dict())
        named = code.references_of(name, file)
        self.note_packages(named.imports)
        texts = {text for text in named.texts if text.endswith(_READ_NATIVELY)}
        for text in sorted(texts | (named.texts_at_import if is_loaded else set())):
            for path in filter(os.path.isfile, (text, f"{file.parent}/{text}")):
                self.note_data("file", path)
        _listen(self.note_access)

    def note_packages(self, modules: Iterable[str]) -> None:
        for name in sorted({module.partition(".")[0] for module in modules}):
            if ("package", name) not in self.refreshed().inputs and (package := package_input(name)):
                self._append(package.to_dict())

    def note_access(self, access: Access, path: str) -> None:
        if access in ("write", "make folder"):
            self._note_write(path, is_folder=access == "make folder")
        elif access == "list":
            self.note_data("listing", path)
        elif not os.path.isdir(path):  # noqa: PTH112
            self.note_data("file", path, is_writable=access == "read and write")

    def note_data(self, kind: Kind, path: str, is_writable: bool = False) -> None:
        version = _version_of(path)
        if self._seen.get((kind, path), ()) == version or (name := self._name_of(path)) is None:
            return
        self._seen[kind, path] = version
        record = self.refreshed()
        if name in record.written or (kind == "folder" and f"{name}/" in record.written):
            return
        if known := record.inputs.get((kind, name)):
            self._compare(known)
        elif kind == "file" or not any(_is_inside(other.rstrip("/"), name) for other in record.written):
            data = Input(kind, name, None, is_writable=is_writable)
            self._append(replace(data, digest=self.project.data_digest(data)).to_dict())

    def inherit(self, twin: Record, edit: Edit | None) -> None:
        own = self.refreshed()
        lacking = [each for each in twin.of_kind("module", "package", *DATA) if each.key not in own.inputs]
        self._append(
            *(self.project.current(each).to_dict() for each in lacking if each.name not in own.written),
            *({"edit": asdict(each)} for each in (*twin.edits, edit) if each),
        )

    def check_data(self) -> None:
        for data in self.refreshed().of_kind(*DATA):
            if data.is_writable or data.kind == "folder" or data.name.endswith(_READ_NATIVELY):
                self._compare(data)

    def refreshed(self) -> Record:
        """The record, including the lines that other processes have added."""
        text = _read_from(self.folder.inputs_file, start := self._bytes_read)
        whole_lines = text[: text.rfind(b"\n") + 1]
        self._bytes_read = start + len(whole_lines)
        self._record.apply_text(whole_lines)
        return self._record

    def _compare(self, known: Input) -> None:
        """Records a change to data that the run has already read."""
        now = replace(known, digest=self.project.data_digest(known))
        if now.is_same_as(self._record.mixed.get(known.key, known)):
            return
        if known.is_writable:
            self._append({"written": known.name, "no_inputs": [known.key]})
            return
        if known.key not in self._record.mixed:
            log.warning(f"{known.label} has changed in mid-run. The same command will start a new run.")
        self._append({"mixed": now.to_dict()}, {"edit": asdict(Edit(known.label))})

    def _note_write(self, path: str, is_folder: bool) -> None:
        """Records a path as an output, and takes it out of the inputs that contain it."""
        name = self._name_of(path)
        if name is None or (written := f"{name}/" if is_folder else name) in self._record.written:
            return
        record, lines, no_inputs = self.refreshed(), [], [("file", name)]
        for folder in record.of_kind("folder", "listing"):
            if name != folder.name and not _is_inside(name, folder.name):
                continue
            is_read = any(
                _is_inside(file.name, folder.name) for file in record.of_kind("file") if file.name != name
            )
            if not is_read or len(folder.without) >= _MAX_FILES_WRITTEN:
                no_inputs.append(folder.key)
            elif name != folder.name:  # such as a cache beside the data
                rest = replace(folder, without=(*folder.without, name.removeprefix(f"{folder.name}/")))
                lines.append(replace(rest, digest=self.project.data_digest(rest)).to_dict())
        self._append({"written": written, "no_inputs": no_inputs}, *lines)

    def _name_of(self, path: str) -> str | None:
        """The name for a path in the record. None for modules, the run's files and its parent folders."""
        code, full = self.project.code, Path(os.path.abspath(path))  # noqa: PTH100
        is_own = full.is_relative_to(self.folder.path) or full.is_relative_to(self.outputs / ".sweeps")
        is_ancestor = any(each.is_relative_to(full) for each in (code.project, self.folder.path))
        is_module = full in code.files and any(
            each.path == code.name_of(full) for each in self._record.of_kind("module")
        )
        if is_own or is_ancestor or is_module or not _is_data(str(full)):
            return None
        is_relative = not Path(path).is_absolute() and Path.cwd() == code.project
        return secrets.conceal(os.path.normpath(path) if is_relative else code.name_of(full))

    def _append(self, *lines: dict[str, Any]) -> None:
        _append_to(self.folder.inputs_file, "".join(f"\n{json.dumps(line)}\n" for line in lines).encode())
        self.refreshed()


@store.retrying
def _append_to(file: Path, text: bytes) -> None:
    with file.open("ab", buffering=0) as opened:
        opened.write(text)


@store.retrying
def _read_from(file: Path, start: int) -> bytes:
    with file.open("rb") as opened:
        opened.seek(start)
        return opened.read()


def _version_of(path: str) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        stat = os.stat(path)  # noqa: PTH116
        return stat.st_size, stat.st_mtime_ns
    return None


def _is_inside(name: str, folder: str) -> bool:
    return name.startswith(f"{folder}/")


def _loaded_modules(code: Code, named: Iterable[str]) -> dict[str, Path]:
    """The run's modules that the calling program has already imported, which the import hook will not see."""
    modules = code.imported_by(named)
    if any(code.references_of(*each).imports_by_computed_name for each in modules.items()):
        others = (name for name in list(sys.modules) if is_users(loaded_file(name)) and "main__" not in name)
        modules = code.imported_by([*named, *others])
    return {name: file for name, file in modules.items() if name in sys.modules}


def _outdated(code: Code, loaded: dict[str, Path]) -> list[str]:
    """The loaded modules to import again: all, as they refer to each other, if any differs from the run's."""
    for name, file in loaded.items():
        on_disk = loaded_file(name)
        if file in code.files and (not on_disk or store.read_if_there(on_disk) != code.files[file]):
            return list(loaded)
    return []


# The audit hook. Reads by native libraries, such as MuJoCo or HDF5, raise no audit event.


def _listen(listener: Callable[[Access, str], None] | None) -> None:
    """Reports every write, and each read by the user's code, to `listener`. None stops the reports."""
    global _listener
    _listener = listener
    if listener:
        _add_hook()


def _is_data(path: str) -> bool:
    """Whether an absolute path may be the user's data, and not the system's or an installed package's."""
    home = os.path.expanduser("~")  # noqa: PTH111
    is_a_setting = path.startswith(f"{home}/.config/") or (
        path.rpartition("/.")[0] == home and "/" not in path[len(home) + 1 :]
    )
    is_systems = f"{path}/".startswith(_SYSTEM_FOLDERS) and not path.startswith("/dev/shm/")
    return is_users(path) and not (is_a_setting or is_systems or "/__pycache__" in path or "/.git/" in path)


@cache
def _add_hook() -> None:
    """Installs the audit hook once. It cannot be removed and runs very often, so its first test is cheap."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and _listener and not getattr(_thread, "is_in_hook", False):
            _thread.is_in_hook = True  # the listener opens files too
            try:
                _report(_listener, event, arguments, sys._getframe().f_back)
            finally:
                _thread.is_in_hook = False

    sys.addaudithook(hook)


def _report(
    listener: Callable[[Access, str], None], event: str, arguments: Any, frame: FrameType | None
) -> None:
    access: Access = "read"
    paths = arguments[:1]
    match event:
        case "open" if arguments[2] & _CREATING:
            access = "write"
        case "open" if arguments[1] is None and not os.path.isfile(arguments[0]):  # noqa: PTH113
            return  # os.open of a folder, whose name may be relative to another open folder
        case "open" if arguments[2] & os.O_RDWR:
            access = "read and write"
        case "sqlite3.connect":
            access = "read and write"
        case "exec":  # a file loaded by its path, perhaps from cached bytecode
            paths = [getattr(arguments[0], "co_filename", None)]
        case "os.listdir" | "os.scandir":
            access = "list"
        case "os.mkdir" | "os.rename" | "os.remove" if arguments[-1] != -1:
            return  # the name is relative to an open folder, as in shutil.rmtree, and not to the project
        case "os.mkdir":
            access = "make folder"
        case "os.rename" | "os.remove":
            access, paths = "write", arguments[: 2 if event == "os.rename" else 1]
    for path in (os.fsdecode(each) for each in paths if isinstance(each, str | bytes | os.PathLike)):
        if event in ("exec", "ctypes.dlopen", "sqlite3.connect") and not Path(path[:4000]).is_file():
            continue
        if not _is_data(os.path.abspath(path)):  # noqa: PTH100
            continue
        if access in ("write", "make folder") or _is_called_by_user(
            frame, through_libraries=access != "list"
        ):
            listener(access, path)


def _is_called_by_user(frame: FrameType | None, *, through_libraries: bool) -> bool:
    """Whether the user's code made this access, with neither rlframe nor an import in between."""
    is_in_a_pool = False
    while frame:
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] in ("rlframe", "linecache") or frame.f_code.co_name == "_find_and_load":
            return False
        if is_installed(file) and not through_libraries:
            return False
        if is_users(file) or (module == "__main__" and file.startswith("<")):
            return True
        is_in_a_pool |= module == "concurrent.futures.thread"  # as in pool.map(np.load, files)
        frame = frame.f_back
    return is_in_a_pool
