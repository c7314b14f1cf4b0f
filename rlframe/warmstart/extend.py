"""Starting from a twin. It is a resume from the twin's last checkpoint, into a folder of its own."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from rlframe.callbacks.best_model import Ranking
from rlframe.checkpoint.exactness import changes
from rlframe.checkpoint.files import Checkpoint
from rlframe.checkpoint.model import update_progress
from rlframe.checkpoint.replay_buffer import BufferState, damaged_segments
from rlframe.checkpoint.run import Parts
from rlframe.checkpoint.state import RunState
from rlframe.config.schema import Settings
from rlframe.config.sources import Source
from rlframe.errors import UsageError, about
from rlframe.loggers.history import copy_history
from rlframe.runs import store
from rlframe.runs.folder import RunFolder
from rlframe.runs.inputs import recording
from rlframe.runs.inputs.record import Edit, describe
from rlframe.runs.status import Origin, Status
from rlframe.warmstart.prefill import InitialBuffer
from rlframe.warmstart.source_run import SourceRun
from rlframe.warmstart.start import Resume
from rlframe.warmstart.twin import Twin, dependence_on_total, find_twin

log = logging.getLogger(__name__)


class UnfitTwinError(Exception):
    """Building the run or loading the twin has shown that it does not fit. The run starts from step 0."""


def choose_twin(settings: Settings, folder: RunFolder) -> "TwinStart | None":
    """Says why, if there is a twin and the run does not start from it."""
    if (twin := find_twin(settings, folder)) is None:
        if settings.extend:
            log.warning(
                f"extend=true finds no finished, shorter run of these settings in {folder.path.parent}, "
                "so this one starts from step 0."
            )
        return None
    if not twin.is_taken_by(settings):
        log.log(logging.WARNING if settings.extend else logging.INFO, _passing_over(twin, twin.advice))
        return None
    path = twin.folder.checkpoint(twin.status.step)
    try:
        if damaged := damaged_segments(path, twin.folder.buffer):
            raise store.DamagedError(f"{twin.folder.buffer / damaged[0].file} is missing or damaged")
        return TwinStart(twin, settings, Checkpoint(path, store.verify(path)))
    except store.DamagedError as error:
        if settings.extend:
            raise UsageError(f"extend=true: {error}. Restore it from a copy, or leave out extend.") from None
        log.warning(_passing_over(twin, f"{error}."))
        return None


def _passing_over(twin: Twin, why: str) -> str:
    return (
        f"This run starts from step 0, and not from its twin of {twin.status.total_timesteps:,} steps, "
        f"{twin.folder}: {why}"
    )


class TwinStart(Resume):
    is_resume = False
    has_sources = True
    may_be_given_up = True

    def __init__(self, twin: Twin, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._twin, self._settings = twin, settings
        self._resized: InitialBuffer | None = None
        self._edit = Edit(describe(twin.changes), self.step) if twin.changes else None

    def check(self, parts: Parts) -> None:
        self._give_up_for(changes(self.conditions, parts.conditions))
        source = Source(path=str(self._checkpoint.path), digest=f"{self._twin.status.id}@{self.step}")
        grows = self._settings.buffer and self._settings.buffer.policy == "fraction"
        if grows and isinstance(parts.model, OffPolicyAlgorithm) and parts.built.buffer:
            with about(f"extend=true: {self._twin.folder}"):
                saved = SourceRun(source)
                if saved.has_buffer and saved.buffer_rows()[1] != parts.built.buffer.rows_per_env:
                    self._resized = InitialBuffer(self._settings, saved)
                    self._resized.check(parts.model, parts.pool)

    def announce(self, status: Status) -> None:
        log.info(f"Starting from step {self.step:,} of its shorter twin, {self._twin.folder}.")

    def prepare_folder(self, folder: RunFolder) -> dict[str, Any]:
        return copy_history(self._twin.folder, self._checkpoint.state["history"], folder)

    def restore(self, state: RunState, check_stop: Callable[[], None]) -> None:
        run, twin, settings = state.run, self._twin, self._settings
        load_buffer = partial(self._load_buffer, run.model)
        edits = [self._edit.reason] if self._edit else []
        # A callback may have worked out its constants from the total, so those of the new run stay.
        state.load(self._checkpoint, check_stop, load_buffer=load_buffer, edits=edits, with_constants=False)
        self._checkpoint.free_memory()
        if not edits:  # with any_code=true the start is known to be inexact
            self._give_up_for(run.exactness.inexact_reasons)
        recording.inherit(twin.folder.read_inputs(), self._edit)
        update_progress(run.model)
        run.twin = Origin(id=twin.status.id, step=self.step)
        if twin.obstacles:
            run.extended_from = [*run.extended_from, twin.status.total_timesteps]
            log.warning(
                "This run is marked as extended, and may differ from one trained from step 0: "
                f"{'; '.join(twin.obstacles)}."
                + " Schedules go on from where the new total puts them."
                * bool(dependence_on_total(settings))
            )
        if settings.callbacks.best_model:
            Ranking(run.folder, settings.callbacks.best_model).take_over(twin.folder)

    def _load_buffer(self, model: Any, buffer: BufferState) -> str | None:
        if self._resized:
            self._resized.fill(model, buffer, quietly=True)
            self._resized = None  # which holds a copy of the rows
            return None
        return buffer.load_from_other_run(self._checkpoint.path, self._twin.folder.buffer)

    def _give_up_for(self, reasons: list[str]) -> None:
        if reasons and not self._settings.extend:
            advice = "To go on from it all the same, add extend=true."
            raise UnfitTwinError(_passing_over(self._twin, f"{'; '.join(reasons).rstrip('.')}. {advice}"))
