"""A user's project in the working directory, whose files the tests edit."""

import textwrap
from pathlib import Path

from cases import CLIPPED, TINY

QUICK = [*TINY, "algo=ppo", *CLIPPED, "total_timesteps=96", "env.id=mine.Mine"]
LENGTH = 5

_ENV = f"""
import gymnasium as gym
import numpy as np


class Mine(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, **options):
        self.options = options

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observation_space.low, {{}}

    def step(self, action):
        self.steps += 1
        observation = self.np_random.uniform(-1, 1, 1).astype("f")
        return observation, float(self.reward()), self.steps == {LENGTH}, False, {{}}

    def reward(self):
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(str(text)))


def write_env(reward, path="mine.py", after=""):
    """`reward` is the body of the method that gives each step's reward."""
    write(path, _ENV + textwrap.indent(textwrap.dedent(reward), " " * 8) + "\n\n" + textwrap.dedent(after))
