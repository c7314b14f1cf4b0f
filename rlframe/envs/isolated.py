"""Envs that leave no trace on training or on each other: those of evaluation, and the one that is timed.

The user's env gets a process of its own for each episode, forked from one that training has never touched.
So whatever it keeps on its class or in its module starts the same each time.
"""

import copy
import pickle
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from rlframe.envs.batches import batch, join, zero_based
from rlframe.envs.factory import Recipe
from rlframe.envs.host import Description, code_of
from rlframe.envs.journal import digest
from rlframe.envs.seeding import preserving_globals
from rlframe.envs.workers import AnyHost, InProcess, Worker, replies
from rlframe.system.resources import usable_cpus

_AVERSE_TO_FORKS = {"jax", "jaxlib", "tensorflow"}
_STEPS_TRIED = 3
# A round trip to the workers costs about 0.3 ms, and each env's observation and info a little more.
_COSTLY_STEP_SECONDS = 200e-6
_COSTLY_VECTOR_STEP_SECONDS = 1e-3


class IsolatedHosts:
    """Hands out hosts of one env each. Make it before any env is built in this process."""

    def __init__(self, recipe: Recipe, description: str, *, in_parallel: bool = False) -> None:
        self.recipe, code = recipe, code_of(recipe)
        # Gymnasium's and ALE's envs share no state, and a seeded reset makes them as good as new.
        self.is_users = code.has_users_code
        self._is_reusable = not (self.is_users or recipe.is_vector)
        self._idle: list[AnyHost] = []
        self._templates: list[Worker] = []
        uses_cuda = "torch" in code.packages and sys.modules["torch"].cuda.is_initialized()
        if not (self.is_users or in_parallel):
            self._new_host: Any = partial(InProcess, recipe)
        elif (uses_cuda or code.has_ties or code.packages & _AVERSE_TO_FORKS) and _can_be_sent(recipe):
            self._new_host = partial(Worker.spawn, recipe, description)
        else:
            self._templates = [Worker.fork_this_process(recipe, description)]
            self._new_host = lambda: self._templates[-1].fork()

    def warm_up(self, rows: int = 1) -> Description:
        """Builds one env, so that what its class or module caches is loaded once."""
        host = self._new_host()
        try:
            with preserving_globals():
                description, can_be_forked = host.ask("warm_up", rows)
        except BaseException:
            host.close()
            raise
        if self._templates and can_be_forked:
            self._templates.append(host)
        else:
            host.close()
        return description

    def take(self, seeds: Sequence[int], rows: int = 1) -> list[AnyHost]:
        reused = [self._idle.pop() for _ in seeds[: len(self._idle)]]
        hosts = list(reused)
        try:
            for host in reused:
                host.send("wrap_again")
            for seed in seeds[len(reused) :]:
                hosts.append(self._new_host())
                hosts[-1].send("build", range(rows), seed)
            with preserving_globals():
                replies(hosts)
        except BaseException:
            for host in hosts:
                host.close()
            raise
        return hosts

    def try_out(self, rows: int) -> str | None:
        """Raises for the mistakes that a few steps show. Returns what would make evaluations mislead."""
        (first,), (second, *again) = (
            self._starts(rows, 1),
            self._starts(rows, 1 if self.recipe.is_vector else 2),
        )
        if digest(first[:1]) != digest(second[:1]):
            return (
                f"{self.recipe.spec.id} starts differently each time for one seed, so the run cannot be "
                "repeated, and evaluations do not compare like with like. Call super().reset(seed=seed) in "
                "reset, and draw every random number from self.np_random."
                + " Or give the factory an argument named seed."
                * self.recipe.is_vector
            )
        if again and digest(first) == digest(second) and not data_equivalence(first, again[0]):
            return (
                f"{self.recipe.spec.id} plays its second episode differently from its first, for one seed. "
                "Each evaluation episode is the first of a new env, so the scores may not stand for the "
                "whole task. If the env steps through a dataset or a list of levels, draw the item from "
                "self.np_random in reset. For a curriculum, choose the level with env.eval_kwargs."
            )
        return None

    def _starts(self, rows: int, times: int) -> list[Any]:
        """The first steps of a new env, which is reset with one seed so many times."""
        (host,) = self.take([0], rows)
        with closing(host), preserving_globals():
            return [host.ask("try_out", rows, 0, _STEPS_TRIED) for _ in range(times)]

    def give_back(self, host: AnyHost) -> None:
        if self._is_reusable and not getattr(host, "last_request", None):
            self._idle.append(host)
        else:
            host.close()

    def close(self) -> None:
        for hosts in (self._idle, self._templates):
            while hosts:
                hosts.pop().close()


def _can_be_sent(recipe: Recipe) -> bool:
    """A class of the main script travels with its globals, and those may include a socket."""
    with suppress(TypeError, pickle.PicklingError):
        return bool(cloudpickle.dumps(recipe))
    return False


