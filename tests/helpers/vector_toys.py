"""Envs whose observations tell which step of which episode they are, alone and in each kind of vector env."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

LIMIT = 7
OBSERVATIONS = spaces.Box(-np.inf, np.inf, (3,), np.float32)


class Counter(gym.Env):
    """Observes (the episode's name, its step, the step that ends it). Beyond LIMIT it is truncated."""

    observation_space, action_space = OBSERVATIONS, spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.level = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.random(), 0, self.np_random.integers(3, 12)], np.float32)
        return self.state.copy(), {"cost": 1000.0}

    def step(self, action):
        self.state[1] += 1
        _, step, end = self.state.tolist()
        info = {"cost": step, "push": int(action)} | ({"bump": 1} if step == 2 else {})
        return self.state.copy(), step, step == end, step == LIMIT, info

    def raise_level(self, by):
        self.level += by
        return self.level


def sync(num_envs, mode="NextStep"):
    return SyncVectorEnv([Counter] * num_envs, autoreset_mode=mode)


def in_processes(num_envs, shared_memory=True):
    return gym.vector.AsyncVectorEnv([Counter] * num_envs, shared_memory=shared_memory)


class InPlace(Counter):
    """Gives the same array at each step and reset."""

    def reset(self, **kwargs):
        first, info = super().reset(**kwargs)
        vars(self).setdefault("shown", first)[:] = first
        return self.shown, info

    def step(self, action):
        self.shown[:], *rest = super().step(action)
        return self.shown, *rest


def in_place(num_envs):
    return SyncVectorEnv([InPlace] * num_envs, autoreset_mode="SameStep")


class Fines(Counter):
    """As many envs do, it writes a zero without a decimal point."""

    def step(self, action):
        *reply, _ = super().step(action)
        return *reply, {"fine": 0.75 if action else 0, "success": int(action), "hits": 2 if action else False}


def fines(num_envs, mode="NextStep", in_processes=False):
    kind = gym.vector.AsyncVectorEnv if in_processes else SyncVectorEnv
    return kind([Fines] * num_envs, autoreset_mode=mode)


class BlowsUp(Counter):
    """Its last observation is NaN."""

    def __init__(self, truncates=False):
        self.truncates = truncates

    def step(self, action):
        observation, step, *_ = super().step(action)
        observation[0] = np.nan if step == 3 else observation[0]
        return observation, step, step == 3 and not self.truncates, step == 3, {}


def normalising(num_envs, inside=False):
    wrappers = gym.wrappers
    if inside:
        return SyncVectorEnv([lambda: wrappers.NormalizeObservation(Counter())] * num_envs)
    return wrappers.vector.NormalizeReward(sync(num_envs))


def with_statistics(num_envs):
    """The wrapper counts on the step that a reset takes."""
    return gym.wrappers.vector.RecordEpisodeStatistics(sync(num_envs))


def sb3(num_envs, monitored=False):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv

    return make_vec_env(Counter, num_envs) if monitored else DummyVecEnv([Counter] * num_envs)


def forgetful_sb3(num_envs):
    from stable_baselines3.common.vec_env import DummyVecEnv

    class Forgetful(DummyVecEnv):
        def step_wait(self):
            *reply, infos = super().step_wait()
            return *reply, [{"TimeLimit.truncated": info["TimeLimit.truncated"]} for info in infos]

    return Forgetful([Counter] * num_envs)


def pairs(num_envs):
    """As a multi-agent env, it comes only in multiples."""
    return sync(num_envs // 3 * 3)


class Counters(VectorEnv):
    """Written by hand, with arrays that it reuses. Its reset takes a mask only in the mode DISABLED."""

    single_observation_space, single_action_space = OBSERVATIONS, spaces.Discrete(2)

    def __init__(self, num_envs, mode="NextStep", declared=True, flaw=None):
        self.num_envs, self.mode, self.flaw = num_envs, AutoresetMode(mode), flaw
        self.metadata = {"autoreset_mode": self.mode} if declared else {}
        self.state, self.ended = np.zeros((num_envs, 3), np.float32), np.zeros(num_envs, bool)

    def begin(self, rows):
        self.state[rows] = [[self.np_random.random(), 0, self.np_random.integers(3, 12)] for _ in rows] or 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        takes_mask = options and self.mode is AutoresetMode.DISABLED and self.flaw != "ignores the mask"
        self.begin(np.flatnonzero(options["reset_mask"]) if takes_mask else np.arange(self.num_envs))
        self.ended[:] = False
        return self.state, {}

    def step(self, actions):
        self.state[:, 1] += 1
        if self.mode is AutoresetMode.NEXT_STEP:
            self.begin(np.flatnonzero(self.ended))
        steps = self.state[:, 1].copy()
        terminated, truncated, info = steps == self.state[:, 2], steps == LIMIT, {"cost": steps}
        self.ended = terminated | truncated
        if self.flaw == "says too much":
            info |= {"final_obs": self.state.copy(), "episode": {"progress": 0.5}}
        if self.mode is AutoresetMode.SAME_STEP:
            if self.flaw != "no last observation":
                info |= {"final_obs": self.state.copy(), "_final_obs": self.ended}
            if self.flaw == "no copy":
                info["final_obs"] = self.state
            self.begin(np.flatnonzero(self.ended))
        return (
            self.state[1:] if self.flaw == "a row short" else self.state,
            steps,
            terminated,
            truncated,
            info,
        )


class TorchCounters(Counters):
    def reset(self, **kwargs):
        import torch

        return torch.from_numpy(super().reset(**kwargs)[0]), {}

    def step(self, actions):
        import torch

        *arrays, info = super().step(actions.numpy())
        return *map(torch.from_numpy, arrays), {key: torch.from_numpy(value) for key, value in info.items()}


class Crowd(Counters):
    """Its rows are agents, and their number is part of the task."""

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, np.full(self.num_envs, self.num_envs), *rest


def without_num_envs():
    return sync(2)


def normalised(num_envs):
    from stable_baselines3.common.vec_env import VecNormalize

    return VecNormalize(sb3(num_envs))


def spread(num_envs, base_class="gymnasium", render_mode=None):
    import supersuit
    from mpe2 import simple_spread_v4

    agents = supersuit.pettingzoo_env_to_vec_env_v1(
        simple_spread_v4.parallel_env(max_cycles=LIMIT, render_mode=render_mode)
    )
    return supersuit.concat_vec_envs_v1(agents, num_envs // 3, base_class=base_class)


def pooled_cartpole(num_envs, seed):
    import envpool

    return envpool.make("CartPole-v1", "gymnasium", num_envs=num_envs, seed=seed, max_episode_steps=20)
