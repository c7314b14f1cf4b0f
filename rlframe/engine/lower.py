"""Turning a graph into a list of steps: fusing elementwise operations, and choosing layouts and kernels.

An elementwise result stays a `Formula` until something needs it in memory, and so becomes part of the kernel
that reads it. Memory is described by torch tensors, so that torch's own functions make views of it. Those in
`Plan.temporaries` are never touched: `program.py` gives each its real place.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rlframe.engine import steps
from rlframe.engine.elementwise import COSTLY
from rlframe.engine.graph import Shape, Value, View, needed_by
from rlframe.engine.steps import Formula, Step, storage_of, strides_over

Lazy = Tensor | Formula
_SHORT = 8  # an axis below this length fills too little of a vector
_AFTER_PRODUCT = 6  # the most operations to apply to a product's tile, whose code is repeated for each vector


@dataclass
class Plan:
    steps: list[Step] = field(default_factory=list)
    temporaries: dict[int, Tensor] = field(default_factory=dict)
    """By storage."""
    homes: dict[int, Tensor] = field(default_factory=dict)
    """For some temporaries, the tensor outside the call that they are written to directly."""


def lower(effects: Sequence[Value]) -> Plan:
    """`effects` are the values that must be computed. The last is a `flush`."""
    return _Lowering(needed_by(effects)).plan


class _Lowering:
    def __init__(self, values: list[Value]) -> None:
        self.plan = Plan()
        self._lazy: dict[Value, Any] = {}
        self._transposed: dict[Any, Tensor] = {}
        self._uses = Counter(arg for value in values for arg in set(value.args))
        self._last, self._first_step_since_flush = values[-1], 0
        kept = {arg for value in values if value.op == "flush" for arg in value.args}
        for value in values:
            result = getattr(self, f"_lower_{value.op}", self._lower_elementwise)(value)
            is_shared = self._uses[value] > 1 and not _is_worth_repeating(result, value.shape)
            if isinstance(result, Formula) and (is_shared or value in kept):
                result = self._store(result, value.shape)
            self._lazy[value] = result
            for arg in set(value.args):
                self._uses[arg] -= 1
                if not self._uses[arg]:
                    del self._lazy[arg]

    # One method for each primitive

    def _lower_input(self, value: Value) -> Lazy:
        return value.detail

    def _lower_constant(self, value: Value) -> Lazy:
        return Formula("constant", value.dtype, (), value.detail)

    def _lower_batch(self, value: Value) -> Lazy:
        return self._copy(self._lazy[value.args[0]], self._empty(value.shape, value.dtype, 0))

    def _lower_expand(self, value: Value) -> Lazy:
        return self._for_broadcasting(value.args[0])

    def _lower_elementwise(self, value: Value) -> Lazy:
        args = [
            self._lazy[arg] if arg.shape == value.shape else self._for_broadcasting(arg) for arg in value.args
        ]
        formula = Formula(value.op, value.dtype, args)
        if len(formula.products) > 1 or (formula.products and not _fits_tile(formula, value.shape)):
            stored = {id(each): self._without_product(each, value.shape) for each in args}
            formula = Formula(value.op, value.dtype, [stored[id(each)] for each in args])
        return formula

    def _lower_view(self, value: Value) -> Lazy:
        shape = value.args[0].shape
        source = self._without_product(self._lazy[value.args[0]], shape)
        # A reshape fails on axes that are broadcast, or that are not laid out in their order.
        with suppress(RuntimeError):
            return _viewed(source, shape, value.detail)
        if isinstance(source, Formula) or source.shape != shape or 0 in source.stride():
            source = self._store(source, shape)
            with suppress(RuntimeError):
                return value.detail(source)
        return value.detail(self._copy(source, self._empty(shape, value.dtype)))

    def _lower_sort(self, value: Value) -> Lazy:
        out = self._empty(value.shape, value.dtype, 0)
        self._copy(self._lazy[value.args[0]], out)
        self.plan.steps.append(steps.sort(out))
        return out

    def _lower_reduce(self, value: Value) -> Lazy:
        shape, (op, axes) = value.args[0].shape, value.detail
        return self._reduce(self._without_product(self._lazy[value.args[0]], shape), shape, op, axes)

    def _lower_product(self, value: Value) -> Lazy:
        """Vectors run along an axis of the result on which one factor already has adjacent elements."""
        left, right = map(self._in_memory, value.args)
        (*_, rows, depth), columns = left.shape, right.shape[-1]
        if left.stride(-2) == 1 and rows >= _SHORT // 2:
            return Formula("product", value.dtype, (), (left, right, len(value.shape) - 2))
        if right.stride(-1) != 1 or columns < _SHORT // 2:
            if min(rows, columns) < _SHORT:
                terms = Formula("mul", value.dtype, [left.unsqueeze(-1), right.unsqueeze(-3)])
                shape = (*value.shape[:-1], depth, columns)
                axis = len(shape) - 2
                along = axis if depth >= _SHORT and left.stride(-1) == right.stride(-2) == 1 else None
                return self._reduce(terms, shape, "add", (axis,), along).squeeze(-2)
            key = (right.data_ptr(), right.shape, right.stride())
            if key not in self._transposed:
                self._transposed[key] = self._copy(
                    right, self._empty(right.shape, right.dtype, right.dim() - 1)
                )
            right = self._transposed[key]
        return Formula("product", value.dtype, (), (left, right, len(value.shape) - 1))

    def _lower_assemble(self, value: Value) -> Lazy:
        parts = [self._without_product(self._lazy[arg], arg.shape) for arg in value.args]
        out = self._empty(value.shape, value.dtype, _first_long_axis(value.shape))
        for view, part in zip(value.detail, parts, strict=True):
            try:
                self._copy(part, view(out))
            except RuntimeError:  # as in `_lower_view`
                out = self._copy(out, self._empty(value.shape, value.dtype))
                self._copy(part, view(out))
        return out

    def _lower_torch(self, value: Value) -> Any:
        bind, examples, is_random = value.detail
        reads = list(map(self._in_memory, value.args))
        outs = [self._empty(tuple(each.shape), each.dtype) for each in examples]
        self.plan.steps.append(Step(outs, reads, bind=bind, drawn=(outs, examples) if is_random else None))
        return outs

    def _lower_result(self, value: Value) -> Lazy:
        return self._lazy[value.args[0]][value.detail]

    def _lower_mask(self, value: Value) -> Lazy:
        probability, example = value.detail
        out = self._empty(value.shape, torch.bool, _first_long_axis(value.shape))
        whole = self.plan.temporaries[storage_of(out)]
        seeds = self._lazy[value.args[0]].unbind()
        uniform = Formula("uniform", torch.float32, [Formula("index", torch.int32, ()), *seeds])
        is_kept = Formula("lt", torch.bool, [uniform, Formula("constant", torch.float32, (), probability)])
        step = steps.loops(is_kept, whole, tuple(whole.shape), 0, is_divisible=False)
        step.drawn = ([out], [example])
        self.plan.steps.append(step)
        return out

    def _lower_flush(self, value: Value) -> None:
        """All values are computed before any is written, since one may depend on another's old content."""
        homes, bind = value.detail
        sources: dict[int, tuple[Tensor, Tensor]] = {}
        for arg, home in zip(value.args, homes, strict=True):
            source = self._lazy[arg]
            if not self._can_replace(source, home) or storage_of(source) in sources:
                source = self._copy(source, self._empty(tuple(home.shape), home.dtype))
            sources[storage_of(source)] = (source, home)
        if value is self._last:
            self._write_directly(sources)
        else:
            self._detach_from_homes()
        for source, home in sources.values():
            self._copy(source, home)
        if bind:
            self.plan.steps.append(Step([], [], bind=bind, is_outside=True))
        self._first_step_since_flush = len(self.plan.steps)

    def _can_replace(self, source: Lazy, home: Tensor) -> bool:
        if not isinstance(source, Tensor) or (whole := self.plan.temporaries.get(storage_of(source))) is None:
            return False
        return source.shape == home.shape and source.is_contiguous() and whole.numel() == home.numel()

    def _write_directly(self, sources: dict[int, tuple[Tensor, Tensor]]) -> None:
        """Spares the copy of a result to its home, if the home's old content is not read after it is made."""
        last_read: dict[int, int] = {}
        first_write: dict[int, int] = {}
        for index, step in enumerate(self.plan.steps):
            last_read.update(dict.fromkeys(map(storage_of, step.reads), index))
            for out in step.writes:
                first_write.setdefault(storage_of(out), index)
        for key, (source, home) in list(sources.items()):
            written, read = first_write[key], last_read.get(storage_of(home), -1)
            is_free = read < written or (
                read == written and self.plan.steps[read].may_overwrite(home, source)
            )
            if is_free and home.is_contiguous() and written >= self._first_step_since_flush:
                self.plan.homes[key] = home
                del sources[key]

    def _detach_from_homes(self) -> None:
        """Computes or copies whatever is still needed and reads memory that is about to change."""
        self._transposed.clear()
        for value, lazy in self._lazy.items():
            reads = _tensors_in(lazy) if isinstance(lazy, Lazy) else []
            if any(storage_of(each) not in self.plan.temporaries for each in reads):
                self._lazy[value] = self._store(lazy, value.shape)

    # Putting values in memory

    def _for_broadcasting(self, value: Value) -> Lazy:
        """A formula would be computed again for each copy of an element."""
        lazy = self._lazy[value]
        is_free = isinstance(lazy, Tensor) or (not lazy.products and lazy.cost <= 2 * (value.count() > 1))
        return lazy if is_free else self._in_memory(value)

    def _without_product(self, lazy: Lazy, shape: Shape) -> Lazy:
        return self._store(lazy, shape) if isinstance(lazy, Formula) and lazy.products else lazy

    def _in_memory(self, value: Value) -> Tensor:
        if isinstance(self._lazy[value], Formula):
            self._lazy[value] = self._store(self._lazy[value], value.shape)
        return self._lazy[value].expand(value.shape)

    def _store(self, lazy: Lazy, shape: Shape) -> Tensor:
        if isinstance(lazy, Formula) and lazy.products:
            axis = lazy.products[0].detail[2]
            out = self._empty(shape, lazy.dtype, axis if axis < len(shape) - 1 else None)
            self.plan.steps += steps.products(lazy, out)
            return out
        tensors = _tensors_in(lazy)
        return self._copy(
            lazy, self._empty(shape, lazy.dtype, None if _is_flat(tensors, shape) else _axis(tensors, shape))
        )

    def _copy(self, lazy: Lazy, out: Tensor) -> Tensor:
        shape = tuple(out.shape)
        if isinstance(lazy, Tensor) and (squares := steps.transposes(lazy, out)):
            self.plan.steps += squares
        elif out.numel():
            lazy = self._without_product(lazy, shape)
            tensors = [out, *_tensors_in(lazy)]
            axis = _last_axis(shape) if _is_flat(tensors, shape) else _axis([out, *tensors], shape)
            self.plan.steps.append(steps.loops(lazy, out, shape, axis))
        return out

    def _reduce(
        self, lazy: Lazy, shape: Shape, op: str, axes: tuple[int, ...], axis: int | None = None
    ) -> Tensor:
        tensors, kept = _tensors_in(lazy), tuple(1 if at in axes else size for at, size in enumerate(shape))
        if axis is None:
            axis = (
                _last_axis(shape)
                if math.prod(kept) == 1 and _is_flat(tensors, shape)
                else _axis(tensors, shape)
            )
        out = self._empty(kept, lazy.dtype, None if axis in axes else axis)
        self.plan.steps.append(steps.loops(lazy, out, shape, axis, op, axes))
        return out

    def _empty(self, shape: Sequence[int], dtype: torch.dtype, axis: int | None = None) -> Tensor:
        """Elements are adjacent along `axis`, or else in torch's usual order with no gaps."""
        strides, size = [0] * len(shape), 1
        others = [each for each in reversed(range(len(shape))) if each != axis]
        if axis is not None:
            strides[axis], size = 1, _pitch(shape[axis]) if math.prod(shape) > shape[axis] else shape[axis]
        for each in others:
            strides[each], size = size, size * shape[each]
        whole = torch.empty(size, dtype=dtype)
        self.plan.temporaries[storage_of(whole)] = whole
        return whole.as_strided(tuple(shape), strides)


