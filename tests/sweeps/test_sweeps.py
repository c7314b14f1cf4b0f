"""Sweeps on this machine, through each launcher."""

import json
import os
import re
import shlex
import signal
from pathlib import Path

import psutil
import pytest
from cases import PPO, WALK
from comparing import differences, status
from processes import cli, wait_until
from sweeping import HELD, QUICK, finish, planner_for, states, stored, training, twin, write

from rlframe.config.compose import compose_job
from rlframe.config.overrides import normalize_override
from rlframe.runs.folder import RunFolder, find_runs
from rlframe.runs.survey import survey
from rlframe.system.resources import usable_cpus

LONG = [*PPO, HELD, "env.workers=0", "env.kwargs.pause=0.05", "total_timesteps=1500"]
LONG += ["callbacks.checkpoint.every=499", "callbacks.eval.every=701"]


def infos(outputs):
    return sorted(info.state for info in survey(find_runs(outputs)))


@pytest.mark.slow
def test_sweeps_and_single_runs_share_runs_however_the_values_are_written(start, train, tmp_path):
    outputs = tmp_path / "outputs"
    single = train(*PPO, *WALK, "seed=1", "algo.gamma=0.9")
    written = (single / "status.json").stat().st_mtime_ns

    first = finish(start("-m", *PPO, *WALK, "seed=0,1", "algo.gamma=0.9,9e-1"))
    assert "only 2 distinct runs" in first and "1 to run, 1 already finished" in first
    second = finish(start("algo.gamma=0.90", "seed=2,1,0", *WALK, *PPO, "--multirun"))
    assert "1 to run, 2 already finished" in second and re.search(r"finished +432 +100%.* seed=2", second)
    assert (single / "status.json").stat().st_mtime_ns == written

    swept = train(*PPO, *WALK, "seed=2", "algo.gamma=0.9")
    assert differences(swept, train(*PPO, *WALK, "seed=2", "algo.gamma=0.9", out="alone")) == []
    assert [path.name for path in outputs.iterdir()] == ["toys.Walk"]
    assert {path.name for path in tmp_path.iterdir() if path.suffix != ".txt"} == {"outputs", "alone"}

    arguments = ["-m", *QUICK, *WALK, "seed=range(3)", "algo.gamma=0.9", "hydra/launcher=local"]
    again = cli(*arguments, cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (again.returncode, " torch" in again.stderr) == (0, False)
    assert "3 runs: 3 already finished" in again.stdout

    finish(start("-m", *PPO, *WALK, "seed=1", "algo.gamma=0.9", "restart=true"))
    assert states(outputs) == ["finished"] * 4 and single.with_name(f"{single.name}.old1").is_dir()


def test_a_sweep_composes_the_jobs_that_single_commands_do():
    commands = [
        ["algo=ppo", "env=cartpole", "algo.n_epochs=3", "name=1.10"],
        ["algo=ppo", "env=cartpole", "env.id=Pendulum-v1", "~algo.vf_coef", "+algo.extra={a:[1]}"],
        ["experiment=many_envs", "buffer.fraction=0.5", "callbacks=[eval]", "env.kwargs.g=3", "seed=4"],
        ["algo=ppo", "env=cartpole"],
    ]
    planner = planner_for()
    for command in commands:
        job = planner.run(list(map(normalize_override, command))).job
        assert job == compose_job(command)


@pytest.mark.slow
def test_a_sweep_over_algorithms_takes_keys_that_the_default_one_lacks(start, tmp_path):
    experiment = tmp_path / "conf/experiment/pair.yaml"
    experiment.parent.mkdir(parents=True)
    experiment.write_text("# @package _global_\nhydra: {mode: MULTIRUN, sweeper: {params: {seed: '7,8'}}}")
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=1"]
    finish(start("experiment=pair", "algo=a2c,ppo", "algo.rollout_size=210", "seed=5", *WALK, *launcher))
    assert sorted((run.parent.name, run.name[:10]) for run in stored(tmp_path / "outputs")) == [
        ("a2c", "pair_seed5"),
        ("ppo", "pair_seed5"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["-m", "algo.gamma=0.9,1.5", "seed=0,1"], "With algo.gamma=1.5 seed=0 and 1 more: algo.gamma=1.5"),
        (["-m", "algo=sac,dqn"], "With algo=dqn: algo=dqn with env.id=Pendulum-v1: it needs discrete"),
        (["-m", "env.id=Pendulum-v1,Pendulum-v9"], "there is no env Pendulum-v9"),
        (["-m", "env.kwargs.gg=1,2", "buffer.size=1e12"], "env.kwargs.gg: PendulumEnv takes no such"),
        (["-m", "algo.gamma=interval(0.9,1)"], "hydra/sweeper=optuna"),
        (["-m", "seed=range(0)"], "has no values"),
        (["-m", "hydra.sweeper.wait=false"], "needs hydra/launcher=slurm"),
        (["-m", "hydra/launcher=submitit_local", "hydra.launcher.nodes=2"], "one task on one node"),
        (["-m", "hydra/launcher=submitit_local", "output_dir=outputs/50%j"], "Set hydra.sweep.dir"),
        (["-m", "+hydra.sweeper.params.seed=${nope}"], "Interpolation key 'nope' not found"),
        (["hydra/launcher=local"], "Add -m"),
        (["seed=0,1"], "needs -m"),
    ],
)
def test_bad_input_starts_nothing(arguments, says, start, tmp_path):
    assert says in finish(start(*arguments), code=2)
    assert not (tmp_path / "outputs").exists()


