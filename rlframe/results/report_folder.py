"""Replacing an earlier report in its folder, without losing a file that the user put there or edited."""

import hashlib
import itertools
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlframe.runs import store

log = logging.getLogger(__name__)

_CHECKSUMS = ".report.sha256"
_SUMMARY_HEADER = b"env,label,runs,mean,"
_AGGREGATE_FILES = ("aggregate.png", "aggregate.pdf", "aggregate.csv", "profiles.csv", "improvement.csv")


@contextmanager
def replacing_report(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write in, whose files then take the place of the report in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".report-", dir=folder) as draft:
        yield Path(draft)
        new = {file.name: _checksum(file) for file in Path(draft).iterdir()}
        earlier = _earlier_report(folder)
        in_the_way = [file for file in sorted(folder.iterdir()) if file.name in earlier | new]
        changed = [file for file in in_the_way if _checksum(file) != (earlier.get(file.name) or "")]
        _move_aside(changed, folder)
        for file in in_the_way:
            file.unlink(missing_ok=True)
        lines = (f"{checksum}  {name}\n" for name, checksum in sorted(new.items()))
        store.write_atomically(folder / _CHECKSUMS, "".join(lines).encode())
        for name in new:
            Path(draft, name).rename(folder / name)


def _earlier_report(folder: Path) -> dict[str, str | None]:
    """Each file's checksum as it was written. That is unknown for a report that has no list of them."""
    if listed := store.read_if_there(folder / _CHECKSUMS):
        lines = (line.partition("  ") for line in listed.decode().splitlines())
        return {name: checksum for checksum, _, name in lines}
    is_a_report = (store.read_if_there(folder / "summary.csv") or b"").startswith(_SUMMARY_HEADER)
    return dict.fromkeys(_AGGREGATE_FILES) if is_a_report else {}


def _checksum(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else None


def _move_aside(files: list[Path], folder: Path) -> None:
    if not files:
        return
    aside = next(path for number in itertools.count(1) if not (path := folder / f"old{number}").exists())
    aside.mkdir()
    for file in files:
        file.rename(aside / file.name)
    log.info(f"Moved to {aside}, since they may hold your own work: {', '.join(file.name for file in files)}")
