import inspect
from functools import cache

import hydra
import pytest
from sweeping import write

from rlframe import RlframeError
from rlframe.config.compose import compose_job
from rlframe.config.presets import options
from rlframe.config.schema import Settings
from rlframe.config.targets import locate
from rlframe.runs.identity import new_path, run_id


def settings(*overrides):
    return compose_job(overrides).settings


@cache
def identity(*overrides):
    return run_id(settings(*overrides))


@pytest.mark.parametrize("algo", options("algo"))
def test_an_algo_config_has_every_argument_at_sb3s_default(algo):
    with hydra.initialize_config_module("rlframe.conf", version_base="1.3"):
        config = hydra.compose("config", [f"algo={algo}", "preset=none"]).algo
    parameters = inspect.signature(locate(config._target_, "algo")).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    ours = {"policy", "env", "seed", "device", "verbose", "tensorboard_log", "_init_setup_model"}

    assert defaults.keys() - ours - set(config) == set()
    for name in defaults.keys() - ours - {"policy_kwargs", "action_noise"}:
        assert config[name] in (None, defaults[name]), name
    if "replay_ratio" in config:
        assert config.train_every == defaults["train_freq"]
        assert config.replay_ratio == defaults["gradient_steps"] / defaults["train_freq"]
    if "rollout_size" in config:
        assert config.rollout_size == defaults["n_steps"]


@pytest.mark.parametrize("choice", [f"{g}={o}" for g in ("buffer", "experiment") for o in options(g)])
def test_every_option_composes_and_survives_storing(choice):
    composed = settings(choice)
    assert Settings.from_dict(composed.to_dict()).to_dict() == composed.to_dict()


def test_precedence_is_defaults_preset_experiment_command_line():
    write("conf/experiment/mine.yaml", "# @package _global_\nalgo: {gamma: 0.5, tau: 0.5}")
    algo = settings("experiment=mine", "algo.tau=0.25").algo
    assert (algo.batch_size, algo.learning_rate, algo.gamma, algo.tau) == (256, 3e-3, 0.5, 0.25)


@pytest.mark.parametrize("override", ["env.id=Ant-v5", "preset=none"])
def test_a_preset_follows_the_env_id(override):
    algo = settings(override).algo
    assert (algo.learning_rate, algo.replay_ratio, algo.policy_kwargs.net_arch) == (3e-4, 1, None)


def test_known_identities():
    """A change here orphans users' runs. A new key needs `Role.ADDED_LATER` instead."""
    assert identity("preset=none") == "e428f74ee3a2"
    assert (
        identity("preset=none", "algo=ppo", "env=cartpole", "env.n=20", "env.normalize=true")
        == "bdf7aec099a1"
    )
    assert (
        identity("preset=none", "algo=dqn", "buffer=memory", "name=x", "env.kwargs.g=9.0") == "ee1f78163246"
    )


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("total_timesteps=1e5", "total_timesteps=100_000"),
        ("total_timesteps='1e5'", "total_timesteps=100000"),
        ("env.kwargs.g=10", "+env.kwargs.g=10.0"),
        ("buffer=memory buffer.limit=8GiB", "buffer=memory buffer.limit=8G"),
        ("buffer=memory buffer.limit=8GB", "buffer=memory buffer.limit=8e9"),
        ("algo.learning_rate=lin_3e-4", "algo.learning_rate={schedule:linear,start:0.0003}"),
        ("algo.buffer_size=5000", "buffer.size=5e3"),
        ("algo.action_noise.type=normal", "algo.action_noise.sigma=0.1"),
        ("algo=ppo buffer=fraction", "algo=ppo"),
        ("algo.gamma=0.98 env.clip_obs=5", ""),
        ("output_dir=x device=cpu threads=2 env.workers=1 restart=true log_every=5 callbacks=[]", ""),
        ("callbacks.eval.every=7 callbacks.checkpoint.keep=all env.eval_kwargs.g=1", ""),
    ],
)
def test_the_same_run(one, other):
    assert identity(*one.split()) == identity(*other.split())


@pytest.mark.parametrize(
    "override",
    [
        "seed=1",
        "name=again",
        "env.n=2",
        "engine=sb3",
        "total_timesteps=20001",
        "buffer.size=999",
        "env.kwargs.g=null",
        "algo.policy_kwargs.net_arch=[]",
        "+callbacks.mine._target_=toy_learners.ShrinkGamma",
    ],
)
def test_another_run(override):
    assert identity(override) != identity()


