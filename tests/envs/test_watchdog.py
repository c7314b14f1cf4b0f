import os
import signal
import time
from contextlib import closing
from pathlib import Path

import pytest
from cases import PPO
from comparing import differences, only_run, status
from processes import wait_until

from rlframe.config.schema import EnvSettings
from rlframe.envs.factory import make_recipe
from rlframe.envs.pool import EnvPool
from rlframe.envs.watchdog import StepTimeoutError, watching_envs
from rlframe.system.signals import StopRequest

FLAKY = [*PPO, "env.id=toys.FlakyWalk", "env.n=1", "total_timesteps=96", "callbacks.checkpoint.every=48"]
HANGING = [*PPO, "env.id=toys.FaultyWalk", "env.kwargs.after=60", "callbacks.eval.every=999"]


@pytest.mark.slow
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

    assert command.wait(120) == 128 + signal.SIGTERM, command.output
    run = only_run(tmp_path / "outputs")
    assert status(run)["state"] == "interrupted" and (run / "checkpoints/144").is_dir()
    assert f"{env} toys.FaultyWalk gave no reply to step" in (run / "train.log").read_text()


@pytest.mark.slow
def test_a_hang_before_the_first_checkpoint_does_not_blame_the_callbacks(start):
    command = start(*HANGING, "env.kwargs.fault=hang", "env.kwargs.after=20", "env.step_timeout=3")
    wait_until(Path("hanging").exists)
    os.kill(command.pid, signal.SIGTERM)
    assert command.wait(120) == 128 + signal.SIGTERM
    assert "It had not reached its first checkpoint" in command.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "faults"),
    [(0, ["hang", "raise"]), pytest.param(1, ["die", "hang", "raise"], marks=pytest.mark.slow)],
)
def test_a_flaky_simulator_is_restarted_and_leaves_no_trace(workers, faults, start, tmp_path):
    case = [*FLAKY, f"env.workers={workers}", "env.step_timeout=2"]
    assert start(*case, out="undisturbed").wait() == 0
    for fault in faults:
        Path(f"fault-{fault}").touch()
    command = start(*case, f"env.max_restarts={len(faults)}")

    assert command.wait() == 0, command.output
    run = only_run(tmp_path / "outputs")
    assert (status(run)["resumes"], status(run)["exact"]) == (len(faults), True)
    assert differences(run, only_run(tmp_path / "undisturbed")) == []


@pytest.mark.parametrize(
    ("env_id", "workers"),
    [("CartPole-v1", 0), ("vector_toys.sync", 0), pytest.param("CartPole-v1", 1, marks=pytest.mark.slow)],
)
def test_the_timeout_covers_a_method_that_a_callback_calls(env_id, workers):
    with closing(EnvPool(make_recipe(EnvSettings(id=env_id)), 2, workers, seed=0)) as pool:
        pool.set_attr("wait", time.sleep)
        with (
            pytest.raises(StepTimeoutError, match=f"{env_id} gave no reply to env_method"),
            watching_envs(StopRequest(), 0.5, exit_process=pytest.fail),
        ):
            pool.env_method("wait", 30)


def test_restarts_are_bounded(start, tmp_path):
    for name in ("raise1", "raise2", "raise3"):
        Path(f"fault-{name}").touch()
    command = start(*FLAKY, "env.max_restarts=1")
    assert command.wait() == 1 and Path("fault-raise3").exists()
    assert "Restart 1 of 1" in command.output and 'toys.py", line' in command.output
    assert status(only_run(tmp_path / "outputs"))["error"] == "ConnectionError: the simulator went away"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("workers", [0, 1])
def test_an_env_can_terminate_the_simulator_that_it_forked(workers, start, tmp_path):
    command = start(*FLAKY, "env.id=simulators.Forked", f"env.workers={workers}")
    assert command.wait(120) == 0, command.output
    assert status(only_run(tmp_path / "outputs"))["state"] == "finished"


def test_a_signal_that_also_ends_the_simulator_is_still_an_interruption(start, tmp_path):
    command = start(*FLAKY, "env.id=simulators.Program", "total_timesteps=999")
    wait_until(Path("waiting").exists)
    os.killpg(command.pid, signal.SIGUSR2)

    assert command.wait(120) == 128 + signal.SIGUSR2, command.output
    assert "Traceback" not in command.output and "resumes from step 96" in command.output
    assert status(only_run(tmp_path / "outputs"))["state"] == "interrupted"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("how", ["raise", "hang"])
def test_an_env_that_cannot_close_is_restarted_and_finishes(how, start, tmp_path):
    Path(f"fault-{how}").touch()
    case = [*FLAKY, "env.id=simulators.BadlyClosed", f"env.kwargs.how={how}", "env.eval_kwargs.how=well"]
    command = start(*case, "env.max_restarts=1", "env.step_timeout=2")

    assert command.wait(120) == 0, command.output
    assert command.output.count("Could not close env 0 of simulators.BadlyClosed") == 2
    found = status(only_run(tmp_path / "outputs"))
    assert (found["state"], found["resumes"], found["exact"]) == ("finished", 1, True)


@pytest.mark.slow
def test_a_signal_ends_an_env_that_hangs_on_closing(start, tmp_path):
    command = start(
        *FLAKY, "env.id=simulators.BadlyClosed", "env.kwargs.how=hang", "env.eval_kwargs.how=well"
    )
    wait_until(Path("closing").exists)
    os.kill(command.pid, signal.SIGTERM)
    assert command.wait(120) == 0, command.output
    assert status(only_run(tmp_path / "outputs"))["state"] == "finished"


@pytest.mark.slow
def test_a_suspended_run_does_not_time_out(start):
    Path("hold").touch()
    command = start(*FLAKY, "env.id=simulators.Waiting", "env.step_timeout=5")
    wait_until(Path("waiting").exists)
    time.sleep(0.3)  # for the watchdog to see the step
    os.killpg(command.pid, signal.SIGSTOP)
    time.sleep(5)
    Path("hold").unlink()
    os.killpg(command.pid, signal.SIGCONT)
    assert command.wait(120) == 0, command.output


@pytest.mark.slow
def test_a_signal_ends_a_sweep_whose_preflight_hangs(start):
    command = start("-m", *PPO, "env.id=simulators.NeverReady")
    wait_until(Path("waiting").exists)
    os.kill(command.pid, signal.SIGTERM)
    assert command.wait(120) == 128 + signal.SIGTERM, command.output
    assert "simulators.NeverReady gave no reply" in command.output
