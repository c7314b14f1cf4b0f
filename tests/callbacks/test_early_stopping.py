"""Finishing a run before `total_timesteps`."""

import signal

import pytest
from cases import SAC, WALK
from comparing import differences, status

from rlframe.callbacks.evaluation import reason_to_stop
from rlframe.config.compose import compose_job
from rlframe.config.schema import EarlyStopSettings
from rlframe.runs.identity import run_id

WITH_EARLY_STOP = "callbacks=[checkpoint,eval,best_model,early_stop]"


@pytest.mark.parametrize(
    ("means", "settings", "stops"),
    [
        ([1, 5], {"reward_threshold": 5}, True),
        ([1, 4], {"reward_threshold": 5}, False),
        ([3, 1, 3], {"patience": 2}, True),
        ([3, 1, 4], {"patience": 2}, False),
        ([3, 1, 4], {"patience": 2, "min_delta": 1}, True),
        ([3, 1, 3], {"patience": 2, "min_evaluations": 4}, False),
    ],
)
def test_when_to_stop_early(means, settings, stops):
    assert bool(reason_to_stop(means, EarlyStopSettings(**settings))) == stops


@pytest.mark.slow
def test_early_stopping_survives_a_kill(start, train):
    stopping = ["callbacks.early_stop.patience=3", "callbacks.early_stop.min_delta=1e6"]
    case = [*SAC, *WALK, WITH_EARLY_STOP, *stopping, "callbacks.eval.every=59"]
    assert start(*case, kill_at=("step", 200)).wait() == -signal.SIGKILL
    run = train(*case)
    assert (status(run)["state"], status(run)["step"]) == ("finished", 237)
    assert "no improvement" in status(run)["stopped_early"]
    assert differences(run, train(*case, out="undisturbed")) == []


def test_with_early_stopping_the_evaluation_is_part_of_the_identity():
    overrides = [WITH_EARLY_STOP, "callbacks.early_stop.patience=3"]
    assert len({run_id(compose_job([*overrides, f"callbacks.eval.every={n}"]).settings) for n in (5, 6)}) == 2