@pytest.mark.parametrize("name", ["../../up", "café (v2)", "a=b; $(rm x)", "1.10", "x" * 300])
def test_a_name_stays_text(name, tmp_path):
    job = compose_job([f"name={name}", "env.id=ALE/Pong-v5"])
    assert job.settings.name == name
    assert new_path(job, 1).parent == tmp_path / "outputs/ALE_Pong-v5/sac"
    assert new_path(job, 1).name.replace("-", "").replace("_", "").replace(".", "").isalnum()
    assert len(new_path(job, 1).name) < 100


def test_settings_that_do_not_apply_get_one_note():
    assert compose_job(["algo=ppo"]).notes == []
    (note,) = compose_job(["algo=ppo", "buffer=per_env", "buffer.size=10"]).notes
    assert "no replay buffer" in note


def test_sb3s_own_pacing_replaces_a_presets():
    algo = settings("algo.gradient_steps=3").algo
    assert (algo.gradient_steps, algo.replay_ratio) == (3, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("header", ["# @package _global_\n", "# Mine\n# @package _global_\n", ""])
def test_an_experiment_reads_the_same_however_it_was_saved(header, encoding):
    text = f"{header}defaults:\n  - override /algo: td3\nalgo:\n  gamma: 0.5  # café\n  tau: 0.5\n"
    write("conf/experiment/windows.yaml", text, newline="\r\n", encoding=encoding)
    algo = settings("experiment=windows", "algo.tau=0.25").algo
    assert (algo.name, algo.gamma, algo.tau) == ("td3", 0.5, 0.25)


@pytest.mark.parametrize(
    ("path", "text", "override", "message"),
    [
        (
            "conf/experiment/mine.yaml",
            "# @package _global_\nsed: 1",
            "experiment=mine",
            "sed is not a setting",
        ),
        ("conf/experiment/mine.yaml", "a: [1", "experiment=mine", "not valid YAML"),
        ("conf/algo/ppo.yaml", "gamma: 0.5", "algo=ppo", "name of a built-in config"),
        ("conf/config.yaml", "algo: {gamma: 0.5}", "algo=ppo", "use --config-name"),
        ("conf/callbacks/mine.yaml", "_target_: a.B", "callbacks=[mine]", "sits under a name"),
    ],
)
def test_a_users_bad_file_is_explained(path, text, override, message):
    write(path, text)
    with pytest.raises(RlframeError, match=message):
        settings(override)


def test_the_command_line_wins_over_an_experiments_env_and_pace():
    text = "defaults: [override /algo: ppo]\nenv: {id: Hopper-v5, n: 3}\nalgo: {%s: 48}"
    write("conf/experiment/ours.yaml", text % "rollout_size")
    write("conf/experiment/theirs.yaml", text % "n_steps")
    assert settings("experiment=ours").env.id == "Hopper-v5"
    chosen = settings("experiment=ours", "env=cartpole", "algo.n_steps=16")
    assert (chosen.env.id, chosen.env.n, chosen.algo.gamma) == ("CartPole-v1", 3, 0.98)
    assert (chosen.algo.n_steps, chosen.algo.rollout_size) == (16, None)
    algo = settings("experiment=theirs", "algo.rollout_size=96").algo
    assert (algo.n_steps, algo.rollout_size) == (None, 96)


@pytest.mark.parametrize(
    ("idle", "switch"),
    [
        ("env.norm_obs=true", "env.normalize=true"),
        ("algo.sde_sample_freq=4", "algo.use_sde=true"),
        ("callbacks.best_model.window=20", "callbacks.best_model.source=train"),
        ("callbacks.early_stop.min_delta=1", "callbacks.early_stop.patience=2"),
    ],
)
def test_a_setting_that_waits_for_another_gets_a_note(idle, switch):
    usual = ["callbacks=[eval,best_model,early_stop]", "callbacks.early_stop.reward_threshold=0"]
    (note,) = compose_job([*usual, idle]).notes
    assert note.startswith(f"{idle.partition('=')[0]} has no effect without {switch.partition('=')[0]}")
    assert compose_job([*usual, idle, switch]).notes == compose_job(usual).notes == []


def test_composing_leaves_the_callers_hydra_alone():
    with hydra.initialize_config_module("rlframe.conf", version_base="1.3"):
        assert settings("seed=3").seed == 3
        assert hydra.compose("config", ["seed=4"]).seed == 4
