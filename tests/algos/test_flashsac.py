"""FlashSAC against a second implementation of its specification, which shares no code with it."""

import math
from collections import Counter

import numpy as np
import pytest
import torch as th
from cases import OFF, WALK
from compiling import count_traces
from gymnasium import spaces
from small_models import GOALS, MIXED, assert_same, build, build_fast, learn, outcome
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.utils import LinearSchedule

import rlframe
from rlframe.algos import FlashSAC, OffPolicy
from rlframe.algos.flashsac_policy import FlashSACPolicy
from rlframe.algos.off_policy import onto_atoms
from rlframe.algos.subclasses import rlframe_class
from rlframe.errors import UsageError

SMALL = {"net_arch": {"pi": [6], "qf": [8, 8]}}
RUN = ["algo=flashsac", *OFF, *WALK, "engine=sb3", "total_timesteps=90"]


def small(**options):
    return build(FlashSAC, cls=FlashSAC, **SMALL | options)


class Reference:
    """Float64 arithmetic on a dict of tensors, which has the names of the model's `state_dict`."""

    def __init__(self, model):
        self.w = {name: each.double() for name, each in model.policy.state_dict().items()}
        self.w["log_alpha"] = th.tensor([math.log(0.01)], dtype=th.float64)
        self.adam = {
            name: th.optim.Adam([self.w[key].requires_grad_() for key in self.learned(name)], lr=1e-3)
            for name in ("actor.", "critic.", "log_alpha")
        }
        self.z = [-5 + 0.1 * j for j in range(101)]

    def learned(self, prefix):
        return [key for key in self.w if key.startswith(prefix) and key.endswith(("weight", "bias", "alpha"))]

    def bn(self, name, x, in_batch_mode):
        w = self.w
        mean, var = w[f"{name}.running_mean"], w[f"{name}.running_var"]
        if in_batch_mode:
            w[f"{name}.running_mean"] = 0.99 * mean + 0.01 * x.detach().mean(0)
            w[f"{name}.running_var"] = 0.99 * var + 0.01 * x.detach().var(0, correction=1)
            mean, var = x.mean(0), x.var(0, correction=0)
        return (x - mean) / (var + 1e-5).sqrt() * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def trunk(self, name, x, mode, blocks):
        x = self.linear(f"{name}.embed", self.bn(f"{name}.input_norm", x, mode))
        for block in (f"{name}.blocks.{i}" for i in range(blocks)):
            h = self.bn(f"{block}.up_norm", self.linear(f"{block}.up", x), mode).relu()
            x = x + self.bn(f"{block}.down_norm", self.linear(f"{block}.down", h), mode).relu()
        return x / ((x**2).mean(1, keepdim=True) + 1e-6).sqrt() * self.w[f"{name}.output_norm.weight"]

    def sample(self, s, mode, rows):
        h = self.trunk("actor.trunk", s, mode, 1)[:rows]
        mu, sigma = self.linear("actor.mu", h), (-4 + 6 * self.linear("actor.log_std", h).tanh()).exp()
        u = mu + sigma * th.randn(mu.shape)
        return u.tanh(), (th.distributions.Normal(mu, sigma).log_prob(u) + 2 * u.cosh().log()).sum(1)

    def critics(self, name, s, a, mode):
        x = th.cat([s, a], 1)
        logits = [
            self.linear(f"{name}.heads.{i}", self.trunk(f"{name}.trunks.{i}", x, mode, 2)) for i in (0, 1)
        ]
        p = th.stack(logits).softmax(2)
        return p, p @ th.tensor(self.z, dtype=th.float64)

    def step(self, prefix, loss):
        self.adam[prefix].zero_grad()
        loss.backward()
        self.adam[prefix].step()
        for key in (key for key in self.learned(prefix) if key.endswith("weight")):
            weight, bias = self.w[key].data, self.w.get(key.replace("weight", "bias"), th.zeros(1)).data
            if weight.ndim == 2:
                weight /= weight.norm(dim=1, keepdim=True)
            else:
                factor = (len(weight) / ((weight**2).sum() + (bias**2).sum() + 1e-8)).sqrt()
                weight *= factor
                bias *= factor

    def label(self, p, reward, discount, bonus):
        m = np.zeros(101)
        for p_j, z_j in zip(p.tolist(), self.z, strict=True):
            place = (min(5, max(-5, reward + discount * (z_j + bonus))) + 5) / 0.1
            below = min(int(place), 99)
            m[below : below + 2] += p_j * (below + 1 - place), p_j * (place - below)
        return m

    def update(self, k, batch, scale):
        s, a, s2, done, r = (each.double() for each in batch[:5])
        n, both = len(s), th.cat([s, s2])
        if k % 2 == 0:
            actions, log_pi = self.sample(both, True, n)
            q = self.critics("critic", s, actions, False)[1]
            self.step("actor.", (self.w["log_alpha"].exp().detach() * log_pi - th.minimum(*q)).mean())
            wanted = 0.5 * a.shape[1] * math.log(2 * math.pi * math.e * 0.15**2)
            self.step("log_alpha", self.w["log_alpha"].exp() * (-log_pi.mean().detach() - wanted))
        with th.no_grad():
            a2, log_pi = self.sample(s2, False, n)
            p, q = (each[:, n:] for each in self.critics("critic_target", both, th.cat([a, a2]), True))
            bonus = -self.w["log_alpha"].exp() * log_pi
            rows = zip(range(n), (r[:, 0] / scale).tolist(), done[:, 0].tolist(), bonus.tolist(), strict=True)
            m = [self.label(p[q[:, i].argmin(), i], r_i, 0.99 * (1 - d), b) for i, r_i, d, b in rows]
        p = self.critics("critic", both, th.cat([a, a2]), True)[0][:, :n]
        self.step("critic.", loss := -(th.tensor(np.array(m)) * p.log()).sum(2).mean())
        for key in self.learned("critic."):
            self.w[key.replace("critic", "critic_target")].lerp_(self.w[key].data, 0.01)
        return loss.item()


