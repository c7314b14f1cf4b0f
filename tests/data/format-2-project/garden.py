"""The user's module of the stored runs beside it. They hold its checksum, so never edit it."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback


class Garden(gym.Env):
    """Nothing depends on the actions, so a run meets the same data on any machine."""

    observation_space = gym.spaces.Box(0, 1000, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, path="rain.txt"):
        self.rain = [float(line) for line in Path(path).read_text().split()]
        self.day = self.age = 0

    def observe(self):
        return np.array([self.day, self.np_random.random()], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.day, self.age = self.day + 1, self.age + 1
        return self.observe(), self.rain[self.day % len(self.rain)], False, self.age == 7, {}


class Photos(Garden):
    observation_space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)

    def observe(self):
        photo = np.zeros((36, 36, 1), np.uint8)
        photo[self.day % 36, self.np_random.integers(36)] = 255
        return photo


class Gardener(BaseCallback):
    """Logs the total reward so far, and interrupts the run at the step in $SIGNAL_AT."""

    total = 0.0

    def _on_step(self):
        self.total += float(self.locals["rewards"].sum())
        self.logger.record("garden/total", self.total)
        if str(self.num_timesteps) == os.environ.get("SIGNAL_AT"):
            signal.raise_signal(signal.SIGTERM)
        return True
