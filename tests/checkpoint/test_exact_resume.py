"""Killed and resumed, a run ends with the state and the history of one that was never interrupted."""

import signal

import pytest
from cases import CASES, DEMOS
from comparing import differences, only_run, status
from recording import record

QUICK = ("sac-her", "class-state")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES]
)
def test_sigkill_leaves_no_trace(case, start, tmp_path):
    """The first resume replays from the start, and the second takes a snapshot where that can be exact."""
    if DEMOS in CASES[case]:
        record().save("demos.npz")
    last = "auto" if case == "beyond-snapshots" else "snapshot"
    for step, restore in ((170, "auto"), (350, "auto"), (None, last)):
        command = start(*CASES[case], f"env.restore={restore}", kill_at=step and ("step", step))
        assert command.wait() == (-signal.SIGKILL if step else 0), command.output
    assert start(*CASES[case], out="undisturbed").wait() == 0
    run = only_run(tmp_path / "outputs")

    assert (status(run)["resumes"], status(run)["inexact_reasons"]) == (2, [])
    assert differences(run, only_run(tmp_path / "undisturbed")) == []


@pytest.mark.slow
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
    assert sorted(path.name for path in run.rglob(".*")) == [".hydra", ".lock"]
