"""The classes of rlframe.algos in a plain script: SB3's bits, and losses that a user can override."""

import pickle
from functools import reduce
from unittest.mock import Mock

import pytest
import stable_baselines3 as sb3
import torch as th
from small_models import CHOICES, OPTIONS, accelerate, assert_same, build, build_fast, cases, learn, outcome
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.save_util import load_from_zip_file
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from rlframe import RlframeError
from rlframe.algos import A2C, DQN, PPO, QRDQN, SAC, TD3, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from rlframe.algos.subclasses import rlframe_class

OTHERS = [
    *cases([CrossQ], defaults={}, sde={"use_sde": True, "ent_coef": 0.2, "policy_delay": 1}),
    *cases([MaskablePPO], defaults={"actions": CHOICES, "ent_coef": 0.1}),
    *cases([RecurrentPPO], lstm={"policy": "MlpLstmPolicy", "lstm_hidden_size": 4, "clip_range_vf": 0.1}),
    *cases([PPO], squashed={"use_sde": True, "squash_output": True, "ent_coef": 0.1}),
]
LOSSES = [
    *((algo, name) for algo in (SAC, TD3, TQC) for name in ("critic_loss", "actor_loss")),
    *((algo, "loss") for algo in (DQN, QRDQN, PPO, A2C)),
]


@pytest.mark.slow_after(15)
@pytest.mark.parametrize(("algo", "options"), [*OTHERS, *OPTIONS])
def test_weights_optimisers_logs_and_generators_end_as_sb3s_do_bit_for_bit(algo, options):
    ours, stock = (outcome(learn(build(algo, cls=cls, **options))) for cls in (algo, None))
    assert_same(ours, stock, tolerance=0)


@pytest.mark.parametrize(("algo", "name"), LOSSES)
@pytest.mark.parametrize("make", [build, pytest.param(build_fast, marks=pytest.mark.slow)])
def test_a_loss_is_a_scalar_of_a_batch_and_its_override_is_what_is_minimised(algo, name, make):
    def zero(self, batch):
        return 0 * getattr(algo, name)(self, batch)

    model = make(algo, cls=type("Mine", (algo,), {name: zero}))
    network = getattr(model, name.removesuffix("_loss"), None) if name != "loss" else model.policy
    trained = network.optimizer.param_groups[0]["params"]
    before = [each.clone() for each in trained]
    learn(model)
    assert model._n_updates and all(map(th.equal, trained, before))

    batch = model.replay_buffer.sample(8) if algo.off_policy else next(model.rollout_buffer.get(8))
    loss = getattr(algo, name)(model, batch)
    assert loss.shape == () and loss.requires_grad


def test_target_kl_stops_the_epochs_of_a_loss_that_is_written_from_scratch():
    class Reinforce(PPO):
        def loss(self, batch):
            _, log_prob, _ = self.policy.evaluate_actions(batch.observations, batch.actions)
            self.record_train("mine", 2.0)
            return -(batch.advantages * log_prob).mean()

    model = learn(build(PPO, cls=Reinforce, n_epochs=50, target_kl=1e-4), 24)
    logged = model.logger.name_to_value
    assert model._n_updates < 50 and logged["train/approx_kl"] > 0 and logged["train/mine"] == 2


def test_a_loss_that_is_no_scalar_is_named():
    model = build(DQN, cls=DQN)
    model.loss = lambda batch: model.q_net(batch.observations)
    with pytest.raises(RlframeError, match=r"DQN.loss must return a scalar.*shape \(16, 3\)"):
        learn(model)


@pytest.mark.parametrize("base", [SAC, sb3.SAC])
def test_a_subclass_that_leaves_the_update_alone_has_the_fast_engines_bits(base):
    class Counting(base):
        def _on_step(self):
            self.calls = getattr(self, "calls", 0) + 1

    model = build(SAC, cls=rlframe_class(Counting))
    accelerate(model)
    assert_same(outcome(learn(model)), outcome(learn(build_fast(SAC))), tolerance=0)
    assert model.calls == 18


class Stock(sb3.DQN):
    pass


