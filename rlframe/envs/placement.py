"""`env.workers=auto`: whether the envs are worth the cost of other processes."""

import statistics
import time
from contextlib import closing, suppress

from rlframe.envs.factory import Recipe
from rlframe.envs.seeding import global_states, preserving_globals
from rlframe.system.resources import usable_cpus

# A round trip to the workers costs about 0.3 ms, and each env's observation and info a little more.
_COSTLY_STEP_SECONDS = 200e-6
_COSTLY_VECTOR_STEP_SECONDS = 1e-3
_TRIAL_STEPS = 30
_TRIAL_SECONDS = 0.5


def choose_workers(recipe: Recipe, n: int) -> int:
    """Times a throwaway env. A single env is never timed: its simulator may allow no second instance."""
    most = min(n, usable_cpus())
    if most < 2:
        return 0
    durations: list[float] = []
    with preserving_globals(), closing(recipe.wrap(recipe.make())) as env:
        before = global_states()
        env.reset(seed=0)
        env.action_space.seed(0)
        with suppress(Exception):  # an env may refuse a sampled action
            while len(durations) < _TRIAL_STEPS and sum(durations) < _TRIAL_SECONDS:
                action, start = env.action_space.sample(), time.perf_counter()
                _, _, terminated, truncated, _ = env.step(action)
                durations.append(time.perf_counter() - start)
                if terminated or truncated:
                    env.reset()
        # Each process has its own global generators, so there a timing would decide what is learned.
        if global_states() != before or not durations:
            return 0
    step = statistics.median(durations)
    return most if step >= _COSTLY_STEP_SECONDS and step * n >= _COSTLY_VECTOR_STEP_SECONDS else 0
