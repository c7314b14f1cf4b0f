"""Transitions per second of rlframe, stock SB3 and SBX on the same settings, on one core and on all.

.venv/bin/pip install sbx-rl
.venv/bin/python scripts/benchmarks/speed.py [--turns N] [--cores one|all]
"""

import argparse
import os
import statistics
from importlib.util import find_spec

from lockstep import Contender, Task

from rlframe.runs.provenance import processor

PRESET = {"gradient_steps": 5, "learning_starts": 1000, "learning_rate": 3e-3, "gamma": 0.98, "tau": 0.02}
TASKS = {
    "SAC, Pendulum, 20 envs, [256,256]": Task(
        "sac", "Pendulum-v1", 20, 60, {"gradient_steps": 20}, [256, 256]
    ),
    "SAC, HalfCheetah, [256,256]": Task("sac", "HalfCheetah-v5", 1, 60, {}, [256, 256]),
    "SAC, the Pendulum preset": Task("sac", "Pendulum-v1", 20, 600, PRESET, [64, 64]),
    "TD3, HalfCheetah, [400,300]": Task("td3", "HalfCheetah-v5", 1, 60, {}, [400, 300]),
    "DQN, CartPole, [64,64]": Task("dqn", "CartPole-v1", 1, 1500, {}, [64, 64]),
    "PPO, CartPole, 8 envs": Task("ppo", "CartPole-v1", 8, 2048, {"n_steps": 256}, [64, 64]),
    "PPO, HalfCheetah, 8 envs": Task("ppo", "HalfCheetah-v5", 8, 2048, {"n_steps": 256}, [64, 64]),
}


def compare(cpus: set[int], turns: int) -> None:
    names = ["rlframe-fast", "sb3", *(["sbx"] if find_spec("sbx") else [])]
    contenders = [Contender(name, cpus) for name in names]
    print(f"\n{f'{len(cpus)} of the cores':<36}", *(f"{name:>13}" for name in names), "  ratios")
    for title, task in TASKS.items():
        for contender in contenders:
            contender.begin(task)
        rounds = [[task.window / contender.turn()[0] for contender in contenders] for _ in range(turns)]
        for contender in contenders:
            contender.end()
        ours, *others = medians = [statistics.median(rates) for rates in zip(*rounds, strict=True)]
        ratios = (f"{ours / other:5.2f}x" for other in others)
        print(f"{title:<36}", *(f"{rate:13,.0f}" for rate in medians), " ", *ratios, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--cores", choices=["one", "all"], action="append")
    options, allowed = parser.parse_args(), os.sched_getaffinity(0)
    print(processor())
    for cores in options.cores or ["one", "all"]:
        compare({min(allowed)} if cores == "one" else allowed, options.turns)
