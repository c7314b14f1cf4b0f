"""No logging or evaluation interval changes the weights, whatever a callback reads or a predict does."""

import pytest
import stable_baselines3 as sb3
from cases import DISCRETE, DQN, INTERRUPTIBLE, PPO, WALK
from comparing import differences, progress, status, weights
from own_algorithms import ReadsTheLogger
from stable_baselines3.common.env_util import make_vec_env
from toys import Walk

from rlframe.envs.seeding import Stream, first_seed

READS = "+callbacks.mine._target_=own_algorithms.ReadsTheLogger"
OFTEN, SELDOM = ["log_every=1", "callbacks.eval.every=45"], ["log_every=9999", "callbacks.eval.every=9999"]
SAC = ["algo=sac", "algo.batch_size=8", "algo.train_freq=10", "algo.gradient_steps=1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "algorithm", "arguments"),
    [
        (PPO, sb3.PPO, {"n_steps": 16, "batch_size": 24, "n_epochs": 2}),
        (SAC, sb3.SAC, {"batch_size": 8, "train_freq": 10}),
    ],
)
def test_a_callback_finds_in_the_logger_what_it_finds_in_sb3(
    overrides, algorithm, arguments, train, tmp_path
):
    env = make_vec_env(Walk, 3)
    model = algorithm("MlpPolicy", env, seed=0, device="cpu", policy_kwargs={"net_arch": [8]}, **arguments)
    env.seed(first_seed(0, Stream.TRAIN))
    model.learn(420, ReadsTheLogger()).save(tmp_path / "model.zip")
    for name, intervals in (("often", OFTEN), ("seldom", SELDOM)):
        run = train(*overrides, *WALK, READS, "engine=sb3", "seed=0", *intervals, out=name)
        assert weights(run / "final") == weights(tmp_path)
        assert progress(run)[-1]["train/learning_rate"] and progress(run)[-1]["eval/mean_reward"]


@pytest.mark.slow
def test_a_callback_finds_the_same_after_a_resume(train, interrupt):
    overrides = [*PPO, *WALK, READS, INTERRUPTIBLE]
    interrupt(200, *overrides)
    resumed = train(*overrides)
    assert status(resumed)["exact"] and not differences(resumed, train(*overrides, out="calm"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "mine",
    ["algo._target_=own_algorithms.Optimistic", "+callbacks.mine._target_=own_algorithms.PatchesPredict"],
)
def test_evaluation_leaves_no_trace_of_a_predict_with_side_effects(mine, train):
    often = train(*DQN, *DISCRETE, mine, *OFTEN, out="often")
    seldom = train(*DQN, *DISCRETE, mine, *SELDOM, out="seldom")
    assert weights(often / "final") == weights(seldom / "final")
