"""Holds the fast engine to stock SB3."""

import copy
import hashlib
import inspect
import io
import pickle
import subprocess
import sys
import threading
from operator import attrgetter
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from sb3_contrib.tqc import policies as tqc_policies
from small_models import (
    ALGORITHMS,
    OPTIONS,
    accelerate,
    assert_same,
    build,
    build_fast,
    learn,
    leaves,
    outcome,
)
from stable_baselines3.common import policies
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.sac.policies import Actor as SacActor
from torch import nn

from rlframe.algos import A2C, DQN, PPO, QRDQN, SAC, TD3, TQC, TRPO
from rlframe.algos.fast import why_not_fast

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.slow_after(9)
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize(("algo", "options"), OPTIONS)
def test_learning_matches_sb3(algo, options):
    """Adam's first moments are sums of the gradients, so this compares those too."""
    expected = outcome(learn(build(algo, **options)))
    assert expected["/n_updates"] >= 2
    assert_same(outcome(learn(build_fast(algo, **options))), expected)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_gradients_match_sb3(algo):
    gradients = []
    for make in (build, build_fast):
        model = learn(make(algo))
        # SB3 adds the actor loss's gradients to the critics' after their step.
        network = getattr(model, "actor", model.policy)
        gradients.append(leaves({n: p.grad for n, p in network.named_parameters() if p.grad is not None}))
    assert gradients[0]
    assert_same(gradients[1], gradients[0])


def test_sac_log_std_outside_its_bounds_gets_no_gradient():
    outcomes = []
    for make in (build, build_fast):
        model = make(SAC, learning_starts=30)
        with th.no_grad():
            model.actor.log_std.bias[0] = 9
            model.actor.mu.bias[0] = 1e3  # tanh is then exactly 1 in both engines
        outcomes.append(outcome(learn(model)))
    assert outcomes[1]["/actor.optimizer/state/7/exp_avg"][0] == 0
    assert_same(outcomes[1], outcomes[0])


@pytest.mark.parametrize(("algo", "home"), [(SAC, inspect.getmodule(SacActor)), (TQC, tqc_policies)])
def test_the_bounds_of_log_std_are_those_of_the_actors_module(algo, home, monkeypatch):
    monkeypatch.setattr(home, "LOG_STD_MAX", -1)
    assert_same(outcome(learn(build_fast(algo))), outcome(learn(build(algo))))


def test_the_moments_of_idle_units_never_turn_denormal():
    model = build_fast(DQN)
    model.q_net.q_net[0].bias.data[0] = -100
    state = learn(model).policy.optimizer.state[model.q_net.q_net[0].bias]
    state["exp_avg"][0] = 1e-37
    model.train(60)
    assert abs(state["exp_avg"][0]) >= th.finfo().tiny or state["exp_avg"][0] == 0
    assert state["exp_avg"][1:].any()


@pytest.mark.parametrize("algo", [SAC, TD3, DQN])
def test_train_has_sb3s_default_batch_size(algo):
    default = inspect.signature(algo.train).parameters["batch_size"].default
    assert inspect.signature(algo.__bases__[-1].train).parameters["batch_size"].default == default


def freeze_a_layer(model):
    next(model.policy.parameters()).requires_grad_(False)


def repoint_parameters(model):
    model.policy.load_from_vector(model.policy.parameters_to_vector() * 0.5)


def trained_network(model):
    return getattr(model, "critic", model.policy)


def clear_optimiser(model):
    trained_network(model).optimizer.state.clear()


def swap_optimiser(model):
    network = trained_network(model)
    network.optimizer = th.optim.SGD(network.optimizer.param_groups[0]["params"], lr=1e-3)


def change_settings(model):
    model.gamma = 0.5
    trained_network(model).optimizer.param_groups[0]["betas"] = (0.5, 0.9)


def replace_moments(model):
    for entry in trained_network(model).optimizer.state.values():
        entry["exp_avg"] = th.zeros_like(entry["exp_avg"])


def forget_one_layer(model):
    state = trained_network(model).optimizer.state
    del state[next(iter(state))]


def rebuild_optimiser(model):
    network = trained_network(model)
    network.optimizer = th.optim.Adam(network.parameters(), lr=1e-3)


