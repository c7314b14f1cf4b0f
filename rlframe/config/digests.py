"""Digests of values, files and folders. A large file is read once while its size and time stay the same."""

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
    """SHA-256."""

    def compute() -> bytes:
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").digest()

    return _remembered([file], compute)


def folder_digest(folder: Path, without: Collection[str] = ()) -> str:
    """Of the names and contents of its files. `without` are paths relative to it."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if _is_visible(name))
        files += [Path(parent, name) for name in sorted(names) if _is_visible(name)]
    named = {str(file.relative_to(folder)): file for file in files if file.is_file()}
    named = {name: file for name, file in named.items() if name not in without}

    def compute() -> bytes:
        return bytes.fromhex(short_digest({name: file_digest(file).hex() for name, file in named.items()}))

    return _remembered([folder, *named.values()], compute).hex()


def listing_digest(folder: Path, without: Collection[str] = ()) -> str:
    names = (path.name for path in folder.iterdir())
    return short_digest(sorted(name for name in names if _is_visible(name) and name not in without))


def _is_visible(name: str) -> bool:
    """Editors, file managers, git and Python leave the others among a user's files."""
    return not name.startswith(".") and not name.endswith("~") and name != "__pycache__"


def _remembered(paths: list[Path], compute: Callable[[], bytes]) -> bytes:
    """From the user's cache, if these paths are large and still have the sizes and times that they had."""
    stats = [path.stat() for path in paths]
    if sum(max(stat.st_size, 4096) for stat in stats) < _LARGE_BYTES:
        return compute()
    versions = [
        (str(path.absolute()), s.st_size, s.st_mtime_ns) for path, s in zip(paths, stats, strict=True)
    ]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    entry = cache / "rlframe" / "digests" / short_digest(versions)
    with suppress(OSError, ValueError):
        return bytes.fromhex(json.loads(entry.read_text()))  # JSON, so that half an entry is refused
    digest = compute()
    with suppress(OSError):  # a read-only home only costs time
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(json.dumps(digest.hex()))
    return digest
