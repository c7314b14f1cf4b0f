"""The loop that fills a rollout buffer. It follows SB3's `OnPolicyAlgorithm.collect_rollouts`."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv

from rlframe.algos.collecting.choice import is_idle, is_stock
from rlframe.algos.collecting.stepping import ended_envs, reports_an_episode, step_function


def collect_rollout(
    model: Any, env: VecEnv, callback: Any, rollout_buffer: RolloutBuffer, n_rollout_steps: int
) -> bool:
    """Takes the arguments of `collect_rollouts`. Returns False, with nothing done, if SB3's loop must run."""
    buffer, policy, engine, n_envs = rollout_buffer, model.policy, model.fast_engine, env.num_envs
    if not (
        is_idle(callback)
        and type(buffer) in (RolloutBuffer, DictRolloutBuffer)
        and is_stock(buffer, "reset", "add", "compute_returns_and_advantage")
        and is_stock(policy, "__call__", "forward", "predict_values", "obs_to_tensor")
        and n_rollout_steps == buffer.buffer_size
        and model._last_obs is not None
    ):
        return False
    if policy.training or not is_stock(policy, "set_training_mode"):
        policy.set_training_mode(False)
    buffer.reset()
    if model.use_sde:
        policy.reset_noise(n_envs)
    step, space = step_function(env), model.action_space
    is_box = isinstance(space, spaces.Box)
    for row in range(n_rollout_steps):
        if model.use_sde and model.sde_sample_freq > 0 and row % model.sde_sample_freq == 0:
            policy.reset_noise(n_envs)
        actions, values, log_probs = engine.forward(model._last_obs)
        played = actions
        if is_box:
            played = (
                policy.unscale_action(actions)
                if policy.squash_output
                else actions.clip(space.low, space.high)
            )
        new_obs, rewards, dones, infos = step(played)
        model.num_timesteps += n_envs
        ended = ended_envs(dones)
        if ended or reports_an_episode(infos):
            model._update_info_buffer(infos, dones)
        for index in ended:
            last = infos[index].get("terminal_observation")
            if last is not None and infos[index].get("TimeLimit.truncated", False):
                rewards[index] += model.gamma * _value_of(model, last)
        _add(buffer, model._last_obs, actions, rewards, model._last_episode_starts, values, log_probs)
        model._last_obs, model._last_episode_starts = new_obs, dones
    _compute_returns_and_advantage(buffer, engine.predict_values(new_obs), dones)
    return True


def _value_of(model: Any, observation: Any) -> th.Tensor:
    """The value of one observation. It is a tensor, so that arithmetic with it rounds as in SB3."""
    batch = model.policy.obs_to_tensor(observation)[0]
    if isinstance(batch, dict):
        arrays: Any = {key: part.numpy(force=True) for key, part in batch.items()}
    else:
        arrays = batch.numpy(force=True)
    return th.from_numpy(model.fast_engine.predict_values(arrays))[0]


def _add(
    buffer: Any,
    obs: Any,
    actions: np.ndarray,
    rewards: np.ndarray,
    episode_starts: np.ndarray,
    values: np.ndarray,
    log_probs: np.ndarray,
) -> None:
    row, stored = buffer.pos, buffer.observations
    if type(stored) is dict:
        for key, part in stored.items():
            part[row] = obs[key] if obs[key].ndim > 1 else obs[key][:, None]
    else:
        stored[row] = obs if obs.ndim > 1 else obs[:, None]  # a Discrete observation is stored as a column
    buffer.actions[row] = actions.reshape(buffer.n_envs, buffer.action_dim)
    buffer.rewards[row] = rewards
    buffer.episode_starts[row] = episode_starts
    buffer.values[row] = values.ravel()
    buffer.log_probs[row] = log_probs
    buffer.pos = row + 1
    buffer.full = buffer.pos == buffer.buffer_size


def _compute_returns_and_advantage(buffer: RolloutBuffer, last_values: np.ndarray, dones: np.ndarray) -> None:
    """Generalised advantage estimation (Schulman et al., 2016), with SB3's operations in SB3's order.

    Only the recurrence goes step by step. With one env it runs on scalars, which are quicker than arrays.
    """
    next_values = np.vstack([buffer.values[1:], last_values.ravel()])
    next_non_terminal = 1.0 - np.vstack([buffer.episode_starts[1:], dones.astype(np.float32)])
    deltas = buffer.rewards + buffer.gamma * next_values * next_non_terminal - buffer.values
    decays = buffer.gamma * buffer.gae_lambda * next_non_terminal
    backwards = np.s_[::-1, 0] if buffer.n_envs == 1 else np.s_[::-1, :]
    advantage, advantages = 0, []
    for delta, decay in zip(deltas[backwards], decays[backwards], strict=True):
        advantages.append(advantage := delta + decay * advantage)
    buffer.advantages[backwards] = advantages
    buffer.returns = buffer.advantages + buffer.values
