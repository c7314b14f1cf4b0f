"""Batches with more than SB3's fields: the weights of prioritised replay, and the next action masks.

SB3's buffers do not say which transitions they have drawn. So rlframe chooses those itself, and reads them
from the buffer's arrays as SB3 would.
"""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from rlframe.algos.collecting.choice import is_stock
from rlframe.algos.patches import is_library_code, never_calls
from rlframe.errors import UsageError


class ReplayBatch(NamedTuple):
    """The fields of SB3's `ReplayBufferSamples`, and two more."""

    observations: Any
    actions: th.Tensor
    next_observations: Any
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor | None = None
    weights: th.Tensor | None = None
    """A column of importance weights, with prioritised replay."""
    next_action_masks: th.Tensor | None = None
    """Which actions are legal at `next_observations`, if the model uses action masks."""


def is_prioritized(batch: Any) -> bool:
    return getattr(batch, "weights", None) is not None


def refuse_other_sampling(model: Any) -> None:
    """Refuses a model whose own way of sampling would bypass its priorities or its action masks."""
    buffer = model.replay_buffer
    if type(buffer) not in (ReplayBuffer, NStepReplayBuffer, DictReplayBuffer):
        cause, fix = f"{type(buffer).__name__} draws its own batches", "Use the default buffer class"
    elif not is_stock(buffer, "sample", "_get_samples"):
        cause, fix = "the buffer's sampling is patched", "Remove the patch"
    elif reason := model.why_sb3_trains() or _own_train(model):
        cause, fix = reason, "Derive the class from rlframe.algos and override a loss or gradient_step"
    else:
        return
    if model._priorities:
        raise UsageError(f"buffer.prioritized cannot apply: {cause}. {fix}, or set buffer.prioritized=false.")
    raise UsageError(
        f"The env's action_masks() cannot reach the targets: {cause}. {fix}, or ignore the masks with "
        "algo.action_masks=false."
    )


def _own_train(model: Any) -> str | None:
    """An override of `train` may wrap rlframe's. One that samples the buffer without doing so replaces it."""
    methods = [vars(base)["train"] for base in type(model).__mro__ if "train" in vars(base)]
    names = [
        each.__code__.co_names for each in methods if not is_library_code(each) and hasattr(each, "__code__")
    ]
    if never_calls(model, "train") or any("sample" in each and "super" not in each for each in names):
        return f"{type(model).__name__}.train draws its own batches"
    return None


def uniform_cells(buffer: ReplayBuffer, count: int) -> np.ndarray:
    """Draws the transitions that SB3's `sample` would, each as `row * n_envs + env`."""
    if buffer.optimize_memory_usage and buffer.full:  # the observation at `pos` has been overwritten
        rows = (np.random.randint(1, buffer.buffer_size, count) + buffer.pos) % buffer.buffer_size
    else:
        rows = np.random.randint(0, buffer.size(), count)
    return rows * buffer.n_envs + np.random.randint(0, buffer.n_envs, count)


def batch_at(buffer: Any, cells: np.ndarray, normalizer: Any, weights: Any = None) -> ReplayBatch:
    """These transitions as arrays. With n-step returns, each goes on down its env's column."""
    rows, envs = np.divmod(cells, buffer.n_envs)
    discounts: Any = None
    if isinstance(buffer, NStepReplayBuffer):
        last, rewards, discounts = _n_step_returns(buffer, rows, envs, normalizer)
    else:
        last, rewards = rows, buffer._normalize_reward(buffer.rewards[rows, envs][:, None], normalizer)
    if buffer.optimize_memory_usage:
        following = _pick(buffer.observations, (last + 1) % buffer.buffer_size, envs)
    else:
        following = _pick(buffer.next_observations, last, envs)
    masks = getattr(buffer, "next_action_masks", None)
    return ReplayBatch(
        observations=buffer._normalize_obs(_pick(buffer.observations, rows, envs), normalizer),
        actions=buffer.actions[rows, envs],
        next_observations=buffer._normalize_obs(following, normalizer),
        dones=(buffer.dones[last, envs] * (1 - buffer.timeouts[last, envs]))[:, None],
        rewards=rewards,
        discounts=discounts,
        weights=weights,
        next_action_masks=None if masks is None else masks[last, envs],
    )


def _n_step_returns(
    buffer: NStepReplayBuffer, rows: np.ndarray, envs: np.ndarray, normalizer: Any
) -> tuple[np.ndarray, Any, Any]:
    """The last row of each return, its discounted rewards, and the discount for what follows it."""
    steps, height = np.arange(buffer.n_steps), buffer.buffer_size
    ahead = (rows[:, None] + steps) % height, envs[:, None]
    stops = (buffer.dones[ahead] + buffer.timeouts[ahead] > 0) | (ahead[0] == (buffer.pos - 1) % height)
    stops[:, -1] = True
    taken = stops.argmax(axis=1)[:, None] + 1
    rewards = buffer._normalize_reward(buffer.rewards[ahead], normalizer)
    returns = (rewards * buffer.gamma ** steps.astype(np.float32) * (steps < taken)).sum(
        axis=1, keepdims=True
    )
    return (rows + taken[:, 0] - 1) % height, returns, buffer.gamma ** taken.astype(np.float32)


def _pick(observations: Any, rows: np.ndarray, envs: np.ndarray) -> Any:
    if isinstance(observations, dict):
        return {key: part[rows, envs] for key, part in observations.items()}
    return observations[rows, envs]


def as_tensors(batch: ReplayBatch, device: th.device) -> ReplayBatch:
    def convert(field: Any) -> Any:
        if isinstance(field, dict):
            return {key: convert(part) for key, part in field.items()}
        return None if field is None else th.as_tensor(field, device=device)

    return ReplayBatch(*map(convert, batch))
