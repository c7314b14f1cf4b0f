"""A trace: one dry run of a function, which leaves a graph, and a guard for all that the graph assumes.

Whatever the dry run changes is put back, in tensors, in Python's objects and in the random generators. So
it makes no difference to a run when, or how often, a function is traced.
"""

import logging
import math
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from types import BuiltinFunctionType, MemberDescriptorType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from rlframe.engine import graph, optimizers
from rlframe.engine.context import current_trace, mapped
from rlframe.engine.gradients import Gradients
from rlframe.engine.graph import Value
from rlframe.engine.guard import Guard
from rlframe.engine.reads import Reads
from rlframe.engine.recorder import Recorder
from rlframe.engine.refusals import Refusal
from rlframe.engine.slots import ABSENT, PLAIN, Content, Slot
from rlframe.engine.steps import storage_of
from rlframe.engine.symbols import CONVERTERS, NUMBERS, Symbol, lifted

log = logging.getLogger(__name__)


@dataclass
class _Result:
    value: Value
    in_torch: Tensor


@dataclass
class Knowledge:
    """What the traces of one model share."""

    is_scratch: Callable[[Any, Any], bool] = lambda holder, name: False
    """Whether an attribute that the traced code assigns to is one that nobody reads after the call."""
    changing: dict[tuple[int, Any], Any] = field(default_factory=dict)
    """The owners of the slots whose numbers or tensors are inputs, by the owner's id and the key."""
    gradients: MutableMapping[Tensor, Tensor] = field(default_factory=WeakIdKeyDictionary)

    def expect_changes(self, owner: Any, *keys: Any) -> None:
        self.changing |= {(id(owner), key): owner for key in keys}


