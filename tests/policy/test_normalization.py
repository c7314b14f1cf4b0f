"""A policy is scored, exported and continued with the statistics that it was trained with, or refused."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import space_toys
from cases import NORMALIZED, PPO, SAC
from stable_baselines3 import A2C, DQN, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import rlframe
from rlframe.cli import eval as eval_verb
from rlframe.cli import export
from rlframe.config.schema import EnvSettings
from rlframe.errors import UsageError
from rlframe.policy.model_zip import find_statistics

FAR = ["env.id=space_toys.Far", "total_timesteps=96", "callbacks.eval.episodes=1"]
WRAPPED = "env.vec_wrappers=[stable_baselines3.common.vec_env.VecNormalize]"
SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0}


@pytest.fixture
def score(capsys):
    def score(*arguments):
        capsys.readouterr()
        eval_verb.main([*map(str, arguments), "--episodes", "2", "--json"])
        return json.loads(capsys.readouterr().out)["returns"]

    return score


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [[*PPO, WRAPPED], [*SAC, WRAPPED], [*PPO, "env.vec_wrappers=[space_toys.MyNormalize]"]]
)
def test_a_vecnormalize_among_the_wrappers_is_the_same_as_the_setting(case, train, score):
    wrapped, by_setting = train(*case, *FAR), train(*case[:-1], *FAR, NORMALIZED)
    assert score(wrapped) == pytest.approx(score(by_setting), abs=1e-5)
    observation = np.float32([120, 95])
    expected = pytest.approx(rlframe.load(by_setting).predict(observation)[0], abs=1e-5)
    agent = rlframe.load(wrapped)
    assert [agent.predict(observation)[0] for _ in range(2)] == [expected, expected]
    export.main([str(wrapped), "--out", "policy.onnx"])
    assert (
        onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": observation[None]})[0][0]
        == expected
    )


@pytest.mark.parametrize(
    "overrides",
    [
        [WRAPPED, NORMALIZED],
        [WRAPPED, "env.frame_stack=2"],
        ["env.wrappers=[gymnasium.wrappers.NormalizeObservation]"],
        ["env.id=space_toys.normalized"],
        ["env.id=space_toys.HoldsANormalized"],
        ["env.id=space_toys.HoldsANormalized", "env.kwargs.in_a_list=true"],
        ["env.id=space_toys.normalized", "env.kwargs.kind=reward"],
        [
            "env.id=CartPole-v1",
            "env.vector=true",
            "env.wrappers=[gymnasium.wrappers.vector.NormalizeObservation]",
        ],
        pytest.param(["env.id=space_toys.normalized_in_workers"], marks=pytest.mark.slow),
    ],
)
def test_statistics_that_could_not_be_saved_are_refused(overrides, train):
    with pytest.raises(UsageError, match=r"env\.normalize=true"):
        train(*PPO, *FAR, *overrides)
    assert not Path("outputs").exists()


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("algorithm", "env_id", "settings", "steps"),
    [
        (A2C, "space_toys.Far", {}, 20),
        (TD3, "space_toys.Far", {"kwargs": {"dtype": "float64"}}, 20),
        (TD3, "space_toys.Far", {"frame_stack": 2}, 22),
        (TD3, "space_toys.Far", {}, 20),
        (TD3, "Pendulum-v1", {}, 200),
        (TD3, "Pendulum-v1", {}, 230),
        (DQN, "CartPole-v1", {}, 100),
    ],
)
def test_a_zip_shows_whether_it_needs_statistics(algorithm, env_id, settings, steps):
    def save(name, wrapper):
        make = space_toys.Far if "." in env_id else lambda: gym.make(env_id)
        env = make_vec_env(make, env_kwargs=settings.get("kwargs"))
        env = VecFrameStack(env, 2) if "frame_stack" in settings else env
        off_policy = {} if algorithm is A2C else {"buffer_size": 9, "learning_starts": 999}
        algorithm("MlpPolicy", wrapper(env), **SMALL, **off_policy).learn(steps).save(name)
        return Path(name)

    env = EnvSettings(id=env_id, **settings)
    assert find_statistics(save("raw.zip", lambda env: env), env, "") is None
    with pytest.raises(UsageError, match="trained under VecNormalize"):
        find_statistics(save("normalized.zip", VecNormalize), env, "")
    rewards_only = save("rewards.zip", lambda env: VecNormalize(env, norm_obs=False))
    assert (
        find_statistics(rewards_only, env.model_copy(update={"normalize": True, "norm_obs": False}), "")
        is None
    )


def save_td3(name, env, steps, seed=0):
    options = SMALL | {"seed": seed, "buffer_size": 9, "learning_starts": 999}
    TD3("MlpPolicy", env, **options).learn(steps).save(name)
    return Path(name)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_normalised_angle_is_noticed_even_within_its_bounds(seed):
    env, steps = EnvSettings(id="Pendulum-v1"), 700 + 13 * seed
    assert find_statistics(save_td3("raw.zip", make_vec_env(env.id), steps, seed), env, "") is None
    with pytest.raises(UsageError, match="trained under VecNormalize"):
        find_statistics(save_td3("other.zip", VecNormalize(make_vec_env(env.id)), steps, seed), env, "")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_off_policy_model_takes_only_its_own_statistics(dtype):
    env = EnvSettings(id="space_toys.Far", kwargs={"dtype": dtype})
    normalized = VecNormalize(make_vec_env(space_toys.Far, env_kwargs=env.kwargs))
    own = save_td3("normalized.zip", normalized, 50)
    normalized.save("vec_normalize.pkl")
    assert find_statistics(own, env, "") == Path("vec_normalize.pkl")
    raw = save_td3("raw.zip", make_vec_env(space_toys.Far, env_kwargs=env.kwargs), 23)
    if dtype == "float64":  # which VecNormalize never gives
        assert find_statistics(raw, env, "") is None
    else:
        with pytest.raises(UsageError, match=r"(?s)another model's.*raw/vecnormalize.pkl"):
            find_statistics(raw, env, "")
        Path("raw").mkdir()
        moved = Path("vec_normalize.pkl").rename("raw/vecnormalize.pkl")
        assert find_statistics(raw, env, "") == moved


@pytest.mark.slow
def test_init_from_gives_the_weights_the_observations_that_they_know(train):
    env = VecNormalize(make_vec_env(space_toys.Far), clip_obs=5)
    A2C("MlpPolicy", env, **SMALL).learn(5).save("normalized.zip")
    A2C("MlpPolicy", space_toys.Far(), **SMALL).learn(5).save("raw.zip")

    def refused(says, *overrides):
        with pytest.raises(UsageError, match=says):
            train(*PPO, *FAR, *overrides)

    refused("no statistics beside it", "init_from=normalized.zip")
    refused("no statistics beside it", "init_from=normalized.zip", NORMALIZED)
    env.save("vecnormalize.pkl")
    refused(r"Set env\.normalize=true", "init_from=normalized.zip")
    refused(r"Set env\.clip_obs=5", "init_from=normalized.zip", NORMALIZED)
    refused(r"set env\.normalize=false", "init_from=raw.zip", NORMALIZED)