def choose_workers(recipe: Recipe, n: int) -> int:
    """`env.workers=auto`. A single env is never timed: its simulator may allow no second instance."""
    most = min(n, usable_cpus())
    if most < 2 or recipe.is_vector:
        return 0
    hosts = IsolatedHosts(recipe, f"a trial of {recipe.spec.id}")
    try:
        (host,) = hosts.take([0])
        with closing(host), preserving_globals():
            step = host.ask("time_a_step")
    except Exception:  # training meets the same error, with a plainer traceback
        return 0
    finally:
        hosts.close()
    # Each process has its own global generators and modules, so there a timing would decide what is learned.
    return most if step and step >= _COSTLY_STEP_SECONDS and step * n >= _COSTLY_VECTOR_STEP_SECONDS else 0


class EpisodePool(VecEnv):
    """A vector env whose rows each play one episode. A row without one gives a constant observation.

    The policy thus sees a batch of one shape however many envs there are, and rounds and samples alike.
    """

    rows_a_host = 1

    def __init__(self, hosts: IsolatedHosts, rows: int) -> None:
        self.recipe, self._hosts = hosts.recipe, hosts
        self._playing: dict[int, AnyHost] = {}
        self.description = own = hosts.warm_up(self.rows_a_host)
        self.render_mode, observation_space = own.render_mode, zero_based(own.observation_space)
        super().__init__(rows, copy.deepcopy(observation_space), copy.deepcopy(zero_based(own.action_space)))
        self.metadata = own.metadata
        sampled = copy.deepcopy(observation_space)
        sampled.seed(0)
        self._blank = batch(observation_space, [sampled.sample()])

    def deal(self, seeds: Mapping[int, int]) -> None:
        """Gives each of these rows a new env, which the next `reset` starts from its seed."""
        self.end_episodes()
        self._first_seeds = seeds
        self._playing = dict(zip(seeds, self._hosts.take(list(seeds.values())), strict=True))

    def running_scores(self) -> dict[int, tuple[float, int]]:
        return {row: host.ask("running_scores")[0] for row, host in self._playing.items()}

    def end_episodes(self) -> None:
        while self._playing:
            self._hosts.give_back(self._playing.popitem()[1])

    def reset(self) -> VecEnvObs:
        for row, host in self._playing.items():
            host.send("reset", [self._first_seeds[row]], [None])
        results = dict(zip(self._playing, replies(self._playing.values()), strict=True))
        return join([results[row][0] if row in results else self._blank for row in range(self.num_envs)])

    def step_async(self, actions: np.ndarray) -> None:
        for row, host in self._playing.items():
            host.send("step", actions[row : row + 1])

    def step_wait(self) -> VecEnvStepReturn:
        observations, infos = [self._blank] * self.num_envs, [{} for _ in range(self.num_envs)]  # type: ignore[var-annotated]
        rewards, dones = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        for row, result in zip(list(self._playing), replies(self._playing.values()), strict=True):
            observations[row], (rewards[row],), (dones[row],), (infos[row],), _ = result
            if dones[row] and "episode" in infos[row]:
                self._hosts.give_back(self._playing.pop(row))
        return (
            copy.deepcopy(observations[0]) if self.num_envs == 1 else join(observations),
            rewards,
            dones,
            infos,
        )

    def close(self) -> None:
        self.end_episodes()

    def has_attr(self, attr_name: str) -> bool:
        return all(self._ask_rows(None, "has_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode":  # which SB3 asks for before there is an env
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

    def _ask_rows(self, indices: VecEnvIndices, method: str, *args: Any) -> list[Any]:
        """A row without an episode repeats another's answer, such as its mask of actions."""
        rows = list(self._get_indices(indices))
        asked = [row for row in rows if row in self._playing]
        if not asked and method != "set_attr":
            asked = list(self._playing)[:1]
        answers = {row: self._playing[row].ask(method, [0], *args)[0] for row in asked}
        return [answers.get(row, next(iter(answers.values()), None)) for row in rows]


class VectorEpisodePool(EpisodePool):
    """The rows of one new vector env, all of which go on stepping until the last episode has ended."""

    def __init__(self, hosts: IsolatedHosts, rows: int) -> None:
        self.rows_a_host = rows
        super().__init__(hosts, rows)

    def deal(self, seeds: Mapping[int, int]) -> None:
        self.end_episodes()
        self._seed = seeds[0]
        self._playing = dict(enumerate(self._hosts.take([self._seed], self.num_envs)))

    def running_scores(self) -> dict[int, tuple[float, int]]:
        return dict(enumerate(self._playing[0].ask("running_scores")))

    def reset(self) -> VecEnvObs:
        seeds = [self._seed + row for row in range(self.num_envs)]
        return self._playing[0].ask("reset", seeds, [None] * self.num_envs)[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._playing[0].send("step", actions)

    def step_wait(self) -> VecEnvStepReturn:
        return self._playing[0].receive()[:4]

    def _ask_rows(self, indices: VecEnvIndices, method: str, *args: Any) -> list[Any]:
        return list(self._playing[0].ask(method, list(self._get_indices(indices)), *args))