class Trace:
    def __init__(self, knowledge: Knowledge, *, gives_users_symbols: bool = True) -> None:
        self._knowledge, self._gives_users_symbols = knowledge, gives_users_symbols
        self.reads = Reads(self._put_stand_in, self._note_object)
        self.recorder = Recorder(self.reads)
        self.tape, self.gradients = (
            self.recorder.tape,
            Gradients(self.recorder, self.reads, knowledge.gradients),
        )
        self.reason: str | None = None
        """Why the function cannot be compiled."""
        self.has_raised = False
        self.results: dict[Any, Any] = {}
        """What the function returns, with a tensor of the compiled code's own for each tensor."""
        self.emitted: dict[Any, Any] = {}
        self.slots: list[Slot] = []
        """Those that the guard watches."""
        self.contents: list[Content] = []
        """The user's containers and arrays that the guard watches."""
        self.expected: list[tuple[Tensor, Tensor]] = []
        """Each tensor that the compiled code writes, and what torch computed for it."""
        self.homes: list[Tensor] = []
        self.passed = torch.ones(0, dtype=torch.bool)
        """The outcome of each of the recorder's checks."""
        self.copies: list[tuple[Tensor, Slot]] = []
        self._states: dict[Tensor, tuple[Tensor, bool]] = {}
        self._optimizers: set[int] = set()
        self._is_running = False

    def run(self, function: Callable[..., dict], args: tuple, arguments: list[tuple[Tensor, Tensor]]) -> None:
        """`arguments` pairs each tensor in `args` with the one from which the compiled code reads it."""
        reads, recorder = self.reads, self.recorder
        for tensor, stage in arguments:
            recorder.define(tensor, _by_sample(graph.from_tensor(stage)))
        token, self._is_running = current_trace.set(self), True
        try:
            with reads.watching(), recorder:
                reads.follow(function)
                results = function(*args)
            if not reads.refusal:
                self._finish(self.snapshot(results) | self.emitted, arguments)
        except Refusal:
            pass
        except Exception as error:  # it comes again in torch, with its traceback, unless tracing caused it
            log.debug("Tracing failed.", exc_info=True)
            self.has_raised, self.reason = True, f"tracing it fails with {error!r}"
        finally:
            current_trace.reset(token)
            self._is_running = False
            side_effect = self._undo()
        self.reason = str(reads.refusal) if reads.refusal else side_effect or self.reason

    def snapshot(self, results: Any) -> Any:
        """The values at this point of the trace, since the traced code may go on to change its tensors."""

        def of(result: Any) -> Any:
            if isinstance(result, Tensor):
                return _Result(self.recorder.read(result), result.detach().clone())
            if (
                type(result) is not Symbol
                and type(result) not in PLAIN
                and not isinstance(result, np.generic)
            ):
                self.reads.refuse(f"it returns a {type(result).__name__}. Return tensors and numbers")
            return result

        with self.recorder.paused():
            return mapped(of, results)

    def left_to_torch(self) -> list[str]:
        """The operations and optimisers that run in torch, between the compiled parts."""
        values = graph.needed_by(self.recorder.effects)
        names = [
            self.recorder.names_in_torch[each] for each in values if each in self.recorder.names_in_torch
        ]
        return sorted({*names, *(f"{type(each).__name__}.step" for each in self.gradients.in_torch)})

    # Stand-ins

    def _put_stand_in(self, slot: Slot) -> None:
        value = slot.value
        if not self._is_running:
            slot.is_input = (id(slot.owner), slot.key) in self._knowledge.changing and type(value) in NUMBERS
        elif (id(slot.owner), slot.key) in self._knowledge.changing:
            if self._gives_users_symbols or not slot.reader.is_users:
                self._make_input(slot)
        elif value is ABSENT:
            if slot.holder is None and slot.key in CONVERTERS and self._may_meet_symbols(slot):
                slot.replace(CONVERTERS[slot.key])
        elif value is F.one_hot:
            slot.replace(_one_hot)
        elif slot.reader.package != "torch" and self._gives_users_symbols:
            if isinstance(value, BuiltinFunctionType) and value.__self__ is math:
                slot.replace(lifted(value))
            elif value is torch.tensor or value is torch.as_tensor:
                slot.replace(partial(_as_tensor, value))

    def _may_meet_symbols(self, slot: Slot) -> bool:
        is_schedule = (
            getattr(slot.reader.code, "co_name", "") == "__call__" and slot.reader.package != "torch"
        )
        return self._gives_users_symbols and (slot.reader.is_users or is_schedule)

    def _make_input(self, slot: Slot) -> None:
        value, tape = slot.value, self.tape
        if slot.is_field and not isinstance(
            getattr(type(slot.owner), slot.key, None), MemberDescriptorType | NoneType
        ):
            return  # compiled code keeps it, and would take no symbol
        if type(value) in NUMBERS:
            slot.replace(tape.symbol(slot.get, value))
        elif is_tuple_of_numbers(value):
            parts = [partial(lambda at: slot.get()[at], at) for at in range(len(value))]
            kinds = [each is None for each in value]
            tape.conditions.append((lambda: [each is None for each in slot.get()], kinds, ""))
            slot.replace(
                tuple(v if v is None else tape.symbol(p, v) for p, v in zip(parts, value, strict=True))
            )
        elif type(value) is Tensor and not (value.requires_grad and torch.is_grad_enabled()):
            with self.recorder.paused():
                slot.replace(value.detach().clone())
            self.copies.append((slot.stand_in, slot))
        slot.is_input = slot.stand_in is not ABSENT

    def _note_object(self, target: Any) -> None:
        if isinstance(target, Tensor):
            self.gradients.note(target)
            if target.is_leaf and target not in self._states:
                with self.recorder.paused():
                    self._states[target] = (target.detach(), target.requires_grad)
        elif isinstance(target, Optimizer) and self._is_running and id(target) not in self._optimizers:
            self._optimizers.add(id(target))
            for group in target.param_groups:
                self._knowledge.expect_changes(group, "lr")
            self.reads.follow(target, "param_groups", "step", "zero_grad", *optimizers.HOOKS)
            for name in ("step", "zero_grad"):
                stand_in = partial(getattr(self.gradients, name), target, getattr(target, name))
                self.reads.slots[id(vars(target)), name].replace(stand_in)

    # The end of the dry run

    def _finish(self, results: dict[Any, Any], arguments: list[tuple[Tensor, Tensor]]) -> None:
        recorder, writes = self.recorder, self.gradients.finish()

        def given_a_home(result: Any) -> Any:
            if type(result) is not _Result:
                return result
            writes.append(
                (torch.zeros(result.value.shape, dtype=result.value.dtype), result.value, result.in_torch)
            )
            return writes[-1][0]

        self.results = mapped(given_a_home, results)
        for tensor, stage in arguments:
            if recorder.alias_of(tensor).memory.is_written:
                writes.append((stage, recorder.read(tensor), tensor.detach()))
        self.passed = torch.ones(len(recorder.checks), dtype=torch.bool)
        writes += [
            (self.passed[at], check, torch.tensor(True)) for at, (check, _) in enumerate(recorder.checks)
        ]
        self.expected = [(home, computed) for home, _, computed in writes]
        buffers = {storage_of(each) for each in self._knowledge.gradients.values()}
        self.expected += [
            (each.tensor, each.tensor.clone())
            for each in recorder.lasting
            if each.backup is not None and storage_of(each.tensor) not in buffers and each.is_written
        ]
        recorder.flush([(home, value) for home, value, _ in writes])
        self.homes = [home for each in recorder.effects if each.op == "flush" for home in each.detail[0]]
        used = {storage_of(each.tensor) for each in recorder.lasting}
        self.copies = [(copy, slot) for copy, slot in self.copies if storage_of(copy) in used]
        self._refuse_hidden_sharing()

    def _refuse_hidden_sharing(self) -> None:
        written = {each.data_ptr() for each in self.homes}
        for copy, slot in self.copies:
            if copy.data_ptr() in written:
                self.reads.refuse("{} writes to {}, which is replaced between calls".format(*slot.describe()))
        spans = sorted(_span(each.tensor) for each in self.recorder.lasting if each.tensor.numel())
        for (first, end), (second, _) in pairwise(spans):
            if second < end and (first in written or second in written):
                self.reads.refuse("two tensors overlap in memory, and one of them is written to")

    def _undo(self) -> str | None:
        """Returns a description of the first side effect, if there was any."""
        self.recorder.undo()
        self.gradients.undo()
        reads, found = self.reads, None
        for tensor, (data, requires_grad) in self._states.items():
            if id(tensor) in reads.tensors and not (tensor.is_set_to(data) or data.numel() == 0):
                line = reads.users_line_naming("data", "vector_to_parameters") or "the traced code"
                tensor.data, found = data, f"{line} assigns to a tensor's .data. Use .data.copy_() instead"
            if id(tensor) in reads.tensors and tensor.requires_grad != requires_grad:
                line = reads.users_line_naming("requires_grad", "requires_grad_") or "the traced code"
                tensor.requires_grad_(requires_grad) if tensor.is_leaf else tensor.detach_()
                found = f"{line} makes a stored tensor require gradients, or cease to. Undo that, or detach"
        if slot := reads.undo(self._knowledge.is_scratch):
            fix = "Change a stored tensor in place, log with record_train, or move it to a callback"
            if any(each and "_norm.py" in each.code.co_filename for each in reads.readers.values()):
                fix = "Take weight_norm and spectral_norm from torch.nn.utils.parametrizations"
            return "{} changes {}. {}".format(*slot.describe(), fix)
        return found

    def guard(self) -> Guard:
        """Call it once, if the trace is to be used."""
        reads = self.reads
        if not self.reason:
            for optimizer, parameter, state in self.gradients.new_states:
                optimizer.state[parameter] = state
            for optimizer in self.gradients.compiled:
                vars(optimizer)["_opt_called"] = True  # or a scheduler would warn that it has not stepped
                self._follow_state(optimizer)
            reads.follow(optimizers.GLOBAL_HOOKS)
        slots = [each for each in reads.slots.values() if each.matters and not each.is_input]
        containers = [each.container for each in reads.contents.values() if each.has_slots]
        self.contents = [each for each in reads.contents.values() if each.slot and each.slot.reader.is_users]
        tests: list[Callable[[], bool]] = [each.holds for each in self.contents if not each.has_slots]
        tests += [each.holds for each in slots if each.is_field]
        tests += [partial(_still_fits, *each) for each in self.copies]
        used = {storage_of(each.tensor) for each in self.recorder.lasting}
        tensors = [
            each
            for key, each in reads.tensors.items()
            if each.layout == torch.strided and (storage_of(each) in used or key in reads.users_tensors)
        ]
        with_gradients = [each for each in self.gradients.carried_over() if id(each) in reads.tensors]
        entries = [(each.owner, each.key) for each in slots if not each.is_field]
        self.slots = slots
        return Guard(containers, entries, tensors, with_gradients if torch.is_grad_enabled() else [], tests)

    def release(self) -> None:
        """Frees the tensors of the dry run, and with them autograd's graph."""
        for slot in self.reads.slots.values():
            slot.stand_in = ABSENT
        for each in (self.reads, self.recorder, self.gradients, self):
            vars(each).clear()

    def _follow_state(self, optimizer: Optimizer) -> None:
        for state in optimizer.state.values():
            self._knowledge.expect_changes(state, *(key for key in state if type(state[key]) is int))
        self.reads.follow(optimizer, "state")


