"""Env workers beside SB3's SubprocVecEnv and in-process stepping.

.venv/bin/python scripts/benchmarks/workers.py
"""

import statistics
import time
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import psutil


class Burn(gym.Wrapper):
    """Spends a millisecond of CPU on each step."""

    def step(self, action: Any) -> Any:
        until = time.thread_time() + 1e-3
        while time.thread_time() < until:
            pass
        return self.env.step(action)


def measure(title: str, make: Any, vector_steps: int) -> float:
    start = time.perf_counter()
    env = make()
    env.reset()
    start_up = time.perf_counter() - start
    memory = sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))
    actions, rates = np.zeros((env.num_envs, 1), np.float32), []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(vector_steps):
            env.step(actions)
        rates.append(vector_steps * env.num_envs / (time.perf_counter() - start))
    env.close()
    rate = statistics.median(rates)
    print(
        f"{title:<44} {start_up:5.1f} s to start {memory / 1e6:6,.0f} MB in workers {rate:8,.0f} steps/s",
        flush=True,
    )
    return rate


def main() -> None:
    # Here, so that a worker which imports Burn does not import torch with it.
    from stable_baselines3.common.vec_env import SubprocVecEnv

    from rlframe.config.schema import EnvSettings
    from rlframe.envs.factory import make_recipe
    from rlframe.envs.pool import EnvPool
    from rlframe.runs.provenance import processor
    from rlframe.system.resources import usable_cpus

    def pool(n: int, workers: int, **settings: Any) -> Any:
        return partial(EnvPool, make_recipe(EnvSettings(id="Pendulum-v1", **settings)), n, workers, 0)

    cpus, burn = usable_cpus(), ["workers.Burn"]
    print(f"{processor()}, {cpus} cores")
    measure("20 Pendulum envs, in-process", pool(20, 0), 200)
    ours = measure(f"20 Pendulum envs, {cpus} workers", pool(20, cpus), 200)
    measure(f"1,024 Pendulum envs, {cpus} workers", pool(1024, cpus), 10)
    alone = measure("20 envs of 1 ms a step, in-process", pool(20, 0, wrappers=burn), 30)
    shared = measure(f"20 envs of 1 ms a step, {cpus} workers", pool(20, cpus, wrappers=burn), 30)
    stock = measure(
        "20 Pendulum envs, SubprocVecEnv",
        partial(SubprocVecEnv, [partial(gym.make, "Pendulum-v1")] * 20),
        200,
    )
    print(
        f"Workers step {ours / stock:.1f}x as fast as SubprocVecEnv, "
        f"and costly envs {shared / alone:.2f}x as fast as in-process."
    )


if __name__ == "__main__":
    main()
