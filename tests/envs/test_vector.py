"""Vector envs of each kind and autoreset mode: the data that they give, and whole runs on them."""

import json
import re
import signal
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from cases import DQN, INTERRUPTIBLE, PPO
from comparing import differences, episodes, only_run, progress, status
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib.common.recurrent.buffers import RecurrentRolloutBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from vector_toys import LIMIT, OBSERVATIONS
from watchers import seen

import rlframe
from rlframe.callbacks.collected_data import replace_in_replay_buffer, replace_in_rollout
from rlframe.cli import eval as eval_verb
from rlframe.cli import export
from rlframe.config.schema import EnvSettings
from rlframe.envs.factory import make_recipe
from rlframe.envs.pool import EnvPool
from rlframe.errors import RunError, UsageError

MODES = [mode.value for mode in gym.vector.AutoresetMode]
KINDS = {
    **{f"sync-{mode}": ("sync", {"mode": mode}) for mode in MODES},
    **{f"by-hand-{mode}": ("Counters", {"mode": mode}) for mode in MODES},
    **{f"torch-{mode}": ("TorchCounters", {"mode": mode}) for mode in MODES},
    "undeclared-SameStep": ("Counters", {"mode": "SameStep", "declared": False}),
    "undeclared-NextStep": ("Counters", {"declared": False}),
    "talkative-NextStep": ("Counters", {"flaw": "says too much"}),
    "async": ("in_processes", {}),
    "async-by-pipes": ("in_processes", {"shared_memory": False}),
    "in-place": ("in_place", {}),
    "stateful-wrapper": ("with_statistics", {}),
    "sb3": ("sb3", {}),
    "sb3-monitored": ("sb3", {"monitored": True}),
}
CARTPOLE = ["env.id=CartPole-v1", "env.vector=true"]


def overrides(kind):
    name, kwargs = KINDS[kind]
    return [f"env.id=vector_toys.{name}", *(f"env.kwargs.{key}={value}" for key, value in kwargs.items())]


def pool(env_id, n=3, **settings):
    env = EnvPool(make_recipe(EnvSettings(id=env_id, **settings)), n, settings.get("workers", 0), seed=0)
    env.seed(0)
    return closing(env)


# A whole run for each way in which the data can come.
WAYS = ["by-hand-NextStep", "sync-NextStep", "torch-SameStep", "by-hand-Disabled", "sb3"]


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_each_step_is_a_transition_or_is_marked(kind, n):
    name, kwargs = KINDS[kind]
    with pool(f"vector_toys.{name}", n, kwargs=kwargs) as env:
        before, ends, marked = env.reset(), set(), 0
        for _ in range(80):
            after, rewards, dones, infos = env.step(np.zeros(n, int))
            for row, info in enumerate(infos):
                if "is_reset_step" in info:
                    marked += 1
                    assert dones[row] and after[row, 1] == 0 and "episode" not in info
                    continue
                _, step, end = following = before[row] + [0, 1, 0]
                assert np.array_equal(info["terminal_observation"] if dones[row] else after[row], following)
                assert (rewards[row], info["cost"], dones[row]) == (step, step, step in (end, LIMIT))
                assert ("episode" in info) == dones[row]
                if dones[row]:
                    ends.add(info["TimeLimit.truncated"])
                    assert info["TimeLimit.truncated"] == (step != end)
                    assert (info["episode"]["r"], info["episode"]["l"]) == (step * (step + 1) / 2, step)
            before = after
        assert ends == {True, False}
        has_no_mask = kind in (
            "by-hand-NextStep",
            "torch-NextStep",
            "undeclared-NextStep",
            "talkative-NextStep",
            "stateful-wrapper",
            "async-by-pipes",
        )
        assert bool(marked) == (has_no_mask and n > 1)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", WAYS)
