"""A step is one call of a kernel or of torch. The functions here find the kernels for a formula."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor

from rlframe.engine.cache import LANES, REGISTERS
from rlframe.engine.elementwise import COSTLY
from rlframe.engine.graph import KINDS, Shape
from rlframe.engine.kernels import Kernel, Loops, Operand, Product, Sort, Transpose

_TILE_VECTORS, _TILE_SUMS = (4, 24) if REGISTERS == 32 else (2, 12)
_LITERALS = (0, 1, -1)  # LLVM simplifies arithmetic with these, so they are part of the code


class Formula:
    """Elementwise operations on tensors, constants and at most one matrix product, not yet computed."""

    __slots__ = ("args", "cost", "detail", "dtype", "loads", "op", "products", "tensors")

    def __init__(self, op: str, dtype: torch.dtype, args: Sequence[Any], detail: Any = None) -> None:
        self.op, self.dtype, self.args, self.detail = op, dtype, args, detail
        self.cost: int = 0 if not args else 10 if op in COSTLY else 1
        loads: dict[int, Tensor] = {}
        self.products: list[Formula] = [self] if op == "product" else []
        for arg in {id(each): each for each in args}.values():
            if isinstance(arg, Formula):
                self.cost += arg.cost
                loads.update({id(each): each for each in arg.loads})
                self.products += [each for each in arg.products if each not in self.products]
            else:
                loads[id(arg)] = arg
        self.loads: list[Tensor] = list(loads.values())
        self.tensors: list[Tensor] = self.loads + [each for one in self.products for each in one.detail[:2]]


@dataclass
class Step:
    writes: list[Tensor]
    reads: list[Tensor]
    kernel: Kernel | None = None
    sizes: Sequence[int] = ()
    strides: Sequence[Sequence[int]] = ()
    """For the output and then for each of `reads`, in elements."""
    constants: list[int] = field(default_factory=list)
    pieces: int = 1
    """Threads may share these out."""
    work: int = 0
    """Roughly in multiply-adds."""
    bind: Callable[[list[Tensor], list[Tensor]], Callable[[], Any]] | None = None
    """In place of a kernel: given the real `writes` and `reads`, returns the function to call."""
    drawn: tuple[list[Tensor], list[Tensor]] | None = None
    """For a random step: its results, and what torch drew for them in the trace."""
    is_outside: bool = False
    """Whether the step is Python code that the trace has not seen."""

    def may_overwrite(self, home: Tensor, out: Tensor) -> bool:
        """Whether the step reads each element of `home` only to compute the same element of `out`."""
        if (
            not isinstance(self.kernel, Loops)
            or self.kernel.reduction
            or self.writes[0].numel() != out.numel()
        ):
            return False
        return all(
            read.data_ptr() == home.data_ptr() and strides == self.strides[0]
            for read, strides in zip(self.reads, self.strides[1:], strict=True)
            if storage_of(read) == storage_of(home)
        )


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def strides_over(tensor: Tensor, shape: Shape) -> list[int]:
    """The tensor's strides when it is broadcast to `shape`, with 0 for each axis of size 1."""
    own = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [0] * (len(shape) - len(own)) + own


