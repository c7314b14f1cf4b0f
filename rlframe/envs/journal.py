"""Bringing a simulator that cannot be pickled back to mid-episode, by playing the episode again."""

import copy
import hashlib
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from rlframe.envs.fields import Fields
from rlframe.envs.seeding import global_states, set_global_states
from rlframe.envs.tally import HiddenWrapper

MAX_STEPS = 110_000  # Atari games are cut at 108,000 frames
_MAX_STEPS_ON_GLOBAL_GENERATORS = 5_000  # each such step keeps some 30 kB of generator state
_MAX_FIELD_BYTES = 16_384
_SCALARS = (bool, int, float, str, type(None))
_CONSTANT = {"spec", "metadata", "_ezpickle_args", "_ezpickle_kwargs", "_np_random"}


class RestoreError(Exception):
    """An env did not come back as it was."""


def digest(value: Any) -> str:
    """Of an observation, or of any nesting of arrays and numbers."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return hashlib.sha256("".join(map(digest, value)).encode()).hexdigest()
    array = np.asarray(value)
    return hashlib.sha256(repr(value).encode() if array.dtype == object else array.tobytes()).hexdigest()


def is_from_library(env: gym.Env) -> bool:
    return type(env).__module__.startswith(("gymnasium.", "ale_py."))


class Journal(HiddenWrapper):
    """Sits directly on the bare env and notes all that its current episode depends on.

    Wrappers draw from the env's generator between steps, so each step notes that generator's state.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.recording = True
        self._start: dict[str, Any] | None = None
        self._steps: list[tuple[Any, Any, Any]] = []
        self._max_steps = MAX_STEPS
        self._observation: Any = None
        self._reward_sum = 0.0
        self._is_users = not is_from_library(env)  # the libraries' envs leave the global generators alone
        self._fields = Fields({}, {"env": env})
        self._opaque = set(_CONSTANT)

    @property
    def is_complete(self) -> bool:
        return self._start is not None

    @property
    def uses_globals(self) -> bool:
        return self._start is not None and any([self._start["globals"], *(step[2] for step in self._steps)])

    def stop_recording(self) -> None:
        self.recording = False
        self.forget_episode()

    def forget_episode(self) -> None:
        self._start, self._steps = None, []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        _renew_box2d_world(self.env)
        if not self.recording:
            return self.env.reset(seed=seed, options=options)
        emulator = getattr(self.env, "ale", None)
        start = {
            "arguments": {"seed": seed, "options": copy.deepcopy(options)},
            "fields": self._small_fields(),
            "generator": self.np_random.bit_generator.state,
            # Sticky actions draw from the emulator's own generator, which a reset leaves as it is.
            "emulator": emulator.cloneState(include_rng=True) if emulator else None,
        }
        before = global_states() if self._is_users else None
        self._observation, info = self.env.reset(seed=seed, options=options)
        self._start = start | {"globals": before if before and before != global_states() else None}
        self._steps, self._max_steps, self._reward_sum = [], MAX_STEPS, 0.0
        return self._observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._start is None:
            return self.env.step(action)
        noted_action, generator = copy.copy(action), self.np_random.bit_generator.state
        if self._steps and generator == self._steps[-1][1]:
            generator = self._steps[-1][1]  # one object for a run of equal states keeps the journal small
        before = global_states() if self._is_users else None
        result = self.env.step(action)
        drew = before is not None and before != global_states()
        self._steps.append((noted_action, generator, before if drew else None))
        self._observation = result[0]
        self._reward_sum += float(result[1])
        if drew:
            self._max_steps = _MAX_STEPS_ON_GLOBAL_GENERATORS
        if len(self._steps) > self._max_steps:
            self.forget_episode()
        return result

    def save(self) -> dict[str, Any]:
        return {
            "start": self._start,
            "steps": self._steps,
            "digest": self._digest(),
            "end": self._small_fields(),
        }

    def replay(self, saved: dict[str, Any]) -> None:
        """Moves the global generators: the caller restores them afterwards."""
        start = saved["start"]
        self.recording = True
        self._set_fields(start["fields"])
        if start["emulator"] is not None:
            self.env.ale.restoreState(start["emulator"])  # type: ignore[attr-defined]
        self._set_generators(start["generator"], start["globals"])
        self.reset(**start["arguments"])
        for action, generator, global_generators in saved["steps"]:
            self._set_generators(generator, global_generators)
            self.step(action)
        if self._digest() != saved["digest"]:
            raise RestoreError("playing its episode again led to another observation")
        self._set_fields(saved["end"], after_replay=True)

    def _digest(self) -> str:
        return digest([self._observation, self._reward_sum])

    def _set_generators(self, own: Any, global_generators: Any) -> None:
        self.np_random.bit_generator.state = own
        if global_generators:
            set_global_states(global_generators)

    def _small_fields(self) -> dict[str, Any]:
        """What an env carries from one episode to the next: counters, curricula, its own generators."""
        fields = {}
        for name, value in vars(self.env).items():
            if name in self._opaque:
                continue
            if type(value) in _SCALARS:
                fields[name] = value
            elif self._is_users:  # library envs carry nothing else over, and reset often
                try:
                    fields[name] = self._fields.dumps(value, _MAX_FIELD_BYTES)
                except Exception:
                    self._opaque.add(name)
        return fields

    def _set_fields(self, fields: dict[str, Any], after_replay: bool = False) -> None:
        current = vars(self.env)
        for name, value in fields.items():
            if not isinstance(value, bytes):
                # A None from before the first reset must not replace a simulator that is running now.
                if type(current.get(name)) in _SCALARS:
                    current[name] = value
            # The replay has rebuilt the arrays, and one may be a view into the simulator.
            elif (
                not (after_replay and isinstance(current.get(name), np.ndarray)) and name not in self._opaque
            ):
                current[name] = self._fields.loads(value)


def _renew_box2d_world(env: Any) -> None:
    """BipedalWalker reuses its world, whose contact order then depends on all earlier episodes."""
    if type(env).__name__ == "BipedalWalker" and env.terrain:
        env._destroy()
        env.world = type(env.world)()
