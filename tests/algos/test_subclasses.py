"""In a run, a user's subclass, callback or patch does what it does in SB3."""

import pytest
import stable_baselines3 as sb3
from cases import DISCRETE, DQN, INTERRUPTIBLE, PPO, SAC, WALK
from comparing import differences, status, weights

import rlframe

MINE, TARGET = "+callbacks.mine._target_=own_algorithms", "algo._target_=own_algorithms"


@pytest.mark.parametrize("n", [1, 7])
def test_an_overridden_on_step_runs_at_each_step_and_the_run_stays_fast(n, train, capsys):
    run = train(*DQN, *DISCRETE, f"{TARGET}.CountsSteps", f"env.n={n}")
    assert "engine   fast" in capsys.readouterr().out
    assert sb3.DQN.load(run / "final/model.zip").calls == 420 // n
    assert weights(run / "final") == weights(train(*DQN, *DISCRETE, f"env.n={n}") / "final")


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
