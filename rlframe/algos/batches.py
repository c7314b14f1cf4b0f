"""Batches for compiled updates: the same samples as SB3's buffers give, without a detour through torch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from rlframe.algos.collecting.choice import is_stock


def is_basic(buffer: Any) -> bool:
    """Whether `sample_arrays` does all that the buffer's `sample` would."""
    return (
        type(buffer) is ReplayBuffer
        and type(buffer.observations) is np.ndarray
        and not buffer.optimize_memory_usage
        and is_stock(buffer, "sample", "_get_samples", "_normalize_obs", "_normalize_reward", "to_torch")
    )


def sample_arrays(buffer: ReplayBuffer, size: int, normalizer: Any) -> Any:
    cells = np.random.randint(0, buffer.buffer_size if buffer.full else buffer.pos, size)
    if buffer.n_envs > 1:  # with one env, SB3's second draw takes nothing from the generator
        cells = cells * buffer.n_envs + np.random.randint(0, buffer.n_envs, size)
    observations, next_observations, actions = [
        each.reshape(-1, *each.shape[2:]).take(cells, 0)
        for each in (buffer.observations, buffer.next_observations, buffer.actions)
    ]
    column = cells[:, None]
    rewards = buffer.rewards.take(column)
    dones = buffer.dones.take(column) * (1 - buffer.timeouts.take(column))
    if normalizer:
        observations, next_observations = map(normalizer.normalize_obs, (observations, next_observations))
        rewards = normalizer.normalize_reward(rewards).astype(np.float32)
    return ReplayBufferSamples(observations, actions, next_observations, dones, rewards)  # type: ignore[arg-type]


def is_basic_rollout(buffer: Any) -> bool:
    return type(buffer) in (RolloutBuffer, DictRolloutBuffer) and is_stock(buffer, "get", "_get_samples")


def minibatch_arrays(buffer: Any, size: int) -> Iterator[Any]:
    """As `buffer.get(size)`. The whole rollout is shuffled once, in the same way, and then cut."""
    (whole,) = buffer.get(None)
    observations, *others = whole
    is_dict = isinstance(observations, dict)
    parts = {key: each.numpy() for key, each in (observations if is_dict else {None: observations}).items()}
    arrays = [each.numpy() for each in others]
    for start in range(0, len(arrays[0]), size):
        rows = slice(start, start + size)
        cut = {key: each[rows] for key, each in parts.items()} if is_dict else parts[None][rows]
        yield whole._make([cut, *[each[rows] for each in arrays]])


def example_observations(space: spaces.Space, count: int) -> Any:
    """Zeros, as a vector env would give `count` observations."""
    if isinstance(space, spaces.Dict):
        return {key: example_observations(part, count) for key, part in space.items()}
    return np.zeros((count, *(space.shape or ())), space.dtype)


def example_batch(samples: Any, model: Any, size: int, numbers: tuple[int, ...]) -> Any:
    """Zeros in a named tuple of the class `samples`. Each field of single numbers has the shape `numbers`."""
    space = model.action_space
    observations = example_observations(model.observation_space, size)
    actions = np.zeros(
        (size, int(np.prod(space.shape or ()))), space.dtype if model.off_policy else np.float32
    )
    given = {"observations": observations, "next_observations": observations, "actions": actions}
    required = [name for name in samples._fields if name not in samples._field_defaults]
    return samples(*(given.get(name, np.zeros(numbers, np.float32)) for name in required))
