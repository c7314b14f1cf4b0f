"""Killed and resumed, a run ends with the state and the history of one that was never interrupted."""

import signal

import pytest
from cases import CASES
from comparing import differences, only_run, status


@pytest.mark.parametrize("case", CASES)
def test_sigkill_leaves_no_trace(case, train, start, tmp_path):
    for step in (170, 350):
        command = start(*CASES[case], kill_at=("step", step))
        assert command.wait() == -signal.SIGKILL, command.output
    run = train(*CASES[case])

    assert (status(run)["resumes"], status(run)["inexact_reasons"]) == (2, [])
    assert differences(run, train(*CASES[case], out="undisturbed")) == []


def test_sigkill_at_every_stage_of_a_write_leaves_no_trace(train, start, tmp_path):
    """Each attempt dies one fsync later than the last, through checkpoints, best/ and final/."""
    case = [*CASES["sac"], "total_timesteps=200", "callbacks.eval.every=67", "callbacks.checkpoint.keep=1"]
    for kills in range(100):
        command = start(*case, kill_at=("fsync", 3 + kills))
        if command.wait() == 0:
            break
        assert command.wait() == -signal.SIGKILL, command.output
    run = only_run(tmp_path / "outputs")

    assert kills > 15
    assert differences(run, train(*case, out="undisturbed")) == []
    assert [path.name for path in run.rglob(".*")] == [".lock"]
