import os
import signal
from pathlib import Path

import pytest
from cases import PPO
from comparing import differences, only_run, status
from processes import wait_until

FLAKY = [*PPO, "env.id=toys.FlakyWalk", "env.n=1", "total_timesteps=96", "callbacks.checkpoint.every=48"]
HANGING = [*PPO, "env.id=toys.FaultyWalk", "env.kwargs.after=60", "callbacks.eval.every=999"]


@pytest.mark.parametrize(
    ("fault", "workers", "env"),
    [
        ("hang", 0, "env 0 of"),
        pytest.param("hang", 2, "envs 0 to 0 of", marks=pytest.mark.slow),
        pytest.param("hang_natively", 0, "env 0 of", marks=pytest.mark.slow),
    ],
)
def test_a_signal_ends_a_run_whose_env_hangs(fault, workers, env, start, tmp_path):
    # A step time-out takes the place of the usual 15 s, which the slow cases wait for.
    quicker = ["env.step_timeout=3"] if (fault, workers) == ("hang", 0) else []
    command = start(*HANGING, f"env.kwargs.fault={fault}", f"env.workers={workers}", *quicker)
    wait_until(Path("hanging").exists)
    os.kill(command.pid, signal.SIGTERM)

    assert command.wait(30) == 128 + signal.SIGTERM, command.output
    run = only_run(tmp_path / "outputs")
    assert status(run)["state"] == "interrupted" and (run / "checkpoints/144").is_dir()
    assert f"{env} toys.FaultyWalk gave no reply to step" in (run / "train.log").read_text()


@pytest.mark.parametrize(
    ("workers", "faults"),
    [(0, ["hang", "raise"]), pytest.param(1, ["die", "hang", "raise"], marks=pytest.mark.slow)],
)
def test_a_flaky_simulator_is_restarted_and_leaves_no_trace(workers, faults, start, tmp_path):
    case = [*FLAKY, f"env.workers={workers}", "env.step_timeout=1"]
    assert start(*case, out="undisturbed").wait() == 0
    for fault in faults:
        Path(f"fault-{fault}").touch()
    command = start(*case, f"env.max_restarts={len(faults)}")

    assert command.wait() == 0, command.output
    run = only_run(tmp_path / "outputs")
    assert (status(run)["resumes"], status(run)["exact"]) == (len(faults), True)
    assert differences(run, only_run(tmp_path / "undisturbed")) == []


def test_restarts_are_bounded(start, tmp_path):
    for name in ("raise1", "raise2", "raise3"):
        Path(f"fault-{name}").touch()
    command = start(*FLAKY, "env.max_restarts=1")
    assert command.wait() == 1 and Path("fault-raise3").exists()
    assert "Restart 1 of 1" in command.output and 'toys.py", line' in command.output
    assert status(only_run(tmp_path / "outputs"))["error"] == "ConnectionError: the simulator went away"
