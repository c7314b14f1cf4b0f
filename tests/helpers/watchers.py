"""Callbacks that look at a run as users' callbacks do, and leave what they saw in `SEEN`."""

import copy
import os

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback


def seen():
    """On a library's module, where no checkpoint looks."""
    return vars(os).setdefault("_seen_by_watchers", [])


class Rollouts(BaseCallback):
    """Each finished rollout, with the values that its policy gives to the observations after each step."""

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        following = torch.tensor(buffer.observations + np.array([0, 1, 0], np.float32)).flatten(0, 1)
        with torch.no_grad():
            values = self.model.policy.predict_values(following).numpy().reshape(buffer.rewards.shape)
        seen().append((buffer.observations.copy(), buffer.returns.copy(), values))


class Samples(BaseCallback):
    def _on_step(self):
        return True

    def _on_training_end(self):
        seen().append(self.model.replay_buffer.sample(2000))


class Infos(BaseCallback):
    def _on_step(self):
        seen().extend(copy.deepcopy([info for info in self.locals["infos"] if "episode" in info]))
        return True


class AsksTheMonitor(BaseCallback):
    def _on_step(self):
        return True

    def _on_training_end(self):
        env = self.training_env
        seen().append({name: env.env_method(f"get_{name}") for name in ("episode_rewards", "total_steps")})
        seen().append(env.get_attr("episode_lengths"))
        seen().append([each.get_episode_rewards() for each in env.envs])


class ReachesIn(BaseCallback):
    def _on_step(self):
        self.training_env.envs[-1].unwrapped.length = 5 + self.num_timesteps // 100
        return True


class NoReturn(BaseCallback):
    def _on_step(self):
        pass


def every_hundred(step):
    return step % 100 == 0
