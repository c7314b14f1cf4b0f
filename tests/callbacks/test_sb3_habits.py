"""What works in SB3 works here: reaching into envs, Monitor, and the stock callbacks."""

import signal
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3
from cases import INTERRUPTIBLE, PPO, SAC, WALK
from comparing import differences, episodes, only_run, progress, status
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecNormalize
from watchers import seen

from rlframe.config.schema import EnvSettings
from rlframe.envs.factory import make_recipe
from rlframe.envs.pool import EnvPool
from rlframe.errors import RunError, UsageError

STOCK = "stable_baselines3.common.callbacks"
MONITOR = "stable_baselines3.common.monitor.Monitor"
REACHES_IN = "+callbacks.mine._target_=watchers.ReachesIn"


def test_the_pool_has_envs_and_monitors_methods():
    with closing(EnvPool(make_recipe(EnvSettings(id="vector_toys.Counter")), 2, 0, seed=0)) as pool:
        env = VecNormalize(pool)
        env.reset()
        for _ in range(20):
            env.step(np.zeros(2, int))
        env.envs[1].unwrapped.level = 3
        assert env.get_attr("level") == [0, 3] and env.envs[1].raise_level(1) == 4
        lengths = env.env_method("get_episode_lengths")[1]
        assert lengths and env.envs[1].get_episode_rewards() == [each * (each + 1) / 2 for each in lengths]
        assert env.env_method("get_total_steps") == [20, 20]


@pytest.mark.slow
def test_a_callback_may_reach_into_the_envs(train, interrupt):
    case = [*PPO, *WALK, "env.normalize=true", REACHES_IN, INTERRUPTIBLE]
    interrupt(250, *case)
    run = train(*case)
    assert {"5", "8", "17"} <= {each["l"] for each in episodes(run)}
    assert status(run)["exact"] and differences(run, train(*case, out="undisturbed")) == []


@pytest.mark.slow
def test_envs_in_workers_are_out_of_reach(train):
    with pytest.raises(RunError, match=r"get_attr, set_attr and env_method, or set env.workers=0"):
        train(*PPO, *WALK, "env.normalize=true", REACHES_IN, "env.workers=1")


@pytest.mark.slow
def test_monitors_methods_answer_as_a_real_monitor_does_also_after_a_resume(train, interrupt):
    case = [
        *PPO,
        *WALK,
        "+callbacks.mine._target_=watchers.AsksTheMonitor",
        "total_timesteps=144",
        INTERRUPTIBLE,
    ]
    seen().clear()
    train(*case, f"env.wrappers=[{MONITOR}]", out="real")
    interrupt(80, *case)
    train(*case)
    real, ours = seen()[:3], seen()[3:]
    assert ours[0]["total_steps"] == real[0]["total_steps"] == [48] * 3 and ours[1] == real[1]
    for rewards, by_method, of_env in zip(real[2], ours[0]["episode_rewards"], ours[2], strict=True):
        assert rewards and by_method == of_env == pytest.approx(rewards, abs=1e-5)


@pytest.mark.slow
def test_a_users_monitor_keeps_its_keywords_and_its_file(train):
    seen().clear()
    monitor = f"env.wrappers=[{{_target_:{MONITOR},info_keywords:[cost]}}]"
    run = train(
        *PPO,
        "env.id=vector_toys.Counter",
        "total_timesteps=48",
        monitor,
        "+callbacks.mine._target_=watchers.Infos",
    )
    assert seen() and all(info["episode"]["cost"] == info["episode"]["l"] for info in seen())
    assert load_results(run)["cost"].tolist() == load_results(run)["l"].tolist()

    run = train(
        *PPO,
        *WALK,
        "env.n=1",
        "total_timesteps=150",
        f"env.wrappers=[{{_target_:{MONITOR},filename:mine/0}}]",
    )
    assert load_results("mine")["r"].tolist() == load_results(run)["r"].tolist()


@pytest.mark.slow
def test_sb3s_stock_callbacks(train, interrupt):
    eval_env = "{_target_:stable_baselines3.common.env_util.make_vec_env,env_id:{_target_:hydra.utils.get_class,path:toys.Walk}}"  # noqa: E501
    callbacks = {
        "save": "CheckpointCallback,save_freq:50,save_path:saved,save_replay_buffer:true",
        "score": f"EvalCallback,eval_env:{eval_env},eval_freq:50,n_eval_episodes:1,log_path:scores,verbose:0",
        "log": "LogEveryNTimesteps,n_steps:90",
        "bar": "ProgressBarCallback",
        "stop": "StopTrainingOnMaxEpisodes,max_episodes:7",
    }
    case = [f"+callbacks.{name}={{_target_:{STOCK}.{text}}}" for name, text in callbacks.items()]
    case += [*SAC, *WALK, INTERRUPTIBLE]
    interrupt(200, *case)
    run = train(*case)
    assert status(run)["stopped_early"] and len(episodes(run)) == 21
    assert stable_baselines3.SAC.load("saved/rl_model_300_steps.zip").num_timesteps == 300
    assert (
        Path("scores/evaluations.npz").exists()
        and Path("saved/rl_model_replay_buffer_150_steps.pkl").exists()
    )
    assert sum(bool(row["eval_callback/mean_reward"]) for row in progress(run)) == 2


@pytest.mark.slow
def test_wandbs_callback_needs_a_project(train):
    with pytest.raises(UsageError, match=r"Add wandb.project"):
        train(*PPO, *WALK, "+callbacks.wandb._target_=wandb.integration.sb3.WandbCallback")


@pytest.mark.slow
def test_wandbs_callback_joins_the_runs_own(start, tmp_path):
    callback = "+callbacks.wandb={_target_:wandb.integration.sb3.WandbCallback,model_save_path:SAVED,gradient_save_freq:3}"  # noqa: E501
    case = [
        *PPO,
        *WALK,
        callback.replace("SAVED", str(tmp_path / "saved")),
        "wandb.project=test",
        "wandb.mode=offline",
    ]
    assert start(*case, kill_at=("step", 200)).wait() == -signal.SIGKILL and start(*case).wait() == 0
    run = only_run(tmp_path / "outputs")
    assert stable_baselines3.PPO.load(tmp_path / "saved/model.zip").num_timesteps == status(run)["step"]
    assert status(run)["exact"] and list(run.glob("wandb/offline-*/files/model.zip"))
