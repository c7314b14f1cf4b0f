"""A checkpoint: the whole state of a run at one boundary."""

import logging
import pickle
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from rlframe.algos.generators import generator_states, preserving_generators, set_generator_states
from rlframe.buffers.sizing import HeadStart
from rlframe.buffers.storage import Segment
from rlframe.buffers.vec_normalize import estimate_from_buffer
from rlframe.checkpoint import model as model_state
from rlframe.checkpoint.attributes import callback_attributes
from rlframe.checkpoint.envs import load_envs, save_envs
from rlframe.checkpoint.replay_buffer import BufferState, damaged_segments
from rlframe.config.schema import Settings
from rlframe.envs.pool import EnvPool
from rlframe.envs.seeding import Stream, first_seed
from rlframe.errors import RunError
from rlframe.loggers.history import History
from rlframe.policy.files import MODEL, STATISTICS, write_policy
from rlframe.runs import store
from rlframe.runs.folder import RunFolder

log = logging.getLogger(__name__)

STATE = "state.pkl"


@dataclass
class Checkpoint:
    """One on disk, whose own files have been verified."""

    path: Path
    manifest: dict[str, Any]
    damaged_rows: list[Segment]

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @cached_property
    def state(self) -> dict[str, Any]:
        return dict(pickle.loads((self.path / STATE).read_bytes()))


def head_start_of(manifest: dict[str, Any]) -> HeadStart:
    return HeadStart(**manifest.get("head_start", {}))


def newest_good_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """The newest that is whole; failing that, the newest that lacks only some rows of the buffer."""
    problems, salvageable = [], None
    for step in reversed(folder.checkpoint_steps()):
        path = folder.checkpoint(step)
        try:
            checkpoint = Checkpoint(path, store.verify(path), damaged_segments(path, folder.buffer))
        except store.DamagedError as error:
            problems.append(str(error))
            continue
        if not checkpoint.damaged_rows:
            if problems:
                log.warning(f"{problems[0]}. Falling back to the checkpoint at step {step:,}.")
            return checkpoint
        problems.append(f"{folder.buffer / checkpoint.damaged_rows[0].file} is missing or damaged")
        salvageable = salvageable or checkpoint
    if problems and not salvageable:
        raise RunError(
            f"No checkpoint of this run is usable: {problems[0]}.\n"
            "Restore the folder from a copy, or add restart=true to move it aside and start again."
        )
    return salvageable


@dataclass
class LiveRun:
    """Everything in memory that a checkpoint holds."""

    folder: RunFolder
    settings: Settings
    model: BaseAlgorithm
    pool: EnvPool
    callbacks: dict[str, BaseCallback]
    history: History
    conditions: dict[str, Any]
    """What the arithmetic depends on besides the settings: versions, hardware, threads, the user's code."""
    inexact_reasons: list[str] = field(default_factory=list)
    stopped_early: str | None = None
    head_start: HeadStart = field(default_factory=HeadStart)

    def __post_init__(self) -> None:
        model = self.model
        self.buffer = (
            BufferState(model, self.folder.buffer) if isinstance(model, OffPolicyAlgorithm) else None
        )

    def save(self, *, with_buffer: bool, with_statistics: bool) -> None:
        model, step = self.model, self.model.num_timesteps
        facts = {
            "conditions": self.conditions,
            "inexact_reasons": self.inexact_reasons,
            "head_start": asdict(self.head_start),
        }
        with store.committing(self.folder.checkpoint(step), step=step, **facts) as staging:
            with preserving_generators(model):
                write_policy(staging, model, with_statistics=with_statistics)
                if self.buffer and with_buffer:
                    self.buffer.save(staging)
                state = {
                    "model": model_state.save_attributes(model),
                    "envs": save_envs(model, self.pool, with_statistics=with_statistics),
                    "callbacks": callback_attributes(self.callbacks, model).save(),
                    "history": self.history.state_dict(),
                    "stopped_early": self.stopped_early,
                }
            (staging / STATE).write_bytes(pickle.dumps(state | {"generators": generator_states(model)}))

    def restore(self, checkpoint: Checkpoint) -> list[str]:
        """Call once `learn` has set itself up. Returns the ways in which the state is not as it was."""
        model, state = self.model, checkpoint.state
        self.inexact_reasons = list(checkpoint.manifest["inexact_reasons"])
        self.stopped_early = state["stopped_early"]
        model_state.load_parameters(model, checkpoint.path / MODEL)
        model_state.load_attributes(model, state["model"])
        model_state.set_elapsed(model, self.history.seconds)
        self.history.restore_pending_scalars()
        callback_attributes(self.callbacks, model).load(state["callbacks"])

        buffer_problem = self._restore_buffer(checkpoint)
        mid_episode, env_problem = load_envs(model, self.pool, state["envs"])
        statistics_problem = None
        if self.settings.env.normalize and not (checkpoint.path / STATISTICS).exists():
            mid_episode, statistics_problem = False, self._estimate_statistics()
        set_generator_states(model, state["generators"])  # last, since restoring the rest draws from them
        if not mid_episode:
            if self.buffer:
                self.buffer.truncate_open_episodes()
            model_state.start_new_episodes(
                model, first_seed(self.settings.seed, Stream.RESTART, checkpoint.step)
            )
        return [problem for problem in (buffer_problem, env_problem, statistics_problem) if problem]

    def _estimate_statistics(self) -> str:
        normalizer, buffer = self.model.get_vec_normalize_env(), getattr(self.model, "replay_buffer", None)
        if normalizer is None or buffer is None or not buffer.size():
            return "the normalisation statistics were not saved, and start again"
        estimate_from_buffer(normalizer, buffer)
        return "the normalisation statistics were not saved, and are estimated from the replay buffer"

    def _restore_buffer(self, checkpoint: Checkpoint) -> str | None:
        model = self.model
        if self.buffer is None or not (problem := self.buffer.load(checkpoint.path, checkpoint.damaged_rows)):
            return None
        assert isinstance(model, OffPolicyAlgorithm) and model.replay_buffer is not None
        missing = (self.settings.algo.learning_starts or 0) - model.replay_buffer.size() * model.n_envs
        if missing <= 0:
            return problem
        model.learning_starts = checkpoint.step + missing
        return f"{problem}, so the run warms up again"
