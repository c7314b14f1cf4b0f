"""State that the user's code keeps in the parts of a model comes back after an interruption."""

import pytest
from cases import DISCRETE, DQN, INTERRUPTIBLE, PPO, SAC, WALK
from comparing import differences, status, weights

from rlframe.checkpoint.files import read_state
from rlframe.runs.folder import RunFolder

MINE, TARGET = "+callbacks.mine._target_=own_algorithms", "algo._target_=own_algorithms"
CASES = {
    "accumulated gradients": [*DQN, *DISCRETE, f"{TARGET}.Accumulates"],
    "gradients that are read": [*PPO, *WALK, f"{MINE}.ReadsGradients", "engine=sb3"],
    "the fast engine's gradients": [*PPO, *WALK, f"{MINE}.ReadsGradients"],
    "an array on a stock buffer": [*SAC, *WALK, f"{MINE}.CountsOnBuffer"],
    "a NumPy learning rate": [*SAC, *WALK, f"{TARGET}.NumpyRate", "engine=sb3"],
    "a late vector wrapper": [*PPO, *WALK, f"{MINE}.WrapsLate"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_resume_is_exact(name, train, interrupt):
    overrides = [*CASES[name], INTERRUPTIBLE]
    interrupt(200, *overrides)
    resumed = train(*overrides)
    assert status(resumed)["exact"] and not differences(resumed, train(*overrides, out="calm"))


@pytest.mark.slow
def test_a_longer_budget_that_resizes_an_array_on_the_buffer_gives_a_fresh_runs_weights(train):
    overrides = [*CASES["an array on a stock buffer"], "buffer.size=10000"]
    train(*overrides, "total_timesteps=210")
    assert weights(train(*overrides) / "final") == weights(train(*overrides, out="fresh") / "final")


def test_a_stock_run_saves_no_gradients_of_its_trained_weights(train):
    folder = RunFolder(train(*PPO, *WALK))
    state = read_state(folder.checkpoint(folder.checkpoint_steps()[-1]), folder.blobs).state
    assert "grad" not in {key for _, key, _ in state["learner"]["entries"]}
