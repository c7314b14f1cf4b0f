"""Finding the rows of a replay buffer that were rewritten in place, without keeping a copy of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from rlframe.buffers.frames import FrameArray

_BLOCK_ROWS = 1024


class RowDigests:
    """A digest of each row. Blocks of rows are compared first, since that is many times quicker."""

    def __init__(self) -> None:
        self._of_blocks: dict[int, list[int]] = {}
        self._of_rows = np.zeros(0, np.uint64)

    def update(self, arrays: Mapping[str, Any], size: int) -> np.ndarray:
        """Looks at the first `size` rows. Returns a mask that is true for each that has changed."""
        capacity = len(next(iter(arrays.values())))
        if len(self._of_rows) != capacity:
            self._of_blocks, self._of_rows = {}, np.zeros(capacity, np.uint64)
        has_changed = np.zeros(capacity, bool)
        for start in range(0, size, _BLOCK_ROWS):
            rows = slice(start, min(start + _BLOCK_ROWS, size))
            parts = [_bytes_by_row(array, rows) for array in arrays.values()]
            digests = [xxh3_64_intdigest(part.data) for part in parts]
            if digests != self._of_blocks.get(start):
                of_rows = np.fromiter(map(xxh3_64_intdigest, np.hstack(parts)), np.uint64)
                has_changed[rows] = of_rows != self._of_rows[rows]
                self._of_blocks[start], self._of_rows[rows] = digests, of_rows
        return has_changed


def _bytes_by_row(array: Any, rows: slice) -> np.ndarray:
    """A compressed frame stands for itself by its hash, which Python computes only once."""
    if isinstance(array, FrameArray):
        part = np.fromiter(map(hash, array.frames[rows].flat), np.int64)
    else:
        part = np.ascontiguousarray(array[rows])
    return part.reshape(rows.stop - rows.start, -1).view(np.uint8)
