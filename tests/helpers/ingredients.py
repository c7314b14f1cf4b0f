"""Ways in which ordinary envs keep state that a copy loses. `Mixed` is an env made of any of them.

Some keep state in this module, so each run of them needs a process of its own.
"""

import ctypes
import enum
import itertools
import os
import random
import threading
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
from toys import Walk

NOISE = np.random.default_rng(0)
SETTINGS = {"wind": 0.0}
resets_in_all = 0


class Ingredient:
    def reset(self, env):
        pass

    def bonus(self, env, push):
        return 0.0


class Views(Ingredient):
    def __init__(self):
        self.state = np.zeros(4)
        self.position, self.velocity = self.state[:2], self.state[2:]

    def bonus(self, env, push):
        self.velocity += push
        self.position += 0.1 * self.velocity
        return np.tanh(self.state.sum())


class NewViews(Views):
    def reset(self, env):
        self.state = np.asfortranarray(env.np_random.normal(size=(2, 3)))
        self.position, self.velocity = self.state[0, ::-1], self.state.T[:, 1]


class Distribution(Ingredient):
    def reset(self, env):
        import scipy.stats

        self.demand = scipy.stats.poisson(3 + env.episodes % 2)

    def bonus(self, env, push):
        return self.demand.rvs()


class LogAndTable(Ingredient):
    def __init__(self):
        self.log, self.visits = Path(os.devnull).open("w"), np.zeros(40_000)  # noqa: SIM115

    def reset(self, env):
        self.level = 9_999 * int(env.np_random.integers(4))
        self.visits[self.level] += 1

    def bonus(self, env, push):
        return self.visits[self.level] ** -0.5


class ClassCounter(Ingredient):
    episodes = 0

    def reset(self, env):
        ClassCounter.episodes += 1
        self.level = ClassCounter.episodes // 8

    def bonus(self, env, push):
        return self.level


class Numbered(Ingredient):
    numbers = itertools.count()

    def __init__(self):
        self.number = next(self.numbers)

    def reset(self, env):
        self.ticket = next(self.numbers)

    def bonus(self, env, push):
        return self.number + self.ticket // 5


class ModuleState(Ingredient):
    def reset(self, env):
        global resets_in_all
        resets_in_all += 1
        SETTINGS["wind"] += 0.01
        self.gust = lambda: NOISE.normal() + SETTINGS["wind"] + resets_in_all // 6

    def bonus(self, env, push):
        return self.gust()


class SharedLevel(Ingredient):
    """All envs hold one object, which is made anew now and then."""

    current = None

    def reset(self, env):
        if SharedLevel.current is None or len(SharedLevel.current) > 40:
            SharedLevel.current = []
        self.level = SharedLevel.current

    def bonus(self, env, push):
        self.level.append(push)
        return sum(self.level)


class OldGenerator(Ingredient):
    def __init__(self):
        self.generator, self.pythons = np.random.RandomState(0), random.Random(0)

    def bonus(self, env, push):
        return self.generator.normal() + self.pythons.gauss()


class GlobalGenerators(Ingredient):
    def bonus(self, env, push):
        return np.random.normal() + random.gauss() if env.steps % 7 == 3 else 0.0


class Closures(Ingredient):
    def reset(self, env):
        total = 0.0

        def add(amount):
            nonlocal total
            total += amount

        self.add, self.total = add, lambda: total

    def bonus(self, env, push, history=deque(maxlen=3)):  # noqa: B006
        self.add(push)
        history.append(push)
        return self.total() + sum(history)


@dataclass(slots=True)
class Body:
    mass: float
    lock: object


class Locked(Ingredient):
    def reset(self, env):
        self.body = Body(env.np_random.uniform(), threading.Lock())

    def bonus(self, env, push):
        with self.body.lock:
            self.body.mass += 0.01 * push
        return self.body.mass


class Frame(Ingredient):
    def __init__(self):
        import pandas as pd

        self.prices = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["bid", "ask"])
        self.days = itertools.cycle(range(50))

    def reset(self, env):
        self.prices.loc[env.episodes % 50, "ask"] += 1

    def bonus(self, env, push):
        self.today = self.prices.iloc[next(self.days)]
        return self.today["ask"]


class Reader(Ingredient):
    def __init__(self):
        self.file = Path(__file__).open("rb")  # noqa: SIM115

    def reset(self, env):
        self.byte = self.file.read(1)[0]

    def bonus(self, env, push):
        return self.byte / 100