@pytest.mark.slow
def test_failing_jobs_neither_stop_nor_hide_the_others(start, tmp_path):
    faulty = ["env.id=toys.FaultyWalk", "env.kwargs.after=50", f"env.kwargs.cured={tmp_path}/cured"]
    sweep = ["-m", *PPO, *faulty, "env.kwargs.fault=die,raise,none"]
    output = finish(start(*sweep), code=1)
    assert "3 runs: 2 failed, 1 finished" in output
    died, raised = (Path(log).read_text() for log in re.findall(r"log: (.*)", output))
    assert "exited with code 3" in died and "ZeroDivisionError" in raised and "Traceback" in raised

    (tmp_path / "cured").touch()
    finish(start(*sweep))
    assert sorted(each["resumes"] for each in stored(tmp_path / "outputs").values()) == [0, 1, 1]


@pytest.mark.slow
def test_ctrl_c_and_a_kill_leave_a_sweep_that_goes_on(start, train, tmp_path):
    outputs, hold, sweep = tmp_path / "outputs", tmp_path / "hold", ["-m", *LONG, "seed=0,1"]
    hold.touch()
    command = start(*sweep)
    (first,) = wait_until(lambda: training(outputs))
    assert infos(outputs) == ["queued", "running"]
    assert "2 running or queued elsewhere" in finish(start(*sweep))
    assert "Stop it first" in finish(start(*sweep, "restart=true"), code=2)
    os.killpg(command.pid, signal.SIGINT)
    assert finish(command, code=130).count("Stopping at the next safe point") == 1
    assert states(outputs) == ["interrupted"] * 2
    assert RunFolder(first).checkpoint_steps()[-1] == status(first)["step"]

    command = start(*sweep)
    wait_until(lambda: training(outputs))
    command.kill()
    wait_until(lambda: infos(outputs) == ["interrupted"] * 2)
    assert states(outputs) == ["queued", "running"]  # which is what a kill leaves on disk

    hold.unlink()
    finish(start(*sweep))
    assert differences(first, train(*LONG, "seed=0", out="calm")) == []


@pytest.mark.slow
def test_a_signal_to_the_submitter_stops_parallel_jobs_at_a_checkpoint(start, train, tmp_path):
    outputs, hold = tmp_path / "outputs", tmp_path / "hold"
    hold.touch()
    command = start("-m", *LONG, "seed=0,1,2", "hydra/launcher=local", "hydra.launcher.n_jobs=2")
    wait_until(lambda: len(training(outputs)) == 2)
    running, submitted = training(outputs), shlex.join(psutil.Process(command.pid).cmdline())
    os.kill(command.pid, signal.SIGTERM)
    assert "3 runs: 3 interrupted" in finish(command, code=143)
    assert all(RunFolder(run).checkpoint_steps()[-1] == status(run)["step"] for run in running)
    provenance = json.loads((running[0] / "provenance.json").read_text())
    assert provenance["hardware"]["cpus"] == max(1, usable_cpus() // 2)
    assert provenance["command"] == submitted

    hold.unlink()
    finish(start("-m", *LONG, "seed=0", "hydra/launcher=submitit_local"))
    calm = train(*LONG, "seed=0", out="calm")
    assert differences(twin(calm, outputs), calm) == []


@pytest.mark.slow
def test_the_local_launcher_runs_one_at_a_time_jobs_that_each_need_every_core(start, tmp_path):
    sweep = ["-m", *PPO, "env.id=sweep_toys.ReportingWalk", "env.workers=1", f"threads={usable_cpus()}"]
    output = finish(start(*sweep, "seed=0,1", "hydra/launcher=local"))
    assert re.findall(r"^(PPO on|Finished)", output, re.MULTILINE) == ["PPO on", "Finished"] * 2
    assert {path.read_text() for path in tmp_path.glob("threads*.txt")} <= {"1", ""}
    assert sum(path.read_text() == "1" for path in tmp_path.glob("threads*.txt")) >= 2


@pytest.mark.slow
def test_an_edit_to_a_config_does_not_reach_the_jobs_that_wait(start, tmp_path):
    outputs, hold = tmp_path / "outputs", tmp_path / "hold"
    write("conf/experiment/first.yaml", "algo: {gamma: 0.5}")
    write("conf/experiment/second.yaml", "algo: {gamma: 0.6}")
    hold.touch()
    command = start("-m", *PPO, HELD, "env.workers=0", "experiment=first,second")
    wait_until(lambda: states(outputs) == ["queued", "running"])
    write("conf/experiment/second.yaml", "not: [even YAML")
    hold.unlink()
    assert re.search(r"finished .* algo.gamma=0.6", finish(command))
