"""A crash or a NaN fails the run, which keeps its last good checkpoint."""

import json
import re

import pytest
from cases import SAC, WALK
from comparing import only_run, status

import rlframe
from rlframe.errors import RunError


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_crash_keeps_its_traceback_and_the_last_checkpoint(workers, start, train, tmp_path):
    case = [*SAC, "env.id=toys.FaultyWalk", f"env.kwargs={{fault:raise,after:50,cured:'{tmp_path}/cured'}}"]
    command = start(*case, "callbacks.eval.every=1000", f"env.workers={workers}")
    assert command.wait() == 1
    assert re.search(r'toys.py", line \d+, in step', command.output)
    run = only_run(tmp_path / "outputs")
    assert (status(run)["state"], status(run)["error"]) == (
        "failed",
        "ZeroDivisionError: a bug in the user's env",
    )
    assert "toys.py" in (run / "train.log").read_text()

    (tmp_path / "cured").touch()
    train(*case)
    assert [status(run)[key] for key in ("state", "resumes", "error")] == ["finished", 1, None]


@pytest.mark.slow_after(2)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("env.id=toys.FaultyWalk env.kwargs={fault:nan_reward,after:50}", "reward nan"),
        ("env.id=toys.FaultyWalk env.kwargs={fault:nan_observation,after:50}", "observation with NaN"),
        ("algo.learning_starts=110 algo.learning_rate=1e30", "diverged"),
        ("algo.learning_starts=110 algo.learning_rate=1e30 algo=td3 engine=sb3", "diverged"),
    ],
)
def test_nan_fails_the_run_and_keeps_the_last_good_checkpoint(overrides, cause, train, tmp_path):
    with pytest.raises(RunError, match=cause):
        train(*SAC, *WALK, "callbacks.eval.every=1000", *overrides.split())
    run = only_run(tmp_path / "outputs")
    assert status(run)["state"] == "failed" and cause in status(run)["error"]
    assert all(weights.isfinite().all() for weights in rlframe.load(run, 99).model.policy.parameters())
    json.loads((run / "status.json").read_text(), parse_constant=pytest.fail)
