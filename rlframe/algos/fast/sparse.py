"""Products with a matrix that is mostly zeros, as the gradient behind a trained ReLU layer is."""

import numpy as np
import torch as th
from torch import from_numpy

from rlframe.algos.fast.kernels import Array

# With AVX2 a non-zero entry costs twice its share of a dense product, and finding the entries costs more.
# Wider vectors speed up only the dense product.
USE_SPARSE = th.backends.cpu.get_cpu_capability() == "AVX2"
MAX_DENSITY = 0.3
MIN_SIDE = 100


class SparseMatrix:
    def __init__(self, dense: Array, non_zero: Array) -> None:
        self._rows, self._columns = dense.shape
        positions = non_zero.ravel().nonzero()[0]
        self._values = dense.take(positions)
        positions = positions.astype(np.int32)
        self._row = positions // self._columns
        self._column = positions - self._row * self._columns

    @classmethod
    def if_quicker(cls, dense: Array, other_side: int) -> "SparseMatrix | None":
        """None where a dense product with a matrix `other_side` wide would be as quick."""
        if not USE_SPARSE or min(*dense.shape, other_side) < MIN_SIDE:
            return None
        non_zero = dense != 0
        return cls(dense, non_zero) if np.count_nonzero(non_zero) <= MAX_DENSITY * dense.size else None

    def times(self, right: Array) -> Array:
        return _product(self._rows, self._row, self._column, self._values, right)

    def transposed_times(self, right: Array) -> Array:
        # NumPy sorts integers of up to 16 bits in linear time.
        order = self._column.astype(np.min_scalar_type(self._columns)).argsort(kind="stable")
        row, column, values = (each.take(order) for each in (self._column, self._row, self._values))
        return _product(self._columns, row, column, values, right)


def _product(rows: int, sorted_row: Array, column: Array, values: Array, right: Array) -> Array:
    """Torch's kernel for weighted sums of embeddings is a sparse-times-dense product."""
    starts = sorted_row.searchsorted(np.arange(rows, dtype=np.int32)).astype(np.int32)
    table, indices, offsets, weights = map(from_numpy, (right, column, starts, values))
    return th.embedding_bag(table, indices, offsets, per_sample_weights=weights)[0].numpy()
