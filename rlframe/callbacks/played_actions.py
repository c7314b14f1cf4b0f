"""Storing whole-number actions in the replay buffer as the env received them."""

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from rlframe.algos.base import Algorithm
from rlframe.envs.spaces import env_action_space, is_integer_box, to_env_actions


class PlayedActions(BaseCallback):
    """SB3 calls `on_step` after the env has stepped, and before it stores `buffer_actions`.

    On-policy algorithms keep the action as it was sampled, since its probability enters their loss.
    """

    @staticmethod
    def is_needed(model: Algorithm) -> bool:
        return model.off_policy and is_integer_box(env_action_space(model.action_space))

    def _on_step(self) -> bool:
        actions: Any = self.locals["actions"]
        actions[...] = to_env_actions(actions, self.model.action_space)
        self.locals["buffer_actions"][...] = self.model.policy.scale_action(actions)
        return True
