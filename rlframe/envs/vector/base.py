"""The base class of the adapters for vector envs. It validates their arrays and scores their episodes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from rlframe.envs.episodes import episode_info
from rlframe.envs.spaces import shaped
from rlframe.envs.validation import EnvError, describe_value, refuse_reward
from rlframe.envs.wrappers import layers_of

Step = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]], dict[int, dict[str, Any]]]
"""Observations, rewards, dones, infos, and by row the infos of any resets."""

RESET_STEP = "is_reset_step"
"""The key in `info` that marks a step which the env spent on a reset. Such a step is not a transition."""


class HostedVector:
    """Makes a vector env step like SB3's DummyVecEnv over Monitor. Each of its envs is called a row."""

    observation_space: spaces.Space
    action_space: spaces.Space
    """Both spaces are those of a single row."""
    has_reset_steps = False

    def __init__(self, env: Any, env_id: str) -> None:
        self.env, self.id, self.num_envs = env, env_id, int(env.num_envs)
        self.warnings: list[str] = []
        self._scores, self._began_at = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        self._added_by_wrappers = np.zeros(self.num_envs)
        self._steps = 0

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, list[dict[str, Any]]]:
        raise NotImplementedError

    def step(self, actions: np.ndarray) -> Step:
        raise NotImplementedError

    def get_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        raise NotImplementedError

    def set_attr(self, indices: Sequence[int], name: str, value: Any) -> None:
        raise NotImplementedError

    def env_method(self, indices: Sequence[int], name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        raise NotImplementedError

    def layers(self) -> list[Any]:
        """The wrappers from the outside in, rlframe's own included, and then the vector env."""
        raise NotImplementedError

    def has_independent_rows(self) -> bool:
        """Whether each row is known to play the same task whatever `num_envs` is."""
        raise NotImplementedError

    def sub_envs(self) -> list[Any] | None:
        """The Gymnasium env of each row, or None if the vector env holds none in this process."""
        envs = getattr(self.layers()[-1], "envs", None)
        return envs if isinstance(envs, list) and len(envs) == self.num_envs else None

    def layers_down_to_first_env(self) -> list[Any]:
        """`layers`, followed by the wrappers and the env of the first row, if the rows are Gymnasium envs."""
        envs = self.sub_envs()
        return [*self.layers(), *(layers_of(envs[0]) if envs else ())]

    def has_attr(self, indices: Sequence[int], name: str) -> list[bool]:
        with suppress(AttributeError):
            return [True for _ in self.get_attr(indices, name)]
        return [False] * len(indices)

    def is_wrapped(self, indices: Sequence[int], wrapper_class: type) -> list[bool]:
        return [any(isinstance(each, wrapper_class) for each in self.layers_down_to_first_env())] * len(
            indices
        )

    def running_scores(self) -> list[tuple[float, int]]:
        return list(zip(self._scores.tolist(), (self._steps - self._began_at).tolist(), strict=True))

    def _start_episodes(self, rows: Any = slice(None)) -> None:
        self._scores[rows], self._began_at[rows] = 0.0, self._steps
        self._added_by_wrappers[rows] = 0.0

    def _score(self, rewards: np.ndarray, raw: np.ndarray | None = None) -> None:
        """Adds a step's rewards to the returns. `raw` are the rewards beneath `env.wrappers`, if any."""
        self._scores += rewards if raw is None else raw
        if raw is not None:
            self._added_by_wrappers += rewards - raw
        self._steps += 1

    def _end_episodes(self, rows: np.ndarray) -> list[dict[str, Any]]:
        lengths = self._steps - self._began_at[rows]
        columns = (self._scores[rows].tolist(), lengths.tolist(), self._added_by_wrappers[rows].tolist())
        self._start_episodes(rows)
        return list(map(episode_info, *columns))

    def _observations(self, given: Any, count: int | None = None, space: spaces.Space | None = None) -> Any:
        """Validates and copies a batch, since the env may write its next step into the same memory."""
        count, space = count or self.num_envs, self.observation_space if space is None else space
        if isinstance(space, spaces.Dict):
            if not isinstance(given, Mapping) or not given.keys() >= space.keys():
                actual = describe_value(given)
                finding = f"{self.id}: observations must be a dict of {list(space)}, and are {actual}"
                raise EnvError(finding, "Return one array for each key, with a row for each env.")
            return {key: self._observations(given[key], count, part) for key, part in space.items()}
        try:
            if len(rows := np.array(as_numpy(given), space.dtype, order="C")) == count:
                return shaped(rows, space)
        except (TypeError, ValueError):
            pass
        raise EnvError(
            f"{self.id}: observations must have the shape {(count, *(space.shape or ()))}, "
            f"and are {describe_value(given)}",
            "Return a row for each env, in the shape of the space that it declares for one.",
        )

    def _per_env(self, given: Any, name: str, dtype: type) -> np.ndarray:
        try:
            return np.array(as_numpy(given), dtype).reshape(self.num_envs)
        except (TypeError, ValueError):
            finding = (
                f"{self.id}: {name} must have the shape ({self.num_envs},), and are {describe_value(given)}"
            )
            raise EnvError(finding, "Return one value for each env.") from None

    def _rewards(self, given: Any, actions: np.ndarray) -> np.ndarray:
        rewards = self._per_env(given, "rewards", np.float64)
        if not math.isfinite(rewards.dot(rewards)):
            for row in np.flatnonzero(~np.isfinite(rewards)):
                refuse_reward(self.id, rewards[row], actions[row])
        return rewards

    def _refuse_truncation(self, key: str) -> None:
        raise EnvError(
            f"{self.id} truncated an episode and reset it in the same step, without its last observation",
            f'SB3 bootstraps the return from that observation. Put it in info["{key}"].',
        )

    def _frames(self, rendered: Any, indices: Sequence[int]) -> list[Any]:
        """A frame for each index. Some envs render one picture for all rows, or only the first row."""
        if rendered is None or getattr(rendered, "ndim", None) == 3:
            return [as_numpy(rendered) for _ in indices]
        return [as_numpy(rendered[min(index, len(rendered) - 1)]) for index in indices]


def as_numpy(value: Any) -> Any:
    """Converts torch tensors to arrays, also inside a dict, and leaves other values as they are."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, Mapping):
        return {key: as_numpy(part) for key, part in value.items()}
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value