def test_on_policy_returns_bootstrap_from_the_true_last_observation(kind, train):
    seen().clear()
    watch = "+callbacks.watch._target_=watchers.Rollouts"
    train(*PPO, *overrides(kind), watch, "algo.gae_lambda=0", "algo.gamma=0.5", "total_timesteps=140")
    observations, returns, next_values = map(np.concatenate, zip(*seen(), strict=True))
    steps, ends = observations[..., 1] + 1, observations[..., 2]
    assert (steps <= np.minimum(ends, LIMIT)).all() and (steps == LIMIT).any()
    assert returns == pytest.approx(steps + 0.5 * next_values * (steps != ends), abs=1e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", WAYS)
def test_a_replay_buffer_holds_only_transitions(kind, train):
    run = train(*DQN, *overrides(kind), "algo.train_every=12", "total_timesteps=300", "env.normalize=true")
    export.main([str(run), "--out", "buffer.npz"])
    data = np.load("buffer.npz")
    _, steps, ends = data["next_observations"].T
    assert data["next_observations"] == pytest.approx(data["observations"] + [0, 1, 0], abs=1e-4)
    assert np.array_equal(data["rewards"], steps.round()) and len(steps) == 201
    assert np.array_equal(data["terminations"], steps.round() == ends.round())
    assert (data["truncations"] | data["terminations"])[steps.round() == LIMIT].all()


@given(st.data(), st.integers(2, 5), st.integers(1, 12))
def test_mending_a_buffer_copies_only_real_transitions(data, size, added):
    buffer = ReplayBuffer(size * 3, OBSERVATIONS, gym.spaces.Discrete(2), "cpu", n_envs=3)
    newest = data.draw(st.integers(1, added))
    rows = st.lists(st.booleans(), min_size=3, max_size=3).filter(lambda row: not all(row))
    is_reset = np.array(data.draw(st.lists(rows, min_size=newest, max_size=newest)))
    for step, row in enumerate([*np.zeros((added - newest, 3), bool), *is_reset]):
        names = np.where(row, -1, 3 * step + np.arange(3) + 1)
        buffer.add(np.repeat(names, 3).reshape(3, 3), np.zeros((3, 3)), np.zeros(3), names, row, [{}] * 3)
    before = buffer.rewards.copy()
    replace_in_replay_buffer(buffer, is_reset, np.random.default_rng(added))
    assert set(buffer.rewards[before < 0]) <= set(before[before > 0])
    assert np.array_equal(buffer.rewards[before >= 0], before[before >= 0])
    assert np.array_equal(buffer.observations[..., 0], buffer.rewards)
    assert np.array_equal(buffer.timeouts, before < 0)


@pytest.mark.parametrize(("has_a_start", "expected"), [(True, (1, 11, 21)), (False, (4, 4, 22))])
def test_an_lstm_gets_no_copy_that_needs_a_memory(has_a_start, expected):
    buffer = RecurrentRolloutBuffer(2, OBSERVATIONS, gym.spaces.Discrete(2), (2, 1, 2, 1), "cpu", n_envs=2)
    names = np.array([[1, 2], [3, 4]])
    buffer.values[:], buffer.returns[:], buffer.advantages[:] = names, names + 10, names + 20
    buffer.episode_starts[:] = [[has_a_start, 0], [0, 1]]
    replace_in_rollout(buffer, names == 4, np.random.default_rng(0))
    assert (buffer.values[1, 1], buffer.returns[1, 1], buffer.advantages[1, 1]) == expected


def test_gymnasiums_cartpole_keeps_to_its_physics_across_resets():
    with pool("CartPole-v1", 8, vector=True, kwargs={"max_episode_steps": 15}) as env:
        before, lengths = env.reset(), []
        for actions in np.random.default_rng(0).integers(2, size=(100, 8)):
            after, rewards, dones, infos = env.step(actions)
            following = np.array(
                [info.get("terminal_observation", after[row]) for row, info in enumerate(infos)]
            )
            assert following[:, 0] == pytest.approx(before[:, 0] + 0.02 * before[:, 1], abs=1e-6)
            assert (rewards == 1).all() and (abs(after[dones]) <= 0.05).all()
            before, lengths = after, lengths + [info["episode"]["l"] for info in infos if "episode" in info]
    assert min(lengths) < max(lengths) == 15


@pytest.mark.parametrize("kwargs", [{}, {"mode": "SameStep"}, {"in_processes": True}])
def test_a_whole_number_in_one_envs_info_does_not_round_the_others(kwargs):
    with pool("vector_toys.fines", kwargs=kwargs) as env:
        env.reset()
        for _ in range(2 * LIMIT):
            infos = env.step(np.array([0, 1, 0]))[3]
            assert [(info["fine"], info["hits"]) for info in infos] == [(0, 0), (0.75, 2), (0, 0)]


@pytest.mark.parametrize(
    ("env_id", "settings", "names"),
    [
        ("normalising", {}, ["NormalizeReward"]),
        ("normalising", {"kwargs": {"inside": True}}, ["NormalizeObservation"]),
        ("sync", {"wrappers": ["gymnasium.wrappers.vector.NormalizeObservation"]}, ["NormalizeObservation"]),
        ("sync", {"wrappers": ["gymnasium.wrappers.vector.NormalizeReward"]}, []),
        ("Counter", {"wrappers": ["gymnasium.wrappers.NormalizeObservation"]}, ["NormalizeObservation"]),
        ("Counter", {"wrappers": ["gymnasium.wrappers.NormalizeReward"]}, []),
    ],
)
def test_statistics_that_evaluation_would_lack_get_a_warning(env_id, settings, names):
    with pool(f"vector_toys.{env_id}", **settings) as env:
        assert re.findall(r"under (\w+), .*env.normalize=true", "\n".join(env.description.warnings)) == names


def test_nan_in_a_last_observation_is_cleared_unless_its_value_is_needed():
    with pool("vector_toys.BlowsUp") as env:
        env.reset()
        *_, (*_, infos) = [env.step(np.zeros(3, int)) for _ in range(3)]
        assert [info["terminal_observation"][:2].tolist() for info in infos] == [[0, 3]] * 3
    with pool("vector_toys.BlowsUp", kwargs={"truncates": True}) as env:
        env.reset()
        with pytest.raises(RunError, match=r"NaN, in observation\[0\], after the action 0"):
            for _ in range(3):
                env.step(np.zeros(3, int))


@pytest.mark.parametrize(
    ("more", "says"),
    [
        (["env.vec_wrappers=[stable_baselines3.common.vec_env.VecMonitor]"], "log each as an episode"),
        (
            ["algo.optimize_memory_usage=true", "buffer.kwargs.handle_timeout_termination=false"],
            "Remove that and algo.optimize_memory_usage",
        ),
    ],
)
def test_what_would_take_a_reset_step_for_data_is_refused(more, says, train):
    with pytest.raises(UsageError, match=says):
        train(*DQN, *overrides("by-hand-NextStep"), *more)


@pytest.mark.slow
def test_n_step_returns_of_stacked_frames_stop_at_a_reset_step(train):
    seen().clear()
    case = [*DQN, *overrides("by-hand-NextStep"), "algo.n_steps=3", "algo.gamma=0.5", "env.frame_stack=2"]
    train(*case, "total_timesteps=300", "+callbacks.watch._target_=watchers.Samples")
    ((batch),) = seen()
    before, after = (each.numpy().reshape(-1, 2, 3) for each in (batch.observations, batch.next_observations))
    first, last = before[:, 1, 1], after[:, 1, 1]
    assert np.array_equal(after[:, :, 0], before[:, [1, 1], 0]) and set(last - first) == {1, 2, 3}
    assert np.array_equal(before[:, 0], (before[:, 1] - [0, 1, 0]) * (first > 0)[:, None])
    returns = sum(0.5**ahead * (first + ahead + 1) * (first + ahead < last) for ahead in range(3))
    assert np.array_equal(batch.rewards.ravel(), returns)
    assert np.array_equal(batch.dones.ravel(), last == after[:, 1, 2])


def test_returns_are_summed_beneath_vector_wrappers():
    clip = {"_target_": "gymnasium.wrappers.vector.ClipReward", "max_reward": 1}
    with pool("vector_toys.sync", wrappers=[clip]) as env:
        env.reset()
        steps = [env.step(np.zeros(3, int)) for _ in range(LIMIT)]
        assert not env.description.has_reset_steps
    found = [info["episode"] for *_, infos in steps for info in infos if "episode" in info]
    assert all(each["r"] == each["l"] * (each["l"] + 1) / 2 for each in found) and found
    assert all((rewards == 1).all() for _, rewards, *_ in steps)


@pytest.mark.parametrize("name", ["sync", "in_processes", "sb3"])
def test_attributes_and_methods_reach_the_envs_inside(name):
    with pool(f"vector_toys.{name}") as env:
        env.set_attr("level", 4)
        assert env.env_method("raise_level", 2) == env.get_attr("level") == [6] * 3
        assert env.has_attr("level") and not env.has_attr("nothing")


def test_an_env_that_is_vectorised_itself_is_reached_whole():
    with pool("CartPole-v1", vector=True) as env:
        env.set_attr("gravity", 5.0)
        assert env.get_attr("gravity") == [5.0] * 3
        with pytest.raises(UsageError, match="Leave out indices"):
            env.set_attr("gravity", 1.0, indices=[0])


RESUMED = {
    "cartpole": [*PPO, *CARTPOLE],
    "cartpole-worker": [*DQN, *CARTPOLE, "env.workers=1"],
    "lstm": [
        *PPO,
        *overrides("by-hand-NextStep"),
        "algo=recurrent_ppo",
        "algo.policy_kwargs.lstm_hidden_size=4",
    ],
    **{kind: [*DQN, *overrides(kind), "env.frame_stack=2", "+env.metrics.cost=mean"] for kind in KINDS},
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("case", "restore"),
    [
        ("by-hand-NextStep", "snapshot"),
        ("in-place", "snapshot"),
        ("cartpole", "snapshot"),
        ("lstm", "replay"),
    ],
)
def test_an_interruption_leaves_no_trace(case, restore, train, interrupt):
    case = [*RESUMED[case], INTERRUPTIBLE, f"env.restore={restore}", "total_timesteps=210"]
    interrupt(130, *case)
    run = train(*case)
    assert (status(run)["verified"]["envs_by"], status(run)["inexact_reasons"]) == (restore, [])
    assert differences(run, train(*case, out="undisturbed")) == []


@pytest.mark.slow
@pytest.mark.parametrize("case", ["cartpole-worker", "async", "sb3"])
def test_a_kill_leaves_no_trace(case, start, train, tmp_path):
    assert start(*RESUMED[case], kill_at=("step", 250)).wait() == -signal.SIGKILL
    assert start(*RESUMED[case]).wait() == 0
    run = only_run(tmp_path / "outputs")
    assert (status(run)["resumes"], status(run)["inexact_reasons"]) == (1, [])
    assert differences(run, train(*RESUMED[case], out="undisturbed")) == []


@pytest.mark.slow
def test_evaluation_plays_the_same_episodes_in_a_factory_that_needs_its_own_count(train, capsys):
    run = train(*PPO, "env.id=vector_toys.pairs", "callbacks.eval.episodes=5", "total_timesteps=280")
    saved = np.load(run / "evaluations.npz")
    lengths = saved["ep_lengths"]
    assert lengths.shape == (2, 5) and (lengths == lengths[0]).all() and len(set(lengths[0])) > 1
    assert np.array_equal(saved["results"], lengths * (lengths + 1) / 2)
    agent = rlframe.load(run)
    assert agent.predict(agent.make_env().reset(seed=0)[0])[0].shape == (3,)
    capsys.readouterr()
    eval_verb.main([str(run), "--json", "--episodes", "7"])
    assert len(json.loads(capsys.readouterr().out)["returns"]) == 7


def test_agents_are_evaluated_in_the_number_that_they_train_in(train):
    run = train(*PPO, "env.id=vector_toys.Crowd", "callbacks.eval.episodes=5", "total_timesteps=48")
    saved = np.load(run / "evaluations.npz")
    assert (saved["results"] / saved["ep_lengths"]).tolist() == [[3] * 5]


@pytest.mark.slow
def test_cartpole_learns_and_records_a_video(tmp_path):
    import imageio.v2 as imageio

    run = rlframe.train(["algo=ppo", *CARTPOLE, "total_timesteps=40_000"])
    assert status(run)["best_return"] > 400
    eval_verb.main([str(run), "--video", "film.mp4", "--episodes=2", "--env-kwarg", "max_episode_steps=12"])
    assert imageio.get_reader("film.mp4").count_frames() == 24


@pytest.mark.slow
def test_ales_vector_env_scores_whole_games_and_resumes(train, interrupt):
    case = ["algo=a2c", "env.id=ALE/SpaceInvaders-v5", "env.vector=true", "env.n=2", "total_timesteps=1500"]
    case += ["algo.policy=MlpPolicy", "threads=1", "callbacks.eval.every=5000", "callbacks.eval.episodes=1"]
    case += ["callbacks.checkpoint.every=1000", "+env.metrics.lives=min", INTERRUPTIBLE]
    interrupt(300, *case)
    run = train(*case)
    assert (status(run)["verified"]["envs_by"], status(run)["inexact_reasons"]) == ("replay", [])
    assert episodes(run) and all(float(each["r"]) % 5 == 0 == float(each["lives"]) for each in episodes(run))
    assert rlframe.load(run).model.observation_space.shape == (4, 84, 84)
    eval_verb.main([str(run), "--video", "film.mp4"])


def test_too_many_envs_for_the_total_get_a_note(train):
    run = train(*PPO, *CARTPOLE, "env.n=16", "total_timesteps=256", "callbacks.eval.episodes=1")
    assert "env.n=16 leaves each env 16 steps" in (run / "train.log").read_text()
    assert "raise total_timesteps to 24,000" in (run / "train.log").read_text() and progress(run)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"id": "Pendulum-v1", "vector": True}, "no vector implementation"),
        ({"id": "vector_toys.without_num_envs"}, "takes no argument num_envs"),
        ({"id": "stable_baselines3.common.env_util.make_vec_env"}, "needs the argument env_id"),
        ({"id": "vector_toys.pairs", "n": 4}, "asked for num_envs=4, and gave 3"),
        ({"id": "vector_toys.normalised"}, "set env.normalize=true"),
        ({"id": "vector_toys.sync", "kwargs": {"num_envs": 2}}, "Set env.n"),
        ({"id": "vector_toys.sync", "workers": 2}, "cannot split"),
        ({"id": "vector_toys.sync", "seed_resets": True}, "env.seed_resets=false"),
        ({"id": "vector_toys.sync", "wrappers": ["gymnasium.wrappers.FlattenObservation"]}, "vector.Flatten"),
        ({"kwargs": {"mode": "Disabled", "flaw": "ignores the mask"}}, "reset_mask"),
        ({"kwargs": {"mode": "SameStep", "flaw": "no last observation"}}, "final_obs"),
        (
            {"kwargs": {"mode": "SameStep", "flaw": "no last observation", "declared": False}},
            "autoreset_mode",
        ),
        ({"kwargs": {"mode": "SameStep", "flaw": "no copy"}}, "Copy the last observations"),
        ({"id": "vector_toys.forgetful_sb3"}, r'Put it in info\["terminal_observation"\]'),
        ({"kwargs": {"flaw": "a row short"}}, r"shape \(3, 3\), and are an array of shape \(2, 3\)"),
    ],
)
def test_what_cannot_give_right_data_is_refused(settings, says):
    settings = {"id": "vector_toys.Counters", "n": 3} | settings
    with pytest.raises(UsageError, match=says):
        recipe = make_recipe(EnvSettings(**settings))
        with closing(EnvPool(recipe, settings["n"], 0, seed=0)) as env:
            env.seed(0)
            env.reset()
            for _ in range(50):
                env.step(np.zeros(3, int))
