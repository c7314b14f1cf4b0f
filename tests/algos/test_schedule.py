"""`env.n` changes how data is collected, not what the settings mean."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import toys
from cases import DISCRETE, DQN, SAC, WALK
from comparing import plain, progress, status, weights
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize

from rlframe.algos import OffPolicy, OnPolicy, dqn
from rlframe.algos.sac import TargetCritics
from rlframe.algos.schedule import updates_between
from rlframe.config.algo import AlgoSettings
from rlframe.envs.seeding import Stream, first_seed

env_counts = st.integers(1, 1024)


def algo(**settings):
    return AlgoSettings(_target_="any.Class", **settings)


@given(st.fractions(Fraction(1, 100), 20, max_denominator=100), env_counts, st.integers(1, 500))
def test_fractions_of_an_update_carry_over(ratio, n, train_every):
    schedule = OffPolicy.plan_schedule(algo(replay_ratio=float(ratio), train_every=train_every), n)
    boundaries = range(0, 51 * schedule.interval, schedule.interval)
    total = sum(updates_between(schedule.ratio, *pair) for pair in itertools.pairwise(boundaries))
    assert total == int(ratio * boundaries[-1])
    assert schedule.interval == n or abs(schedule.interval - train_every) <= n / 2


@given(st.integers(1, 10_000), env_counts)
def test_a_rollout_keeps_its_size_or_says_that_it_grew(size, n):
    schedule = OnPolicy.plan_schedule(algo(rollout_size=size, min_horizon=16), n)
    assert schedule.arguments["n_steps"] >= min(16, size)
    assert (abs(schedule.interval - size) <= n / 2) == (
        schedule.note is None
    ) or schedule.interval - size == n / 2


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("n", [1, 7, 60])
def test_a_run_makes_the_same_updates_and_log_rows_at_any_env_count(n, train):
    run = train(*SAC, *WALK, f"env.n={n}", "algo.learning_starts=0", "buffer.size=420", "log_every=140")
    assert status(run)["n_updates"] == int(0.13 * 420)
    assert status(run)["buffer_capacity"] == 420
    assert len(np.load(run / "evaluations.npz")["timesteps"]) == 3 + (n < 60)
    assert float(progress(run)[-1]["buffer/fill"]) == 1


@pytest.mark.parametrize(
    ("n", "target"),
    [(3, "stable_baselines3.DQN"), (60, "stable_baselines3.DQN"), (60, "own_algorithms.OwnTrain")],
)
def test_the_target_network_is_updated_where_one_env_would_update_it(n, target, train, monkeypatch):
    updates_before, update_target = [], dqn._update_target

    def noting(model, count):
        updates_before.extend([model._n_updates] * count)
        update_target(model, count)

    monkeypatch.setattr(dqn, "_update_target", noting)
    settings = ["algo.learning_starts=0", "algo.replay_ratio=0.5", "algo.train_every=3"]
    run = train(*DQN, *DISCRETE, *settings, f"env.n={n}", f"algo._target_={target}")
    assert updates_before == [(step - 1) // 3 * 3 // 2 for step in range(29, 420, 29)]
    assert status(run)["n_updates"] == 210


@pytest.mark.parametrize("engine", ["fast", "sb3"])
def test_sacs_target_interval_counts_the_updates_of_the_whole_run(engine, train, monkeypatch):
    due, is_due = [], TargetCritics.is_target_update_due
    monkeypatch.setattr(
        TargetCritics, "is_target_update_due", lambda *args: due.append(is_due(*args)) or due[-1]
    )
    run = train(*SAC, *WALK, "algo.target_update_interval=3", f"engine={engine}")
    assert due == [update % 3 == 0 for update in range(status(run)["n_updates"])]


def test_sb3s_own_arguments_keep_their_meaning(train):
    run = train(
        *WALK, "algo.batch_size=8", "algo.learning_starts=0", "algo.gradient_steps=2", "algo.train_freq=10"
    )
    assert status(run)["n_updates"] == 2 * 420 // (10 * 3)


STEPS = {"train_freq": 4, "gradient_steps": 3}
OFF_POLICY = "algo.train_every=12 algo.replay_ratio=0.25"
PLAIN_SCRIPTS = [
    (f"algo=sac {OFF_POLICY}", sb3.SAC, "Pendulum-v1", STEPS),
    (f"algo=td3 {OFF_POLICY}", sb3.TD3, "Pendulum-v1", STEPS),
    (f"algo=ddpg {OFF_POLICY}", sb3.DDPG, "Pendulum-v1", STEPS),
    (f"algo=tqc {OFF_POLICY}", sb3_contrib.TQC, "Pendulum-v1", STEPS),
    (f"algo=crossq {OFF_POLICY}", sb3_contrib.CrossQ, "Pendulum-v1", STEPS),
    *(
        (
            f"algo={name} {OFF_POLICY} algo.target_update_interval=30",
            cls,
            "CartPole-v1",
            STEPS | {"target_update_interval": 30},
        )
        for name, cls in (("dqn", sb3.DQN), ("qrdqn", sb3_contrib.QRDQN))
    ),
    ("algo=ppo algo.rollout_size=192", sb3.PPO, "CartPole-v1", {"n_steps": 64}),
    ("algo=a2c algo.rollout_size=15", sb3.A2C, "CartPole-v1", {}),
    ("algo=trpo algo.rollout_size=384", sb3_contrib.TRPO, "CartPole-v1", {"n_steps": 128}),
    ("algo=maskable_ppo algo.rollout_size=192", sb3_contrib.MaskablePPO, "toys.MaskedWalk", {"n_steps": 64}),
    (
        "algo=recurrent_ppo algo.rollout_size=384 algo.n_epochs=1",
        sb3_contrib.RecurrentPPO,
        "CartPole-v1",
        {"policy": "MlpLstmPolicy", "n_steps": 128, "n_epochs": 1},
    ),
    ("algo=ars env.n=1", sb3_contrib.ARS, "CartPole-v1", {}),
]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("overrides", "algorithm", "env_id", "arguments"), PLAIN_SCRIPTS)
def test_the_sb3_engine_is_a_plain_sb3_script(overrides, algorithm, env_id, arguments, train, tmp_path):
    run = train(
        *overrides.split(), f"env.id={env_id}", "engine=sb3", "seed=5", "env.normalize=true", "device=cpu"
    )

    maker = toys.MaskedWalk if env_id == "toys.MaskedWalk" else env_id
    env = VecNormalize(make_vec_env(maker, n_envs=1 if "env.n=1" in overrides else 3))
    arguments = {"policy": "MlpPolicy", "policy_kwargs": {"net_arch": [8]}} | arguments
    model = algorithm(env=env, seed=5, device="cpu", **arguments)
    env.seed(first_seed(5, Stream.TRAIN))
    model.learn(420).save(tmp_path / "model.zip")

    assert weights(run / "final") == weights(tmp_path)
    assert plain(VecNormalize.load(run / "final/vecnormalize.pkl", env.venv).obs_rms) == plain(env.obs_rms)
    ours, stock = (load_from_zip_file(folder / "model.zip")[0] for folder in (run / "final", tmp_path))
    assert ours.keys() == stock.keys() and ours.get("gradient_steps") == stock.get("gradient_steps")
