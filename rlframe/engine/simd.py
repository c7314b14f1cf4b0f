"""The few instructions that numba cannot express, written in LLVM's vectors so that they suit any processor.

Arrays are given by address, and strides count bytes.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rlframe.engine.compiler import TARGET

_FEATURES = TARGET[2].split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
# A tile's sums stay in registers: 24 of the 32 that AVX-512 and NEON have, or 12 of 16.
TILE_ROWS = (6, 4, 2, 1)
TILE_VECTORS = 4 if LANES == 16 or TARGET[0].startswith(("aarch64", "arm64")) else 2

FROM_ZERO, FROM_BIAS, FROM_OUT = range(3)
STORE, STORE_RELU, STORE_WHERE_ACTIVE = range(3)

_INT, _LANE, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_VECTOR, _LANES = ir.VectorType(_FLOAT, LANES), ir.VectorType(_LANE, LANES)
_ZERO = ir.Constant(_VECTOR, [0.0] * LANES)


class Op(NamedTuple):
    """One operation on `out`, which is (rows, columns). For a product, `out = left @ right`."""

    kind: Any = 0
    rows: Any = 0
    columns: Any = 0
    out: Any = 0
    out_stride: Any = 0
    right: Any = 0
    right_stride: Any = 0
    depth: Any = 0
    left: Any = 0
    left_stride: Any = 0
    left_step: Any = 0
    start: Any = FROM_ZERO
    bias: Any = 0
    finish: Any = STORE
    activations: Any = 0
    """For STORE_WHERE_ACTIVE. Laid out like `out`."""


_OP = types.NamedUniTuple(types.int64, len(Op._fields), Op)


class _Code:
    """Emits vector instructions."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def offset(self, address: Any, *steps: tuple[Any, Any]) -> Any:
        for step in steps:
            count, stride = (_INT(each) if isinstance(each, int) else each for each in step)
            address = self.builder.add(address, self.builder.mul(count, stride))
        return address

    def pointer(self, address: Any, kind: ir.Type = _VECTOR) -> Any:
        return self.builder.inttoptr(address, kind.as_pointer())

    def load(self, address: Any, kind: ir.Type = _VECTOR) -> Any:
        return self.builder.load(self.pointer(address, kind), align=4)

    def store(self, value: Any, address: Any) -> None:
        self.builder.store(value, self.pointer(address), align=4)

    def store_first(self, count: Any, value: Any, address: Any) -> None:
        count = self.spread(self.builder.trunc(count, _LANE))
        wanted = self.builder.icmp_signed("<", ir.Constant(_LANES, list(range(LANES))), count)
        name = f"llvm.masked.store.v{LANES}f32.p0"
        self.call(name, ir.VoidType(), value, self.pointer(address), _LANE(4), wanted)

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.Constant(_LANES, lanes))

    def spread(self, scalar: Any) -> Any:
        blank = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
        return self.shuffle(self.builder.insert_element(blank, scalar, _LANE(0)), blank, [0] * LANES)

    def zero_unless_positive(self, value: Any, condition: Any) -> Any:
        """NaN passes, as it does in torch."""
        return self.builder.select(self.builder.fcmp_ordered("<=", condition, _ZERO), _ZERO, value)

    def call(self, name: str, result: ir.Type, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [each.type for each in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def switch(self, value: Any, cases: dict[int, Callable[[], None]]) -> None:
        end = self.builder.append_basic_block()
        switch = self.builder.switch(value, end)
        for case, emit in cases.items():
            block = self.builder.append_basic_block()
            switch.add_case(_INT(case), block)
            self.builder.position_at_end(block)
            emit()
            self.builder.branch(end)
        self.builder.position_at_end(end)


def _instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function that emits code callable in a kernel."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[Any]) -> Any:
            values = cgutils.unpack_tuple(builder, values[0])
            named = [
                Op(*cgutils.unpack_tuple(builder, v)) if t == _OP else v
                for t, v in zip(parameters, values, strict=True)
            ]
            return emit(_Code(builder), *named) or context.get_dummy_value()

        def typed(context: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple(parameters)), generate

        typed.__name__ = emit.__name__
        return intrinsic(typed)

    return decorate


@_instruction(types.void, _OP, *[types.int64] * 4)
def multiply_tile(code: _Code, op: Op, row: Any, column: Any, rows: Any, columns: Any) -> None:
    """Computes the tile of a product whose corner is at (row, column). Each shape has a function."""
    builder = code.builder
    corner = code.offset(_INT(0), (row, op.out_stride), (column, 4))
    op = op._replace(
        out=builder.add(op.out, corner),
        activations=builder.add(op.activations, corner),
        left=code.offset(op.left, (row, op.left_stride)),
        bias=code.offset(op.bias, (row, 4)),
        right=code.offset(op.right, (column, 4)),
        columns=columns,
    )
    vectors = builder.udiv(builder.add(columns, _INT(LANES - 1)), _INT(LANES))
    shapes = product(TILE_ROWS, range(1, TILE_VECTORS + 1))
    code.switch(
        code.offset(vectors, (rows, TILE_VECTORS)),
        {
            rows * TILE_VECTORS + vectors: partial(
                builder.call, _Tile(builder.module, rows, vectors).function, op
            )
            for rows, vectors in shapes
        },
    )


class _Tile:
    """Each element is one chain of multiply-adds along the depth, whatever the tile and the vector width."""

    def __init__(self, module: ir.Module, rows: int, vectors: int) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_INT] * len(Op._fields))
        self.function = ir.Function(module, kind, f"tile_{rows}_by_{vectors}")
        self.function.linkage = "internal"
        self.function.attributes.add("noinline")  # or each call would work out the addresses of every shape
        builder = ir.IRBuilder(self.function.append_basic_block())
        self.code, self.op, self.rows, self.vectors = _Code(builder), Op(*self.function.args), rows, vectors
        self.sums = {cell: builder.alloca(_VECTOR) for cell in product(range(rows), range(vectors))}
        self._emit()
        builder.ret_void()

    def _emit(self) -> None:
        code, op, builder = self.code, self.op, self.code.builder
        starts = {
            FROM_ZERO: lambda cell: _ZERO,
            FROM_BIAS: lambda cell: code.spread(code.load(code.offset(op.bias, (cell[0], 4)), _FLOAT)),
            FROM_OUT: lambda cell: code.load(self._address(op.out, cell)),
        }
        code.switch(op.start, {case: self._setting(value) for case, value in starts.items()})
        with cgutils.for_range(builder, op.depth) as loop:
            self._add_products(loop.index)
        finishes = {
            STORE_RELU: lambda cell: code.zero_unless_positive(self._sum(cell), self._sum(cell)),
            STORE_WHERE_ACTIVE: lambda cell: code.zero_unless_positive(
                self._sum(cell), code.load(self._address(op.activations, cell))
            ),
        }
        code.switch(op.finish, {case: self._setting(value) for case, value in finishes.items()})
        self._store()

    def _add_products(self, index: Any) -> None:
        code, op = self.code, self.op
        right = code.offset(op.right, (index, op.right_stride))
        rights = [code.load(code.offset(right, (vector, 4 * LANES))) for vector in range(self.vectors)]
        for row in range(self.rows):
            left = code.load(code.offset(op.left, (row, op.left_stride), (index, op.left_step)), _FLOAT)
            for vector, factor in enumerate(rights):
                terms = (code.spread(left), factor, self._sum((row, vector)))
                code.builder.store(
                    code.call(f"llvm.fmuladd.v{LANES}f32", _VECTOR, *terms), self.sums[row, vector]
                )

    def _store(self) -> None:
        code, op, builder = self.code, self.op, self.code.builder
        last = [cell for cell in self.sums if cell[1] == self.vectors - 1]
        for cell in self.sums:
            if cell not in last:
                code.store(self._sum(cell), self._address(op.out, cell))
        left_over = builder.urem(op.columns, _INT(LANES))
        with builder.if_else(cgutils.is_null(builder, left_over)) as (whole, ragged):
            with whole:
                for cell in last:
                    code.store(self._sum(cell), self._address(op.out, cell))
            with ragged:
                for cell in last:
                    code.store_first(left_over, self._sum(cell), self._address(op.out, cell))

    def _setting(self, value: Callable[[tuple[int, int]], Any]) -> Callable[[], None]:
        def emit() -> None:
            for cell, slot in self.sums.items():
                self.code.builder.store(value(cell), slot)

        return emit

    def _sum(self, cell: tuple[int, int]) -> Any:
        return self.code.builder.load(self.sums[cell])

    def _address(self, corner: Any, cell: tuple[int, int]) -> Any:
        return self.code.offset(corner, (cell[0], self.op.out_stride), (cell[1], 4 * LANES))


