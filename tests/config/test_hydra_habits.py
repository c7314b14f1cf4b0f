"""Configs that are parts of a larger Hydra project. Nothing here trains."""

import sys
from pathlib import Path
from types import SimpleNamespace

import hydra
import pytest
from hydra.types import RunMode
from omegaconf import OmegaConf
from sweeping import write

import rlframe
from rlframe.cli import app
from rlframe.config.compose import compose_job
from rlframe.config.hydra_internals import create_hydra
from rlframe.config.python_objects import id_for_env
from rlframe.runs.identity import run_id


@pytest.fixture
def asked(monkeypatch):
    """The settings of each run that `rlframe.train` would have trained."""
    asked = []

    def run_job(job, *rest):
        asked.append(job.settings)
        return SimpleNamespace(eval_return=0)

    monkeypatch.setattr(app, "run_job", run_job)
    return asked


def test_a_part_of_a_config_reads_the_config_around_it(asked):
    project = OmegaConf.create({"seed": 3, "layers": [5], "rl": {"algo": "ppo", "name": "s${seed}"}})
    rlframe.train(project.rl)
    rlframe.train({"algo.policy_kwargs.net_arch": project.layers})
    assert asked[0].name == "s3" and asked[1].to_dict()["algo"]["policy_kwargs"]["net_arch"] == [5]


def test_a_whole_config_inside_another_keeps_its_preset(asked):
    whole = create_hydra().compose_config("config", ["algo=ppo", "env=cartpole"], RunMode.RUN)
    whole = {key: value for key, value in OmegaConf.to_container(whole).items() if key != "hydra"}
    rlframe.train(OmegaConf.create({"trial": 3, "rl": whole | {"seed": "${trial}"}}).rl)
    assert run_id(*asked) == run_id(compose_job(["algo=ppo", "env=cartpole", "seed=3"]).settings)


def test_a_script_that_changes_directory_finds_its_runs(asked, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["script.py", "hydra.job.chdir=true", "hydra/job_logging=none"])
    hydra.main("pkg://rlframe.conf", "config", version_base="1.3")(rlframe.train)()
    assert Path(asked[0].output_dir) == tmp_path / "outputs"


def test_an_experiment_chooses_among_the_users_own_groups():
    write("conf/mine.yaml", "defaults: [{net: small}, config, _self_]")
    write("conf/net/small.yaml", "width: 4")
    write("conf/net/big.yaml", "width: 6")
    write("conf/experiment/wide.yaml", "defaults: [{override /net: big}]")
    for typed, width in ([], 6), (["net=small"], 4):
        assert (
            create_hydra().compose_config("mine", ["experiment=wide", *typed], RunMode.RUN).net.width == width
        )


def test_envs_that_differ_in_which_value_they_share_are_two_envs():
    def factory(start, goal, respawn):
        return lambda places=(start, goal, respawn): places

    start, goal = [0, 0], [5, 5]
    assert id_for_env(factory(start, goal, start)) != id_for_env(factory(start, goal, goal))
