"""The vector wrappers that carry out what `spaces` decides. A run has each only if it needs it."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
    VecEnvWrapper,
)

from rlframe.envs.mistakes import refuse_diverged_actions
from rlframe.envs.spaces import check_mask, to_env_actions
from rlframe.envs.vector.base import RESET_STEP


class VecModelSpaces(VecEnvWrapper):
    """Shows the model its own spaces, and gives the env actions in the env's units."""

    def reset(self) -> VecEnvObs:
        return self._in_order(self.venv.reset())

    def step_async(self, actions: np.ndarray) -> None:
        refuse_diverged_actions(actions)  # rounding would hide a NaN
        self.venv.step_async(to_env_actions(actions, self.action_space))

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = self._in_order(info["terminal_observation"])
        return self._in_order(observations), rewards, dones, infos

    def _in_order(self, observations: Any) -> Any:
        if not isinstance(self.observation_space, spaces.Dict):
            return observations
        return {key: observations[key] for key in self.observation_space}


class VecCheckMasks(VecEnvWrapper):
    """Fails when MaskablePPO is given a mask that allows no action."""

    def __init__(self, venv: VecEnv, env_id: str) -> None:
        super().__init__(venv)
        self._env_id = env_id
        # Such a row is still in its terminal state, where no action need be legal.
        self._awaits_reset = np.zeros(self.num_envs, bool)

    def reset(self) -> VecEnvObs:
        self._awaits_reset = np.zeros(self.num_envs, bool)
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        reply = _, _, dones, infos = self.venv.step_wait()
        pool: Any = self.unwrapped
        if hasattr(pool, "description") and pool.description.has_reset_steps:
            self._awaits_reset = dones & [RESET_STEP not in info for info in infos]
        return reply

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        results = self.venv.env_method(method_name, *args, indices=indices, **kwargs)
        if method_name == "action_masks":
            for row, mask in zip(self._get_indices(indices), results, strict=True):
                if not self._awaits_reset[row]:
                    check_mask(mask, self.action_space, f"action_masks() of {self._env_id}")
        return results
