"""How a run starts. The trainer treats a fresh start, a resume, a twin and a warm start alike."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlframe.buffers.sizing import StartingPoint
from rlframe.checkpoint.files import Checkpoint
from rlframe.checkpoint.run import Parts
from rlframe.checkpoint.state import RunState
from rlframe.runs.folder import RunFolder
from rlframe.runs.inputs.recording import current_record
from rlframe.runs.retention import set_damage_aside
from rlframe.runs.status import Status

log = logging.getLogger(__name__)


class Start:
    """A fresh start, and the interface of all others. The trainer calls the methods in this order."""

    is_resume = False
    has_sources = False
    """It loads files from outside the run's folder, so the run saves a checkpoint at once."""
    may_be_given_up = False
    """`check` or `restore` may find it unfit, and then the run is built again for another start."""

    def __init__(self) -> None:
        self.step = 0
        """Where training goes on."""
        self.starting_point = StartingPoint()
        self.conditions: dict[str, Any] = {}
        """Those of the run that it goes on from, whose thread count, worker count and device carry over."""
        self.checkpoint_path: Path | None = None
        """The checkpoint that it loads whole, if any."""

    def check(self, parts: Parts) -> None:
        """Raises if it does not fit the envs and the model. Nothing has been written yet."""

    def announce(self, status: Status) -> None:
        """Says where the run goes on from, once the opening summary is out."""

    def prepare_folder(self, folder: RunFolder) -> dict[str, Any] | None:
        """Returns the state that the logs go on from, or None to start them empty."""
        return None

    def restore(self, state: RunState, check_stop: Callable[[], None]) -> None:
        """Loads what the run starts with. `check_stop` may raise to abandon a long replay of the envs."""


class Resume(Start):
    """From one of the run's own checkpoints."""

    is_resume = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.step, self.starting_point = checkpoint.step, checkpoint.starting_point
        self.conditions, self.checkpoint_path = checkpoint.conditions, checkpoint.path
        self._checkpoint = checkpoint

    def announce(self, status: Status) -> None:
        status.resumes += 1
        log.info(f"Resuming from step {self.step:,}.")

    def prepare_folder(self, folder: RunFolder) -> dict[str, Any]:
        """Any later checkpoints are damaged, and describe history that is about to be cut off."""
        set_damage_aside(folder, self.step, bool(self._checkpoint.damaged_rows))
        return dict(self._checkpoint.state["history"])

    def restore(self, state: RunState, check_stop: Callable[[], None]) -> None:
        checkpoint = self._checkpoint
        state.load(
            checkpoint,
            check_stop,
            load_buffer=lambda buffer: buffer.load(checkpoint.path, checkpoint.damaged_rows),
            edits=[edit.reason for edit in current_record().edits_since(self.step)],
            with_constants=True,
        )
        checkpoint.free_memory()
