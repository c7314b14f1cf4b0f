"""A repeated command deletes nothing that an earlier one made or asked to keep."""

import os

import pytest
from cases import INTERRUPTIBLE, PPO, WALK
from comparing import differences, progress, status, weights
from processes import Command
from sweeping import finish

from rlframe.errors import UsageError
from rlframe.runs.folder import RunFolder

CASE = [*PPO, *WALK, INTERRUPTIBLE, "total_timesteps=288", "callbacks.checkpoint.every=48"]
KEEPING = ["callbacks.checkpoint.keep=all", "callbacks.best_model.keep=9", "env.restore=replay"]
SHORT = [*PPO, *WALK, "total_timesteps=48"]


@pytest.mark.slow
def test_a_resume_keeps_what_the_last_command_asked_to_keep(interrupt, train):
    run = interrupt(190, *CASE, *KEEPING, "callbacks.eval.every=48")
    assert train(*CASE, "callbacks.eval.every=48") == run

    every_step = list(range(48, 289, 48))
    assert RunFolder(run).checkpoint_steps() == every_step
    assert sorted(int(path.name) for path in (run / "top").iterdir()) == every_step
    assert RunFolder(run).read_settings().env.restore == "replay"


@pytest.mark.slow
def test_a_command_without_a_callback_does_not_forget_its_keep(interrupt, train):
    run = interrupt(100, *CASE, *KEEPING, "callbacks.eval.every=48")
    interrupt(190, *CASE, "~callbacks.eval", "~callbacks.best_model")
    train(*CASE, "callbacks.eval.every=48")
    assert {"48", "96", "240", "288"} <= {path.name for path in (run / "top").iterdir()}


def test_a_new_value_wins_even_if_it_is_the_default(interrupt, train):
    run = interrupt(190, *CASE, *KEEPING)
    train(*CASE, "callbacks.checkpoint.keep=2")
    assert RunFolder(run).checkpoint_steps() == [240, 288]


@pytest.mark.slow
def test_a_sweep_keeps_the_stored_value_and_resume_can_change_it(interrupt, start, tmp_path):
    swept = interrupt(190, *CASE, *KEEPING)
    finish(start("-m", *CASE))
    assert len(RunFolder(swept).checkpoint_steps()) == 6

    resumed = interrupt(190, *CASE, *KEEPING, out="resumed")
    finish(Command(["resume", resumed, "callbacks.checkpoint.keep=2"], tmp_path / "resume.txt"))
    assert len(RunFolder(resumed).checkpoint_steps()) == 2


@pytest.mark.slow
def test_a_run_with_progress_and_no_checkpoint_is_set_aside(interrupt, train):
    case = [*CASE, "~callbacks.checkpoint"]
    run = interrupt(190, *case)
    best, rows = weights(run / "best"), progress(run)

    assert train(*case) == run
    aside = run.with_name(f"{run.name}.old1")
    assert (weights(aside / "best"), progress(aside), status(aside)["step"]) == (best, rows, 192)
    undisturbed = train(*case, out="undisturbed")
    assert weights(run / "best") == weights(undisturbed / "best")
    assert [row["time/total_timesteps"] for row in progress(run)] == [str(n) for n in range(48, 289, 48)]


@pytest.mark.slow
def test_a_run_with_a_checkpoint_is_not_set_aside(interrupt, train):
    run = interrupt(190, *CASE)
    train(*CASE)
    assert list(run.parent.iterdir()) == [run] and differences(run, train(*CASE, out="undisturbed")) == []


@pytest.mark.slow
def test_restart_applies_once_in_a_slurm_job_whichever_attempt_reaches_it(train, monkeypatch):
    run = train(*SHORT)
    monkeypatch.setenv("PATH", "")  # so that no command of SLURM's runs
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    for job, runs in (("7", 2), ("7", 2), ("8", 3)):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        train(*SHORT, "restart=true")
        assert len(list(run.parent.iterdir())) == runs


def test_a_finished_run_does_not_answer_for_another_evaluation(train):
    run = train(*SHORT)
    for other in ("env.eval_kwargs.length=3", "callbacks.eval.deterministic=false"):
        with pytest.raises(UsageError, match=f"measured without {other.partition('=')[0]}"):
            train(*SHORT, other)
    assert train(*SHORT) == run


@pytest.mark.slow
@pytest.mark.parametrize("extend", ["false", "true"])
def test_a_twin_of_another_user_is_not_loaded(extend, train, monkeypatch, capsys):
    train(*SHORT)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    run = train(*SHORT, "total_timesteps=96", f"extend={extend}")
    assert status(run)["twin"] is None and "belongs to another user" in "".join(capsys.readouterr())
