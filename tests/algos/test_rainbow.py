"""Rainbow against a plain implementation of the papers, one transition at a time."""

import itertools
import math

import numpy as np
import pytest
import torch as th
from cases import DISCRETE, RAINBOW
from gymnasium import spaces
from small_models import CHOICES, VECTOR, Toy, Unflushed, accelerate, assert_same, learn, outcome
from stable_baselines3.common.vec_env import DummyVecEnv

import rlframe
from rlframe.algos import DQN, Rainbow
from rlframe.algos.masks import start_using_masks
from rlframe.algos.off_policy import onto_atoms
from rlframe.algos.rainbow_policy import NoisyLinear
from rlframe.algos.replay import as_tensors, batch_at
from rlframe.algos.subclasses import rlframe_class
from rlframe.buffers.priorities import Priorities
from rlframe.errors import UsageError
from rlframe.runs.folder import RunFolder

SWITCHES = ("double", "dueling", "noisy", "categorical")
ATOMS = np.linspace(-2, 4, 7)


def small(observations=VECTOR, policy="MlpPolicy", masked=True, **options):
    env = DummyVecEnv([lambda: Toy(observations, CHOICES)] * 2)
    network = {"net_arch": [8, 6], "n_atoms": 7, "v_min": -2, "v_max": 4}
    defaults = {"learning_starts": 18, "batch_size": 16, "buffer_size": 200, "learning_rate": 1e-3}
    defaults |= {"train_freq": 3, "gradient_steps": 3, "target_update_interval": 6, "policy_kwargs": network}
    model = Rainbow(policy, env, seed=3, device="cpu", **defaults | options)
    model.set_logger(Unflushed(None, []))
    model._priorities = Priorities(model.replay_buffer, 0.5, 0.4, 1.0)
    if masked:
        start_using_masks(model)
    return model


def plain_outputs(parameters, x, switches):
    def linear(name, x):
        weight, bias = parameters[f"{name}.weight"], parameters[f"{name}.bias"]
        if switches["noisy"]:
            noise = th.randn(1, sum(weight.shape))[0]
            into, out = (noise.sign() * noise.abs().sqrt()).split([weight.shape[1], weight.shape[0]])
            weight = weight + parameters[f"{name}.weight_std"] * th.outer(out, into)
            bias = bias + parameters[f"{name}.bias_std"] * out
        return x @ weight.T + bias

    x = linear("trunk.0", x).relu()
    advantages = linear("advantage.2", linear("advantage.0", x).relu()).reshape(len(x), 3, -1)
    if not switches["dueling"]:
        return advantages
    return linear("value.2", linear("value.0", x).relu())[:, None] + advantages - advantages.mean(1)[:, None]


def plain_label(probabilities, returns):
    label = np.zeros(len(ATOMS))
    for probability, value in zip(probabilities, returns, strict=True):
        place = (min(max(value, ATOMS[0]), ATOMS[-1]) - ATOMS[0]) / (ATOMS[1] - ATOMS[0])
        low, high = math.floor(place), math.ceil(place)
        label[low] += probability * (high - place + (low == high))
        label[high] += probability * (place - low)
    return th.tensor(label, dtype=th.float32)


def plain_losses_and_errors(model, batch, switches):
    online, target = (dict(each.named_parameters()) for each in (model.q_net, model.q_net_target))
    following = judged = plain_outputs(target, batch.next_observations, switches).detach()
    if switches["double"]:
        judged = plain_outputs(online, batch.next_observations, switches).detach()
    for row, outputs in enumerate(plain_outputs(online, batch.observations, switches)):
        values = judged[row].softmax(1).numpy() @ ATOMS if switches["categorical"] else judged[row, :, 0]
        best = max(
            (action for action in range(3) if batch.next_action_masks[row, action]), key=values.__getitem__
        )
        reward, discount = batch.rewards[row].item(), 0 if batch.dones[row] else batch.discounts[row].item()
        taken = outputs[batch.actions[row].item()]
        if switches["categorical"]:
            label = plain_label(following[row, best].softmax(0).tolist(), reward + discount * ATOMS)
            yield (loss := -(label * taken.softmax(0).log()).sum()), loss.item()
        else:
            error = abs(taken[0] - reward - discount * following[row, best, 0])
            yield error**2 / 2 if error < 1 else error - 0.5, error.item()