def _pitch(length: int) -> int:
    """Long rows start on cache lines, and not a power of two apart, which would crowd a few cache sets."""
    whole = length if length < 32 else -(-length // 16) * 16
    return whole + 16 if whole % 128 == 0 else whole


def _tensors_in(lazy: Lazy) -> list[Tensor]:
    return [lazy] if isinstance(lazy, Tensor) else lazy.tensors


def _is_flat(tensors: list[Tensor], shape: Shape) -> bool:
    """Whether one loop over all elements, in torch's usual order, serves these operands."""
    larger = [each for each in tensors if each.numel() > 1]
    return not shape or (
        bool(larger) and all(each.shape == shape and each.is_contiguous() for each in larger)
    )


def _last_axis(shape: Shape) -> int:
    return max((axis for axis, size in enumerate(shape) if size > 1), default=0)


def _first_long_axis(shape: Shape) -> int | None:
    """The axis that is taken for the batch."""
    return next((axis for axis, size in enumerate(shape) if size >= _SHORT // 2), None)


def _axis(tensors: list[Tensor], shape: Shape) -> int:
    """The axis for vectors: that on which most operands are adjacent, unless it is much too short."""
    scores = [0.0] * len(shape)
    for tensor in tensors:
        strides = strides_over(tensor, shape)
        share = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride) / math.prod(
            shape
        )
        for axis, stride in enumerate(strides):
            scores[axis] += 0 if stride == 0 else (share if stride == 1 else -0.01) * (share > 0.25)
    longest = max(shape)
    usable = [axis for axis, size in enumerate(shape) if size >= _SHORT or 4 * size > longest]
    return max(
        usable, key=lambda axis: (scores[axis], shape[axis] >= 2 * _SHORT or shape[axis] == longest, -axis)
    )


def _is_worth_repeating(lazy: Any, shape: Shape) -> bool:
    """Whether each reader should compute a formula anew, rather than read it from memory."""
    if not isinstance(lazy, Formula) or lazy.products:
        return False
    whole = sum(_distinct_elements(each) >= math.prod(shape) for each in lazy.tensors)
    return lazy.cost <= (16 if whole == 0 else 3 if whole == 1 else 0)


def _distinct_elements(tensor: Tensor) -> int:
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _fits_tile(formula: Formula, shape: Shape) -> bool:
    axis = formula.products[0].detail[2]
    is_cheap = formula.cost <= _AFTER_PRODUCT and formula.op not in COSTLY
    return is_cheap and all(strides_over(each, shape)[axis] <= 1 for each in formula.loads)


def _viewed(lazy: Lazy, shape: Shape, view: View) -> Lazy:
    """A view of a formula is the same formula on views of its operands."""
    done: dict[int, Lazy] = {}

    def visit(part: Lazy) -> Lazy:
        if id(part) not in done:
            if isinstance(part, Formula):
                done[id(part)] = Formula(part.op, part.dtype, list(map(visit, part.args)), part.detail)
            else:
                done[id(part)] = view(part if part.shape == shape else part.expand(shape))
        return done[id(part)]

    return visit(lazy)
