"""The Gymnasium wrappers that rlframe puts around each env.

Stored snapshots use the names of these classes and of their attributes as keys, so none can be renamed.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]

_BOX2D = "gymnasium.envs.box2d."


def layers_of(env: gym.Env) -> Iterator[gym.Env]:
    """The wrappers from the outside in, and then the bare env."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def with_held_envs(layers: Iterable[Any]) -> list[Any]:
    """The layers, and all envs that they hold in an attribute, alone or in a list, a tuple or a dict."""
    found = list(layers)
    seen = set(map(id, found))
    for layer in found:  # which grows on the way
        for value in getattr(layer, "__dict__", {}).values():
            group = value.values() if isinstance(value, dict) else value
            for held in group if isinstance(value, dict | list | tuple) else [value]:
                if not isinstance(held, gym.Env):
                    break  # so that a long list of data costs nothing
                if id(held) not in seen:
                    seen.add(id(held))
                    found.append(held)
    return found


def is_gymnasiums_box2d(env: gym.Env) -> bool:
    return any(cls.__module__.startswith(_BOX2D) for cls in type(env).__mro__)


def around_simulator(bare: gym.Env) -> gym.Env:
    """Adds the wrapper that Atari or Box2D needs in order to be restored from a snapshot."""
    if type(vars(bare).get("ale")).__name__ == "ALEInterface":
        return AtariState(bare)
    reuses_world = any(cls.__name__ in ("BipedalWalker", "CarRacing") for cls in type(bare).__mro__)
    return NewBox2dWorld(bare) if reuses_world and is_gymnasiums_box2d(bare) else bare


class HiddenWrapper(gym.Wrapper):
    """A wrapper that `get_wrapper_attr` and `set_wrapper_attr` skip, so it hides no attribute of the env."""

    def has_wrapper_attr(self, name: str) -> bool:
        return self.env.has_wrapper_attr(name)

    def get_wrapper_attr(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        return self.env.set_wrapper_attr(name, value, force=force)


class RawScore(HiddenWrapper):
    """Sums an episode's rewards beneath the wrappers that clip them or end the episode at a lost life."""

    awaits_a_number = False
    """Whether the last reward was a vector, which an outer wrapper has yet to turn into a number."""
    added_by_wrappers = 0.0
    """The return that the agent got, minus `score`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.score, self.length, self.resets = 0.0, 0, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self.score, self.length, self.resets = 0.0, 0, self.resets + 1
        self.added_by_wrappers = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> StepResult:
        result = self.env.step(action)
        try:
            self.score += float(result[1])
        except (TypeError, ValueError):
            self.awaits_a_number = True
            self.offer(result[1])
        self.length += 1
        return result

    def offer(self, reward: Any) -> None:
        """Adds `reward` to the score if it is a single number."""
        with suppress(TypeError, ValueError):
            self.score += float(np.asarray(reward).item())
            self.awaits_a_number = False


class LateScore(HiddenWrapper):
    """Passes a reward to RawScore once the wrapper beneath has combined several objectives into a number."""

    def __init__(self, env: gym.Env, score: RawScore) -> None:
        super().__init__(env)
        self._score = score

    def step(self, action: Any) -> StepResult:
        result = self.env.step(action)
        if self._score.awaits_a_number:
            self._score.offer(result[1])
        return result


class SeedEveryReset(HiddenWrapper):
    """Implements `env.seed_resets`, for envs that seed themselves at random whenever a reset has no seed."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._seeds: np.random.Generator | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self._seeds = np.random.default_rng([seed, 1])  # a stream apart from the env's own
        elif self._seeds:
            seed = int(self._seeds.integers(2**31))
        return self.env.reset(seed=seed, options=options)


class NewBox2dWorld(HiddenWrapper):
    """Gives each episode a new world. In a reused one, the order of contacts depends on earlier episodes."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        bare: Any = self.env
        if getattr(bare, "terrain", None) or getattr(bare, "road", None):
            bare._destroy()
            bare.world = type(bare.world)(gravity=tuple(bare.world.gravity))
        return self.env.reset(seed=seed, options=options)


class AtariState(HiddenWrapper):
    """Saves and loads the Atari emulator.

    ALE's own state lacks the previous action, which sticky actions repeat. Loading therefore replays the last
    few frames first.
    """

    _STEPS = 32

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.emulator = vars(env)["ale"]
        self._recent: list[tuple[Any, list[Any]]] = []
        """Two states of the emulator, each with the actions that followed it. None stands for a reset."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if seed is None:
            self._note(None)
        else:
            self._recent = []
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> StepResult:
        self._note(np.copy(action) if isinstance(action, np.ndarray) else int(action))
        return self.env.step(action)

    def state_dict(self) -> Any:
        return self.emulator.cloneState(include_rng=True)

    def load_state_dict(self, state: Any) -> None:
        bare: Any = self.env
        if self._recent:
            self.emulator.restoreState(self._recent[0][0])
        generator = bare.np_random.bit_generator.state  # a random frame skip would advance it
        for action in (action for _, actions in self._recent for action in actions):
            self.emulator.reset_game() if action is None else bare.step(action)
        bare.np_random.bit_generator.state = generator
        self.emulator.restoreState(state)

    def _note(self, action: Any) -> None:
        if not self._recent or len(self._recent[-1][1]) == self._STEPS:
            self._recent = [*self._recent[-1:], (self.state_dict(), [])]
        self._recent[-1][1].append(action)
