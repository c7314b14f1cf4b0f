"""`env.metrics`, from the env's info to the logs, the best model and early stopping."""

import json
import math

import numpy as np
import pytest
from cases import DQN, INTERRUPTIBLE, PPO, TINY
from comparing import differences, episodes, events, only_run, progress, status
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.monitor import load_results

from rlframe.callbacks.evaluation import reason_to_stop
from rlframe.cli import eval as eval_verb
from rlframe.config.compose import compose_job
from rlframe.config.schema import EarlyStopSettings
from rlframe.envs.episodes import EpisodeMetrics
from rlframe.errors import RunError, UsageError
from rlframe.loggers.csv import MonitorCsv
from rlframe.runs.identity import run_id

COUNTER = [*PPO, "env.id=vector_toys.Counter"]
REDUCE = {"sum": sum, "mean": lambda values: sum(values) / len(values), "max": max, "min": min}
REDUCE["last"] = lambda values: values[-1]
EARLY_STOP = "callbacks=[checkpoint,eval,best_model,early_stop]"


@given(
    st.sampled_from(sorted(REDUCE)), st.lists(st.lists(st.none() | st.integers(-9, 9), min_size=1)), st.data()
)
def test_a_metric_is_reduced_over_the_steps_that_have_it(reduction, played, data):
    metrics = EpisodeMetrics({"x": reduction}, 1)
    for values in played:
        for step, value in enumerate(values, 1):
            info = ({} if value is None else {"x": value}) | {"episode": {}}
            metrics.add([info], np.array([step == len(values)]))
            if data.draw(st.booleans()):
                state, metrics = metrics.state_dict(), EpisodeMetrics({"x": reduction}, 1)
                metrics.load_state_dict(state)
        known = [value for value in values if value is not None]
        expected = REDUCE[reduction](known) if known or reduction == "sum" else math.nan
        assert info["episode"]["x"] == pytest.approx(expected, nan_ok=True)


@given(
    st.lists(st.tuples(st.lists(st.sampled_from("abc"), unique=True), st.booleans()), min_size=1, max_size=6)
)
def test_the_monitor_file_gains_columns_and_is_cut_back(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("monitor") / "train.monitor.csv"
    monitor, kept = MonitorCsv(path, None, "id"), []
    for number, (names, is_lost) in enumerate(rows):
        position = monitor.position()
        monitor.write(episode := {"r": 0.5, "l": number, "t": number, **dict.fromkeys(names, '=1,"2')})
        monitor.flush()
        monitor, kept = (MonitorCsv(path, position, "id"), kept) if is_lost else (monitor, [*kept, episode])
    assert [each["l"] for each in monitor.read()] == [each["l"] for each in kept]
    for episode, row in zip(kept, episodes(path.parent), strict=True):
        assert {name for name in "abc" if row.get(name) == "'=1,\"2"} == episode.keys() & set("abc")


def test_metrics_reach_every_log_and_choose_the_best_model(train, capsys):
    metrics = ["+env.metrics.cost=max", "env.metrics.bump=sum", "env.metrics.push=mean"]
    choice = ["callbacks.best_model.metric=push", "callbacks.best_model.mode=min", "callbacks.eval.every=48"]
    run = train(*COUNTER, *metrics, *choice, "callbacks.eval.deterministic=false", "algo.learning_rate=0.05")
    table, saved = load_results(run), np.load(run / "evaluations.npz")
    assert table["cost"].tolist() == table["l"].tolist() and set(table["bump"]) == {1}
    assert np.array_equal(saved["cost"], saved["ep_lengths"])
    last, logged = progress(run)[-1], {tag: value for tag, _, value in events(run)}
    assert float(last["rollout/cost"]) == float(last["rollout/ep_len_mean"])
    assert float(last["eval/cost"]) == float(last["eval/mean_ep_length"])
    assert logged["rollout/cost"] == logged["rollout/ep_len_mean"] and logged["eval/bump"] == 1
    pushes = saved["push"].mean(axis=1)
    assert json.loads((run / "best/best.json").read_text())["metrics"]["push"] == pushes.min() < pushes.max()

    capsys.readouterr()
    eval_verb.main([str(run), "--json", "--episodes=3"])
    result = json.loads(capsys.readouterr().out)
    assert result["metrics"]["cost"] == result["mean_length"] and result["episode_metrics"]["bump"] == [1] * 3


def test_a_metric_may_be_named_success(train):
    metrics = ["+env.metrics.success=sum", "env.metrics.fine=sum", "callbacks.eval.deterministic=false"]
    run = train(*PPO, "env.id=vector_toys.fines", *metrics, "total_timesteps=48")
    saved = np.load(run / "evaluations.npz")
    assert np.array_equal(0.75 * saved["success"], saved["fine"]) and saved["fine"].any()
    assert "successes" not in saved


@pytest.mark.slow
def test_metrics_survive_a_resume_and_may_be_added_at_one(train, interrupt):
    case = [*DQN, "env.id=vector_toys.Counter", INTERRUPTIBLE, "total_timesteps=210", "env.metrics.cost=sum"]
    for out in ("outputs", "added"):
        interrupt(140, *case, out=out)
    run, added = (
        train(*case),
        train(*case, "env.metrics.bump=sum", "callbacks.best_model.metric=bump", out="added"),
    )
    assert differences(run, train(*case, out="undisturbed")) == []
    assert all(float(each["cost"]) == float(each["r"]) for each in episodes(run))
    assert status(added)["exact"] and set(load_results(added)["bump"].fillna(-1)) == {-1, 1}
    assert np.load(added / "evaluations.npz")["bump"].tolist()[1] == [1, 1]


@pytest.mark.slow
def test_a_changed_reduction_is_not_mixed_with_the_old_one(train, interrupt, capsys):
    case = [*DQN, "env.id=vector_toys.Counter", INTERRUPTIBLE, "total_timesteps=270"]
    case += [f"callbacks.best_model.{each}" for each in ("source=train", "metric=cost", "mode=min")]
    case += ["callbacks.best_model.window=2", "callbacks.best_model.every=30"]
    interrupt(140, *case, "env.metrics.cost=min")
    run = train(*case, "env.metrics.cost=sum")
    sums = [float(each["cost"]) for each in episodes(run) if each["cost"] == each["r"]]
    assert float(progress(run)[-1]["rollout/cost"]) == pytest.approx(np.mean(sums))
    assert json.loads((run / "best/best.json").read_text())["metrics"]["cost"] >= min(sums) > 1
    capsys.readouterr()
    train(*case, "env.metrics.cost=max")
    assert "finished without env.metrics.cost=max" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "says"),
    [
        ("+env.metrics.kost=sum", "without 'kost' in the env's info. Did you mean cost?"),
        ("callbacks.best_model.metric=success_rate", "no is_success"),
    ],
)
def test_a_metric_that_never_comes_ends_the_run_saved(override, says, train, tmp_path):
    short = [*COUNTER, "total_timesteps=96"]
    with pytest.raises(RunError, match=says):
        train(*short, override)
    run = only_run(tmp_path / "outputs")
    assert (status(run)["state"], status(run)["step"]) == ("failed", 48) and (run / "checkpoints/48").is_dir()
    assert [status(train(*short))[key] for key in ("state", "resumes", "exact")] == ["finished", 1, True]


