"""What `check` asks of an env by itself: that it keeps to Gymnasium's API, and that it repeats."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rlframe.envs.batches import row_of, zero_based
from rlframe.envs.factory import Recipe
from rlframe.envs.host import Host
from rlframe.envs.journal import digest
from rlframe.envs.mistakes import EnvError
from rlframe.envs.trials import random_actions
from rlframe.envs.vector.base import RESET_STEP
from rlframe.envs.workers import Worker
from rlframe.envs.wrappers import SeedEveryReset
from rlframe.errors import RunError
from rlframe.text import plural

_MOST_STEPS, _MOST_SECONDS, _EPISODES = 3_000, 2.0, 3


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


def check_api(recipe: Recipe, n: int) -> Trial:
    """`n` is `env.n`, which only a vector env is built with."""
    try:
        return _in_new_process(recipe, _try_api, n)
    except EnvError as mistake:
        return Trial(Verdict("FAIL", mistake.finding, mistake.fix))
    except RunError as error:
        finding, _, fix = str(error).partition("\n")
        return Trial(Verdict("FAIL", finding, fix or None))


def check_repeats(recipe: Recipe, n: int, steps: int) -> Verdict:
    """Plays the same actions in several new processes, which differ in one thing at a time."""
    own_seed = os.environ.get("PYTHONHASHSEED", "random")
    hash_seeds = ["1", "2", "3"] if own_seed == "random" else [own_seed]

    def replies(recipe: Recipe, hash_seed: str = hash_seeds[0]) -> list[int]:
        return list(_in_new_process(recipe, _digests_of_replies, n, steps, PYTHONHASHSEED=hash_seed))

    if (first := replies(recipe)) != (second := replies(recipe)):
        seeded = replace(recipe, wrappers=[SeedEveryReset, *recipe.wrappers])
        if first[0] == second[0] and not recipe.is_vector and replies(seeded) == replies(seeded):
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


def _start(host: Host, n: int) -> Any:
    """Builds the env, and returns its first observations."""
    rows = range(n if host.recipe.is_vector else 1)
    host.build(rows, 0)
    return host.reset(rows, [None] * len(rows))[0]


def _digests_of_replies(host: Host, n: int, steps: int) -> list[int]:
    digests = [digest(_start(host, n))]
    for step, action in zip(range(steps), random_actions(host), strict=False):
        *reply, infos, _ = host.step(action)
        digests.append(digest([reply, [info.get("terminal_observation") for info in infos]]))
        if step == steps // 2:
            digests.append(digest(host.reset([None] * len(infos), [None] * len(infos))[0]))
    return digests


def _try_api(host: Host, n: int) -> Trial:
    """Counts the steps and episodes of the first env."""
    observations = _start(host, n)
    space = zero_based(host.env_description.observation_space)
    began, steps, episodes, note = time.perf_counter(), 0, 0, None
    for action in random_actions(host):
        if not note and not _is_within(row_of(observations, 0), space):
            note = Verdict("note", "an observation lies outside observation_space", "Widen its bounds.")
        if steps >= _MOST_STEPS or episodes >= _EPISODES or time.perf_counter() - began > _MOST_SECONDS:
            break
        observations, _, dones, infos, _ = host.step(action)
        steps, episodes = steps + 1, episodes + bool(dones[0] and RESET_STEP not in infos[0])
    seconds = (time.perf_counter() - began) / host.rows
    if not episodes:
        fix = "If it should have, set env.kwargs.max_episode_steps."
        note = Verdict("note", f"no episode ended in {plural(steps, 'step')}", fix)
    verdict = note or Verdict("ok", f"{plural(steps, 'step')} and {plural(episodes, 'episode')} were sound")
    return Trial(verdict, steps, episodes, seconds)


def _is_within(observation: Any, space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict):
        return all(_is_within(observation[key], space[key]) for key in space)
    if space.shape is None:
        return True
    return bool(space.contains(np.asarray(observation, space.dtype).reshape(space.shape)))
