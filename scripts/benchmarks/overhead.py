"""What rlframe adds to a bare SB3 loop with engine=sb3 and its default checkpoints, and whether it grows.

.venv/bin/python scripts/benchmarks/overhead.py
"""

import os

from lockstep import Contender, Task

from rlframe.runs.provenance import processor

# Cheap steps, where any overhead shows most. Each runs for three checkpoints.
TRANSITIONS = 30_000
TASKS = {
    "DQN, CartPole": Task("dqn", "CartPole-v1", 1, 250),
    "PPO, HalfCheetah, 8 envs (journals)": Task("ppo", "HalfCheetah-v5", 8, 512, {"n_steps": 64}),
}
LONG = Task("dqn", "CartPole-v1", 8, 800, {"buffer_size": 10_000, "train_freq": 4, "gradient_steps": 1})


def main() -> None:
    core = {min(os.sched_getaffinity(0))}
    ours, bare = Contender("rlframe-sb3", core), Contender("sb3", core)
    for title, task in TASKS.items():
        ours.begin(task)
        bare.begin(task)
        turns = [(ours.turn()[0], bare.turn()[0]) for _ in range(TRANSITIONS // task.window)]
        ours.end()
        bare.end()
        our_seconds, bare_seconds = map(sum, zip(*turns, strict=True))
        print(
            f"{title:<36} {our_seconds:5.1f} s, bare {bare_seconds:5.1f} s: {our_seconds / bare_seconds:.3f}x"
        )

    # The bare loop takes turns here too: its ratio tells growth from a machine whose speed drifts.
    ours.begin(LONG)
    bare.begin(LONG)
    turns = [(*ours.turn(), bare.turn()[0]) for _ in range(300_000 // LONG.window)]
    ours.end()
    bare.end()
    for name, tenth in (("first", turns[: len(turns) // 10]), ("last", turns[-len(turns) // 10 :])):
        our_seconds, memory, bare_seconds = zip(*tenth, strict=True)
        ratio = sum(our_seconds) / sum(bare_seconds)
        print(f"{name} tenth of 300,000 steps: {ratio:.3f}x the bare loop, {memory[-1] / 1e6:.0f} MB")


if __name__ == "__main__":
    print(processor())
    main()