@pytest.mark.parametrize(
    ("costs", "settings", "stops"),
    [
        ([5, 4, 3], {"patience": 2}, False),
        ([3, 4, 5], {"patience": 2}, True),
        ([3, 2.9, 2.8], {"patience": 2, "min_delta": 0.5}, True),
        ([5, 4, 3], {"threshold": 3}, True),
        ([5, 4, 3], {"threshold": 2}, False),
        ([5, 4, 3], {"threshold": 3, "reward_threshold": 11}, False),
        ([5, 4, 3], {"threshold": 3, "reward_threshold": 10}, True),
    ],
)
def test_early_stopping_by_a_cost(costs, settings, stops):
    assert (
        bool(reason_to_stop([10] * 3, EarlyStopSettings(metric="cost", mode="min", **settings), costs))
        == stops
    )


@pytest.mark.slow
def test_a_run_stops_early_by_a_metric(train):
    rule = [f"callbacks.early_stop.{each}" for each in ("metric=bump", "mode=min", "threshold=1")]
    run = train(*COUNTER, EARLY_STOP, "env.metrics.bump=sum", *rule)
    assert status(run)["stopped_early"] == "the evaluation reached bump 1, and the threshold is 1"


def test_only_the_metric_that_stops_a_run_is_in_its_identity():
    def identity(*overrides):
        return run_id(compose_job([*TINY, *COUNTER, *overrides]).settings)

    assert identity() == identity("env.metrics.cost=sum", "callbacks.best_model.metric=cost")
    stop = [EARLY_STOP, "callbacks.early_stop.patience=2", "callbacks.early_stop.metric=cost"]
    by_sum = identity(*stop, "env.metrics.cost=sum")
    assert (
        by_sum
        == identity(*stop, "env.metrics={cost:sum,bump:max}")
        != identity(*stop, "env.metrics.cost=max")
    )


@pytest.mark.parametrize(
    ("override", "says"),
    [
        ("callbacks.best_model.metric=cost", r"\+env.metrics.cost=sum"),
        ("env.metrics.cost=total", "expected 'sum', 'mean'"),
        ("env.metrics.t=sum", "is taken"),
    ],
)
def test_bad_settings_are_refused(override, says):
    with pytest.raises(UsageError, match=says):
        compose_job([override])


@pytest.mark.parametrize(("env", "is_known"), [("Walk", True), ("SucceedsAtTheEnd", False)])
def test_evaluations_that_are_cut_short_do_not_blame_the_env(env, is_known, train):
    case = [*PPO, f"env.id=toys.{env}", "total_timesteps=96", "callbacks.eval.max_steps=1"]
    run = train(*case, "callbacks.best_model.metric=success_rate")
    assert (json.loads((run / "best/best.json").read_text())["success_rate"] is not None) == is_known
