"""Envs that let a test decide how long a run lasts and how it scores. Workers import this: no torch."""

import os
import time
from pathlib import Path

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
