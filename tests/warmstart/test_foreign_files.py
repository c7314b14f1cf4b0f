"""Files from elsewhere: D4RL's HDF5, imitation's rollouts, and RL Zoo's agents."""

import dataclasses
import pickle
import shutil
import sys
import types
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from cases import PPO, SAC, WALK
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import PPO as StockPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import save_to_zip_file
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from toys import Walk

import rlframe
from rlframe.cli import export
from rlframe.datasets.third_party import read_d4rl
from rlframe.errors import UsageError

LIMIT = 5
# As tests/data/imitation/ holds them: an episode that terminates, one at the limit, and one that breaks off.
LENGTHS, TERMINAL = [3, LIMIT, 2], [True, True, False]


def write_d4rl(path, episodes, without=()):
    """Each episode is its length and whether it terminates. An observation is (episode, step)."""
    observations = np.array(
        [(number, step) for number, (steps, _) in enumerate(episodes) for step in range(steps)]
    )
    is_last = np.array([step == episodes[number][0] - 1 for number, step in observations])
    terminals = is_last & [episodes[number][1] for number, _ in observations]
    arrays = {
        "observations": observations.astype(np.float32),
        "next_observations": (observations + np.array([0, 1])).astype(np.float32),
        "actions": np.zeros((len(is_last), 1), np.float32),
        "rewards": observations[:, 1].astype(np.float32),
        "terminals": terminals,
        "timeouts": is_last & ~terminals,
        "infos/qpos": np.zeros((len(is_last), 4)),
        "metadata/algorithm": "SAC",
    }
    with h5py.File(path, "w") as file:
        file.update({key: array for key, array in arrays.items() if key not in without})


def rollouts():
    return [
        {
            "obs": np.array([(number, step) for step in range(steps + 1)], np.float32),
            "acts": np.zeros((steps, 1), np.float32),
            "rews": np.arange(steps, dtype=float),
            "infos": np.array([{}] * steps),
            "terminal": terminal,
        }
        for number, (steps, terminal) in enumerate(zip(LENGTHS, TERMINAL, strict=True))
    ]


@pytest.fixture
def prefilled():
    """(episode, step, terminated, truncated) of each row that a run has taken from the source."""

    def prefilled(source):
        case = [
            *SAC,
            *WALK,
            f"env.kwargs.max_episode_steps={LIMIT}",
            "callbacks=[checkpoint]",
            "total_timesteps=1",
        ]
        run = rlframe.train([*case, "algo.policy_kwargs.net_arch=[4]", f"buffer.prefill={source}"])
        export.main([str(run), "--out", "held.npz", "--force"])
        held = {name: column[:-1] for name, column in np.load("held.npz").items()}
        assert np.array_equal(held["rewards"], held["observations"][:, 1])
        goes_on = ~held["terminations"]
        assert np.array_equal(held["next_observations"][goes_on], held["observations"][goes_on] + [0, 1])
        return np.column_stack([held["observations"], held["terminations"], held["truncations"]]).tolist()

    return prefilled


def rows_of(episodes):
    return [
        [number, step, step == steps - 1 and is_terminal, step == steps - 1 and not is_terminal]
        for number, (steps, is_terminal) in enumerate(episodes)
        for step in range(steps)
    ]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("without", [["next_observations", "timeouts"], ["next_observations"], []])
def test_d4rl(without, prefilled):
    write_d4rl("expert.hdf5", [(3, True), (LIMIT, False), (2, False)], without)
    lost = bool(without)
    assert prefilled("expert.hdf5") == rows_of([(3, True), (LIMIT - lost, False), (2 - lost, False)])


@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), max_size=5))
def test_next_observations_never_come_from_another_episode(tmp_path_factory, episodes):
    path, episodes = tmp_path_factory.mktemp("d4rl") / "data.h5", [(2, True), *episodes]
    write_d4rl(path, episodes, ["next_observations"])
    dataset = read_d4rl(path, lambda: None)
    columns, goes_on = dataset.columns, ~dataset.columns["terminations"]
    expected = rows_of([(steps - (not is_terminal), is_terminal) for steps, is_terminal in episodes])
    assert (
        np.column_stack([columns[name] for name in ("observations", "terminations", "truncations")]).tolist()
        == expected
    )
    assert np.array_equal(columns["next_observations"][goes_on], columns["observations"][goes_on] + [0, 1])
    assert np.array_equal(dataset.breaks, columns["terminations"] | columns["truncations"])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("form", ["npz", "pickle", "folder"])
