"""The raw score of an episode."""

from typing import Any, SupportsFloat

import gymnasium as gym


class HiddenWrapper(gym.Wrapper):
    """One of rlframe's own, whose attributes must not be found in place of the env's."""

    def has_wrapper_attr(self, name: str) -> bool:
        return self.env.has_wrapper_attr(name)

    def get_wrapper_attr(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        return self.env.set_wrapper_attr(name, value, force=force)


class Tally(HiddenWrapper):
    """Sums rewards beneath the wrappers that clip them or end an episode at a lost life."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.score, self.length, self.resets = 0.0, 0, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self.score, self.length, self.resets = 0.0, 0, self.resets + 1
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        self.score += float(result[1])
        self.length += 1
        return result
