"""The operations that a network's passes consist of: how Python describes each, and how a kernel runs it.

An `Op` holds bare addresses, so whoever keeps one must keep its arrays.
"""

import numpy as np

from rlframe.engine import simd
from rlframe.engine.compiler import helper, inlined, summing_helper
from rlframe.engine.simd import LANES, TILE_ROWS, TILE_VECTORS, Op, floats_at

_NOTHING, _PRODUCT, _TRANSPOSE, _ROW_SUMS, _TANH, _TANH_SLOPE = range(6)
_TILE_COLUMNS = TILE_VECTORS * LANES
_DEPTH = 96  # so many rows of a tile's `right` stay in the first-level cache

f32 = np.float32


def zeros(*shape: int) -> np.ndarray:
    """Starts on a cache line, and leaves room for the last vector to be read whole."""
    size = int(np.prod(shape))
    memory = np.zeros(size + 32, f32)
    start = -_address(memory) % 64 // 4
    return memory[start : start + size].reshape(shape)


def padded(count: int) -> int:
    return -(-count // LANES) * LANES


def product(
    out: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    *,
    bias: np.ndarray | None = None,
    add: bool = False,
    relu: bool = False,
    where_active: np.ndarray | None = None,
) -> list[Op]:
    """`out = left @ right`, plus a bias for each row or plus `out`. Then a ReLU, or the slope of one."""
    assert (len(left), left.shape[1], right.shape[1]) == (len(out), len(right), out.shape[1])
    assert where_active is None or where_active.strides == out.strides
    parts = -(-len(right) // _DEPTH)
    depth = -(-len(right) // parts)
    ops = [
        _op(_PRODUCT, out, right[at:])._replace(
            depth=min(depth, len(right) - at),
            left=_address(left[:, at:]),
            left_stride=left.strides[0],
            left_step=left.strides[1],
            start=simd.FROM_OUT if at or add else simd.FROM_ZERO,
        )
        for at in range(0, len(right), depth)
    ]
    if bias is not None:
        ops[0] = ops[0]._replace(start=simd.FROM_BIAS, bias=_address(bias))
    if relu:
        ops[-1] = ops[-1]._replace(finish=simd.STORE_RELU)
    if where_active is not None:
        ops[-1] = ops[-1]._replace(finish=simd.STORE_WHERE_ACTIVE, activations=_address(where_active))
    return ops


def transpose(out: np.ndarray, source: np.ndarray) -> Op:
    """Writes whole squares, so `out` is a corner of a padded array."""
    return _op(_TRANSPOSE, out, source)


def row_sums(out: np.ndarray, source: np.ndarray, *, add: bool) -> Op:
    op = _op(_ROW_SUMS, out[:, None], source)
    return op._replace(depth=source.shape[1], start=simd.FROM_OUT if add else simd.FROM_ZERO)


def tanh(values: np.ndarray) -> Op:
    return _op(_TANH, values, values)


def times_tanh_slope(gradient: np.ndarray, activations: np.ndarray) -> Op:
    return _op(_TANH_SLOPE, gradient, activations)


def _op(kind: int, out: np.ndarray, right: np.ndarray) -> Op:
    return Op(kind, len(out), out.shape[1], _address(out), out.strides[0], _address(right), right.strides[0])


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


@inlined
def run(op: Op) -> None:
    if op.kind == _PRODUCT:
        for column in range(0, op.columns, _TILE_COLUMNS):
            row, columns = 0, min(_TILE_COLUMNS, op.columns - column)
            for rows in TILE_ROWS:
                while row + rows <= op.rows:
                    simd.multiply_tile(op, row, column, rows, columns)
                    row += rows
    elif op.kind == _TRANSPOSE:
        for column in range(0, op.columns, LANES):
            for row in range(0, op.rows, LANES):
                simd.transpose_square(op, row, column)
    elif op.kind != _NOTHING:
        for row in range(op.rows):
            out, right = floats_at(op.out + row * op.out_stride), floats_at(op.right + row * op.right_stride)
            if op.kind == _ROW_SUMS:
                out[0] = _sum(right, op.depth) + (out[0] if op.start == simd.FROM_OUT else f32(0))
            elif op.kind == _TANH:
                for column in range(op.columns):
                    out[column] = _tanh(out[column])
            else:
                for column in range(op.columns):
                    out[column] *= f32(1) - right[column] * right[column]


@summing_helper
def _sum(values: np.ndarray, count: int) -> np.float32:
    total = f32(0)
    for index in range(count):
        total += values[index]
    return total


# The coefficients of the Eigen library's rational approximation, highest power first.
_ODD = tuple(map(f32, (-2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11,
    5.12229709037114e-08, 1.48572235717979e-05, 6.37261928875436e-04, 4.89352455891786e-03)))  # fmt: skip
_EVEN = tuple(
    map(f32, (1.19825839466702e-06, 1.18534705686654e-04, 2.268434632439e-03, 4.89352518554385e-03))
)
_SATURATED = f32(7.905311)


@helper
def _tanh(x: np.float32) -> np.float32:
    """Within 4e-7. Unlike the C library's, it can be computed a vector at a time."""
    x = _SATURATED if x > _SATURATED else -_SATURATED if x < -_SATURATED else x
    square, odd, even = x * x, _ODD[0], _EVEN[0]
    for coefficient in _ODD[1:]:
        odd = odd * square + coefficient
    for coefficient in _EVEN[1:]:
        even = even * square + coefficient
    ratio = x * odd / even
    return f32(1) if ratio > f32(1) else f32(-1) if ratio < f32(-1) else ratio
