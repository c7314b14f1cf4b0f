"""A run in memory: the parts that its settings build, and those that tie it to its folder."""

import logging
from dataclasses import dataclass, field
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from rlframe.algos.base import Algorithm
from rlframe.algos.build import BuiltModel
from rlframe.buffers.sizing import StartingPoint
from rlframe.checkpoint.exactness import Exactness
from rlframe.config.schema import Settings
from rlframe.envs.pool import EnvPool
from rlframe.loggers.history import History
from rlframe.policy.evaluate import Evaluator
from rlframe.runs.folder import RunFolder
from rlframe.runs.status import Origin

log = logging.getLogger(__name__)


@dataclass
class Parts:
    """All that can be built without writing anything, which is also how a sweep checks its jobs."""

    settings: Settings
    built: BuiltModel
    pool: EnvPool
    evaluator: Evaluator | None
    callbacks: dict[str, BaseCallback]
    """The user's own, by name."""
    conditions: dict[str, Any]
    """What the arithmetic depends on besides the settings: versions, hardware and threads."""
    starting_point: StartingPoint

    @property
    def model(self) -> Algorithm:
        return self.built.model


@dataclass
class Run(Parts):
    """The fields with a default record what has happened to the run, for checkpoints and status.json."""

    folder: RunFolder
    history: History
    exactness: Exactness
    stopped_early: str | None = None
    """Why the run has ended before its total."""
    stopped_by_callback: bool = False
    """It ended in the middle of a collection, so no other run can go on from its last checkpoint."""
    engine_fallbacks: dict[str, int] = field(default_factory=dict)
    """Each reason for which SB3 has stood in for the fast engine, with the first step of that."""
    twin: Origin | None = None
    extended_from: list[int] = field(default_factory=list)
    unsaved: list[str] = field(default_factory=list)
    """What is known to be in no checkpoint, apart from what snapshots report."""

    def __post_init__(self) -> None:
        self.model.set_logger(self.history.logger)
        self.pool.on_episode = self.history.add_episode
        if self.built.engine:
            self.built.engine.on_fallback = self._note_fallback

    def note_unsaved(self, what: str, fix: str) -> None:
        if what not in self.unsaved:
            self.unsaved.append(what)
            if self.settings.callbacks.checkpoint:
                log.warning(f"No checkpoint can hold {what}, so a resume would not count as exact. {fix}.")

    def _note_fallback(self, reason: str) -> None:
        if reason not in self.engine_fallbacks:
            step = self.engine_fallbacks[reason] = self.model.num_timesteps
            log.warning(f"From step {step:,}, SB3's slower code stands in for the fast engine: {reason}.")