def test_updates_follow_the_specification():
    model = small(tau=0.01)
    model.reward_scale.divisor.fill_(0.5)
    reference = Reference(model)
    for k in range(5):
        ends = (th.rand(16, 1) < 0.3).float()
        rewards = 2 * th.randn(16, 1)  # some targets are clipped
        batch = ReplayBufferSamples(th.randn(16, 5), th.rand(16, 3), 1 + th.randn(16, 5), ends, rewards)
        model.replay_buffer.sample = lambda *args, batch=batch, **kwargs: batch
        with th.random.fork_rng():
            loss = reference.update(k, batch, 0.5)
        model.train(1)
        assert model.logger.name_to_value["train/critic_loss"] == pytest.approx(loss, rel=1e-5)
    for name, ours in (model.policy.state_dict() | {"log_alpha": model.log_ent_coef.data}).items():
        np.testing.assert_allclose(ours, reference.w[name].data, rtol=0, atol=2e-5, err_msg=name)


def test_labels_keep_the_mass_that_lands_on_an_atom_or_beyond_the_range():
    model = small()
    values = th.stack([model.critic.atoms, model.critic.atoms + 20, th.zeros(101)])
    labels = onto_atoms(th.full((3, 101), 1 / 101), values, model.critic.atoms)
    np.testing.assert_allclose(labels.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose([labels[1, 100], labels[2, 50]], 1, atol=1e-5)


def test_the_published_size_has_the_published_number_of_parameters():
    boxes = spaces.Box(-1, 1, (17,)), spaces.Box(-1, 1, (6,))
    policy = FlashSACPolicy(*boxes, lambda _: 1e-3, {"pi": [128, 128], "qf": [256, 256]})
    counts = [sum(each.numel() for each in net.parameters()) for net in (policy.actor, policy.critic)]
    assert counts == [268_590, 2_171_686]
    np.testing.assert_allclose(policy.critic_target.trunks[1].blocks[0].up.weight.data.norm(dim=1), 1, 1e-5)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "options",
    [
        {"net_arch": [8], "final_learning_rate": 1e-4},
        {"n_steps": 3, "n_envs": 1, "ent_coef": 0.05, "policy_delay": 3, "n_critics": 3, "n_atoms": 11},
        {"observations": MIXED, "actor_keys": ["z", "a"]},
    ],
)
def test_the_fast_engine_learns_the_same(options):
    options = SMALL | options | {"optimizer_kwargs": {"eps": 1e-4}}
    assert_same(outcome(learn(build_fast(FlashSAC, **options))), outcome(learn(small(**options))), 1e-3)


class Penalised(FlashSAC):
    def actor_loss(self, batch):
        return super().actor_loss(batch) + self.actor(batch.observations).square().mean()

    def critic_loss(self, batch):
        return self.critic_losses(batch).square().mean()


