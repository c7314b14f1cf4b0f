"""Evaluation gives the score that is known to be right."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from cases import INTERRUPTIBLE, PPO
from comparing import episodes, progress, status
from processes import cli
from stable_baselines3.common.monitor import load_results

import rlframe.policy.evaluate
from rlframe.callbacks.best_model import Ranking
from rlframe.cli import eval as eval_verb
from rlframe.config.schema import BestModelSettings, EnvSettings
from rlframe.envs.factory import make_recipe
from rlframe.envs.trials import NextTask, find_next_task
from rlframe.envs.workers import IsolatedHosts
from rlframe.errors import UsageError
from rlframe.runs.folder import RunFolder

SHORT = [*PPO, "total_timesteps=48"]
TICKS = [*SHORT, "env.id=scored.Ticks"]


def evaluations(run, key="results"):
    with np.load(run / "evaluations.npz") as saved:
        return saved[key].tolist()


def column(run, name):
    return [(int(row["time/total_timesteps"]), float(row[name])) for row in progress(run) if row.get(name)]


@pytest.fixture
def evaluate(capsys):
    def evaluate(*arguments):
        capsys.readouterr()
        eval_verb.main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return evaluate


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        "Rows",
        "Rows env.kwargs.advance=unseeded_reset",
        "Rows env.kwargs.advance=episode",
        "NoisyRows",
        "NoisyRows env.kwargs.advance=episode",
        "vector_of_rows",
    ],
)
def test_each_episode_plays_another_row_and_eval_plays_later_ones(env, train, evaluate):
    run = train(*PPO, *f"env.id=scored.{env}".split(), "total_timesteps=96", "callbacks.eval.every=48")
    assert evaluations(run) == [[0, 1], [0, 1]]
    assert evaluate(run, "--episodes", 3)["returns"] == [2, 3, 4]
    assert evaluate(run, "--episodes", 3, "--seed", 1)["returns"] == [5, 6, 7]


@pytest.mark.slow
def test_a_vector_env_that_a_seed_rewinds_plays_other_rows(train, evaluate):
    run = train(*SHORT, "env.id=scored.vector_of_noisy_rows")
    assert evaluations(run) == [[1, 2]]
    assert evaluate(run, "--episodes", 3)["returns"] == [3, 4, 5]


@pytest.mark.parametrize("env_id", ["scored.Ticks", "scored.OwnGenerator"])
def test_noise_is_not_taken_for_another_task(env_id):
    with closing(IsolatedHosts(make_recipe(EnvSettings(id=env_id)), "a trial")) as hosts:
        assert find_next_task(hosts, 1, 5) is NextTask.SEED


@pytest.mark.slow
def test_the_rows_depend_on_neither_a_resume_nor_the_number_of_envs(train, interrupt, evaluate):
    case = [*PPO, "env.id=scored.Rows", INTERRUPTIBLE]
    interrupt(200, *case)
    run = train(*case)
    assert evaluations(run) == [[0, 1]] * 3
    assert evaluate(run, "--episodes", 23, "--envs", 7)["returns"] == list(range(2, 25))


def test_rows_that_only_playing_advances_are_played_in_turn(train):
    rows = ["env.id=scored.Rows", "env.kwargs.advance=episode", "callbacks.eval.episodes=3"]
    run = train(*PPO, *rows, "total_timesteps=96", "callbacks.eval.every=48")
    assert evaluations(run) == [[0, 1, 2]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "expected"), [(["env.kwargs.max_episode_steps=70"], 70), ([], 4)])
def test_max_steps_cuts_only_an_env_without_a_limit(limit, expected, train):
    run = train(*TICKS, "env.kwargs.length=null", "callbacks.eval.max_steps=4", *limit)
    assert status(run)["eval_return"] == expected


@pytest.mark.slow
def test_a_given_max_steps_spares_an_env_that_truncates_itself(train):
    assert status(train(*TICKS, "env.kwargs.length=10", "callbacks.eval.max_steps=5"))["eval_return"] == 10


@pytest.mark.slow
def test_the_default_max_steps_spares_a_limit_that_is_not_declared(train, monkeypatch):
    monkeypatch.setattr(rlframe.policy.evaluate, "_DEFAULT_MAX_STEPS", 40)  # which the train fixture sets
    assert status(train(*TICKS, "env.kwargs.length=90"))["eval_return"] == 90
    assert status(train(*TICKS, "env.kwargs.length=null"))["eval_return"] == 40


@pytest.mark.slow
def test_the_return_after_wrappers_is_logged_where_it_differs(train, evaluate):
    run = train(*TICKS, "env.kwargs.pay=0", "env.wrappers=[scored.PaysFive]")
    assert column(run, "eval/mean_reward") == column(run, "rollout/ep_rew_mean") == [(48, 0)]
    assert column(run, "eval/mean_wrapped_reward") == column(run, "rollout/ep_wrapped_rew_mean") == [(48, 30)]
    assert {float(each["wrapped_r"]) for each in episodes(run)} == {30}
    assert json.loads((run / "best/best.json").read_text())["mean_wrapped_return"] == 30
    assert evaluate(run, "--episodes", 1)["mean_wrapped_return"] == 30

    plain = train(*TICKS, "env.kwargs.pay=0.1", "env.wrappers=[gymnasium.wrappers.OrderEnforcing]")
    assert "wrapped" not in (plain / "progress.csv").read_text()


def test_a_vector_envs_return_after_wrappers_is_logged(train):
    clip = "env.wrappers=[{_target_:gymnasium.wrappers.vector.ClipReward,max_reward:0.5}]"
    run = train(*SHORT, "env.id=CartPole-v1", "env.vector=true", "env.kwargs.max_episode_steps=4", clip)
    assert column(run, "eval/mean_wrapped_reward") == column(run, "rollout/ep_wrapped_rew_mean") == [(48, 2)]


def test_the_return_after_wrappers_only_breaks_ties(tmp_path):
    records = [
        {"step": step, "mean_return": own, "mean_wrapped_return": wrapped}
        for step, own, wrapped in [(1, 1, -9), (2, 0, 50), (3, 0, 10)]
    ]
    assert (
        sorted(records, key=Ranking(RunFolder(tmp_path), BestModelSettings()).rank, reverse=True) == records
    )


@pytest.mark.slow
def test_a_run_that_starts_from_a_model_scores_that_model_first(train):
    walk = [*SHORT, "env.id=toys.Walk"]
    source = train(*walk)
    start = status(source)["eval_return"]
    run = train(*walk, f"init_from={source}/final", "algo.learning_rate=1")
    assert evaluations(run, "timesteps") == [0, 48]
    assert column(run, "eval/mean_reward")[0] == (0, pytest.approx(start))
    assert status(run)["best_return"] == start > status(run)["eval_return"]
    assert evaluations(train(*walk, f"continue_from={source}", "total_timesteps=96"), "timesteps") == [48, 96]


def test_a_users_eval_callback_has_a_series_of_its_own(train):
    theirs = "eval_env:{_target_:scored.Ticks,length:2},eval_freq:8,n_eval_episodes:1,verbose:0,warn:false"
    theirs += ",log_path:'${hydra:runtime.output_dir}'"
    run = train(
        *TICKS, f"+callbacks.mine={{_target_:stable_baselines3.common.callbacks.EvalCallback,{theirs}}}"
    )
    assert column(run, "eval/mean_reward") == [(48, 6)] and evaluations(run) == [[6, 6]]
    assert column(run, "eval_callback/mean_reward") == [(24, 2), (48, 2)]
    assert evaluations(run / "eval_callback") == [[2], [2]]


def test_models_that_callbacks_save_into_the_runs_own_folders_are_kept(train):
    stock, folder = "stable_baselines3.common.callbacks", "${hydra:runtime.output_dir}"
    theirs = "eval_env:{_target_:scored.Ticks},eval_freq:8,n_eval_episodes:1,verbose:0,warn:false"
    run = train(
        *TICKS,
        f"+callbacks.a={{_target_:{stock}.EvalCallback,{theirs},best_model_save_path:'{folder}/best'}}",
        f"+callbacks.b={{_target_:{stock}.CheckpointCallback,save_freq:8,save_path:'{folder}/final'}}",
    )
    assert (run / "eval_callback/best/best_model.zip").is_file() and (run / "best/model.zip").is_file()
    assert (run / "callback_files/final/rl_model_24_steps.zip").is_file()


def test_an_eval_callback_inside_another_callback_leaves_the_runs_evaluations_alone(train):
    stock = "stable_baselines3.common.callbacks"
    inner = "eval_env:{_target_:scored.Ticks,length:2},eval_freq:1,n_eval_episodes:1,verbose:0,warn:false"
    inner = f"{{_target_:{stock}.EvalCallback,{inner},log_path:'${{hydra:runtime.output_dir}}'}}"
    run = train(*TICKS, f"+callbacks.mine={{_target_:{stock}.EveryNTimesteps,n_steps:24,callback:{inner}}}")
    assert evaluations(run) == [[6, 6]]
    assert evaluations(run / "eval_callback") == [[2], [2]]


@pytest.mark.slow
def test_saved_scores_under_other_env_arguments_stay_apart(train, evaluate):
    run = train(*TICKS)
    for arguments in (
        [],
        ["--env-kwarg", "length=2"],
        ["--env-kwarg", "length=3"],
        ["--env-kwarg", "length=2"],
    ):
        evaluate(run, "--episodes", 1, "--save", *arguments)
    assert json.loads((run / "held_out.json").read_text())["mean_return"] == 6
    assert sorted(rlframe.load_results(run, score="held-out").runs["score"]) == [2, 3, 6]


def test_a_model_promoted_under_other_env_arguments_keeps_a_comparable_score(train, evaluate):
    run = train(*TICKS)
    result = evaluate(run, "--model", "all", "--promote", "--episodes", 1, "--env-kwarg", "length=2")
    assert (result["mean_return"], status(run)["best_return"]) == (2, 6)
    with pytest.raises(UsageError, match="without 'cots'"):
        evaluate(
            shutil.copy(run / "final/model.zip", "."),
            "env.id=scored.Ticks",
            "+env.metrics.cots=sum",
            "--episodes",
            1,
        )


@pytest.mark.slow
def test_a_model_that_meets_the_threshold_at_the_start_is_not_trained(train):
    source = train(*TICKS)
    stop = ["callbacks=[checkpoint,eval,best_model,early_stop]", "callbacks.early_stop.reward_threshold=6"]
    run = train(*TICKS, f"init_from={source}", *stop)
    assert (status(run)["step"], status(run)["best_return"], evaluations(run, "timesteps")) == (0, 6, [0])


def test_no_spare_env_writes_to_the_file_of_a_monitor_inside_a_factory(train):
    run = train(*SHORT, "env.id=scored.monitored", "env.kwargs.path=mine/0", "env.n=1")
    assert load_results("mine")["r"].tolist() == load_results(run)["r"].tolist() == [6] * 8


@pytest.mark.slow
@pytest.mark.parametrize("restore", ["snapshot", "replay", "snapshot env.workers=1"])
def test_a_resume_keeps_the_rows_in_the_files_of_the_users_monitors(restore, train, interrupt):
    outer = "env.vec_wrappers=[{_target_:stable_baselines3.common.vec_env.VecMonitor,filename:outer/0}]"
    case = [*PPO, "env.id=scored.monitored", "env.kwargs.path=inner/0", "env.n=1", outer, INTERRUPTIBLE]
    case += f"env.restore={restore}".split()
    interrupt(300, *case)
    run = train(*case)
    assert status(run)["exact"]
    assert load_results("inner")["r"].tolist() == load_results("outer")["r"].tolist() == [6] * 72


@pytest.mark.slow
def test_check_leaves_the_files_of_a_real_run_alone(tmp_path):
    files = [Path(name) for name in ("a.monitor.csv", "b.monitor.csv", "c.monitor.csv", "best_model.zip")]
    for file in files:
        file.write_text("precious")
    stock = "stable_baselines3.common"
    done = cli(
        *("check", "algo=ppo", "env.id=scored.monitored", "env.kwargs.path=a"),
        f"env.wrappers=[{{_target_:{stock}.monitor.Monitor,filename:b}}]",
        f"env.vec_wrappers=[{{_target_:{stock}.vec_env.VecMonitor,filename:c}}]",
        f"+callbacks.mine={{_target_:{stock}.callbacks.EvalCallback,eval_env:{{_target_:scored.Ticks}}}}",
        *("+callbacks.mine.eval_freq=200", "+callbacks.mine.best_model_save_path=."),
        cwd=tmp_path,
    )
    assert "resume by snapshot" in done.stdout, done.stdout + done.stderr
    assert [file.read_text() for file in files] == ["precious"] * 4
