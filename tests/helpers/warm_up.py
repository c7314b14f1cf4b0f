"""Imported by the server that `processes.Command` forks from. A process's first run takes seconds longer."""

import gc
import io
import tempfile
from contextlib import redirect_stdout

from cases import PPO, SAC, TINY

import rlframe
import rlframe.cli.train

# On one thread, since OpenMP's threads do not survive a fork.
with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
    for algorithm in (SAC, PPO):
        rlframe.train([*TINY, *algorithm, "total_timesteps=60", "threads=1", f"output_dir={folder}"])
gc.freeze()  # or each fork's collector would walk, and so copy, all of torch
