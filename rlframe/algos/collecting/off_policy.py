"""The loop that fills a replay buffer. It follows SB3's `OffPolicyAlgorithm.collect_rollouts`."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from rlframe.algos.collecting.choice import is_idle, is_stock
from rlframe.algos.collecting.stepping import ended_envs, reports_an_episode, step_function

_STEP, _EPISODE = TrainFrequencyUnit.STEP, TrainFrequencyUnit.EPISODE


def collect_transitions(
    model: Any,
    env: VecEnv,
    callback: Any,
    train_freq: TrainFreq,
    replay_buffer: ReplayBuffer,
    action_noise: ActionNoise | None = None,
    learning_starts: int = 0,
    log_interval: int | None = None,
) -> RolloutReturn | None:
    """Takes the arguments of `collect_rollouts`. Returns None, with nothing done, if SB3's loop must run."""
    if not is_idle(callback):
        return None
    (count, unit), n_envs = train_freq, env.num_envs
    if not (count > 0 and (unit is _STEP or (unit is _EPISODE and n_envs == 1))):
        return None  # SB3 has the error messages
    if model.policy.training or not is_stock(model.policy, "set_training_mode"):
        model.policy.set_training_mode(False)
    if model.use_sde:
        model.actor.reset_noise(n_envs)
    step, is_plain = step_function(env), is_plain_buffer(replay_buffer) and not model.uses_action_masks
    steps = episodes = 0
    while (steps if unit is _STEP else episodes) < count:
        if model.use_sde and model.sde_sample_freq > 0 and steps % model.sde_sample_freq == 0:
            model.actor.reset_noise(n_envs)
        actions, buffer_actions = model._sample_action(learning_starts, action_noise, n_envs)
        new_obs, rewards, dones, infos = step(actions)
        model.num_timesteps += n_envs
        steps += 1
        ended = ended_envs(dones)
        if ended or reports_an_episode(infos):
            model._update_info_buffer(infos, dones)
        if is_plain:
            store_transition(model, replay_buffer, buffer_actions, new_obs, rewards, dones, infos, ended)
        else:
            model._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        model._on_step()
        for index in ended:
            episodes += 1
            model._episode_num += 1
            if action_noise is not None:
                action_noise.reset(**({"indices": [index]} if n_envs > 1 else {}))
            if log_interval is not None and model._episode_num % log_interval == 0:
                model.dump_logs()
    return RolloutReturn(steps * n_envs, episodes, True)


def is_plain_buffer(buffer: Any) -> bool:
    """Whether `store_transition` does all that the buffer's `add` would."""
    return (
        type(buffer) in (ReplayBuffer, NStepReplayBuffer)
        and type(buffer.observations) is np.ndarray
        and not buffer.optimize_memory_usage
        and is_stock(buffer, "add")
    )


def store_transition(
    model: Any,
    buffer: ReplayBuffer,
    buffer_action: np.ndarray,
    new_obs: Any,
    reward: np.ndarray,
    dones: np.ndarray,
    infos: list[dict[str, Any]],
    ended: list[int],
) -> None:
    """SB3's `_store_transition` and `ReplayBuffer.add` in one, without their copies."""
    normalizer = model._vec_normalize_env
    if normalizer is None:
        model._last_original_obs, original_obs = model._last_obs, new_obs
    else:
        original_obs, reward = normalizer.get_original_obs(), normalizer.get_original_reward()
    obs, next_obs = model._last_original_obs, original_obs.copy() if ended else original_obs
    for index in ended:  # `new_obs` is already of the next episode
        if (last := infos[index].get("terminal_observation")) is not None:
            next_obs[index] = last
            if normalizer is not None:
                next_obs[index] = normalizer.unnormalize_obs(next_obs[index, :])
    if obs.ndim == 1:  # a Discrete observation is stored as a column
        obs, next_obs = obs[:, None], next_obs[:, None]
    row = buffer.pos
    buffer.observations[row] = obs
    buffer.next_observations[row] = next_obs
    buffer.actions[row] = buffer_action.reshape(buffer.n_envs, buffer.action_dim)
    buffer.rewards[row] = reward
    buffer.dones[row] = dones
    if buffer.handle_timeout_termination:
        timeouts = buffer.timeouts
        for index, info in enumerate(infos):
            timeouts[row, index] = 1.0 if info.get("TimeLimit.truncated") else 0.0
    buffer.pos = row + 1
    if buffer.pos == buffer.buffer_size:
        buffer.full, buffer.pos = True, 0
    model._last_obs = new_obs
    if normalizer is not None:
        model._last_original_obs = original_obs
