"""Writing a file or a folder atomically: under a temporary name, then fsync, then rename.

A folder written this way is *committed*, and has a manifest.json with the format version and a checksum of
every file. Only a missing file, a short one or a wrong checksum counts as damage. Other errors are retried,
since network file systems report them for intact files.
"""

import errno
import itertools
import json
import operator
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from rlframe.errors import RunError, UsageError, retry

FORMAT = 3
MANIFEST = "manifest.json"
DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.5)
_PERMANENT_ERRORS = (*DISK_IS_FULL, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG)

_SYNCS_AT_ONCE = 8
_start_sync: ContextVar[Callable[..., None]] = ContextVar("start_sync")

P = ParamSpec("P")
T = TypeVar("T")


class DamagedError(RunError):
    """A file is missing or is not what was written."""


def retrying(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a file operation to be retried for 3 s after temporary errors. It must be safe to repeat."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return retry(lambda: function(*args, **kwargs), _is_temporary, _PAUSES)
        except OSError as error:
            vars(error)["is_from_storage"] = True
            raise

    return wrapper


def _is_temporary(error: Exception) -> bool:
    if not isinstance(error, OSError) or is_storage_error(error):  # an inner call has retried already
        return False
    return not isinstance(error, MISSING) and error.errno not in _PERMANENT_ERRORS


def is_storage_error(error: BaseException) -> bool:
    """Whether `retrying` gave up on this error. Such errors get a message, and the user's a traceback."""
    return hasattr(error, "is_from_storage")


@retrying
def read_bytes(path: Path) -> bytes:
    return path.read_bytes()


def read_if_there(path: Path) -> bytes | None:
    with suppress(*MISSING):
        return read_bytes(path)
    return None


@retrying
def entries(folder: Path, pattern: str = "*") -> list[Path]:
    """The sorted entries that match `pattern`. Unlike `glob`, this raises if the folder cannot be read."""
    with suppress(*MISSING):
        return sorted(path for path in folder.iterdir() if path.match(pattern))
    return []


def refuse_newer_format(version: Any, where: Path) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(
            f"{where} has format {version}, and this rlframe reads formats up to {FORMAT}. Upgrade rlframe."
        )


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def fsync_before_commit(path: Path) -> None:
    """Syncs a file that a commit refers to: in the background within `committing`, and otherwise now."""
    _start_sync.get(operator.call)(fsync, path)


def write_before_commit(path: Path, size: int, content: bytes) -> None:
    """Like `fsync_before_commit`, after `write_at`. A failed fsync may lose the data, so both are retried."""

    def write_and_sync() -> None:
        write_at(path, size, content)
        fsync(path)

    _start_sync.get(operator.call)(retrying(write_and_sync))


@contextmanager
def _syncing_in_parallel() -> Iterator[None]:
    """Runs the block's fsyncs in threads, since several at once take little longer than one."""
    syncs: list[Future] = []
    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
        token = _start_sync.set(lambda *call: syncs.append(threads.submit(*call)))
        try:
            yield
        finally:
            _start_sync.reset(token)
            for sync in syncs:
                sync.result()


@contextmanager
def writing_atomically(path: Path, suffix: str = ".tmp") -> Iterator[Path]:
    """Yields a temporary path to write to, which then replaces `path`.

    `clean_up` removes what ends in .tmp, so give another `suffix` to write in a run's folder without its
    lock.
    """
    temporary = _temporary(path, suffix)
    try:
        yield temporary
        fsync(temporary)
        temporary.replace(path)
    finally:
        _remove(temporary)


@retrying
def write_atomically(path: Path, content: bytes, suffix: str = ".tmp") -> None:
    with writing_atomically(path, suffix) as temporary:
        temporary.write_bytes(content)


@retrying
def write_at(path: Path, size: int, content: bytes) -> None:
    """Cuts the file to `size` bytes and appends `content`, which also undoes a failed earlier attempt."""
    with path.open("ab") as file:
        if file.tell() != size:
            file.truncate(size)
        file.write(content)


def write_json(path: Path, values: Any, suffix: str = ".tmp") -> None:
    write_atomically(path, json.dumps(values, indent=2).encode() + b"\n", suffix)


@contextmanager
def writing_output(path: Path) -> Iterator[Path]:
    """Like `writing_atomically`, for a path that the user chose. A failure is a UsageError."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing_atomically(path, ".partial") as temporary:
            yield temporary
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from None


@contextmanager
def committing(folder: Path, **facts: Any) -> Iterator[Path]:
    """Yields an empty folder, which then replaces `folder` atomically. `facts` go in its manifest."""
    staging = _temporary(folder)
    if folder.name.isdecimal():  # creates checkpoints/ or top/, but never a run folder that was deleted
        folder.parent.mkdir(exist_ok=True)
    staging.mkdir()
    try:
        with _syncing_in_parallel():
            yield staging
            paths = sorted(staging.iterdir())
            for path in paths:
                _start_sync.get()(fsync, path)
            manifest = {"format": FORMAT, **facts, "files": {path.name: _checksum(path) for path in paths}}
            text = json.dumps(manifest | {"crc32": _manifest_checksum(manifest)}, indent=2)
            (staging / MANIFEST).write_text(text)
            for path in (staging / MANIFEST, staging):
                _start_sync.get()(fsync, path)
        # A folder cannot be renamed over another, so the old one steps aside until the new one is in.
        if folder.exists():
            discard(_previous(folder))
            folder.rename(_previous(folder))
        staging.rename(folder)
        fsync(folder.parent)
        discard(_previous(folder))
    finally:
        _remove(staging)


def committed(folder: Path) -> Path | None:
    """The path of the last commit of `folder`, even if a kill came between `committing`'s two renames."""
    return next((path for path in (folder, _previous(folder)) if path.is_dir()), None)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(read_bytes(folder / MANIFEST))
        intact = manifest.pop("crc32") == _manifest_checksum(manifest)
    except (*MISSING, ValueError, KeyError, AttributeError, TypeError):
        intact = False
    if not intact:
        raise DamagedError(f"{folder / MANIFEST} is missing or damaged")
    refuse_newer_format(manifest["format"], folder)
    return manifest


@retrying
def verify(folder: Path) -> dict[str, Any]:
    """Checks every file against the manifest, and returns the manifest."""
    manifest = read_manifest(folder)
    for name, expected in manifest["files"].items():
        with suppress(*MISSING):
            if _checksum(folder / name) == expected:
                continue
        raise DamagedError(f"{folder / name} is missing or damaged")
    return manifest


def read_committed(folder: Path, names: Collection[str]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Reads the manifest and the files in `names` from one commit, even while a run is replacing it."""
    before = None
    while True:
        manifest = None
        try:
            manifest = read_manifest(folder)
            files = {name: read_if_there(folder / name) or b"" for name in names if name in manifest["files"]}
            for name, content in files.items():
                if manifest["files"][name] != {"bytes": len(content), "crc32": zlib.crc32(content)}:
                    raise DamagedError(f"{folder / name} is missing or damaged")
            return manifest, files
        except DamagedError:
            if before == [manifest]:  # nothing has been committed meanwhile
                raise
            before = [manifest]
            time.sleep(_PAUSES[0])


def discard(folder: Path) -> None:
    """Deletes a folder. It is renamed first, so that a kill cannot leave half a commit under its name."""
    if folder.exists():
        _remove(folder.rename(_temporary(folder)))


@retrying
def set_aside(path: Path, target: Path) -> Path:
    """Moves damaged data to `target`, adding a number if that exists, in case the user can recover it."""
    target.parent.mkdir(exist_ok=True)
    names = itertools.chain([target], (target.with_name(f"{target.name}.{n}") for n in itertools.count(2)))
    return path.rename(next(name for name in names if not name.exists()))


def leftovers(parent: Path) -> list[Path]:
    return [*entries(parent, ".*.previous"), *entries(parent, ".*.tmp")]


@retrying
def clean_up(parent: Path) -> None:
    """Finishes or undoes what a kill left in `parent`. Only the holder of the run's lock may call it."""
    for leftover in leftovers(parent):
        folder = parent / leftover.name[1:].removesuffix(".previous")
        if leftover.suffix == ".tmp":
            _remove(leftover)
        elif folder.exists():
            discard(leftover)
        else:
            leftover.rename(folder)


def _remove(path: Path) -> None:
    """Ignores errors, since NFS cannot delete a file that someone has open. `clean_up` tries again later."""
    with suppress(OSError):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def _temporary(path: Path, suffix: str = ".tmp") -> Path:
    return path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}{suffix}")


def _previous(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.previous")


def _checksum(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
        return {"bytes": file.tell(), "crc32": crc}


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
