"""Small models outside any run, with many combinations of options, and what training leaves in them."""

import copy
import inspect
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from rlframe.algos import A2C, DDPG, DQN, PPO, QRDQN, SAC, TD3, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from rlframe.algos.fast import Engine

VECTOR = spaces.Box(-5, 5, (5,), np.float32)
TORQUES = spaces.Box(np.float32([-2, 0, -1]), np.float32([2, 1, 3]))
CHOICES = spaces.Discrete(3)
GOALS = spaces.Dict(
    observation=VECTOR, achieved_goal=spaces.Box(-1, 1, (2,)), desired_goal=spaces.Box(-1, 1, (2,))
)
MIXED = spaces.Dict(z=VECTOR, a=spaces.Discrete(3), m=spaces.MultiDiscrete([2, 3]), b=spaces.MultiBinary(2))
ALGORITHMS = [SAC, TQC, TD3, DQN, QRDQN, PPO, A2C, TRPO]


class Toy(gym.Env):
    """Random observations, a reward that depends on the action, and both kinds of episode end."""

    def __init__(self, observation_space, action_space):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        reward = float(np.sum(action) + self.np_random.normal())
        return self.observation_space.sample(), reward, self.np_random.random() < 0.1, self.steps == 5, {}

    def action_masks(self):
        return np.arange(self.action_space.n) != self.steps % self.action_space.n

    def compute_reward(self, achieved, desired, infos):
        return -np.abs(achieved - desired).sum(axis=-1)


def build(
    algo,
    *,
    cls=None,
    observations=VECTOR,
    actions=None,
    n_envs=2,
    normalize=False,
    policy="MlpPolicy",
    **options,
):
    """A small model, of SB3's class or of `cls`. Options that the class does not name go to the policy."""
    if actions is None:
        actions = CHOICES if algo in (DQN, QRDQN) else TORQUES
    env = DummyVecEnv([lambda: Toy(observations, actions)] * n_envs)
    if algo in (PPO, MaskablePPO, RecurrentPPO):
        defaults = {"n_steps": 12, "batch_size": 12, "n_epochs": 2, "learning_rate": 3e-3}
    elif algo is A2C:
        defaults = {"n_steps": 6}
    elif algo is TRPO:  # more steps of conjugate gradients would magnify any rounding
        defaults = {"n_steps": 12, "batch_size": 12, "n_critic_updates": 2, "cg_max_steps": 3}
    else:
        defaults = {"learning_starts": 18, "batch_size": 16, "buffer_size": 200, "learning_rate": 1e-3}
        defaults |= {"train_freq": 3, "gradient_steps": 3, "tau": 0.1}
    if algo is CrossQ:
        del defaults["tau"]
    if algo in (DQN, QRDQN):
        defaults |= {"target_update_interval": 6, "exploration_final_eps": 0.4}
    if algo in (TQC, QRDQN):
        defaults |= {"n_quantiles": 7}
    if isinstance(observations, spaces.Dict):
        policy = "MultiInputPolicy"
    options = copy.deepcopy({"net_arch": [16, 12]} | defaults | options)
    named = inspect.signature(algo.__init__).parameters
    policy_kwargs = {name: options.pop(name) for name in list(options) if name not in named}
    env = VecNormalize(env) if normalize else env
    model = (cls or algo.__bases__[-1])(
        policy, env, seed=3, device="cpu", policy_kwargs=policy_kwargs, **options
    )
    model.set_logger(Unflushed(None, []))
    return model


def accelerate(model, threads=1):
    """Gives the model the fast engine. Falling back to torch fails the test, unless it sets `on_fallback`."""
    model.fast_engine = Engine(model, threads)
    model.fast_engine.on_fallback = pytest.fail
    return model.fast_engine


def build_fast(algo, cls=None, **options):
    model = build(algo, cls=cls or algo, **options)
    accelerate(model)
    return model


class Unflushed(Logger):
    def dump(self, step=0):
        """Keeps the latest value of every scalar."""


