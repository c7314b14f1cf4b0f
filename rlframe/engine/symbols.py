"""Python numbers that change between calls, such as a step count or an annealed coefficient.

While a function is traced, such a number is a `Symbol`, which remembers how it was computed. Where it meets
a tensor it becomes an input of the compiled code. Where Python needs its value, as in an `if`, that value
becomes a condition for using the compiled code.
"""

import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import repeat
from typing import Any

import numpy as np
import torch

from rlframe.engine.refusals import current_line

_FLOATS = {float, np.float64, np.float32}
_INTEGERS = {int, np.int64, np.int32}
NUMBERS = _FLOATS | _INTEGERS


class Tape:
    """What has to be computed in Python before each call."""

    def __init__(self, paused: Callable[[], AbstractContextManager]) -> None:
        self.paused = paused
        self.conditions: list[tuple[Callable[[], Any], Any, str]] = []
        """A function, the value that it must have, and the line that depends on it."""
        self.inputs: list[tuple[np.ndarray, Callable[[], Any]]] = []
        self.symbols: dict[int, Symbol] = {}
        """By the address of the tensor that stands for each."""

    def symbol(self, read: Callable[[], Any], value: Any) -> "Symbol":
        kinds = _FLOATS if type(value) in _FLOATS else _INTEGERS
        self.conditions.append((lambda: type(read()) in kinds, True, ""))
        return Symbol(self, read, value)

    def holds(self) -> bool:
        try:
            for compute, expected, _ in self.conditions:
                if compute() != expected:
                    return False
            for array, compute in self.inputs:
                array[...] = compute()
        except (ArithmeticError, LookupError, TypeError, ValueError):  # torch will raise it, if it is real
            return False
        return True


def lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function of numbers take symbols."""

    def call(*args: Any, **options: Any) -> Any:
        tape = next((each.tape for each in args if type(each) is Symbol), None)
        if tape is None:
            return function(*args, **options)
        with tape.paused():
            value = function(*(each.value if type(each) is Symbol else each for each in args), **options)
        parts = [each.compute if type(each) is Symbol else repeat(each).__next__ for each in args]
        if type(value) not in NUMBERS and not isinstance(value, bool | np.bool_):
            return function(*(each.fixed() if type(each) is Symbol else each for each in args), **options)
        result = Symbol(tape, lambda: function(*[part() for part in parts], **options), value)
        return result if type(value) in NUMBERS else result.fixed()

    return call


def _method(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Symbol", *others: Any) -> Any:
        if others and isinstance(others[0], torch.Tensor):
            return NotImplemented  # the tensor's own method then computes just as it does with a float
        return lifted(function)(*((*others, self) if reflected else (self, *others)))

    return method


class Symbol:
    def __init__(self, tape: Tape, compute: Callable[[], Any], value: Any) -> None:
        self.tape, self.compute, self.value = tape, compute, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self.value)

    def fixed(self) -> Any:
        """The plain value, which the compiled code may then be used for only."""
        self.tape.conditions.append((self.compute, self.value, current_line()))
        return self.value

    def tensor(self, dtype: Any = None) -> torch.Tensor:
        array = np.array(self.value, dtype or (np.float32 if type(self.value) in _FLOATS else np.int64))
        self.tape.inputs.append((array, self.compute))
        self.tape.symbols[array.ctypes.data] = self
        with self.tape.paused():
            return torch.from_numpy(array)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        args, options = list(args), dict(options or {})
        name = function.__name__.rstrip("_")
        if name in ("add", "sub") and type(options.get("alpha")) is cls:
            args[1] = args[1] * options.pop("alpha")
        if function is torch.Tensor.normal_ and len(args) == 3:
            return args[0].normal_(**options).mul_(args[2]).add_(args[1])
        if name in ("full", "full_like") and len(args) == 2 and type(args[1]) is cls:
            return function(args[0], args[1].value, **options).copy_(args[1].tensor())
        if (
            function is torch.Tensor.__rpow__ and args[0].requires_grad
        ):  # a tensor's gradient rounds otherwise
            return args[1].fixed() ** args[0]
        # Beside floats with axes, a float64 without axes is promoted and differentiated just as a number is.
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        dtype = np.float64 if any(each.dim() and each.is_floating_point() for each in tensors) else None

        def converted(each: Any) -> Any:
            if type(each) in (list, tuple):
                return type(each)(part.fixed() if type(part) is cls else part for part in each)
            if name in ("clamp", "clip") and type(each) in NUMBERS:  # which take two numbers or two tensors
                return torch.tensor(each, dtype=torch.float64 if dtype else None)
            return each.tensor(dtype) if type(each) is cls else each

        return function(*map(converted, args), **{key: converted(each) for key, each in options.items()})

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **options: Any) -> Any:
        return lifted(getattr(function, method))(*args, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return lifted(function)(*args, **options)

    def __deepcopy__(self, memo: Any = None) -> "Symbol":
        return self

    __copy__ = __deepcopy__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.fixed(), name)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Symbol, f"__{_name}__", _method(getattr(operator, _name)))
    setattr(Symbol, f"__r{_name}__", _method(getattr(operator, _name), reflected=True))
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Symbol, f"__{_name}__", _method(getattr(operator, _name)))
_each: Any
for _each in (bool, round, math.floor, math.ceil):
    setattr(Symbol, f"__{_each.__name__}__", _method(_each))
for _each in (float, int, operator.index, hash, repr, str, format):
    setattr(Symbol, f"__{_each.__name__}__", lambda self, *rest, convert=_each: convert(self.fixed(), *rest))


def _converter(kind: type) -> type:
    """`__float__` and `__int__` may return no symbol, so traced code gets this class for the builtin."""

    class Meta(type):
        def __call__(cls, *args: Any) -> Any:
            return lifted(kind)(*args)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, kind)

        def __eq__(cls, other: Any) -> bool:
            return other is kind or other is cls

        __hash__ = type.__hash__

    return Meta(kind.__name__, (kind,), {})


CONVERTERS = {"float": _converter(float), "int": _converter(int)}
