"""The vector env: `env.n` envs shared out among hosts."""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from rlframe.envs.factory import Recipe
from rlframe.envs.worker import InProcess, Worker


class EnvPool(VecEnv):
    """Steps like SB3's DummyVecEnv over Monitor, whatever the number of workers."""

    def __init__(self, recipe: Recipe, n: int, workers: int, seed: int, *, for_eval: bool = False) -> None:
        self.recipe, self.workers = recipe, workers
        self.on_episode: Callable[[dict[str, Any]], None] = lambda episode: None
        bounds = [n * index // max(workers, 1) for index in range(max(workers, 1) + 1)]
        self._shares = [slice(*pair) for pair in itertools.pairwise(bounds)]
        self._hosts: list[InProcess | Worker] = []
        try:
            for share in self._shares:
                description = f"envs {share.start} to {share.stop - 1} of {recipe.spec.id}"
                self._hosts.append(Worker(description) if workers else InProcess())
            builds = [
                (recipe, share.stop - share.start, seed + share.start, for_eval) for share in self._shares
            ]
            # Copies, so that in-process too the model's random actions leave the first env's space alone.
            super().__init__(n, *copy.deepcopy(self._ask("build", builds)[0]))
        except BaseException:
            self.close()
            raise
        self.metadata = self.get_attr("metadata", 0)[0]

    def reset(self) -> VecEnvObs:
        replies = self._ask("reset", [(self._seeds[share], self._options[share]) for share in self._shares])
        self._reset_seeds()
        self._reset_options()
        observations, infos = zip(*replies, strict=True)
        self.reset_infos = _chain(infos)
        return _join(observations)

    def step_async(self, actions: np.ndarray) -> None:
        for host, share in zip(self._hosts, self._shares, strict=True):
            host.send("step", actions[share])

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos, reset_infos = zip(*self._replies(self._hosts), strict=True)
        all_dones, all_infos = _join(dones), _chain(infos)
        if all_dones.any():
            for index, reset_info in enumerate(_chain(reset_infos)):
                if reset_info is not None:
                    self.reset_infos[index] = reset_info
                    if "episode" in all_infos[index]:
                        self.on_episode(all_infos[index]["episode"])
        return _join(observations), _join(rewards), all_dones, all_infos

    def rewind(self, seed: int) -> None:
        """Makes an evaluation pool as it was built, with env i about to start from `seed + i`."""
        self._ask("rewind", [(seed + share.start,) for share in self._shares])
        self.seed(seed)

    def running_scores(self) -> list[tuple[float, int]]:
        """The raw return and the length of each env's open episode."""
        return _chain(self._ask("running_scores", [()] * len(self._hosts)))

    def save(self) -> dict[str, Any]:
        envs, generators = zip(*self._ask("save", [()] * len(self._hosts)), strict=True)
        return {"envs": _chain(envs), "generators": generators, "workers": self.workers}

    def load(self, state: dict[str, Any]) -> list[bool | str]:
        """For each env, why it could not be restored, or else whether it uses the global generators."""
        generators = state["generators"] if state["workers"] == self.workers else [None] * len(self._hosts)
        requests = [(state["envs"][share], own) for share, own in zip(self._shares, generators, strict=True)]
        return _chain(self._ask("load", requests))

    def close(self) -> None:
        while self._hosts:
            self._hosts.pop().close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._ask_envs(None, "has_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._ask_envs(indices, "get_attr", attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._ask_envs(indices, "set_attr", attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._ask_envs(indices, "call", method_name, args, kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        if wrapper_class is Monitor:  # SB3 asks in order to know whether infos report episodes
            return [True for _ in self._get_indices(indices)]
        return self._ask_envs(indices, "is_wrapped", wrapper_class)

    def _ask(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        for host, own in zip(self._hosts, arguments, strict=True):
            host.send(method, *own)
        return self._replies(self._hosts)

    def _ask_envs(self, indices: VecEnvIndices, method: str, *args: Any) -> list[Any]:
        wanted = [index % self.num_envs for index in self._get_indices(indices)]
        asked, order = [], []
        for host, share in zip(self._hosts, self._shares, strict=True):
            if own := [index for index in wanted if share.start <= index < share.stop]:
                host.send(method, [index - share.start for index in own], *args)
                asked.append(host)
                order += own
        answers = dict(zip(order, _chain(self._replies(asked)), strict=True))
        return [answers[index] for index in wanted]

    @staticmethod
    def _replies(hosts: Iterable[InProcess | Worker]) -> list[Any]:
        """Reads every reply before raising, so that none is taken for the answer to the next request."""
        replies, errors = [], []
        for host in hosts:
            try:
                replies.append(host.receive())
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return replies


def _chain(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(lists))


def _join(batches: Sequence[Any]) -> Any:
    if len(batches) == 1:
        return batches[0]
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)
