"""Envs whose actions are a Dict or a Tuple."""

import numpy as np
from gymnasium import ActionWrapper, spaces
from gymnasium.vector import SyncVectorEnv
from toys import Walk


class Gears(Walk):
    """A choice with its parameters. It fails on any action that is not of its space."""

    def __init__(self, kind="dict", top=200.0, **kwargs):
        super().__init__(**kwargs)
        gear, force = spaces.Discrete(3, start=-1), spaces.Box(100, top, (2,), np.float32)
        grid = spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [0, 5]])
        self.action_space = {
            "dict": spaces.Dict(gear=gear, force=force, grid=grid),
            "tuple": spaces.Tuple((gear, spaces.Tuple((force, spaces.Box(0, 9, (), np.int64))))),
            "choices": spaces.Dict(gear=gear, grid=grid),
            "text": spaces.Dict(gear=gear, word=spaces.Text(3)),
        }[kind]

    def step(self, action):
        assert action in self.action_space, action
        if isinstance(action, dict):
            gear, force = action["gear"], action.get("force", [100])
        else:
            gear, (force, _) = action
        return super().step([gear * force[0] / 100])


class OneEngine(ActionWrapper):
    """Chooses one of the lander's engines, and its throttle."""

    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Dict(engine=spaces.Discrete(2), throttle=spaces.Box(-1, 1, (1,)))

    def action(self, action):
        return np.eye(2, dtype=np.float32)[action["engine"]] * action["throttle"]


def vector(num_envs):
    return SyncVectorEnv([Gears] * num_envs)
