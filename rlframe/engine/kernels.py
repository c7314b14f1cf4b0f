"""The kinds of kernel: loops over elements, matrix products, transposes and sorting.

A kernel's description holds no sizes, addresses or constants, so one compiled kernel serves many networks.
Those come in its table of arguments: the size of each axis, then each operand's address and its stride in
bytes along each axis, then the constants. The first operand is the output, and vectors lie along the last
axis. Every sum has a fixed order, whichever thread computes it.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from typing import Any, NamedTuple

from rlframe.engine.elementwise import OPERATIONS
from rlframe.engine.ir import BYTES, FLOATS, Function, Vector

Operand = tuple[str, str]
"""The kind of its elements, and how a vector's lanes lie in it. See `Function.load`."""
Instruction = tuple[Any, ...]
"""An operation, the kind of its result, and the places of the earlier instructions that it reads."""


class _Arguments:
    """Reads a kernel's table of arguments, and computes a formula at one position of the operands."""

    def __init__(self, code: Function, axes: int, operands: tuple[Operand, ...], formula: tuple) -> None:
        self.code, self.operands, self.formula = code, operands, formula
        self.sizes = [code.argument(axis) for axis in range(axes)]
        starts = [axes + index * (1 + axes) for index in range(len(operands) + 1)]
        self.pointers = [code.argument(start, "ptr") for start in starts[:-1]]
        self.strides: list[list[Any]] = [
            [code.argument(start + 1 + axis) for axis in range(axes)] for start in starts[:-1]
        ]
        for strides, (kind, access) in zip(self.strides, operands, strict=True):
            strides[-1] = {"same": 0, "adjacent": BYTES[kind]}.get(access, strides[-1])
        self.constants = {}
        for operation, kind, *rest in formula:
            if operation == "constant":
                wide = "double" if kind in FLOATS else "i64"
                self.constants[rest[0]] = code.spread(code.argument(starts[-1] + rest[0], wide), wide).to(
                    kind
                )

    def moved(self, pointers: list[str], axis: int, index: Any) -> list[str]:
        pairs = zip(pointers, self.strides, strict=True)
        return [self.code.advanced(pointer, index, strides[axis]) for pointer, strides in pairs]

    def load(self, index: int, pointer: str, mask: Vector | None) -> Vector:
        return self.code.load(pointer, *self.operands[index], self.strides[index][-1], mask)

    def store(self, value: Vector, pointers: list[str], mask: Vector | None) -> None:
        self.code.store(value, pointers[0], self.operands[0][1], self.strides[0][-1], mask)

    def compute(self, pointers: list[str], mask: Vector | None, **given: Callable[[], Vector]) -> Vector:
        values: list[Vector] = []
        for operation, kind, *rest in self.formula:
            if operation == "load":
                values.append(self.load(rest[0], pointers[rest[0]], mask))
            elif operation == "constant":
                values.append(self.constants[rest[0]])
            elif operation == "literal":
                values.append(self.code.constant(rest[0], kind))
            elif operation == "cast":
                values.append(values[rest[0]].to(kind))
            else:
                values.append((given.get(operation) or OPERATIONS[operation])(*(values[at] for at in rest)))
        return values[-1]


