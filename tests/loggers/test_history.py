import time

import numpy as np
import pytest
from cases import INTERRUPTIBLE, PPO, WALK
from comparing import events, status
from hypothesis import given
from hypothesis import strategies as st

from rlframe.loggers.evaluations import Evaluations
from rlframe.runs import store


@pytest.mark.slow
def test_a_clock_that_was_set_back_does_not_reorder_the_curve(interrupt, train, monkeypatch):
    interrupt(200, *PPO, *WALK, INTERRUPTIBLE)
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() - 3600)
    run = train(*PPO, *WALK, INTERRUPTIBLE)
    steps = [step for tag, step, _ in events(run) if tag == "rollout/ep_rew_mean"]
    assert steps == sorted(set(steps)) and steps[0] < 200 and steps[-1] == status(run)["step"]


@pytest.mark.slow
def test_the_bytes_written_for_an_evaluation_do_not_grow_with_the_run(tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr(store, "write_atomically", lambda path, content: written.append(len(content)))
    evaluations, thousands = Evaluations(tmp_path / "evaluations.npz", {}), []
    for step in range(10_000):
        evaluations.add(step, 0.0, [1.0] * 100, [5] * 100, [])
        if step % 1_000 == 999:
            thousands.append(sum(written))
            written.clear()
    assert thousands[-1] < 1.3 * thousands[1]


@given(st.lists(st.tuples(st.integers(1, 4), st.booleans(), st.booleans()), min_size=1, max_size=8))
def test_rows_are_padded_whatever_changes_between_resumes(tmp_path_factory, evaluated):
    path = tmp_path_factory.mktemp("evaluations") / "evaluations.npz"
    evaluations = Evaluations(path, {})
    for step, (episodes, has_successes, resumes) in enumerate(evaluated):
        evaluations.add(
            step, 0.0, [float(step)] * episodes, [5] * episodes, [True] * episodes * has_successes
        )
        evaluations = Evaluations(path, evaluations.state_dict()) if resumes else evaluations
    with np.load(path) as saved:
        assert saved["timesteps"].tolist() == evaluations.means == list(range(len(evaluated)))
        assert np.isfinite(saved["results"]).sum(1).tolist() == [episodes for episodes, _, _ in evaluated]
        successes = np.nansum(saved["successes"], 1) if "successes" in saved else np.zeros(len(evaluated))
        assert successes.tolist() == [episodes * has for episodes, has, _ in evaluated]
