"""Scoring a model that has left its run, or that never had one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import toys
from cases import ALGORITHMS, NORMALIZED, PPO, WALK
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import rlframe
from rlframe.cli import eval as eval_verb
from rlframe.errors import UsageError
from rlframe.policy.foreign import ForeignPolicy

ZOO_CONFIG = """!!python/object/apply:collections.OrderedDict
- - [frame_stack, 2]
  - [n_envs, 2]
  - [normalize, true]
  - [policy, MlpPolicy]
"""


@pytest.fixture
def score(capsys):
    def score(*arguments):
        capsys.readouterr()
        eval_verb.main([*map(str, arguments), "--episodes", "2", "--json"])
        return json.loads(capsys.readouterr().out)

    return score


@pytest.mark.slow
def test_a_copy_of_best_needs_nothing_else(train, score, tmp_path):
    run, observation = train(*ALGORITHMS["ppo"]), np.float32([0.3, -2])
    expected, action = score(run)["returns"], rlframe.load(run).predict(observation)[0]
    shutil.copytree(run / "best", "shipped")
    shutil.rmtree(tmp_path / "outputs")
    Path("config.yaml").write_text("of: another program")
    assert score("shipped")["returns"] == score("shipped/model.zip")["returns"] == expected
    assert rlframe.load("shipped").predict(observation)[0] == action


def test_a_bare_zip_scores_as_its_run_does_given_the_env(train, score):
    env = ["env.id=Pendulum-v1", "env.kwargs.max_episode_steps=9"]
    run = train(*PPO, *env, NORMALIZED)
    shutil.copy(run / "best/model.zip", "agent.zip")
    with pytest.raises(UsageError, match=r"Add env\.id"):
        score("agent.zip")
    with pytest.raises(UsageError, match=r"observations are Box.*\n.*env\.frame_stack"):
        score("agent.zip", *env, "env.frame_stack=2", "--vecnormalize", run / "best/vecnormalize.pkl")
    with pytest.raises(UsageError, match="Add --vecnormalize FILE"):
        score("agent", "--env", "Pendulum-v1")
    expected = score(run)["returns"]
    assert score("agent.zip", *env, "--vecnormalize", run / "best/vecnormalize.pkl")["returns"] == expected


def test_a_zoo_folder_is_normalised_and_then_stacked_as_in_the_zoo(score):
    normalized = VecNormalize(make_vec_env(toys.Walk, 2))
    model = A2C("MlpPolicy", VecFrameStack(normalized, 2), seed=0, learning_rate=lambda left: 0.1).learn(60)
    (inner := Path("a2c/Walk-v0_1/Walk-v0")).mkdir(parents=True)
    model.save(f"{inner}.zip")
    normalized.save(inner / "vecnormalize.pkl")
    (inner / "config.yml").write_text(ZOO_CONFIG)
    result = score(inner.parent, *WALK)

    env = VecNormalize.load(inner / "vecnormalize.pkl", make_vec_env(toys.Walk))
    env.training, env = False, VecFrameStack(env, 2)
    env.seed(result["first_seed"])
    observation, info = env.reset(), {}
    while "episode" not in info:
        observation, _, _, (info,) = env.step(model.predict(observation, deterministic=True)[0])
    assert (result["algo"], result["returns"][0]) == ("a2c", pytest.approx(info["episode"]["r"], abs=1e-4))


@pytest.mark.slow
def test_every_algorithm_is_told_from_its_zip(train, score):
    for name in (
        "sac",
        "td3",
        "dqn",
        "qrdqn",
        "rainbow",
        "tqc",
        "crossq",
        "ppo",
        "trpo",
        "recurrent_ppo",
        "maskable_ppo",
        "ars",
    ):
        run = train(*ALGORITHMS[name], "total_timesteps=3")
        assert ForeignPolicy(run / "final/model.zip", None).algo == name


def test_statistics_beside_a_model_that_never_had_any_are_another_models(score):
    VecNormalize(make_vec_env(toys.Walk)).save("vec_normalize.pkl")
    A2C("MlpPolicy", toys.Walk()).learn(5).save("raw.zip")
    assert score("raw.zip", *WALK)["statistics"] is None
