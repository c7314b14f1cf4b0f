"""A function of tensors that runs as compiled code whenever that gives what torch would."""

import logging
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlframe.engine.context import for_python, mapped
from rlframe.engine.lower import lower
from rlframe.engine.program import Program
from rlframe.engine.symbols import NUMBERS, Symbol
from rlframe.engine.threads import Team
from rlframe.engine.trace import Knowledge, Trace, is_tuple_of_numbers

log = logging.getLogger(__name__)

_MOST_VARIANTS, _MOST_RETRACES = 16, 8
_CALLS_PER_TRACE = 100  # a trace takes about as long as this many calls in torch
_TOLERANCE = 0.05  # a wrong kernel is off by more; a ReLU or a maximum that rounding has flipped, by less


@dataclass
class Record:
    """How often a function has had to be traced again. An exact resume has to restore this."""

    debt: int = 0
    """Grows with each such trace, and shrinks with each call."""
    is_changing: bool = False
    """Whether the last call needed one."""
    given_up: str | None = None
    """Why the function stays in torch for good."""


@dataclass
class Compiler:
    """What the compiled functions of one model share."""

    team: Team
    knowledge: Knowledge = field(default_factory=Knowledge)
    on_fallback: Callable[[str, str], None] = lambda name, reason: None
    """Told why, when a function runs in torch."""
    on_doubt: Callable[[str, str], None] = lambda name, reason: None
    """Told if a function goes to torch for good so soon after a resume that the resume may have timed it."""
    records: dict[str, Record] = field(default_factory=dict)


