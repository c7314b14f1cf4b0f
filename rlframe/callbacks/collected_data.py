"""SB3 callbacks that correct collected transitions before the model learns from them."""

from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from rlframe.algos.base import Algorithm
from rlframe.buffers.frames import rows_of
from rlframe.buffers.rows import row_arrays
from rlframe.config.schema import Settings
from rlframe.envs.spaces import env_action_space, is_integer_box, to_env_actions
from rlframe.envs.vec_wrappers import vec_wrappers
from rlframe.envs.vector.base import RESET_STEP
from rlframe.errors import UsageError


class PlayedActions(BaseCallback):
    """Stores actions for an integer Box as the env received them, which is after rounding.

    SB3 calls `on_step` after the env has stepped, and before it stores `buffer_actions`. On-policy algorithms
    keep the action as it was sampled, since its probability enters their loss.
    """

    @staticmethod
    def is_needed(model: Algorithm) -> bool:
        return model.off_policy and is_integer_box(env_action_space(model.action_space))

    def _on_step(self) -> bool:
        actions: Any = self.locals["actions"]
        actions[...] = to_env_actions(actions, self.model.action_space)
        self.locals["buffer_actions"][...] = self.model.policy.scale_action(actions)
        return True


_ROLLOUT_ARRAYS = ("observations", "actions", "rewards", "returns", "values", "log_probs", "advantages")


def check_reset_steps_can_be_left_out(settings: Settings, env: VecEnv) -> None:
    if settings.buffer and not settings.buffer.kwargs.get("handle_timeout_termination", True):
        also = " and algo.optimize_memory_usage" * bool(settings.algo.optimize_memory_usage)
        problem = f"a buffer with handle_timeout_termination=false cannot keep those out. Remove that{also}"
    elif any(isinstance(wrapper, VecMonitor) for wrapper in vec_wrappers(env)):
        problem = "VecMonitor would log each as an episode. Take it out of env.vec_wrappers"
    else:
        return
    raise UsageError(
        f"{settings.env.id} spends a step on each reset, and {problem}, or use the autoreset mode SAME_STEP."
    )


class ResetSteps(BaseCallback):
    """Keeps the steps that a vector env spends on its resets out of the training data.

    SB3's buffers have a cell for each env at each step, so no step can be left out. A copy of a random real
    transition takes the cell, which leaves the distribution of the data unchanged. This callback is empty at
    each boundary, so it has no state to save.
    """

    model: Any

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._rows: list[np.ndarray] = []

    def _on_step(self) -> bool:
        infos, row = self.locals["infos"], np.array(self.locals["dones"], bool)
        row[row] = [RESET_STEP in infos[index] for index in row.nonzero()[0]]
        self._rows.append(row)
        return True

    def _on_rollout_end(self) -> None:
        is_reset, self._rows = np.array(self._rows), []
        if is_reset.any():
            model = self.model
            generator = np.random.default_rng([self._seed, model.num_timesteps])
            if model.off_policy:
                replace_in_replay_buffer(model.replay_buffer, is_reset, generator)
            else:
                replace_in_rollout(model.rollout_buffer, is_reset, generator)

    def _on_training_end(self) -> None:
        """Handles a collection that a callback has cut short. SB3 never stored its last step."""
        if self._rows and self.model.off_policy:
            self._rows.pop()
            self._on_rollout_end()


def replace_in_rollout(buffer: Any, is_reset: np.ndarray, generator: np.random.Generator) -> None:
    """Overwrites the reset steps of a rollout with copies of real transitions.

    SB3 has already computed the advantages, in which each reset step counted as an episode of its own.
    """
    sources = ~is_reset
    if hasattr(buffer, "hidden_states_pi"):  # an LSTM has no memory at a copy, as at an episode's start
        sources &= buffer.episode_starts != 0
    if not sources.any():  # with nothing to copy, make the reset steps teach nothing
        buffer.returns[is_reset] = buffer.values[is_reset]
        buffer.advantages[is_reset] = buffer.advantages[~is_reset].mean()
        return
    rows, envs = sources.nonzero()
    chosen = generator.integers(len(rows), size=is_reset.sum())
    for stored in (getattr(buffer, name, {}) for name in (*_ROLLOUT_ARRAYS, "action_masks")):
        for array in stored.values() if isinstance(stored, dict) else [stored]:
            array[is_reset] = array[rows[chosen], envs[chosen]]


def replace_in_replay_buffer(buffer: Any, is_reset: np.ndarray, generator: np.random.Generator) -> None:
    """Overwrites the reset steps with copies of real transitions. `is_reset` covers the newest rows.

    Each copy is stored as an episode of one step, so that n-step returns and HER do not read past it.
    """
    size, is_reset = buffer.buffer_size, is_reset[-buffer.buffer_size :]
    steps, envs = is_reset.nonzero()
    targets = (buffer.pos - len(is_reset) + steps) % size, envs
    taken = np.sort(targets[0] * buffer.n_envs + envs)
    cells = generator.integers(buffer.size() * buffer.n_envs - len(taken), size=len(taken))
    cells += np.searchsorted(taken - np.arange(len(taken)), cells, side="right")  # skips the reset cells
    sources = np.divmod(cells, buffer.n_envs)
    is_terminal = (buffer.dones[sources] != 0) & (buffer.timeouts[sources] == 0)
    arrays = row_arrays(buffer) | ({"infos": buffer.infos} if hasattr(buffer, "infos") else {})
    for name, array in arrays.items():
        if name != "ep_start":
            array[targets] = rows_of(array, sources)
    buffer.dones[targets], buffer.timeouts[targets] = True, ~is_terminal
