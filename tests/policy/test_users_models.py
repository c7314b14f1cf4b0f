"""A saved model of a user's class loads as the policy that was trained."""

import numpy as np
import pytest
import stable_baselines3 as sb3
from cases import DISCRETE, DQN, SAC, WALK

import rlframe

MINE, TARGET = "+callbacks.mine._target_=own_algorithms", "algo._target_=own_algorithms"

pytestmark = pytest.mark.slow


def test_an_attribute_that_refers_to_the_model_is_loaded_with_its_state(train):
    run = train(*DQN, *DISCRETE, f"{TARGET}.Plans")
    model = rlframe.load(run, "final").model
    planner = model.planner
    assert planner.bias.tolist() == [0, 140, 0]
    assert planner.model is model and planner.network is model.q_net and planner.env is None
    best = rlframe.load(run, "best").model
    assert best.planner.bias[1] == best.num_timesteps // 3
    assert sb3.DQN.load(run / "final/model.zip").num_timesteps == 420


def test_an_attribute_that_could_not_be_saved_is_refused_when_it_is_used(train):
    agent = rlframe.load(train(*DQN, *DISCRETE, f"{TARGET}.Plans", f"{MINE}.JoinsThePlanner"))
    with pytest.raises(rlframe.RlframeError, match=r"model\.planner could not be saved.*holds a callback"):
        agent.predict(agent.make_env().reset()[0])


def test_a_patched_predict_is_loaded(train):
    model = rlframe.load(train(*SAC, *WALK, f"{MINE}.PatchesPredict"), "final").model
    observation = np.ones(model.observation_space.shape, np.float32)
    assert {model.predict(observation, deterministic=True)[0].any() for _ in range(2)} == {True, False}


def test_a_patched_predict_that_could_not_be_saved_does_not_play_as_the_stock_one(train):
    agent = rlframe.load(train(*SAC, *WALK, f"{MINE}.Shields"))
    with pytest.raises(rlframe.RlframeError, match=r"model\.predict could not be saved.*in a subclass"):
        agent.predict(agent.make_env().reset()[0])


def test_a_predict_that_the_class_patches_is_patched_again(train):
    agent = rlframe.load(train(*SAC, *WALK, f"{TARGET}.ShieldsItself"))
    assert not agent.predict(agent.make_env().reset()[0])[0].any()


@pytest.mark.parametrize(
    "buffer",
    [
        [*WALK, "buffer._target_=own_algorithms.AttachableBuffer", "buffer.kwargs.alpha=2"],
        ["env.id=toys:GoalWalk-v0", "buffer.her=true", "buffer.kwargs.n_sampled_goal=2"],
    ],
)
def test_setting_up_a_loaded_model_finds_its_own_kind_of_buffer(buffer, train):
    model = rlframe.load(train(*SAC, *buffer, f"{TARGET}.UsesItsBuffer")).model
    assert model.found == 2 and model.replay_buffer.buffer_size == 1


def test_stock_sb3_loads_a_model_with_a_numpy_learning_rate(train):
    model = sb3.SAC.load(train(*SAC, *WALK, f"{TARGET}.NumpyRate") / "final/model.zip")
    assert 0 < model.critic.optimizer.param_groups[0]["lr"] < 1e-3
