"""Where a run starts: at its newest good checkpoint, or else from its sources, or else from nothing."""

import logging
from typing import Any

from rlframe.buffers.sizing import HeadStart
from rlframe.callbacks.checkpoint import Checkpointer
from rlframe.checkpoint.checkpoint import LiveRun, head_start_of, newest_good_checkpoint
from rlframe.config.schema import Settings
from rlframe.runs.folder import RunFolder
from rlframe.runs.retention import drop_checkpoints
from rlframe.runs.status import Status
from rlframe.training.assembly import Parts
from rlframe.training.conditions import changes
from rlframe.training.origin import Origin, has_sources

log = logging.getLogger(__name__)


class Start:
    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        self._folder = folder
        self._checkpoint = newest_good_checkpoint(folder)
        self._origin = Origin(settings) if not self._checkpoint and has_sources(settings) else None

    @property
    def conditions(self) -> dict[str, Any]:
        """Those that the state was saved under."""
        if self._checkpoint:
            return self._checkpoint.manifest["conditions"]
        return self._origin.conditions if self._origin else {}

    @property
    def head_start(self) -> HeadStart:
        if self._checkpoint:
            return head_start_of(self._checkpoint.manifest)
        return self._origin.head_start if self._origin else HeadStart()

    @property
    def history(self) -> dict[str, Any] | None:
        return self._checkpoint.state["history"] if self._checkpoint else None

    def check(self, parts: Parts) -> None:
        if self._origin:
            self._origin.check(parts)

    def announce(self, status: Status) -> None:
        if self._checkpoint:
            status.resumes += 1
            log.info(f"Resuming from step {self._checkpoint.step:,}.")
        elif status.step:
            log.warning(
                f"This run reached step {status.step:,} but has no checkpoint. "
                f"Starting from step {self.head_start.step:,}."
            )

    def drop_later_checkpoints(self) -> None:
        """Call before the history is cut back: they are damaged, and describe what is being cut."""
        steps, checkpoint = self._folder.checkpoint_steps(), self._checkpoint
        drop_checkpoints(self._folder, [step for step in steps if checkpoint and step > checkpoint.step])

    def restore(self, run: LiveRun) -> None:
        """Inside `learn`, once it has reset the counters and the envs."""
        if self._checkpoint:
            problems = run.restore(self._checkpoint) + changes(self.conditions, run.conditions)
            if problems:
                log.warning(f"This resume is not exact: {'; '.join(problems)}.")
            run.inexact_reasons += [problem for problem in problems if problem not in run.inexact_reasons]
        if self._origin:
            self._origin.apply(run)
            if saving := run.settings.callbacks.checkpoint:  # from here on the run does not need its sources
                Checkpointer(run, saving).save()
