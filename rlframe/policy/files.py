"""A policy on disk, as in best/, final/ and each checkpoint: files that stock SB3 loads."""

import pickle
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from rlframe.algos.build import algorithm_class, ignoring_pace_warnings
from rlframe.config.schema import Settings
from rlframe.errors import UsageError

MODEL, STATISTICS, SPACES = "model.zip", "vecnormalize.pkl", "spaces.pkl"
TOP = "top"  # the run's folder of its k best policies, by step

# Without these, loading would allocate the whole buffer, ask for HER's env, and reseed the generators.
_FOR_PREDICTION: dict[str, Any] = {
    "buffer_size": 1,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": {},
    "seed": None,
}


def write_policy(folder: Path, model: BaseAlgorithm, *, with_statistics: bool = True) -> None:
    env, statistics = model.get_env(), model.get_vec_normalize_env()
    assert env is not None
    model.save(folder / MODEL)
    if statistics is not None and with_statistics:
        statistics.save(str(folder / STATISTICS))
    (folder / SPACES).write_bytes(pickle.dumps((env.unwrapped.observation_space, env.unwrapped.action_space)))


def read_policy(folder: Path, settings: Settings, device: str) -> tuple[BaseAlgorithm, VecNormalize | None]:
    if settings.env.normalize and not (folder / STATISTICS).exists():
        raise UsageError(
            f"{folder} has no {STATISTICS}, without which its policy cannot read observations. "
            "It was saved with callbacks.checkpoint.save_vecnormalize=false; use best or final."
        )
    with ignoring_pace_warnings():
        model = algorithm_class(settings).load(folder / MODEL, device=device, custom_objects=_FOR_PREDICTION)
    return model, pickle.loads((folder / STATISTICS).read_bytes()) if settings.env.normalize else None


def read_raw_spaces(folder: Path) -> tuple[spaces.Space, spaces.Space]:
    """Of observations and actions, beneath the vector wrappers."""
    observation_space, action_space = pickle.loads((folder / SPACES).read_bytes())
    return observation_space, action_space
