"""rlframe's own loops of collection give the bits of SB3's, and give way to SB3's where a user could tell."""

import hashlib
import inspect
from functools import wraps
from operator import attrgetter

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from cases import ALGORITHMS
from comparing import differences
from gymnasium import spaces
from small_models import (
    CHOICES,
    GOALS,
    MIXED,
    accelerate,
    assert_same,
    build,
    build_fast,
    cases,
    learn,
    leaves,
    outcome,
)
from stable_baselines3.common import off_policy_algorithm, on_policy_algorithm, utils
from stable_baselines3.common.buffers import DictRolloutBuffer, NStepReplayBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize
from torch.utils._pytree import tree_map_only

from rlframe.algos import (
    A2C,
    DDPG,
    DQN,
    PPO,
    QRDQN,
    SAC,
    TD3,
    TQC,
    TRPO,
    MaskablePPO,
    RecurrentPPO,
    off_policy,
    on_policy,
)
from rlframe.algos.collecting.choice import has_stock_loop
from rlframe.algos.subclasses import rlframe_class
from rlframe.engine.context import for_python

pytestmark = pytest.mark.usefixtures("one_thread")


class InTorch:
    """An engine that leaves all arithmetic to torch, so that the loops alone differ from stock SB3."""

    def __init__(self, model):
        self.model, self.sb3_loops = model, 0

    def function(self, name):
        def call(*args, is_repeat):
            self.model.policy.set_training_mode(True)
            results = getattr(self.model, name)(*tree_map_only(np.ndarray, th.from_numpy, args)) or {}
            return {key: for_python(each) for key, each in results.items()}

        return call

    def sample_action(self, sample_action, *args):
        return sample_action(*args)

    def collect(self, collect_rollouts, *args, **kwargs):
        self.sb3_loops += 1
        return collect_rollouts(*args, **kwargs)

    @th.no_grad()
    def forward(self, obs):
        return tuple(each.numpy() for each in self.model.policy(utils.obs_as_tensor(obs, "cpu")))

    @th.no_grad()
    def predict_values(self, obs):
        return self.model.policy.predict_values(utils.obs_as_tensor(obs, "cpu")).numpy()


def build_in_torch(algo, cls=None, **options):
    model = build(algo, cls=cls or algo, **options)
    model.fast_engine = InTorch(model)
    return model


def state_of(model):
    names = ("_last_obs", "_last_original_obs", "_last_episode_starts", "_episode_num", "num_timesteps")
    buffer = model.rollout_buffer if hasattr(model, "rollout_buffer") else model.replay_buffer
    normalizer = model.get_vec_normalize_env()
    more = {
        "model": {name: getattr(model, name) for name in (*names, "_current_progress_remaining")},
        "position": (buffer.pos, buffer.full),
        "episodes": [(episode["r"], episode["l"]) for episode in model.ep_info_buffer],
        "normalizer": normalizer
        and {key: vars(normalizer)[key] for key in ("old_obs", "old_reward", "returns")},
    }
    return outcome(model) | leaves(more)


def a_callback(locals_, globals_):
    return True


NOISE = NormalActionNoise(np.zeros(3), np.ones(3))
DRIFT = OrnsteinUhlenbeckActionNoise(np.zeros(3), np.ones(3))
MATRIX = spaces.Box(-2, 2, (2, 3), np.float64)
SDE = {"use_sde": True, "log_std_init": -1.0, "sde_sample_freq": 2}
# The env ends episodes both by termination and at a time limit.
CASES = [
    *cases([SAC, TQC, TD3, DDPG, DQN, QRDQN, PPO, A2C, TRPO], defaults={}),
    *cases(
        [DQN, A2C],
        one_env={"n_envs": 1},
        many_envs={"n_envs": 11, "normalize": True},
        discrete_observations={"observations": spaces.Discrete(4)},
        matrix={"observations": MATRIX, "normalize": True},
        integers={"observations": spaces.Box(0, 9, (4,), np.int64), "normalize": True},
        dict={"observations": MIXED},
        normalized_dict={"observations": GOALS, "normalize": True},
        numpy_gamma={"gamma": np.float64(0.9), "n_envs": 1, "normalize": True},
    ),
    *cases([SAC, PPO], sde=SDE),
    *cases([A2C], discrete={"actions": CHOICES}, multi_discrete={"actions": spaces.MultiDiscrete([2, 4])}),
    *cases([A2C], matrix_actions={"actions": spaces.Box(-1, 1, (2, 2))}, gae={"gae_lambda": 0.7}),
    *cases(
        [TD3],
        noise={"action_noise": NOISE},
        noise_with_state={"action_noise": DRIFT},
        episodic={"n_envs": 1, "train_freq": (2, "episode"), "action_noise": DRIFT},
    ),
    *cases(
        [DQN],
        n_step={"n_steps": 3},
        her={"observations": GOALS, "replay_buffer_class": sb3.HerReplayBuffer, "normalize": True},
        full_buffer={"buffer_size": 14},
        no_timeouts={"replay_buffer_kwargs": {"handle_timeout_termination": False}},
        memory_saving={
            "optimize_memory_usage": True,
            "replay_buffer_kwargs": {"handle_timeout_termination": False},
        },
    ),
]


