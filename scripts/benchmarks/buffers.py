"""Time and peak memory of filling a buffer from an .npz and from a run, with HalfCheetah's shapes.

python scripts/benchmarks/buffers.py [ROWS ...]

By default 1M and 10M rows, which needs 7 GB of memory and as much disk.

Each measurement is a new process, and covers what a run does: the digest or the checksums, reading,
checking, packing, and filling a buffer of 20 envs. It leaves out the checkpoint that the run then saves.
Linux only, for the peak memory.
"""

import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rlframe
from rlframe.buffers.rows import row_arrays
from rlframe.config.compose import compose_job
from rlframe.datasets.transitions import write_npz
from rlframe.training.build import build
from rlframe.warmstart.prefill import InitialBuffer
from rlframe.warmstart.source_run import SourceRun

EPISODE = 1000
BASE = ["algo=sac", "env.id=HalfCheetah-v5", "preset=none", "env.workers=0", "callbacks=[checkpoint]"]


def write_sources(folder: Path, rows: int) -> None:
    """An .npz, and a run of 4 envs whose buffer holds it."""
    generator = np.random.default_rng(0)
    frames = generator.standard_normal((rows + 1, 17))
    columns = {
        "observations": frames[:-1],
        "next_observations": frames[1:],
        "actions": 2 * generator.random((rows, 6), np.float32) - 1,
        "rewards": generator.random(rows),
        "terminations": np.zeros(rows, bool),
        "truncations": np.arange(rows) % EPISODE == EPISODE - 1,
    }
    write_npz(folder / "rows.npz", columns)
    del frames, columns
    overrides = [f"buffer.size={rows}", f"buffer.prefill={folder / 'rows.npz'}", f"output_dir={folder}"]
    rlframe.train([*BASE, *overrides, "env.n=4", "total_timesteps=4"])


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str, rows: int, source: str) -> None:
    overrides = [*BASE, "env.n=20", f"buffer.size={rows}"]
    with build(compose_job(overrides).settings) as parts:
        model = parts.built.model
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before, wall, cpu = memory("VmRSS"), time.perf_counter(), time.process_time()
        settings = compose_job([*overrides, source]).settings
        initial = InitialBuffer(settings, settings.continue_from and SourceRun(settings.continue_from))
        initial.check(model, parts.pool)
        initial.fill(model, None)
        wall, cpu, peak = time.perf_counter() - wall, time.process_time() - cpu, memory("VmHWM") - before
        size = sum(array.nbytes for array in row_arrays(model.replay_buffer).values())
        assert model.replay_buffer.full
    print(
        f"{name:<8} {rows:>10,} rows  {size / 1e6:6,.0f} MB  wall {wall:5.1f} s  CPU {cpu:5.1f} s  "
        f"peak {peak / size:.2f}x",
        flush=True,
    )


def in_new_process(function, *arguments) -> None:
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{function.__name__} ended with code {process.exitcode}")


if __name__ == "__main__":
    for count in [int(float(word)) for word in sys.argv[1:]] or [10**6, 10**7]:
        with tempfile.TemporaryDirectory() as scratch:
            in_new_process(write_sources, Path(scratch), count)
            (run,) = Path(scratch).glob("*/*/*")
            in_new_process(measure, "prefill", count, f"buffer.prefill={scratch}/rows.npz")
            in_new_process(measure, "continue", count, f"continue_from={run}")
