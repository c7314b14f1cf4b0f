import itertools
import os
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
from cases import PPO, WALK
from comparing import differences, plain, status
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from toys import VisitBonus, Walk

from rlframe.config.schema import EnvSettings
from rlframe.envs import factory
from rlframe.envs.copies import choose_workers
from rlframe.envs.factory import make_recipe
from rlframe.envs.pool import EnvPool
from rlframe.envs.seeding import Stream, first_seed
from rlframe.system.resources import usable_cpus


def recipe(env_id, **settings):
    return make_recipe(EnvSettings(id=env_id, **settings))


def pool(env_id, n, workers=0, **settings):
    return closing(EnvPool(recipe(env_id, **settings), n, workers, seed=0))


def play(env, steps, seed=0):
    actions = np.random.default_rng(seed).integers(env.action_space.n, size=(steps, env.num_envs))
    return [env.step(row) for row in actions]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pool_steps_like_sb3s_own_vector_env(workers):
    stock = DummyVecEnv([lambda: Monitor(gym.make("CartPole-v1", max_episode_steps=20))] * 5)
    with pool("CartPole-v1", 5, workers, kwargs={"max_episode_steps": 20}) as ours:
        histories = [(env.seed(7), env.reset(), play(env, 60)) for env in (ours, stock)]
    assert plain(histories[0]) == plain(histories[1])


@pytest.mark.slow
def test_workers_answer_for_their_envs_and_leave_torch_out():
    with pool("toys.Walk", 5, workers=2, wrappers=["toys.VisitBonus"]) as env:
        env.set_attr("length", 3, indices=[4, 0])
        assert env.get_attr("length", [4, 1, 0]) == [3, 17, 3]
        assert env.env_is_wrapped(VisitBonus) == [True] * 5
        assert not env.has_attr("nothing")
        with pytest.raises(AttributeError):
            env.get_attr("nothing")
        assert env.env_method("get_wrapper_attr", "scale", indices=3) == [1.0]
        workers = [
            child for child in psutil.Process().children() if "rlframe.envs.workers" in child.cmdline()
        ]
        assert len(workers) == 2
        assert not any("libtorch" in region.path for worker in workers for region in worker.memory_maps())


@pytest.mark.slow
def test_an_env_registered_only_here_reaches_the_workers(train):
    gym.register("OnlyHere-v0", entry_point=partial(Walk, length=5))
    runs = [train(*PPO, "env.id=OnlyHere-v0", f"env.workers={k}", out=f"workers{k}") for k in (0, 2)]
    assert differences(*runs) == []


@pytest.mark.slow
def test_1024_envs(train):
    run = train(*PPO, *WALK, "env.n=1024", "algo.min_horizon=2", "algo.batch_size=1024", "env.workers=2")
    assert status(run)["step"] == 2048


def test_seeds_and_streams_never_share_an_env():
    starts = sorted(first_seed(seed, stream) for seed in range(20) for stream in Stream)
    assert min(b - a for a, b in itertools.pairwise(starts)) > 16_384


def test_auto_uses_workers_only_for_costly_envs(monkeypatch):
    def workers(env_id, n, **kwargs):
        env = EnvSettings(id=env_id, n=n, kwargs=kwargs)
        return choose_workers(make_recipe(env), env).processes

    assert workers("toys.Walk", 8, delay=0.002) == (min(8, usable_cpus()) if usable_cpus() > 1 else 0)
    assert workers("toys.Walk", 1, delay=0.002) == 0
    assert workers("toys.GlobalWalk", 8, delay=0.002) == 0
    assert workers("CartPole-v1", 8) == 0
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert workers("toys.Walk", 8, delay=0.002) == 0


def test_auto_respects_cpu_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_an_episode_is_scored_beneath_the_wrappers_and_ends_where_they_end_it():
    wrappers = ["toys.noisy_rewards", {"_target_": "gymnasium.wrappers.TimeLimit", "max_episode_steps": 5}]
    with pool("CartPole-v1", 1, wrappers=wrappers) as env:
        env.reset()
        replies = play(env, 5)
        wrapped = pytest.approx(sum(reply[1][0] for reply in replies))
        assert replies[-1][3][0]["episode"] == {"r": 5, "l": 5, "wrapped_r": wrapped}


def test_an_atari_episode_is_a_whole_game():
    with pool("ALE/Breakout-v5", 1, atari=True) as env:
        env.seed(0)
        assert env.reset().shape == (1, 84, 84, 1)
        ends = ["episode" in infos[0] for _, _, dones, infos in play(env, 300) if dones[0]]
    assert ends[:5] == [False, False, False, False, True]


def test_a_warning_about_a_mujoco_model_is_given_once(tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.chdir(tmp_path)
    factory._warn_once.cache_clear()
    for _ in range(3):
        recipe("HalfCheetah-v5").make().close()
    assert caplog.text.count("settotalmass") == 1
    assert "WARNING" not in "".join(capfd.readouterr())
    assert not (tmp_path / "MUJOCO_LOG.TXT").exists()
