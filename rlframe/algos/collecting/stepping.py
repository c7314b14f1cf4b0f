"""Stepping the envs for both loops, with a quicker way through a stock VecNormalize."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from rlframe.algos.collecting.choice import is_stock

Step = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]

_OF_NORMALIZER = (
    "step",
    "step_wait",
    "normalize_obs",
    "_normalize_obs",
    "normalize_reward",
    "_update_reward",
)


def ended_envs(dones: np.ndarray) -> list[int]:
    """The indices of the envs whose episodes have ended. On few numbers, lists are quicker than NumPy."""
    flags = np.asarray(dones).tolist()
    return [index for index, done in enumerate(flags) if done] if any(flags) else []


def reports_an_episode(infos: list[dict[str, Any]]) -> bool:
    """A wrapper may report an episode in a step that ends none."""
    for info in infos:  # noqa: SIM110, since a generator would double the cost
        if "episode" in info:
            return True
    return False


def step_function(env: VecEnv) -> Callable[[np.ndarray], Step]:
    """`env.step`, or a quicker function with the same results."""
    is_plain = (
        type(env) is VecNormalize
        and is_stock(env, *_OF_NORMALIZER)
        and all(type(each) is RunningMeanStd and is_stock(each, "update") for each in _statistics_of(env))
    )
    return partial(_step_normalized, env) if is_plain else env.step


def _statistics_of(env: VecNormalize) -> list[Any]:
    of_observations = vars(env).get("obs_rms", {})  # there are none without `norm_obs`
    return [env.ret_rms, *(of_observations.values() if type(of_observations) is dict else [of_observations])]


def _step_normalized(env: Any, actions: np.ndarray) -> Step:
    """VecNormalize's `step`, without its copies and the overhead of `np.mean`, `np.var` and `np.clip`."""
    env.step_async(actions)
    obs, rewards, dones, infos = env.venv.step_wait()
    env.old_obs, env.old_reward = obs, rewards
    if env.norm_obs and type(obs) is np.ndarray:
        if env.training:
            _update(env.obs_rms, obs)
        obs = _scaled(obs - env.obs_rms.mean, env.obs_rms, env.epsilon, env.clip_obs).astype(np.float32)
    else:
        if env.training and env.norm_obs:
            for key, statistics in env.obs_rms.items():
                _update(statistics, obs[key])
        obs = env.normalize_obs(obs)
    if env.training:
        env.returns = env.returns * env.gamma + rewards
        _update(env.ret_rms, env.returns)
    if env.norm_reward:
        rewards = _scaled(rewards, env.ret_rms, env.epsilon, env.clip_reward)
    for index in ended_envs(dones):
        if "terminal_observation" in infos[index]:
            infos[index]["terminal_observation"] = env.normalize_obs(infos[index]["terminal_observation"])
    env.returns[dones] = 0
    return obs, rewards.astype(np.float32), dones, infos


def _scaled(values: np.ndarray, statistics: RunningMeanStd, epsilon: float, limit: float) -> np.ndarray:
    return (values / np.sqrt(statistics.var + epsilon)).clip(-limit, limit)


def _update(statistics: RunningMeanStd, batch: np.ndarray) -> None:
    if batch.dtype.char not in "fd":  # NumPy sums other types in a wider one
        return statistics.update(batch)
    count = len(batch)
    mean = np.add.reduce(batch) / count
    deviations = batch - mean
    return statistics.update_from_moments(mean, np.add.reduce(deviations * deviations) / count, count)
