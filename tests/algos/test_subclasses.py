"""In a run, a user's subclass, callback or patch does what it does in SB3."""

import subprocess
import sys
from pathlib import Path

import pytest
import stable_baselines3 as sb3
from cases import DISCRETE, DQN, INTERRUPTIBLE, LINEAR, OFF, ON, PPO, SAC, TINY, WALK
from comparing import differences, plain, progress, status, weights

import rlframe

MINE, TARGET = "+callbacks.mine._target_=own_algorithms", "algo._target_=own_algorithms"


@pytest.mark.slow
@pytest.mark.parametrize("n", [1, 7])
def test_an_overridden_on_step_runs_at_each_step_and_the_run_stays_fast(n, train, capsys):
    run = train(*DQN, *DISCRETE, f"{TARGET}.CountsSteps", f"env.n={n}")
    assert "engine   fast" in capsys.readouterr().out
    assert sb3.DQN.load(run / "final/model.zip").calls == 420 // n
    assert weights(run / "final") == weights(train(*DQN, *DISCRETE, f"env.n={n}") / "final")


@pytest.mark.slow
def test_an_on_step_that_replaces_sb3s_is_alone_in_updating_the_target(train):
    runs = [
        train(*DQN, *DISCRETE, f"{TARGET}.OwnTargets", f"algo.target_update_interval={k}") for k in (29, 30)
    ]
    assert weights(runs[0] / "final") == weights(runs[1] / "final")


def test_train_makes_as_many_updates_as_it_is_asked_for(train):
    run = train(*DQN, *DISCRETE, "env.n=30", "algo.learning_starts=0", f"{MINE}.TrainsMore")
    assert status(run)["n_updates"] == int(0.13 * 420) + 500


def test_gradient_steps_that_a_callback_sets_mean_what_they_do_in_sb3(train):
    run = train(*DQN, *DISCRETE, "algo.learning_starts=0", "algo.train_every=3", f"{MINE}.SetsGradientSteps")
    assert status(run)["n_updates"] == 2 * 420 // 3


def test_a_users_own_learn_keeps_the_replay_ratio(train):
    assert status(train(*SAC, *WALK, f"{TARGET}.OwnLearn"))["n_updates"] == int(0.13 * 420)


def test_a_patched_collect_rollouts_keeps_the_boundaries_and_the_replay_ratio(train):
    run = train(*SAC, *WALK, "algo.learning_starts=0", f"{MINE}.OwnCollecting")
    assert status(run)["n_updates"] == int(0.13 * 420)
    assert [row["time/total_timesteps"] for row in progress(run)][:2] == ["42", "84"]


@pytest.mark.slow
def test_an_attribute_with_the_name_of_a_loss_does_no_harm(train):
    runs = [train(*SAC, *WALK, "engine=sb3", *mine) for mine in ([], [f"{MINE}.KeepsALoss"])]
    assert weights(runs[0] / "final") == weights(runs[1] / "final")


@pytest.mark.slow
def test_the_boundary_comes_before_an_override_of_collect_rollouts(train, interrupt):
    overrides = [*PPO, *WALK, f"{TARGET}.CountsRollouts", INTERRUPTIBLE]
    interrupt(200, *overrides)
    resumed = train(*overrides)
    assert status(resumed)["exact"] and not differences(resumed, train(*overrides, out="calm"))
    assert rlframe.load(resumed, "final").model.ent_coef == pytest.approx(0.09)


@pytest.mark.parametrize("algo", [[*DQN, *DISCRETE], [*PPO, *WALK]])
def test_no_method_of_the_model_or_of_torchs_optimisers_is_overwritten(algo, train):
    assert status(train(*algo, f"{MINE}.ListsOverwrittenMethods"))["state"] == "finished"


@pytest.mark.parametrize(("how", "named"), [("set_env", "model.set_env"), ("assign", "Assigning model.env")])
def test_other_envs_are_refused_by_name(how, named, train, monkeypatch):
    monkeypatch.setenv("SWAP", how)
    with pytest.raises(rlframe.RlframeError, match=f"{named} cannot give a run other envs"):
        train(*PPO, *WALK, f"{MINE}.SwapsEnvs")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["LearnsWithOptions", "LearnsWithCallback", "LearnsWithSteps", "LearnsByKeywords"]
)
def test_any_signature_of_learn_gives_the_stock_runs_weights_and_rows(name, train, interrupt):
    overrides = [*PPO, *WALK, INTERRUPTIBLE]
    interrupt(200, *overrides, f"{TARGET}.{name}")
    run, stock = train(*overrides, f"{TARGET}.{name}"), train(*overrides, out="stock")
    assert status(run)["exact"] and weights(run / "final") == weights(stock / "final")
    assert plain(progress(run)) == plain(progress(stock))


def test_a_learn_that_needs_more_arguments_is_refused(train):
    with pytest.raises(rlframe.RlframeError, match=r"cannot call NeedsData\.learn.*'data'.*defaults"):
        train(*PPO, *WALK, f"{TARGET}.NeedsData")


