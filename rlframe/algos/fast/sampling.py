"""A replay buffer's batch as arrays."""

from typing import Any

import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

_BYPASSED = ("sample", "_get_samples", "to_torch")


def sample_arrays(buffer: ReplayBuffer, size: int, normalizer: VecNormalize | None) -> list[Any]:
    """The fields of `buffer.sample`. SB3's plain buffer gives the same rows without a detour by torch."""
    if not _is_plain(buffer):
        batch = buffer.sample(size, env=normalizer)
        fields = (batch.observations, batch.actions, batch.next_observations, batch.dones, batch.rewards)
        return [None if field is None else field.numpy() for field in (*fields, batch.discounts)]
    cells = np.random.randint(0, buffer.size(), size=size) * buffer.n_envs
    cells += np.random.randint(0, buffer.n_envs, size=size)
    observations, actions, following = (
        array.reshape(-1, *array.shape[2:]).take(cells, axis=0)
        for array in (buffer.observations, buffer.actions, buffer.next_observations)
    )
    dones, rewards = buffer.dones.take(cells) * (1 - buffer.timeouts.take(cells)), buffer.rewards.take(cells)
    return [
        buffer._normalize_obs(observations, normalizer),
        actions,
        buffer._normalize_obs(following, normalizer),
        dones[:, None],
        buffer._normalize_reward(rewards[:, None], normalizer),
        None,
    ]


def _is_plain(buffer: ReplayBuffer) -> bool:
    homes = (getattr(getattr(buffer, name), "__globals__", None) for name in _BYPASSED)
    is_patched = any(home is not vars(buffers) for home in homes)
    return type(buffer) is ReplayBuffer and not buffer.optimize_memory_usage and not is_patched
