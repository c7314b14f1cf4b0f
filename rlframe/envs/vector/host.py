"""A host whose envs are the rows of one vector env."""

import itertools
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rlframe.envs.host import Description, Host, step_limit_of, warning_if_it_cannot_close
from rlframe.envs.spaces import row_of
from rlframe.envs.validation import (
    EnvError,
    check_observation,
    describe_unsaved_statistics,
    unsaved_statistics,
)
from rlframe.envs.vector.base import HostedVector, Step
from rlframe.envs.vector.gymnasium import AtariVector, GymnasiumVector
from rlframe.envs.wrappers import layers_of


class VectorHost(Host):
    """Answers the same requests as `Host`, through an adapter from this package."""

    _vector: HostedVector

    @property
    def description(self) -> str:
        return f"the vector env {self.recipe.spec.id}"

    def skip_episodes(self, counts: Sequence[int], seed: int, reseed: bool) -> None:
        if envs := self.gym_envs():
            for row, (env, count) in enumerate(zip(envs, counts, strict=True)):
                if not reseed:  # the next reset has no seed in any row, so the first task is skipped too
                    env.reset(seed=seed + row)
                for _ in range(count):
                    env.reset(seed=seed if reseed else None)
        else:  # the rows can only be reset together
            for _ in range(counts[0] // len(counts)):
                self._vector.reset(seed, None)

    def call_envs(self, method: str, indices: Sequence[int], args: tuple, record: bool = False) -> list[Any]:
        if method == "get_attr" and args[0] == "render_mode":  # SB3 asks every vector env for it
            return [self._render_mode()] * len(indices)
        results = getattr(self._vector, method)(indices, *args)
        return [None] * len(indices) if method == "set_attr" else results

    def running_scores(self) -> list[tuple[float, int]]:
        return self._vector.running_scores()

    def gym_envs(self) -> list[Any] | None:
        return self._vector.sub_envs()

    def layers(self) -> dict[str, Any]:
        layers = [*reversed(self._vector.layers()), self._vector]
        named = {f"vector.{depth}{type(layer).__name__}": layer for depth, layer in enumerate(layers)}
        for index, env in enumerate(self.gym_envs() or ()):
            named |= {f"vector.env{index}.{depth}": layer for depth, layer in enumerate(layers_of(env))}
        return named

    def start(self) -> tuple[bool, bool]:
        """A user's factory counts as user code, since its envs may draw from the global generators."""
        is_users, uses_torch = super().start()
        return is_users or not self.recipe.spec.vector_entry_point, uses_torch

    def close(self) -> None:
        if vector := vars(self).pop("_vector", None):
            with warning_if_it_cannot_close(self.description):
                vector.env.close()

    def _build(self, indices: range, seed: int) -> Description:
        recipe, made = self.recipe, self.recipe.make_vector(len(indices), seed)
        vec_env = sys.modules.get("stable_baselines3.common.vec_env")
        try:
            if isinstance(made, VectorEnv):
                vector: HostedVector = (AtariVector if recipe.is_atari else GymnasiumVector)(made, recipe)
            elif vec_env and isinstance(made, vec_env.VecEnv):
                from rlframe.envs.vector.sb3 import Sb3Vector  # imported late, since it needs torch

                vector = Sb3Vector(made, recipe)
            else:
                raise EnvError(
                    f"{recipe.spec.id} takes num_envs, so it must give a Gymnasium VectorEnv or an SB3 "
                    f"VecEnv, and it gave a {type(made).__name__}",
                    "Return one of those. For a single env, register the function with gymnasium.register, "
                    "or name one that does not take num_envs.",
                )
            if vector.num_envs != len(indices):
                raise EnvError(
                    f"{recipe.spec.id} was asked for num_envs={len(indices)}, and gave {vector.num_envs}",
                    "env.n counts the rows of the vector env, so each agent of a multi-agent env counts as "
                    "one. Choose an env.n that the factory can give.",
                )
        except BaseException:
            with suppress(Exception):
                made.close()
            raise
        self._vector, envs = vector, vector.sub_envs()
        limit = getattr(vector.layers()[-1], "max_episode_steps", recipe.max_episode_steps)
        limit = step_limit_of(envs[0]) if envs else limit
        return Description(
            vector.observation_space,
            vector.action_space,
            dict(getattr(made, "metadata", {})),
            self._render_mode(),
            limit if isinstance(limit, int) else None,
            vector.has_reset_steps and len(indices) > 1,
            vector.has_independent_rows(),
            vector.warnings + self._unsaved_statistics(made),
        )

    def _unsaved_statistics(self, made: Any) -> list[str]:
        """Messages about normalising wrappers. `made` is the factory's env, beneath `env.wrappers`."""
        env_id, layers = self.recipe.spec.id, self._vector.layers_down_to_first_env()
        # An SB3 VecEnv's returns are those that its Monitor sums.
        monitors = [each for each in layers if type(each).__name__ == "Monitor"]
        scorer = monitors[0] if monitors and not isinstance(made, VectorEnv) else made
        found = unsaved_statistics(
            env_id, layers, itertools.dropwhile(lambda each: each is not scorer, layers)
        )
        are_in_workers = any(
            cls.__name__ in ("AsyncVectorEnv", "SubprocVecEnv") for cls in type(layers[-1]).__mro__
        )
        if found or not are_in_workers:
            return found
        # Wrappers in other processes show only through their attributes.
        signs = {"NormalizeObservation": "obs_rms", "NormalizeReward": "return_rms"}
        return [
            describe_unsaved_statistics(env_id, wrapper)
            for wrapper, attribute in signs.items()
            if not any(hasattr(layer, attribute) for layer in layers[:-1] if isinstance(layer, VectorEnv))
            and all(self._vector.has_attr([0], name)[0] for name in (attribute, "update_running_mean"))
            and self._vector.get_attr([0], "update_running_mean")[0]
        ]

    def _render_mode(self) -> str | None:
        return self.recipe.kwargs.get("render_mode") or getattr(self._vector.env, "render_mode", None)

    def _reset(self, seeds: Sequence[int | None], options: Sequence[Any]) -> tuple[Any, Sequence[dict]]:
        observations, infos = self._vector.reset(seeds[0], options[0])
        check_observation(self.recipe.spec.id, row_of(observations, 0), self._vector.observation_space)
        return observations, infos

    def _step(self, actions: np.ndarray) -> Step:
        return self._vector.step(actions)
