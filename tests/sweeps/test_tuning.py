"""Studies with Optuna."""

import json
import re
from importlib.resources import files

import numpy as np
import optuna
import pytest
import yaml
from cases import PPO, WALK
from comparing import differences, status
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from processes import Command, wait_until
from sweeping import HELD, finish, planner_for, states, stored, training

from rlframe.sweeps.optuna.pruning import PruningOptions, make_pruner
from rlframe.sweeps.optuna.space import TuningOptions, make_space

STUDY = ["-m", "hydra/sweeper=optuna", *PPO, "env.workers=0"]
DEFAULT_SPACES = yaml.safe_load((files("rlframe.conf") / "hydra/sweeper/optuna.yaml").read_text())[
    "default_spaces"
]


def load_study(outputs):
    (journal,) = outputs.glob("studies/*/journal.log")
    return optuna.load_study(study_name=None, storage=JournalStorage(JournalFileBackend(str(journal))))


@pytest.fixture(scope="module")
def space_of():
    planner = planner_for("hydra/sweeper=optuna")
    return lambda *overrides: (planner, make_space(planner, overrides, TuningOptions.of(planner.master)))


def test_hydras_grammar_gives_distributions(space_of):
    _, space = space_of(
        "algo.learning_rate=tag(log,interval(1e-4,1e-2))",
        "algo.batch_size=range(32,128,32)",
        "algo.learning_starts=int(interval(10,100))",
        "algo.gamma=interval(0,1)",
        "algo.policy_kwargs.net_arch=[8],[8,8]",
        "seed=3,4",
        "env.n=2",
    )
    assert space.searched == {
        "algo.learning_rate": FloatDistribution(1e-4, 1e-2, log=True),
        "algo.batch_size": IntDistribution(32, 96, step=32),
        "algo.learning_starts": IntDistribution(10, 100),
        "algo.gamma": FloatDistribution(0, 1),
        "algo.policy_kwargs.net_arch": CategoricalDistribution(["[8]", "[8,8]"]),
    }
    assert (space.fixed, space.seeds) == (["env.n=2"], [["seed=3"], ["seed=4"]])


@pytest.mark.parametrize(
    "algo", [each if each == "sac" else pytest.param(each, marks=pytest.mark.slow) for each in DEFAULT_SPACES]
)
def test_each_default_space_is_valid_and_leaves_the_users_keys_alone(algo, space_of):
    planner, space = space_of(f"algo={algo}", "algo.learning_rate=1e-3")
    assert set(space.searched) == DEFAULT_SPACES[algo].keys() - {"algo.learning_rate"}
    assert len(planner.runs(space.extremes())) > 1


@pytest.mark.slow
def test_a_killed_study_resumes_its_trials_and_stops_at_the_total(start, train, tmp_path):
    outputs, hold = tmp_path / "outputs", tmp_path / "hold"
    study = [
        *STUDY,
        HELD,
        "algo.gamma=interval(0.8,0.99)",
        "algo.policy_kwargs.net_arch=[8],[4,4]",
        "seed=0,1",
    ]
    finish(start(*study, "hydra.sweeper.n_trials=1"))
    hold.touch()
    command = start(*study, "hydra.sweeper.n_trials=3")
    (half_done,) = wait_until(
        lambda: [run for run in training(outputs) if list(run.glob("checkpoints/[0-9]*"))]
    )
    assert "is in use by" in finish(start(*study), code=1)
    command.kill()
    hold.unlink()
    (journal,) = outputs.glob("studies/*/journal.log")
    with journal.open("a") as file:
        file.write('{"op_code":4,"worker_id":"torn')

    output = finish(start(*study, "hydra.sweeper.n_trials=3"))
    trials = load_study(outputs).trials
    assert "3 trials: 3 complete" in output and len({trial.params["algo.gamma"] for trial in trials}) == 3
    assert states(outputs) == ["finished"] * 6 and status(half_done)["resumes"] == 1
    for trial in trials:
        returns = [status(outputs / run)["eval_return"] for run in trial.user_attrs["runs"]]
        assert trial.value == pytest.approx(sum(returns) / 2)
    resumed = [f"{key}={value}" for key, value in trials[1].params.items()]
    assert differences(half_done, train(*PPO, HELD, *resumed, out="calm")) == []
    assert "3 of 3 trials done" in finish(start(*study, "hydra.sweeper.n_trials=3"))

    best = Command(
        re.search(r"python -m rlframe (--config-dir .*)", output)[1].split(), tmp_path / "best.txt"
    )
    assert "Already finished" in finish(best)
    assert load_study(outputs).best_trial.user_attrs["runs"][0] in best.output


