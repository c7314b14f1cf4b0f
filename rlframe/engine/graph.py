"""The graph that a trace becomes: values that never change, made by a few primitive operations.

| `Value.op` | The value is |
|---|---|
| `input` | the content of a tensor that outlives the call, such as a weight |
| `batch` | its argument, laid out so that a vector holds one feature of many samples |
| `constant` | a number |
| `cast`, and the names in `elementwise.OPERATIONS` | computed element by element, with broadcasting |
| `expand`, `view` | its argument, broadcast or indexed in another way |
| `reduce` | a sum or a maximum over some axes, which keep the size 1 |
| `product` | a matrix product, or a batch of them |
| `sort` | a matrix with each row in order |
| `assemble` | new memory, with each argument written to a view of it |
| `torch`, `result` | an operation that torch computes, and one of its results |
| `mask` | random booleans |
| `flush` | no value: it writes its arguments to tensors that outlive the call |
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce as fold
from itertools import count
from typing import Any

import numpy as np
import torch

from rlframe.engine.elementwise import FLOAT32_ONLY

KINDS = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "i1",
}
Shape = tuple[int, ...]
View = Callable[[torch.Tensor], torch.Tensor]

_COMPARISONS = {"lt", "le", "eq", "ne"}
_FOR_INTEGERS = {*_COMPARISONS, "add", "sub", "mul", "abs", "maximum", "minimum", "where", "and_", "or_"}
_orders = count()


def _operator(op: str, *, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return (
        (lambda self, other: apply(op, other, self))
        if reflected
        else lambda self, other: apply(op, self, other)
    )


class Value:
    __slots__ = ("args", "detail", "dtype", "op", "order", "shape")

    def __init__(
        self, op: str, args: Sequence["Value"], shape: Shape, dtype: Any, detail: Any = None
    ) -> None:
        self.op, self.args, self.shape, self.dtype, self.detail = op, args, shape, dtype, detail
        self.order = next(_orders)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    __and__, __or__ = _operator("and_"), _operator("or_")

    def __neg__(self) -> "Value":
        return self * -1

    def to(self, dtype: torch.dtype) -> "Value":
        if self.op == "expand" and dtype != self.dtype:
            return self.args[0].to(dtype).expand(self.shape)
        return self if dtype == self.dtype else Value("cast", [self], self.shape, dtype)

    def expand(self, shape: Shape) -> "Value":
        return self if shape == self.shape else Value("expand", [self], shape, self.dtype)

    def view(self, function: View, shape: Shape) -> "Value":
        return Value("view", [self], shape, self.dtype, function)

    def reshape(self, shape: Shape) -> "Value":
        return self if shape == self.shape else self.view(lambda tensor: tensor.view(shape), shape)

    def unsqueeze(self, dim: int) -> "Value":
        return self.reshape((*self.shape[:dim], 1, *self.shape[dim:]))

    def axes(self, dims: int | Iterable[int] | None) -> tuple[int, ...]:
        """As in torch, no axes at all mean all axes."""
        dims = [dims] if isinstance(dims, int) else list(dims or range(len(self.shape)))
        return tuple(sorted(dim % len(self.shape) for dim in dims if self.shape))

    def count(self, dims: Any = None) -> int:
        return math.prod(self.shape[axis] for axis in self.axes(dims))

    def sum(self, dims: Any = None) -> "Value":
        return self._reduce("add", dims)

    def mean(self, dims: Any = None) -> "Value":
        return self.sum(dims) / self.count(dims)

    def max(self, dims: Any = None) -> "Value":
        return self._reduce("maximum", dims)

    def _reduce(self, op: str, dims: Any) -> "Value":
        axes = tuple(axis for axis in self.axes(dims) if self.shape[axis] > 1)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        wide = self if self.dtype.is_floating_point else self.to(torch.int64)
        return Value("reduce", [wide], shape, wide.dtype, (op, axes)) if axes else wide


def constant(number: Any, dtype: torch.dtype | None = None) -> Value:
    natural = (
        torch.bool if isinstance(number, bool) else torch.int64 if isinstance(number, int) else torch.float32
    )
    return Value("constant", (), (), dtype or natural, number)


def as_value(operand: Any, dtype: torch.dtype) -> Value:
    return operand.to(dtype) if isinstance(operand, Value) else constant(operand, dtype)


def from_tensor(tensor: torch.Tensor) -> Value:
    return Value("input", (), tuple(tensor.shape), tensor.dtype, tensor)


def apply(op: str, *operands: Any) -> Value:
    """An elementwise operation on values and Python's numbers, with torch's broadcasting and promotion."""
    condition = [as_value(operands[0], torch.bool)] if op == "where" else []
    dtype = _common_dtype(operands[len(condition) :])
    if op not in _FOR_INTEGERS and not dtype.is_floating_point:
        dtype = torch.float32
    elif not dtype.is_floating_point and (
        dtype != torch.bool or op not in ("and_", "or_", "eq", "ne", "where")
    ):
        dtype = torch.int64
    if op in FLOAT32_ONLY and dtype != torch.float32:
        raise NotImplementedError
    args = condition + [as_value(each, dtype) for each in operands[len(condition) :]]
    distinct = [each.args[0] if each.op == "expand" else each for each in args]  # spares work on the copies
    result = Value(op, distinct, _broadcast(distinct), torch.bool if op in _COMPARISONS else dtype)
    return result if distinct == args else result.expand(_broadcast(args))


def _broadcast(values: list[Value]) -> Shape:
    shapes = {each.shape for each in values if each.shape} or {()}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def _common_dtype(operands: Sequence[Any]) -> torch.dtype:
    """Floats win over integers, and those over booleans. Within each, a tensor with axes sets the width."""
    if all(type(each) is not Value or each.dtype is torch.float32 for each in operands) and Value in map(
        type, operands
    ):
        return torch.float32

    def rank(operand: Any) -> tuple[int, int, torch.dtype]:
        value = operand if isinstance(operand, Value) else constant(operand)
        category = 2 if value.dtype.is_floating_point else int(value.dtype != torch.bool)
        return category, (value is operand) + bool(value.shape), value.dtype

    ranks = [rank(each) for each in operands]
    best = max(each[:2] for each in ranks)
    return fold(torch.promote_types, [each[2] for each in ranks if each[:2] == best])


def where(condition: Any, if_true: Any, if_false: Any) -> Value:
    return apply("where", condition, if_true, if_false)


def product(left: Value, right: Value) -> Value:
    if left.dtype != torch.float32:
        raise NotImplementedError
    if left.shape[-1] == 1:
        return left * right
    return Value("product", [left, right], (*left.shape[:-1], right.shape[-1]), left.dtype)


def assemble(shape: Shape, dtype: torch.dtype, parts: Sequence[tuple[View, Value]]) -> Value:
    """Later parts overwrite earlier ones."""
    return Value("assemble", [part.to(dtype) for _, part in parts], shape, dtype, [view for view, _ in parts])


def positions(shape: Shape, axis: int) -> Value:
    """0, 1, 2 and so on along one axis, as floats, which take half the registers of 64-bit integers."""
    sizes = [size if each == axis else 1 for each, size in enumerate(shape)]
    return from_tensor(torch.arange(shape[axis], dtype=torch.float32).view(sizes))


def needed_by(roots: Iterable[Value]) -> list[Value]:
    """The values that `roots` depend on, in the order in which they were made."""
    found, pending = {}, list(roots)
    while pending:
        if (value := pending.pop()).order not in found:
            found[value.order] = value
            pending += value.args
    return [found[order] for order in sorted(found)]