class Compiled:
    """Takes tensors, arrays and numbers, also inside tuples and dicts, and returns a dict of results.

    A tensor among the results comes back as an array, or as a number if it has no axes. Each *variant* is
    one trace, and serves the calls whose arguments have its shapes and for which its guard holds.
    """

    def __init__(
        self, compiler: Compiler, name: str, function: Callable[..., dict], *, with_gradients: bool = True
    ) -> None:
        self._compiler, self._name, self._function = compiler, name, function
        self._with_gradients = with_gradients
        self._variants: dict[Any, list[_Variant]] = {}
        self._leaves: list[Any] = []
        self._guarded: set[_Variant] = set()
        self._record: Record | None = None
        self._is_debt_in_doubt = False

    def __call__(self, *args: Any, is_repeat: bool = False) -> dict[Any, Any]:
        """`is_repeat` promises that no code of a user's has run since the last call."""
        leaves, guarded, record = self._leaves, self._guarded, self._record or self._take_record()
        leaves.clear()
        try:
            signature = _flatten(args, leaves)
        except _NotData as error:
            self._compiler.on_fallback(self._name, str(error))
            return self._in_torch(args)
        if not is_repeat:
            guarded.clear()
        variant: _Variant | None
        for variant in self._variants.get(signature, ()):
            if variant.tape.holds() and (variant in guarded or variant.guard.holds()):
                guarded.add(variant)
                record.debt, record.is_changing = record.debt and record.debt - 1, False
                self._is_debt_in_doubt &= record.debt > 0
                break
        else:
            variant = None if record.given_up else self._new_variant(args, signature, record)
        if variant is None or variant.program is None:
            results = self._in_torch(mapped(_for_torch, args))
            if variant and variant.reason:  # only now, since an error of the user's would have come first
                self._compiler.on_fallback(self._name, variant.reason)
            return results
        if variant.calls_outside:
            guarded.clear()
        return variant.run(leaves)

    def _take_record(self) -> Record:
        """After a resume, the first call cannot tell whether it would have needed a new trace."""
        earlier = self._compiler.records.get(self._name)
        self._is_debt_in_doubt = earlier is not None and not earlier.is_changing
        self._record = self._compiler.records.setdefault(self._name, Record())
        return self._record

    def _in_torch(self, args: tuple) -> dict[Any, Any]:
        self._guarded.clear()
        with torch.set_grad_enabled(self._with_gradients):
            return for_python(self._function(*args))

    def preview(self, *args: Any) -> tuple[str | None, list[str]]:
        """Why a call would run in torch, or else the parts of it that would. Nothing is kept.

        An error counts as no reason, since made-up arguments may not suit the user's code.
        """
        self._leaves.clear()
        _flatten(args, self._leaves)
        trace = self._trace(args)[0]
        verdict = None if trace.has_raised else trace.reason, trace.left_to_torch()
        trace.release()
        return verdict

    def _new_variant(self, args: tuple, signature: Any, record: Record) -> "_Variant | None":
        """The first trace for a shape or a branch is no sign that something keeps changing."""
        variants = self._variants.setdefault(signature, [])
        alike = [each for each in variants if each.takes_same_branches()][:2]
        changes = [change for each in alike for change in self._learn_from(each)]
        has_many_shapes = len(self._variants) > _MOST_VARIANTS and not variants
        is_replaced = any(not each.is_superseded for each in alike) or len(variants) == _MOST_VARIANTS
        record.is_changing = is_replaced or has_many_shapes or (record.is_changing and not alike)
        record.debt += _CALLS_PER_TRACE * record.is_changing
        if record.debt > _MOST_RETRACES * _CALLS_PER_TRACE:
            reason = changes[0] if changes else "a tensor that it reads keeps moving. Change it with copy_"
            if has_many_shapes:
                reason = "its batches keep changing their shape. Pad them to one size"
            record.given_up = (variants and variants[0].reason) or reason
            self._compiler.on_fallback(self._name, record.given_up)
            if self._is_debt_in_doubt and any(
                each.program for own in self._variants.values() for each in own
            ):
                self._compiler.on_doubt(self._name, record.given_up)
            self._variants.clear()
            return None
        variant = _Variant(*self._trace(args))
        with torch.set_grad_enabled(self._with_gradients):
            variant.guard = variant.trace.guard()
        variant.reason = variant.trace.reason or variant.compile(self._compiler.team, self._leaves)
        variant.forget_trace()
        variants[:] = [variant, *(each for each in variants if not each.is_superseded)][:_MOST_VARIANTS]
        return variant

    def _learn_from(self, variant: "_Variant") -> list[str]:
        """Makes inputs of the numbers and tensors that have changed, and describes the other changes."""
        changed = [each.slot for each in variant.contents if each.slot and not each.holds()]
        for slot in variant.slots:
            if slot.holds():
                continue
            now = slot.get()
            is_tensor = type(now) is type(slot.value) is Tensor and now.shape == slot.value.shape
            is_number = type(now) in NUMBERS and type(slot.value) in NUMBERS
            is_read_only = is_tensor and slot.value.data_ptr() not in variant.written
            if (is_number or is_read_only or is_tuple_of_numbers(now)) and not slot.was_known_to_change:
                self._compiler.knowledge.expect_changes(slot.owner, slot.key)
                variant.is_superseded = True
            else:
                changed.append(slot)
        changed.sort(key=lambda slot: (slot.reader.rank(slot.key), slot.describe()), reverse=True)
        fix = "Keep it as a number, or as a tensor that you change in place"
        others = [
            "{} reads {}, which changes all the time. {}".format(*each.describe(), fix) for each in changed
        ]
        for compute, expected, line in variant.tape.conditions:
            if line and not isinstance(expected, bool | np.bool_) and _differs(compute, expected):
                others.insert(
                    0, f"{line} cannot take a number that changes all the time. Change it less often"
                )
        return others

    def _trace(self, args: tuple) -> tuple[Trace, list[tuple[int, np.ndarray]]]:
        """Code that fails with symbols in place of its numbers gets a second try with plain ones."""
        for gives_users_symbols in (True, False):
            trace = Trace(self._compiler.knowledge, gives_users_symbols=gives_users_symbols)
            arguments, staged = [], []

            examples: list[Any] = []
            for at, leaf in enumerate(self._leaves):
                if type(leaf) in NUMBERS:
                    symbol = trace.tape.symbol(partial(self._leaves.__getitem__, at), leaf)
                    examples.append(symbol if gives_users_symbols else symbol.fixed())
                else:
                    tensor = _for_torch(leaf).detach().clone(memory_format=torch.contiguous_format)
                    examples.append(tensor)
                    arguments.append((tensor, stage := tensor.clone()))
                    staged.append((at, stage.numpy()))
            with torch.set_grad_enabled(self._with_gradients):
                trace.run(self._function, _rebuilt(args, iter(examples)), arguments)
            if not trace.has_raised:
                break
        return trace, staged


