"""What more torch threads gain, with the machine to itself and beside a busy process on all cores but one.

.venv/bin/python scripts/benchmarks/threads.py

Needs the mujoco and atari extras.
"""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lockstep import Contender, Task
from speed import TASKS as SPEED_TASKS

from rlframe.runs.provenance import processor

TURNS = 5
TASKS = {
    "SAC, the Pendulum preset": SPEED_TASKS["SAC, the Pendulum preset"],
    "SAC, HalfCheetah, [256,256]": Task("sac", "HalfCheetah-v5", 1, 20, {}, [256, 256]),
    "DQN, Pong, CNN": Task("dqn", "PongNoFrameskip-v4", 1, 20, {"buffer_size": 1000}),
}


@contextmanager
def busy(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main() -> None:
    cpus = os.sched_getaffinity(0)
    one, many = Contender("rlframe-fast", {min(cpus)}), Contender("rlframe-fast", cpus)
    print(f"The speed of {len(cpus)} threads, against 1")
    for title, task in TASKS.items():
        one.begin(task)
        many.begin(task)
        gains = []
        for neighbours in (0, len(cpus) - 1):
            with busy(neighbours):
                gains.append(statistics.median(one.turn()[0] / many.turn()[0] for _ in range(TURNS)))
        one.end()
        many.end()
        print(f"{title:<30} {gains[0]:.2f}x alone, {gains[1]:.2f}x on a busy machine", flush=True)


if __name__ == "__main__":
    print(processor())
    main()
