"""Recording with `rlframe.Transitions`."""

import subprocess
import sys

import numpy as np
import pytest
from recording import record
from toys import GoalWalk, Walk

from rlframe import RlframeError, Transitions


def test_recording_needs_no_torch_and_importing_no_numpy():
    code = (
        "import sys, rlframe; assert 'numpy' not in sys.modules; t = rlframe.Transitions(); "
        "t.add([0], [0], 0, [1], False, True); t.save('a.npz'); assert len(t.load('a.npz')) == 1; "
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("env", [Walk(), Walk(discrete=True), GoalWalk()])
def test_saved_transitions_load_back_and_numpy_reads_them(env):
    transitions = record(env)
    transitions.save("a folder/demos.npz")

    for arrays in (Transitions.load("a folder/demos.npz").arrays(), dict(np.load("a folder/demos.npz"))):
        np.testing.assert_equal(arrays, transitions.arrays())


def test_an_episode_equals_its_steps_and_closes_an_open_one():
    whole, stepwise, frames = Transitions(), Transitions(), [{"x": np.full(2, t)} for t in range(3)]
    whole.add(frames[0], 0, 5, frames[1], False, False)
    whole.add_episode(frames, [1, 2], [3, 4], terminated=True)
    whole.add_episode({"x": np.array([[0, 0], [1, 1]])}, [1], [3], terminated=False)
    for t, action, reward, *flags in [(0, 0, 5, 0, 1), (0, 1, 3, 0, 0), (1, 2, 4, 1, 0), (0, 1, 3, 0, 1)]:
        stepwise.add(frames[t], action, reward, frames[t + 1], *flags)
    frames[0]["x"] += 9  # envs reuse their arrays

    np.testing.assert_equal(whole.arrays(), stepwise.arrays())
    assert whole.arrays()["observations/x"][0].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (
            lambda t: t.add((np.zeros(2), {}), [0], 0, [0, 0], False, False),
            "observations: row 3 is not an array",
        ),
        (lambda t: t.add([0, 0], [0, 0], 0, [0, 0], False, False), r"actions: row 3 has shape \(2,\)"),
        (lambda t: t.add([0, 0], [0], np.nan, [0, 0], False, False), "rewards: row 3 holds nan"),
        (lambda t: t.add([0, 0], [0], [1, 2], [0, 0], False, False), "rewards: row 3 is not one number"),
        (lambda t: t.add({"x": 0}, [0], 0, {"x": 0}, False, False), "do not have the same keys"),
        (lambda t: t.add_episode([[0, 0]], [[0]], [0], terminated=True), "one more observation"),
    ],
)
def test_a_bad_step_is_refused_whole(add, message):
    transitions = record(steps=3)
    with pytest.raises(RlframeError, match=message):
        add(transitions)

    np.testing.assert_equal(transitions.arrays(), record(steps=3).arrays())
