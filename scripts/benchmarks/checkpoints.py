"""rlframe's checkpoints beside SB3's CheckpointCallback, in one SAC run on HalfCheetah with a full buffer.

.venv/bin/python scripts/benchmarks/checkpoints.py [ROWS ...]

Needs Linux, the mujoco extra, and 4 GB each of memory and disk.
"""

import io
import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import psutil
from stable_baselines3.common.callbacks import CheckpointCallback

import rlframe
from rlframe.buffers.rows import row_arrays
from rlframe.callbacks.checkpoint import Checkpointer
from rlframe.runs.provenance import processor

N_ENVS, NEW_ROWS, SAVES = 10, 10_000, 6
measured: dict[str, Any] = defaultdict(list)


def peak_memory() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


@contextmanager
def measuring(name: str) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    written, start = psutil.Process().io_counters().write_chars, time.perf_counter()
    yield
    seconds, written = time.perf_counter() - start, psutil.Process().io_counters().write_chars - written
    measured[name].append({"seconds": seconds, "bytes": written, "peak": peak_memory() - measured["idle"]})


class Rival(CheckpointCallback):
    """Fills the buffer, saves as SB3 does, and interrupts the run after its last checkpoint."""

    def __init__(self, folder: str, saves: bool) -> None:
        super().__init__(NEW_ROWS // N_ENVS, folder, save_replay_buffer=True)
        self.saves = saves

    def _on_training_start(self) -> None:
        measured["idle"] = psutil.Process().memory_info().rss
        Path("/proc/self/clear_refs").write_text("5")
        arrays = row_arrays(self.model.replay_buffer).values()
        measured["buffer"] = sum(array.nbytes for array in arrays)
        if not os.environ["RESUMING"]:
            for array in arrays:
                array.fill(0.5)
            self.model.replay_buffer.full = True

    def _on_step(self) -> bool:
        if os.environ["RESUMING"]:
            measured["resume_peak"] = peak_memory() - measured["idle"]
            return False
        if self.saves and self.n_calls % self.save_freq == 0:
            with measuring("sb3"):
                super()._on_step()
            for file in Path(self.save_path).glob("rl_model_*"):
                file.unlink()  # or the kernel would still be writing it out during rlframe's fsync
        if self.num_timesteps == SAVES * NEW_ROWS + N_ENVS:
            signal.raise_signal(signal.SIGTERM)
        return True


def train(folder: str, rows: int, resuming: bool) -> dict[str, Any]:
    os.environ["RESUMING"] = "yes" * resuming  # where a resume does not bring the old value back
    save = Checkpointer.save

    def measured_save(self: Checkpointer) -> None:
        with measuring("rlframe"):
            save(self)

    Checkpointer.save = measured_save
    rival = f"{{_target_:{__name__}.Rival,folder:'{folder}',saves:{rows <= 1e6}}}"
    overrides = [
        "env.id=HalfCheetah-v5",
        f"env.n={N_ENVS}",
        "env.workers=0",
        "preset=none",
        "algo.replay_ratio=0.001",
    ]
    overrides += [
        f"buffer.size={rows}",
        f"output_dir={folder}",
        "callbacks=[checkpoint]",
        f"+callbacks.rival={rival}",
    ]
    with suppress(rlframe.Interrupted), redirect_stdout(io.StringIO()):
        rlframe.train([*overrides, f"callbacks.checkpoint.every={NEW_ROWS}"])
    return measured


def in_new_process(*arguments: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, *arguments).result()


def report(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        first = in_new_process(folder, rows, False)
        (run,) = Path(folder).glob("*/*/*")
        row_files = [file.stat().st_size for file in run.glob("buffer/*")]
        models = sum(file.stat().st_size for file in run.glob("checkpoints/*/*"))
        resumed = in_new_process(folder, rows, True)
        assert json.loads((run / "status.json").read_text())["verified"]["env_transitions"]
    buffer = first["buffer"]
    print(f"\n{rows:,} rows ({buffer / 1e6:,.0f} MB), {NEW_ROWS:,} new per checkpoint")
    medians = {}
    for name in filter(first.get, ("sb3", "rlframe")):
        saves = first[name][1:SAVES]  # the first has every row to write
        medians[name] = {key: statistics.median(save[key] for save in saves) for key in ("bytes", "seconds")}
        peak = max(save["peak"] for save in first[name]) / buffer
        written, pause = medians[name]["bytes"] / 1e6, medians[name]["seconds"] * 1e3
        print(f"  {name:<8} {written:7.1f} MB written  {pause:6.0f} ms pause  peak {peak:.2f}x the buffer")
    if "sb3" in medians:
        fewer, shorter = (medians["sb3"][key] / medians["rlframe"][key] for key in ("bytes", "seconds"))
        print(f"  {fewer:.0f}x fewer bytes, {shorter:.1f}x less pause")
    print(
        f"  on disk: {sum(row_files) / buffer:.2f}x the rows in {len(row_files)} files, "
        f"and {models / 1e6:.1f} MB of models"
    )
    print(f"  peak memory on resume: {resumed['resume_peak'] / buffer:.2f}x the buffer")


if __name__ == "__main__":
    print(processor())
    for rows in map(int, sys.argv[1:] or [1_000_000, 10_000_000]):
        report(rows)