@pytest.mark.slow
def test_weak_trials_are_pruned_and_a_diverged_one_fails_alone(start, tmp_path):
    outputs = tmp_path / "outputs"
    study = [*STUDY, "env.id=sweep_toys.ScoredWalk", "env.kwargs.score=interval(-3,10)", "seed=0,1"]
    study += ["hydra.sweeper.n_trials=7", "hydra.sweeper.pruning.after_trials=2", "hydra.sweeper.n_jobs=2"]
    finish(start(*study, "hydra.sweeper.sampler=random", "hydra.sweeper.objective=best"))

    trials = load_study(outputs).trials
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED", "FAIL"} and len(trials) == 7
    for trial in trials:
        score, (first, second) = trial.params["env.kwargs.score"], trial.user_attrs["runs"]
        assert (trial.state.name == "FAIL") == (score < 0)
        assert (outputs / second).exists() == (trial.state.name == "COMPLETE")
        if trial.state.name == "COMPLETE":
            assert trial.value == pytest.approx(score)
        if trial.state.name == "PRUNED":
            assert score < load_study(outputs).best_value
            assert (status(outputs / first)["state"], status(outputs / first)["step"]) == ("interrupted", 144)

    pruned = {run: each for run, each in stored(outputs).items() if each["pruned"]}
    finish(Command(["resume", outputs], tmp_path / "resume.txt"), code=1)  # the diverged one fails again
    assert all(json.loads((run / "status.json").read_text()) == each for run, each in pruned.items())


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["algo.gamma=interval(0.9,1.5)"], "algo.gamma=1.5"),
        (["algo.gamma=tag(log,interval(0,1))"], "algo.gamma=tag(log,interval(0,1)): "),
        (["algo.gamma=tag(lg,interval(0.5,1))"], "the only tag is log"),
        (["threads=1,2"], "does not affect learning"),
        (["env.kwargs.nope=1,2"], "takes no such argument"),
        (["hydra.sweeper.n_trials=0"], "hydra.sweeper.n_trials=0"),
        (["~callbacks.eval", "~callbacks.best_model"], "Add eval"),
    ],
)
def test_bad_input_starts_no_study(arguments, says, start, tmp_path):
    assert says in finish(start(*STUDY, *WALK, *arguments), code=2)
    assert not (tmp_path / "outputs").exists()


def test_the_pruners_percentile_is_the_share_that_is_stopped():
    completed = [{10: float(score)} for score in range(101)]
    assert make_pruner(completed, PruningOptions(percentile=75)).thresholds == {10: 75}


def test_the_pruner_stops_the_highest_where_lower_is_better():
    completed = [{10: float(score)} for score in range(101)]
    assert make_pruner(completed, PruningOptions(percentile=75), "cost", "min").thresholds == {10: 25}


@pytest.mark.slow
def test_a_study_minimises_a_metric(start, tmp_path):
    aim = ["+env.metrics.push=mean", "hydra.sweeper.metric=push", "hydra.sweeper.mode=min"]
    case = [
        "env.id=vector_toys.Counter",
        "total_timesteps=96",
        "callbacks.eval.deterministic=false",
        "callbacks.eval.episodes=20",
    ]
    command = start(*STUDY, *case, *aim, "algo.learning_rate=choice(1e-6,0.3)", "hydra.sweeper.n_trials=4")
    assert command.wait() == 0, command.output
    study = load_study(tmp_path / "outputs")
    runs = (tmp_path / "outputs" / trial.user_attrs["runs"][0] for trial in study.trials)
    pushes = [np.load(run / "evaluations.npz")["push"][-1].mean() for run in runs]
    assert [trial.value for trial in study.trials] == pytest.approx(pushes)
    assert study.best_value == pytest.approx(min(pushes)) and min(pushes) < max(pushes)

    aim[0] = "+env.metrics.push=sum"
    command = start(
        *STUDY, *case, *aim, "algo.learning_rate=choice(1e-6,0.3)", "hydra.sweeper.preflight=false"
    )
    assert command.wait() == 2 and "evaluated without env.metrics.push=sum" in command.output


@pytest.mark.slow
def test_a_study_keeps_its_released_name_and_takes_no_run_that_was_scored_otherwise(tmp_path):
    study = ["-m", "hydra/sweeper=optuna", "algo=ppo", "env=cartpole", "total_timesteps=256"]
    study += ["algo.gamma=interval(0.9,1)", "hydra.sweeper.n_trials=1", "hydra.sweeper.preflight=false"]
    finish(Command(study, tmp_path / "first.txt"))
    assert [path.name for path in tmp_path.glob("outputs/studies/*")] == ["CartPole-v1_ppo-d8722df351c1"]
    other = Command([*study, "+env.eval_kwargs.sutton_barto_reward=true"], tmp_path / "second.txt")
    assert "evaluated without env.eval_kwargs.sutton_barto_reward=true" in finish(other, 2)
