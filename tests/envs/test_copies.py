"""Copies of an env that share a simulator, and simulators that allow only one instance."""

import json
from contextlib import closing

import pytest
import scored
from cases import PPO
from comparing import episodes, status

from rlframe.cli import eval as eval_verb
from rlframe.config.schema import EnvSettings
from rlframe.envs import copies
from rlframe.envs.factory import make_recipe
from rlframe.envs.workers import IsolatedHosts
from rlframe.errors import UsageError

SHORT = [*PPO, "total_timesteps=48"]


def needs_a_process_each(env_id, **settings):
    env = EnvSettings(id=env_id, n=3, **settings)
    return copies.choose_workers(make_recipe(env), env) == (3, True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("scored.OneClock", True),
        ("scored.OneNoisyClock", True),
        ("toys.LonelyWalk", True),
        ("scored.SharesOnlyNoise", False),
        ("scored.SharesACounter", False),
        ("toys.UnrepeatableWalk", False),
    ],
)
def test_only_a_shared_simulator_needs_a_process_for_each_copy(name, expected):
    assert needs_a_process_each(name) == expected


@pytest.mark.slow
def test_copies_that_hang_each_other_are_found(monkeypatch):
    monkeypatch.setattr(copies, "_SECONDS_TO_SHARE", 0.5)
    assert needs_a_process_each("scored.WaitsForItsTick")


@pytest.mark.parametrize(
    ("callback", "workers"),
    [("SetsTheClass", 0), ("SetsAGlobal", 0), ("ReadsTheEnvs", 0), ("OnlyWatches", 2)],
)
def test_a_slow_env_stays_within_reach_of_a_callback_that_changes_it(callback, workers, monkeypatch):
    monkeypatch.setattr(copies, "usable_cpus", lambda: 2)
    env = EnvSettings(id="scored.Slow", n=2)
    assert copies.choose_workers(make_recipe(env), env, [getattr(scored, callback)]).processes == workers


def test_too_few_workers_for_a_shared_simulator_are_refused():
    with pytest.raises(UsageError, match=r"Set env.workers=3"):
        needs_a_process_each("scored.OneClock", workers=2)


@pytest.mark.slow
def test_copies_of_a_shared_simulator_score_as_a_single_one_does(train):
    run = train(*SHORT, "env.id=scored.OneClock", "env.n=2")
    assert {float(each["r"]) for each in episodes(run)} == {6} and status(run)["eval_return"] == 6


@pytest.mark.parametrize(
    "more", [["env.n=1"], ["env.n=1", "env.kwargs.connects_at_reset=true"], ["callbacks=[checkpoint,eval]"]]
)
def test_a_simulator_with_one_instance_is_told_its_settings(more, train):
    with pytest.raises(UsageError, match=r"(?s)BlockingIOError.*env.n=1.*best_model.source=train"):
        train(*SHORT, "env.id=scored.Licensed", *more)


def test_a_second_seat_evaluates_one_episode_at_a_time(train, capsys):
    run = train(*SHORT, "env.id=scored.Licensed", "env.n=1", "env.eval_kwargs.seat=b")
    assert status(run)["eval_return"] == 6
    eval_verb.main([str(run), "--episodes", "3"])
    assert "6.000" in capsys.readouterr().out


@pytest.mark.parametrize("workers", ["auto", 3])
def test_training_copies_that_share_a_file_are_refused(workers):
    with pytest.raises(UsageError, match=r"(?s)shared file.*env.n=1"):
        needs_a_process_each("scored.FileClock", workers=workers)


@pytest.mark.slow
def test_evaluation_that_would_disturb_training_is_refused(train):
    with pytest.raises(UsageError, match=r"(?s)shared file.*env.n=1.*env.eval_kwargs"):
        train(*SHORT, "env.id=scored.FileClock", "env.n=1")


@pytest.mark.slow
def test_copies_that_share_a_file_are_evaluated_one_at_a_time(train, capsys):
    run = train(*SHORT, "env.id=scored.FileClock", "env.n=1", "env.eval_kwargs.file=other")
    assert {float(each["r"]) for each in episodes(run)} == {6} and status(run)["eval_return"] == 6
    capsys.readouterr()
    eval_verb.main([str(run), "--episodes", "4", "--json"])
    assert json.loads(capsys.readouterr().out)["returns"] == [6] * 4


@pytest.mark.slow
def test_chance_is_not_taken_for_a_shared_file():
    with closing(IsolatedHosts(make_recipe(EnvSettings(id="scored.TossesACoin")), "a trial")) as hosts:
        assert not any(copies.try_two_copies(hosts, hosts, 1).conflict for _ in range(8))
