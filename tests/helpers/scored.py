"""Envs whose right score is known, and that are easy to score wrongly."""

import fcntl
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

CLOCK, WIND = {"ticks": 0}, 0
MODULE_NOISE = np.random.default_rng(0)


class Ticks(gym.Env):
    """A reward of 1 for each of `length` steps."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)

    def __init__(self, length=6, pay=1.0):
        self.length, self.pay = length, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ticks = 0
        return self.observe(), {}

    def step(self, action):
        self.ticks += 1
        return self.observe(), self.reward(), False, self.is_over(), {}

    def observe(self):
        return self.np_random.uniform(size=1).astype(np.float32)

    def reward(self):
        return self.pay

    def is_over(self):
        return self.ticks == self.length


class OneClock(Ticks):
    """All copies in a process advance one clock."""

    def reset(self, **kwargs):
        CLOCK["ticks"] = 0
        return super().reset(**kwargs)

    def step(self, action):
        CLOCK["ticks"] += 1
        return super().step(action)

    def is_over(self):
        return CLOCK["ticks"] >= self.length


class OneNoisyClock(OneClock):
    def observe(self):
        return np.random.default_rng().uniform(size=1).astype(np.float32)


class WaitsForItsTick(OneClock):
    """Waits for ever once another copy has moved the clock on."""

    def step(self, action):
        while CLOCK["ticks"] != self.ticks:
            time.sleep(1)
        return super().step(action)


class FileClock(Ticks):
    """All copies with one `file` advance one clock, whatever their process."""

    def __init__(self, file="clock"):
        super().__init__()
        self.file = Path(file)

    def reset(self, **kwargs):
        self.file.write_text("")
        return super().reset(**kwargs)

    def is_over(self):
        with self.file.open("a") as clock:
            clock.write(".")
        return self.file.stat().st_size >= self.length


class TossesACoin(Ticks):
    """Its one reward ignores the seed, so two episodes agree half of the time."""

    def __init__(self):
        super().__init__(length=1)

    def reward(self):
        return float(np.random.default_rng().integers(2))


class SharesOnlyNoise(Ticks):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed)

    def reward(self):
        return np.random.normal() + MODULE_NOISE.normal()


class OwnGenerator(Ticks):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        return super().reset(seed=seed)

    def reward(self):
        return self.generator.normal()


class SharesACounter(Ticks):
    steps_of_all = 0

    def reward(self):
        SharesACounter.steps_of_all += 1
        return SharesACounter.steps_of_all / 100


class Slow(Ticks):
    wind = 0

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Discrete(2)

    def step(self, action):
        time.sleep(0.002 + 0 * WIND)
        return super().step(action)


class SetsTheClass:
    def _on_step(self):
        Slow.wind += 1


class SetsAGlobal:
    def _on_step(self):
        global WIND
        WIND += 1


class ReadsTheEnvs:
    def _on_step(self):
        return self.training_env.envs


class OnlyWatches:
    def _on_step(self):
        return self.training_env.get_attr("wind"), time.time()


class Licensed(Ticks):
    """One instance for each seat, on the whole machine."""

    def __init__(self, seat="a", connects_at_reset=False):
        super().__init__()
        self.licence = Path(f"{seat}.lock").open("w")  # noqa: SIM115
        if not connects_at_reset:
            fcntl.flock(self.licence, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def reset(self, **kwargs):
        fcntl.flock(self.licence, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return super().reset(**kwargs)

    def close(self):
        self.licence.close()


class Rows(Ticks):
    """Its return is the number of the row that it plays, which shows only in the last reward."""

    def __init__(self, advance="reset"):
        super().__init__()
        self.advance, self.row = advance, 0 if advance == "episode" else -1

    def reset(self, *, seed=None, options=None):
        self.row += self.advance != "episode"
        if self.advance == "unseeded_reset" and seed is not None:
            self.row = 0
        return super().reset(seed=seed)

    def observe(self):
        return np.zeros(1, np.float32)

    def reward(self):
        earned = self.row * self.is_over()
        self.row += self.advance == "episode" and self.is_over()
        return earned


class NoisyRows(Rows):
    """A seed rewinds its rows, and its observations are random."""

    observe = Ticks.observe

    def __init__(self, advance="unseeded_reset"):
        super().__init__(advance)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.row = 0
        return super().reset(seed=seed)


def vector_of_rows(num_envs):
    return gym.vector.SyncVectorEnv([Rows] * num_envs)


def vector_of_noisy_rows(num_envs):
    return gym.vector.SyncVectorEnv([NoisyRows] * num_envs)


class PaysFive(gym.RewardWrapper):
    def reward(self, reward):
        return 5.0


def monitored(path):
    from stable_baselines3.common.monitor import Monitor

    return Monitor(Ticks(), path)