def learn(model, steps=36, **kwargs):
    return model.learn(steps, reset_num_timesteps=False, **kwargs)


def leaves(tree, path=""):
    if isinstance(tree, dict):
        return {name: leaf for key in tree for name, leaf in leaves(tree[key], f"{path}/{key}").items()}
    return {path: tree.detach().numpy().copy() if isinstance(tree, th.Tensor) else copy.deepcopy(tree)}


def statistics_of(normalizer):
    if normalizer is None:
        return None
    of_observations = (
        normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {"all": normalizer.obs_rms}
    )
    every = of_observations | {"returns": normalizer.ret_rms}
    return {name: {key: np.array(value) for key, value in vars(each).items()} for name, each in every.items()}


def outcome(model):
    """Everything that training leaves behind, by name."""
    buffer = model.rollout_buffer if hasattr(model, "rollout_buffer") else model.replay_buffer
    logger = model.logger
    return leaves(
        {
            **model.get_parameters(),
            "log_ent_coef": getattr(model, "log_ent_coef", None),
            "statistics": statistics_of(model.get_vec_normalize_env()),
            "n_updates": model._n_updates,
            "buffer": {
                name: value
                for name, value in vars(buffer).items()
                if isinstance(value, np.ndarray | dict) and name != "infos"
            },
            "logged": {name: np.array(x) for name, x in logger.name_to_value.items() if "time/" not in name},
            "log outputs": dict(logger.name_to_excluded),
            "next draws": (th.rand(1).item(), np.random.rand(), str(model.action_space.sample())),
        }
    )


