"""The `eval` verb, the k best, early stopping, and Weights & Biases."""

import json
import shutil
import signal
import sys

import imageio.v2 as imageio
import numpy as np
import pytest
from cases import CASES, INTERRUPTIBLE, PPO, SAC, TINY, WALK
from comparing import differences, progress, status, weights

import rlframe
from rlframe.callbacks.best_model import Shelf
from rlframe.callbacks.early_stop import reason_to_stop
from rlframe.cli import eval as eval_verb
from rlframe.config.compose import compose_job
from rlframe.config.schema import EarlyStopSettings
from rlframe.errors import RunError, UsageError
from rlframe.runs.identity import run_id

WITH_EARLY_STOP = "callbacks=[checkpoint,eval,best_model,early_stop]"


@pytest.fixture
def evaluate(capsys):
    def evaluate(run, *options):
        capsys.readouterr()
        eval_verb.main([str(run), "--json", *map(str, options)])
        return json.loads(capsys.readouterr().out)

    return evaluate


def best(run):
    return json.loads((run / "best/best.json").read_text())


def test_eval_scores_fresh_episodes_with_the_models_own_statistics(train, evaluate):
    run = train(*CASES["ppo"])
    result = evaluate(run, "--episodes", 25, "--save")
    agent = rlframe.load(run, "best")
    env = agent.make_env()
    observation, total, done = env.reset(seed=result["first_seed"] + 24)[0], 0, False
    while not done:
        observation, reward, *ends, _ = env.step(agent.predict(observation)[0])
        total, done = total + reward, any(ends)

    assert result["returns"][24] == pytest.approx(total, rel=1e-4)
    assert result["interval"][0] < result["mean_return"] < result["interval"][1]
    assert (result["model"], result["step"]) == ("best", best(run)["step"])
    assert set(result["returns"]).isdisjoint(np.load(run / "evaluations.npz")["results"].ravel())
    assert json.loads((run / "held_out.json").read_text()) == result == evaluate(run, "--episodes", 25)
    for option in (["--stochastic"], ["--seed", 1]):
        assert evaluate(run, "--episodes", 25, *option)["returns"] != result["returns"]
    short = evaluate(run, "--model", 336, "--episodes", 2, "--env-kwarg", "length=3")
    assert (short["model"], short["mean_length"]) == ("checkpoints/336", 3)
    with pytest.raises(UsageError, match="It has: best, final, 432, 336"):
        evaluate(run, "--model", 5)


def test_eval_acts_as_the_runs_evaluation_did_unless_told_otherwise(train, evaluate):
    run = train(*PPO, *WALK, "callbacks.eval.deterministic=false")
    usual, sampled, likeliest = (
        evaluate(run / "best", "--episodes", 2, *flag) for flag in ([], ["--stochastic"], ["--deterministic"])
    )
    assert usual == sampled and usual["returns"] != likeliest["returns"]
    assert (usual["deterministic"], likeliest["deterministic"]) == (False, True)
    assert evaluate(run / "checkpoints/336/model.zip", "--episodes", 2)["step"] == 336


def test_a_policy_that_cannot_sample_is_not_called_stochastic(train, evaluate, caplog):
    assert evaluate(train(*CASES["td3"]), "--episodes", 2, "--stochastic")["deterministic"]
    assert "--stochastic has no effect" in caplog.text


def test_promoting_keeps_the_model_that_it_displaces(train, evaluate, monkeypatch):
    run = train(*PPO, *WALK)
    step, old = best(run)["step"], weights(run / "best")
    monkeypatch.setattr(Shelf, "rank", lambda self, record: record["step"] != step)
    assert evaluate(run, "--model", "all", "--episodes", 2, "--promote")["step"] != step
    assert weights(run / f"top/{step}") == old != weights(run / "best")


def test_a_run_without_a_model_does_not_stop_the_others(train, evaluate, tmp_path, capsys, caplog):
    run = train(*PPO, *WALK)
    shutil.copytree(run, run.with_name("0"), ignore=shutil.ignore_patterns("best", "final", "checkpoints"))
    with pytest.raises(RunError, match="1 of 2 runs"):
        evaluate(tmp_path / "outputs", "--episodes", 2)
    assert [result["run"] for result in json.loads(capsys.readouterr().out)] == [str(run)]
    assert "has not saved a model" in caplog.text


def test_all_checkpoints_are_scored_afterwards_where_no_second_env_can_exist(evaluate):
    tiny = [override for override in TINY if ".eval." not in override]
    overrides = [
        "env.id=toys.LonelyWalk",
        "env.n=1",
        "callbacks=[checkpoint]",
        "callbacks.checkpoint.keep=all",
    ]
    run = rlframe.train([*tiny, *PPO, *overrides, "algo.learning_rate=0.03"])
    result = evaluate(run, "--model", "all", "--episodes", 3, "--promote")
    winner = max(result["candidates"], key=lambda candidate: candidate["mean_return"])
    assert [candidate["step"] for candidate in result["candidates"]] == [144, 240, 336, 432]
    assert weights(run / "best") == weights(run / f"checkpoints/{winner['step']}")
    assert (
        status(run)["best_return"]
        == best(run)["mean_return"]
        == winner["mean_return"]
        != result["mean_return"]
    )


