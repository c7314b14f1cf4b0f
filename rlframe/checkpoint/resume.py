"""Resuming: finding the newest good checkpoint, and bringing each part of the run back from it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from rlframe.algos.generators import set_generator_states
from rlframe.buffers.sizing import HeadStart
from rlframe.buffers.storage import Segment
from rlframe.buffers.vec_normalize import estimate_from_buffer
from rlframe.checkpoint import model as model_state
from rlframe.checkpoint.conditions import changes
from rlframe.checkpoint.digests import UNPROVEN_ON_A_GPU
from rlframe.checkpoint.replay_buffer import damaged_segments
from rlframe.checkpoint.run import Run
from rlframe.checkpoint.state_file import SavedState, damaged_blob_files, read_state
from rlframe.envs.restore import EnvRestorer, Restored
from rlframe.envs.seeding import Stream, first_seed
from rlframe.errors import RunError
from rlframe.runs import migrations, store
from rlframe.runs.folder import MODEL, STATISTICS, RunFolder
from rlframe.runs.inputs.recording import current_record
from rlframe.runs.status import Origin, Verified

log = logging.getLogger(__name__)


def newest_good_checkpoint(folder: RunFolder) -> "Checkpoint | None":
    """The newest that is whole; failing that, the newest that lacks only some rows or blobs."""
    problems, salvageable = [], None
    for step in reversed(folder.checkpoint_steps()):
        path = folder.checkpoint(step)
        try:
            checkpoint = Checkpoint(path, store.verify(path), damaged_segments(path, folder.buffer))
        except store.DamagedError as error:
            problems.append(str(error))
            continue
        damaged = [folder.buffer / each.file for each in checkpoint.damaged_rows]
        damaged += damaged_blob_files(path, folder.blobs)
        if not damaged:
            if problems:
                log.warning(f"{problems[0]}. Falling back to the checkpoint at step {step:,}.")
            return checkpoint
        problems.append(f"{damaged[0]} is missing or damaged")
        salvageable = salvageable or checkpoint
    if problems and not salvageable:
        raise RunError(
            f"No checkpoint of this run is usable: {problems[0]}.\n"
            "Restore the folder from a copy, or add restart=true to move it aside and start again."
        )
    return salvageable


@dataclass
class Checkpoint:
    """One on disk, whose own files have been verified."""

    path: Path
    manifest: dict[str, Any]
    damaged_rows: list[Segment]
    keeps_constants: ClassVar[bool] = True
    has_sources: ClassVar[bool] = False

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @property
    def conditions(self) -> dict[str, Any]:
        return dict(self.manifest["conditions"])

    @property
    def head_start(self) -> HeadStart:
        return HeadStart(**self.manifest.get("head_start", {}))

    @cached_property
    def _saved(self) -> SavedState:
        return read_state(self.path, RunFolder(self.path.parents[1]).blobs)

    @property
    def state(self) -> dict[str, Any]:
        return self._saved.state

    def restore(self, run: Run, each_step: Callable[[], None]) -> None:
        """Call once `learn` has set itself up. `each_step` may raise to abandon a long replay."""
        model, state, edits = run.model, self.state, self.edits()
        changed = changes(self.conditions, run.conditions) + edits
        run.inexact_reasons, run.stopped_early = (
            list(self.manifest["inexact_reasons"]),
            state["stopped_early"],
        )
        run.engine_fallbacks = state.get("engine_fallbacks", {})
        run.twin = Origin(**twin) if (twin := self.manifest.get("twin")) else None
        run.extended_from = self.manifest.get("extended_from", [])
        run.state_writer.resume(self._saved)
        restorer = env_restorer(run, each_step)
        envs = self.restore_envs(run, restorer, has_changed=bool(changed))
        # After an edit, what the user's new code sets at the start counts, unless training had changed it.
        keeps_constants = self.keeps_constants and not edits
        problems = run.learner.load_state_dict(
            state["learner"], lambda part, key, is_change: is_change or keeps_constants
        )
        model_state.load_parameters(model, store.read_bytes(self.path / MODEL))
        for name, parameter in model.policy.named_parameters():
            if name in state.get("shared_weights", ()):  # which keeps the fast engine out, as it did before
                parameter.share_memory_()
        model_state.set_elapsed(model, run.history.seconds)
        run.history.restore_pending_scalars()
        run.pool.episodes.restore(state.get("env_of_episodes", ()), run.history.episodes())
        problems = self._restore_buffer(run) + envs.problems + problems
        lacks_statistics = (
            model.get_vec_normalize_env() is not None and STATISTICS not in self.manifest["files"]
        )
        if lacks_statistics:
            problems.append(_estimate_statistics(run))
        set_generator_states(model, state["generators"])  # last, since restoring the rest draws from them
        if envs.method == "reset" or lacks_statistics:
            if run.buffer:
                run.buffer.truncate_open_episodes()
            seed = first_seed(run.settings.seed, Stream.RESTART, self.step)
            restorer.start_new_episodes(lambda: model_state.start_new_episodes(model, seed))
        run.verified = Verified(envs_by=envs.method, env_transitions=envs.transitions)
        unproven = [envs.unproven] if envs.unproven else []
        if problems + changed:
            return run.mark_inexact(problems + changed + unproven)
        run.digests.expect(run.verified)
        run.unproven = unproven + [UNPROVEN_ON_A_GPU] * (run.conditions["device"] != "cpu")
        return None

    def edits(self) -> list[str]:
        """How the run's code and data have changed since this checkpoint, as any_code=true allows."""
        return [edit.reason for edit in current_record().edits_since(self.step)]

    def restore_envs(self, run: Run, restorer: EnvRestorer, *, has_changed: bool) -> Restored:
        saved, workers = self.state["envs"], run.pool.workers
        if run.pool.metrics:
            run.pool.metrics.load_state_dict(self.state.get("metrics"))
        if isinstance(saved, migrations.OldEnvs):
            return restorer.restore_by_call(*saved.call)
        end = saved["end"]
        is_regrouped = end["shares_state"] and max(end["workers"], 1) != max(workers, 1)
        is_moved = end["workers"] != workers and (end["draws"] or is_regrouped)
        restored = restorer.restore(
            saved, RunFolder(self.path.parents[1]).journal, has_changed=has_changed or is_moved
        )
        if is_moved:
            what = (
                "draws from the global generators"
                if end["draws"]
                else "keeps state on a class or in a module"
            )
            restored.problems.insert(
                0,
                f"env.workers changed from {end['workers']} to {workers}, and the env {what}, "
                "which each process has its own of",
            )
        return restored

    def _restore_buffer(self, run: Run) -> list[str]:
        model = run.model
        if run.buffer is None or not (problem := self._load_buffer(run)):
            return []
        assert isinstance(model, OffPolicyAlgorithm) and model.replay_buffer is not None
        missing = (run.settings.algo.learning_starts or 0) - model.replay_buffer.size() * model.n_envs
        if missing <= 0:
            return [problem]
        model.learning_starts = self.step + missing
        return [f"{problem}, so the run warms up again"]

    def _load_buffer(self, run: Run) -> str | None:
        assert run.buffer is not None
        return run.buffer.load(self.path, self.damaged_rows)


def env_restorer(run: Run, each_step: Callable[[], None]) -> EnvRestorer:
    env_id, mode = run.pool.recipe.spec.id, run.settings.env.restore
    return EnvRestorer(run.pool.journal, env_id, mode, run.folder.journal, each_step)


def _estimate_statistics(run: Run) -> str:
    normalizer, buffer = run.model.get_vec_normalize_env(), getattr(run.model, "replay_buffer", None)
    if normalizer is None or buffer is None or not buffer.size():
        return "the normalisation statistics were not saved, and start again"
    estimate_from_buffer(normalizer, buffer)
    return "the normalisation statistics were not saved, and are estimated from the replay buffer"