@pytest.mark.filterwarnings("ignore:The number of environments")
@pytest.mark.parametrize(("algo", "options"), [*CASES, *cases([PPO], squashed=SDE | {"squash_output": True})])
def test_the_own_loop_gives_the_bits_of_stock_sb3(algo, options):
    steps = 18 * options.get("n_envs", 2) + 18
    expected = state_of(learn(build(algo, **options), steps))
    model = learn(build_in_torch(algo, **options), steps)
    assert model.fast_engine.sb3_loops == 0
    assert_same(state_of(model), expected, tolerance=2e-4 if algo is TRPO else 0)  # its update is rewritten


@pytest.mark.slow_after(6)
@pytest.mark.filterwarnings("ignore:The number of environments")
@pytest.mark.parametrize(("algo", "options"), CASES)
def test_the_fast_engine_gives_the_same_bits_in_both_loops(algo, options):
    steps = 18 * options.get("n_envs", 2) + 18
    expected = state_of(learn(build_fast(algo, **options), steps, callback=a_callback))
    assert_same(state_of(learn(build_fast(algo, **options), steps)), expected, tolerance=0)


@pytest.mark.parametrize("algo", [DQN, A2C])
@pytest.mark.parametrize("off", ["training", "norm_obs", "norm_reward", None])
def test_the_options_of_vecnormalize_and_a_monitors_episodes(algo, off):
    states = []
    for make in (build, build_in_torch):
        model = make(algo, normalize=True)
        model.env.venv, model.env.clip_obs, model.env.clip_reward = VecMonitor(model.env.venv), 1, 0.5
        vars(model.env).update({off: False} if off else {})
        states.append(state_of(learn(model)))
    assert states[0]["/episodes"]
    assert_same(*states, tolerance=0)


@pytest.mark.parametrize(
    "case",
    [
        "ppo",
        *(
            pytest.param(case, marks=pytest.mark.slow)
            for case in ("ppo-sde", "a2c", "sac", "sac-sde", "sac-n-step", "sac-her", "td3", "ddpg", "dqn")
        ),
    ],
)
def test_a_run_leaves_the_same_files_in_both_loops(case, train, monkeypatch):
    def always(collect):
        return lambda *args, **kwargs: collect(*args, **kwargs) or pytest.fail("SB3's loop would run")

    monkeypatch.setattr(off_policy, "collect_transitions", always(off_policy.collect_transitions))
    monkeypatch.setattr(on_policy, "collect_rollout", always(on_policy.collect_rollout))
    for module in (off_policy, on_policy):
        monkeypatch.setattr(module, "has_stock_loop", always(has_stock_loop))
    own = train(*ALGORITHMS[case], out="own")
    for module in (off_policy, on_policy):
        monkeypatch.setattr(module, "has_stock_loop", lambda model: False)
    assert not differences(own, train(*ALGORITHMS[case], out="sb3"))


def test_a_patch_of_sb3s_callback_list_is_called_in_a_run(train, monkeypatch):
    calls = spy_on(monkeypatch, CallbackList, "_on_step")
    train(*ALGORITHMS["dqn"], "total_timesteps=30")
    assert len(calls) == 10


def spy_on(monkeypatch, owner, name):
    original, calls = getattr(owner, name), []

    @wraps(original)
    def spy(*args, **kwargs):
        calls.append(name)
        return original(*args, **kwargs)

    monkeypatch.setitem(vars(owner), name, spy) if is_instance(owner) else monkeypatch.setattr(
        owner, name, spy
    )
    return calls


def is_instance(owner):
    return not (inspect.isclass(owner) or inspect.ismodule(owner))


OF_MODEL = ("collect_rollouts", "_update_info_buffer")
OF_NORMALIZER = ("step", "step_async", "step_wait", "normalize_obs", "_normalize_obs", "normalize_reward")
PATCHES = [
    *((DQN, owner, name) for owner in (DQN, sb3.DQN, OffPolicyAlgorithm, "") for name in OF_MODEL),
    *((DQN, owner, name) for owner in (sb3.DQN, "") for name in ("_store_transition", "_on_step")),
    *((DQN, "", name) for name in ("_sample_action", "_update_current_progress_remaining", "dump_logs")),
    *((DQN, owner, "add") for owner in (ReplayBuffer, "replay_buffer")),
    *(
        (DQN, BaseCallback, name)
        for name in ("on_rollout_start", "update_locals", "on_step", "on_rollout_end")
    ),
    *((DQN, BaseCallback, name) for name in ("_on_rollout_start", "update_child_locals", "_on_rollout_end")),
    (DQN, off_policy_algorithm, "should_collect_more_steps"),
    *((A2C, owner, name) for owner in (OnPolicyAlgorithm, "") for name in OF_MODEL),
    *((A2C, RolloutBuffer, name) for name in ("reset", "add", "compute_returns_and_advantage")),
    (A2C, "rollout_buffer", "add"),
    *((A2C, "policy", name) for name in ("forward", "predict_values", "obs_to_tensor")),
    (A2C, ActorCriticPolicy, "forward"),
    (DQN, "policy", "set_training_mode"),
    (A2C, on_policy_algorithm, "obs_as_tensor"),
    *((A2C, VecNormalize, name) for name in (*OF_NORMALIZER, "_update_reward")),
    (A2C, "env", "step_wait"),
    (A2C, "env.ret_rms", "update"),
    *((A2C, RunningMeanStd, name) for name in ("update", "update_from_moments")),
]