def replace_log_std(model):
    model.policy.log_std = nn.Parameter(th.full((3,), -1.0))


def replace_head_and_optimiser(model):
    model.policy.action_net = nn.Linear(12, 3)
    rebuild_optimiser(model)


def replace_target(model):
    model.critic_target = model.policy.critic_target = copy.deepcopy(model.critic)


def replace_activation(model):
    model.q_net.q_net[1] = nn.Tanh()


def insert_a_layer(model):
    model.actor.latent_pi.append(nn.Sigmoid())


def hook_a_layer(model):
    model.actor.mu[0].register_forward_hook(lambda module, inputs, output: output / 2)


def hook_a_gradient(model):
    model.policy.value_net.weight.register_hook(lambda gradient: gradient * 0)


def replace_a_method(model):
    stock = model.policy.evaluate_actions
    model.policy.evaluate_actions = lambda observations, actions: stock(observations * 2, actions)


def share_the_weights(model):
    """Sending a tensor to another process does this too."""
    model.policy.share_memory()


def share_the_moments(model):
    for entry in trained_network(model).optimizer.state.values():
        entry["exp_avg"].share_memory_()


def prune_in_place(model):
    for layers in (model.q_net.q_net, model.q_net_target.q_net):
        layers[0].weight.data, layers[0].bias.data = layers[0].weight.data[:8], layers[0].bias.data[:8]
        layers[2].weight.data = layers[2].weight.data[:, :8]
    model.policy.zero_grad()
    clear_optimiser(model)


def fix_log_std(model):
    del model.policy.log_std
    model.policy.log_std = th.full((3,), -1.0)
    rebuild_optimiser(model)


def add_an_encoder(model):
    model.q_net.features_extractor = nn.Sequential(nn.Tanh())


def deepen_the_head(model):
    model.actor.mu = nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 3))
    model.actor.optimizer = th.optim.Adam(model.actor.parameters())


def shift_the_distribution(model):
    stock = model.policy.action_dist.proba_distribution
    model.policy.action_dist.proba_distribution = lambda means, log_std: stock(means + 1, log_std)


def scale_the_values(model):
    model.policy.predict_values = lambda obs: 2 * type(model.policy).predict_values(model.policy, obs)


def relabel_in_float64(model):
    model.replay_buffer.rewards = model.replay_buffer.rewards.astype(np.float64) + 0.5


def keep_an_own_optimiser(model):
    model.own_optimizer = th.optim.SGD([th.zeros(1)])
    model.policy.register_forward_hook(print).remove()


def change_batch_size(model):
    model.batch_size = 6


@pytest.mark.slow_after(6)
@pytest.mark.parametrize(
    ("algo", "change"),
    [
        (SAC, freeze_a_layer),
        (PPO, repoint_parameters),
        (TD3, hook_a_layer),
        (DQN, change_settings),
        (TD3, swap_optimiser),
        (DQN, clear_optimiser),
        (PPO, freeze_a_layer),
        (TD3, repoint_parameters),
        (SAC, replace_moments),
        (TD3, forget_one_layer),
        (TQC, rebuild_optimiser),
        (PPO, replace_log_std),
        (PPO, replace_head_and_optimiser),
        (SAC, replace_target),
        (DQN, replace_activation),
        (SAC, insert_a_layer),
        (A2C, hook_a_gradient),
        (PPO, replace_a_method),
        (PPO, share_the_weights),
        (SAC, share_the_moments),
        (DQN, prune_in_place),
        (PPO, fix_log_std),
        (DQN, add_an_encoder),
        (SAC, deepen_the_head),
        (A2C, shift_the_distribution),
        (TRPO, scale_the_values),
        (DQN, relabel_in_float64),
        (SAC, keep_an_own_optimiser),
        (SAC, change_batch_size),
        (PPO, change_batch_size),
    ],
)
def test_changes_from_a_callback_take_effect_as_in_sb3_and_stay_compiled(algo, change):
    outcomes = []
    for make in (build, build_fast):
        model = learn(make(algo), 24)
        learn(model, 6, callback=OnStep(lambda callback: callback.n_calls == 2 and change(callback.model)))
        model.policy.requires_grad_(True)
        outcomes.append(outcome(learn(model, 6)))
    assert_same(outcomes[1], outcomes[0])