def test_a_model_of_a_users_stock_subclass_pickles_and_saves_sb3s_attributes_only(tmp_path):
    ours, stock = build(DQN, cls=rlframe_class(Stock)), build(DQN, cls=Stock)
    accelerate(ours)
    for name, model in (("ours", ours), ("stock", stock)):
        learn(model).save(tmp_path / name)
    assert load_from_zip_file(tmp_path / "ours")[0].keys() == load_from_zip_file(tmp_path / "stock")[0].keys()
    assert type(pickle.loads(pickle.dumps(ours))) is type(ours)


def wrap(owner, name, change):
    """A patch of a class or a module, which passes the original's result through `change`."""

    def patch(monkeypatch):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs), *args))

    return patch


def shrink(parameters):
    for each in parameters:
        each.data *= 0.9


def after_each_step(monkeypatch):
    return register_optimizer_step_post_hook(
        lambda optimizer, *_: shrink(optimizer.param_groups[0]["params"])
    )


def after_each_layer(monkeypatch):
    return register_module_forward_hook(
        lambda layer, _, out: out * 0.9 if type(layer) is th.nn.Linear else None
    )


PATCHES = {
    "optimiser hook": (PPO, after_each_step),
    "module hook": (DQN, after_each_layer),
    "train": (SAC, wrap(sb3.SAC, "train", lambda _, model: shrink(model.actor.parameters()))),
    "on-policy train": (A2C, wrap(sb3.A2C, "train", lambda _, model: shrink(model.policy.parameters()))),
    "critic": (TD3, wrap(ContinuousCritic, "forward", lambda values, *_: tuple(2 * each for each in values))),
    "distribution": (TRPO, wrap(DiagGaussianDistribution, "sample", lambda actions, *_: actions / 2)),
    "predict": (DQN, wrap(sb3.DQN, "predict", lambda result, *_: (result[0] * 0, None))),
    "_sample_action": (TD3, wrap(sb3.TD3, "_sample_action", lambda both, *_: (both[0], -both[1]))),
    "step": (
        TQC,
        wrap(th.optim.Adam, "step", lambda _, optimizer: shrink(optimizer.param_groups[0]["params"])),
    ),
    "function": (TD3, wrap(sb3.td3.td3, "polyak_update", lambda *_: th.rand(1))),
}
SB3_TRAINS = ("train", "on-policy train", "function")


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_or_a_global_hook_in_mid_run_takes_effect_as_in_sb3(name, monkeypatch):
    (algo, patch), outcomes, reasons = PATCHES[name], [], []
    for cls in (None, algo):
        model = build(algo, cls=cls)
        if cls:
            accelerate(model).on_fallback = reasons.append
        learn(model, 24)
        with monkeypatch.context() as patching:
            hook = patch(patching)
            try:
                learn(model, 12)
            finally:
                if hook:
                    hook.remove()
        outcomes.append(outcome(model))
    assert_same(outcomes[1], outcomes[0])
    assert set(reasons) == (
        {"updates run in torch, since SB3's train is patched"} if name in SB3_TRAINS else set()
    )


@pytest.mark.parametrize(
    ("algo", "path"),
    [
        *((SAC, f"policy.{name}") for name in ("obs_to_tensor", "scale_action", "unscale_action")),
        *((SAC, name) for name in ("actor.optimizer.zero_grad", "_update_ent_coef", "record_train")),
        *((PPO, name) for name in ("policy.optimizer.zero_grad", "_squared_error", "_train_epochs")),
    ],
)
def test_a_method_that_is_patched_on_an_instance_is_called_as_often_as_in_torch(algo, path):
    counts = []
    for is_fast in (False, True):
        model = learn(build_fast(algo) if is_fast else build(algo, cls=algo), 24)
        if is_fast:
            model.fast_engine.on_fallback = lambda reason: None
        *owners, name = path.split(".")
        owner = reduce(getattr, owners, model)
        setattr(owner, name, patch := Mock(wraps=getattr(owner, name)))
        learn(model, 12)
        counts.append(patch.call_count)
    assert counts[0] == counts[1] > 0


def test_a_patched_train_that_would_skip_an_overridden_loss_is_refused(monkeypatch):
    wrap(sb3.DQN, "train", lambda *_: None)(monkeypatch)
    model = build(DQN, cls=type("Mine", (DQN,), {"loss": lambda self, batch: DQN.loss(self, batch)}))
    with pytest.raises(RlframeError, match="Mine overrides loss"):
        learn(model)
