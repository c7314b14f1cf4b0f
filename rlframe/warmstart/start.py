"""What a run with no checkpoint starts from: `continue_from`, `init_from` and `buffer.prefill`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from rlframe.buffers.sizing import HeadStart
from rlframe.checkpoint.model import renormalize_last_observation
from rlframe.checkpoint.run import Run
from rlframe.config.schema import Settings
from rlframe.errors import UsageError, about
from rlframe.warmstart.continue_from import Continuation, check_settings, has_same_envs
from rlframe.warmstart.init_from import InitialWeights
from rlframe.warmstart.prefill import InitialBuffer
from rlframe.warmstart.source_run import SourceRun

log = logging.getLogger(__name__)


class WarmStart:
    """Whatever is wrong with a source shows in the constructor or in `check`, before anything is written."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.has_sources = bool(
            settings.continue_from or settings.init_from or (settings.buffer and settings.buffer.prefill)
        )
        self._continued: SourceRun | None = None
        self._continuation: Continuation | None = None
        self._initial: InitialWeights | None = None
        self.head_start = HeadStart()
        self.conditions: dict[str, Any] = {}
        if source := settings.continue_from:
            with about(f"continue_from: {source.path}"):
                self._continued = run = SourceRun(source)
                check_settings(run.settings, settings)
            self.head_start = HeadStart(run.step, run.manifest.get("head_start", {}).get("prefilled", 0))
            self.conditions = run.manifest["conditions"] if has_same_envs(run.settings, settings) else {}
        self._buffer = (
            InitialBuffer(settings, self._continued) if settings.buffer and self.has_sources else None
        )
        if self._buffer and settings.buffer and settings.buffer.policy == "fraction":
            room = max(0, self._buffer.cells_needed() - self.head_start.step)
            self.head_start = replace(self.head_start, room=max(room, self._buffer.prefilled))

    def check(self, run: Run) -> None:
        model, settings = run.model, self._settings
        if self._continued:
            with about(f"continue_from: {self._continued.folder}"):
                self._continuation = Continuation(self._continued, model)
        if settings.init_from:
            self._initial = InitialWeights(settings.init_from, settings, model)
        if self._buffer and isinstance(model, OffPolicyAlgorithm):
            self._buffer.check(model, run.pool)
            prefilled = self.head_start.prefilled + self._buffer.prefilled
            self.head_start = replace(self.head_start, prefilled=prefilled, held=self._buffer.held)
        elif self._buffer and self._buffer.prefilled:
            raise UsageError(f"buffer.prefill: {type(model).__name__} keeps no replay buffer. Remove it.")
        run.head_start = self.head_start

    def restore(self, run: Run, each_step: Callable[[], None]) -> None:
        """Inside `learn`, once it has reset the counters and the envs."""
        model, buffer = run.model, self._buffer
        if self._continued:
            log.info(f"Continuing {self._continued.folder} from step {self._continued.step:,}.")
            for note in self._continued.notes:
                log.info(f"Note: {note}")
        if self._initial:
            self._initial.apply()
        if buffer and isinstance(model, OffPolicyAlgorithm):
            buffer.fill(model, run.buffer)
        if self._continuation:
            self._continuation.restore(run, each_step)
        if buffer and isinstance(model, OffPolicyAlgorithm):
            buffer.finish(model)
            self._shorten_warm_up(model, buffer)
        if self._initial or (buffer and buffer.prefilled):
            renormalize_last_observation(model)

    def _shorten_warm_up(self, model: OffPolicyAlgorithm, buffer: InitialBuffer) -> None:
        if buffer.lost_the_buffer:
            log.warning("continue_from did not save its replay buffer, so this run warms up again.")
            model.learning_starts = self.head_start.step + max(0, model.learning_starts - buffer.prefilled)
        else:
            model.learning_starts = max(0, model.learning_starts - self.head_start.prefilled)
