import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from rlframe.buffers.priorities import Priorities, SumTree

ROWS, ENVS = 10, 4


def add(buffer, rows):
    zeros = np.zeros((ENVS, 1))
    for _ in range(rows):
        buffer.add(zeros, zeros, zeros, zeros[:, 0], zeros[:, 0], [{}] * ENVS)


def started(rows, **options):
    space = spaces.Box(-1, 1, (1,))
    buffer = ReplayBuffer(ROWS * ENVS, space, space, "cpu", ENVS, **options)
    priorities = Priorities(buffer, alpha=0.5, beta=0.4, final_beta=1.0)
    add(buffer, rows)
    priorities.add_new_rows(buffer, rows * ENVS)
    return buffer, priorities


@pytest.mark.parametrize("size", [1, 32, 33, 5_000])
def test_the_tree_finds_what_a_running_sum_finds_and_its_leaves_restore_it(size):
    generator, tree, restored = np.random.default_rng(0), SumTree(size), SumTree(size)
    for _ in range(20):
        tree.set(generator.integers(size, size=50), generator.random(50) ** 8)
    shares, ends = generator.random(500), tree.leaves.cumsum()
    assert tree.find(shares).tolist() == np.searchsorted(ends, shares * ends[-1], "right").tolist()
    assert tree.leaves[tree.find(np.array([0.0, 1.0]))].all()
    restored.set(np.arange(size), tree.leaves[:size])
    assert all(map(np.array_equal, tree._levels, restored._levels))


def test_every_env_is_drawn_by_its_own_errors_and_weighted_to_undo_that():
    _, priorities = started(3)
    errors = np.arange(1.0, 13)
    priorities.update(np.arange(12), -errors)
    np.random.seed(0)
    cells, weights = priorities.draw(20_000, progress=0.5)
    chances = errors**0.5 / (errors**0.5).sum()
    assert np.bincount(cells) / 20_000 == pytest.approx(chances, abs=2e-4)
    expected = (12 * chances[cells]) ** -0.7
    np.testing.assert_allclose(weights[:, 0], expected / expected.max(), rtol=1e-5)


@pytest.mark.parametrize(("more", "new_rows"), [(0, []), (3, [0, 8, 9]), (10, range(10)), (12, range(10))])
def test_new_rows_get_the_largest_priority_ever_seen(more, new_rows):
    buffer, priorities = started(8)
    priorities.update(np.array([5, 5]), np.array([16.0, 9.0]))
    priorities.update(np.arange(32), np.full(32, 0.25))
    add(buffer, more)
    priorities.add_new_rows(buffer, (8 + more) * ENVS)
    held = priorities.state_dict()["priorities"].reshape(-1, ENVS)
    expected = [[4.0 if row in new_rows else 0.5] * ENVS for row in range(buffer.size())]
    np.testing.assert_allclose(held, expected, rtol=1e-5)


def test_the_row_that_a_lean_buffer_has_overwritten_is_never_drawn():
    _, priorities = started(13, optimize_memory_usage=True, handle_timeout_termination=False)
    assert set(priorities.draw(1_000, 0)[0] // ENVS) == set(range(ROWS)) - {3}
