"""Quicker versions of the bookkeeping in SB3's rollouts. Each has the name of the method it stands in for."""

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.running_mean_std import RunningMeanStd

from rlframe.engine.compiler import Doubles, Matrix, Vector, kernel
from rlframe.engine.ops import f32


def add(
    buffer: RolloutBuffer,
    obs: np.ndarray,
    action: np.ndarray,
    reward: np.ndarray,
    episode_start: np.ndarray,
    value: th.Tensor,
    log_prob: th.Tensor,
) -> None:
    row = buffer.pos
    buffer.observations[row] = obs.reshape(buffer.observations.shape[1:])
    buffer.actions[row] = action.reshape(buffer.n_envs, -1)
    buffer.rewards[row], buffer.episode_starts[row] = reward, episode_start
    buffer.values[row], buffer.log_probs[row] = value.numpy().ravel(), log_prob.numpy()
    buffer.pos += 1
    buffer.full = buffer.full or buffer.pos == buffer.buffer_size


def compute_returns_and_advantage(buffer: RolloutBuffer, last_values: th.Tensor, dones: np.ndarray) -> None:
    """Generalised advantage estimation (Schulman et al., 2016)."""
    arrays = buffer.rewards, buffer.values, buffer.episode_starts, last_values.numpy().ravel(), dones
    rewards, values, starts, following, ends = (np.ascontiguousarray(each, f32) for each in arrays)
    steps = (buffer.buffer_size,)
    if not rewards.shape == values.shape == starts.shape == steps + following.shape == steps + ends.shape:
        return RolloutBuffer.compute_returns_and_advantage(buffer, last_values, dones)
    advantages = np.empty_like(values)
    _advantages(rewards, values, starts, following, ends, buffer.gamma, buffer.gae_lambda, advantages)
    buffer.advantages[:] = advantages
    buffer.returns = buffer.advantages + buffer.values
    return None


@kernel
def _advantages(
    rewards: Matrix, values: Matrix, starts: Matrix, last_values: Vector, dones: Vector,
    gamma: float, gae_lambda: float, out: Matrix,
) -> None:  # fmt: skip
    for env in range(len(last_values)):
        advantage, next_value, goes_on = 0.0, last_values[env], f32(1) - dones[env]
        for step in range(len(rewards) - 1, -1, -1):
            error = rewards[step, env] + gamma * next_value * goes_on - values[step, env]
            out[step, env] = advantage = error + gamma * gae_lambda * goes_on * advantage
            next_value, goes_on = values[step, env], f32(1) - starts[step, env]


def update(statistics: RunningMeanStd, arr: np.ndarray) -> None:
    """For VecNormalize. As in SB3, the mean and the variance become new arrays."""
    mean, var = (
        np.array(statistics.mean, np.float64, order="C"),
        np.array(statistics.var, np.float64, order="C"),
    )
    if not arr.shape[1:] == mean.shape == var.shape:
        return RunningMeanStd.update(statistics, arr)
    _add_to_moments(
        np.ascontiguousarray(arr, np.float64).ravel(), statistics.count, mean.ravel(), var.ravel()
    )
    statistics.mean, statistics.var, statistics.count = mean[()], var[()], statistics.count + len(arr)
    return None


@kernel
def _add_to_moments(batch: Doubles, count: float, means: Doubles, variances: Doubles) -> None:
    size = len(means)
    added = len(batch) // size
    total = count + added
    for feature in range(size):
        mean = squares = 0.0
        for row in range(added):
            mean += batch[row * size + feature]
        mean /= added
        for row in range(added):
            squares += (batch[row * size + feature] - mean) ** 2
        shift = mean - means[feature]
        means[feature] += shift * added / total
        variances[feature] = (
            variances[feature] * count + squares + shift * shift * count * added / total
        ) / total
