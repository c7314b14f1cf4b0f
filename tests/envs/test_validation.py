"""A mistake gets a few lines with the fix, and an oddity that is no mistake works."""

import re
import shlex
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from cases import DQN, PPO
from comparing import only_run, status
from gymnasium.spaces import Discrete

import rlframe
from rlframe.cli import export
from rlframe.cli.terminal import reporting_errors
from rlframe.config.schema import EnvSettings
from rlframe.envs.factory import make_recipe
from rlframe.envs.pool import EnvPool
from rlframe.errors import RunError, UsageError

BRIEF = "total_timesteps=48"


def played(name, **settings):
    """The returns of some episodes."""
    with closing(EnvPool(make_recipe(EnvSettings(id=f"mistaken.{name}", **settings)), 1, 0, seed=0)) as env:
        env.seed(0)
        env.reset()
        for _ in range(60):
            env.step(np.zeros(1, int))
        return env.env_method("get_episode_rewards")[0]


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    ("name", "settings", "says"),
    [
        (
            "FourValues",
            {},
            "FourValues: step must return five values.* returned 4 values.\nTo port.*\n.*shimmy",
        ),
        ("FourValuesLater", {}, "step must return five values"),
        ("ResetWithoutSeed", {}, r"reset must take seed and options, and is defined as reset\(\)"),
        ("ResetWithoutInfo", {}, r"reset must return two values.* an array of shape \(2,\)"),
        ("NotAnEnv", {}, "must give a gymnasium.Env, and gave an instance of mistaken.NotAnEnv.\nTo port"),
        ("NoActionSpace", {}, "action_space must be one of gymnasium.spaces"),
        ("Sound", {"wrappers": ["mistaken.OldWrapper"]}, "The wrapper OldWrapper: step must return five"),
        ("Sound", {"kwargs": {"observation": [1, 2, 3]}}, r"has the shape \(2,\), and an observation \(3,\)"),
        ("Sound", {"kwargs": {"observation": None}}, "and an observation is None"),
        ("Sound", {"kwargs": {"reward": None}}, "a reward must be one number, and step returned None"),
        ("Sound", {"kwargs": {"info": None}}, "info must be a dict, and is None"),
        ("TwoObjectives", {}, r"array of shape \(2,\).\n.*LinearReward"),
        ("Image", {"kwargs": {"flaw": "channels first"}}, r"\(40, 40, 3\), and an observation \(3, 40, 40\)"),
        ("Image", {"kwargs": {"flaw": "0 to 1"}}, r"holds whole numbers \(uint8\).* float64 from 0 to 1"),
    ],
)
def test_a_mistake_is_named(name, settings, says):
    with pytest.raises(UsageError, match=says):
        played(name, **settings)


def test_one_that_shows_at_once_leaves_no_folder(train, tmp_path):
    with pytest.raises(UsageError, match="step must return five values"):
        train(*PPO, "env.id=mistaken.FourValues")
    assert not list(tmp_path.rglob("status.json"))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        ("Sound env.kwargs={after:50,observation:[1,2,3]}", r"an observation \(3,\)"),
        (
            "Sound env.kwargs={after:50,observation:[1,nan]}",
            r"Sound gave an observation with NaN, in observation\[1\]",
        ),
    ],
)
def test_a_late_mistake_keeps_the_run(overrides, says, train, tmp_path):
    with pytest.raises(RunError, match=says):
        train(*DQN, *f"env.id=mistaken.{overrides}".split(), "callbacks.eval.every=1000")
    run = only_run(tmp_path / "outputs")
    assert status(run)["state"] == "failed" and rlframe.load(run).model.num_timesteps == 99


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*WARN")
def test_nan_in_a_last_observation_is_not_blamed_on_the_learning_rate(train):
    with pytest.raises(RunError, match="The env gave an observation with NaN"):
        train(*DQN, "env.id=mistaken.Sound", "env.kwargs={ends:true,observation:[1,nan]}")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("env", "says"),
    [
        ("env.id=mistaken.Image env.kwargs.side=15", r"15x15.*CNN.*36x36.*\n.*(algo.policy=\w+)$"),
        ("env.id=mistaken.Mission env.wrappers=[mistaken.clipped]", "('env.wrappers=.mistaken.clipped,.*')$"),
    ],
)
def test_a_hint_works_when_followed(env, says, train):
    with pytest.raises(UsageError) as refusal:
        train(*PPO, *env.split(), BRIEF)
    hint = re.search(says, str(refusal.value))[1]
    assert status(train(*PPO, *env.split(), BRIEF, *shlex.split(hint)))["state"] == "finished"


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    ("name", "settings", "score"),
    [
        ("Sound", {"kwargs": {"reward": np.array([2.5])}}, 10.5),
        ("TwoObjectives", {"wrappers": ["mistaken.weighted"]}, 63),
        ("TwoObjectives", {"wrappers": ["mistaken.weighted", "mistaken.clipped"]}, 63),
    ],
)
def test_a_reward_is_summed_where_it_first_is_one_number(name, settings, score):
    assert played(name, **settings) == [score] * 6


