"""Digests of values, files and folders. A large file is read again only if its size or timestamps change."""

import fnmatch
import hashlib
import json
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

_LARGE_BYTES = 4 << 20


def short_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def file_digest(file: Path) -> bytes:
    """The SHA-256 of the file's content."""

    def compute() -> bytes:
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").digest()

    return _cached([file], compute)


def folder_digest(folder: Path, without: Collection[str] = ()) -> str:
    """A digest of the names and contents of a folder's files, except the relative paths in `without`."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if _is_visible(name))
        files += [Path(parent, name) for name in sorted(names) if _is_visible(name)]
    named = {str(file.relative_to(folder)): file for file in files if file.is_file()}
    named = {name: file for name, file in named.items() if not _is_among(name, without)}

    def compute() -> bytes:
        return bytes.fromhex(short_digest({name: file_digest(file).hex() for name, file in named.items()}))

    return _cached([folder, *named.values()], compute).hex()


def listing_digest(folder: Path, without: Collection[str] = (), pattern: str = "*") -> str:
    """A digest of the names in a folder that match `pattern`, except those in `without`."""
    names = fnmatch.filter((path.name for path in folder.iterdir()), pattern)
    return short_digest(sorted(name for name in names if _is_visible(name) and not _is_among(name, without)))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rlframe")  # noqa: PTH111


def _is_among(name: str, without: Collection[str]) -> bool:
    """An entry of `without` is a file, a folder with a closing slash, or a suffix such as *.pt."""
    return any(
        name == each
        or (each.endswith("/") and f"{name}/".startswith(each))
        or (each.startswith("*") and name.endswith(each[1:]))
        for each in without
    )


def _is_visible(name: str) -> bool:
    """False for the hidden and temporary files that editors, git and Python leave behind."""
    return not name.startswith(".") and not name.endswith("~") and name != "__pycache__"


def _cached(paths: list[Path], compute: Callable[[], bytes]) -> bytes:
    """Calls `compute`, or reads its result from the user's cache if `paths` are large and unchanged."""
    stats = [path.stat() for path in paths]
    if sum(max(stat.st_size, 4096) for stat in stats) < _LARGE_BYTES:
        return compute()
    # tar, rsync and `cp -p` set the modification time, but no program can set the change time.
    versions = [
        (str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns if path.is_file() else 0)
        for path, stat in zip(paths, stats, strict=True)
    ]
    entry = cache_folder() / "digests" / short_digest(versions)
    with suppress(OSError, ValueError):
        return bytes.fromhex(json.loads(entry.read_text()))  # as JSON, a half-written entry fails to parse
    digest = compute()
    with suppress(OSError):  # a read-only home only costs time
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(json.dumps(digest.hex()))
    return digest
