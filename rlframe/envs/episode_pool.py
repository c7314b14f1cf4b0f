"""The VecEnvs of evaluation, which play each episode in a fresh env."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from rlframe.envs.spaces import batch, host_action_space, join, zero_based
from rlframe.envs.workers import AnyHost, IsolatedHosts, replies


class EpisodePool(VecEnv):
    """A VecEnv in which each row plays one episode. An idle row gives a constant observation.

    The policy therefore always sees a batch of the same shape, so its rounding and its random draws do not
    depend on how many episodes are played at once.
    """

    rows_per_host = 1

    def __init__(self, hosts: IsolatedHosts, rows: int) -> None:
        self.recipe, self._hosts = hosts.recipe, hosts
        self._playing: dict[int, AnyHost] = {}
        self.reuses_env = False
        """Whether to keep an env for the next episode, instead of making a new one."""
        self._kept: list[AnyHost] = []
        self.description = own = hosts.warm_up(self.rows_per_host)
        self.render_mode, observation_space = own.render_mode, zero_based(own.observation_space)
        super().__init__(
            rows, copy.deepcopy(observation_space), copy.deepcopy(host_action_space(own.action_space))
        )
        self.metadata = own.metadata
        sampled = copy.deepcopy(observation_space)
        sampled.seed(0)
        self._idle_observation = batch(observation_space, [sampled.sample()])

    def assign_envs(self, seeds: Mapping[int, int]) -> None:
        """Gives a new env to each row in `seeds`. The next `reset` starts each env from its row's seed."""
        self.end_episodes()
        self._first_seeds: dict[int, Any] = dict(seeds)
        hosts, self._kept = self._kept or self._hosts.acquire(list(seeds.values())), []
        self._playing = dict(zip(seeds, hosts, strict=True))

    def skip_episodes(self, first_row_count: int, reseed: bool) -> None:
        """Resets the env of row i `first_row_count + i` times, so that each row plays a different task."""
        for row, host in self._playing.items():
            host.send("skip_episodes", [first_row_count + row], self._first_seeds[row], reseed)
            if first_row_count + row and not reseed:
                self._first_seeds[row] = None
        replies(self._playing.values())

    def drop_seeds(self) -> None:
        """Makes the next `reset` one without seeds."""
        self._first_seeds = dict.fromkeys(self._first_seeds)

    def running_scores(self) -> dict[int, tuple[float, int]]:
        """The raw return and the length of each unfinished episode, by row."""
        return {row: host.ask("running_scores")[0] for row, host in self._playing.items()}

    def end_episodes(self) -> None:
        while self._playing:
            self._release(self._playing.popitem()[1])

    def reset(self) -> VecEnvObs:
        for row, host in self._playing.items():
            host.send("reset", [self._first_seeds[row]], [None])
        results = dict(zip(self._playing, replies(self._playing.values()), strict=True))
        return join(
            [results[row][0] if row in results else self._idle_observation for row in range(self.num_envs)]
        )

    def step_async(self, actions: np.ndarray) -> None:
        for row, host in self._playing.items():
            host.send("step", actions[row : row + 1])

    def step_wait(self) -> VecEnvStepReturn:
        observations = [self._idle_observation] * self.num_envs
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        rewards, dones = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        for row, result in zip(list(self._playing), replies(self._playing.values()), strict=True):
            observations[row], (rewards[row],), (dones[row],), (infos[row],), _ = result
            if dones[row] and "episode" in infos[row]:
                self._release(self._playing.pop(row))
        batched = copy.deepcopy(observations[0]) if self.num_envs == 1 else join(observations)
        return batched, rewards, dones, infos

    def close(self) -> None:
        self.end_episodes()
        while self._kept:
            self._hosts.release(self._kept.pop())

    def has_attr(self, attr_name: str) -> bool:
        return all(self._ask_rows(None, "has_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode":  # SB3 asks for it before any row has an env
            return [self.render_mode for _ in self._get_indices(indices)]
        return self._ask_rows(indices, "get_attr", attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._ask_rows(indices, "set_attr", attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._ask_rows(indices, "env_method", method_name, args, kwargs)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env_method("render") if self._playing else []

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        if wrapper_class is Monitor:
            return [True for _ in self._get_indices(indices)]
        return self._ask_rows(indices, "is_wrapped", wrapper_class)

    def _release(self, host: AnyHost) -> None:
        if self.reuses_env:
            self._kept.append(host)
        else:
            self._hosts.release(host)

    def _ask_rows(self, indices: VecEnvIndices, method: str, *args: Any) -> list[Any]:
        """Calls the env of each row. An idle row repeats another row's answer, such as its action mask."""
        rows = list(self._get_indices(indices))
        asked = [row for row in rows if row in self._playing]
        if not asked and method != "set_attr":
            asked = list(self._playing)[:1]
        answers = {row: self._playing[row].ask("call_envs", method, [0], args)[0] for row in asked}
        return [answers.get(row, next(iter(answers.values()), None)) for row in rows]


class VectorEpisodePool(EpisodePool):
    """Plays episodes in the rows of a new vector env. All rows step until the last episode has ended."""

    def __init__(self, hosts: IsolatedHosts, rows: int) -> None:
        self.rows_per_host = rows
        super().__init__(hosts, rows)

    def assign_envs(self, seeds: Mapping[int, int]) -> None:
        self.end_episodes()
        self._seed = seeds[0]
        self._first_seeds = {row: self._seed + row for row in range(self.num_envs)}
        self._playing = dict(enumerate(self._hosts.acquire([self._seed], self.num_envs)))

    def skip_episodes(self, first_row_count: int, reseed: bool) -> None:
        counts = range(first_row_count, first_row_count + self.num_envs)
        self._playing[0].ask("skip_episodes", counts, self._seed, reseed)
        if not reseed:
            self.drop_seeds()

    def running_scores(self) -> dict[int, tuple[float, int]]:
        return dict(enumerate(self._playing[0].ask("running_scores")))

    def reset(self) -> VecEnvObs:
        seeds = list(self._first_seeds.values())
        return self._playing[0].ask("reset", seeds, [None] * self.num_envs)[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._playing[0].send("step", actions)

    def step_wait(self) -> VecEnvStepReturn:
        return self._playing[0].receive()[:4]

    def _ask_rows(self, indices: VecEnvIndices, method: str, *args: Any) -> list[Any]:
        return list(self._playing[0].ask("call_envs", method, list(self._get_indices(indices)), args))
