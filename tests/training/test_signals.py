import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from cases import SAC, WALK
from comparing import differences, only_run, status
from processes import wait_until

from rlframe.errors import RunError
from rlframe.runs.lock import RunHeldError

SLOW = [*SAC, *WALK, "env.kwargs.delay=0.004", "env.eval_kwargs.delay=0", "env.workers=2"]
HANGING = [
    *SAC,
    "env.id=toys.FaultyWalk",
    "env.kwargs={fault:hang,after:40}",
    "env.workers=2",
    "callbacks.eval.every=999",
]


def first_checkpoint(tmp_path):
    return wait_until(lambda: list(tmp_path.glob("outputs/*/*/*/checkpoints/[0-9]*")))


def all_gone(processes):
    return wait_until(lambda: not any(is_alive(process) for process in processes), 30)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_each_signal_to_the_process_group_stops_at_a_checkpoint(start, train, tmp_path):
    case = [*SLOW, "total_timesteps=900", "callbacks.checkpoint.every=null"]
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        command = start(*case)
        wait_until(lambda: "buffer " in command.output)  # noqa: B023
        workers = psutil.Process(command.pid).children()
        time.sleep(0.1)
        os.killpg(command.pid, signum)

        assert command.wait() == 128 + signum, command.output
        run = only_run(tmp_path / "outputs")
        assert status(run)["state"] == "interrupted"
        assert f"The same command resumes from step {status(run)['step']}" in command.output
        assert "Traceback" not in command.output
        # Two for training, the one that evaluation's are forked from, and perhaps a passing `git describe`.
        assert len(workers) >= 3 and not any(map(is_alive, workers))
    assert differences(train(*case), train(*case, out="undisturbed")) == []


def test_a_second_ctrl_c_leaves_at_once_and_takes_stuck_workers_along(start, tmp_path):
    command = start(*HANGING)
    first_checkpoint(tmp_path)
    workers = psutil.Process(command.pid).children()
    wait_until(lambda: (tmp_path / "hanging").exists())
    os.killpg(command.pid, signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in command.output)
    assert command.wait(0.3) is None
    os.killpg(command.pid, signal.SIGINT)
    assert command.wait(30) == 130
    assert workers and all_gone(workers)


@pytest.mark.slow
def test_a_live_run_is_left_alone_and_a_dead_one_never_blocks(start, train, tmp_path):
    case = [*HANGING, f"env.kwargs.cured={tmp_path}/cured"]
    command = start(*case)
    wait_until(lambda: (tmp_path / "hanging").exists())
    workers = psutil.Process(command.pid).children()
    run = only_run(tmp_path / "outputs")
    files = {
        path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.parent.name != "tb"
    }
    for extra in ([], ["restart=true"]):
        with pytest.raises(RunHeldError, match=f"process {command.pid} on"):
            train(*case, *extra)
    assert {path: path.read_bytes() for path in files} == files

    command.kill()
    (tmp_path / "cured").touch()
    assert status(train(*case))["state"] == "finished"
    assert all_gone(workers)


@pytest.mark.slow
def test_a_worker_that_dies_is_named(train, tmp_path):
    with pytest.raises(RunError, match=r"envs 0 to 0 of toys\.FaultyWalk exited with code 3"):
        train(*HANGING, "env.kwargs.fault=die")
    assert status(only_run(tmp_path / "outputs"))["state"] == "failed"


def test_a_fork_that_is_terminated_at_once_does_end():
    script = """
import os, signal, time
from rlframe.system.signals import StopRequest
with StopRequest():
    for _ in range(50):
        if not (child := os.fork()):
            time.sleep(2)
            os._exit(0)
        os.kill(child, signal.SIGTERM)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