def test_views_that_a_callback_holds_follow_the_weights_through_a_change():
    model = learn(build_fast(DQN), 24)
    held = model.policy.state_dict()
    replace_activation(model)
    assert all(th.equal(held[name], now) for name, now in learn(model).policy.state_dict().items())


def test_a_copy_of_a_model_trains_apart_from_it():
    model = learn(build_fast(SAC), 24)
    before, twin = leaves(model.get_parameters()), copy.deepcopy(model)
    twin.train(2, 16)
    assert_same(leaves(model.get_parameters()), before, tolerance=0)
    assert not th.equal(twin.actor.mu.weight, model.actor.mu.weight)


@pytest.mark.parametrize("algo", [SAC, TD3, PPO])
def test_the_number_of_threads_does_not_change_the_bits(algo):
    outcomes = []
    for threads in (1, 3):
        options = {"n_steps": 100, "batch_size": 200} if algo is PPO else {"batch_size": 200}
        model = build(algo, cls=algo, net_arch=[150, 130], **options)
        accelerate(model, threads)
        outcomes.append(outcome(learn(model)))
    assert any(thread.name.startswith("rlframe-engine") for thread in threading.enumerate())
    assert_same(outcomes[1], outcomes[0], tolerance=0)


def test_what_the_engine_cannot_serve_gets_a_reason():
    images = spaces.Box(0, 255, (1, 36, 36), np.uint8)
    assert "convolutions" in why_not_fast(build(DQN, cls=DQN, observations=images, policy="CnnPolicy"))
    model = build(DQN, cls=DQN)
    assert why_not_fast(model) is None
    model.device = th.device("cuda")
    assert "CPU only" in why_not_fast(model)


@pytest.mark.parametrize("algo", [SAC, PPO])
def test_nan_weights_stop_training_as_in_sb3(algo):
    model = build_fast(algo)
    next(model.policy.parameters()).data.fill_(np.nan)
    with pytest.raises(ValueError, match="invalid values"):
        learn(model)


class CountingBuffer(ReplayBuffer):
    added = sampled = 0

    def add(self, *args):
        self.added += 1
        super().add(*args)

    def sample(self, batch_size, env=None):
        self.sampled += 1
        return super().sample(batch_size, env)


def test_a_users_replay_buffer_is_called():
    buffer = learn(build_fast(SAC, replay_buffer_class=CountingBuffer)).replay_buffer
    assert (buffer.added, buffer.sampled) == (18, 9)


@pytest.mark.parametrize("on_the_class", [False, True])
def test_a_patched_stock_buffer_is_called(on_the_class, monkeypatch):
    model, calls = build_fast(SAC), []
    owner = ReplayBuffer if on_the_class else model.replay_buffer
    sample = owner.sample
    monkeypatch.setattr(owner, "sample", lambda *args, **kwargs: calls.append(1) or sample(*args, **kwargs))
    assert learn(model)._n_updates == len(calls) == 9


class CountingRollouts(RolloutBuffer):
    epochs = 0

    def get(self, batch_size=None):
        self.epochs += 1
        return super().get(batch_size)


def test_a_users_rollout_buffer_is_called():
    assert learn(build_fast(PPO, rollout_buffer_class=CountingRollouts), 24).rollout_buffer.epochs == 2


class OnStep(BaseCallback):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def _on_step(self):
        self.action(self)
        return True


def mean_action(model):
    action_dist = getattr(getattr(model, "actor", model.policy), "action_dist", None)
    has_acted = action_dist and model.num_timesteps > getattr(model, "learning_starts", 0)
    return action_dist.distribution.loc if has_acted else None


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_callbacks_see_sb3s_locals_and_predict_uses_current_weights(algo):
    def observe(callback):
        model, variables = callback.model, callback.locals
        assert variables["self"] is model
        seen[-1][callback.n_calls] = {
            "types": {name: type(value).__name__ for name, value in variables.items()},
            "mean action": mean_action(model),
            "prediction": model.predict(variables["new_obs"], deterministic=True)[0],
            **{name: variables.get(name) for name in ("actions", "buffer_actions", "values", "log_probs")},
        }

    seen = []
    for make in (build, build_fast):
        seen.append({})
        learn(make(algo), callback=OnStep(observe))
    assert len(seen[0]) >= 18
    assert_same(leaves(seen[1]), leaves(seen[0]))