@pytest.mark.slow
def test_of_two_optimisers_the_one_built_from_the_schedule_follows_it_and_both_resume(train, interrupt):
    overrides = [
        "algo=a2c",
        *ON,
        *WALK,
        LINEAR,
        f"{TARGET}.TwoOptimizers",
        "total_timesteps=480",
        INTERRUPTIBLE,
    ]
    interrupt(200, *overrides)
    run = train(*overrides)
    assert status(run)["exact"] and not differences(run, train(*overrides, out="calm"))
    assert rlframe.load(run, "final").model.rates == [0, 0.25]


@pytest.mark.slow
def test_no_argument_of_a_constructor_is_ignored(train):
    overrides = [*SAC, *WALK, f"{TARGET}.OwnRatio", "total_timesteps=60"]
    with pytest.raises(rlframe.RlframeError, match=r"algo\.replay_ratio is read by the run.*Rename"):
        train(*overrides)
    run = train(*overrides, "algo.replay_ratio=null", "+algo.target=0.5")
    assert rlframe.load(run, "final").model.given == [20, 0.5]


@pytest.mark.slow
def test_an_overridden_dump_logs_runs_when_sb3_would_call_it(train, interrupt):
    overrides = [*PPO, *WALK, f"{TARGET}.LearnsFromDumps", INTERRUPTIBLE]
    interrupt(200, *overrides)
    often, seldom = train(*overrides), train(*overrides, "log_every=400", out="seldom")
    assert status(often)["exact"] and weights(often / "final") == weights(seldom / "final")
    assert rlframe.load(often, "final").model.iterations == list(range(1, 10))
    assert [int(row["mine/iteration"]) for row in progress(often)] == list(range(1, 10))
    assert len(progress(seldom)) < 5

    model = rlframe.load(train(*SAC, *WALK, f"{TARGET}.CountsDumps", out="sac"), "final").model
    assert model.episodes == list(range(4, model._episode_num + 1, 4)) != []


@pytest.fixture
def add_documented_algorithm(tmp_path, monkeypatch):
    """Writes the Python file and the YAML file of an example in docs/extending.md, and nothing else."""
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()

    def add(module, algo):
        for name in (f"{module}.py", f"conf/algo/{algo}.yaml"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(page.split(f"# {name}\n")[1].split("```")[0])
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, module, raising=False)

    return add


@pytest.mark.slow
def test_the_documented_algorithm_takes_one_python_file_and_one_yaml_file(
    add_documented_algorithm, train, interrupt, capsys
):
    add_documented_algorithm("my_algos", "double_dqn")
    overrides = ["algo=double_dqn", *DQN[1:], *DISCRETE, INTERRUPTIBLE]
    calm = train(*overrides, out="calm")
    assert "updates and actions are compiled" in capsys.readouterr().out
    assert progress(calm)[-1]["train/q_mean"] and status(calm)["n_updates"] == int(0.13 * 420) - int(
        0.13 * 48
    )
    assert sb3.DQN.load(calm / "final/model.zip").num_timesteps == 420

    interrupt(200, *overrides)
    resumed = train(*overrides)
    assert status(resumed)["exact"] and not differences(resumed, calm)


@pytest.mark.slow
def test_an_off_policy_algorithm_with_no_parent_and_a_key_of_its_own_takes_two_files(
    add_documented_algorithm, train, interrupt
):
    add_documented_algorithm("plain_q", "plain_q")
    overrides = ["algo=plain_q", "algo.penalty=0.25", *OFF, *DISCRETE, INTERRUPTIBLE]
    calm = train(*overrides, out="calm")
    assert status(calm)["n_updates"] == int(0.13 * 420) - int(0.13 * 48)

    interrupt(200, *overrides)
    resumed = train(*overrides)
    assert status(resumed)["exact"] and not differences(resumed, calm)
    assert rlframe.load(resumed, "final").model.penalty == 0.25


def test_a_constructor_that_builds_no_policy_is_told_so(add_documented_algorithm, train, tmp_path):
    add_documented_algorithm("plain_q", "plain_q")
    module = tmp_path / "plain_q.py"
    module.write_text(module.read_text().replace("self._setup_model()", "pass"))
    with pytest.raises(rlframe.RlframeError, match=r"End its __init__ with self\._setup_model\(\)"):
        train("algo=plain_q", *OFF, *DISCRETE)


def test_an_algorithm_with_no_parent_needs_only_its_update(train):
    settings = [
        *PPO[1:2],
        "algo=a2c",
        *WALK,
        f"{TARGET}.Reinforce",
        "algo.use_rms_prop=null",
        "algo.rms_prop_eps=null",
        "algo.normalize_advantage=null",
        "algo.use_sde=false",
    ]
    run = train(*settings)
    assert status(run)["n_updates"] == 9 and progress(run)[-1]["train/explained_variance"]


@pytest.mark.slow
def test_the_classes_come_with_rlframe_and_a_fast_run_does_not_import_torchs_compiler():
    script = f"""
import sys, rlframe
assert "torch" not in sys.modules
assert issubclass(rlframe.algos.SAC, sys.modules["stable_baselines3"].SAC)
rlframe.load(rlframe.train({[*TINY, *SAC, "env=pendulum"]}))
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
