"""Keeping the k best models, and ranking them by success."""

import json
import signal

import numpy as np
import pytest
from cases import SAC, WALK
from comparing import weights

import rlframe
from rlframe.errors import RunError


def best(run):
    return json.loads((run / "best/best.json").read_text())


@pytest.mark.slow
def test_the_k_best_are_kept_through_a_kill(start, train):
    case = [*SAC, *WALK, "callbacks.best_model.keep=3", "callbacks.eval.every=53", "algo.learning_rate=0.05"]
    assert start(*case, kill_at=("step", 280)).wait() == -signal.SIGKILL
    run = train(*case)
    saved = np.load(run / "evaluations.npz")
    ranked = saved["timesteps"][np.argsort(-saved["results"].mean(axis=1))].tolist()
    assert {int(path.name) for path in run.glob("top/*")} == set(ranked[:3])
    assert weights(run / "best") == weights(run / f"top/{ranked[0]}")
    assert rlframe.load(run, ranked[2]).model.num_timesteps == ranked[2]


@pytest.mark.slow
def test_ranking_by_success_rate(train):
    by_success = ["callbacks.best_model.metric=success_rate", "callbacks.eval.episodes=9"]
    run = train(*SAC, *WALK, *by_success, "algo.learning_rate=0.05", "callbacks.eval.every=53")
    assert best(run)["success_rate"] == np.load(run / "evaluations.npz")["successes"].mean(axis=1).max()
    with pytest.raises(RunError, match="no is_success"):
        train(*SAC, "env=pendulum", *by_success)
