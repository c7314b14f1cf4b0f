"""What a run with no checkpoint starts from: `continue_from`, `init_from` and `buffer.prefill`."""

import logging
from dataclasses import replace
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from rlframe.buffers.sizing import HeadStart
from rlframe.buffers.vec_normalize import adopt_statistics, read_statistics
from rlframe.checkpoint.checkpoint import LiveRun, head_start_of
from rlframe.checkpoint.model import renormalize_last_observation
from rlframe.config.schema import Settings
from rlframe.config.sources import Source, statistics_beside, verify
from rlframe.errors import UsageError, about
from rlframe.training.assembly import Parts
from rlframe.warmstart.continue_from import Continuation, check_settings, has_same_envs
from rlframe.warmstart.init_from import SavedWeights
from rlframe.warmstart.prefill import InitialBuffer
from rlframe.warmstart.source_run import SourceRun

log = logging.getLogger(__name__)


def has_sources(settings: Settings) -> bool:
    return bool(settings.continue_from or settings.init_from or (settings.buffer and settings.buffer.prefill))


class Origin:
    """Whatever is wrong with a source shows in the constructor or in `check`, before anything is written."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._continued: SourceRun | None = None
        self._continuation: Continuation | None = None
        self._initial: _InitialWeights | None = None
        self.head_start = HeadStart()
        self.conditions: dict[str, Any] = {}
        if source := settings.continue_from:
            with about(f"continue_from: {source.path}"):
                self._continued = run = SourceRun(source)
                check_settings(run.settings, settings)
            self.head_start = HeadStart(run.step, head_start_of(run.manifest).prefilled)
            self.conditions = run.manifest["conditions"] if has_same_envs(run.settings, settings) else {}
        self._intake = InitialBuffer(settings, self._continued) if settings.buffer else None
        if self._intake and settings.buffer and settings.buffer.policy == "fraction":
            room = max(0, self._intake.cells_needed() - self.head_start.step)
            self.head_start = replace(self.head_start, room=max(room, self._intake.prefilled))

    def check(self, parts: Parts) -> None:
        model, settings = parts.built.model, self._settings
        if self._continued:
            with about(f"continue_from: {self._continued.folder}"):
                self._continuation = Continuation(self._continued, model)
        if settings.init_from:
            self._initial = _InitialWeights(settings.init_from, settings, model)
        if self._intake and isinstance(model, OffPolicyAlgorithm):
            self._intake.check(model, parts.pool)
            prefilled = self.head_start.prefilled + self._intake.prefilled
            self.head_start = replace(self.head_start, prefilled=prefilled, held=self._intake.held)
        elif self._intake and self._intake.prefilled:
            raise UsageError(f"buffer.prefill: {type(model).__name__} keeps no replay buffer. Remove it.")

    def apply(self, run: LiveRun) -> None:
        """Inside `learn`, once it has reset the counters and the envs."""
        model, intake = run.model, self._intake
        if self._continued:
            log.info(f"Continuing {self._continued.folder} from step {self._continued.step:,}.")
            for note in self._continued.notes:
                log.info(f"Note: {note}")
        if self._initial:
            self._initial.apply()
        if intake and isinstance(model, OffPolicyAlgorithm):
            intake.fill(model)
        if self._continuation:
            self._continuation.restore(run)
        if intake and isinstance(model, OffPolicyAlgorithm):
            intake.finish(model)
            self._shorten_warm_up(model, intake)
        if self._initial or (intake and intake.prefilled):
            renormalize_last_observation(model)

    def _shorten_warm_up(self, model: OffPolicyAlgorithm, intake: InitialBuffer) -> None:
        if intake.lost_the_buffer:
            log.warning("continue_from did not save its replay buffer, so this run warms up again.")
            model.learning_starts = self.head_start.step + max(0, model.learning_starts - intake.prefilled)
        else:
            model.learning_starts = max(0, model.learning_starts - self.head_start.prefilled)


class _InitialWeights:
    def __init__(self, source: Source, settings: Settings, model: BaseAlgorithm) -> None:
        self._settings, self._model = settings, model
        self._path = verify(
            source, "normalised weights" if settings.env.normalize else "weights", "init_from"
        )
        self._statistics: VecNormalize | None = None
        with about(f"init_from: {self._path}"):
            self._weights = SavedWeights(self._path, model)
            normalizer = model.get_vec_normalize_env()
            if (file := statistics_beside(self._path)) and normalizer is not None:
                self._statistics = read_statistics(file, normalizer)

    def apply(self) -> None:
        names_a_start = str(self._settings.algo.ent_coef).startswith("auto_")
        self._weights.load_networks(with_variables=not names_a_start)
        normalizer = self._model.get_vec_normalize_env()
        what = "weights" if self._statistics is None else "weights and normalisation statistics"
        log.info(f"Starting from the {what} of {self._path}.")
        if normalizer is not None and self._statistics is not None:
            adopt_statistics(normalizer, self._statistics)
        elif normalizer is not None:
            log.warning(
                "init_from has no vecnormalize.pkl beside it, so the statistics start from nothing. "
                "If it was trained on raw observations, set env.normalize=false."
            )
        elif statistics_beside(self._path):
            log.warning(
                "init_from has a vecnormalize.pkl beside it, which this run does not use. "
                "If it was trained on normalised observations, set env.normalize=true."
            )
