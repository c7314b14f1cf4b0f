"""A checkpoint on disk, and finding the newest one that is not damaged."""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rlframe.buffers.sizing import StartingPoint
from rlframe.buffers.storage import Segment
from rlframe.checkpoint.replay_buffer import damaged_segments
from rlframe.checkpoint.state_file import SavedState, damaged_blob_files, read_state
from rlframe.errors import RunError
from rlframe.runs import migrations, store
from rlframe.runs.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass
class Checkpoint:
    """One whose own files have been verified. The files that checkpoints share may still be damaged."""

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
        """The state may hold large data of the envs."""
        vars(self).pop("saved", None)


def newest_good_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """The newest that is whole; failing that, the newest that lacks only some buffer rows or blobs."""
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