class Loops(NamedTuple):
    """Computes a formula for each element, and may reduce the results over some axes.

    The axes are the kept ones, of which threads share the first, then the reduced ones, then the vectors'.
    """

    lanes: int
    operands: tuple[Operand, ...]
    formula: tuple[Instruction, ...]
    kept_axes: int
    reduced_axes: int
    reduction: str | None
    reduces_lanes: bool
    has_whole_vectors: bool
    has_partial_vector: bool

    def write(self, code: Function) -> None:
        table = _Arguments(code, self.kept_axes + self.reduced_axes + 1, self.operands, self.formula)
        kind = self.operands[0][0]
        combine = OPERATIONS[self.reduction or "add"]
        neutral = 0 if self.reduction != "maximum" else -math.inf if kind in FLOATS else -(2**63)

        def enter(stack: ExitStack, pointers: list[str], first: int, count: int) -> list[str]:
            for axis in range(first, first + count):
                bounds = ("%start", "%stop") if axis == 0 and self.kept_axes else (0, table.sizes[axis])
                pointers = table.moved(pointers, axis, stack.enter_context(code.loop(*bounds)))
            return pointers

        def each_vector(pointers: list[str], body: Callable[[list[str], Vector | None, str], None]) -> None:
            whole = code.emit(f"and i64 {table.sizes[-1]}, {-self.lanes}")
            if self.has_whole_vectors:
                with code.loop(0, whole, self.lanes) as index:
                    body(table.moved(pointers, -1, index), None, index)
            if self.has_partial_vector:
                mask = code.first_lanes(code.emit(f"sub i64 {table.sizes[-1]}, {whole}"))
                body(table.moved(pointers, -1, whole), mask, whole)

        def map_vector(pointers: list[str], mask: Vector | None, index: str) -> None:
            table.store(table.compute(pointers, mask, index=lambda: code.lane_numbers(index)), pointers, mask)

        def reduce_vector(pointers: list[str], mask: Vector | None, index: str) -> None:
            total = code.variable(code.constant(neutral, kind))
            with ExitStack() as stack:
                inner = enter(stack, pointers, self.kept_axes, self.reduced_axes)
                total.set(combine(total.get(), table.compute(inner, mask)))
            table.store(total.get(), pointers, mask)

        def reduce_lanes(pointers: list[str]) -> None:
            total = code.variable(code.constant(neutral, kind))

            def add_vector(inner: list[str], mask: Vector | None, index: str) -> None:
                value = table.compute(inner, mask)
                total.set(combine(total.get(), mask.choose(value, neutral) if mask else value))

            with ExitStack() as stack:
                each_vector(enter(stack, pointers, self.kept_axes, self.reduced_axes), add_vector)
            code.do(f"store {kind} {_fold(total.get(), combine)}, ptr {pointers[0]}")

        with ExitStack() as stack:
            outer = enter(stack, table.pointers, 0, self.kept_axes)
            if self.reduces_lanes:
                reduce_lanes(outer)
            else:
                each_vector(outer, reduce_vector if self.reduction else map_vector)


def _shuffled(first: Vector, second: Vector, lanes: list[int]) -> Vector:
    code, order = first.function, ", ".join(f"i32 {lane}" for lane in lanes)
    name = code.emit(f"shufflevector {first}, {second}, {code.type_of('i32')} <{order}>")
    return Vector(code, name, first.kind)


def _fold(vector: Vector, combine: Callable[[Vector, Vector], Vector]) -> str:
    """Combines a vector's lanes into one number."""
    lanes = half = vector.function.lanes
    while half := half // 2:
        vector = combine(vector, _shuffled(vector, vector, [lane ^ half for lane in range(lanes)]))
    return vector.function.emit(f"extractelement {vector}, i32 0")


