"""`buffer.prefill` from each kind of source, and `export` to each, through real runs."""

import pickle
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from cases import CASES, DISCRETE, DQN, INTERRUPTIBLE, NORMALIZED, SAC, TINY, WALK
from comparing import differences, only_run, progress, status
from minari.data_collector import EpisodeBuffer
from recording import as_set, buffer_of, record
from stable_baselines3 import SAC as StockSAC
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from toys import GoalWalk, PictureWalk, Walk

import rlframe
from rlframe import RlframeError, Transitions
from rlframe.cli import export
from rlframe.config.compose import compose_job
from rlframe.config.job import Job
from rlframe.runs.folder import RunFolder
from rlframe.runs.retention import drop_checkpoints, free_disk
from rlframe.training.lifecycle import run_job

BRIEF = ["total_timesteps=30", "callbacks=[checkpoint]", "callbacks.checkpoint.keep=all"]
DEMOS = "buffer.prefill=demos.npz"


@pytest.fixture
def brief():
    """A few steps with no evaluation, and every checkpoint kept."""

    def brief(*overrides):
        own = [override for override in overrides if override not in TINY]
        return rlframe.train(
            [word for word in [*TINY, *BRIEF, *own] if not word.startswith("callbacks.eval")]
        )

    return brief


@pytest.fixture
def demos():
    transitions = record()
    transitions.save("demos.npz")
    return transitions.arrays()


@pytest.fixture(autouse=True)
def own_minari_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def statistics(folder):
    return pickle.loads((folder / "vecnormalize.pkl").read_bytes())


def test_a_prefill_is_all_there_covers_the_warm_up_and_seeds_the_statistics(brief, demos, capsys):
    run = brief(*SAC, *WALK, DEMOS, "env.n=20", "total_timesteps=60", NORMALIZED, "algo.replay_ratio=0.1")

    assert as_set(buffer_of(run, 0)) == as_set(demos)
    assert "19 transitions are repeated" in capsys.readouterr().out
    assert (status(run)["buffer_rows"], status(run)["n_updates"]) == (80 + 60, 6)
    seeded = statistics(run / "checkpoints/0")
    assert seeded.obs_rms.count == pytest.approx(61 + 20, abs=0.01)  # and the envs' first observations
    assert seeded.ret_rms.count == pytest.approx(61, abs=0.01) and seeded.ret_rms.mean < 0


def test_sources_add_up_and_a_fraction_of_one_never_forgets(brief, demos):
    record(seed=1, steps=20).save("more.npz")
    sized = [override for override in SAC if not override.startswith("buffer.size")]
    both = "buffer.prefill=[demos.npz,more.npz]"
    run = brief(*sized, *WALK, both, "buffer=fraction", "algo.n_steps=3", "env.n=7", "log_every=7")

    assert as_set(buffer_of(run)) > as_set(demos) | as_set(Transitions.load("more.npz").arrays())
    assert status(run)["buffer_rows"] == status(run)["buffer_capacity"]
    assert [int(row["buffer/oldest_age"]) for row in progress(run)] == [7, 14, 21, 28, 35]


def test_age_stops_at_the_capacity_once_the_prefill_is_overwritten(brief, demos):
    run = brief(*SAC, *WALK, DEMOS, "buffer.size=63", "total_timesteps=90", "log_every=30")

    assert [(int(row["buffer/oldest_age"]), float(row["buffer/fill"])) for row in progress(run)] == [
        (30, 1),
        (60, 1),
        (63, 1),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "env"),
    [
        ("dqn", Walk(discrete=True)),
        ("own-buffer", Walk()),
        ("dict", PictureWalk(with_vector=True)),
        ("dqn-lean", Walk(discrete=True)),
    ],
)
def test_other_spaces_and_buffer_classes_take_a_prefill_and_export_it(brief, case, env):
    demos = record(env)
    demos.save("demos.npz")
    run = brief(*CASES[case], DEMOS, "total_timesteps=12", "algo.batch_size=2")
    export.main([str(run / "checkpoints/0"), "--out", "out.npz"])
    exported, given = dict(np.load("out.npz")), demos.arrays()

    assert status(run)["n_updates"] > 0
    np.testing.assert_allclose(np.unique(exported["actions"]), np.unique(given["actions"]), atol=1e-6)
    again = brief(*CASES[case], "buffer.prefill=out.npz", "total_timesteps=3")
    # The user's class fades its rewards in `add`, which a prefill must go through.
    assert (as_set(buffer_of(again, 0)) == as_set(exported)) == (case != "own-buffer")


