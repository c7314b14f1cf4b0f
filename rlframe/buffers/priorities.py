"""Prioritised replay (Schaul et al., 2016): the priorities of the transitions in one of SB3's buffers.

They are kept beside the buffer, whose rows therefore never change, and are saved incrementally as always.
A *cell* is one transition, numbered `row * n_envs + env`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

BYTES_PER_PRIORITY = 8
_CHILDREN = 32  # a wide tree has few levels, and NumPy's time goes into the calls for each level
_SMALLEST_ERROR = 1e-6  # so that every transition can be drawn again


class SumTree:
    """Sums are always computed anew from the children, so the leaves alone decide every bit of the tree."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []
        while size > 1 or not self._levels:
            size = -(-size // _CHILDREN)
            self._levels.append(np.zeros((size, _CHILDREN)))
        self.leaves = self._levels[0].reshape(-1)

    def set(self, indices: np.ndarray, values: np.ndarray | float) -> None:
        """An index that is repeated gets the largest of its values."""
        self.leaves[indices] = 0
        np.maximum.at(self.leaves, indices, values)
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            indices = indices // _CHILDREN
            if len(indices) > len(children):
                indices = np.arange(len(children))
            parents.reshape(-1)[indices] = children[indices].sum(axis=1)

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The leaves at these shares of the total, from 0 to 1. A leaf that holds 0 is never found."""
        left, each = shares * self._levels[-1].sum(), np.arange(len(shares))
        nodes = np.zeros(len(shares), np.int64)
        for level in reversed(self._levels):
            ends = level[nodes].cumsum(axis=1)
            left = np.minimum(left, np.nextafter(ends[:, -1], 0))  # rounding may have passed the last child
            child = (ends > left[:, None]).argmax(axis=1)
            left = left - np.where(child > 0, ends[each, child - 1], 0)
            nodes = nodes * _CHILDREN + child
        return nodes


class Priorities:
    """Draws each transition in proportion to its last error to the power `alpha`."""

    def __init__(self, buffer: ReplayBuffer, alpha: float, beta: float, final_beta: float) -> None:
        self.alpha, self.beta, self.final_beta = alpha, beta, final_beta
        self._start_with(buffer)

    def _start_with(self, buffer: ReplayBuffer) -> None:
        self._buffer, self._tree = buffer, SumTree(buffer.buffer_size * buffer.n_envs)
        self._largest = 1.0
        self._pos = self._size = self._step = 0

    def add_new_rows(self, buffer: ReplayBuffer, step: int) -> None:
        """Gives the largest priority so far to the rows that were added since the last call.

        `step` is the run's. It tells if the buffer has been overwritten whole, which `pos` cannot.
        """
        if buffer is not self._buffer or buffer.size() < self._size:  # a callback has replaced or emptied it
            self._start_with(buffer)
        height, n_envs = buffer.buffer_size, buffer.n_envs
        count = (buffer.pos - self._pos) % height
        if count < buffer.size() - self._size or (step - self._step) // n_envs >= height:
            count = buffer.size()
        if count:
            cells = np.arange((buffer.pos - count) * n_envs, buffer.pos * n_envs) % (height * n_envs)
            self._tree.set(cells, self._largest)
            if buffer.optimize_memory_usage:  # that row's observation has been overwritten with a newer one
                self._tree.set(buffer.pos * n_envs + np.arange(n_envs), 0.0)
        self._pos, self._size, self._step = buffer.pos, buffer.size(), step

    def draw(self, count: int, progress: float) -> tuple[np.ndarray, np.ndarray]:
        """Cells from `count` equal parts of the total priority, and a column of their importance weights.

        The weights are divided by the batch's largest, which cancels the buffer's size and its total.
        `progress` is the share of the run's transitions that have been collected.
        """
        cells = self._tree.find((np.arange(count) + np.random.random(count)) / count)
        priorities = self._tree.leaves[cells]
        beta = self.beta + min(progress, 1.0) * (self.final_beta - self.beta)
        return cells, ((priorities.min() / priorities) ** beta).astype(np.float32)[:, None]

    def update(self, cells: np.ndarray, errors: np.ndarray) -> None:
        priorities = (np.abs(errors, dtype=np.float32) + _SMALLEST_ERROR) ** self.alpha
        # A diverged run must get as far as the check of its weights, which explains the failure.
        priorities = np.where(np.isfinite(priorities), priorities, self._largest).astype(np.float64)
        self._largest = max(self._largest, float(priorities.max()))
        self._tree.set(cells, priorities)

    def state_dict(self) -> dict[str, Any]:
        """Call `add_new_rows` first. Priorities are computed in float32, so that type loses nothing."""
        held = self._tree.leaves[: self._size * self._buffer.n_envs].astype(np.float32)
        return {
            "priorities": held,
            "largest_priority": self._largest,
            "priority_alpha": self.alpha,
            "priority_step": self._step,
        }

    def load_state_dict(self, buffer: ReplayBuffer, state: Mapping[str, Any]) -> None:
        """Call once the rows are loaded. Those of a run with no priorities, or another alpha, start equal."""
        self._start_with(buffer)
        if "priorities" in state and state["priority_alpha"] == self.alpha:
            held = state["priorities"].astype(np.float64)
            self._tree.set(np.arange(len(held)), held)
            self._largest = float(state["largest_priority"])
            self._pos, self._size, self._step = buffer.pos, buffer.size(), int(state["priority_step"])
