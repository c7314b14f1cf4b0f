"""Recording the tensor operations of a function, with those of its backward passes, as a graph.

The function runs in torch as usual, and each ATen operation is noted as it passes. In the graph nothing
changes in place, so a piece of memory has a new `Value` after each write, and a view is a recipe for getting
its value from that of its memory.
"""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from functools import reduce as fold
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rlframe.engine import graph
from rlframe.engine.context import mapped
from rlframe.engine.graph import KINDS, Shape, Value, View
from rlframe.engine.operations import OPERATIONS, index_is_valid
from rlframe.engine.reads import Reads
from rlframe.engine.refusals import current_line
from rlframe.engine.steps import storage_of
from rlframe.engine.symbols import Tape

aten = torch.ops.aten
_LARGE_MASK = 2048  # from this size, torch draws a dropout mask more slowly than the layer computes


@dataclass(eq=False)
class Memory:
    tensor: Tensor
    value: Value
    is_lasting: bool = False
    """Whether it outlives the call, as a weight does."""
    backup: Tensor | None = None
    is_written: bool = False
    """Whether `value` has yet to be written to the tensor."""


@dataclass(eq=False)
class Alias:
    memory: Memory
    views: tuple[tuple[View | None, Shape], ...] = ()
    """Each step from the memory to the tensor, with the shape after it. None is a broadcast."""
    cached: tuple[Value, Value] | None = None


