"""The numbers by which jobs that run at once share a machine's GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from processes import cli
from sweeping import QUICK

HOLDER = """
import os, sys
from rlframe.system.resources import holding_a_slot
with holding_a_slot():
    print(os.environ["RLFRAME_SLOT"], flush=True)
    sys.stdin.read()
"""


def test_a_job_takes_the_lowest_free_slot_and_a_kill_frees_it(tmp_path):
    holders = []

    def take():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        holders.append(subprocess.Popen([sys.executable, "-c", HOLDER], env=environment, **pipes))
        return int(holders[-1].stdout.readline())

    try:
        assert [take(), take()] == [0, 1]
        holders[0].kill()
        holders[0].wait()
        assert take() == 0
    finally:
        for holder in holders:
            holder.communicate()


@pytest.mark.slow
@pytest.mark.parametrize(
    "sweeper", [["hydra.sweeper.preflight=false"], ["hydra/sweeper=basic", "hydra.sweeper.max_batch_size=3"]]
)
def test_the_parallel_jobs_of_a_sweep_have_different_slots(sweeper, tmp_path):
    sweep = ["-m", *QUICK, "env.id=sweep_toys.SlotWalk", "env.kwargs.job=0,1,2", "env.workers=0", *sweeper]
    sweep += ["hydra/launcher=local", "hydra.launcher.n_jobs=2"]
    result = cli(*sweep, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert result.returncode == 0, result.stdout + result.stderr
    slots = [Path(f"slot{job}.txt").read_text() for job in range(3)]
    assert sorted(slots[:2]) == ["0", "1"] and slots[2] in "01"
