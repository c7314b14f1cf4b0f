"""The habits of Hydra's users, alone and in sweeps."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml
from cases import INTERRUPTIBLE, PPO, WALK
from comparing import differences, only_run, status
from processes import Command
from sweeping import QUICK, finish, stored, write

import rlframe
from rlframe.config.compose import compose_job
from rlframe.errors import UsageError
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import new_path, paths_of
from rlframe.runs.lock import RunHeldError

RECORDER = "+hydra.callbacks.recorder._target_=sweep_toys.Recorder"
OTHER_LENGTH = "+hydra.job.env_set.WALK_LENGTH='8'"
LICENSED = ["env.id=sweep_toys.LicensedWalk", "+hydra.job.env_set.WALK_LENGTH='7'"]


@pytest.fixture
def command(tmp_path):
    return lambda *arguments, code=0: finish(Command(arguments, tmp_path / "command.txt"), code)


def events():
    return [json.loads(line) for line in Path("events.jsonl").read_text().splitlines()]


def read(path):
    return yaml.safe_load(path.read_text())


def test_a_run_trains_inside_its_job_and_keeps_hydras_files(train):
    write("conf/experiment/mine.yaml", "seed: 3")
    run = train(*PPO, *LICENSED, RECORDER, "+experiment=mine", "env.workers=1")
    assert events() == [["start", 3, False], ["COMPLETED", 3, "finished", status(run)["eval_return"]]]
    assert "WALK_LENGTH" not in os.environ and run.name.startswith("mine_seed3")
    assert read(run / ".hydra/config.yaml")["seed"] == 3
    assert read(run / ".hydra/hydra.yaml")["hydra"]["runtime"]["output_dir"] == str(run)
    assert "env.workers=1" in read(run / ".hydra/overrides.yaml")

    assert train(*PPO, *LICENSED, "seed=3", "threads=2") == run
    assert "threads=2" not in read(run / ".hydra/overrides.yaml")  # it trained nothing
    assert not (train(*PPO, *WALK, "hydra.output_subdir=null") / ".hydra").exists()


@pytest.mark.slow
def test_each_job_of_a_sweep_has_its_own_config_variables_and_outcome(start, tmp_path):
    lengths = ["+length=7,none", "+hydra.job.env_set.WALK_LENGTH=${length}", "seed=${hydra:job.num}"]
    output = finish(start("-m", *PPO, LICENSED[0], *lengths, RECORDER), code=1)
    assert output.count("building the job raised") == 1 and "With +length=none: building" in output
    (good,) = (run for run, each in stored(tmp_path / "outputs").items() if each["state"] == "finished")
    assert read(good / ".hydra/config.yaml")["length"] == 7
    assert [event[:3] for event in events()] == [
        *(["start", 0, "queued"], ["COMPLETED", 0, "finished"]),
        *(["start", 1, "queued"], ["FAILED", 1, "failed"]),
    ]


@pytest.mark.slow
def test_a_run_remembers_its_variables(interrupt, train, command, capsys):
    run = interrupt(200, *PPO, *LICENSED, INTERRUPTIBLE)
    assert "1 finished" in command("resume", run)
    assert "return" in command("eval", run, "--episodes", "1")
    assert "env_set" not in capsys.readouterr().err
    cut = interrupt(200, *PPO, *LICENSED, INTERRUPTIBLE, out="cut")
    assert "the variable WALK_LENGTH changed" in command("resume", cut, OTHER_LENGTH, code=2)
    assert train(*PPO, LICENSED[0], OTHER_LENGTH, INTERRUPTIBLE) != run


@pytest.mark.slow
def test_a_project_with_paths_from_hydras_runtime_resumes_after_a_move(train, command, tmp_path, monkeypatch):
    settings = [*QUICK, INTERRUPTIBLE, "env.id=sweep_toys.FileWalk"]
    settings += ["env.kwargs.length_file=${hydra:runtime.cwd}/length.txt"]
    settings += ["env.kwargs.note=${hydra:runtime.output_dir}/note.txt"]
    write("old/length.txt", "9")
    shutil.copytree("old", "calm")
    monkeypatch.chdir("old")
    with monkeypatch.context() as patch, pytest.raises(rlframe.Interrupted):
        patch.setenv("SIGNAL_AT", "200")
        rlframe.train(settings)
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    run = only_run(tmp_path / "new/outputs")
    (run / "note.txt").unlink()

    assert "1 finished" in command("resume", "outputs")
    assert (run / "note.txt").exists() and (status(run)["resumes"], status(run)["exact"]) == (1, True)
    assert read(run / "config.yaml")["env"]["kwargs"]["length_file"] == f"{tmp_path}/new/length.txt"
    assert rlframe.train(settings) == run
    monkeypatch.chdir(tmp_path / "calm")
    assert differences(run, rlframe.train(settings)) == []


MINE = """
    defaults: [config, _self_, override algo: ppo]
    width: 8
    layers: ['${width}', '${width}']
    seed: 1
    env: {id: toys.Walk}
    algo: {policy_kwargs: {net_arch: '${layers}'}}