def test_a_ppo_policy_used_or_copied_during_a_rollout_behaves_as_stock():
    def use(callback):
        policy, observations = callback.model.policy, th.ones(1, 5)
        twins = [copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))]
        assert b"rlframe" not in cloudpickle.dumps(policy)
        assert policy(observations)[1].requires_grad
        with th.no_grad():
            for twin in twins:
                twin.value_net.bias += 100
                gaps.append(float(twin(observations)[1] - policy(observations)[1]))

    gaps = []
    model = learn(build_fast(PPO, n_steps=1, batch_size=2), 2, callback=OnStep(use))
    assert gaps == pytest.approx([100, 100])
    assert "forward" not in vars(model.policy)


def test_statistics_that_a_callback_saves_during_a_rollout_do_not_need_rlframe():
    saved = []
    learn(
        build_fast(PPO, normalize=True),
        24,
        callback=OnStep(lambda c: saved.append(pickle.dumps(c.training_env))),
    )
    assert b"rlframe" not in saved[0]
    assert pickle.loads(saved[0]).obs_rms.update.__func__ is RunningMeanStd.update


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_saved_state_has_stock_sizes_and_only_the_engine_is_added(algo):
    stock, fast = build(algo), build_fast(algo)
    assert set(vars(fast)) - set(vars(stock)) == {"fast_engine"}
    assert_same(leaves(fast.get_parameters()), leaves(stock.get_parameters()), tolerance=0)
    sizes = []
    for model in (stock, fast):
        file = io.BytesIO()
        th.save(learn(model).get_parameters(), file)
        sizes.append(file.tell())
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


def interrupt(model):
    """Train for a while and take a snapshot. Its weights and optimiser state have been through a file."""
    learn(model, 30)
    file = io.BytesIO()
    th.save((model.get_parameters(), getattr(model, "log_ent_coef", None)), file)
    names = [
        "env",
        "replay_buffer",
        "action_space",
        "num_timesteps",
        "_n_updates",
        "_n_calls",
        "_episode_num",
    ]
    names += ["exploration_rate", "_last_obs", "_last_episode_starts", "_current_progress_remaining"]
    attributes = {name: getattr(model, name) for name in names if hasattr(model, name)}
    return file.getvalue(), pickle.dumps(attributes), th.get_rng_state(), np.random.get_state()


def resume(model, snapshot):
    tensors, attributes, torch_state, numpy_state = snapshot
    parameters, log_ent_coef = th.load(io.BytesIO(tensors))
    model.set_parameters(parameters)
    if log_ent_coef is not None:
        model.log_ent_coef.data.copy_(log_ent_coef)
    vars(model).update(pickle.loads(attributes))
    th.set_rng_state(torch_state)
    np.random.set_state(numpy_state)
    return outcome(learn(model, 18))


def build_wide(algo):
    """Several panels of samples and several parts of the depth, none of them whole."""
    options = {PPO: {"n_steps": 52, "batch_size": 104}, A2C: {"n_steps": 3}, TRPO: {}}.get(
        algo, {"batch_size": 104}
    )
    return build_fast(algo, net_arch=[150, 130], **options, **({"use_sde": True} if algo is TQC else {}))


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_restored_model_continues_bit_for_bit(algo):
    model = build_wide(algo)
    snapshot = interrupt(model)
    expected = outcome(learn(model, 18))
    assert_same(resume(build_wide(algo), snapshot), expected, tolerance=0)
    assert_same(resume(model, snapshot), expected, tolerance=0)  # an engine that has already run


