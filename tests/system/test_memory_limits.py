"""The memory that SLURM and cgroups allow."""

import pytest
from cases import WALK
from comparing import status

from rlframe.errors import UsageError
from rlframe.system import resources


@pytest.mark.slow
def test_the_size_that_would_fit_a_slurm_allocation_does(monkeypatch, train):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "8000")
    with pytest.raises(UsageError, match="the SLURM allocation") as raised:
        train(*WALK, "buffer.size=3e8")
    suggestion = str(raised.value).rpartition("fit: ")[2].split()
    assert status(train(*WALK, *suggestion, "total_timesteps=30"))["buffer_capacity"] > 1e7


def test_the_tightest_cgroup_above_the_process_limits_memory(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/memory.max").write_text("1000000\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    assert resources.usable_memory() == (1_000_000, "the cgroup")
