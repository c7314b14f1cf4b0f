"""The model's state: weights and optimisers in SB3's own zip, and its other attributes beside it."""

import inspect
import time
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr

from rlframe.checkpoint.attributes import Attributes
from rlframe.errors import RunError

_REBUILT = {"observation_space", "action_space", "policy_class", "policy_kwargs", "start_time"}
_REBUILT |= {"replay_buffer_class", "replay_buffer_kwargs", "rollout_buffer_class", "_stats_window_size"}

# These follow settings outside `algo`, or where the run began.
_OF_THIS_RUN = {"seed", "buffer_size", "learning_starts", "_total_timesteps", "_num_timesteps_at_start"}
_OF_OPEN_EPISODES = {"_last_obs", "_last_original_obs", "_last_episode_starts", "_last_lstm_states"}


def save_attributes(model: BaseAlgorithm) -> bytes:
    """All of them rather than a list, which covers a subclass's counters and a callback's edits."""
    return _attributes(model).save()


def load_attributes(model: BaseAlgorithm, saved: bytes) -> None:
    _attributes(model).load(saved)
    for name in ("ep_info_buffer", "ep_success_buffer"):
        setattr(model, name, deque(getattr(model, name), maxlen=model._stats_window_size))


def carry_attributes(
    model: BaseAlgorithm, saved: bytes, *, hyperparameters: bool, episodes: bool, noise: bool
) -> None:
    """From another run. Its counters always come along; the flags say what else is still valid."""
    arguments = {name for cls in type(model).__mro__ for name in inspect.signature(cls.__init__).parameters}  # type: ignore[misc]

    def carries(name: str) -> bool:
        if name in _OF_OPEN_EPISODES or name == "action_noise":
            return noise if name == "action_noise" else episodes
        is_counter = name not in arguments and _is_blank(vars(model).get(name, 0))
        return name not in _OF_THIS_RUN and (hyperparameters or is_counter)

    attributes = _attributes(model)
    entries = {name: entry for name, entry in attributes.loads(saved)["model"].items() if carries(name)}
    load_attributes(model, attributes.dumps({"model": entries}))
    model._num_timesteps_at_start = model.num_timesteps
    model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)


def _is_blank(value: Any) -> bool:
    """What a constructor sets to zero or empty is a count or a record, and not derived from a setting."""
    return type(value) in (int, float, list, dict, set, deque) and not value


def load_parameters(model: BaseAlgorithm, zip_file: Path) -> None:
    """In place. SB3's `load` would reseed the generators, and `set_parameters` omits `log_ent_coef`."""
    _, parameters, variables = load_from_zip_file(zip_file, load_data=False, device=model.device)
    model.set_parameters(parameters)
    for name, saved in (variables or {}).items():
        if saved is not None:
            with torch.no_grad():
                recursive_getattr(model, name).copy_(saved)


def start_new_episodes(model: BaseAlgorithm, seed: int) -> None:
    env, normalizer = model.get_env(), model.get_vec_normalize_env()
    assert env is not None
    env.seed(seed)
    model._last_obs = env.reset()  # type: ignore[assignment]
    model._last_episode_starts = np.ones(env.num_envs, dtype=bool)
    if normalizer is not None:
        model._last_original_obs = normalizer.get_original_obs()
    if model.action_noise is not None:
        model.action_noise.reset()


def renormalize_last_observation(model: BaseAlgorithm) -> None:
    """`learn` has reset the envs already, under the statistics as they were then."""
    if (normalizer := model.get_vec_normalize_env()) is not None:
        model._last_obs = normalizer.normalize_obs(normalizer.get_original_obs())


def set_elapsed(model: BaseAlgorithm, seconds: float) -> None:
    model.start_time = time.time_ns() - int(seconds * 1e9)


def update_count(model: BaseAlgorithm) -> int:
    return model._n_updates


def recent_returns(model: BaseAlgorithm) -> list[float]:
    return [float(episode["r"]) for episode in model.ep_info_buffer or ()]


def refuse_if_diverged(model: BaseAlgorithm) -> None:
    step, observations = model.num_timesteps, model._last_obs
    for part in observations.values() if isinstance(observations, dict) else [observations]:
        if part is not None and np.isnan(part).any():
            raise RunError(f"The env gave an observation with NaN by step {step:,}.")
    if not all(parameter.isfinite().all() for parameter in model.policy.parameters()):
        raise RunError(
            f"Training diverged by step {step:,}: the weights hold NaN or infinity. "
            "A lower algo.learning_rate or env.normalize=true often helps."
        )


def _attributes(model: BaseAlgorithm) -> Attributes:
    in_zip = {name.partition(".")[0] for names in model._get_torch_save_params() for name in names}
    unsaved = set(model._excluded_save_params()) - {"_last_lstm_states"}
    return Attributes({"model": model}, model, skip=_REBUILT | in_zip | unsaved)