class Yielding(Ingredient):
    """No snapshot can hold this, and a short stretch does not show it."""

    def __init__(self):
        self.levels = (episode // 12 for episode in itertools.count())

    def reset(self, env):
        self.level = next(self.levels)

    def bonus(self, env, push):
        return self.level


class Native(Ingredient):
    """Its state is behind a pointer, and each reset makes a new one."""

    def reset(self, env):
        self.memory = ctypes.pointer(ctypes.c_double(env.np_random.normal()))
        self.address = ctypes.addressof(self.memory.contents)

    def bonus(self, env, push):
        ctypes.c_double.from_address(self.address).value += push
        return self.memory.contents.value


class NativeWithStateDict(Ingredient):
    """Its state_dict forgets the count of episodes."""

    def __init__(self):
        self.memory, self.episodes = ctypes.pointer(ctypes.c_double()), 0

    def reset(self, env):
        self.episodes += 1

    def bonus(self, env, push):
        self.memory.contents.value += 0.01 * push
        return self.memory.contents.value + self.episodes // 12

    def state_dict(self):
        return self.memory.contents.value

    def load_state_dict(self, value):
        self.memory.contents.value = value


class Stage(enum.Enum):
    EASY, HARD = 0, 1

    def __init__(self, value):
        self.plays = 0


class Tag(str):
    uses = 0


class StateOnConstants(Ingredient):
    def __init__(self):
        self.tag = Tag("door")

    def reset(self, env):
        Stage(env.episodes % 2).plays += 1
        self.tag.uses += 1

    def bonus(self, env, push):
        return 1 / Stage(env.episodes % 2).plays + 1 / self.tag.uses


class Awake:
    gain = 1.0


class Asleep:
    gain = 0.0


class ChangesClass(Ingredient):
    def __init__(self):
        self.guard = Awake()

    def reset(self, env):
        if env.episodes % 3 == 2:
            self.guard.__class__ = Asleep if type(self.guard) is Awake else Awake

    def bonus(self, env, push):
        return self.guard.gain


INGREDIENTS = {cls.__name__: cls for cls in [*Ingredient.__subclasses__(), NewViews]}
BEYOND_SNAPSHOTS = {"Yielding", "Native"}


class Mixed(Walk):
    def __init__(self, ingredients=(), **kwargs):
        super().__init__(**kwargs)
        self.ingredients = [INGREDIENTS[name]() for name in ingredients]

    def reset(self, **kwargs):
        first = super().reset(**kwargs)
        for ingredient in self.ingredients:
            ingredient.reset(self)
        return first

    def step(self, action):
        observation, reward, *rest = super().step(action)
        bonus = sum(float(each.bonus(self, float(np.sum(action)))) for each in self.ingredients)
        return observation, reward + 0.1 * bonus, *rest


class RandomMass(gym.Wrapper):
    """Domain randomisation for MuJoCo, with a reference into the simulator's memory."""

    def __init__(self, env):
        super().__init__(env)
        self.nominal = env.unwrapped.model.body_mass.copy()

    def reset(self, **kwargs):
        first, model = self.env.reset(**kwargs), self.unwrapped.model
        model.body_mass[:] = self.nominal * self.np_random.uniform(0.7, 1.3, self.nominal.shape)
        model.opt.timestep *= 1.001
        self.torso = self.unwrapped.data.body("torso").xpos
        return first

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + self.torso[2], *rest


class Prices(Walk):
    """Shares 15 MB that never change."""

    table = None

    def __init__(self):
        super().__init__()
        if Prices.table is None:
            Prices.table = np.random.default_rng(0).normal(size=(187_500, 10))
        self.prices = Prices.table

    def step(self, action):
        self.window = self.prices[self.steps : self.steps + 10_000]
        return super().step(action)


class UnseededGenerator(Walk):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng()

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.generator.normal(), *rest


class ReseedsItself(Walk):
    """As panda-gym does."""

    def reset(self, *, seed=None, options=None):
        self.np_random = np.random.default_rng(seed)
        return super().reset()


class HashOrder(Walk):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        order = [len(word) for word in {"a", "bb", "ccc", "dddd", "eeeee", "ffffff"}]
        return observation, reward + float(np.dot(order, range(6))), *rest
