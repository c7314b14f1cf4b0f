"""Transitions per second of rlframe, stock SB3, SBX and RLtools on the same settings, on one core and on all.

.venv/bin/pip install sbx-rl rltools    # which needs a C++ compiler and OpenBLAS's headers
export RL_TOOLS_DISABLE_MKL=1
.venv/bin/python scripts/benchmarks/speed.py [--turns N] [--cores one|all] [--only TEXT]
"""

import argparse
import os
import statistics
from importlib.util import find_spec
from itertools import pairwise

import gymnasium as gym
from lockstep import Contender, Task

from rlframe.runs.provenance import processor

PRESET = {"gradient_steps": 5, "learning_starts": 1000, "learning_rate": 3e-3, "gamma": 0.98, "tau": 0.02}
SMALL = "SAC, Pendulum, one env, batch 100"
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
    SMALL: Task("sac", "Pendulum-v1", 1, 200, {"batch_size": 100}, [64, 64]),
}
OWN = {"LayerNorm and dropout": "DropoutCritics", "an extractor": "Encoder", "an extra loss": "SmoothActor"}
TASKS |= {
    f"SAC, [{width},{width}], {what}": Task("sac", "Pendulum-v1", 1, window, {}, [width, width], own)
    for width, window in ((64, 200), (256, 60))
    for what, own in OWN.items()
}
# The passes through a network in an update. Gradients of inputs and of weights count as one each.
PASSES = {"sac": {"actor": 4, "critic": 12}, "td3": {"actor": 2.5, "critic": 9}}


def flops_per_transition(task: Task) -> float:
    """Of the matrix products, for a row with one update of 256 samples for each transition."""
    env = gym.make(task.env_id)
    (observations,), (actions,) = env.observation_space.shape, env.action_space.shape
    ends = {
        "actor": (observations, actions * (2 if task.algo == "sac" else 1)),
        "critic": (observations + actions, 1),
    }
    weights = {
        name: sum(a * b for a, b in pairwise([first, *task.net_arch, last]))
        for name, (first, last) in ends.items()
    }
    return 2 * 256 * sum(passes * weights[name] for name, passes in PASSES[task.algo].items())


def compare(cpus: set[int], turns: int, only: str) -> None:
    names = ["rlframe-fast", "sb3", *filter(find_spec, ["sbx", "rltools"])]
    everyone = [Contender(name, cpus) for name in names]
    print(f"\n{f'{len(cpus)} of the cores':<40}", *(f"{name:>13}" for name in names), "  ratios")
    for title, task in TASKS.items():
        if only not in title:
            continue
        can_run = {"sbx": task.own in (None, "DropoutCritics"), "rltools": title == SMALL}
        contenders = [each for name, each in zip(names, everyone, strict=True) if can_run.get(name, True)]
        for contender in contenders:
            contender.begin(task)
        rounds = [[task.window / contender.turn()[0] for contender in contenders] for _ in range(turns)]
        for contender in contenders:
            contender.end()
        ours, *others = medians = [statistics.median(rates) for rates in zip(*rounds, strict=True)]
        ratios = [f"{ours / other:5.2f}x" for other in others]
        if max(task.net_arch) >= 256 and not task.own:
            ratios.append(f"  {ours * flops_per_transition(task) / 1e9:.0f} GFLOP/s")
        print(f"{title:<40}", *(f"{rate:13,.0f}" for rate in medians), " ", *ratios, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--cores", choices=["one", "all"], action="append")
    parser.add_argument("--only", default="", help="the rows whose title holds this text")
    options, allowed = parser.parse_args(), os.sched_getaffinity(0)
    print(processor())
    for cores in options.cores or ["one", "all"]:
        compare({min(allowed)} if cores == "one" else allowed, options.turns, options.only)
