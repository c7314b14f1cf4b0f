import json
import pickle

import numpy as np
import pytest
from cases import CASES, INTERRUPTIBLE, NORMALIZED, PPO, SAC, WALK
from comparing import episodes, events, only_run, progress, status, weights
from stable_baselines3.common.monitor import load_results

import rlframe
from rlframe.envs.seeding import Stream, first_seed


def evaluations(run):
    return dict(np.load(run / "evaluations.npz"))


def best(run):
    return json.loads((run / "best/best.json").read_text())


def checkpoints(run):
    return sorted(int(path.name) for path in run.glob("checkpoints/*"))


def episode_return(agent, seed, episode):
    env, total, done = agent.make_env(), 0.0, False
    for _ in range(episode + 1):  # each reset moves the goal
        observation, _ = env.reset(seed=seed + episode)
    agent.reset()
    while not done:
        observation, reward, terminated, truncated, _ = env.step(agent.predict(observation)[0])
        total, done = total + reward, terminated or truncated
    return total


@pytest.mark.slow
@pytest.mark.parametrize("case", ["sac-sde", "dqn", "global-generators"])
def test_observers_never_change_what_is_learned(case, train):
    quiet = [override for override in CASES[case] if not override.startswith("callbacks.")]
    unobserved = rlframe.train([*quiet, "callbacks=[]", "output_dir=unobserved"])
    watched = train(*CASES[case], "callbacks.checkpoint.every=61", "callbacks.eval.every=53")
    assert weights(watched / "final") == weights(unobserved / "final")
    assert {"checkpoints", "best", "evaluations.npz"}.isdisjoint(path.name for path in unobserved.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("case", ["class-state", "running-norm"])
def test_evaluation_shares_no_state_with_training(case, start, tmp_path):
    for out, every in (("seldom", 999), ("often", 53)):
        assert start(*CASES[case], f"callbacks.eval.every={every}", out=out).wait() == 0
    assert weights(only_run(tmp_path / "seldom") / "final") == weights(only_run(tmp_path / "often") / "final")


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        "ingredients.Mixed env.kwargs.ingredients=[Views,ClassCounter,ModuleState,GlobalGenerators,Yielding]",
        "Pendulum-v1",
        *(
            pytest.param(f"toys.{name}", marks=pytest.mark.slow)
            for name in ("Walk", "OpaqueWalk", "GlobalWalk")
        ),
    ],
)
def test_a_frozen_policy_scores_the_same_each_time(env, train):
    run = train(*SAC, *f"env.id={env}".split(), "algo.learning_starts=1000", "callbacks.eval.episodes=23")
    results = evaluations(run)["results"]
    assert evaluations(run)["timesteps"].tolist() == [132, 264, 393, 420]
    assert (results == results[0]).all() and len(set(results[0])) == 23


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("case", ["ppo", "recurrent_ppo", "dict", "sac-her"])
def test_the_loaded_best_earns_its_recorded_score_from_raw_observations(case, train):
    run = train(*CASES[case], "callbacks.eval.episodes=3")
    means = evaluations(run)["results"].mean(axis=1)
    assert best(run)["mean_return"] == status(run)["best_return"] == pytest.approx(means.max())
    assert best(run)["step"] == evaluations(run)["timesteps"][means.argmax()]
    agent = rlframe.load(run)
    returns = [episode_return(agent, first_seed(0, Stream.EVAL), episode) for episode in range(3)]
    assert np.mean(returns) == pytest.approx(best(run)["mean_return"], rel=1e-4)


def test_an_agent_takes_batches_and_episode_starts(train):
    agent = rlframe.load(train(*CASES["ppo"]), "final")
    first, second = np.random.default_rng(0).normal(size=(2, 4, 2)).astype(np.float32)
    fresh = agent.predict(second)[0]
    agent.reset()
    agent.predict(first)
    same = np.isclose(agent.predict(second, episode_start=np.array([True, False, True, False]))[0], fresh)
    assert same.ravel().tolist() == [True, False, True, False]
    with pytest.raises(ValueError, match="shape"):
        agent.predict(np.zeros(5))


def test_best_holds_the_statistics_of_its_own_step(train):
    run = train(*SAC, *WALK, NORMALIZED)
    statistics = pickle.loads((run / "best/vecnormalize.pkl").read_bytes())
    assert round(statistics.obs_rms.count) == best(run)["step"] + 3  # one reset of three envs


def test_success_rate_and_eval_kwargs(train):
    run = train(*PPO, *WALK, "env.eval_kwargs.length=4")
    assert evaluations(run)["ep_lengths"].max() == 4
    assert float(progress(run)[-1]["eval/success_rate"]) == evaluations(run)["successes"][-1].mean()