@pytest.mark.slow
def test_her_works_at_twenty_envs_with_and_without_demonstrations(brief, capsys):
    her = [*SAC, "env.id=toys:GoalWalk-v0", "buffer.her=true", "env.n=20", "buffer.size=440"]
    run = brief(*her, "total_timesteps=400", "algo.replay_ratio=0.05")
    assert "up to 220 transitions (11 steps x 20 envs)" in capsys.readouterr().out
    assert status(run)["n_updates"] == 10  # from the end of the first episodes

    with pytest.raises(RlframeError, match=r"two episodes.*buffer.size=440"):
        brief(*her, "buffer.size=420")

    record(GoalWalk(length=11), steps=55).save("demos.npz")
    prefilled = brief(*her, DEMOS, "total_timesteps=100", "algo.replay_ratio=0.05")
    assert status(prefilled)["n_updates"] == 5
    with pytest.raises(RlframeError, match="holds no infos"):
        brief(*her, DEMOS, "buffer.kwargs.copy_info_dict=true")

    export.main([str(run), "--out", "her.pkl", "--n-envs", "1"])
    stock = StockSAC(
        "MultiInputPolicy", gym.make("toys:GoalWalk-v0"), buffer_size=50, replay_buffer_class=HerReplayBuffer
    )
    stock.load_replay_buffer("her.pkl")
    assert len(stock.replay_buffer.sample(64).rewards) == 64
    assert np.count_nonzero(stock.replay_buffer.ep_length) == 400


def stock_sac(n_envs, size):
    env = make_vec_env(Walk, n_envs, seed=0)
    return StockSAC(
        "MlpPolicy", env, buffer_size=size, learning_starts=10**6, policy_kwargs={"net_arch": [8]}
    )


