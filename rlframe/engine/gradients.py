"""What a trace does with `zero_grad`, `step` and the parameters' `grad`.

After a compiled call, `grad` holds what it would in torch, with one exception. If the traced code never
names `grad`, a parameter keeps the gradient of its optimiser's step, without what later backward passes
add. That spares SAC the gradients of the actor's loss for the critics' weights.
"""

from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from rlframe.engine import graph, optimizers
from rlframe.engine.graph import Value
from rlframe.engine.reads import Reads
from rlframe.engine.recorder import Recorder
from rlframe.engine.refusals import is_library_function
from rlframe.engine.symbols import Symbol


class Gradients:
    def __init__(self, recorder: Recorder, reads: Reads, buffers: MutableMapping[Tensor, Tensor]) -> None:
        """`buffers` has the tensor that each parameter gets as its `grad`, the same for all traces."""
        self._recorder, self._reads, self._buffers = recorder, reads, buffers
        self._before: dict[Tensor, Tensor | None] = {}
        self._cleared: set[Tensor] = set()
        """The parameters whose earlier `grad` was cleared before anything could read it."""
        self._at_step: dict[Tensor, tuple[Value, Tensor]] = {}
        self.rates: list[np.ndarray] = []
        self.new_states: list[tuple[Optimizer, Tensor, dict[str, Any]]] = []
        """An optimiser gets these only once the trace is used: it has no state before its first step."""
        self.compiled: list[Optimizer] = []
        self.in_torch: list[Optimizer] = []
        self.after_call: list[Callable[[], Any]] = []

    def note(self, tensor: Tensor) -> None:
        if tensor.requires_grad and tensor.is_leaf and tensor not in self._before:
            self._before[tensor] = tensor.grad

    def zero_grad(self, optimizer: Optimizer, method: Any, set_to_none: bool = True) -> None:
        with self._recorder.paused():
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            for parameter in parameters:
                self.note(parameter)
            if set_to_none and is_library_function(method):
                if not self._reads.has_named_grad:
                    self._cleared.update(each for each in parameters if each not in self._at_step)
                for parameter in parameters:
                    parameter.grad = None
                return
        method() if set_to_none else method(set_to_none=False)

    def step(self, optimizer: Optimizer, method: Any, closure: Any = None) -> None:
        """No parameter moves in the trace itself."""
        recorder = self._recorder
        if closure is not None:
            recorder.refuse(f"{type(optimizer).__name__}.step is given a closure")
        with recorder.paused():
            groups = [
                (g, [each for each in g["params"] if each.grad is not None]) for g in optimizer.param_groups
            ]
            for _, parameters in groups:
                self._at_step |= {each: (recorder.read(each.grad), each.grad.clone()) for each in parameters}
            if not optimizers.is_compiled(optimizer, method):
                return self._step_in_torch(optimizer, method)
            self.compiled.append(optimizer)
            for group, parameters in groups:
                rate = self._rate_of(group)
                for parameter in parameters:
                    self._step_parameter(optimizer, group, rate, parameter)
        return None

    def _rate_of(self, group: dict[str, Any]) -> Value:
        rate = (
            group["lr"]
            if type(group["lr"]) is Symbol
            else Symbol(self._recorder.tape, lambda: group["lr"], 0.0)
        )
        tensor = rate.tensor(np.float64)
        self.rates.append(self._recorder.tape.inputs[-1][0])
        return graph.from_tensor(tensor)

    def _step_parameter(
        self, optimizer: Optimizer, group: dict[str, Any], rate: Value, parameter: Any
    ) -> None:
        made = (state for owner, each, state in self.new_states if owner is optimizer and each is parameter)
        if not (state := optimizer.state.get(parameter) or next(made, None)):
            self.new_states.append(
                (optimizer, parameter, state := optimizers.first_state(optimizer, group, parameter))
            )
        if not isinstance(state["step"], Tensor):
            self.after_call.append(lambda: state.update(step=state["step"] + 1))
        tensors = {"parameter": parameter, "gradient": parameter.grad} | state
        values = {
            name: self._recorder.read(each) for name, each in tensors.items() if isinstance(each, Tensor)
        }
        for name, value in optimizers.stepped(optimizer, group, rate, self._number, values).items():
            self._recorder.write(tensors[name], value)

    def _number(self, number: Any, dtype: torch.dtype = torch.float32) -> Value:
        if type(number) is Symbol:
            return graph.from_tensor(number.tensor(np.float32 if dtype == torch.float32 else np.float64))
        return graph.constant(float(number), dtype)

    def _step_in_torch(self, optimizer: Optimizer, method: Callable[[], Any]) -> None:
        recorder, skips = self._recorder, torch.tensor(False)
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        pairs = [(each, None if each.grad is None else self._buffer_of(each)) for each in parameters]

        def step() -> None:
            for parameter, gradient in pairs:
                parameter.grad = gradient
            if not skips:
                method()

        for parameter in parameters:
            recorder.alias_of(parameter)
        more = [(buffer, self._at_step[each][0]) for each, buffer in pairs if buffer is not None]
        recorder.flush(more + ([(skips, recorder.skips_if[0])] if recorder.skips_if else []), step)
        self.in_torch.append(optimizer)

    def _buffer_of(self, parameter: Tensor) -> Tensor:
        buffer = self._buffers.get(parameter)
        if buffer is None or (buffer.shape, buffer.dtype) != (parameter.shape, parameter.dtype):
            buffer = self._buffers[parameter] = torch.zeros(parameter.shape, dtype=parameter.dtype)
        return buffer

    def finish(self) -> list[tuple[Tensor, Value, Tensor]]:
        """Returns each gradient's buffer, its value, and what autograd computed for it."""
        found = []
        assigned: list[tuple[Tensor, Tensor | None]] = []
        for parameter, before in self._before.items():
            if id(parameter) not in self._reads.tensors:
                continue
            if parameter in self._cleared and before is not None:
                self._recorder.alias_of(before).memory.is_written = False
            if (gradient := parameter.grad) is None:
                assigned += [(parameter, None)] if before is not None or parameter in self._cleared else []
            elif gradient is not before:
                is_stepped = parameter in self._cleared and parameter in self._at_step
                is_stepped &= not self._reads.has_named_grad
                value = (
                    self._at_step[parameter]
                    if is_stepped
                    else (self._recorder.read(gradient), gradient.clone())
                )
                found.append((self._buffer_of(parameter), *value))
                assigned.append((parameter, self._buffer_of(parameter)))

        def assign() -> None:
            for parameter, gradient in assigned:
                if parameter.grad is not gradient:
                    parameter.grad = gradient

        self.after_call += [assign] if assigned else []
        return found

    def carried_over(self) -> list[Tensor]:
        """The parameters for which the trace holds only while they have the `grad` that they had."""
        return [each for each in self._before if each not in self._cleared]

    def undo(self) -> None:
        for parameter, gradient in self._before.items():
            parameter.grad = gradient
