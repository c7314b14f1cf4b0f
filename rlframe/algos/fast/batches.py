"""From observations and replay buffers to the matrices that the networks read."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_flattened_obs_dim

from rlframe.algos.fast.coverage import is_plain
from rlframe.algos.fast.mlp import matrix
from rlframe.engine.compiler import Integers, Matrix, Vector, helper, kernel
from rlframe.engine.simd import call_at


class Features:
    """SB3's preprocessing and flattening. `inputs` has room below `rows` for a critic's actions."""

    def __init__(self, space: spaces.Space, samples: int, more_rows: int = 0) -> None:
        size = get_flattened_obs_dim(space)
        self.inputs = matrix(size + more_rows, samples)
        self.rows, self.actions = self.inputs[:size], self.inputs[size:]
        self.write = _writer(space, self.rows[:, :samples])


def _writer(space: spaces.Space, out: Matrix) -> Callable[[Any], None]:
    samples = out.shape[1]

    def write_parts(observations: dict[str, np.ndarray]) -> None:
        for key, write in parts.items():
            write(observations[key])

    def write_one_hot(observations: np.ndarray) -> None:
        indices = observations.reshape(samples, -1).astype(np.intp)
        if (indices < 0).any() or (indices >= sizes).any():
            raise ValueError(f"An observation lies outside {space}.")
        out[:] = 0
        out[indices + np.cumsum(sizes) - sizes, np.arange(samples)[:, None]] = 1

    def write_numbers(observations: np.ndarray) -> None:
        by_sample[:] = observations.reshape(samples, -1)

    if isinstance(space, spaces.Dict):
        bounds = np.cumsum([get_flattened_obs_dim(part) for part in space.values()])
        parts = dict(zip(space, map(_writer, space.values(), np.split(out, bounds[:-1])), strict=True))
        return write_parts
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.intp)
        return write_one_hot
    by_sample = out.T
    return write_numbers


def as_arrays(observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: part.numpy(force=True) for key, part in observations.items()}
    return observations.numpy(force=True)


class ReplayBatch:
    """The memory into which each update's transitions are sampled.

    `bootstrap` multiplies the next value: it is the discount, or zero at a terminal state.
    """

    def __init__(self, model: Any, size: int) -> None:
        self._model, self.size = model, size
        action_rows = get_action_dim(model.action_space)
        self.current = Features(model.observation_space, size, action_rows)
        self.next = Features(model.observation_space, size, action_rows)
        self.rewards, self.bootstrap = np.zeros((2, size), np.float32)
        self._cells = np.zeros(size, np.int64)
        self._generator: Any = None
        self._actions = self.current.actions[:, :size].T

    def sample(self) -> None:
        model = self._model
        buffer, normalizer = model.replay_buffer, model._vec_normalize_env
        is_direct = is_plain(
            buffer, "sample", "_get_samples", "_normalize_obs", "_normalize_reward", "to_torch"
        )
        if is_direct and type(buffer.observations) is np.ndarray:
            try:
                return self._take(buffer, normalizer)
            except TypeError:  # a callback has put in arrays of another kind, and nothing has been drawn
                pass
        batch = buffer.sample(self.size, env=normalizer)
        if len(batch.rewards) != self.size:
            raise ValueError(
                f"{type(buffer).__name__}.sample gave {len(batch.rewards)} transitions when asked for "
                f"{self.size}. Set engine=sb3, which takes a batch of any size."
            )
        self.current.write(as_arrays(batch.observations))
        self.next.write(as_arrays(batch.next_observations))
        self._actions[:] = as_arrays(batch.actions).reshape(self.size, -1)
        self.rewards[:] = as_arrays(batch.rewards).ravel()
        discounts = model.gamma if batch.discounts is None else as_arrays(batch.discounts).ravel()
        self.bootstrap[:] = (1 - as_arrays(batch.dones).ravel()) * discounts
        return None

    def _take(self, buffer: ReplayBuffer, normalizer: Any) -> None:
        """The rows that SB3 would draw, without a detour by torch."""
        cells, generator = self._cells, np.random.get_bit_generator()  # type: ignore[attr-defined]
        if generator is not self._generator:
            interface, self._generator = generator.ctypes, generator
            self._next_uint32: Any = ctypes.cast(interface.next_uint32, ctypes.c_void_p).value
            self._state = interface.state_address
        _draw(
            self._next_uint32, self._state, buffer.size(), buffer.rewards, buffer.dones, buffer.timeouts,
            self._model.gamma, cells, self.rewards, self.bootstrap,
        )  # fmt: skip
        for features, stored in (self.current, buffer.observations), (self.next, buffer.next_observations):
            observations = stored.reshape(-1, *stored.shape[2:]).take(cells, 0)
            features.write(normalizer.normalize_obs(observations) if normalizer else observations)
        self._actions[:] = buffer.actions.reshape(-1, buffer.action_dim).take(cells, 0)
        if normalizer:
            self.rewards[:] = normalizer.normalize_reward(self.rewards[:, None])[:, 0]


@helper
def _below(limit: int, next_uint32: int, state: int) -> int:
    """One number of `np.random.randint(limit)`, whose call costs more than a batch's draws."""
    mask = limit - 1
    for shift in (1, 2, 4, 8, 16):
        mask |= mask >> shift
    drawn = limit if mask else 0
    while drawn >= limit:
        drawn = call_at(next_uint32, state)
        drawn &= mask
    return drawn


@kernel
def _draw(
    next_uint32: int, state: int, rows: int, rewards: Matrix, dones: Matrix, timeouts: Matrix, gamma: float,
    cells: Integers, drawn_rewards: Vector, bootstrap: Vector,
) -> None:  # fmt: skip
    if rewards.shape != dones.shape or rewards.shape != timeouts.shape:
        raise TypeError("The replay buffer's arrays differ in shape.")
    if not 0 < rows <= len(rewards):
        raise ValueError("The replay buffer is empty, or its position lies outside it.")
    for s in range(len(cells)):
        cells[s] = _below(rows, next_uint32, state)
    for s in range(len(cells)):
        row, env = cells[s], _below(rewards.shape[1], next_uint32, state)
        cells[s] = row * rewards.shape[1] + env
        drawn_rewards[s] = rewards[row, env]
        bootstrap[s] = (1 - dones[row, env] * (1 - timeouts[row, env])) * gamma
