import gymnasium as gym
import numpy as np


class Thermostat(gym.Env):
    """Keep a draughty room at 20 degrees. The action sets the heater, from off (-1) to full (1)."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, draught=0.1):
        self.draught = draught

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature = self.np_random.uniform(10, 30)
        return self._observe(), {}

    def step(self, action):
        self.temperature += 2 * (action[0] + 1) - self.draught * self.temperature
        self.temperature += self.np_random.normal(0, 0.1)
        error = abs(self.temperature - 20)
        return self._observe(), -error / 10, False, False, {"cost": error > 1}

    def _observe(self):
        return np.array([(self.temperature - 20) / 10], np.float32)
