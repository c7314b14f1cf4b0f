"""Envs and wrappers of the kinds that users write. Workers import this, so it leaves torch out."""

import ctypes
import os
import random
import threading
import time
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Walk(gym.Env):
    """A noisy walk whose goal moves with the number of episodes, which no reset clears."""

    def __init__(self, length=17, discrete=False, size=2, delay=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-2, 2, (1,), np.float32)
        self.length, self.size, self.delay, self.episodes = length, size, delay, 0

    def noise(self):
        return self.np_random.normal(size=self.size)

    def observe(self):
        return self.position.astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        self.position, self.steps = self.noise(), 0
        return self.observe(), {}

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        push = float(action) - 1 if isinstance(self.action_space, spaces.Discrete) else float(action[0])
        self.position += 0.2 * push + 0.1 * self.noise()
        self.steps += 1
        distance = float(abs(self.position[0] - 0.01 * self.episodes))
        terminated = distance > 3 and self.length is not None
        return self.observe(), -distance, terminated, self.steps == self.length, {"is_success": distance < 1}


class GlobalWalk(Walk):
    def noise(self):
        return np.random.normal(size=self.size) + random.random()


class Simulator:
    """Cannot be pickled, like a handle to native code."""

    def __init__(self):
        self.lock, self.momentum = threading.Lock(), 0.0


class OpaqueWalk(Walk):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.simulator = Simulator()

    def reset(self, **kwargs):
        self.simulator.momentum = 0.0
        return super().reset(**kwargs)

    def step(self, action):
        self.simulator.momentum += 0.01 * float(np.sum(action))
        self.position += self.simulator.momentum
        return super().step(action)


class OpaqueGlobalWalk(OpaqueWalk, GlobalWalk):
    pass


class StatefulWalk(OpaqueWalk):
    """Its simulator outlives resets, so only its own state_dict can restore it."""

    reset = Walk.reset

    def state_dict(self):
        return {"walk": (self.position, self.steps, self.episodes), "momentum": self.simulator.momentum}

    def load_state_dict(self, state):
        self.position, self.steps, self.episodes = state["walk"]
        self.simulator.momentum = state["momentum"]


class UnrepeatableWalk(Walk):
    def noise(self):
        return np.random.default_rng().normal(size=self.size)


class OpaqueUnrepeatableWalk(OpaqueWalk, UnrepeatableWalk):
    pass


class MaskedWalk(Walk):
    def __init__(self):
        super().__init__(discrete=True)

    def action_masks(self):
        return np.arange(3) != self.steps % 3

    def step(self, action):
        assert self.action_masks()[action], "a masked action"
        return super().step(action)


class PictureWalk(Walk):
    def __init__(self, with_vector=False, **kwargs):
        super().__init__(**kwargs)
        picture = spaces.Box(0, 255, (36, 36, 1), np.uint8)
        parts = {"picture": picture, "position": self.observation_space}
        self.observation_space = spaces.Dict(parts) if with_vector else picture

    def observe(self):
        picture = np.full((36, 36, 1), np.clip(128 + 40 * self.position[0], 0, 255), np.uint8)
        if isinstance(self.observation_space, spaces.Dict):
            return {"picture": picture, "position": super().observe()}
        return picture


class GoalWalk(Walk):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict(dict.fromkeys(keys, self.observation_space))

    def observe(self):
        position = super().observe()
        return {"observation": position, "achieved_goal": position, "desired_goal": np.ones(2, np.float32)}

    def step(self, action):
        *reply, info = super().step(action)
        return *reply, info | {"position": self.position}  # which the next step writes to

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)


class FaultyWalk(Walk):
    """Goes wrong after so many steps in all, unless the file `cured` exists."""

    def __init__(self, fault, after, cured="/nonexistent"):
        super().__init__()
        self.fault, self.left, self.cured = fault, after, cured

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.left -= 1
        if self.left < 0 and not Path(self.cured).exists():
            if self.fault == "raise":
                raise ZeroDivisionError("a bug in the user's env")
            if self.fault == "die":
                os._exit(3)
            if self.fault == "hang_natively":  # Python's signal handlers wait for this call
                Path("hanging").touch()
                mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
                libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
            if self.fault == "hang":
                Path("hanging").touch()
                time.sleep(600)
            observation = observation * np.nan if self.fault == "nan_observation" else observation
            reward = np.nan if self.fault == "nan_reward" else reward
        return observation, reward, *rest