@pytest.mark.parametrize(("algo", "owner", "name"), PATCHES, ids=lambda each: getattr(each, "__name__", each))
def test_a_patch_in_mid_run_is_called_as_often_as_in_sb3s_loop(algo, owner, name):
    counts = []
    for has_engine in (False, True):
        model = build_in_torch(algo, normalize=True, **({"learning_starts": 99} if algo is DQN else {}))
        model.fast_engine = model.fast_engine if has_engine else None
        learn(model, 12)
        found = (attrgetter(owner)(model) if owner else model) if isinstance(owner, str) else owner
        with pytest.MonkeyPatch.context() as monkeypatch:
            calls = spy_on(monkeypatch, found, name)
            learn(model, 24)
        counts.append(len(calls))
    assert counts[1] == counts[0] > 0


@pytest.mark.parametrize("name", ["learn", "_setup_learn", "_init_callback", "collect_rollouts"])
@pytest.mark.parametrize("base", [A2C, sb3.A2C])
def test_an_override_that_sees_the_callback_gets_sb3s_loop(base, name):
    def override(self, *args, **kwargs):
        return getattr(super(cls, self), name)(*args, **kwargs)

    cls = type("Mine", (base,), {name: override})
    assert learn(build_in_torch(A2C, rlframe_class(cls))).fast_engine.sb3_loops == 3


def test_an_override_of_something_else_keeps_the_own_loop():
    class Counting(sb3.DQN):
        calls = 0

        def train(self, **kwargs):
            self.calls += 1
            super().train(**kwargs)

    model = learn(build_in_torch(DQN, rlframe_class(Counting)))
    assert (model.calls, model.fast_engine.sb3_loops) == (3, 0)


@pytest.mark.parametrize(("algo", "stock"), [(DQN, ReplayBuffer), (A2C, RolloutBuffer)])
def test_a_users_buffer_has_its_add_called(algo, stock):
    calls = []

    class Counting(stock):
        def add(self, *args):
            calls.append(args)
            super().add(*args)

    model = build(
        algo, cls=algo, **{"replay_buffer_class" if algo is DQN else "rollout_buffer_class": Counting}
    )
    accelerate(model)
    learn(model)
    assert len(calls) == 18


@pytest.mark.parametrize("callback", [a_callback, CallbackList([])])
@pytest.mark.parametrize("algo", [DQN, A2C])
def test_any_callback_gets_sb3s_loop(algo, callback):
    assert learn(build_in_torch(algo), 12, callback=callback).fast_engine.sb3_loops


@pytest.mark.parametrize(("algo", "policy"), [(MaskablePPO, "MlpPolicy"), (RecurrentPPO, "MlpLstmPolicy")])
def test_an_algorithm_with_a_loop_of_its_own_keeps_it(algo, policy):
    assert not has_stock_loop(build(algo, cls=algo, actions=CHOICES, policy=policy))


def test_sb3_refuses_episodic_training_on_many_envs():
    with pytest.raises(AssertionError, match="only one env"):
        learn(build_in_torch(DQN, train_freq=(1, "episode")))


REPLACED = {
    OffPolicyAlgorithm.collect_rollouts: "221089110472",
    OffPolicyAlgorithm._store_transition: "3acfadcbf8b1",
    OffPolicyAlgorithm._update_info_buffer: "f3aeefb5ce5b",
    OnPolicyAlgorithm.collect_rollouts: "07f9eed35d9d",
    utils.should_collect_more_steps: "38e036ba66f2",
    ReplayBuffer.add: "310f1d34dc0f",
    NStepReplayBuffer: "3e82da124ff6",
    RolloutBuffer.add: "624274151cae",
    DictRolloutBuffer.add: "19875423ca87",
    RolloutBuffer.compute_returns_and_advantage: "1a229ef50a03",
    VecEnv.step: "59586fc8d297",
    VecNormalize.step_wait: "9b005da93b70",
    VecNormalize._update_reward: "2cbddb41a7fa",
    VecNormalize.normalize_obs: "401bf88f4c05",
    VecNormalize._normalize_obs: "4cb8540962b0",
    VecNormalize.normalize_reward: "2fd793eb4439",
    RunningMeanStd.update: "162a4fae7f08",
}


@pytest.mark.parametrize("code", REPLACED, ids=attrgetter("__qualname__"))
def test_the_sb3_code_that_the_own_loops_stand_in_for_is_unchanged(code):
    digest = hashlib.sha256(inspect.getsource(code).encode()).hexdigest()[:12]
    assert digest == REPLACED[code], "SB3 changed this: carry the change into the loop, then pin the digest"
