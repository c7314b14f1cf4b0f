"""What it costs to record a run's code and data, and to check them when a finished sweep is repeated.

The project has 200 modules, of which the env imports 20, and a data file of 100 MB. A run is timed with and
without recording, in turn, in processes that have imported torch already. The short run shows the cost at the
start, which the noise of a long run would hide.
"""

import contextlib
import io
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import rlframe
import rlframe.training.trainer
from rlframe.config.compose import compose_job
from rlframe.runs.finding import accept_changed_inputs, find_run
from rlframe.runs.inputs.project import Project, Projects

ENV = """
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv
from parts import {parts}

class Mine(PendulumEnv):
    def __init__(self, table):
        super().__init__()
        self.first = float(np.load(table, mmap_mode="r")[0])
"""
COMMON = ["env.id=mine.Mine", "env.kwargs={table:table.npy,max_episode_steps:200}", "preset=none"]
RUN = [*COMMON, "algo=ppo", "env.n=8"]
TINY = [*COMMON, "algo=a2c", "total_timesteps=5", "callbacks=[checkpoint]"]
TURNS_BY_STEPS = {16_384: 21, 200_000: 9}


def write_project() -> None:
    import numpy as np

    Path("parts").mkdir()
    for number in range(200):
        functions = (f"def function{each}(x):\n    return x * {each} + {number}\n" for each in range(100))
        Path(f"parts/part{number}.py").write_text("\n\n".join(functions))
    Path("mine.py").write_text(ENV.format(parts=", ".join(f"part{number}" for number in range(20))))
    np.save("table.npy", np.zeros(100_000_000 // 8))


def cpu_seconds_of_a_run(name: str, steps: int, is_recorded: bool) -> float:
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if not is_recorded:
            stack.enter_context(patch("rlframe.training.lifecycle.store_inputs"))
            stack.enter_context(patch("rlframe.training.lifecycle.recording"))
        start = time.process_time()
        rlframe.train([*RUN, f"name={name}", f"total_timesteps={steps}"])
        return time.process_time() - start


def time_runs(steps: int, turns: int) -> None:
    seconds: dict[bool, list[float]] = {True: [], False: []}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for turn in range(turns + 1):
            for is_recorded in (True, False) if turn % 2 else (False, True):
                arguments = f"{steps}-{turn}-{is_recorded}", steps, is_recorded
                seconds[is_recorded].append(pool.apply(cpu_seconds_of_a_run, arguments))
    recorded, plain = seconds[True][1:], seconds[False][1:]  # the first turn compiles
    low, middle, high = statistics.quantiles([a - b for a, b in zip(recorded, plain, strict=True)])
    print(
        f"{steps:,} steps: {statistics.median(plain):.2f} s, and recording adds {middle:.2f} s "
        f"(quartiles {low:.2f} to {high:.2f})",
        flush=True,
    )


def time_a_repeated_sweep() -> None:
    """The steps that a repeated sweep takes for each run's inputs, without Hydra's composing."""
    command = [sys.executable, "-m", "rlframe", "-m", *TINY, "seed=range(100)"]
    subprocess.run(command, check=True, capture_output=True)
    jobs = [compose_job([*TINY, f"seed={seed}"]) for seed in range(100)]
    sys.path.append(str(Path.cwd()))
    start, project, projects = time.process_time(), Project.at(Path.cwd()), Projects()
    for job in jobs:
        folder = find_run(job, project).folder
        assert folder.final.is_dir() and not accept_changed_inputs(folder, job, project)
        assert not projects.changed_since(folder.read_inputs())
    print(f"a finished sweep of 100 runs: {time.process_time() - start:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_project()
        for steps, turns in TURNS_BY_STEPS.items():
            time_runs(steps, turns)
        time_a_repeated_sweep()
