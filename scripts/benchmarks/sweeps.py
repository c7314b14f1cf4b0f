"""Times a repeat of a finished 100-run sweep, and `status` on 1,000 runs.

One tiny run is trained. The others are its status.json beside a config.yaml of their own, which is all
that either command reads. Each figure is the least of three new processes.
"""

import itertools
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir

import rlframe
from rlframe.config.compose import compose_job
from rlframe.config.job import Job
from rlframe.config.schema import Settings
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import path_for, run_id

TINY = ["total_timesteps=50", "callbacks.eval.episodes=1"]
SWEEP = ["-m", *TINY, "algo=sac,td3", "algo.learning_rate=1e-4,3e-4,1e-3,3e-3,1e-2", "seed=range(10)"]


def add_runs(model: RunFolder, output_dir: str, rates: list[float]) -> None:
    status = model.read_status()
    assert status is not None
    for algo in ("sac", "td3"):
        values = compose_job([*TINY, f"algo={algo}", f"output_dir={output_dir}"]).settings.to_dict()
        for rate, seed in itertools.product(rates, range(10)):
            values["seed"], values["algo"]["learning_rate"] = seed, rate
            settings = Settings.from_dict(values)
            folder = RunFolder(path_for(Job(settings)))
            folder.path.mkdir(parents=True)
            folder.write_settings(settings)
            status.model_copy(update={"id": run_id(settings)}).write(folder.status_file)
            shutil.copy(model.provenance_file, folder.provenance_file)


def measure(title: str, arguments: list[str], expected: str) -> None:
    walls, cpus = [], []
    for _ in range(3):
        wall, cpu = time.perf_counter(), children_cpu_seconds()
        result = subprocess.run([sys.executable, "-m", "rlframe", *arguments], capture_output=True, text=True)
        walls.append(time.perf_counter() - wall)
        cpus.append(children_cpu_seconds() - cpu)
        assert expected in result.stdout, result.stdout + result.stderr
    print(f"{title}: {min(walls):.2f} s on the clock, {min(cpus):.2f} s of CPU", flush=True)


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        model = RunFolder(rlframe.train([*TINY, "output_dir=model"]))
        add_runs(model, "outputs", [1e-4, 3e-4, 1e-3, 3e-3, 1e-2])
        add_runs(model, "many", [number / 10_000 for number in range(1, 51)])
        measure("status, 1,000 runs", ["status", "many"], "1,000 runs: 1,000 finished")
        measure("a finished sweep of 100 runs", SWEEP, "100 runs: 100 already finished")


if __name__ == "__main__":
    main()