"""


@pytest.mark.slow
def test_a_primary_config_of_ones_own_extends_rlframes(command, tmp_path):
    write("conf/mine.yaml", MINE)
    write("conf/experiment/narrow.yaml", "width: 4")
    mine = [
        "--config-name",
        "mine",
        *(each for each in QUICK if "net_arch" not in each and each != "algo=ppo"),
    ]
    assert "2 runs: 2 finished" in command("-m", *mine, "width=4,5")
    widths = [
        read(run / "config.yaml")["algo"]["policy_kwargs"]["net_arch"] for run in stored(tmp_path / "outputs")
    ]
    assert sorted(widths) == [[4, 4], [5, 5]]
    assert "Already finished" in command(*mine, "+experiment=narrow")
    assert "id: CartPole-v1" in command(*mine, "env=cartpole", "--cfg", "job")

    overridden = [*mine, "algo.policy_kwargs.net_arch=[4,4]"]
    assert "width has no effect" in command(*overridden)
    assert "no setting reads ${width}" in command(*overridden, "width=3", code=2)
    assert "no setting reads ${gamma}" in command(*mine, "+gamma=0.9", code=2)


def test_the_folder_is_not_the_users_to_name(train, capsys):
    write(
        "conf/experiment/habit.yaml", "hydra: {run: {dir: elsewhere}, job: {chdir: true}, sweep: {subdir: a}}"
    )
    train(*PPO, *WALK, "experiment=habit")
    assert capsys.readouterr().err.count("has no effect") == 3 and not Path("elsewhere").exists()
    with pytest.raises(UsageError, match="lies inside output_dir"):
        rlframe.train(["output_dir=${hydra:runtime.output_dir}"])
    with pytest.raises(UsageError, match=r"nowhere\.Callback"):
        train("+hydra.callbacks.x._target_=nowhere.Callback")


def test_two_labels_for_one_hash_get_one_folder():
    first, second = (RunFolder(new_path(compose_job(words), 1)) for words in (["algo.gamma=0.98"], []))
    assert first.path != second.path
    with first.claimed(), pytest.raises(RunHeldError, match=first.path.name), second.claimed():
        pass
    assert list(first.path.parent.iterdir()) == [first.path] == paths_of(compose_job([]).settings)


@pytest.mark.slow
def test_another_sweeper_gets_each_runs_objective(start, tmp_path):
    sweep = ["-m", *PPO, *WALK, "seed=0,1", "hydra/sweeper=basic", "hydra.sweeper.max_batch_size=1", RECORDER]
    finish(start(*sweep))
    assert finish(start(*sweep)).count("Already finished") == 2
    scores = [each["eval_return"] for each in stored(tmp_path / "outputs").values()]
    assert [event[3] for event in events() if event[0] == "COMPLETED"] == scores * 2
    assert events()[-1] == ["sweep end"] and list(tmp_path.glob("outputs/.sweeps/*/multirun.yaml"))