def is_tuple_of_numbers(value: Any) -> bool:
    return type(value) is tuple and all(each is None or type(each) in NUMBERS for each in value)


def _by_sample(value: Value) -> Value:
    is_batch = len(value.shape) > 1 and value.shape[0] >= 4 and value.count() > value.shape[0]
    return Value("batch", [value], value.shape, value.dtype) if is_batch else value


def _still_fits(copy: Tensor, slot: Slot) -> bool:
    now = slot.get()
    return type(now) is Tensor and now.shape == copy.shape and now.dtype == copy.dtype


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _one_hot(indices: Tensor, num_classes: int = -1) -> Tensor:
    """torch's version reads the smallest and the largest index into Python."""
    count = num_classes if num_classes >= 0 else int(indices.max()) + 1
    return indices.new_zeros((*indices.shape, count)).scatter_(-1, indices.unsqueeze(-1), 1)


def _as_tensor(function: Callable[..., Tensor], data: Any, *args: Any, **options: Any) -> Tensor:
    if type(data) in (list, tuple) and Symbol in map(type, data):
        return torch.stack([_as_tensor(function, each, *args, **options) for each in data])
    if type(data) is not Symbol:
        return function(data, *args, **options)
    return torch._C._VariableFunctions.as_tensor(data.tensor(), *args, **options).clone()
