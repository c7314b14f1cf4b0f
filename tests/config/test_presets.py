import json
import re
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import hydra
import pytest
import toys
from hydra.types import RunMode
from omegaconf import OmegaConf
from sweeping import planner_for, write

import rlframe
from rlframe.cli import app
from rlframe.cli import train as train_verb
from rlframe.config.compose import compose_job
from rlframe.config.hydra_internals import create_hydra
from rlframe.config.job import make_job
from rlframe.config.nested import flatten, select
from rlframe.config.presets import builtin_config_dir, find_presets, options, presets_of, with_current_preset
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import run_id

ALGOS = options("presets")
GAME = "ALE/Pong-v5"
BRIEFLY = ["callbacks=[]", "env.workers=0", "threads=1"]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("algo", ALGOS)
def test_every_preset_validates_and_each_value_reaches_the_config(algo):
    with hydra.initialize_config_module("rlframe.conf", version_base="1.3"):
        config = hydra.compose("config", [f"algo={algo}"])
    for name, preset in presets_of(algo).items():
        config.env.id = GAME if name == "atari" else name
        values = OmegaConf.to_container(with_current_preset(config), resolve=True)
        for key, value in flatten(preset).items():
            assert select(values, key, select(values["algo"], key)) == value, f"{name}: {key}"
        job = make_job(config)
        assert run_id(job.settings) == run_id(make_job(OmegaConf.create(values)).settings)
        assert job.notes == []
        assert job.settings.total_timesteps // job.settings.callbacks.eval.every in range(4, 101), name


def test_presets_name_the_current_version_of_an_env():
    for name in {name for algo in ALGOS for name in presets_of(algo)} - {"atari"}:
        spec = gym.spec(name)
        assert spec.version == max(
            other.version for other in gym.registry.values() if other.name == spec.name
        )


def test_every_env_option_has_a_preset():
    for option in options("env"):
        config = OmegaConf.load(builtin_config_dir() / "env" / f"{option}.yaml")
        assert config.defaults == ["base/common", "_self_"]
        assert find_presets("ppo", config.id), option


def test_an_env_option_brings_its_preset():
    settings = compose_job(["algo=dqn", "env=breakout"]).settings
    assert (settings.env.atari, settings.env.frame_stack, settings.buffer.size) == (True, 4, 100_000)


def test_the_docs_list_every_preset():
    page = (Path(__file__).parents[2] / "docs/presets.md").read_text()
    rows = dict(re.findall(r"^\| `([\w-]+)` \|[^|]*\| ([a-z][a-z0-9_ ]*) \|$", page, flags=re.MULTILINE))
    listed = {(algo, name) for name, algos in rows.items() for algo in algos.split()}
    assert listed == {(algo, name) for algo in ALGOS for name in presets_of(algo)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["algo=ppo", "env=hopper", "total_timesteps=128", "algo.rollout_size=64"],
        ["algo=dqn", "env=pong", "total_timesteps=40", "algo.learning_starts=32", "buffer.size=100"],
    ],
    ids=["mujoco", "atari"],
)
def test_a_preset_trains(overrides):
    status = json.loads((rlframe.train([*overrides, *BRIEFLY]) / "status.json").read_text())
    assert status["state"] == "finished"
    assert status["n_updates"] > 0


def test_a_users_presets_add_to_the_built_in_ones_and_win_over_them():
    write("conf/presets/sac.yaml", "Pendulum-v1: {gamma: 0.5, env: {n: 3}}\nmine.Maze: {learning_rate: 1e-2}")
    settings = compose_job([]).settings
    assert (settings.algo.gamma, settings.env.n, settings.algo.tau) == (0.5, 3, 0.02)
    assert settings.preset_files == ["built-in presets/sac.yaml", "your presets/sac.yaml"]
    assert compose_job(["env.id=mine.Maze"]).settings.algo.learning_rate == 1e-2
    assert compose_job(["algo.gamma=0.7"]).settings.algo.gamma == 0.7
    assert compose_job(["preset=none"]).settings.algo.gamma == 0.99


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("Pendulum-v1: {gama: 0.5}", "gama is not a setting of this algorithm. Did you mean gamma"),
        ("Pendulum-v1: {clip_range: 0.5}", "clip_range is not a setting"),
        ("Pendulum-v1: {env: {id: Hopper-v5}}", "env.id chooses the preset"),
        ("Pendulum-v1: {env.n: 3}", "as nested keys"),
        ("gamma: 0.5", "under its env id"),
    ],
)
def test_a_users_preset_that_would_be_ignored_is_refused(text, says):
    write("conf/presets/sac.yaml", text)
    with pytest.raises(rlframe.RlframeError, match=says):
        compose_job([])


def test_ppo_on_hopper_has_the_horizon_with_which_it_hops():
    settings = compose_job(["algo=ppo", "env=hopper"]).settings
    assert (settings.algo.gamma, settings.algo.gae_lambda, settings.env.n) == (0.99, 0.95, 8)


def test_a_run_that_was_stored_with_the_revised_presets_opens(tmp_path):
    settings = compose_job([]).settings
    stored = settings.to_dict() | {"preset": "revised"}
    del stored["preset_files"]
    write("config.yaml", OmegaConf.to_yaml(stored))
    assert run_id(RunFolder(tmp_path).read_settings()) == run_id(settings)


