"""A checkpoint's files: finding the newest undamaged checkpoint, and writing and reading its state.pkl.

The large data of snapshots is kept apart from state.pkl, in files under blobs/ that checkpoints share. Each
checkpoint adds at most one such file, with the blobs that are new, and lists all that it needs in its
blobs.json.
"""

import io
import json
import logging
import pickle
import secrets
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rlframe.buffers.sizing import StartingPoint
from rlframe.buffers.storage import Segment
from rlframe.checkpoint.replay_buffer import damaged_segments
from rlframe.errors import RunError
from rlframe.runs import migrations, store
from rlframe.runs.folder import RunFolder
from rlframe.runs.retention import BLOB_INDEX
from rlframe.snapshot.blobs import Blobs

log = logging.getLogger(__name__)


STATE = "state.pkl"


@dataclass(frozen=True)
class BlobFile:
    name: str
    size: int
    crc32: int
    blobs: frozenset[str]


@dataclass
class SavedState:
    """The contents of state.pkl, with its blobs filled in."""

    state: dict[str, Any]
    files: list[BlobFile]
    """The blob files that are intact. The snapshots lack the blobs of any others."""


@dataclass
class Checkpoint:
    """A checkpoint whose own files are verified. The buffer rows and blobs that it shares may be damaged."""

    path: Path
    manifest: dict[str, Any]
    damaged_rows: list[Segment] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.manifest = migrations.upgrade_checkpoint_manifest(self.manifest)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path.parents[1])

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @property
    def conditions(self) -> dict[str, Any]:
        return dict(self.manifest["conditions"])

    @property
    def starting_point(self) -> StartingPoint:
        return StartingPoint(**self.manifest["starting_point"])

    @cached_property
    def saved(self) -> SavedState:
        return read_state(self.path, self.folder.blobs)

    @property
    def state(self) -> dict[str, Any]:
        return self.saved.state

    def free_memory(self) -> None:
        """Forgets the loaded state, which may hold large data of the envs."""
        vars(self).pop("saved", None)


def newest_good_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """The newest undamaged checkpoint or, failing that, the newest that lacks only buffer rows or blobs."""
    problems, salvageable = [], None
    for step in reversed(folder.checkpoint_steps()):
        path = folder.checkpoint(step)
        try:
            checkpoint = Checkpoint(path, store.verify(path), damaged_segments(path, folder.buffer))
        except store.DamagedError as error:
            problems.append(str(error))
            continue
        damaged = [folder.buffer / each.file for each in checkpoint.damaged_rows]
        damaged += damaged_blob_files(path, folder.blobs)
        if not damaged:
            if problems:
                log.warning(f"{problems[0]}. Falling back to the checkpoint at step {step:,}.")
            return checkpoint
        problems.append(f"{damaged[0]} is missing or damaged")
        salvageable = salvageable or checkpoint
    if problems and not salvageable:
        raise RunError(
            f"No checkpoint of this run is usable: {problems[0]}.\n"
            "Restore the folder from a copy, or add restart=true to move it aside and start again."
        )
    return salvageable


class StateWriter:
    """Writes state.pkl, and remembers which blobs are on disk so that each is written only once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: list[BlobFile] = []
        self._staged: list[BlobFile] = []

    def write(self, checkpoint: Path, state: dict[str, Any]) -> None:
        with (checkpoint / STATE).open("wb") as file:
            (pickler := _StatePickler(file)).dump(state)
        files = [each for each in self._files if self._is_worth_keeping(each, pickler.blobs)]
        stored = {name for each in files for name in each.blobs}
        if new := {name: content for name, content in pickler.blobs.items() if name not in stored}:
            files.append(self._write_blobs(new))
        if files:
            listed = [{"file": each.name, "crc32": each.crc32} for each in files]
            (checkpoint / BLOB_INDEX).write_text(json.dumps({"files": listed}))
        self._staged = files

    def mark_committed(self) -> None:
        """Call after the commit. Until then a failed sync may lose the new file, so a retry rewrites it."""
        self._files = self._staged

    def resume(self, saved: SavedState) -> None:
        """Lets the next checkpoint reuse the blob files of the one that the run resumes from."""
        self._files = saved.files

    def _is_worth_keeping(self, file: BlobFile, needed: dict[str, bytes]) -> bool:
        """Whether at least half of the file is still needed. If not, its needed blobs are written again."""
        path, bytes_in_use = self._folder / file.name, sum(len(needed.get(name, b"")) for name in file.blobs)
        return 2 * bytes_in_use >= file.size and path.exists() and path.stat().st_size == file.size

    def _write_blobs(self, blobs: dict[str, bytes]) -> BlobFile:
        path, content = self._folder / f"{secrets.token_hex(4)}.pkl", pickle.dumps(blobs)
        self._folder.mkdir(exist_ok=True)
        path.write_bytes(content)
        store.fsync_before_commit(path)
        store.fsync_before_commit(self._folder)
        return BlobFile(path.name, len(content), zlib.crc32(content), frozenset(blobs))


def read_state(checkpoint: Path, folder: Path) -> SavedState:
    """Reads what `StateWriter.write` wrote. `folder` is the run's blobs/."""
    blobs: dict[str, bytes] = {}
    files, damaged = [], []
    for name, content in _listed_files(checkpoint, folder):
        if content is None:
            damaged.append(f"{folder.name}/{name}")
        else:
            blobs |= (held := pickle.loads(content))
            files.append(BlobFile(name, len(content), zlib.crc32(content), frozenset(held)))
    unpickler = _StateUnpickler(io.BytesIO(store.read_bytes(checkpoint / STATE)))
    unpickler.blobs = blobs
    state = migrations.upgrade_state(unpickler.load())
    if damaged:
        _mark_envs_incomplete(state["envs"], f"its large data, since {damaged[0]} is damaged")
    return SavedState(state, files)


def damaged_blob_files(checkpoint: Path, folder: Path) -> list[Path]:
    return [folder / name for name, content in _listed_files(checkpoint, folder) if content is None]


def _mark_envs_incomplete(journal: dict[str, Any], lost: str) -> None:
    """Marks the envs' snapshots as incomplete, so that the envs are replayed from the start if possible."""
    for snapshot in [journal["end"], *(stretch["snapshot"] for stretch in journal["stretches"])]:
        for each in [snapshot, *snapshot["hosts"]]:
            each["unsaved"].append(lost)


def _listed_files(checkpoint: Path, folder: Path) -> Iterator[tuple[str, bytes | None]]:
    """Each file's name, and its content unless it is missing or damaged."""
    index = store.read_if_there(checkpoint / BLOB_INDEX)
    for listed in json.loads(index)["files"] if index else ():
        content = store.read_if_there(folder / listed["file"])
        yield listed["file"], content if content and zlib.crc32(content) == listed["crc32"] else None


class _StatePickler(pickle.Pickler):
    """Writes only the names of blobs, and collects their contents."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.blobs: dict[str, bytes] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Blobs:
            return NotImplemented
        self.blobs |= value
        return Blobs, (dict.fromkeys(value, b""),)


class _StateUnpickler(pickle.Unpickler):
    """Fills in the contents of the blobs that `_StatePickler` wrote by name."""

    blobs: dict[str, bytes]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._fill_in if found is Blobs else found

    def _fill_in(self, names: dict[str, bytes]) -> Blobs:
        return Blobs({name: self.blobs[name] for name in names if name in self.blobs})
