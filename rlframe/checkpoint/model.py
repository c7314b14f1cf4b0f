"""Reading and setting the private state of an SB3 model: weights, counters and open episodes."""

import inspect
import io
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr

from rlframe.envs.journal import digest
from rlframe.errors import RunError
from rlframe.snapshot.contents import CONTENT, tensor_memory

# These follow settings outside `algo`, or where the run began.
_OF_THIS_RUN = {"seed", "buffer_size", "learning_starts", "_total_timesteps", "_num_timesteps_at_start"}
_OF_OPEN_EPISODES = {"_last_obs", "_last_original_obs", "_last_episode_starts", "_last_lstm_states"}


def carried_attributes(
    model: BaseAlgorithm, *, hyperparameters: bool, episodes: bool, noise: bool
) -> Callable[[str], bool]:
    """Which of another run's attributes to take. Its counters always; the flags say what else is valid."""
    arguments = {name for cls in type(model).__mro__ for name in inspect.signature(cls.__init__).parameters}  # type: ignore[misc]
    set_by_constructor = {name for name, value in vars(model).items() if not _is_blank(value)} | arguments

    def carries(name: str) -> bool:
        if name in _OF_OPEN_EPISODES or name == "action_noise":
            return noise if name == "action_noise" else episodes
        return name not in _OF_THIS_RUN and (hyperparameters or name not in set_by_constructor)

    return carries


def count_from_here(model: BaseAlgorithm) -> None:
    model._num_timesteps_at_start = model.num_timesteps
    update_progress(model)


def update_progress(model: BaseAlgorithm) -> None:
    model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)


def _is_blank(value: Any) -> bool:
    """What a constructor sets to zero or empty is a count or a record, and not derived from a setting."""
    return type(value) in (int, float, list, dict, set, deque) and not value


def load_parameters(model: BaseAlgorithm, zipped: bytes) -> None:
    """In place. SB3's `load` would reseed the generators, and `set_parameters` omits `log_ent_coef`."""
    # Loaded onto a GPU, the count of Adam's steps would stay there, and each update would wait for it.
    _, parameters, variables = load_from_zip_file(io.BytesIO(zipped), load_data=False, device="cpu")
    parts = [recursive_getattr(model, name) for name in parameters]
    groups = {part: part.param_groups for part in parts if isinstance(part, torch.optim.Optimizer)}
    model.set_parameters(parameters)
    for optimizer, own in groups.items():  # torch makes new groups, and a callback may hold the old
        for group, loaded in zip(own, optimizer.param_groups, strict=True):
            group.update(loaded, params=group["params"])
        optimizer.param_groups = own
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


def digest_of_learning(model: BaseAlgorithm) -> str:
    """Of the weights, and of the observations, which move even while the weights wait for an update."""
    weights = [tensor_memory(parameter).get(CONTENT) for parameter in model.policy.parameters()]
    return f"{digest([[block.digest() for block in weights if block], model._last_obs]):016x}"


def update_count(model: BaseAlgorithm) -> int:
    return model._n_updates


def recent_returns(model: BaseAlgorithm) -> list[float]:
    return [float(episode["r"]) for episode in model.ep_info_buffer or ()]


def refuse_if_diverged(model: BaseAlgorithm) -> None:
    step, observations = model.num_timesteps, model._last_obs
    for part in observations.values() if isinstance(observations, dict) else [observations]:
        if part is not None and np.isnan(part).any():
            raise RunError(f"The env gave an observation with NaN by step {step:,}.")
    # The sum is far quicker, and could only overflow.
    if not all(
        math.isfinite(each.detach().sum()) or each.isfinite().all() for each in model.policy.parameters()
    ):
        if value := _first_bad_observation(model):
            raise RunError(
                f"The env gave an observation with {value}, which had ruined the weights by step {step:,}. "
                "Observations must be finite, and so must the last one of an episode."
            )
        raise RunError(
            f"Training diverged by step {step:,}: the weights hold NaN or infinity. "
            "A lower algo.learning_rate or env.normalize=true often helps."
        )


def _first_bad_observation(model: BaseAlgorithm) -> str | None:
    """One in the buffer that is not finite, unless the policy's own actions were not."""
    buffer = getattr(model, "replay_buffer", None) or getattr(model, "rollout_buffer", None)
    if not hasattr(buffer, "actions") or not np.isfinite(buffer.actions).all():  # type: ignore[union-attr]
        return None
    for stored in (getattr(buffer, name, None) for name in ("observations", "next_observations")):
        for part in stored.values() if isinstance(stored, dict) else [stored]:
            if isinstance(part, np.ndarray) and part.dtype.kind == "f" and not np.isfinite(part).all():
                return "NaN" if np.isnan(part).any() else "infinity"
    return None