def test_imitations_rollouts(form, prefilled, monkeypatch):
    source = {
        "npz": "final.npz",
        "pickle": "final.pkl",
        "folder": Path(__file__).parents[1] / "data/imitation",
    }[form]
    episodes = rollouts()
    joined = {
        key: np.concatenate([each[key] for each in episodes]) for key in ("obs", "acts", "rews", "infos")
    }
    np.savez_compressed("final.npz", **joined, terminal=TERMINAL, indices=np.cumsum(LENGTHS)[:-1])
    with monkeypatch.context() as patch:
        trajectory = dataclasses.make_dataclass("TrajectoryWithRew", episodes[0])
        trajectory.__module__ = "imitation.data.types"
        for name in ("imitation", "imitation.data", "imitation.data.types"):
            patch.setitem(sys.modules, name, types.SimpleNamespace(TrajectoryWithRew=trajectory))
        Path("final.pkl").write_bytes(pickle.dumps([trajectory(**each) for each in episodes]))
    assert prefilled(source) == rows_of([(3, True), (LIMIT, False), (2, False)])


@pytest.mark.slow
def test_files_that_cannot_fill_a_buffer_are_refused(prefilled):
    write_d4rl("expert.hdf5", [(3, True)], ["rewards"])
    Path("cut.hdf5").write_bytes(Path("expert.hdf5").read_bytes()[:900])
    np.savez("bare.npz", obs=np.zeros((3, 2)), acts=np.zeros((2, 1)), terminal=[True], indices=[])
    for source, says in {
        "expert.hdf5": "has no rewards",
        "cut.hdf5": "not a whole HDF5",
        "bare.npz": "no rewards",
    }.items():
        with pytest.raises(UsageError, match=says):
            prefilled(source)


@pytest.fixture
def zoo_run():
    """Saves an agent as RL Zoo does, and returns its statistics."""

    def zoo_run(frames=1):
        Path("ppo/Walk-v0_1/Walk-v0").mkdir(parents=True)
        normalizer = VecNormalize(make_vec_env(Walk))
        normalizer.obs_rms.mean[:], normalizer.obs_rms.count = [30, 40], 1e12
        env = VecFrameStack(normalizer, frames) if frames > 1 else normalizer
        StockPPO("MlpPolicy", env, policy_kwargs={"net_arch": [8]}).save("ppo/Walk-v0_1/Walk-v0.zip")
        shutil.copy("ppo/Walk-v0_1/Walk-v0.zip", "ppo/Walk-v0_1/best_model.zip")
        normalizer.save("ppo/Walk-v0_1/Walk-v0/vecnormalize.pkl")
        return normalizer

    return zoo_run


def first_means(train, source, *overrides):
    run = train(*PPO, *WALK, "env.normalize=true", f"init_from={source}", "total_timesteps=48", *overrides)
    return rlframe.load(run, "final").vec_normalize.obs_rms.mean.round(3).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["", "/best_model.zip"])
def test_init_from_finds_the_statistics_of_a_zoo_run(source, zoo_run, train):
    zoo_run()
    assert first_means(train, f"ppo/Walk-v0_1{source}") == [30, 40]


@pytest.mark.slow
def test_zoos_statistics_of_one_frame_serve_each_frame_of_a_stack(zoo_run, train):
    zoo_run(frames=2)
    assert first_means(train, "ppo/Walk-v0_1", "env.frame_stack=2") == [30, 40, 30, 40]


@pytest.mark.slow
def test_init_from_reads_the_statistics_of_older_agents(zoo_run, train):
    normalizer, file = zoo_run(), Path("ppo/Walk-v0_1/Walk-v0/vecnormalize.pkl")
    file.write_bytes(pickle.dumps(normalizer, protocol=2).replace(b"cgymnasium.spaces", b"cgym.spaces"))
    assert b"gym.spaces.box" in file.read_bytes() and first_means(train, "ppo/Walk-v0_1") == [30, 40]
    file.unlink()
    file.with_name("obs_rms.pkl").write_bytes(pickle.dumps(normalizer.obs_rms))
    assert first_means(train, "ppo/Walk-v0_1") == [30, 40]


@pytest.mark.slow
def test_init_from_reads_a_linear_ars_agent_from_before_sb3_1_7():
    weights = {"action_net.weight": torch.tensor([[0.25, -0.5]])}
    save_to_zip_file("old.zip", data={}, params={"policy": weights})
    case = [
        "algo=ars",
        *WALK,
        "env.n=1",
        "algo.n_delta=1",
        "algo.policy=LinearPolicy",
        "algo.learning_rate=1e-9",
    ]
    run = rlframe.train([*case, "total_timesteps=1", "init_from=old.zip", "callbacks=[]"])
    assert torch.allclose(rlframe.load(run).model.policy.action_net[0].weight, weights["action_net.weight"])