class FlakyWalk(Walk):
    """Fails at its 60th step, for as long as there is a file named fault-<how> to take."""

    steps_in_all = 0

    def step(self, action):
        FlakyWalk.steps_in_all += 1
        for fault in sorted(Path().glob("fault-*"))[:1] if FlakyWalk.steps_in_all == 60 else ():
            fault.unlink()
            if "die" in fault.name:
                os._exit(3)
            time.sleep(600 if "hang" in fault.name else 0)
            raise ConnectionError("the simulator went away")
        observation, reward, *rest = super().step(action)
        return observation, reward + FlakyWalk.steps_in_all / 100, *rest


class ChattyWalk(Walk):
    def step(self, action):
        print("a step", flush=True)
        return super().step(action)


class Curriculum(Walk):
    """For callbacks to set things on."""

    wind = 0.0

    def __init__(self):
        super().__init__()
        self.level, self.goal = 0, [0.0]

    def raise_level(self, by):
        self.level += by
        return self.level

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - 0.1 * self.level + self.goal[0] + Curriculum.wind, *rest


class OldGymWalk(Walk):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated or truncated, info


class LonelyWalk(Walk):
    """A simulator that allows no second instance."""

    alive = 0

    def __init__(self):
        assert LonelyWalk.alive == 0, "a second instance"
        LonelyWalk.alive += 1
        super().__init__()

    def close(self):
        LonelyWalk.alive -= 1


class VisitBonus(gym.Wrapper):
    def __init__(self, env, scale=1.0):
        super().__init__(env)
        self.scale, self.visits = scale, defaultdict(lambda: 0)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        cell = round(float(observation[0]))
        self.visits[cell] += 1
        return observation, reward + self.scale / self.visits[cell], *rest


def noisy_rewards(env):
    generator = np.random.default_rng(0)
    return gym.wrappers.TransformReward(env, lambda reward: reward + generator.normal())


gym.register("Walk-v0", entry_point=Walk)
gym.register("GoalWalk-v0", entry_point=GoalWalk, kwargs={"length": None}, max_episode_steps=11)


class Film(Walk):
    """Pictures of a dot on a fixed texture, or of pure noise."""

    def __init__(self, shape=(36, 36, 1), with_vector=False, is_noise=False, **kwargs):
        super().__init__(**kwargs)
        picture = spaces.Box(0, 255, tuple(shape), np.uint8)
        parts = {"picture": picture, "position": self.observation_space}
        self.observation_space = spaces.Dict(parts) if with_vector else picture
        self.texture, self.is_noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8), is_noise

    def observe(self):
        picture = self.np_random.integers(0, 256, self.texture.shape, np.uint8)
        if not self.is_noise:
            picture, dot = self.texture.copy(), picture.flat[:3]
            picture.flat[int(100 * self.position[0]) % (picture.size - 3) + np.arange(3)] = dot
        if isinstance(self.observation_space, spaces.Dict):
            return {"picture": picture, "position": super().observe()}
        return picture


class FilmedWalk(Walk):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None, **kwargs):
        super().__init__(**kwargs)
        self.render_mode = render_mode

    def render(self):
        return np.full((20, 30, 3), 10 * self.steps, np.uint8)


class Dice(Walk):
    """Its discrete values start elsewhere than at 0."""

    def __init__(self):
        super().__init__(discrete=True)
        parts = {"side": spaces.Discrete(3, start=2), "position": self.observation_space}
        self.observation_space, self.action_space = spaces.Dict(parts), spaces.Discrete(3, start=5)

    def observe(self):
        return {"side": 3 + int(np.sign(self.position[0])), "position": super().observe()}

    def step(self, action):
        return super().step(action - 5)


class SucceedsAtTheEnd(Walk):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info if any(outcome[2:]) else {}


class Days(gym.Env):
    """Each episode is a row of a table: the next one, or with `drawn` any."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self, table, drawn=False, log=None):
        self.days, self.day, self.drawn, self.log = np.loadtxt(table), -1, drawn, log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = (self.np_random.integers(99) if self.drawn else self.day + 1) % len(self.days)
        self.hour = 0
        if self.log:
            with Path(self.log).open("a") as file:
                print(self.day, file=file)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.hour += 1
        return np.zeros(1, np.float32), self.days[self.day, self.hour] * action, self.hour == 4, False, {}


class Hoarder(Walk):
    """Loads a table of 4 MB at its first step, and adds 8 kB to a history at each."""

    def __init__(self, is_restless=False):
        super().__init__()
        self.is_restless, self.table, self.history = is_restless, None, []

    def step(self, action):
        if self.table is None or (self.is_restless and not self.steps):
            self.table = np.random.default_rng(self.episodes * self.is_restless).random(500_000)
        self.history.append({"step": self.steps, "scan": self.np_random.random(1_000)})
        observation, reward, *rest = super().step(action)
        recalled = self.history[len(self.history) // 2]["scan"][0] + self.table[len(self.history) * 999]
        return observation, reward + recalled, *rest
