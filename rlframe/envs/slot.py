"""One env with its wrappers: it resets itself, reports raw scores, and can be saved mid-episode."""

import copy
import math
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from rlframe.envs.factory import Recipe
from rlframe.envs.fields import Fields, offers_state
from rlframe.envs.journal import Journal, RestoreError, digest, is_from_library
from rlframe.envs.seeding import global_states, preserving_globals
from rlframe.envs.tally import Tally
from rlframe.errors import RunError

# An env whose attributes pickle to more than this is journaled instead. A MuJoCo model is megabytes
# that never change; a user's env gets more room, since attributes restore more than a replay can.
_MAX_LIBRARY_BYTES = 1 << 16
_MAX_USER_BYTES = 1 << 24
_BUILT_WITH_THE_ENV = ("env", "spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs")
_PROBE_STEPS = 3


class Slot:
    """Outermost first: env.wrappers, Tally, the wrappers of gym.make, Journal, the bare env."""

    def __init__(self, recipe: Recipe, *, for_eval: bool = False) -> None:
        self._recipe, self._for_eval = recipe, for_eval
        self._build()

    def _build(self) -> None:
        made = self._recipe.make()
        self._bare = made.unwrapped
        self._journal = Journal(self._bare)
        self.tally = Tally(made)
        next(layer for layer in _wrappers(self.tally) if layer.env is self._bare).env = self._journal
        self.env = self._recipe.wrap(self.tally)
        self._method_chosen = self._for_eval
        if self._for_eval:
            self._journal.stop_recording()
            self._as_built = self._bare_fields().save() if self._has_plain_fields() else None

    def reset(self, seed: int | None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:  # for envs that sample their own spaces
            self._bare.action_space.seed(seed)
            self._bare.observation_space.seed(seed)
        result = self.env.reset(seed=seed, **({"options": options} if options else {}))
        if not self._method_chosen:  # only now, since many envs start their simulator at the first reset
            self._method_chosen = True
            if offers_state(self._bare) or self._has_plain_fields():
                self._journal.stop_recording()
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, dict[str, Any], dict[str, Any] | None]:
        """As in SB3's vector envs; the last item is the info of the reset, if there was one."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not math.isfinite(reward):
            if not np.isfinite(action).all():
                raise RunError(
                    f"Training diverged: the policy chose {action}. Try a lower algo.learning_rate."
                )
            raise RunError(f"{self._recipe.spec.id} returned the reward {reward} for the action {action}.")
        info = {**info, "TimeLimit.truncated": truncated and not terminated}
        if not (terminated or truncated):
            return observation, reward, False, info, None
        info["terminal_observation"] = copy.deepcopy(observation)
        info.pop("episode", None)
        episode, resets = {"r": round(self.tally.score, 6), "l": self.tally.length}, self.tally.resets
        observation, reset_info = self.env.reset()
        if self.tally.resets != resets:  # otherwise only a life was lost, and the game goes on
            info["episode"] = episode
        return observation, reward, True, info, reset_info

    def is_wrapped(self, wrapper_class: type) -> bool:
        return any(isinstance(layer, wrapper_class) for layer in _wrappers(self.env))

    def rewind(self) -> None:
        """Forgets earlier evaluations, which a resumed run would not have had."""
        if not self.tally.resets:
            return
        if self._as_built:
            self._bare_fields().load(self._as_built)
        elif not is_from_library(self._bare):  # whose resets are known to be complete
            self.env.close()
            self._build()
            return
        self.env = self._recipe.wrap(self.tally)

    def save(self) -> bytes:
        state: dict[str, Any] = {"journal": None, "lost": None}
        if self._journal.is_complete:
            state |= {"journal": self._journal.save(), "fields": self._fields(with_bare=False).save()}
        elif not self._journal.recording:
            state["fields"] = self._fields(with_bare=True).save()
        else:
            try:
                state["fields"] = self._fields(with_bare=True).save(complete=True)
            except Exception:
                state["lost"] = "it cannot be pickled, and its episode has outgrown the journal"
        return pickle.dumps(state | {"generator": self._bare.np_random.bit_generator.state})

    def load(self, saved: bytes) -> bool:
        """Restores and verifies. Returns whether the env was seen to draw from the global generators."""
        state = pickle.loads(saved)
        if state["lost"]:
            raise RestoreError(state["lost"])
        if state["journal"]:
            self._journal.replay(state["journal"])
            self._load_fields(state)
            return self._journal.uses_globals
        # If the saved state is all that the future depends on, the future is the same twice.
        futures = []
        for _ in range(2):
            self._load_fields(state)
            futures.append(self._probe())
        self._load_fields(state)
        if futures[0] != futures[1]:
            raise RestoreError("it depends on something outside its attributes, and went two ways from them")
        return futures[0][1]

    def _load_fields(self, state: dict[str, Any]) -> None:
        if not state["journal"]:
            self._journal.forget_episode()
        self._fields(with_bare=True).load(state["fields"])
        self._bare.np_random.bit_generator.state = state["generator"]

    def _probe(self) -> tuple[str, bool]:
        """A digest of the next few steps and a reset, and whether they moved the global generators."""
        actions = copy.deepcopy(self.env.action_space)
        actions.seed(0)
        seen: list[Any] = []
        with preserving_globals():
            before = global_states()
            with suppress(Exception):  # an env may refuse a sampled action
                for _ in range(_PROBE_STEPS):
                    seen.append(digest(self.step(actions.sample())[:3]))
            seen.append(self.env.reset()[0])
            return digest(seen), global_states() != before

    def _has_plain_fields(self) -> bool:
        limit = _MAX_LIBRARY_BYTES if is_from_library(self._bare) else _MAX_USER_BYTES
        with suppress(Exception):
            return not offers_state(self._bare) and bool(
                self._bare_fields().save(complete=True, max_bytes=limit)
            )
        return False

    def _bare_fields(self) -> Fields:
        return Fields({"env": self._bare}, skip=_BUILT_WITH_THE_ENV)

    def _fields(self, with_bare: bool) -> Fields:
        # Named by class, so that a wrapper that a later Gymnasium adds does not shift the others.
        layers: dict[str, Any] = {}
        for layer in _wrappers(self.env):
            if layer is not self._journal:
                name = type(layer).__name__
                layers[name + "+" * sum(key.rstrip("+") == name for key in layers)] = layer
        context = {"env": self._bare, "journal": self._journal}
        return Fields(layers | ({"env": self._bare} if with_bare else {}), context, _BUILT_WITH_THE_ENV)


def _wrappers(env: gym.Env) -> Iterator[gym.Wrapper]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