@pytest.mark.parametrize("name", ["film.mp4", "my films/film.GIF"])
def test_a_video_needs_no_display(name, train, evaluate, tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    run = train(*PPO, "env=pendulum", "env.kwargs.max_episode_steps=12", "total_timesteps=48")
    evaluate(run, "--video", name)
    frames = imageio.mimread(tmp_path / name, ".gif" if "GIF" in name else None)
    assert 6 < len(frames) <= 12  # a GIF merges frames that are the same
    assert (frames[0][..., :3] != frames[-1][..., :3]).any()
    with pytest.raises(UsageError, match="needs a display"):
        evaluate(run, "--watch")


def test_filming_leaves_json_clean_and_names_an_env_that_cannot_render(train, evaluate, tmp_path):
    (tmp_path / "chatty.py").write_text(
        "print('hello')\nfrom gymnasium.envs.classic_control import PendulumEnv"
    )
    run = train(*PPO, "env.id=chatty.PendulumEnv", "env.kwargs.max_episode_steps=3", "total_timesteps=48")
    del sys.modules["chatty"]
    assert evaluate(run, "--video", "film.gif")["video"] == "film.gif"
    with pytest.raises(UsageError, match="needs a render_mode"):
        evaluate(train(*PPO, *WALK), "--video", "walk.gif")


def test_the_k_best_are_kept_through_a_kill(start, train):
    case = [*SAC, *WALK, "callbacks.best_model.keep=3", "callbacks.eval.every=53", "algo.learning_rate=0.05"]
    assert start(*case, kill_at=("step", 280)).wait() == -signal.SIGKILL
    run = train(*case)
    saved = np.load(run / "evaluations.npz")
    ranked = saved["timesteps"][np.argsort(-saved["results"].mean(axis=1))].tolist()
    assert {int(path.name) for path in run.glob("top/*")} == set(ranked[:3])
    assert weights(run / "best") == weights(run / f"top/{ranked[0]}")
    assert rlframe.load(run, ranked[2]).model.num_timesteps == ranked[2]


def test_ranking_by_success_rate(train):
    by_success = ["callbacks.best_model.metric=success_rate", "callbacks.eval.episodes=9"]
    run = train(*SAC, *WALK, *by_success, "algo.learning_rate=0.05", "callbacks.eval.every=53")
    assert best(run)["success_rate"] == np.load(run / "evaluations.npz")["successes"].mean(axis=1).max()
    with pytest.raises(RunError, match="no is_success"):
        train(*SAC, "env=pendulum", *by_success)


@pytest.mark.parametrize(
    ("means", "settings", "stops"),
    [
        ([1, 5], {"reward_threshold": 5}, True),
        ([1, 4], {"reward_threshold": 5}, False),
        ([3, 1, 3], {"patience": 2}, True),
        ([3, 1, 4], {"patience": 2}, False),
        ([3, 1, 4], {"patience": 2, "min_delta": 1}, True),
        ([3, 1, 3], {"patience": 2, "min_evaluations": 4}, False),
    ],
)
def test_when_to_stop_early(means, settings, stops):
    assert bool(reason_to_stop(means, EarlyStopSettings(**settings))) == stops


def test_early_stopping_survives_a_kill(start, train):
    stopping = ["callbacks.early_stop.patience=3", "callbacks.early_stop.min_delta=1e6"]
    case = [*SAC, *WALK, WITH_EARLY_STOP, *stopping, "callbacks.eval.every=59"]
    assert start(*case, kill_at=("step", 200)).wait() == -signal.SIGKILL
    run = train(*case)
    assert (status(run)["state"], status(run)["step"]) == ("finished", 237)
    assert "no improvement" in status(run)["stopped_early"]
    assert differences(run, train(*case, out="undisturbed")) == []


def test_with_early_stopping_the_evaluation_is_part_of_the_identity():
    overrides = [WITH_EARLY_STOP, "callbacks.early_stop.patience=3"]
    assert len({run_id(compose_job([*overrides, f"callbacks.eval.every={n}"]).settings) for n in (5, 6)}) == 2


def test_wandb_gets_one_run_across_a_resume(interrupt, train, tmp_path, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    case, logging = [*PPO, *WALK, INTERRUPTIBLE], ["wandb.project=test", "wandb.mode=offline"]
    interrupt(200, *case, *logging)
    run = train(*case, *logging)

    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(run / 'wandb_id.txt').read_text()}.wandb"}
    records = [Record.FromString(data) for file in files for data in wandb_records(file.read_bytes())]
    steps = [record.history.step.num for record in records if record.HasField("history")]
    assert steps == [int(row["time/total_timesteps"]) for row in progress(run)]
    assert differences(run, train(*case, out="unlogged")) == []


def wandb_records(content):
    """The file is a LevelDB log. These are small enough to fit in its first block, after a 7-byte header."""
    position = 7
    while position < len(content):
        length = int.from_bytes(content[position + 4 : position + 6], "little")
        yield content[position + 7 : position + 7 + length]
        position += 7 + length