OTHER_PROCESS = """
import gc, os, pickle, sys
gc.disable()  # speeds up importing torch
from pathlib import Path
import numpy as np, stable_baselines3 as sb3, torch as th
folder, tests = Path(sys.argv[1]), Path(sys.argv[2])
th.set_num_threads(1)

sys.modules["rlframe"] = None  # importing it now fails
import sb3_contrib
for name in ("SAC", "TQC", "TD3", "DQN", "QRDQN", "PPO", "A2C", "TRPO"):
    env = sb3.common.env_util.make_vec_env("CartPole-v1" if "DQN" in name else "Pendulum-v1")
    model = (vars(sb3) | vars(sb3_contrib))[name].load(folder / name, env)
    updates, weights = model._n_updates, model.policy.parameters_to_vector()
    model.learn(24, reset_num_timesteps=False)
    assert model._n_updates > updates and (model.policy.parameters_to_vector() != weights).any()
del sys.modules["rlframe"]
(folder / "trained in stock").touch()

sys.path[:0] = [str(tests), str(tests.parent / "helpers")]
import test_fast_engine as here
sys.modules[sys.argv[3]] = here  # the name under which the parent pickled its envs
clutter = [np.empty(size, np.uint8) for size in range(1, 9000, 37)]  # shifts NumPy's allocations
snapshots = pickle.loads((folder / "snapshots").read_bytes())
results = [here.resume(here.build_wide(algo), each) for algo, each in zip(here.ALGORITHMS, snapshots)]
(folder / "results").write_bytes(pickle.dumps(results))
os._exit(0)  # unloading torch takes a second
"""


@pytest.fixture(scope="module")
def other_process(tmp_path_factory):
    """One child serves two tests, since importing torch is most of its cost."""
    folder = tmp_path_factory.mktemp("fast")
    threads = th.get_num_threads()
    th.set_num_threads(1)
    snapshots, expected = [], []
    for algo in ALGORITHMS:
        on_policy = {PPO: {"n_steps": 16, "batch_size": 8}, TRPO: {"n_steps": 16, "batch_size": 8}, A2C: {}}
        options = on_policy.get(algo, {"learning_starts": 8, "buffer_size": 99})
        env_id = "CartPole-v1" if algo in (DQN, QRDQN) else "Pendulum-v1"
        model = algo("MlpPolicy", env_id, policy_kwargs={"net_arch": [8]}, device="cpu", **options)
        accelerate(model)
        model.learn(16).save(folder / algo.__name__)

        model = build_wide(algo)
        snapshots.append(interrupt(model))
        expected.append(outcome(learn(model, 18)))
    th.set_num_threads(threads)
    (folder / "snapshots").write_bytes(pickle.dumps(snapshots))
    command = [sys.executable, "-c", OTHER_PROCESS, folder, Path(__file__).parent, __name__]
    return folder, expected, subprocess.run(command, capture_output=True, text=True, check=False).stderr


def test_stock_sb3_loads_and_trains_a_saved_model_without_rlframe(other_process):
    folder, _, errors = other_process
    assert (folder / "trained in stock").exists(), errors


def test_another_process_continues_bit_for_bit(other_process):
    folder, expected, errors = other_process
    assert (folder / "results").exists(), errors
    for actual, wanted in zip(pickle.loads((folder / "results").read_bytes()), expected, strict=True):
        assert_same(actual, wanted, tolerance=0)


REPLACED = {
    sb3.SAC.train: "0ac7abe1c18b",
    sb3.TD3.train: "4f3638f813b0",
    sb3.DQN.train: "696507cb4053",
    sb3.PPO.train: "7c8d09940123",
    sb3.A2C.train: "298ebd063ccb",
    sb3_contrib.TQC.train: "eccee1e17ece",
    sb3_contrib.QRDQN.train: "a6f745272c74",
    sb3_contrib.TRPO.train: "5540432be9b6",
    sb3_contrib.TRPO._compute_actor_grad: "0d383da8e474",
    BaseBuffer.sample: "32e77dec7d96",
    ReplayBuffer.sample: "d0aa2fb65a84",
    ReplayBuffer._get_samples: "ffe73ca3cb22",
    RolloutBuffer.get: "7500122932f8",
    RolloutBuffer._get_samples: "235b5d768dff",
    RMSpropTFLike: "6214ad59648e",
    policies.BasePolicy.predict: "47903eef7db6",
}


@pytest.mark.parametrize("code", REPLACED, ids=attrgetter("__qualname__"))
def test_the_sb3_code_that_the_engine_stands_in_for_is_unchanged(code):
    digest = hashlib.sha256(inspect.getsource(code).encode()).hexdigest()[:12]
    assert digest == REPLACED[code], "SB3 changed this: carry the change into the engine, then pin the digest"
