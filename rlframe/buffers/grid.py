"""From a replay buffer's arrays, shaped (rows, env.n, ...), to a table."""

from dataclasses import dataclass

import numpy as np

from rlframe.buffers.table import Table, episodes_of, spans


@dataclass
class Grid:
    arrays: dict[str, np.ndarray]
    """Named as in `layout.row_arrays`. A memory-optimised buffer has no next_observations."""
    first: int
    """Where the oldest row is. The rest follow it round the ring."""
    height: int

    def into_table(self, newest: int | None = None) -> Table:
        """Episodes in the order in which they began. Empties the grid as it goes, to save memory."""
        arrays = self.arrays
        ring, n = arrays["dones"].shape
        total, oldest = self.height * n, self.first * n
        # Cells are numbered in the order of collection, and listed one env after another.
        cells = np.arange(total).reshape(self.height, n).T.ravel()
        if newest is not None:
            cells = cells[cells >= total - newest]
        dones = np.roll(arrays["dones"].ravel() != 0, -oldest)
        starts, lengths = episodes_of(dones[cells] | (cells >= total - n))
        by_age = np.argsort(cells[starts])
        cells = spans(cells[starts[by_age]], lengths[by_age], stride=n)
        breaks = np.zeros(len(cells), bool)
        breaks[np.cumsum(lengths[by_age]) - 1] = True
        cells = (cells + oldest) % (ring * n)

        def pick(array: np.ndarray, cells: np.ndarray) -> np.ndarray:
            return array.reshape(ring * n, *array.shape[2:]).take(cells, axis=0)

        columns = {}
        if not any(name.startswith("next_") for name in arrays):
            columns["next_observations"] = pick(arrays["observations"], (cells + n) % (ring * n))
        arrays.pop("ep_start", None)
        for name in list(arrays):
            columns[name] = pick(arrays.pop(name), cells)
        ended = columns.pop("dones") != 0
        timed_out = ended & (columns.pop("timeouts", 0) != 0)
        return Table(columns | {"terminations": ended & ~timed_out, "truncations": timed_out}, breaks)
