"""`env.n` changes how data is collected, not what the settings mean."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from cases import DISCRETE, DQN, SAC, WALK
from comparing import plain, progress, status, weights
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import DQN as StockDQN
from stable_baselines3 import PPO as StockPPO
from stable_baselines3 import SAC as StockSAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from rlframe.algos import pace as pace_module
from rlframe.algos.pace import off_policy_pace, on_policy_pace, updates_between
from rlframe.config.algo import AlgoSettings
from rlframe.envs.seeding import Stream, first_seed

env_counts = st.integers(1, 1024)


def algo(**settings):
    return AlgoSettings(_target_="any.Class", **settings)


@given(st.fractions(Fraction(1, 100), 20, max_denominator=100), env_counts, st.integers(1, 500))
def test_fractions_of_an_update_carry_over(ratio, n, train_every):
    pace = off_policy_pace(algo(replay_ratio=float(ratio), train_every=train_every), n)
    boundaries = range(0, 51 * pace.interval, pace.interval)
    total = sum(updates_between(pace.ratio, *pair) for pair in itertools.pairwise(boundaries))
    assert total == int(ratio * boundaries[-1])
    assert pace.interval == n or abs(pace.interval - train_every) <= n / 2


@given(st.integers(1, 10_000), env_counts)
def test_a_rollout_keeps_its_size_or_says_that_it_grew(size, n):
    pace = on_policy_pace(algo(rollout_size=size, min_horizon=16), n)
    assert pace.arguments["n_steps"] >= min(16, size)
    assert (abs(pace.interval - size) <= n / 2) == (pace.note is None) or pace.interval - size == n / 2


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("n", [1, 7, 60])
def test_a_run_makes_the_same_updates_and_log_rows_at_any_env_count(n, train):
    run = train(*SAC, *WALK, f"env.n={n}", "algo.learning_starts=0", "buffer.size=420", "log_every=140")
    assert status(run)["n_updates"] == int(0.13 * 420)
    assert status(run)["buffer_capacity"] == 420
    assert len(np.load(run / "evaluations.npz")["timesteps"]) == 3 + (n < 60)
    assert float(progress(run)[-1]["buffer/fill"]) == 1


@pytest.mark.parametrize("n", [3, 60])
def test_the_target_network_is_updated_as_often_at_any_env_count(n, train, monkeypatch):
    taus, polyak_update = [], pace_module.polyak_update

    def counting(online, target, tau):
        taus.append(tau)
        polyak_update(online, target, tau)

    monkeypatch.setattr(pace_module, "polyak_update", counting)
    train(*DQN, *DISCRETE, f"env.n={n}", "algo.learning_starts=0", "algo.tau=0.5")
    assert taus.count(0.5) == 420 // 29


def test_sb3s_own_pacing_keeps_its_meaning(train):
    run = train(
        *WALK, "algo.batch_size=8", "algo.learning_starts=0", "algo.gradient_steps=2", "algo.train_freq=10"
    )
    assert status(run)["n_updates"] == 2 * 420 // (10 * 3)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("overrides", "algorithm", "env_id", "arguments"),
    [
        (
            "algo=sac algo.train_every=12 algo.replay_ratio=0.25",
            StockSAC,
            "Pendulum-v1",
            {"train_freq": 4, "gradient_steps": 3},
        ),
        (
            "algo=dqn algo.train_every=12 algo.target_update_interval=30",
            StockDQN,
            "CartPole-v1",
            {"train_freq": 4, "gradient_steps": 3, "target_update_interval": 30},
        ),
        ("algo=ppo algo.rollout_size=192", StockPPO, "CartPole-v1", {"n_steps": 64}),
    ],
)
def test_the_sb3_engine_is_a_plain_sb3_script(overrides, algorithm, env_id, arguments, train, tmp_path):
    run = train(
        *overrides.split(), f"env.id={env_id}", "engine=sb3", "seed=5", "env.normalize=true", "device=cpu"
    )

    env = VecNormalize(make_vec_env(env_id, n_envs=3))
    model = algorithm("MlpPolicy", env, seed=5, device="cpu", policy_kwargs={"net_arch": [8]}, **arguments)
    env.seed(first_seed(5, Stream.TRAIN))
    model.learn(420).save(tmp_path / "model.zip")

    assert weights(run / "final") == weights(tmp_path)
    assert plain(VecNormalize.load(run / "final/vecnormalize.pkl", env.venv).obs_rms) == plain(env.obs_rms)
