"""A saved model of a user's class loads as the policy that was trained."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from cases import ALGORITHMS, DISCRETE, DQN, INTERRUPTIBLE, PPO, SAC, WALK
from comparing import differences, status

import rlframe

MINE, TARGET = "+callbacks.mine._target_=own_algorithms", "algo._target_=own_algorithms"


@pytest.mark.slow
def test_an_attribute_that_refers_to_the_model_is_loaded_with_its_state(train):
    run = train(*DQN, *DISCRETE, f"{TARGET}.Plans")
    model = rlframe.load(run, "final").model
    planner = model.planner
    assert planner.bias.tolist() == [0, 140, 0]
    assert planner.model is model and planner.network is model.q_net and planner.env is None
    best = rlframe.load(run, "best").model
    assert best.planner.bias[1] == best.num_timesteps // 3
    assert sb3.DQN.load(run / "final/model.zip").num_timesteps == 420


@pytest.mark.slow
def test_an_attribute_that_could_not_be_saved_is_refused_when_it_is_used(train):
    agent = rlframe.load(train(*DQN, *DISCRETE, f"{TARGET}.Plans", f"{MINE}.JoinsThePlanner"))
    with pytest.raises(rlframe.RlframeError, match=r"model\.planner could not be saved.*holds a callback"):
        agent.predict(agent.make_env().reset()[0])


@pytest.mark.slow
def test_a_patched_predict_is_loaded(train):
    model = rlframe.load(train(*SAC, *WALK, f"{MINE}.PatchesPredict"), "final").model
    observation = np.ones(model.observation_space.shape, np.float32)
    assert {model.predict(observation, deterministic=True)[0].any() for _ in range(2)} == {True, False}


@pytest.mark.slow
def test_a_patched_predict_that_could_not_be_saved_does_not_play_as_the_stock_one(train):
    agent = rlframe.load(train(*SAC, *WALK, f"{MINE}.Shields"))
    with pytest.raises(rlframe.RlframeError, match=r"model\.predict could not be saved.*in a subclass"):
        agent.predict(agent.make_env().reset()[0])


@pytest.mark.slow
def test_a_predict_that_the_class_patches_is_patched_again(train):
    agent = rlframe.load(train(*SAC, *WALK, f"{TARGET}.ShieldsItself"))
    assert not agent.predict(agent.make_env().reset()[0])[0].any()


@pytest.mark.slow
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


@pytest.mark.slow
def test_stock_sb3_loads_a_model_with_a_numpy_learning_rate(train):
    model = sb3.SAC.load(train(*SAC, *WALK, f"{TARGET}.NumpyRate") / "final/model.zip")
    assert 0 < model.critic.optimizer.param_groups[0]["lr"] < 1e-3


def assert_patched_once(run):
    """Compares the loaded model with `PatchesPolicy`'s formula on the network that stock SB3 loads."""
    stock, observations = sb3.PPO.load(run / "final/model.zip").policy, torch.linspace(-1, 1, 5)[:, None]
    observations = observations.expand(5, *stock.observation_space.shape)
    expected = (-stock.action_net(3 * stock.mlp_extractor.forward_actor(observations)) + 0.5 - 0.25) / 2
    loaded = rlframe.load(run, "final").model.policy
    assert torch.allclose(loaded._predict(observations, deterministic=True), expected)


def test_patches_and_hooks_on_the_policy_are_loaded(train):
    assert_patched_once(train(*PPO, *WALK, f"{MINE}.PatchesPolicy", "total_timesteps=48"))


@pytest.mark.slow
def test_a_run_that_goes_on_has_each_hook_once(train, interrupt):
    case = [*PPO, *WALK, INTERRUPTIBLE, f"{MINE}.PatchesPolicy"]
    interrupt(150, *case)
    resumed = train(*case)
    assert status(resumed)["exact"] and differences(resumed, train(*case, out="undisturbed")) == []
    assert_patched_once(resumed)
    for key in ("continue_from", "init_from"):
        assert_patched_once(train(*case, f"{key}={resumed}", "total_timesteps=480", out=key))


@pytest.mark.slow
def test_a_patch_of_the_policy_that_could_not_be_saved_is_refused(train):
    agent = rlframe.load(train(*DQN, *DISCRETE, f"{MINE}.HoldsThePolicy"))
    with pytest.raises(rlframe.RlframeError, match=r"policy\._predict .*holds a callback.*policy class"):
        agent.predict(agent.make_env().reset()[0])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["clamps", "clamps_in_place", "seldom_returns", "seldom_writes"])
def test_a_lost_hook_is_refused_even_if_it_seldom_matters(method, train):
    hook = [f"{MINE}.Hooks", f"+callbacks.mine.method={method}"]
    agent = rlframe.load(train(*DQN, *DISCRETE, *hook, "total_timesteps=60"))
    with pytest.raises(rlframe.RlframeError, match=rf"forward hook on policy\.q_net \(Hooks\.{method}\)"):
        agent.predict(agent.make_env().reset()[0])


@pytest.mark.slow
def test_a_lost_hook_that_only_observes_is_left_out_and_saving_leaves_no_trace(train):
    case = [*DQN, *DISCRETE, f"{MINE}.Hooks", "+callbacks.mine.method=logs"]
    agent = rlframe.load(train(*case), "final")
    agent.predict(agent.make_env().reset()[0])
    other = rlframe.load(train(*case, "callbacks.checkpoint.every=31", out="other"), "final")
    assert np.array_equal(*(each.model.policy.parameters_to_vector() for each in (agent, other)))


@pytest.mark.slow
def test_a_saved_hook_that_only_observes_may_fail_in_a_loaded_model(train, monkeypatch):
    monkeypatch.setenv("SERVICE", "")
    run = train(*DQN, *DISCRETE, f"{MINE}.LogsToAService", "total_timesteps=60")
    monkeypatch.delenv("SERVICE")
    agent = rlframe.load(run)
    agent.predict(agent.make_env().reset()[0])


@pytest.mark.slow
def test_what_the_policy_patches_itself_is_neither_doubled_nor_refused(train):
    run = train(*DQN, *DISCRETE, "algo.policy=own_algorithms.HooksItself", f"{MINE}.NegatesValues")
    agent, stock = rlframe.load(run, "final"), sb3.DQN.load(run / "final/model.zip")
    agent.predict(agent.make_env().reset()[0])
    stock.policy.set_training_mode(False)
    observations = torch.ones(1, *stock.observation_space.shape)
    assert torch.equal(agent.model.q_net(observations), -stock.q_net(observations))
    assert len(agent.model.q_net.q_net[0]._forward_pre_hooks) == 1


@pytest.mark.slow
def test_a_model_that_is_saved_during_a_collection_has_none_of_the_engines_methods(
    train, monkeypatch, tmp_path
):
    monkeypatch.setenv("SAVE_TO", str(file := tmp_path / "model.zip"))
    train(*PPO, *WALK, f"{MINE}.SavesWhileCollecting")
    assert not hasattr(sb3.PPO.load(file), "_linked_attributes")


@pytest.mark.slow
def test_a_model_whose_buffer_optimised_its_memory_is_loaded(train):
    assert rlframe.load(train(*ALGORITHMS["dqn-lean"]), "final").model.num_timesteps == 420