def test_a_variant_inherits_presets_whatever_its_name():
    write("conf/algo/mine.yaml", "defaults: [sac, _self_]\nname: other\ntau: 0.005\nextra: 1")
    for overrides in (["algo=mine"], ["algo.name=renamed", "algo.tau=0.005"]):
        algo = compose_job(overrides).settings.algo
        assert (algo.learning_rate, algo.replay_ratio, algo.tau) == (3e-3, 0.25, 0.005)
    write("conf/presets/other.yaml", "Pendulum-v1: {extra: 2, gamma: 0.5}")
    algo = compose_job(["algo=mine"]).settings.algo
    assert (algo.extra, algo.gamma, algo.learning_rate) == (2, 0.5, 3e-3)


def test_a_preset_sets_any_key_and_the_user_wins():
    preset = """
        Pendulum-v1:
          seed: 4
          gradient_steps: 2
          algo: {extra: 1}
          policy_kwargs: {net_arch: {pi: [1], qf: [2]}}
          env: {kwargs: {g: 3}}
          buffer: {size: 7}
          callbacks: {eval: {max_steps: 9}, early_stop: {patience: 1}, mine: {_target_: a.B, level: 1}}
    """
    write("conf/presets/sac.yaml", preset)
    write("conf/experiment/own.yaml", "seed: 0\nalgo: {replay_ratio: 1}\nenv: {kwargs: {h: 1}}")
    expected = {
        "": {"seed": 4, "algo.gradient_steps": 2, "callbacks.eval.max_steps": 9, "buffer.size": 7},
        "experiment=own": {"seed": 0, "algo.gradient_steps": None, "env.kwargs": {"g": 3, "h": 1}},
        "algo.extra=2 callbacks.mine.level=3": {"algo.extra": 2, "callbacks.mine.level": 3},
        "algo.policy_kwargs.net_arch=[3]": {"algo.policy_kwargs.net_arch": [3]},
        "algo.policy_kwargs.net_arch.pi=[3]": {"algo.policy_kwargs.net_arch": {"pi": [3], "qf": [2]}},
        "buffer=per_env callbacks=[]": {"buffer.size": 50_000, "callbacks.eval": None},
        "~env.kwargs.g": {"env.kwargs": {}, "callbacks.early_stop": None},
    }
    for overrides, values in expected.items():
        settings = compose_job(overrides.split()).settings.to_dict()
        assert {key: select(settings, key) for key in values} == values, overrides


def test_a_file_of_the_users_reads_the_preset_with_tuned():
    write(
        "conf/env/maze.yaml", "defaults: [base/common, _self_]\nid: a.Maze\nkwargs: {size: '${tuned:size,9}'}"
    )
    assert compose_job(["env=maze"]).settings.env.kwargs == {"size": 9}
    write("conf/presets/sac.yaml", "a.Maze: {size: 11}")
    assert compose_job(["env=maze"]).settings.env.kwargs == {"size": 11}


def test_the_preset_follows_an_env_id_that_only_the_job_can_resolve():
    job = compose_job(["env.id=${oc.env:TASK}", "+hydra.job.env_set.TASK=Hopper-v5"])
    assert job.settings.algo.batch_size == 128


def test_cfg_job_shows_the_presets_values(capsys):
    train_verb.main(["algo=ppo", "env.id=CartPole-v1", "--cfg", "job"])
    assert OmegaConf.to_container(OmegaConf.create(capsys.readouterr().out))["algo"]["gamma"] == 0.98


def test_each_job_of_a_sweep_gets_its_own_envs_preset():
    planner = planner_for()
    for overrides in (["env.id=Hopper-v5", "algo.batch_size=256"], ["env.id=a.B"], ["preset=none"], []):
        assert planner.run(overrides).job.settings == compose_job(overrides).settings


def test_the_best_trials_experiment_keeps_a_value_that_another_envs_preset_has():
    from rlframe.sweeps.optuna.study import experiment_text

    overrides = ["env.id=Hopper-v5", "algo.gamma=0.98"]
    write("conf/experiment/best.yaml", experiment_text(planner_for(), overrides, ""))
    assert compose_job(["experiment=best"]).settings == compose_job(overrides).settings


@pytest.mark.parametrize("defaults", ["config", "algo: sac, env: pendulum"])
def test_a_script_of_ones_own_has_the_same_precedence(defaults, monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(app, "run_job", lambda job, *rest: asked.append(job.settings))
    primary = (
        f"defaults: [{defaults}, _self_]\nhydra: {{searchpath: [pkg://rlframe.conf]}}\nalgo: {{tau: 0.005}}"
    )
    write("conf/main.yaml", primary)
    monkeypatch.setattr(sys, "argv", ["script.py", "algo.gamma=0.99", "hydra/job_logging=none"])

    @hydra.main(str(tmp_path / "conf"), "main", version_base="1.3")
    def main(config):
        assert config.algo.learning_rate == 3e-3
        rlframe.train(config)
        rlframe.train(config, env=toys.Walk)
        config.env.id, config.algo.batch_size = "Hopper-v5", 256
        rlframe.train(config)

    main()
    own = ["algo.gamma=0.99", "algo.tau=0.005"]
    changes = [[], ["env.id=toys.Walk"], ["env.id=Hopper-v5", "algo.batch_size=256"]]
    assert asked == [compose_job([*own, *each]).settings for each in changes]


def test_an_unchanged_copy_of_the_built_in_configs_keeps_the_presets(tmp_path):
    shutil.copytree(builtin_config_dir(), "copy")
    config = create_hydra(str(tmp_path / "copy")).compose_config("config", [], RunMode.RUN)
    assert config.algo.gamma == 0.98
