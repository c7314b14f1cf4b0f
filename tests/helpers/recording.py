"""Transitions to prefill with, and the buffer that a run ended with."""

import numpy as np
from toys import Walk

from rlframe import Transitions
from rlframe.config.sources import Source, pin_run
from rlframe.warmstart.source_run import SourceRun


def record(env=None, steps=61, seed=0):
    env, transitions = env or Walk(), Transitions()
    env.action_space.seed(seed)
    observation, _ = env.reset(seed=seed)
    for _ in range(steps):
        action = env.action_space.sample()
        following, reward, terminated, truncated, _ = env.step(action)
        transitions.add(observation, action, reward, following, terminated, truncated)
        observation = env.reset()[0] if terminated or truncated else following
    return transitions


def buffer_of(run, step=None):
    """As columns in the env's units."""
    path = run if step is None else run / "checkpoints" / str(step)
    return SourceRun(Source(**pin_run(path))).read_buffer().in_env_units()


def as_set(columns):
    """Each transition's observation, action, reward, next observation and whether it is terminal."""
    rows = len(columns["rewards"])
    parts = [columns[name].reshape(rows, -1) for name in sorted(columns) if name != "truncations"]
    return {tuple(row) for row in np.hstack(parts).astype(np.float32).round(3).tolist()}