def assert_same(actual, expected, tolerance=2e-4):
    """Arrays may differ by `tolerance` times their largest element."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        if isinstance(wanted, np.ndarray):
            assert actual[name].shape == wanted.shape, name
            is_scalar = name.startswith("/logged")
            assert is_scalar or actual[name].dtype == wanted.dtype, name
            scale = max(np.abs(wanted).max(), 1e-2 if is_scalar else 0)
            np.testing.assert_allclose(actual[name], wanted, rtol=0, atol=tolerance * scale, err_msg=name)
        else:
            assert actual[name] == wanted, name


def cases(algos, **options_by_name):
    return [
        pytest.param(algo, options, id=f"{algo.__name__}-{name}")
        for algo in algos
        for name, options in options_by_name.items()
    ]


OPTIONS = [
    *cases([*ALGORITHMS, DDPG], defaults={}),
    *cases(
        ALGORITHMS,
        tanh={"activation_fn": nn.Tanh, "net_arch": [8, 9, 10]},
        linear={"net_arch": []},
        normalized_schedule={"normalize": True, "learning_rate": LinearSchedule(2e-3, 1e-4, 1)},
        one_hot_one_env={"observations": spaces.Discrete(4), "n_envs": 1},
        mixed_dict={"observations": MIXED},
    ),
    *cases(
        [SAC, TQC, TD3, DQN],
        her={"observations": GOALS, "replay_buffer_class": HerReplayBuffer, "normalize": True},
    ),
    *cases(
        [SAC, TQC, PPO, A2C],
        sde={"use_sde": True, "log_std_init": -1.0},
        sde_expln={
            "use_sde": True,
            "use_expln": True,
            "log_std_init": 0.0,
            "sde_sample_freq": 2,
            "n_envs": 1,
            "activation_fn": nn.Tanh,
        },
    ),
    *cases(
        [SAC],
        sde_clipped={"use_sde": True, "clip_mean": 0.1, "use_sde_at_warmup": True, "log_std_init": -1.0},
        sde_unclipped={"use_sde": True, "clip_mean": 0.0, "log_std_init": -1.0, "batch_size": 70},
    ),
    *cases(
        [PPO, A2C],
        multi_discrete={"actions": spaces.MultiDiscrete([2, 4, 3]), "ent_coef": 0.2},
        sde_one_std={"use_sde": True, "full_std": False, "ent_coef": 0.2},
    ),
    *cases(
        [A2C],
        discrete={"actions": CHOICES, "normalize_advantage": True},
        adam={"use_rms_prop": False},
        tf_like={"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5, "weight_decay": 0.1}},
    ),
    *cases([TQC], dropped={"n_critics": 3, "top_quantiles_to_drop_per_net": 5, "ent_coef": 0.3}),
    *cases(
        [TRPO],
        discrete={"actions": CHOICES, "normalize_advantage": False},
        multi_discrete={"actions": spaces.MultiDiscrete([2, 4]), "activation_fn": nn.ReLU},
        sub_sampled={"sub_sampling_factor": 2, "cg_damping": 0.5, "log_std_init": -1.0},
        long_search={"target_kl": 3.0, "line_search_shrinking_factor": 0.5},
        failed_search={"target_kl": 30.0, "line_search_max_iter": 1, "log_std_init": 1.0},
    ),
    *cases([TRPO], dropout={"activation_fn": partial(nn.Dropout, 0.1)}),
    *cases([QRDQN], clipped={"max_grad_norm": 0.05}),
    *cases(
        [SAC, PPO],
        float64_matrix={"observations": spaces.Box(-2, 2, (2, 3), np.float64)},
        adam={"optimizer_kwargs": {"betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1, "amsgrad": True}},
    ),
    *cases(
        [DQN],
        adamw={"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.5}},
        decoupled={
            "optimizer_kwargs": {"weight_decay": 0.5, "decoupled_weight_decay": True, "foreach": True}
        },
        maximize={"optimizer_kwargs": {"maximize": True, "fused": True}},
        memory_saving={
            "optimize_memory_usage": True,
            "replay_buffer_kwargs": {"handle_timeout_termination": False},
        },
        clipped={"max_grad_norm": 0.05, "tau": 1.0, "gamma": 0.5},
        integer_observations={"observations": spaces.Box(0, 9, (4,), np.int64)},
    ),
    *cases(
        [SAC, TD3, DQN],
        n_step={"n_steps": 3},
        wide={"net_arch": [160, 144], "batch_size": 96, "optimizer_kwargs": {"eps": 1e-4}},
    ),
    *cases(
        [SAC, TD3],
        one_critic={"n_critics": 1, "share_features_extractor": True},
        three_critics={"n_critics": 3, "net_arch": {"pi": [7], "qf": [9, 11]}},
        noise={"action_noise": NormalActionNoise(np.zeros(3), np.ones(3))},
        episodic={
            "n_envs": 1,
            "train_freq": (2, "episode"),
            "action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(3), np.ones(3)),
        },
    ),
    *cases(
        [SAC],
        fixed_entropy={"ent_coef": 0.3},
        entropy_target={"ent_coef": "auto_0.1", "target_entropy": 1.5},
        target_interval={"target_update_interval": 2},
    ),
    *cases([TD3], delay={"policy_delay": 4, "target_policy_noise": 0.9, "target_noise_clip": 0.7}),
    *cases(
        [PPO],
        discrete={"actions": CHOICES},
        discrete_entropy={"actions": CHOICES, "ent_coef": 0.3, "clip_range": 0.01},
        entropy={"ent_coef": 0.3, "vf_coef": 0.1, "log_std_init": -1.0, "max_grad_norm": 100},
        separate={"net_arch": {"pi": [7], "vf": [9, 11]}, "share_features_extractor": False},
        relu={"activation_fn": nn.ReLU, "ortho_init": False},
        clips={"clip_range": LinearSchedule(0.05, 0.01, 1), "clip_range_vf": LinearSchedule(0.05, 0.01, 1)},
        target_kl={"target_kl": 1e-3, "n_epochs": 5},
        raw_advantages={"normalize_advantage": False},
        batch_of_one_left_over={"batch_size": 23},
        normalized_dict={"observations": GOALS, "normalize": True},
        normalized_matrix={"observations": spaces.Box(-2, 2, (2, 3), np.float64), "normalize": True},
        matrix_actions={"actions": spaces.Box(-1, 1, (2, 2))},
    ),
]
