"""Vector envs of each kind and autoreset mode: the data that they give, and whole runs on them."""

import json
import signal
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from cases import DQN, INTERRUPTIBLE, PPO
from comparing import differences, episodes, only_run, progress, status
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer
from vector_toys import LIMIT, OBSERVATIONS
from watchers import seen

import rlframe
from rlframe.callbacks.reset_steps import mend_replay_buffer
from rlframe.cli import eval as eval_verb
from rlframe.cli import export
from rlframe.config.schema import EnvSettings
from rlframe.envs.factory import make_recipe
from rlframe.envs.pool import EnvPool
from rlframe.errors import UsageError

MODES = [mode.value for mode in gym.vector.AutoresetMode]
KINDS = {
    **{f"sync-{mode}": ("sync", {"mode": mode}) for mode in MODES},
    **{f"by-hand-{mode}": ("Counters", {"mode": mode}) for mode in MODES},
    **{f"torch-{mode}": ("TorchCounters", {"mode": mode}) for mode in MODES},
    "undeclared-SameStep": ("Counters", {"mode": "SameStep", "declared": False}),
    "undeclared-NextStep": ("Counters", {"declared": False}),
    "talkative-NextStep": ("Counters", {"flaw": "says too much"}),
    "async": ("in_processes", {}),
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
    mend_replay_buffer(buffer, is_reset, np.random.default_rng(added))
    assert set(buffer.rewards[before < 0]) <= set(before[before > 0])
    assert np.array_equal(buffer.rewards[before >= 0], before[before >= 0])
    assert np.array_equal(buffer.observations[..., 0], buffer.rewards)
    assert np.array_equal(buffer.timeouts, before < 0)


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
    ("case", "restore"), [("by-hand-NextStep", "snapshot"), ("cartpole", "snapshot"), ("lstm", "replay")]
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
def test_cartpole_learns_and_is_filmed(tmp_path):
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
        ({"id": "vector_toys.sync", "workers": 2}, "cannot share out"),
        ({"id": "vector_toys.sync", "seed_resets": True}, "env.seed_resets=false"),
        ({"id": "vector_toys.sync", "wrappers": ["gymnasium.wrappers.FlattenObservation"]}, "vector.Flatten"),
        ({"kwargs": {"mode": "Disabled", "flaw": "ignores the mask"}}, "reset_mask"),
        ({"kwargs": {"mode": "SameStep", "flaw": "no last observation"}}, "final_obs"),
        (
            {"kwargs": {"mode": "SameStep", "flaw": "no last observation", "declared": False}},
            "autoreset_mode",
        ),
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
