"""Adapts SB3's VecEnv, which already resets in the step that ends an episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
)

from rlframe.envs.episodes import episode_info
from rlframe.envs.factory import Recipe
from rlframe.envs.hybrid import HybridActions, is_hybrid
from rlframe.envs.validation import EnvError, describe_value
from rlframe.envs.vector.base import HostedVector, Step, as_numpy
from rlframe.errors import UsageError


class Sb3Vector(HostedVector):
    def __init__(self, made: VecEnv, recipe: Recipe) -> None:
        super().__init__(made, recipe.spec.id)
        self.observation_space, self.action_space = made.observation_space, made.action_space
        if recipe.wrappers:
            raise UsageError(
                f"env.wrappers cannot wrap {self.id}, an SB3 VecEnv. Apply them inside the factory, "
                "or put a VecEnvWrapper in env.vec_wrappers."
            )
        layers = self.layers()
        if any(isinstance(layer, VecNormalize) for layer in layers):
            raise EnvError(
                f"{self.id} holds a VecNormalize, whose statistics would not be saved with the policy",
                "Leave it out, and set env.normalize=true.",
            )
        self._agents = None
        if isinstance(layers[-1], VectorEnv):
            self._agents = layers[-2].venv = _SuperSuitAgents(layers[-1])
        self._is_monitored = any(isinstance(layer, VecMonitor) for layer in layers) or (
            not self._agents and all(made.env_is_wrapped(Monitor) or [False])
        )

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, list[dict[str, Any]]]:
        if seed is not None:
            (self._agents or self.env).seed(seed)
        if options:
            (self._agents or self.env).set_options(options)
        observations = self._observations(self.env.reset())
        self._start_episodes()
        return observations, [self._reset_info(row) for row in range(self.num_envs)]

    def step(self, actions: np.ndarray) -> Step:
        space = self.action_space
        reply = self.env.step(HybridActions(space).as_list(actions) if is_hybrid(space) else actions)
        if not (isinstance(reply, tuple) and len(reply) == 4):
            finding = (
                f"{self.id}: a VecEnv's step must return four values, and returned {describe_value(reply)}"
            )
            raise EnvError(finding, "Return (observations, rewards, dones, infos).")
        observations, rewards = self._observations(reply[0]), self._rewards(reply[1], actions)
        dones, infos = self._per_env(reply[2], "dones", bool), [dict(info) for info in reply[3]]
        self._score(rewards)
        ended = dones.nonzero()[0]
        # A Monitor lies beneath the wrappers that clip rewards, or end an episode at a lost life.
        over = (
            np.array([row for row in ended if "episode" in infos[row]], int) if self._is_monitored else ended
        )
        for row, episode in zip(over.tolist(), self._end_episodes(over), strict=True):
            theirs = infos[row]["episode"] if self._is_monitored else episode
            score = float(theirs["r"])
            infos[row]["episode"] = theirs | episode_info(score, int(theirs["l"]), episode["r"] - score)
        for info in (infos[row] for row in ended):
            if (last := info.pop("terminal_observation", None)) is not None:
                info["terminal_observation"] = as_numpy(last)
            elif info.get("TimeLimit.truncated"):
                self._refuse_truncation("terminal_observation")
        reset_infos = {row: self._reset_info(row) for row in ended.tolist()}
        return observations, rewards.astype(np.float32), dones, infos, reset_infos

    def get_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        if not self._agents and not self.env.has_attr(name):  # asking would kill a SubprocVecEnv's worker
            raise AttributeError(f"The envs of {self.id} have no attribute {name}")
        return list(self.env.get_attr(name, list(indices)))

    def set_attr(self, indices: Sequence[int], name: str, value: Any) -> None:
        self.env.set_attr(name, value, list(indices))

    def env_method(self, indices: Sequence[int], name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        if name == "render":
            return self._frames(self._agents.env.render() if self._agents else self.env.get_images(), indices)
        return list(self.env.env_method(name, *args, indices=list(indices), **kwargs))

    def layers(self) -> list[Any]:
        layers = [self.env]
        while isinstance(layer := layers[-1], VecEnvWrapper | _SuperSuitAgents):
            layers.append(layer.venv if isinstance(layer, VecEnvWrapper) else layer.env)
        return layers

    def has_independent_rows(self) -> bool:
        return isinstance(self.layers()[-1], DummyVecEnv | SubprocVecEnv)

    def _reset_info(self, row: int) -> dict[str, Any]:
        infos = vars(self.layers()[-1]).get("reset_infos")
        return dict(infos[row]) if infos else {}


class _SuperSuitAgents:
    """Adds seeding and `TimeLimit.truncated` beneath SuperSuit's SB3 wrapper, which lacks both."""

    def __init__(self, env: Any) -> None:
        self.env, self._seed, self._options = env, None, None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)

    def seed(self, seed: Any) -> None:
        self._seed = seed

    def set_options(self, options: Any) -> None:
        self._options = options

    def reset(self) -> Any:
        reply = self.env.reset(seed=self._seed, options=self._options)
        self._seed = self._options = None
        return reply

    def step_wait(self) -> Any:
        reply = _, _, terminations, truncations, infos = self.env.step_wait()
        for info, terminated, truncated in zip(infos, terminations, truncations, strict=True):
            info["TimeLimit.truncated"] = bool(truncated and not terminated)
        return reply