@pytest.mark.parametrize("size", [1000, 60], ids=["part-full", "wrapped"])
def test_sb3s_own_pickle_of_another_env_count(brief, size):
    stock = stock_sac(4, size).learn(100)
    stock.save_replay_buffer("stock")
    theirs, rows = stock.replay_buffer, min(100, size)
    expected = {
        name: getattr(theirs, name).reshape(size, -1)[:rows]
        for name in ("observations", "next_observations", "rewards")
    }
    expected["actions"] = 2 * theirs.actions.reshape(size, 1)[:rows]
    expected["terminations"] = (theirs.dones - theirs.timeouts).ravel()[:rows]

    assert theirs.timeouts.any()
    assert as_set(buffer_of(brief(*SAC, *WALK, "buffer.prefill=stock.pkl"), 0)) == as_set(expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minaris_own_dataset_by_id_or_folder(brief, demos, tmp_path):
    episodes = [
        EpisodeBuffer(
            observations=np.vstack([demos["observations"][rows], demos["next_observations"][rows][-1:]]),
            **{name: demos[name][rows] for name in ("actions", "rewards", "terminations", "truncations")},
        )
        for rows in map(slice, [0, 17, 34, 51, 60], [17, 34, 51, 60, 61])
    ]
    spaces = {"observation_space": Walk().observation_space, "action_space": Walk().action_space}
    minari.create_dataset_from_buffers("walk/random-v0", episodes, **spaces)
    run = brief(*SAC, *WALK, "buffer.prefill=minari:walk/random-v0")

    assert as_set(buffer_of(run, 0)) == as_set(demos)
    assert brief(*SAC, *WALK, "buffer.prefill=walk/random-v0") == run
    shutil.move(tmp_path / "minari/walk/random-v0", "elsewhere")
    assert brief(*SAC, *WALK, "buffer.prefill=elsewhere") == run


@pytest.mark.slow
def test_a_run_and_each_of_its_exports_hold_the_same_transitions(brief):
    run = brief(*SAC, *WALK, "total_timesteps=90", "buffer.size=72", "algo.learning_starts=90")
    expected = as_set(buffer_of(run))
    for out in ("out.npz", "minari:walk/mine-v1", "dataset", "out.pkl"):
        export.main([str(run), "--out", out])

    assert len(expected) == 72
    for source in (run, "out.npz", "minari:walk/mine-v1", "dataset", "out.pkl"):
        again = brief(*SAC, *WALK, f"buffer.prefill={source}", "env.n=5", "total_timesteps=5")
        assert as_set(buffer_of(again, 0)) == expected, source
    dataset = minari.load_dataset("walk/mine-v1")
    assert dataset.total_steps == 72 and "walk/mine-v1" in minari.list_local_datasets()
    assert all(episode.truncations[-1] != episode.terminations[-1] for episode in dataset)

    export.main([str(run), "--out", "out.pkl", "--n-envs", "2", "--size", "200", "--force"])
    stock = stock_sac(2, 10)
    stock.load_replay_buffer("out.pkl")
    stock.learn(10)
    assert stock.replay_buffer.size() == (72 + 10) // 2 and b"rlframe" not in Path("out.pkl").read_bytes()

    for arguments, message in [
        (["--out", "out.npz"], "exists already"),
        (["--out", "dataset", "--force"], "folder that exists"),
        (["--out", "out.csv"], "--format"),
        (["--out", "new.npz", "--n-envs", "2"], "only to a .pkl"),
    ]:
        with pytest.raises(RlframeError, match=message):
            export.main([str(run), *arguments])


@pytest.mark.slow
def test_a_bad_source_leaves_no_folder(brief, demos, tmp_path):
    Path("other.pkl").write_bytes(pickle.dumps({"obs": 1}))
    for overrides, message in [
        ([*SAC, *WALK, DEMOS, "buffer.size=50"], "row 48 is the first that does not fit.*buffer.size=63"),
        ([*SAC, DEMOS], r"demos.npz: observations: row 0 has shape \(2,\)"),
        ([*DQN, *DISCRETE, DEMOS], "actions: row 0"),
        ([*SAC, "env.id=toys.GoalWalk", DEMOS], "this env needs observations/"),
        ([*SAC, *WALK, "buffer.prefill=other.pkl"], "holds a dict"),
    ]:
        with pytest.raises(RlframeError, match=message):
            brief(*overrides)

    assert not (tmp_path / "outputs").exists()


def test_a_source_edited_while_the_run_was_queued_is_refused(demos, tmp_path):
    job = compose_job([*TINY, *SAC, *WALK, DEMOS])
    record(seed=1).save("demos.npz")
    with pytest.raises(RlframeError, match="has changed since"):
        run_job(job, RunFolder(tmp_path / "run"))


@pytest.mark.slow
def test_a_live_damaged_or_pruned_run_is_explained(brief):
    folder = RunFolder(brief(*SAC, *WALK))
    prefill = [*SAC, *WALK, f"buffer.prefill={folder}"]
    with folder.claimed(), pytest.raises(RlframeError, match=r"still training.*checkpoints/30"):
        brief(*prefill)
    next(folder.buffer.iterdir()).write_bytes(b"short")
    with pytest.raises(RlframeError, match="missing or damaged"):
        brief(*prefill)
    free_disk(folder)
    with pytest.raises(RlframeError, match=r"pruned.*init_from="):
        brief(*prefill)
    drop_checkpoints(folder, folder.checkpoint_steps())
    with pytest.raises(RlframeError, match=r"no checkpoint.*init_from="):
        brief(*prefill)


@pytest.mark.slow
def test_killed_before_its_first_step_is_stored_it_resumes_exactly_without_the_source(
    train, start, demos, tmp_path
):
    case = [override for override in CASES["sac-n-step"] if not override.startswith("buffer.size")]
    case += [DEMOS, "buffer=fraction", "buffer.fraction=0.5", "total_timesteps=150"]
    undisturbed = train(*case, out="undisturbed")
    for step in (1, 120):
        command = start(*case, kill_at=("step", step))
        assert command.wait() == -signal.SIGKILL, command.output
    Path("demos.npz").unlink()
    folder = RunFolder(only_run(tmp_path / "outputs"))
    resumed = run_job(Job(folder.read_settings()), folder)

    assert (resumed.resumes, resumed.exact) == (2, True)
    assert differences(folder.path, undisturbed) == []


@pytest.mark.slow
def test_statistics_that_were_not_saved_are_estimated_from_the_buffer(train, interrupt):
    case = [
        *SAC,
        *WALK,
        NORMALIZED,
        INTERRUPTIBLE,
        "total_timesteps=63",
        "callbacks.checkpoint.save_vecnormalize=false",
    ]
    saved = buffer_of(interrupt(60, *case))["observations"]
    run = train(*case)

    assert "estimated from the replay buffer" in status(run)["inexact_reasons"][0]
    assert statistics(run / "final").obs_rms.count > 60
    np.testing.assert_allclose(statistics(run / "final").obs_rms.mean, saved.mean(axis=0), atol=0.3)
