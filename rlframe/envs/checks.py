"""What `check` asks of an env by itself: that it keeps to Gymnasium's API, and that it repeats."""

import copy
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rlframe.envs.factory import Recipe, creator_of
from rlframe.envs.journal import digest
from rlframe.envs.seeding import seed_globals
from rlframe.envs.workers import Worker
from rlframe.envs.wrappers import SeedEveryReset
from rlframe.text import plural

_MOST_STEPS, _MOST_SECONDS, _EPISODES = 3_000, 2.0, 3
_OLD_GYM = (
    "Return (observation, info) from reset, and (observation, reward, terminated, truncated, info) from "
    "step. shimmy.GymV21CompatibilityV0 wraps an env that was written for the old gym."
)


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["ok", "note", "FAIL"]
    finding: str
    fix: str | None = None


@dataclass(frozen=True)
class Trial:
    """A few episodes under random actions."""

    verdict: Verdict
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0


def check_api(recipe: Recipe) -> Trial:
    return _in_new_process(recipe, _try_api)


def check_repeats(recipe: Recipe, steps: int) -> Verdict:
    """Plays the same actions in several new processes, which differ in one thing at a time."""
    own_seed = os.environ.get("PYTHONHASHSEED", "random")
    hash_seeds = ["1", "2", "3"] if own_seed == "random" else [own_seed]

    def replies(recipe: Recipe, hash_seed: str = hash_seeds[0]) -> list[int]:
        return list(_in_new_process(recipe, _digests_of_replies, steps, PYTHONHASHSEED=hash_seed))

    if (first := replies(recipe)) != (second := replies(recipe)):
        seeded = replace(recipe, wrappers=[SeedEveryReset, *recipe.wrappers])
        if first[0] == second[0] and replies(seeded) == replies(seeded):
            finding = "it takes fresh entropy at each reset that has no seed"
            return Verdict("FAIL", finding, "Set env.seed_resets=true.")
        when = "its first observation differs" if first[0] != second[0] else "its steps differ"
        return Verdict(
            "FAIL",
            f"{when} between two processes, for one seed",
            "Call super().reset(seed=seed) in reset, and draw every random number from self.np_random, not "
            "from an unseeded generator or the clock. For hardware, set env.restore=reset.",
        )
    if any(replies(recipe, other) != first for other in hash_seeds[1:]):
        return Verdict(
            "FAIL",
            "it depends on hash order, which differs between processes",
            "Sort each set before iterating over it, or export PYTHONHASHSEED=0 wherever you start rlframe.",
        )
    return Verdict("ok", f"new processes give the same replies to {plural(len(first), 'call')}")


def _in_new_process(recipe: Recipe, function: Callable[..., Any], *args: Any, **variables: str) -> Any:
    with closing(Worker.spawn(recipe, recipe.spec.id, variables)) as worker:
        return worker.ask("apply", function, *args)


def _build(recipe: Recipe) -> gym.Env:
    creator_of(recipe.spec)
    seed_globals(0)
    env = recipe.wrap(recipe.make())
    env.unwrapped.action_space.seed(0)
    env.unwrapped.observation_space.seed(0)
    return env


def _random_actions(env: gym.Env) -> Iterator[Any]:
    space = copy.deepcopy(env.action_space)
    space.seed(0)
    is_masked = isinstance(space, spaces.Discrete) and env.has_wrapper_attr("action_masks")
    while True:
        mask = np.array(env.get_wrapper_attr("action_masks")(), np.int8) if is_masked else None
        yield np.asarray(space.sample(mask))[()]


def _digests_of_replies(recipe: Recipe, steps: int) -> list[int]:
    with closing(_build(recipe)) as env:
        digests = [digest(env.reset(seed=0)[0])]
        for step, action in zip(range(steps), _random_actions(env), strict=False):
            *reply, _ = env.step(action)
            digests.append(digest(reply))
            if reply[2] or reply[3] or step == steps // 2:
                digests.append(digest(env.reset()[0]))
    return digests


def _try_api(recipe: Recipe) -> Trial:
    with closing(_build(recipe)) as env:
        try:
            return _play(env)
        except (AssertionError, TypeError, ValueError):  # a wrapper may have met a reply of the wrong length
            if problem := _wrong_length(env.unwrapped):
                return Trial(Verdict("FAIL", problem, _OLD_GYM))
            raise


def _play(env: gym.Env) -> Trial:
    began, steps, episodes, note = time.perf_counter(), 0, 0, None
    observation, _ = env.reset(seed=0)
    for action in _random_actions(env):
        if problem := _wrong_shape(observation, env.observation_space):
            return Trial(Verdict("FAIL", problem, "Make observation_space and the observations agree."))
        if not note and not _is_within(observation, env.observation_space):
            note = Verdict("note", "an observation lies outside observation_space", "Widen its bounds.")
        if steps >= _MOST_STEPS or episodes >= _EPISODES or time.perf_counter() - began > _MOST_SECONDS:
            break
        observation, reward, terminated, truncated, info = env.step(action)
        steps += 1
        if np.asarray(reward).size != 1 or not np.isfinite(np.asarray(reward, float)).all():
            return Trial(Verdict("FAIL", f"step returned the reward {reward!r}", "Return one finite number."))
        if not isinstance(info, dict):
            return Trial(
                Verdict("FAIL", f"step returned the info {info!r:.40}", "Return a dict, such as {}.")
            )
        if terminated or truncated:
            episodes += 1
            observation, _ = env.reset()
    if not episodes:
        fix = "If it should have, set env.kwargs.max_episode_steps."
        note = Verdict("note", f"no episode ended in {plural(steps, 'step')}", fix)
    verdict = note or Verdict("ok", f"{plural(steps, 'step')} and {plural(episodes, 'episode')} were sound")
    return Trial(verdict, steps, episodes, time.perf_counter() - began)


def _wrong_length(bare: gym.Env) -> str | None:
    try:
        first = bare.reset(seed=0)
    except TypeError:
        return "reset must take the arguments seed and options"
    if not (isinstance(first, tuple) and len(first) == 2):
        return "reset must return two values"
    count = len(bare.step(next(_random_actions(bare))))
    return None if count == 5 else f"step must return five values, and returned {count}"


def _wrong_shape(observation: Any, space: spaces.Space) -> str | None:
    if isinstance(space, spaces.Dict):
        if not isinstance(observation, dict) or not observation.keys() >= space.keys():
            return f"an observation lacks some of the keys {', '.join(space.keys())}"
        return next(filter(None, (_wrong_shape(observation[key], space[key]) for key in space)), None)
    if space.shape is not None and np.size(observation) != np.prod(space.shape):
        return f"observation_space has the shape {space.shape}, and an observation {np.shape(observation)}"
    if isinstance(space, spaces.Box) and np.isnan(np.asarray(observation, float)).any():
        return "an observation holds NaN"
    return None


def _is_within(observation: Any, space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict):
        return all(_is_within(observation[key], space[key]) for key in space)
    if space.shape is None:
        return True
    return bool(space.contains(np.asarray(observation, space.dtype).reshape(space.shape)))
