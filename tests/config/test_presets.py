import json
import re
import shutil
from pathlib import Path

import gymnasium as gym
import hydra
import pytest
from omegaconf import OmegaConf
from sweeping import write

import rlframe
from rlframe.config.compose import compose_job
from rlframe.config.job import make_job
from rlframe.config.nested import flatten, select
from rlframe.config.presets import builtin_config_dir, find_preset, options, presets_of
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
        values = OmegaConf.to_container(config, resolve=True)
        for key, value in flatten(preset).items():
            assert select(values, key, select(values["algo"], key)) == value, f"{name}: {key}"
        job = make_job(config)
        assert job.settings == make_job(OmegaConf.create(values)).settings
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
        assert find_preset("ppo", config.id), option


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
    for slow_path in ([], ["name=${algo.name}"]):  # with any other interpolation, OmegaConf resolves them all
        settings = compose_job(slow_path).settings
        assert (settings.algo.gamma, settings.env.n, settings.algo.tau) == (0.5, 3, 0.02)
    assert compose_job(["env.id=mine.Maze"]).settings.algo.learning_rate == 1e-2
    assert compose_job(["algo.gamma=0.7"]).settings.algo.gamma == 0.7
    assert compose_job(["preset=none"]).settings.algo.gamma == 0.99


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("Pendulum-v1: {gama: 0.5}", "cannot set gama. Did you mean gamma"),
        ("Pendulum-v1: {clip_range: 0.5}", "cannot set clip_range"),
        ("Pendulum-v1: {env: {kwargs: {g: 3}}}", "cannot set env.kwargs.g"),
        ("Pendulum-v1: {env.n: 3}", "as nested keys"),
        ("gamma: 0.5", "under its env id"),
    ],
)
def test_a_users_preset_that_would_be_ignored_is_refused(text, says):
    write("conf/presets/sac.yaml", text)
    with pytest.raises(rlframe.RlframeError, match=says):
        compose_job([])


def test_a_revised_preset_takes_the_place_of_the_released_one_only_when_asked(capsys):
    hopper = ["algo=ppo", "env=hopper"]
    released, revised = (compose_job([*hopper, f"preset={each}"]).settings for each in ("auto", "revised"))
    assert (released.algo.gamma, revised.algo.gamma, revised.env.n) == (0.999, 0.99, 8)
    unrevised = [run_id(compose_job(["algo=sac", f"preset={each}"]).settings) for each in ("auto", "revised")]
    assert unrevised[0] == unrevised[1]
    rlframe.train([*hopper, *BRIEFLY, "total_timesteps=32", "algo.rollout_size=32"])
    assert "preset=revised has learned" in capsys.readouterr().out
    shutil.copytree(builtin_config_dir() / "presets", "conf/presets")
    assert compose_job([*hopper, "preset=revised"]).settings.algo.gamma == 0.99
