"""When to save a checkpoint, and how many to keep."""

import time

from rlframe.algos.pace import multiples_between
from rlframe.checkpoint.model import refuse_if_diverged
from rlframe.checkpoint.run import Run
from rlframe.config.schema import CheckpointSettings
from rlframe.runs.retention import drop_checkpoints


class Checkpointer:
    def __init__(self, run: Run, settings: CheckpointSettings) -> None:
        self._run, self._settings = run, settings
        self._saved_step = run.model.num_timesteps
        self._saved_at = time.monotonic()

    def at_boundary(self, step: int, is_last: bool) -> None:
        every, minutes = self._settings.every, self._settings.every_minutes
        by_steps = every and multiples_between(every, self._saved_step, step)
        by_time = minutes and time.monotonic() - self._saved_at >= 60 * minutes
        if is_last or by_steps or by_time:
            self.save()

    def save(self) -> None:
        run, settings = self._run, self._settings
        refuse_if_diverged(run.model)
        run.save(with_buffer=settings.save_replay_buffer, with_statistics=settings.save_vecnormalize)
        drop_checkpoints(
            run.folder, [] if settings.keep == "all" else run.folder.checkpoint_steps()[: -settings.keep]
        )
        self._saved_step, self._saved_at = run.model.num_timesteps, time.monotonic()
