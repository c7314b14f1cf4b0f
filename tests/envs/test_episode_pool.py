"""Evaluation's envs run in other processes, which must not show."""

import sys

import pytest
from cases import PPO
from comparing import status, weights

MODULE = """
import collections, concurrent.futures, threading, toys
WORKERS = concurrent.futures.ThreadPoolExecutor(1)
WORKERS.submit(int).result()
TICKS = open(toys.__file__, "rb", buffering=0)

class Threaded(toys.Walk):
    def noise(self):
        return WORKERS.submit(super().noise).result(timeout=5) + TICKS.read(1)[0] / 100

class OddInfos(toys.Walk):
    def step(self, action):
        *reply, info = super().step(action)
        return *reply, info | {"counts": collections.defaultdict(lambda: 0), "lock": threading.Lock()}
"""


@pytest.fixture
def train_anew(train, tmp_path):
    (tmp_path / "tied.py").write_text(MODULE)

    def train_anew(*overrides, **options):
        try:
            return train(*PPO, "total_timesteps=96", "callbacks.eval.episodes=1", *overrides, **options)
        finally:
            sys.modules.pop("tied", None)

    return train_anew


@pytest.mark.slow
def test_a_modules_threads_and_files_are_neither_lost_nor_shared(train_anew):
    runs = [
        train_anew("env.id=tied.Threaded", f"callbacks.eval.every={every}", out=str(every))
        for every in (48, 999)
    ]
    assert weights(runs[0] / "final") == weights(runs[1] / "final")


def test_an_info_may_hold_what_does_not_pickle(train_anew):
    assert status(train_anew("env.id=tied.OddInfos"))["eval_return"] < 0


GPU_MODULE = """
import os, toys, torch

def init(importer=os.getpid()):
    if os.getpid() != importer:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

torch.cuda.init = init  # as it behaves once this module has called torch.cuda.is_available()

class OnTheGpu(toys.Walk):
    def __init__(self):
        super().__init__()
        torch.cuda.init()
"""


@pytest.mark.slow
def test_an_env_is_evaluated_where_it_can_use_cuda(train_anew, tmp_path, monkeypatch):
    (tmp_path / "tied.py").write_text(GPU_MODULE)
    monkeypatch.setattr("torch.cuda.init", None)  # so that it is put back
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert status(train_anew("env.id=tied.OnTheGpu", "env.n=1", "device=cpu"))["eval_return"] < 0
