"""What rlframe adds to a vector env's own stepping, and what the same task costs in its own pool.

Usage: python scripts/benchmarks/vector_envs.py [ENVS] [PART OF A ROW'S NAME ...]
It measures CPU time, over all threads, with the journal and the monitor file at work as in a run.
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np

from rlframe.config.schema import EnvSettings
from rlframe.envs.factory import make_recipe
from rlframe.envs.pool import EnvPool
from rlframe.loggers.csv import MonitorCsv

ROUNDS = 9


def sync(num_envs, task):
    return gym.make_vec(task, num_envs, vectorization_mode="sync")


def at_random(observations, generator, space):
    if isinstance(space, gym.spaces.Discrete):
        return generator.integers(space.n, size=len(observations))
    return generator.uniform(space.low, space.high, (len(observations), *space.shape)).astype(space.dtype)


def balancing(observations, generator, space):
    """Keeps CartPole up until its time limit, as a trained policy does."""
    return (observations @ [0.1, 0.5, 10, 2] > 0).astype(np.int64)


def synced(task):
    return {"id": f"{__name__}.sync", "kwargs": {"task": task}}, {"id": task}


CARTPOLE = {"id": "CartPole-v1", "vector": True}, {"id": "CartPole-v1"}
PONG = {"id": "ALE/Pong-v5", "atari": True}
# The settings of the vector env and of the pool, the policy, and the steps in a round.
ROWS = {
    "vector CartPole, random actions": (*CARTPOLE, at_random, 200),
    "vector CartPole, balancing": (*CARTPOLE, balancing, 200),
    "SyncVectorEnv of CartPole": (*synced("CartPole-v1"), at_random, 40),
    "SyncVectorEnv of Pendulum": (*synced("Pendulum-v1"), at_random, 30),
    "ALE's Pong": (PONG | {"vector": True}, None, at_random, 3),
}


def stepper(env, observations, space, policy):
    """Returns a function that takes some steps, and gives the CPU time of one."""
    generator = np.random.default_rng(0)

    def time_steps(steps):
        nonlocal observations
        seconds = 0.0
        for _ in range(steps):
            actions = policy(observations, generator, space)
            began = time.process_time()
            observations = env.step(actions)[0]
            seconds += time.process_time() - began
        return seconds / steps

    return time_steps


def as_in_a_run(settings, n, policy, folder):
    pool = EnvPool(make_recipe(EnvSettings(**settings)), n, 0, seed=0)
    monitor = MonitorCsv(folder / "monitor.csv", None, "")
    pool.on_episode = lambda episode: monitor.write(episode | {"t": round(time.monotonic(), 6)})
    pool.seed(0)
    observations = pool.reset()
    pool.journal.start(folder, "auto")
    return pool, stepper(pool, observations, pool.action_space, policy)


def measure(vector, single, policy, steps, n, folder):
    """The contenders take turns, so that a busy machine slows them alike."""
    with closing(make_recipe(EnvSettings(**vector)).make_vector(n, seed=0)) as bare:
        own = stepper(bare, bare.reset(seed=0)[0], bare.single_action_space, policy)
        pools = [as_in_a_run(each, n, policy, folder) for each in (vector, single) if each]
        rounds = [[each(steps) for each in (own, *(timer for _, timer in pools))] for _ in range(ROUNDS)]
        for pool, _ in pools:
            pool.close()
    added = statistics.median(each[1] / each[0] - 1 for each in rounds)
    return [statistics.median(column) * 1e6 for column in zip(*rounds, strict=True)], added


def main():
    n, wanted = int(sys.argv[1]) if sys.argv[1:] else 256, sys.argv[2:]
    print(
        f"| A step of {n} envs | By itself | In rlframe | Added | rlframe's own pool |\n|---|--:|--:|--:|--:|"
    )
    for name, row in ROWS.items():
        if not wanted or any(word in name for word in wanted):
            with tempfile.TemporaryDirectory() as folder:
                (own, ours, *pool), added = measure(*row, n, Path(folder))
            last = f"{pool[0]:,.0f} µs" if pool else ""
            print(f"| {name} | {own:,.0f} µs | {ours:,.0f} µs | {added:.0%} | {last} |", flush=True)


if __name__ == "__main__":
    main()