def loops(
    lazy: Tensor | Formula,
    out: Tensor,
    shape: Shape,
    axis: int,
    reduction: str | None = None,
    reduced: tuple[int, ...] = (),
    *,
    is_divisible: bool = True,
) -> Step:
    """Computes `lazy` over `shape` with vectors along `axis`."""
    reads = [lazy] if isinstance(lazy, Tensor) else lazy.loads
    formula, constants = _instructions(lazy, reads, 1)
    strides = list(zip(*(strides_over(each, shape) for each in (out, *reads)), strict=True))
    order = sorted(
        (each for each, size in enumerate(shape) if size > 1), key=lambda a: (a == axis, a in reduced)
    )
    axes: list[Any] = []  # each has its size, whether it is reduced, and the operands' strides
    for each in order:
        size, is_reduced = shape[each], each in reduced
        if axes and axes[-1][1:] == (is_reduced, tuple(size * stride for stride in strides[each])):
            size *= axes.pop()[0]
        axes.append((size, is_reduced, strides[each]))
    axes = axes or [(1, False, (1,) + (0,) * len(reads))]
    length, reduces_lanes, along = axes[-1]
    if is_divisible and len(axes) == 1 and not reduction and length >= 16384 and length % 256 == 0:
        axes = [(length // 256, False, tuple(256 * stride for stride in along)), (256, False, along)]
        length = 256
    lanes, kept = 1 if length == 1 else LANES, sum(not is_reduced for _, is_reduced, _ in axes[:-1])
    operands = tuple(map(_operand, (out, *reads), along))
    kernel = Loops(
        lanes, operands, formula, kept, len(axes) - 1 - kept, reduction, reduces_lanes,
        has_whole_vectors=length >= lanes, has_partial_vector=length % lanes > 0,
    )  # fmt: skip
    work = math.prod(shape) * (getattr(lazy, "cost", 0) + 4 * len(operands))
    by_operand = list(zip(*(each[2] for each in axes), strict=True))
    return Step(
        [out],
        reads,
        kernel,
        [each[0] for each in axes],
        by_operand,
        constants,
        axes[0][0] if kept else 1,
        work,
    )


def products(lazy: Formula, out: Tensor) -> list[Step]:
    """A step for the whole tiles, and one for each edge."""
    left, right, axis = lazy.products[0].detail
    formula, constants = _instructions(lazy, lazy.loads, 3)
    others = [each.expand(out.shape) for each in (out, *lazy.loads)]
    if axis == out.dim() - 2:  # the kernel's vectors run along columns, so it computes the transposed product
        left, right, others = right.mT, left.mT, [each.mT for each in others]
    *matrices, rows, columns = others[0].shape
    sizes = (math.prod(matrices), rows, left.shape[-1], columns)
    tensors = [others[0].unsqueeze(-2), left.unsqueeze(-1), right.unsqueeze(-3)]
    tensors += [each.unsqueeze(-2) for each in others[1:]]
    strides = [strides_over(each, sizes) for each in tensors]
    operands = tuple(_operand(each, own[-1]) for each, own in zip(tensors, strides, strict=True))
    found = []
    for first_column, width, tile_width in _cut(columns, _TILE_VECTORS * LANES):
        vectors = -(-tile_width // LANES)
        for first_row, height, tile_height in _cut(rows, min(8, _TILE_SUMS // vectors)):
            corners = [
                each.as_strided((), (), each.storage_offset() + first_row * own[1] + first_column * own[3])
                for each, own in zip(tensors, strides, strict=True)
            ]
            kernel = Product(LANES, operands, formula, tile_height, vectors, tile_width % LANES > 0)
            part = (sizes[0], height, sizes[2], width)
            tiles = sizes[0] * (height // tile_height) * (width // tile_width)
            found.append(
                Step(corners[:1], corners[1:], kernel, part, strides, constants, tiles, math.prod(part))
            )
    return found


def transposes(source: Tensor, out: Tensor) -> list[Step] | None:
    """The steps of a copy between matrices that are adjacent on different axes, or None for other copies."""
    if source.shape != out.shape or out.dim() not in (2, 3) or min(out.shape[-2:]) < LANES:
        return None
    if out.stride(-1) != 1:
        source, out = source.mT, out.mT
    if (out.stride(-1), source.stride(-2), out.dtype, source.dtype) != (1, 1, torch.float32, torch.float32):
        return None
    found = []
    matrices = range(math.prod(out.shape[:-2]))
    for index, rows, columns in product(matrices, _cut(out.shape[-2], LANES), _cut(out.shape[-1], LANES)):
        part, into = (
            (each[index] if each.dim() == 3 else each).narrow(0, *rows[:2]).narrow(1, *columns[:2])
            for each in (source, out)
        )
        shape = (rows[1], columns[1])
        if rows[2] == columns[2] == LANES:
            strides = [into.stride(), part.stride()]
            found.append(
                Step(
                    [into], [part], Transpose(LANES), shape, strides, [], shape[0] // LANES, 8 * into.numel()
                )
            )
        else:
            found.append(loops(part, into, shape, int(shape[1] >= shape[0])))
    return found


def sort(rows: Tensor) -> Step:
    """Sorts each row of a matrix in place. Its columns are adjacent in memory."""
    count, length = rows.shape
    strides = [(rows.stride(1), 1)]
    return Step([rows], [], Sort(LANES), (length, count), strides, [], -(-count // LANES), count * length**2)


def _cut(count: int, unit: int) -> list[tuple[int, int, int]]:
    """The start, length and unit of the part of `count` that has whole units, and of the rest."""
    whole = count // unit * unit
    return [part for part in ((0, whole, unit), (whole, count - whole, count - whole)) if part[1]]


def _operand(tensor: Tensor, stride: int) -> Operand:
    return KINDS[tensor.dtype], "same" if stride == 0 else "adjacent" if stride == 1 else "strided"


def _instructions(lazy: Tensor | Formula, loads: list[Tensor], first_operand: int) -> tuple[tuple, list[int]]:
    """Returns the formula as a kernel takes it, and the bits of its constants."""
    operands = {id(each): index for index, each in enumerate(loads, first_operand)}
    places: dict[int, int] = {}
    instructions: list[tuple] = []
    constants: list[int] = []

    def visit(part: Any) -> int:
        if id(part) not in places:
            if isinstance(part, Tensor):
                op, rest = "load", [operands[id(part)]]
            elif part.op == "constant" and part.detail in _LITERALS:
                op, rest = "literal", [int(part.detail)]
            elif part.op == "constant":
                op, rest = "constant", [len(constants)]
                bits = struct.unpack("q", struct.pack("d", part.detail))[0]
                constants.append(bits if part.dtype.is_floating_point else int(part.detail))
            else:
                op, rest = part.op, list(map(visit, part.args))
            places[id(part)] = len(instructions)
            instructions.append((op, KINDS[part.dtype], *rest))
        return places[id(part)]

    visit(lazy)
    return tuple(instructions), constants
