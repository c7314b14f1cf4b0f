"""Carrying on from another run's checkpoint under new settings: all of its state but the buffer."""

import logging
import pickle
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from rlframe.algos.generators import seed_generators, set_generator_states
from rlframe.buffers.vec_normalize import adopt_statistics, estimate_from_buffer, read_statistics
from rlframe.checkpoint import model as model_state
from rlframe.checkpoint.attributes import callback_attributes
from rlframe.checkpoint.checkpoint import STATE, LiveRun
from rlframe.checkpoint.envs import load_envs
from rlframe.config.schema import Settings
from rlframe.envs.seeding import Stream, first_seed
from rlframe.errors import UsageError
from rlframe.policy.files import MODEL, STATISTICS
from rlframe.policy.model_zip import read_spaces
from rlframe.warmstart.init_from import SavedWeights
from rlframe.warmstart.source_run import SourceRun

log = logging.getLogger(__name__)


def has_same_envs(old: Settings, new: Settings) -> bool:
    envs = [each.env.model_dump(exclude={"workers", "eval_kwargs"}) for each in (old, new)]
    return envs[0] == envs[1] and old.seed == new.seed


def check_settings(old: Settings, new: Settings) -> None:
    if old.algo.target != new.algo.target:
        raise UsageError(
            f"it is a run of {old.algo.target}, and this one of {new.algo.target}. Set algo={old.algo.name}; "
            "a run's other settings are not inherited either. To take only its transitions or only its "
            "weights, use buffer.prefill or init_from."
        )
    was, now = (each.env.normalize and each.env.norm_obs for each in (old, new))
    if was != now:
        fix = "env.normalize=true env.norm_obs=true" if was else "env.normalize=false, or env.norm_obs=false"
        raise UsageError(f"its policy reads {'normalised' if was else 'raw'} observations. Set {fix}.")


class Continuation:
    def __init__(self, source: SourceRun, model: BaseAlgorithm) -> None:
        self._source = source
        self._weights = SavedWeights(source.checkpoint / MODEL, model)
        if (actions := read_spaces(source.checkpoint / MODEL)[1]) != model.action_space:
            raise UsageError(
                f"its actions are {actions}, and this run's are {model.action_space}. "
                "Give the env that it was trained in, or take only its weights with init_from."
            )
        self._statistics = None
        files = [source.checkpoint / STATISTICS]
        if source.folder.final.is_dir() and source.step == source.folder.checkpoint_steps()[-1]:
            files.append(source.folder.final / STATISTICS)  # saved even where checkpoints leave them out
        file = next((file for file in files if file.exists()), None)
        if file and (normalizer := model.get_vec_normalize_env()) is not None:
            self._statistics = read_statistics(file, normalizer)

    def restore(self, run: LiveRun) -> None:
        """Call once `learn` has set itself up and the buffer is filled."""
        model, old, new = run.model, self._source.settings, run.settings
        state = pickle.loads((self._source.checkpoint / STATE).read_bytes())
        self._weights.load_networks()
        if afresh := self._weights.load_optimizers():
            log.info(f"Note: the optimiser has changed, so {' and '.join(afresh)} start without moments.")
        same_callbacks = old.callbacks.own == new.callbacks.own
        if same_callbacks:
            callback_attributes(run.callbacks, model).load(state["callbacks"])
        elif old.callbacks.own.keys() & new.callbacks.own.keys():
            log.info("Note: your callbacks have changed, so all of them start afresh.")

        mid_episode = self._restore_envs(run, state)
        model_state.carry_attributes(
            model,
            state["model"],
            hyperparameters=(old.algo, old.env.n) == (new.algo, new.env.n) and same_callbacks,
            episodes=mid_episode,
            noise=mid_episode and old.algo.action_noise == new.algo.action_noise,
        )
        if mid_episode:
            set_generator_states(model, state["generators"])
            return
        self._restore_statistics(run)
        if run.buffer:
            run.buffer.truncate_open_episodes()
        seed = first_seed(new.seed, Stream.RESTART, self._source.step)
        seed_generators(model, seed)
        model_state.start_new_episodes(model, seed)

    def _restore_envs(self, run: LiveRun, state: dict[str, Any]) -> bool:
        source, normalizer = self._source, run.model.get_vec_normalize_env()
        lacks_statistics = normalizer is not None and not (source.checkpoint / STATISTICS).exists()
        # A callback that stops a run does so after the envs have stepped and before the model has seen it.
        if not has_same_envs(source.settings, run.settings) or lacks_statistics or state["stopped_early"]:
            log.info("The envs start new episodes.")
            return False
        gamma = normalizer.gamma if normalizer else None  # which follows algo.gamma
        mid_episode, problem = load_envs(run.model, run.pool, state["envs"])
        if normalizer and gamma is not None:
            normalizer.gamma = gamma
        if problem:
            log.warning(f"continue_from: {problem}.")
        return mid_episode

    def _restore_statistics(self, run: LiveRun) -> None:
        normalizer, buffer = run.model.get_vec_normalize_env(), getattr(run.model, "replay_buffer", None)
        if normalizer is None:
            return
        if self._statistics is not None:
            adopt_statistics(normalizer, self._statistics)
        elif buffer is not None and buffer.size():
            estimate_from_buffer(normalizer, buffer)
            log.warning(
                "continue_from has no normalisation statistics, so they are estimated from the buffer."
            )
        else:
            log.warning("continue_from has no normalisation statistics, so they start again.")