class _Variant:
    def __init__(self, trace: Trace, staged: list[tuple[int, np.ndarray]]) -> None:
        self.trace, self.tape, self._staged, self._copies = trace, trace.tape, staged, trace.copies
        self.guard: Any = None
        self.program: Program | None = None
        self.reason: str | None = None
        self.is_superseded = False
        self.calls_outside = bool(trace.gradients.in_torch)
        self.written = {each.data_ptr() for each in trace.homes}
        self._written_arguments = [(at, stage) for at, stage in staged if stage.ctypes.data in self.written]
        self._after_call = trace.gradients.after_call
        self._passed, self._errors = trace.passed.numpy(), [error for _, error in trace.recorder.checks]
        self._readers = {key: _reader(each) for key, each in trace.results.items()}

    def takes_same_branches(self) -> bool:
        branches = (each for each in self.tape.conditions if isinstance(each[1], bool | np.bool_))
        return not any(_differs(compute, expected) for compute, expected, _ in branches)

    def forget_trace(self) -> None:
        self.slots, self.contents = self.trace.slots, self.trace.contents
        self.trace.release()
        del self.trace

    def compile(self, team: Team, leaves: list[Any]) -> str | None:
        """Returns the reason if the compiled code cannot be used."""
        try:
            program = Program(lower(self.trace.recorder.effects), team)
        except Exception as error:  # the run can go on in torch
            log.debug("Compiling failed.", exc_info=True)
            return f"compiling it fails with {error!r}"
        if not self.tape.holds():
            return "a number that it reads is NaN, or changes while it runs"
        if not self._agrees_with_torch(program, leaves):
            return "its compiled form does not agree with autograd"
        self.tape.holds()
        self.program = program
        return None

    def _agrees_with_torch(self, program: Program, leaves: list[Any]) -> bool:
        """Repeats the dry run in compiled code. As there, no optimiser moves a parameter."""
        trace = self.trace
        backups = [each.clone() for each in trace.homes]
        for rate in trace.gradients.rates:
            rate[...] = 0
        self._stage(leaves)
        try:
            program.run_as_traced()
            return _are_close(trace.expected)
        finally:
            for home, backup in zip(trace.homes, backups, strict=True):
                home.data.copy_(backup)

    def _stage(self, leaves: list[Any]) -> None:
        for at, stage in self._staged:
            leaf = leaves[at]
            stage[...] = leaf if type(leaf) is np.ndarray else leaf.numpy(force=True)
        for copy, slot in self._copies:
            copy.copy_(slot.get().detach())

    def run(self, leaves: list[Any]) -> dict[Any, Any]:
        assert self.program
        self._stage(leaves)
        self.program.run()
        for call in self._after_call:
            call()
        for at, stage in self._written_arguments:
            if type(leaves[at]) is Tensor:
                leaves[at].copy_(torch.from_numpy(stage))
        if b"\0" in self._passed.tobytes():
            raise ValueError(self._errors[self._passed.argmin()])
        return {key: read() for key, read in self._readers.items()}


def _are_close(pairs: list[tuple[Tensor, Tensor]]) -> bool:
    """A gradient that should be 0 is all rounding, so errors are also allowed relative to the largest."""
    arrays = [
        [np.nan_to_num(each.numpy().astype(float), posinf=0, neginf=0) for each in pair] for pair in pairs
    ]
    sizes = [math.sqrt(np.square(expected).sum()) for _, expected in arrays]
    largest = max(
        (size for size, (home, _) in zip(sizes, pairs, strict=True) if home.is_floating_point()), default=0
    )
    return all(
        math.sqrt(np.square(found - expected).sum())
        <= _TOLERANCE * size + 1e-4 * (largest + math.sqrt(found.size))
        for (found, expected), size in zip(arrays, sizes, strict=True)
    )


def _differs(compute: Callable[[], Any], expected: Any) -> bool:
    try:
        return bool(compute() != expected)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return True


class _NotData(Exception):
    pass


def _flatten(nested: Any, leaves: list[Any]) -> Any:
    """Appends the arrays, tensors and numbers to `leaves`, and returns a key for all that is not in those."""
    kind = type(nested)
    if kind is np.ndarray or (kind is Tensor and not nested.requires_grad):
        leaves.append(nested)
        return nested.shape, nested.dtype
    if isinstance(nested, tuple | list):
        return kind, *[_flatten(each, leaves) for each in nested]
    if isinstance(nested, dict):
        return dict, *[(key, _flatten(each, leaves)) for key, each in nested.items()]
    if kind in NUMBERS:
        leaves.append(nested)
        return None
    if nested is None or kind in (bool, str):
        return kind, nested
    raise _NotData(f"its argument holds a {kind.__name__}. Give it tensors, in named tuples or dicts")


def _rebuilt(nested: Any, leaves: Iterator[Any]) -> Any:
    return mapped(lambda each: next(leaves) if type(each) in (np.ndarray, Tensor, *NUMBERS) else each, nested)


def _for_torch(leaf: Any) -> Any:
    return torch.from_numpy(leaf.copy()) if type(leaf) is np.ndarray else leaf


def _reader(result: Any) -> Callable[[], Any]:
    if type(result) is Symbol:
        return result.compute
    if isinstance(result, Tensor):
        return result.numpy().copy if result.dim() else result.numpy().item
    if isinstance(result, tuple | list | dict):
        return partial(mapped, operator.call, mapped(_reader, result))
    return lambda: result