class Recorder(TorchDispatchMode):
    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self._reads, self.refuse, self.tape = reads, reads.refuse, Tape(self.paused)
        self.lasting: list[Memory] = []
        self.names_in_torch: dict[Value, str] = {}
        self.effects: list[Value] = []
        self.checks: list[tuple[Value, str]] = []
        """What torch would test, and the error if it is false."""
        self.skips_if: tuple[Value, bool] | None = None
        """While this is true, lasting memory is not written. The second part is its value in the trace."""
        self.generators: dict[torch.Generator, Tensor] = {torch.default_generator: torch.get_rng_state()}
        self._aliases: dict[tuple, Alias] = {}
        self._own_storages: set[int] = set()
        self._held: list[Any] = []  # so that no later tensor gets the same storage
        self._computed: dict[Any, list[Any]] = {}
        self._validations: set[Value] = set()
        self._is_paused = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its own compiler, which takes seconds, only to hide this class from it."""
        return False

    @contextmanager
    def paused(self) -> Iterator[None]:
        profiler, was_paused, self._is_paused = sys.getprofile(), self._is_paused, True
        sys.setprofile(None)
        try:
            yield
        finally:
            self._is_paused = was_paused
            sys.setprofile(profiler)

    @contextmanager
    def skipping_if(self, condition: Tensor) -> Iterator[None]:
        with self.paused():
            self.skips_if = (self.read(condition), bool(condition))
        yield
        self.skips_if = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profiler = sys.getprofile()
        sys.setprofile(None)
        try:
            if self._reads.skipped and torch.Tag.nondeterministic_seeded in func.tags:
                self.refuse(f"{current_line()} draws inside a cached function. Draw once, and keep a buffer")
            if self._is_paused or self._reads.skipped or func.namespace == "profiler":
                return func(*args, **(kwargs or {}))
            return self._record(func, args, kwargs or {})
        finally:
            sys.setprofile(profiler)

    # Tensors and their values

    def define(self, tensor: Tensor, value: Value) -> None:
        self._held.append(tensor)
        self._own_storages.add(storage_of(tensor))
        self._aliases[_key(tensor)] = Alias(Memory(tensor, _fitted(value, tensor)))

    def alias_of(self, tensor: Tensor) -> Alias:
        if tensor.layout != torch.strided or tensor.dtype not in KINDS or not tensor.is_cpu:
            self.refuse(
                f"{current_line()} uses a tensor that is sparse, not on the CPU, or of {tensor.dtype}"
            )
        if (alias := self._aliases.get(key := _key(tensor))) is None:
            if key[0] in self._own_storages:
                self.refuse(f"{current_line()} reaches a tensor's memory in a way that cannot be followed")
            home = tensor.detach()
            self.lasting.append(Memory(home, graph.from_tensor(home), is_lasting=True))
            alias = self._aliases[key] = Alias(self.lasting[-1])
        return alias

    def read(self, tensor: Tensor) -> Value:
        alias = self.alias_of(tensor)
        if alias.cached is None or alias.cached[0] is not alias.memory.value:
            value = alias.memory.value
            for view, shape in alias.views:
                value = value.view(view, shape) if view else value.expand(shape)
            alias.cached = (alias.memory.value, value)
        return alias.cached[1]

    def write(self, tensor: Tensor, value: Value) -> None:
        alias, value = self.alias_of(tensor), _fitted(value, tensor)
        memory, views = alias.memory, [view or torch.detach for view, _ in alias.views]
        if views:
            parts = [
                (torch.detach, memory.value),
                (lambda whole: fold(lambda t, f: f(t), views, whole), value),
            ]
            value = graph.assemble(memory.value.shape, value.dtype, parts)
        if self.skips_if and memory.is_lasting:
            value = graph.where(self.skips_if[0], memory.value, value)
        memory.value, memory.is_written = value, True

    def flush(
        self, more: Sequence[tuple[Tensor, Value]], then: Callable[[], Any] | None = None
    ) -> list[Tensor]:
        """Writes all lasting memory and `more`, and then calls code that may change any lasting memory."""
        written = [(each.tensor, each.value) for each in self.lasting if each.is_written]
        pairs = {_key(home): (home, _fitted(value, home)) for home, value in (*written, *more)}.values()
        homes, bind = [home for home, _ in pairs], (lambda *_: then) if then else None
        self.effects.append(Value("flush", [value for _, value in pairs], (), None, (homes, bind)))
        for memory in self.lasting:
            memory.value, memory.is_written = graph.from_tensor(memory.tensor), False
        return homes

    def undo(self) -> None:
        for memory in reversed(self.lasting):
            if memory.backup is not None:
                memory.tensor.data.copy_(memory.backup)
        for generator, state in self.generators.items():
            generator.set_state(state)

    # One operation

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, written_at = _describe(func)
        if name.startswith("_foreach_"):
            return self._record_each(func, args, kwargs)
        if func in _REWRITES and (result := _REWRITES[func](self._call, *args, **kwargs)) is not None:
            return result
        if name == "_local_scalar_dense":
            return self._record_item(args[0])
        self._refuse_unsuitable(func, name, args)
        if name == "lift_fresh":
            self.define(args[0], graph.from_tensor(args[0].clone()))
            return args[0]
        if func.is_view or name in ("_unsafe_view", "unsafe_split") or torch.Tag.inplace_view in func.tags:
            return self._record_view(func, name, args, kwargs)
        if (generator := kwargs.get("generator")) is not None and generator not in self.generators:
            if generator not in self._reads.generators:
                self.refuse(f"{current_line()} draws from a new generator. Keep it as an attribute")
            self.generators[generator] = generator.get_state()
        written = [args[at] if at < len(args) else kwargs[key] for at, key in written_at]
        if name == "native_batch_norm" and args[5] and args[3] is not None:  # its schema does not say so
            written = list(args[3:5])
        memories = [self.alias_of(each).memory for each in written]
        for memory in memories:
            if memory.is_lasting and memory.backup is None:
                memory.backup = memory.tensor.clone()
        operands, options = (
            _mapped(self.read, args),
            _mapped(self.read, {k: v for k, v in kwargs.items() if k != "out"}),
        )
        shapes = [each.shape for each in written]
        before = [
            (m.tensor, m.tensor.clone())
            for m in memories
            if m.is_lasting and self.skips_if and self.skips_if[1]
        ]
        result = func(*args, **kwargs)
        results = list(result) if isinstance(result, tuple | list) else [] if result is None else [result]
        if shapes != [each.shape for each in written] or not all(
            r is None or isinstance(r, Tensor) for r in results
        ):
            self.refuse(f"{current_line()} calls {name}, whose result cannot be compiled")
        fresh = [each for each in results if not any(each is other for other in written)]
        values = self._compute(func, name, (args, kwargs), (operands, options), fresh, written)
        for index, (tensor, value) in enumerate(zip(fresh + written, values, strict=True)):
            if tensor is not None:
                (self.define if index < len(fresh) else self.write)(tensor, value)
        for tensor, content in before:
            tensor.data.copy_(content)
        return result

    def _call(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        return self._record(func, args, kwargs)

    def _refuse_unsuitable(self, func: Any, name: str, args: Any) -> None:
        if "convolution" in name or "rnn" in name:
            self.refuse("convolutions and LSTMs are quicker there")
        is_indexing = name == "index" and not any(getattr(each, "dtype", 0) == torch.bool for each in args[1])
        if (torch.Tag.dynamic_output_shape in func.tags and not is_indexing) or name in ("set", "resize"):
            self.refuse(
                f"{current_line()} makes a tensor whose size depends on the data. Use torch.where instead"
            )

    def _compute(self, func: Any, name: str, real: Any, traced: Any, fresh: list, written: list) -> list[Any]:
        """The values of the new tensors, and then of those that the operation has written to."""
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._draw(func, name, real, fresh, written)
        takes_empty = name in ("cat", "native_batch_norm_backward")
        if name in OPERATIONS and (takes_empty or all(each.numel() for each in _tensors(real))):
            with suppress(NotImplementedError):
                # A network that is called twice on one input runs once.
                key = (func, _hashable(traced), *(getattr(each, "dtype", None) for each in fresh + written))
                if key not in self._computed:
                    self._computed[key] = self._in_primitives(name, traced, fresh + written)
                return self._computed[key]
        if len(fresh) == 1 and not _tensors(real):  # such as arange, which gives the same each time
            return [graph.from_tensor(fresh[0].clone())]
        return self._in_torch(func, real, fresh, written)

    def _in_primitives(self, name: str, traced: Any, results: list) -> list[Any]:
        operands, options = traced
        values = OPERATIONS[name](*operands, **options)
        if is_valid := index_is_valid(name, operands):
            self.checks.append((is_valid, f"An index at {current_line()} is out of range."))
        if name == "_is_all_true":  # only torch.distributions calls it, to validate its arguments
            self._validations.add(values)
        pairs = zip(values if isinstance(values, tuple | list) else [values], results, strict=False)
        return [None if tensor is None else _fitted(value, tensor) for value, tensor in pairs]

    def _in_torch(
        self, func: Any, real: Any, fresh: list, written: list, *, is_random: bool = False
    ) -> list[Any]:
        given = _tensors(real)
        clones = [next(at for at, each in enumerate(given) if each is other) for other in written]
        layouts = [torch.empty_like(each) for each in given] if is_random or clones else []
        template = _mapped(lambda tensor: _PLACEHOLDER, real)

        def call(outs: list[Tensor], reads: list[Tensor]) -> None:
            # Some of torch's kernels need its usual layout, and the order of draws depends on the layout.
            tensors = [
                torch.empty_like(layouts[at]).copy_(each) if is_random or at in clones else each.contiguous()
                for at, each in enumerate(reads)
            ]
            remaining = iter(tensors)
            args, kwargs = _mapped(lambda _: next(remaining), template)
            results = _tensors(func(*args, **kwargs))[: len(outs) - len(clones)]
            for out, result in zip(outs, results + [tensors[at] for at in clones], strict=True):
                out.copy_(result)

        present = [each for each in fresh + written if each is not None]
        step = self._torch_step(list(map(self.read, given)), lambda *t: partial(call, *t), present, is_random)
        if not is_random:
            self.names_in_torch |= dict.fromkeys(step, _describe(func)[0])
        remaining = iter(step)
        return [each is not None and next(remaining) for each in fresh + written]

    def _torch_step(
        self, reads: list[Value], bind: Any, results: list[Tensor], is_random: bool
    ) -> list[Value]:
        if any(each.dtype not in KINDS or each.layout != torch.strided for each in results):
            self.refuse(f"{current_line()} makes a tensor that is sparse, or of an unusual dtype")
        step = Value("torch", reads, (), None, (bind, [each.detach().clone() for each in results], is_random))
        if is_random or not results:
            self.effects.append(step)
        return [Value("result", [step], tuple(each.shape), each.dtype, at) for at, each in enumerate(results)]

    def _draw(self, func: Any, name: str, real: Any, fresh: list, written: list) -> list[Any]:
        """Random numbers come from torch's generator, in the same order as without the engine."""
        if fresh or len(_tensors(real)) > 1 or not written[0].is_contiguous():
            return self._in_torch(func, real, fresh, written, is_random=True)
        (tensor, *rest), kwargs = real
        if name == "bernoulli" and tensor.numel() >= _LARGE_MASK and not kwargs:
            seeds = self._torch_step(
                [], lambda outs, _: outs[0].random_, [torch.zeros(2, dtype=torch.int32)], True
            )
            return [
                Value(
                    "mask", seeds, tuple(tensor.shape), torch.bool, (rest[0] if rest else 0.5, tensor.bool())
                )
            ]
        return self._torch_step(
            [], lambda outs, _: partial(func._op, outs[0], *rest, **kwargs), [tensor], True
        )

    def _record_view(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        source, rest = self.alias_of(args[0]), args[1:]
        if torch.Tag.inplace_view in func.tags and source.memory.is_lasting:
            self.refuse(f"{current_line()} changes the shape of a stored tensor in place")
        result = func(*args, **kwargs)
        view = getattr(getattr(aten, name), func._overloadname)
        for index, each in enumerate(result if isinstance(result, list) else [result]):
            shape, views = tuple(each.shape), source.views
            if name == "as_strided" or each.dtype != source.memory.tensor.dtype:
                views = self._by_strides(source.memory.tensor, each)
            elif name in ("view", "_unsafe_view", "_reshape_alias"):
                views += ((partial(Tensor.view, size=shape), shape),)
            elif isinstance(result, list):
                views += ((lambda tensor, index=index: view(tensor, *rest, **kwargs)[index], shape),)
            else:
                views += (
                    (None if name == "expand" else lambda tensor: view(tensor, *rest, **kwargs), shape),
                )
            self._held.append(each)
            self._aliases.setdefault(_key(each), Alias(source.memory, views))
        return result

    def _by_strides(self, whole: Tensor, part: Tensor) -> tuple[tuple[View, Shape], ...]:
        """Autograd describes a view by its strides where the view has been written to."""
        order = sorted(range(whole.dim()), key=whole.stride().__getitem__, reverse=True)
        if part.dtype != whole.dtype or not (dense := whole.permute(order)).is_contiguous():
            self.refuse(f"{current_line()} reaches a tensor's memory in a way that cannot be followed")
        shape, strides, offset = (
            tuple(part.shape),
            part.stride(),
            part.storage_offset() - whole.storage_offset(),
        )

        def view(tensor: Tensor) -> Tensor:
            if not tensor.is_contiguous():
                raise RuntimeError("The strides are those of torch's usual layout.")
            return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)

        return (partial(torch.permute, dims=order), tuple(dense.shape)), (view, shape)

    def _record_each(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operation on lists of tensors is recorded as that on each tensor."""
        name = func.overloadpacket.__name__.removeprefix("_foreach_")
        single = aten.linalg_vector_norm if name == "norm" else getattr(Tensor, name)
        with self:
            results = [
                single(*(each[at] if isinstance(each, list) else each for each in args), **kwargs)
                for at in range(len(args[0]))
            ]
        return None if name.endswith("_") else results

    def _record_item(self, tensor: Tensor) -> Any:
        """Python gets a tensor's value. That can be compiled only if the value is known before each call."""
        value, number = self.read(tensor), tensor.item()
        if tensor.data_ptr() in self.tape.symbols:
            return self.tape.symbols[tensor.data_ptr()].fixed()
        while value.op == "view":
            value = value.args[0]
        if value in self._validations:
            self.checks.append(
                (value, f"The distribution at {current_line()} got NaN or other invalid values.")
            )
        elif value.op in ("lt", "le", "eq", "ne") and all(map(self._is_known_before, value.args)):
            first, second = (
                each.detail.item if each.op == "input" else partial(float, each.detail) for each in value.args
            )
            compare = getattr(operator, value.op)
            self.tape.conditions.append((lambda: compare(first(), second()), number, current_line()))
        elif isinstance(number, bool):
            self.refuse(f"{current_line()} branches on a tensor's value. Use torch.where instead")
        else:
            self.refuse(
                f"{current_line()} turns a tensor into a Python number. "
                "Keep the tensor, which record_train takes too"
            )
        return number

    def _is_known_before(self, value: Value) -> bool:
        """An example is a stored count of steps, which a layer compares with the length of its warm-up."""
        is_stored = any(
            value is each.value and each.backup is None and not each.is_written for each in self.lasting
        )
        return not value.dtype.is_floating_point and (value.op == "constant" or is_stored)


def _normal(call: Callable[..., Tensor], mean: Tensor, std: Tensor, **options: Any) -> Tensor | None:
    if options or std.shape != mean.shape:
        return None
    noise = call(aten.normal_.default, call(aten.new_empty.default, mean, mean.shape))
    return call(aten.add.Tensor, call(aten.mul.Tensor, noise, std), mean)


def _normal_in_place(
    call: Callable[..., Tensor], x: Tensor, mean: float = 0, std: float = 1, **options: Any
) -> Any:
    """The same bits as where the mean or the deviation is a symbol."""
    if (mean, std) == (0, 1):
        return None
    return call(aten.add_.Tensor, call(aten.mul_.Tensor, call(aten.normal_.default, x, **options), std), mean)


def _multinomial(call: Callable[..., Tensor], weights: Tensor, count: int, *_: Any, **options: Any) -> Any:
    if options or count > 1:
        return None
    noise = call(aten.exponential_.default, call(aten.new_empty.default, weights, weights.shape))
    return call(aten.argmax.default, call(aten.div.Tensor, weights, noise), -1, True)


_REWRITES: dict[Any, Callable[..., Any]] = {
    aten.multinomial.default: _multinomial,
    aten.normal.Tensor_Tensor: _normal,
    aten.normal_.default: _normal_in_place,
}
"""Draws that depend on tensors, written as torch computes them: with a draw that depends on none."""
_PLACEHOLDER = torch.empty(0)


@cache
def _describe(func: Any) -> tuple[str, list[tuple[int, str]]]:
    """The name that the operation has when it is not in place, and the arguments that it writes to."""
    arguments = enumerate(func._schema.arguments)
    written = [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]
    return func.overloadpacket.__name__.removesuffix("_"), written


def _key(tensor: Tensor) -> tuple:
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _fitted(value: Value, tensor: Tensor) -> Value:
    """The value with the tensor's dtype and shape."""
    shape = tuple(tensor.shape)
    if value.op == "constant" or 0 in shape:
        return graph.constant(value.detail if value.op == "constant" else 0, tensor.dtype).expand(shape)
    value = value.to(tensor.dtype)
    return value.reshape(shape) if value.count() == tensor.numel() else value.expand(shape)


def _mapped(function: Callable[[Tensor], Any], nested: Any) -> Any:
    return mapped(lambda each: function(each) if isinstance(each, Tensor) else each, nested)


def _hashable(nested: Any) -> Any:
    """With the types of numbers, since 1 equals 1.0 and gives another result."""
    if isinstance(nested, list | tuple | dict):
        return tuple(map(_hashable, nested.items() if isinstance(nested, dict) else nested))
    return type(nested), nested


def _tensors(nested: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(found.append, nested)
    return found
