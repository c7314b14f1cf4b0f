"""A buffer's capacity under each policy, and its size in memory."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer

from rlframe.buffers.rows import row_arrays
from rlframe.buffers.sizing import plan_buffer, transition_bytes
from rlframe.config.schema import BufferSettings

env_counts = st.integers(1, 1024)


@given(st.integers(1024, 10**9), env_counts, st.integers(1, 10**5))
def test_each_buffer_policy_gives_its_capacity(amount, n, size):
    def plan(**buffer):
        return plan_buffer(BufferSettings(**buffer), n, run_length=amount, bytes_per_transition=size)

    assert amount - n < plan(policy="total", size=amount).capacity <= amount
    assert plan(policy="per_env", size=amount).capacity == amount * n
    assert amount <= plan(policy="fraction", fraction=1).capacity < amount + n
    assert amount * size - n * size < plan(policy="memory", limit=amount * size).nbytes <= amount * size


@pytest.mark.parametrize("observations", [spaces.Box(0, 255, (3, 8, 8), np.uint8), spaces.Discrete(4)])
@pytest.mark.parametrize("actions", [spaces.Box(-1, 1, (2,), np.float64), spaces.Discrete(2)])
def test_the_memory_estimate_is_what_sb3_allocates(observations, actions):
    allocated = sum(array.nbytes for array in row_arrays(ReplayBuffer(10, observations, actions)).values())
    assert 10 * transition_bytes(observations, actions) == allocated
