"""Compiled results and gradients against torch's: for each operation, and for random networks and losses."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from compiling import assert_like_torch, compiled
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import distributions as D
from torch import nn, optim
from torch.nn import functional as F

from rlframe.engine import cache, steps
from rlframe.engine.context import unless

ACTIVATIONS = [
    *(nn.ReLU, nn.Tanh, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.LeakyReLU, nn.Sigmoid, nn.Softplus, nn.SELU),
    *(nn.CELU, nn.PReLU, nn.ReLU6, nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, nn.LogSigmoid, nn.Softsign),
    lambda: nn.GELU("tanh"),
    lambda: nn.ReLU(inplace=True),
    lambda: nn.ELU(inplace=True),
]


def written_in_part(x, y):
    z = x.clone()
    z[:, 1] = y[:, 0] * 2
    z[1:, 2:4] *= y[1:, :2].detach()
    return z


def index(x):
    return (x.detach().abs() * 7).long() % x.shape[1]


OPERATIONS = {
    "arithmetic": lambda x, y: (
        (x - 2 * y) / (y.abs() + 1) + torch.addcmul(x, x, y, value=3) - (1 - x).square()
    ),
    "powers": lambda x, y: x.abs() ** 1.7 + (y * y + 1).rsqrt() + 2**x + x**3 + (y * y + 1) ** -2,
    "logs": lambda x, y: (x * x + 0.1).log() + y.abs().log1p() + x.expm1() + y.erf() + x.sin() * y.cos(),
    "clamps": lambda x, y: x.clamp(-0.5, 0.3) + torch.minimum(x, y) + x.clamp(min=y) + torch.lerp(x, y, 0.3),
    "rounding": lambda x, y: (3 * x).floor() + (3 * y).round() * x.sign() + y.ceil() + x % 1,
    "masks": lambda x, y: torch.where((x > 0) & ~(y >= 1), x, y).masked_fill(x < -1, 3.0) + (x > y).float(),
    "sums": lambda x, y: x.sum(0) + y.mean(1, keepdim=True) + x.var(0) + y.std() + x.norm(dim=1)[:, None],
    "maxima": lambda x, y: (
        x.max(1).values + y.amin(1) + x.max() + y.min(1).indices + x.argmax() + x.logsumexp(1)
    ),
    "softmax": lambda x, y: x.softmax(1) * y.log_softmax(1) + x.softmax(0),
    "views": lambda x, y: (x.T[1:, ::2] + 1).flatten().unsqueeze(0).expand(3, -1) * y.reshape(-1)[2],
    "joins": lambda x, y: torch.stack([x, y], 1).flatten(1) + torch.cat([y, x], -1) + x.repeat(1, 2),
    "splits": lambda x, y: x.chunk(2, 1)[0] * y.split(3, 1)[1] + x.unbind(1)[4][:, None],
    "written in part": written_in_part,
    "gather": lambda x, y: x.gather(1, index(y)[:, :2]) + x.gather(0, index(y)[:1]).sum(),
    "scatter": lambda x, y: x.scatter_add(1, index(y), y) + x.scatter(1, index(y)[:, :1], y[:, :1]),
    "one-hot": lambda x, y: x * F.one_hot(index(y)[:, 0], 6),
    "embedding": lambda x, y: F.embedding(index(y), x, padding_idx=2),
    "sort": lambda x, y: x.sort().values * y + y.sort(descending=True).indices,
    "products": lambda x, y: x @ y.T @ x + (x.T @ y)[0] + (x @ y[0])[:, None] + x[0] @ y[1],
    "batched products": lambda x, y: torch.einsum("bi,bj,bk->bik", x, y, x) @ y[:, :, None],
    "losses": lambda x, y: (
        F.smooth_l1_loss(x, y, beta=0.5) + F.huber_loss(x, y, reduction="none") + F.mse_loss(x, y)
    ),
    "entropies": lambda x, y: (
        F.binary_cross_entropy_with_logits(x, y.sigmoid()) + F.cross_entropy(x, y.softmax(1))
    ),
    "norms": lambda x, y: (
        F.layer_norm(x, [6]) + F.rms_norm(y, [6]) + F.normalize(x) + F.cosine_similarity(x, y)[0]
    ),
    "float64 and bytes": lambda x, y: (
        (x.double() * y.double()).sum(1).float() + (y * y * 9).to(torch.uint8)[:, 0]
    ),
    "normal": lambda x, y: (d := D.Normal(x, y.exp())).log_prob(d.rsample() + d.sample()) + d.entropy(),
    "categorical": lambda x, y: (d := D.Categorical(logits=x)).log_prob(d.sample()) + d.entropy(),
    "divergence": lambda x, y: D.kl_divergence(D.Categorical(logits=x), D.Categorical(logits=y)),
    "beta": lambda x, y: (d := D.Beta(x.exp() + 1, y.exp() + 1)).log_prob(d.sample()),
    "draws": lambda x, y: (
        x * torch.rand_like(x) + torch.randn(6) + F.dropout(y, 0.3) + torch.randint(5, (6,))
    ),
    "draws across": lambda x, y: F.dropout(x.T, 0.3) + torch.randn_like(y.T) + F.rrelu(x, training=True).T,
    "in torch": lambda x, y: (
        x.cumsum(1) + x[torch.arange(len(x)), index(y)[:, 0]][:, None] + y.flip(0).atan()
    ),
    "second derivatives": lambda x, y: (
        torch.autograd.grad((x @ y.T).tanh().sum(), x, create_graph=True)[0] ** 2
    ),
}


def with_gradients(function):
    def step(_, x, y):
        x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
        out = function(x, y)
        weights = torch.linspace(-1, 2, out.numel()).view(out.shape)
        gradients = torch.autograd.grad((out * weights).sum(), (x, y), materialize_grads=True)
        return {"out": out, "x": gradients[0], "y": gradients[1]}

    return step


@pytest.mark.parametrize("rows", [7, pytest.param(37, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_and_its_gradient(name, rows):
    torch.manual_seed(rows)
    assert_like_torch(with_gradients(OPERATIONS[name]), None, torch.randn(rows, 6), torch.randn(rows, 6))


@pytest.mark.parametrize("make", ACTIVATIONS)
def test_an_activation_is_compiled_whole(make):
    torch.manual_seed(0)
    layer, x = make(), 4 * torch.randn(20, 6)
    function = assert_like_torch(with_gradients(lambda x, y: layer(x * y)), None, x, torch.ones(6))
    assert function.preview(x, torch.ones(6)) == (None, [])


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid"])
def test_elementary_functions_are_within_a_few_units_in_the_last_place(name):
    sizes = torch.logspace(-30, 38, 5_000)
    x = torch.cat(
        [sizes, -sizes, torch.linspace(-80, 88, 5_000), torch.tensor([0, math.inf, -math.inf, math.nan])]
    )
    found = compiled(lambda x: {0: getattr(x, name)()})(x)[0]
    np.testing.assert_allclose(found, getattr(x.double(), name)().float(), rtol=5e-7, atol=2e-38)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Ensemble(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.randn(3, 1, outputs))

    def forward(self, x):
        return torch.baddbmm(self.bias, x.expand(3, -1, -1), self.weight).tanh().mean(0)


BLOCKS = [
    lambda size, activation: activation(),
    lambda size, activation: nn.Sequential(nn.LayerNorm(size), activation()),
    lambda size, activation: nn.Sequential(nn.RMSNorm(size), activation()),
    lambda size, activation: nn.Sequential(nn.BatchNorm1d(size), activation()),
    lambda size, activation: nn.BatchNorm1d(size).eval(),
    lambda size, activation: Residual(nn.Linear(size, size, bias=False), activation()),
    lambda size, activation: Ensemble(size, size),
]
LOSSES = [
    F.mse_loss,
    F.smooth_l1_loss,
    lambda out, target: -(out.log_softmax(1) * target.softmax(1)).sum(1).mean(),
    lambda out, target: -D.Normal(out, out.sigmoid() + 0.1).log_prob(target).mean(),
    lambda out, target: (
        (out.gather(1, target.argmax(1, keepdim=True)) - target.amax(1, keepdim=True)).square().sum()
    ),
]


@st.composite
def problems(draw):
    sizes = draw(st.lists(st.integers(3, 20) | st.integers(3, 150), min_size=2, max_size=4))
    torch.manual_seed(draw(st.integers(0, 999)))
    network = nn.Sequential()
    for inputs, outputs in pairwise(sizes):
        block = draw(st.sampled_from(BLOCKS))(outputs, draw(st.sampled_from(ACTIVATIONS)))
        network.extend([nn.Linear(inputs, outputs), block])
    batch, outputs = draw(st.integers(4, 20) | st.integers(4, 200)), draw(st.integers(1, 9))
    network.append(nn.Linear(sizes[-1], outputs))
    return network, draw(st.sampled_from(LOSSES)), torch.randn(batch, sizes[0]), torch.randn(batch, outputs)


def check_problem(problem):
    network, loss_of, inputs, targets = problem

    def step(network, inputs, targets):
        loss = loss_of(network(inputs), targets)
        gradients = torch.autograd.grad(loss, list(network.parameters()))
        return {"loss": loss, "gradients": torch.cat([each.flatten() for each in gradients])}

    assert_like_torch(step, network, inputs, targets, tolerance=5e-4)


@settings(max_examples=20)
@given(problems())
def test_random_networks_and_losses_match_autograd(problem):
    check_problem(problem)


@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "tile"), [(16, (4, 24)), (8, (2, 12)), (4, (4, 24))])
def test_each_width_of_vector_matches_autograd(lanes, tile, monkeypatch):
    """LLVM splits or widens vectors that the processor lacks, so one machine can test all three."""
    for name, value in zip(("LANES", "_TILE_VECTORS", "_TILE_SUMS"), (lanes, *tile), strict=True):
        monkeypatch.setattr(steps, name, value)
    settings(max_examples=60 if lanes == cache.LANES else 15)(given(problems())(check_problem))()


def learner(make_optimizer):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 40), nn.Tanh(), nn.Linear(40, 1))
    network.optimizer = make_optimizer(list(network.parameters()))
    return network


def train_step(network, inputs):
    loss = network(inputs).square().mean()
    network.optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), 0.5)
    network.optimizer.step()
    return {"loss": loss}


OPTIMIZERS = {
    "Adam": optim.Adam,
    "Adam's options": lambda p: optim.Adam(p, 1e-2, (0.5, 0.9), 1e-3, 0.1, amsgrad=True, maximize=True),
    "AdamW in groups": lambda p: optim.AdamW(
        [{"params": p[:2], "weight_decay": 0.5}, {"params": p[2:], "lr": 0.1}]
    ),
    "RMSprop": lambda p: optim.RMSprop(p, 1e-3, weight_decay=0.1),
    "RMSprop as in TensorFlow": RMSpropTFLike,
    "RMSprop with momentum": lambda p: optim.RMSprop(p, 1e-3, momentum=0.9),
    "SGD": lambda p: optim.SGD(p, 0.1, momentum=0.9),
    "NAdam": optim.NAdam,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimisers_follow_a_changing_rate(name):
    def anneal(network, n):
        network.optimizer.param_groups[0]["lr"] *= 0.8

    assert_like_torch(train_step, learner(OPTIMIZERS[name]), torch.randn(9, 5), calls=4, between=anneal)


@pytest.mark.parametrize("name", ["Adam", "SGD"])
def test_a_step_can_be_skipped_on_a_tensors_value(name):
    def step(network, inputs):
        skips = torch.rand(()) < 0.5
        unless(skips, lambda: train_step(network, inputs))
        return {"skips": skips}

    assert_like_torch(step, learner(OPTIMIZERS[name]), torch.randn(9, 5), calls=6)


def test_gradients_that_are_not_cleared_add_up_over_calls():
    def step(network, inputs):
        network(inputs).square().mean().backward()
        if network.count % 3 == 2:
            network.optimizer.step()
            network.zero_grad()
        return {}

    network, inputs = learner(lambda p: optim.SGD(p, 0.1)), torch.randn(9, 5)
    assert_like_torch(step, network, inputs, calls=7, between=lambda own, n: setattr(own, "count", n))


def test_stored_tensors_that_depend_on_each_other_get_their_old_values():
    def step(network):
        first, second = network[0].bias.data, network[2].weight.data[0]
        old = first.clone()
        first.copy_(second.flip(0) + first.sum())
        second.copy_(old)
        network[0].weight.data[:5].copy_(network[0].weight.data[:5].T.clone())
        return {"old": old}

    assert_like_torch(step, learner(optim.Adam), calls=2)


def test_large_dropout_masks_are_fair_independent_and_seeded():
    function, draws = compiled(lambda x: {0: F.dropout(x, 0.25)}), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append(function(torch.ones(256, 200))[0])
    assert np.array_equal(draws[0], draws[1])
    assert np.unique(draws[0]).tolist() == pytest.approx([0, 4 / 3])
    assert (draws[0] == 0).mean() == pytest.approx(0.25, abs=0.01)
    for other in (draws[2], np.roll(draws[0], 1, 0), np.roll(draws[0], 1, 1)):
        assert abs(np.corrcoef(draws[0].ravel(), other.ravel())[0, 1]) < 0.02


def test_an_index_out_of_range_and_an_invalid_distribution_are_errors():
    pick = compiled(lambda x, at: {0: x.gather(1, at)})
    pick(torch.ones(1, 3), torch.tensor([[2]]))
    with pytest.raises(ValueError, match=r"index at test_arithmetic.py:\d+ is out of range"):
        pick(torch.ones(1, 3), torch.tensor([[3]]))
    draw = compiled(lambda x: {0: D.Normal(x, 1.0).sample()})
    draw(torch.ones(3))
    with pytest.raises(ValueError, match="got NaN"):
        draw(torch.full((3,), math.nan))
