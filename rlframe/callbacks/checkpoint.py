"""When to save a checkpoint, and how many to keep."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from rlframe.algos.schedule import multiples_between
from rlframe.checkpoint.model import refuse_if_diverged
from rlframe.checkpoint.state import RunState
from rlframe.config.schema import CheckpointSettings
from rlframe.runs.retention import drop_checkpoints


class Checkpointer:
    def __init__(self, state: RunState, settings: CheckpointSettings) -> None:
        self._state, self._settings = state, settings
        self._saved_step = state.run.model.num_timesteps
        self._saved_at = time.monotonic()
        self._dropping: Future | None = None

    def at_boundary(self, step: int, is_last: bool) -> None:
        every, minutes = self._settings.every, self._settings.every_minutes
        by_steps = every and multiples_between(every, self._saved_step, step)
        by_time = minutes and time.monotonic() - self._saved_at >= 60 * minutes
        if (by_steps or by_time) and not is_last:
            self.save()

    def save(self) -> None:
        """Saves a checkpoint, and starts a thread that deletes old checkpoints while training goes on."""
        run, settings = self._state.run, self._settings
        if self._dropping:
            self._dropping.exception()  # waits without raising, so that the run is saved first
        refuse_if_diverged(run.model)
        self._state.save(with_buffer=settings.save_replay_buffer, with_statistics=settings.save_vecnormalize)
        self.wait()
        old = [] if settings.keep == "all" else run.folder.checkpoint_steps()[: -settings.keep]
        thread = ThreadPoolExecutor(1)
        self._dropping = thread.submit(drop_checkpoints, run.folder, old)
        thread.shutdown(wait=False)
        self._saved_step, self._saved_at = run.model.num_timesteps, time.monotonic()

    def wait(self) -> None:
        """Waits until the old checkpoints are deleted, and raises any error from deleting them."""
        dropping, self._dropping = self._dropping, None
        if dropping:
            dropping.result()