class Product(NamedTuple):
    """Multiplies matrices in tiles whose sums stay in registers, and applies a formula to each tile.

    The axes are the matrices, their rows, the depth and their columns. Operands 1 and 2 are the factors.
    Threads share the tiles, which are numbered down the rows so that a panel of columns stays in the cache.
    """

    lanes: int
    operands: tuple[Operand, ...]
    formula: tuple[Instruction, ...]
    rows: int
    vectors: int
    has_partial_vector: bool

    def write(self, code: Function) -> None:
        table = _Arguments(code, 4, self.operands, self.formula)
        _, all_rows, depth, all_columns = table.sizes
        width = self.vectors * self.lanes
        masks: list[Vector | None] = [None] * self.vectors
        if self.has_partial_vector:
            masks[-1] = code.first_lanes(code.emit(f"urem i64 {all_columns}, {self.lanes}"))
        panels = code.emit(f"udiv i64 {code.emit(f'add i64 {all_columns}, {width - 1}')}, {width}")
        down = code.emit(f"udiv i64 {all_rows}, {self.rows}")
        with code.loop("%start", "%stop") as tile:
            panel = code.emit(f"udiv i64 {tile}, {down}")
            row = code.emit(f"mul i64 {code.emit(f'urem i64 {tile}, {down}')}, {self.rows}")
            column = code.emit(f"mul i64 {code.emit(f'urem i64 {panel}, {panels}')}, {width}")
            corner = table.moved(table.pointers, 0, code.emit(f"udiv i64 {panel}, {panels}"))
            corner = table.moved(table.moved(corner, 1, row), 3, column)
            cells = product(range(self.rows), range(self.vectors))
            sums = {cell: code.variable(code.constant(0, "float")) for cell in cells}
            with code.loop(0, depth) as index:
                _, left, right, *_ = table.moved(corner, 2, index)
                rights = [
                    table.load(2, code.advanced(right, v * self.lanes, 4), m) for v, m in enumerate(masks)
                ]
                for r in range(self.rows):
                    factor = table.load(1, code.advanced(left, r, table.strides[1][1]), None)
                    for v, other in enumerate(rights):
                        sums[r, v].set(factor.times_plus(other, sums[r, v].get()))
            for r in range(self.rows):
                start_of_row = table.moved(corner, 1, r)
                for v, mask in enumerate(masks):
                    place = table.moved(start_of_row, 3, v * self.lanes)
                    table.store(table.compute(place, mask, product=sums[r, v].get), place, mask)


class Transpose(NamedTuple):
    """Copies whole squares of float32 from an operand whose first axis is adjacent to one whose last is."""

    lanes: int

    def write(self, code: Function) -> None:
        table = _Arguments(code, 2, (("float", "adjacent"), ("float", "strided")), ())
        lanes, half = self.lanes, self.lanes // 2
        zips = [[first + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for first in (0, half)]
        with code.loop("%start", "%stop") as square, code.loop(0, table.sizes[1], lanes) as column:
            corner = table.moved(table.pointers, 0, code.emit(f"mul i64 {square}, {lanes}"))
            out, source = table.moved(corner, 1, column)
            columns = (code.advanced(source, lane, table.strides[1][1]) for lane in range(lanes))
            vectors = [code.load(each, "float", "adjacent", "", None) for each in columns]
            for _ in range(lanes.bit_length() - 1):  # that many perfect shuffles transpose a square
                vectors = [_shuffled(vectors[i], vectors[i + half], z) for i in range(half) for z in zips]
            for lane, vector in enumerate(vectors):
                table.store(vector, [code.advanced(out, lane, table.strides[0][0])], None)


class Sort(NamedTuple):
    """Sorts float32 in place along the first axis, exchanging neighbours in as many rounds as it is long."""

    lanes: int

    def write(self, code: Function) -> None:
        table = _Arguments(code, 2, (("float", "adjacent"),), ())
        length, count = table.sizes
        last = code.emit(f"sub i64 {length}, 1")
        with code.loop("%start", "%stop") as vector, code.loop(0, length) as turn:
            first = code.emit(f"mul i64 {vector}, {self.lanes}")
            mask = code.first_lanes(code.emit(f"sub i64 {count}, {first}"))
            with code.loop(code.emit(f"and i64 {turn}, 1"), last, 2) as index:
                low = table.moved(table.moved(table.pointers, 1, first), 0, index)
                high = table.moved(low, 0, 1)
                a, b = table.load(0, low[0], mask), table.load(0, high[0], mask)
                swaps = (a > b) | a.differs(a)  # NaN comes last, as in torch
                table.store(swaps.choose(b, a), low, mask)
                table.store(swaps.choose(a, b), high, mask)


Kernel = Loops | Product | Transpose | Sort