def test_the_training_return_serves_where_no_second_env_can_exist():
    overrides = [*PPO, "env.id=toys.LonelyWalk", "total_timesteps=300", "callbacks=[best_model]"]
    run = rlframe.train(
        [
            *overrides,
            "callbacks.best_model.source=train",
            "callbacks.best_model.window=4",
            "callbacks.best_model.every=1",
        ]
    )
    returns, ends = zip(*((float(row["r"]), int(row["l"])) for row in episodes(run)), strict=True)
    finished = np.searchsorted(np.cumsum(ends), best(run)["step"], side="right")
    assert best(run)["mean_return"] == pytest.approx(np.mean(returns[finished - 4 : finished]))
    assert best(run)["proxy"]


@pytest.mark.slow
def test_the_best_is_scored_again_when_the_eval_settings_change(interrupt, train, capsys):
    case = [*SAC, *WALK, INTERRUPTIBLE]
    easy = best(interrupt(300, *case, "env.eval_kwargs.length=1"))["mean_return"]
    run = train(*case, "callbacks.eval.episodes=3")
    assert "scored again" in capsys.readouterr().out
    assert best(run)["mean_return"] < easy and best(run)["episodes"] == 3
    assert np.isnan(evaluations(run)["results"][:, 2]).tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("overrides", "kept"),
    [
        ("keep=all", [144, 240, 336, 432]),
        ("keep=1", [432]),
        ("every=null every_minutes=1e-9 keep=3", [336, 384, 432]),
    ],
)
def test_checkpoints_by_steps_and_by_minutes(overrides, kept, train):
    run = train(*PPO, *WALK, *(f"callbacks.checkpoint.{override}" for override in overrides.split()))
    assert checkpoints(run) == kept


def test_buffer_files_go_when_no_checkpoint_needs_them(train):
    run = train(*SAC, *WALK, "callbacks.checkpoint.keep=1")
    index = json.loads((run / "checkpoints/420/buffer.json").read_text())
    assert {file.name for file in run.glob("buffer/*")} == {segment["file"] for segment in index["segments"]}
    assert index["segments"][0]["start"] > 0


def test_a_callback_can_end_the_run_and_sb3s_own_can_save_it(train, tmp_path):
    run = train(
        *SAC,
        *WALK,
        "+callbacks.stop={_target_:toy_learners.StopAt,step:150}",
        "+callbacks.save._target_=stable_baselines3.common.callbacks.CheckpointCallback",
        "+callbacks.save={save_freq:40,save_path:.,save_replay_buffer:true}",
    )
    assert (status(run)["state"], status(run)["step"]) == ("finished", 150)
    assert status(run)["stopped_early"]
    assert pickle.loads((tmp_path / "rl_model_replay_buffer_120_steps.pkl").read_bytes()).pos == 39


def test_the_logs_are_the_ecosystems(train):
    run = train(*SAC, *WALK)
    assert load_results(str(run))["r"].tolist() == [float(row["r"]) for row in episodes(run)]
    wanted = {
        "rollout/ep_rew_mean",
        "train/critic_loss",
        "eval/mean_reward",
        "buffer/fill",
        "buffer/oldest_age",
    }
    assert wanted | {"config/text_summary"} <= {tag for tag, _, _ in events(run)}


def test_a_finished_run_returns_at_once_and_restart_keeps_it(train, capsys):
    run = train(*PPO, *WALK)
    written = (run / "final/model.zip").stat().st_mtime_ns
    assert train(*PPO, *WALK) == run
    assert "name=" in capsys.readouterr().out
    assert train(*PPO, *WALK, "restart=true") == run
    (aside,) = set(run.parent.iterdir()) - {run}
    assert (
        (aside / "final/model.zip").stat().st_mtime_ns
        == written
        != (run / "final/model.zip").stat().st_mtime_ns
    )


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("width", "threads", "hinted"), [(256, "auto", True), (256, 1, False), (8, "auto", False)]
)
def test_the_summary_says_when_a_second_thread_would_pay(width, threads, hinted, train, capsys, monkeypatch):
    monkeypatch.setattr("rlframe.training.summary.usable_cpus", lambda: 2)
    sizes = [f"algo.policy_kwargs.net_arch=[{width},{width}]", "algo.batch_size=256", "total_timesteps=3"]
    train(*SAC, *WALK, *sizes, f"threads={threads}", "engine=sb3")
    assert ("gain from threads=2" in capsys.readouterr().out) == hinted