@pytest.mark.slow
def test_overridden_losses_compile_and_both_loops_collect_the_same(monkeypatch):
    traces = count_traces(monkeypatch)
    own_loop = outcome(learn(build_fast(FlashSAC, Penalised, net_arch=[8]), 60))
    assert len(traces) <= 4
    sb3s_loop = outcome(learn(build_fast(FlashSAC, Penalised, net_arch=[8]), 60, callback=lambda *_: True))
    assert_same(own_loop, sb3s_loop, tolerance=0)


def returns_in(rewards, ends):
    running, returns = 0, []
    for reward, end in zip(rewards.astype(float), ends.astype(float), strict=True):
        returns.append(running := 0.99 * (1 - end) * running + reward)
    return np.array(returns)


@pytest.mark.parametrize("outlier", [0, 1e4])
def test_rewards_are_scaled_by_the_returns_in_the_order_of_collection(outlier):
    model = small(n_envs=3, learning_starts=999)
    model.after_loading_transitions(np.array([outlier]), np.array([True]))
    buffer = learn(model, 90).replay_buffer
    returns = np.append(returns_in(buffer.rewards[:30], buffer.dones[:30]), outlier)
    expected = outlier / 5 if outlier else math.sqrt(returns.var() + 1e-8)
    assert buffer.timeouts.any()
    assert model.reward_scale.divisor.item() == pytest.approx(expected, rel=1e-6)


def test_each_env_holds_its_own_noise_for_the_same_number_of_steps():
    model = learn(small(net_arch=[2], max_noise_steps=3, learning_starts=999), 2)
    model._last_obs = np.zeros((2, 5), np.float32)
    actions = np.array([model._sample_action(0, None, 2)[1] for _ in range(700)])
    changes = (actions[1:] != actions[:-1]).any(axis=2)
    lengths = Counter(np.diff(np.flatnonzero(changes[:, 0])).tolist())

    assert (changes[:, 0] == changes[:, 1]).all() and (actions[:, 0] != actions[:, 1]).any(axis=1).all()
    shares = {length: count / lengths.total() for length, count in lengths.items()}
    assert shares == pytest.approx({1: 36 / 49, 2: 9 / 49, 3: 4 / 49}, abs=0.05)
    assert (model.predict(model._last_obs)[0] != model.predict(model._last_obs)[0]).any()


def test_the_delayed_optimisers_get_half_way_down_the_cosine():
    model = small(learning_rate=3e-4, final_learning_rate=1.5e-4, learning_starts=0)
    model.num_timesteps = model._total_timesteps = 100
    model._update_learning_rate(optimizers := model._scheduled_optimizers())
    assert [each.param_groups[0]["lr"] for each in optimizers] == pytest.approx([2.25e-4, 1.5e-4, 2.25e-4])


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"normalize": True}, "env.norm_reward=false"),
        ({"observations": GOALS, "replay_buffer_class": HerReplayBuffer}, "buffer.her=false"),
        ({"learning_rate": LinearSchedule(1, 0, 1), "final_learning_rate": 0}, "both change the rate"),
        ({"net_arch": [8, 4]}, "same width"),
        ({"net_arch": []}, "one or more"),
        ({"layer_norm": True}, "use algo=sac"),
    ],
)
def test_conflicts_are_refused(options, says):
    with pytest.raises(UsageError, match=says):
        small(**options)


def test_other_subclasses_of_off_policy_do_not_become_flashsac():
    assert not issubclass(rlframe_class(type("Mine", (OffPolicy,), {})), FlashSAC)


@pytest.mark.slow
def test_the_reward_scale_goes_with_weights_and_takes_in_a_prefill(train):
    def count(run):
        return rlframe.load(run, "final").model.reward_scale.statistics[0]

    first = train(*RUN)
    assert count(train(*RUN, f"init_from={first}/final/model.zip")) == 180
    assert count(train(*RUN, f"buffer.prefill={first}", "env.n=2")) == 180
    assert count(train(*RUN, f"continue_from={first}", "total_timesteps=120", "env.n=2")) == 120
    assert count(train(*RUN, f"continue_from={first}", "total_timesteps=120", "algo.tau=0.5")) == 120


@pytest.mark.slow
def test_the_number_of_updates_does_not_depend_on_the_number_of_envs(train):
    runs = [train(*RUN, "algo.learning_starts=48", "algo.replay_ratio=0.5", f"env.n={n}") for n in (1, 6)]
    for model in (rlframe.load(run, "final").model for run in runs):
        steps = [next(iter(net.optimizer.state.values()))["step"] for net in (model.critic, model.actor)]
        assert steps == [21, 11]
