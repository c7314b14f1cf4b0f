"""A run in memory, with all its parts, and saving it as a checkpoint."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from rlframe.algos.build import BuiltModel
from rlframe.algos.generators import generator_states, preserving_generators
from rlframe.buffers.sizing import HeadStart
from rlframe.checkpoint.digests import WeightDigests
from rlframe.checkpoint.learner import LearnerState
from rlframe.checkpoint.replay_buffer import BufferState
from rlframe.checkpoint.state_file import StateWriter
from rlframe.config.schema import Settings
from rlframe.envs.pool import EnvPool
from rlframe.loggers.history import History
from rlframe.policy.evaluate import Evaluator
from rlframe.policy.files import write_policy
from rlframe.runs import lock, store
from rlframe.runs.folder import RunFolder
from rlframe.runs.status import Origin, Verified

log = logging.getLogger(__name__)


@dataclass
class Run:
    settings: Settings
    built: BuiltModel
    pool: EnvPool
    evaluator: Evaluator | None
    callbacks: dict[str, BaseCallback]
    """The user's own."""
    conditions: dict[str, Any]
    """What the arithmetic depends on besides the settings: versions, hardware, threads, the user's code."""
    head_start: HeadStart = field(default_factory=HeadStart)
    inexact_reasons: list[str] = field(default_factory=list)
    verified: Verified | None = None
    unproven: list[str] = field(default_factory=list)
    """Reasons to be inexact that matching the digests of the weights will take away."""
    stopped_early: str | None = None
    engine_fallbacks: dict[str, int] = field(default_factory=dict)
    may_start_again: bool = False
    """In this process, for which `undo_traces` has to prepare."""
    twin: Origin | None = None
    extended_from: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.model = self.built.model
        self._has_warned = False
        self._undo_learning: Callable[[], None] = lambda: None
        if self.built.engine:
            self.built.engine.on_fallback = self._note_fallback

    def _note_fallback(self, reason: str) -> None:
        if reason not in self.engine_fallbacks:
            step = self.engine_fallbacks[reason] = self.model.num_timesteps
            log.warning(f"From step {step:,}, SB3's slower code stands in for the fast engine: {reason}.")

    @contextmanager
    def writing_to(self, folder: RunFolder, history: dict[str, Any] | None) -> Iterator[None]:
        """Opens the logs where `history` left them."""
        self.folder, self.digests = folder, WeightDigests(folder.digests_file, self.model)
        self.state_writer = StateWriter(folder.blobs)
        self.history = store.retrying(History)(folder, self.settings, history)
        self.model.set_logger(self.history.logger)
        self.pool.on_episode = self.history.add_episode
        try:
            yield
        finally:
            lock.check_still_held(folder.lock_file)  # closing writes to the logs
            self.history.close()

    def start_tracking(self) -> None:
        """Checkpoints hold the changes from this moment on, which every start of the run passes through."""
        model = self.model
        with preserving_generators(model):
            self.pool.journal.start(self.folder.journal, self.settings.env.restore)
            self.learner = LearnerState(model, self.callbacks, self.pool)
        if self.may_start_again:
            self._undo_learning = self.learner.remember_shared_state()
        is_off_policy = isinstance(model, OffPolicyAlgorithm)
        self.buffer = BufferState(model, self.learner, self.folder.buffer) if is_off_policy else None  # type: ignore[arg-type]

    def undo_traces(self) -> None:
        """On the user's classes and modules, so that this process can start the run again like a new one."""
        self._undo_learning()
        self.pool.hosts.undo_building()

    @property
    def reasons_so_far(self) -> list[str]:
        """Why the run cannot be called exact at this moment."""
        return self.inexact_reasons + self.unproven

    def compare_weights(self) -> None:
        """Call at each boundary."""
        if problem := self.digests.at_boundary():
            self.mark_inexact([*self.unproven, problem])
        elif self.unproven and not self.digests.has_more_to_match:
            self.mark_inexact([] if self.digests.has_matched_an_update else self.unproven)
        else:
            return
        self.unproven = []

    def mark_inexact(self, reasons: list[str]) -> None:
        if reasons:
            log.warning(f"This resume is not exact: {'; '.join(reasons)}.")
        self.inexact_reasons += [reason for reason in reasons if reason not in self.inexact_reasons]

    @store.retrying
    def save(self, *, with_buffer: bool, with_statistics: bool) -> None:
        model, step = self.model, self.model.num_timesteps
        facts = {
            "conditions": self.conditions,
            "inexact_reasons": self.reasons_so_far,
            "head_start": asdict(self.head_start),
            "twin": self.twin and self.twin.model_dump(),
            "extended_from": self.extended_from,
        }
        with store.committing(self.folder.checkpoint(step), step=step, **facts) as staging:
            history = self.history.state_dict()
            with preserving_generators(model):
                learner = self.learner.state_dict(with_statistics=with_statistics)
                learner["unsaved"] += self.buffer.save(staging) if self.buffer and with_buffer else []
                envs = self.pool.journal.state_dict()
                # Last, so that the disk syncs the shared files meanwhile.
                write_policy(staging, model, self.settings, with_statistics=with_statistics)
            state = {
                "learner": learner,
                "envs": envs,
                "history": history,
                "metrics": self.pool.metrics and self.pool.metrics.state_dict(),
                "env_of_episodes": self.pool.episodes.envs,
                "stopped_early": self.stopped_early,
                "engine_fallbacks": self.engine_fallbacks,
                "shared_weights": [
                    name for name, each in model.policy.named_parameters() if each.is_shared()
                ],
                "generators": generator_states(model),
            }
            self.state_writer.write(staging, state)
        self.state_writer.mark_committed()
        if self.buffer and with_buffer:
            self.buffer.mark_committed()
        self.pool.journal.remove_other_files()
        self.digests.start_from_checkpoint()
        needs_snapshot = isinstance(envs["whole"], str) and self.settings.env.restore != "reset"
        self._warn_once(learner["unsaved"] + (envs["end"]["unsaved"] if needs_snapshot else []))

    def _warn_once(self, unsaved: list[str]) -> None:
        if unsaved and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{unsaved[0]} cannot be saved, so a resume would not count as exact. "
                "Give the class that holds it state_dict and load_state_dict."
            )
