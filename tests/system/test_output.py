"""No trouble with standard output ends a run or costs a checkpoint."""

import os
import signal
import subprocess
import sys

import pytest
from cases import PPO, TINY
from comparing import only_run, status
from processes import ENVIRONMENT, wait_until
from sweeping import states

CHATTY = [sys.executable, "-m", "rlframe", *TINY, *PPO, "env.id=toys.ChattyWalk"]


def as_on_a_terminal():
    """Tests that run in the background or under nohup inherit these as ignored."""
    for signum in (signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, signal.SIG_DFL)


@pytest.mark.slow
@pytest.mark.parametrize(("signum", "workers"), [(signal.SIGINT, 0), (signal.SIGHUP, 1)])
def test_a_signal_that_also_ends_the_reader_still_saves(signum, workers, tmp_path):
    endless = ["total_timesteps=1e9", "callbacks.checkpoint.every=null", f"env.workers={workers}"]
    run = subprocess.Popen(
        [*CHATTY, *endless],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=ENVIRONMENT,
        process_group=0,
        preexec_fn=as_on_a_terminal,
    )
    tee = subprocess.Popen(
        ["tee", "log"],
        stdin=run.stdout,
        stdout=subprocess.DEVNULL,
        process_group=run.pid,
        preexec_fn=as_on_a_terminal,
    )
    run.stdout.close()
    try:
        wait_until(lambda: (tmp_path / "log").exists() and "a step" in (tmp_path / "log").read_text())
        os.killpg(run.pid, signum)
        assert (tee.wait(30), run.wait(60)) == (-signum, 128 + signum)
    finally:
        run.kill()
    folder = only_run(tmp_path / "outputs")
    assert (
        status(folder)["state"] == "interrupted"
        and (folder / f"checkpoints/{status(folder)['step']}").is_dir()
    )


@pytest.mark.slow
@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", ">&- 2>&-"])
def test_a_run_finishes_with_nowhere_to_print(redirection, tmp_path):
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "-", *CHATTY], env=ENVIRONMENT
    )
    assert (done.returncode, status(only_run(tmp_path / "outputs"))["state"]) == (0, "finished")


@pytest.mark.slow
def test_parallel_jobs_outlast_the_reader(tmp_path):
    sweep = [
        "-m",
        "seed=0,1",
        "hydra/launcher=local",
        "hydra.launcher.n_jobs=2",
        "hydra.sweeper.preflight=false",
    ]
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", '"$@" 2>&1 | true', "-", *CHATTY, *sweep], env=ENVIRONMENT
    )
    assert (done.returncode, states(tmp_path / "outputs")) == (0, ["finished"] * 2)
