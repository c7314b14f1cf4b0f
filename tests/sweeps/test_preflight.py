"""Preflight refuses what cannot work, and nothing else."""

import pytest
from cases import CASES, PPO, WALK
from recording import record
from sweeping import finish, planner_for

from rlframe.config.overrides import normalize_override
from rlframe.errors import RunError
from rlframe.sweeps import preflight
from rlframe.system.signals import StopRequest


def planned(overrides):
    return planner_for().run(list(map(normalize_override, overrides)))


@pytest.mark.parametrize(
    "case", [case if case == "sac-her" else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_every_run_that_trains_passes(case):
    record().save("demos.npz")
    assert preflight._build(planned(CASES[case]).job.settings, check_device=True) is None


def test_a_buffer_that_is_too_small_for_her_is_refused(start):
    assert "HER needs room" in finish(start("-m", *CASES["sac-her"], "buffer.size=12"), code=2)


def test_a_fault_of_rlframes_own_stops_the_sweep_with_its_traceback(monkeypatch):
    monkeypatch.setattr(preflight, "_miniature", None)
    with pytest.raises(RunError, match=r"(?s)rlframe itself failed.*preflight\.py.*TypeError"):
        preflight.preflight([planned([*PPO, *WALK])], StopRequest(), check_device=False)
