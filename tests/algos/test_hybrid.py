"""Dict and Tuple actions for PPO and A2C. The env itself fails on an action that is not of its space."""

import numpy as np
import onnxruntime
import pytest
import torch
from cases import GEARS, PPO, SAC
from comparing import status
from hybrid_toys import Gears
from scipy.special import log_softmax
from scipy.stats import norm

import rlframe
from rlframe import RlframeError
from rlframe.algos.hybrid_policy import HybridPolicy
from rlframe.cli import export
from rlframe.envs.hybrid import HybridActions, flat_space

BRIEF = "total_timesteps=96"


def test_the_distribution_is_the_product_of_its_parts():
    """The Dict's order is that of its keyword arguments: gear, force and grid."""
    env = Gears()
    torch.manual_seed(0)
    policy = HybridPolicy(env.observation_space, flat_space(env.action_space), lambda _: 0.0, net_arch=[])
    observations = torch.tensor([[0.5, -1.0]]).repeat(20_000, 1)
    with torch.no_grad():
        policy.action_net.weight.normal_()
        policy.log_std.copy_(torch.tensor([-1.0, 0.5]))
        actions, _, log_prob = policy(observations)
        _, again, entropy = policy.evaluate_actions(observations, actions)
        outputs = policy.action_net(observations)[0].numpy()
    gear, mean, *grid = np.split(outputs, np.cumsum([3, 2, 2, 3, 4]))
    gaussian, actions = norm(mean, np.exp([-1.0, 0.5])), actions.numpy()
    expected, expected_entropy = gaussian.logpdf(actions[:, 1:3]).sum(1), gaussian.entropy().sum()
    for column, logits in zip((0, 3, 4, 5, 6), map(log_softmax, [gear, *grid]), strict=True):
        chosen = actions[:, column].astype(int)
        expected += logits[chosen]
        expected_entropy -= np.exp(logits) @ logits
        np.testing.assert_allclose(np.bincount(chosen) / len(chosen), np.exp(logits), atol=0.02)

    np.testing.assert_allclose(actions[:, 1:3].std(0), gaussian.std(), rtol=0.03)
    np.testing.assert_allclose([log_prob, again], [expected] * 2, rtol=1e-4)
    np.testing.assert_allclose(entropy, expected_entropy, rtol=1e-5)


def test_a_flat_row_becomes_the_envs_action():
    (action,) = HybridActions(Gears().action_space).as_list(np.array([[0, -0.5, 7, 1, 2, 3, 0]], np.float32))
    expected = {"gear": -1, "force": [125, 200], "grid": [[1, 3], [3, 5]]}
    assert {key: value.tolist() for key, value in action.items()} == expected


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("kind", "overrides", "outputs"),
    [
        ("dict", PPO, ["gear", "force", "grid"]),
        ("tuple", ["algo=a2c", "env.frame_stack=2"], ["0", "1_0", "1_1"]),
        ("choices", [*PPO, "env.workers=2"], ["gear", "grid"]),
    ],
)
def test_a_run_compiles_loads_and_exports(train, kind, overrides, outputs):
    run = train(*overrides, GEARS, f"env.kwargs.kind={kind}", BRIEF)
    agent = rlframe.load(run)
    env = agent.make_env()
    env.step(agent.predict(env.reset()[0])[0])
    export.main([str(run), "--out", "policy.onnx"])  # which compares the file with the agent

    assert status(run)["engine_fallbacks"] == {}
    names = [each.name for each in onnxruntime.InferenceSession("policy.onnx").get_outputs()]
    assert names[: len(outputs)] == [f"action_{name}" for name in outputs]


@pytest.mark.slow
def test_both_engines_learn_the_same(train):
    runs = [train(*PPO, GEARS, BRIEF, f"engine={engine}") for engine in ("fast", "sb3")]
    fast, plain = (rlframe.load(run, "final").model.policy.state_dict() for run in runs)
    torch.testing.assert_close(fast, plain, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_a_vector_env_gets_a_batch_of_each_part_and_other_bounds_are_refused(train):
    run = train(*PPO, "env.id=hybrid_toys.vector", BRIEF)
    train(*PPO, GEARS, BRIEF, f"init_from={run}")
    with pytest.raises(RlframeError, match="the model's actions are Dict"):
        train(*PPO, GEARS, "env.kwargs.top=300", f"init_from={run}")


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        (SAC, "Try algo=ppo or algo=a2c"),
        ([*PPO, "env.kwargs.kind=text"], "only Discrete, MultiDiscrete and Box"),
        (["algo=trpo"], "Try algo=ppo or algo=a2c"),
        ([*PPO, "algo.use_sde=true"], "Set it to false"),
        ([*PPO, "env.kwargs.top=inf"], "finite bounds"),
    ],
)
def test_what_is_not_supported_is_refused(train, overrides, says):
    with pytest.raises(RlframeError, match=says):
        train(*overrides, GEARS)
