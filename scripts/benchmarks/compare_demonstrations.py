"""SAC on MountainCarContinuous with and without scripted demonstrations, over three seeds.

python scripts/benchmarks/compare_demonstrations.py [OUTPUT_DIR]

Each run's final policy is scored on start states that neither training nor the expert used.
"""

import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from demonstrations import ENV_ID, SETTINGS, record

import rlframe

SEEDS = (0, 1, 2)
FRESH_STARTS = range(10_000, 10_020)


def score(run: Path) -> tuple[float, int]:
    """The mean return, and how many episodes reached the goal."""
    agent = rlframe.load(run, "final")
    envs = [gym.make(ENV_ID) for _ in FRESH_STARTS]
    observations = np.array([env.reset(seed=seed)[0] for env, seed in zip(envs, FRESH_STARTS, strict=True)])
    total, goals, playing = 0.0, 0, set(range(len(envs)))
    while playing:
        actions, _ = agent.predict(observations)
        for index in sorted(playing):
            observations[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            total, goals = total + float(reward), goals + terminated
            if terminated or truncated:
                playing.remove(index)
    return total / len(envs), goals


def main(output_dir: Path) -> None:
    file = output_dir / "expert.npz"
    expert = record(file).arrays()
    episodes = expert["terminations"].sum() + expert["truncations"].sum()
    lines = [
        f"expert: {len(expert['rewards']):,} transitions, return {expert['rewards'].sum() / episodes:.1f}"
    ]
    for seed in SEEDS:
        for name, prefill in (("with", file), ("without", "null")):
            started = time.process_time()
            run = rlframe.train(
                [*SETTINGS, f"seed={seed}", f"buffer.prefill={prefill}", f"output_dir={output_dir}"]
            )
            seconds = time.process_time() - started
            mean, goals = score(run)
            lines.append(f"seed {seed} {name:<7} return {mean:6.1f}  goals {goals:2}  CPU {seconds:.0f} s")
            print(lines[-1], flush=True)
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "outputs/demonstrations"))