@pytest.mark.parametrize("values", [*itertools.product([True, False], repeat=4)], ids=str)
def test_the_loss_its_gradient_and_the_priorities_follow_the_papers(values):
    switches = dict(zip(SWITCHES, values, strict=True))
    model = learn(small(learning_starts=999, **switches))
    for parameter in model.policy.parameters():
        parameter.data.add_(0.3 * th.randn_like(parameter))
    weights = np.random.random((36, 1)).astype(np.float32)
    batch = as_tensors(batch_at(model.replay_buffer, np.arange(36), None, weights), "cpu")
    model._begin_training()
    th.manual_seed(0)
    found = model.loss(batch)
    th.manual_seed(0)
    losses, errors = zip(*plain_losses_and_errors(model, batch, switches), strict=True)
    expected = sum(weight * loss for weight, loss in zip(batch.weights[:, 0], losses, strict=True)) / 36
    th.testing.assert_close(found, expected)
    gradients = [th.autograd.grad(each, list(model.q_net.parameters())) for each in (found, expected)]
    th.testing.assert_close(*gradients)
    np.testing.assert_allclose(model._take_errors(36), errors, atol=1e-5)


def test_labels_keep_the_mass_that_lands_on_an_atom_or_beyond():
    atoms = th.linspace(-10, 10, 51)
    labels = onto_atoms(th.rand(3, 51).softmax(1), th.stack([atoms, atoms + 99, atoms * 0]), atoms)
    th.testing.assert_close(labels.sum(1), th.ones(3))


def test_each_env_acts_with_its_own_noise_of_the_kind_that_updates_use():
    layer, inputs = NoisyLinear(4, 3, 0.5), th.randn(1, 4)
    assert layer.weight_std.unique().tolist() == layer.bias_std.unique().tolist() == [0.25]
    outputs = []
    for noise in ("per_batch", "per_row"):
        th.manual_seed(0)
        outputs.append(layer(inputs, noise))
    th.testing.assert_close(*outputs)
    model, same = small(), np.zeros((200, 5), np.float32)
    assert len(set(model.predict(same)[0])) > 1
    assert len(set(model.predict(same, deterministic=True)[0])) == 1


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("off", [(), ("masked",), ("noisy", "double"), ("categorical", "dueling")], ids=str)
def test_both_engines_learn_the_same_and_nothing_falls_back(off):
    outcomes = []
    for is_fast in (False, True):
        model = small(**dict.fromkeys(off, False))
        if is_fast:
            accelerate(model)
        outcomes.append(outcome(learn(model, 30)) | {"priorities": model._priorities._tree.leaves})
    assert model.fast_engine.describe() == (["updates", "actions"], [])
    assert_same(outcomes[1], outcomes[0])


def test_images_go_from_the_convolutions_straight_into_the_streams():
    images = spaces.Box(0, 255, (1, 44, 44), np.uint8)
    model = learn(small(images, "CnnPolicy", policy_kwargs={}, batch_size=2, gradient_steps=1), 24)
    assert model._n_updates and model.q_net.value[0].weight.shape == (512, 64 * 2 * 2)


def test_a_subclass_of_dqn_does_not_become_rainbow():
    assert not issubclass(rlframe_class(type("Mine", (DQN,), {})), Rainbow)


@pytest.mark.slow
def test_the_switches_reach_the_saved_model(train):
    brief = [*RAINBOW, *DISCRETE, "total_timesteps=90"]
    whole = train(*brief)
    plain = train(*brief, *(f"algo.{each}=false" for each in SWITCHES), "buffer.prioritized=false")
    for run, is_on in ((whole, True), (plain, False)):
        model = rlframe.load(run, "final").model
        assert RunFolder(run).read_settings().buffer.prioritized is is_on
        assert [getattr(model, each) for each in SWITCHES] == [is_on] * 4
        assert (model.exploration_rate == 0) is is_on
    with pytest.raises(UsageError, match=r"Set algo\.policy_kwargs\.v_max=10\.0"):
        train(*brief, f"init_from={whole}/final/model.zip", "algo.policy_kwargs.v_max=20")


@pytest.mark.parametrize(
    ("override", "says"),
    [
        ("algo.policy_kwargs.v_min=10", "v_min below v_max"),
        ("algo.noisy=maybe", "noisy must be true or false"),
        ("algo.policy_kwargs.noisy=false", "Take it out of policy_kwargs"),
    ],
)
def test_bad_settings_are_refused(override, says, train):
    with pytest.raises(UsageError, match=says):
        train(*RAINBOW, *DISCRETE, override)