@pytest.mark.slow
def test_discrete_spaces_may_start_anywhere(train):
    case = [
        *DQN,
        "env.id=mistaken.Signed",
        "algo.gamma=0",
        "algo.learning_rate=0.03",
        "algo.replay_ratio=0.5",
    ]
    run = train(*case)
    agent = rlframe.load(run, "final")
    assert agent.predict(np.array([-1, 0, 1]))[0].tolist() == [4, 5, 6] and agent.predict(-1)[0] == 4
    assert agent.model.action_space.start == 0 and status(run)["eval_return"] == 9

    export.main([str(run), "--out", "first.npz"])
    data = np.load("first.npz")
    assert np.array_equal(data["rewards"], data["actions"] == data["observations"] + 5)
    for source in ("first.npz", run):
        filled = train(*case, f"buffer.prefill={source}", "total_timesteps=3", "buffer.size=300")
        export.main([str(filled), "--out", "again.npz", "--force"])
        again = np.load("again.npz")
        assert np.array_equal(again["rewards"], again["actions"] == again["observations"] + 5)
        assert set(again["next_observations"]) == {-1, 0, 1}


def test_a_dropped_seed_is_given_to_the_env_anyway():
    assert played("DropsSeed") == played("DropsSeed")


def test_an_env_that_cannot_be_seeded_gets_a_warning(train):
    run = train(*PPO, "env.id=mistaken.OwnGenerator", BRIEF)
    assert re.search(r"starts differently.*super\(\).reset\(seed=seed\)", (run / "train.log").read_text())


def test_a_callback_that_returns_nothing_fails_the_run(train, tmp_path):
    with pytest.raises(RunError, match=r"callbacks.mine: _on_step of NoReturn .*\n.*return True"):
        train(*PPO, "env=cartpole", "+callbacks.mine._target_=watchers.NoReturn")
    assert status(only_run(tmp_path / "outputs"))["state"] == "failed"


def test_discrete_spaces_reach_the_model_counted_from_zero():
    with closing(EnvPool(make_recipe(EnvSettings(id="mistaken.Signed")), 2, 0, seed=0)) as env:
        assert (env.observation_space, env.action_space) == (Discrete(3), Discrete(3))
        observations = env.reset()
        for _ in range(20):
            observations, rewards, _, infos = env.step(observations)
            assert rewards.tolist() == [1, 1] and infos[0].get("terminal_observation", 0) in (0, 1, 2)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_an_error_in_the_users_code_shows_only_their_frames(workers, capsys):
    recipe = make_recipe(EnvSettings(id="toys.FaultyWalk", kwargs={"fault": "raise", "after": 0}))
    with pytest.raises(SystemExit), reporting_errors(), closing(EnvPool(recipe, 1, workers, seed=0)) as env:
        env.reset()
        env.step(np.zeros((1, 1), np.float32))
    printed = capsys.readouterr().err
    assert re.search(r'toys.py", line \d+, in step\n.*\nZeroDivisionError', printed)
    assert str(Path(rlframe.__file__).parent) not in printed