@_instruction(types.void, _OP, types.int64, types.int64)
def transpose_square(code: _Code, op: Op, row: Any, column: Any) -> None:
    """Fills a square of `out` from `right`. Past the last row of `right`, it repeats that row."""
    builder, vectors = code.builder, []
    last = builder.sub(op.columns, _INT(1))
    for lane in range(LANES):
        source = code.call("llvm.smin.i64", _INT, builder.add(column, _INT(lane)), last)
        vectors.append(code.load(code.offset(op.right, (source, op.right_stride), (row, 4))))
    half = LANES // 2
    zips = [[first + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for first in (0, half)]
    for _ in range(LANES.bit_length() - 1):  # that many perfect shuffles transpose a square
        vectors = [code.shuffle(vectors[i], vectors[i + half], lanes) for i in range(half) for lanes in zips]
    for lane, vector in enumerate(vectors):
        code.store(vector, code.offset(op.out, (row, op.out_stride), (lane, op.out_stride), (column, 4)))


@_instruction(_OP, types.int64)
def op_at(code: _Code, address: Any) -> Any:
    return code.load(address, ir.ArrayType(_INT, len(Op._fields)))


@_instruction(types.CPointer(types.float32), types.int64)
def floats_at(code: _Code, address: Any) -> Any:
    return code.pointer(address, _FLOAT)


@_instruction(types.int64, types.int64, types.int64)
def call_at(code: _Code, function: Any, argument: Any) -> Any:
    """Calls a C function that takes a pointer and returns 32 bits."""
    pointer = code.pointer(function, ir.FunctionType(_LANE, [_INT]))
    return code.builder.zext(code.builder.call(pointer, [argument]), _INT)


@_instruction(types.int64, types.int64)
def atomic_read(code: _Code, address: Any) -> Any:
    return code.builder.load_atomic(code.pointer(address, _INT), "seq_cst", 8)


@_instruction(types.void, types.int64, types.int64)
def atomic_write(code: _Code, address: Any, value: Any) -> None:
    code.builder.store_atomic(value, code.pointer(address, _INT), "release", 8)


@_instruction(types.int64, types.int64, types.int64)
def atomic_add(code: _Code, address: Any, value: Any) -> Any:
    """Returns what was there before."""
    return code.builder.atomic_rmw("add", code.pointer(address, _INT), value, "seq_cst")
