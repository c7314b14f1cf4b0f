"""Starts many jobs at once on an empty cache of kernels, and then one more.

.venv/bin/python scripts/benchmarks/empty_cache.py [JOBS]

The jobs are forks of one process that has imported torch, so that a hundred fit in memory.
"""

import hashlib
import multiprocessing
import os
import sys
import tempfile
import time
from unittest import mock

import torch

from rlframe.algos import SAC
from rlframe.algos.fast import Engine
from rlframe.engine import cache


def job(_: int) -> tuple[str, bool]:
    """A digest of the trained weights, and whether anything had to be compiled."""
    with mock.patch.object(cache, "_compile", wraps=cache._compile) as compile_kernel:
        model = new_model()
        model.fast_engine = Engine(model)
        model.learn(150)
    return hashlib.sha256(model.policy.parameters_to_vector()).hexdigest(), compile_kernel.called


def new_model() -> SAC:
    return SAC("MlpPolicy", "Pendulum-v1", buffer_size=1000, policy_kwargs={"net_arch": [64]}, seed=0)


def at_once(jobs: int) -> set[str]:
    start = time.perf_counter()
    with multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=1) as pool:
        digests, compiled = zip(*pool.map(job, range(jobs), chunksize=1), strict=True)
    print(f"{jobs} ended in {time.perf_counter() - start:.1f} s, and {sum(compiled)} compiled.", flush=True)
    return set(digests)


if __name__ == "__main__":
    torch.set_num_threads(1)
    new_model()  # torch imports much as it builds its first optimiser
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        digests = at_once(int(sys.argv[1]) if sys.argv[1:] else 100) | at_once(1)
    print("All weights are identical." if len(digests) == 1 else "The weights DIFFER.")
