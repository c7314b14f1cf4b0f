"""Envs that let a test decide how long a run lasts and how it scores. Workers import this: no torch."""

import json
import os
import time
from pathlib import Path

from hydra.experimental.callback import Callback
from toys import Walk


class HeldWalk(Walk):
    """Crawls for as long as the file `hold` is in the working directory."""

    def __init__(self, pause=0.02, free_episodes=0):
        super().__init__()
        self.pause, self.free_episodes = pause, free_episodes

    def step(self, action):
        if self.episodes > self.free_episodes and Path("hold").exists():
            time.sleep(self.pause)
        return super().step(action)


class ScoredWalk(Walk):
    """Every episode returns `score`, whatever the policy does. A negative one diverges."""

    def __init__(self, score):
        super().__init__(length=4)
        self.score = score

    def step(self, action):
        observation, _, _, truncated, info = super().step(action)
        return observation, self.score / 4 if self.score >= 0 else float("nan"), False, truncated, info


class ReportingWalk(Walk):
    """Writes down the threads that its process was told to use."""

    def __init__(self):
        super().__init__()
        Path(f"threads{os.getpid()}.txt").write_text(os.environ.get("OMP_NUM_THREADS", ""))


class SlotWalk(Walk):
    """Writes down its job's slot, and waits until a second job has done so."""

    def __init__(self, job):
        super().__init__()
        Path(f"slot{job}.txt").write_text(os.environ["RLFRAME_SLOT"])
        deadline = time.monotonic() + 60
        while len(list(Path().glob("slot*.txt"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)


class PlacedWalk(HeldWalk):
    """Writes down each node on which it is made, and the CPUs that it may use there."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        if node := os.environ.get("SLURMD_NODENAME"):
            Path(f"{node}.cpus").write_text(str(len(os.sched_getaffinity(0))))


class FileWalk(Walk):
    """Reads its length from a file, and can leave a note in another."""

    def __init__(self, length_file, note=None):
        super().__init__(length=int(Path(length_file).read_text()))
        if note:
            Path(note).write_text("made")


class LicensedWalk(Walk):
    """Like a simulator that reads a variable as it starts."""

    def __init__(self):
        super().__init__(length=int(os.environ["WALK_LENGTH"]))


class Recorder(Callback):
    """Writes down each of Hydra's events, with the state of the job's run at that moment."""

    def on_job_start(self, config, **kwargs):
        self._note("start", config)

    def on_job_end(self, config, job_return, **kwargs):
        value = job_return._return_value
        self._note(job_return.status.name, config, value if isinstance(value, float) else str(value))

    def on_multirun_end(self, config, **kwargs):
        self._write(["sweep end"])

    def _note(self, event, config, *more):
        file = Path(config.hydra.runtime.output_dir) / "status.json"
        self._write([event, config.seed, file.exists() and json.loads(file.read_text())["state"], *more])

    def _write(self, event):
        with Path("events.jsonl").open("a") as file:
            print(json.dumps(event), file=file)
