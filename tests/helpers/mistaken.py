"""Envs and callbacks with the mistakes that researchers make, and with oddities that are no mistakes."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Sound(gym.Env):
    """`after` steps, it begins to give `observation`, `reward` or `info` in place of its own."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, after=0, **faults):
        self.after, self.faults, self.total = after, faults, 0

    def observe(self):
        return self.np_random.normal(size=2).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps, self.total = self.steps + 1, self.total + 1
        reply = {
            "observation": self.observe(),
            "reward": 1.0,
            "ends": False,
            "cut": self.steps == 9,
            "info": {},
        }
        reply |= self.faults if self.total > self.after and self.steps == 1 else {}
        return tuple(value for value in reply.values() if value is not ...)


class FourValues(Sound):
    def step(self, action):
        return super().step(action)[:2] + (False, {})  # noqa: RUF005


class FourValuesLater(Sound):
    def __init__(self):
        super().__init__(after=50, cut=...)


class ResetWithoutSeed(Sound):
    def reset(self):
        return super().reset()


class ResetWithoutInfo(Sound):
    """Its observation has two numbers, and so unpacks as (observation, info)."""

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0]


class NotAnEnv:
    step = Sound.step


class NoActionSpace(gym.Env):
    observation_space = Sound.observation_space


class OldWrapper(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, info


class Image(Sound):
    def __init__(self, side=40, flaw=None):
        super().__init__()
        self.observation_space, self.flaw = spaces.Box(0, 255, (side, side, 3), np.uint8), flaw

    def observe(self):
        image = self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)
        return {None: image, "channels first": image.transpose(2, 0, 1), "0 to 1": image / 255}[self.flaw]


class Mission(Sound):
    """As MiniGrid's observations: a small image, a number, and text that no wrapper can flatten."""

    class Words(gym.Space):
        def contains(self, x):
            return True

    def __init__(self):
        super().__init__()
        image = spaces.Box(0, 255, (7, 7, 3), np.uint8)
        self.observation_space = spaces.Dict(image=image, direction=spaces.Discrete(4), mission=self.Words())

    def observe(self):
        return {"image": np.zeros((7, 7, 3), np.uint8), "direction": self.steps % 4, "mission": "go"}


class Signed(Sound):
    """Pays for repeating the observation, which is -1, 0 or 1, as an action from 4 to 6."""

    observation_space, action_space = spaces.Discrete(3, start=-1), spaces.Discrete(3, start=4)

    def observe(self):
        self.shown = int(self.np_random.integers(-1, 2))
        return self.shown

    def step(self, action):
        assert action in self.action_space
        reward = float(action == self.shown + 5)
        observation, _, *rest = super().step(action)
        return observation, reward, *rest


class DropsSeed(Sound):
    def reset(self, *, seed=None, options=None):
        return super().reset()

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(observation[0]), *rest


class OwnGenerator(Sound):
    def observe(self):
        return np.random.default_rng().normal(size=2).astype(np.float32)


class TwoObjectives(Sound):
    reward_space = spaces.Box(0, 9, (2,))

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.array([1.0, 2.0]), *rest


def weighted(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward @ [1.0, 3.0])


def clipped(env):
    return gym.wrappers.ClipReward(env, 0, 1)
