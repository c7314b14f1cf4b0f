"""What an env's observations look like, from short episodes of random actions in a process of their own."""

import time
from contextlib import closing
from typing import Any

import numpy as np

from rlframe.envs.batches import join, zero_based
from rlframe.envs.factory import Recipe
from rlframe.envs.workers import Worker

_EPISODES, _STEPS, _SECONDS = 100, 50, 10.0


def random_episodes(recipe: Recipe, n: int) -> list[Any]:
    """The observations of each, as a batch. `n` is `env.n`, which only a vector env is built with."""
    rows = range(n if recipe.is_vector else 1)
    episodes: list[Any] = []
    with closing(Worker.spawn(recipe, recipe.spec.id, {})) as worker:
        actions = zero_based(worker.ask("build", rows, 0).action_space)
        actions.seed(0)
        deadline = time.monotonic() + _SECONDS
        while len(episodes) < _EPISODES and time.monotonic() < deadline:
            seeds = [len(episodes) * len(rows) + row for row in rows]
            seen = [worker.ask("reset", seeds, [None] * len(rows))[0]]
            for _ in range(_STEPS):
                observations, _, dones, *_ = worker.ask("step", np.array([actions.sample() for _ in rows]))
                if dones[0]:
                    break
                seen.append(observations)
            episodes.append(join([_first_row(each) for each in seen]))
    return episodes


def _first_row(observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: part[:1] for key, part in observations.items()}
    return observations[:1]
