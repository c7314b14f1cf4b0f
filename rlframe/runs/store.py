"""Writing a file or a folder whole or not at all: under a temporary name, then fsync, then rename.

A committed folder has a manifest.json with the format version and a checksum of every file.
"""

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlframe.errors import RunError, UsageError

FORMAT = 2
MANIFEST = "manifest.json"


class DamagedError(RunError):
    """A file is missing or is not what was written."""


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


@contextmanager
def writing_atomically(path: Path, suffix: str = ".tmp") -> Iterator[Path]:
    """Yields a free name to write to, which then takes the place of `path`.

    `clean_up` removes what ends in .tmp. Give another `suffix` to write in a run's folder without its lock.
    """
    temporary = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}{suffix}")
    try:
        yield temporary
        fsync(temporary)
        temporary.replace(path)
    finally:
        _remove(temporary)


def write_atomically(path: Path, content: bytes, suffix: str = ".tmp") -> None:
    with writing_atomically(path, suffix) as temporary:
        temporary.write_bytes(content)


def write_json(path: Path, values: Any, suffix: str = ".tmp") -> None:
    write_atomically(path, json.dumps(values, indent=2).encode() + b"\n", suffix)


@contextmanager
def writing_output(path: Path) -> Iterator[Path]:
    """`writing_atomically` for a path that the user chose, so that a failure is bad input."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing_atomically(path, ".partial") as temporary:
            yield temporary
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from None


@contextmanager
def committing(folder: Path, **facts: Any) -> Iterator[Path]:
    """Yields an empty folder that replaces `folder`, whole or not at all. `facts` go in its manifest."""
    staging = folder.with_name(f".{folder.name}.tmp")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        files = {path.name: _checksum(path) for path in sorted(staging.iterdir())}
        manifest = {"format": FORMAT, **facts, "files": files}
        (staging / MANIFEST).write_text(json.dumps(manifest | {"crc32": _own_checksum(manifest)}, indent=2))
        for path in [*staging.iterdir(), staging]:
            fsync(path)
        # A folder cannot be renamed over another, so the old one steps aside until the new one is in.
        if folder.exists():
            folder.rename(_previous(folder))
        staging.rename(folder)
        fsync(folder.parent)
        discard(_previous(folder))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def committed(folder: Path) -> Path | None:
    """Where the last commit of `folder` is, even if a kill fell between the two renames."""
    return next((path for path in (folder, _previous(folder)) if path.is_dir()), None)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        intact = manifest.pop("crc32") == _own_checksum(manifest)
    except (OSError, ValueError, KeyError, AttributeError, TypeError):
        intact = False
    if not intact:
        raise DamagedError(f"{folder / MANIFEST} is missing or damaged")
    refuse_newer_format(manifest["format"], folder)
    return manifest


def verify(folder: Path) -> dict[str, Any]:
    """The manifest, once every file matches it."""
    manifest = read_manifest(folder)
    for name, expected in manifest["files"].items():
        if not (folder / name).is_file() or _checksum(folder / name) != expected:
            raise DamagedError(f"{folder / name} is missing or damaged")
    return manifest


def discard(folder: Path) -> None:
    """Renames before deleting, so that a kill leaves a leftover rather than half a commit."""
    if folder.exists():
        doomed = folder.with_name(f".{folder.name}.discarded.tmp")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


def clean_up(parent: Path) -> None:
    """Finishes or undoes what a kill left in `parent`. Only the holder of the run's lock may call it."""
    for previous in parent.glob(".*.previous"):
        folder = parent / previous.name[1:].removesuffix(".previous")
        if folder.exists():
            discard(previous)
        else:
            previous.rename(folder)
    for leftover in parent.glob(".*.tmp"):
        _remove(leftover)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _previous(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.previous")


def _checksum(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
        return {"bytes": file.tell(), "crc32": crc}


def _own_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
