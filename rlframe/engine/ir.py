"""Writing LLVM's intermediate representation as text, with vectors that suit any processor."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

FLOATS = ("float", "double")
BYTES = {"float": 4, "double": 8, "i64": 8, "i32": 4, "i16": 2, "i8": 1, "u8": 1, "i1": 1}
"""The kinds of element. They are LLVM's types, and `u8`, which is an `i8` without a sign."""


class Function:
    """A kernel: `name(arguments, start, stop)` does that share of its work, given a table of integers."""

    def __init__(self, name: str, lanes: int) -> None:
        self.name, self.lanes = name, lanes
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declarations: set[str] = set()
        self._count, self._block = 0, "%body"

    def text(self) -> str:
        head = f"define void @{self.name}(ptr %arguments, i64 %start, i64 %stop) nounwind #0 {{"
        body = [*self._entry, "br label %body", "body:", *self._lines, "ret void", "}"]
        wide = 'attributes #0 = { "min-legal-vector-width"="512" }'  # or Intel's processors get half vectors
        return "\n".join([*sorted(self._declarations), head, *body, wide])

    def emit(self, instruction: str, *, at_entry: bool = False) -> str:
        self._count += 1
        (self._entry if at_entry else self._lines).append(f"%v{self._count} = {instruction}")
        return f"%v{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def call(self, name: str, result: str, *arguments: tuple[str, Any], flags: str = "") -> str:
        self._declarations.add(f"declare {result} @{name}({', '.join(kind for kind, _ in arguments)})")
        call = f"call {flags} {result} @{name}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
        if result != "void":
            return self.emit(call)
        self.do(call)
        return ""

    def argument(self, index: int, kind: str = "i64") -> str:
        place = self.emit(f"getelementptr i64, ptr %arguments, i64 {index}", at_entry=True)
        return self.emit(f"load {kind}, ptr {place}", at_entry=True)

    def advanced(self, pointer: str, count: Any, stride: Any) -> str:
        """`stride` counts bytes."""
        return self.emit(f"getelementptr i8, ptr {pointer}, i64 {self.emit(f'mul i64 {count}, {stride}')}")

    @contextmanager
    def loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[str]:
        """The loop must run at least once."""
        self._count += 1
        label, before = f"loop{self._count}", self._block
        self._lines += [f"br label %{label}", f"{label}:", ""]
        phi, self._block = len(self._lines) - 1, f"%{label}"
        yield f"%{label}.i"
        following = self.emit(f"add nsw i64 %{label}.i, {step}")
        self._lines[phi] = f"%{label}.i = phi i64 [{start}, {before}], [{following}, {self._block}]"
        goes_on = self.emit(f"icmp slt i64 {following}, {stop}")
        self._lines += [f"br i1 {goes_on}, label %{label}, label %{label}.end", f"{label}.end:"]
        self._block = f"%{label}.end"

    def type_of(self, kind: str) -> str:
        return f"<{self.lanes} x {kind.replace('u8', 'i8')}>"

    def constant(self, number: float, kind: str) -> "Vector":
        if kind not in FLOATS:
            text = str(int(number))
        else:  # LLVM wants the bits of a double that the kind can hold exactly
            rounded = struct.unpack("f", struct.pack("f", number))[0] if kind == "float" else number
            text = f"0x{struct.pack('>d', rounded).hex()}"
        return Vector(self, f"splat ({kind.replace('u8', 'i8')} {text})", kind)

    def spread(self, scalar: str, kind: str) -> "Vector":
        vector = self.type_of(kind)
        one = self.emit(f"insertelement {vector} poison, {kind.replace('u8', 'i8')} {scalar}, i32 0")
        lanes = f"{self.type_of('i32')} zeroinitializer"
        return Vector(self, self.emit(f"shufflevector {vector} {one}, {vector} poison, {lanes}"), kind)

    def lane_numbers(self, first: str = "0") -> "Vector":
        """`first`, `first + 1` and so on, as 32-bit integers."""
        numbers = Vector(self, f"<{', '.join(f'i32 {lane}' for lane in range(self.lanes))}>", "i32")
        return numbers + self.spread(self.emit(f"trunc i64 {first} to i32"), "i32")

    def first_lanes(self, count: str) -> "Vector":
        return self.lane_numbers() < self.spread(self.emit(f"trunc i64 {count} to i32"), "i32")

    def load(self, pointer: str, kind: str, access: str, stride: str, mask: "Vector | None") -> "Vector":
        """`access` says how the lanes lie in memory: at the `same` place, `adjacent`, or `strided`."""
        stored = "i8" if kind in ("i1", "u8") else kind
        vector = self.type_of(stored)
        if access == "same":
            name = self.spread(self.emit(f"load {stored}, ptr {pointer}"), stored).name
        elif access == "adjacent" and mask is None:
            name = self.emit(f"load {vector}, ptr {pointer}, align 1")
        else:
            suffix, *places = self._places(pointer, stored, access, stride, mask)
            verb = "load" if access == "adjacent" else "gather"
            name = self.call(f"llvm.masked.{verb}.{suffix}", vector, *places, (vector, "zeroinitializer"))
        return Vector(self, name, "i8").to("i1") if kind == "i1" else Vector(self, name, kind)

    def store(self, value: "Vector", pointer: str, access: str, stride: str, mask: "Vector | None") -> None:
        value = value.to("i8") if value.kind in ("i1", "u8") else value
        if access == "adjacent" and mask is None:
            self.do(f"store {value}, ptr {pointer}, align 1")
        else:
            suffix, *places = self._places(pointer, value.kind, access, stride, mask)
            verb = "store" if access == "adjacent" else "scatter"
            self.call(f"llvm.masked.{verb}.{suffix}", "void", value.typed, *places)

    def _places(self, pointer: str, kind: str, access: str, stride: str, mask: "Vector | None") -> list[Any]:
        """The end of a masked intrinsic's name, and its arguments for address, alignment and mask."""
        suffix, address = f"{self.suffix(kind)}.p0", ("ptr", pointer)
        if access != "adjacent":
            offsets = self.lane_numbers().to("i64") * self.spread(stride, "i64")
            suffix = f"{self.suffix(kind)}.v{self.lanes}p0"
            address = (self.type_of("ptr"), self.emit(f"getelementptr i8, ptr {pointer}, {offsets}"))
        return [suffix, address, ("i32", 1), (mask or self.constant(1, "i1")).typed]

    def suffix(self, kind: str) -> str:
        return f"v{self.lanes}{ {'float': 'f32', 'double': 'f64'}.get(kind, kind) }"

    def variable(self, first: "Vector") -> "Variable":
        return Variable(self.emit(f"alloca {first.typed[0]}", at_entry=True), first)


def _binary(for_floats: str, for_integers: str, *, reflected: bool = False) -> Callable[..., "Vector"]:
    def method(self: "Vector", other: Any) -> "Vector":
        left, right = (self.like(other), self) if reflected else (self, self.like(other))
        instruction = for_floats if self.kind in FLOATS else for_integers
        kind = "i1" if "cmp" in instruction else self.kind
        return Vector(self.function, self.function.emit(f"{instruction} {left}, {right.name}"), kind)

    return method


class Vector:
    """A value in registers. Arithmetic on it emits instructions, which LLVM may not reorder or merge."""

    def __init__(self, function: Function, name: str, kind: str) -> None:
        self.function, self.name, self.kind = function, name, kind
        self.typed = (function.type_of(kind), name)

    def __str__(self) -> str:
        return " ".join(self.typed)

    def like(self, other: Any) -> "Vector":
        return other if isinstance(other, Vector) else self.function.constant(other, self.kind)

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", reflected=True)
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lshift__, __rshift__, shifted_unsigned = _binary("", "shl"), _binary("", "ashr"), _binary("", "lshr")
    __lt__, __le__ = _binary("fcmp olt", "icmp slt"), _binary("fcmp ole", "icmp sle")
    __gt__, __ge__ = _binary("fcmp ogt", "icmp sgt"), _binary("fcmp oge", "icmp sge")
    equals, differs = _binary("fcmp oeq", "icmp eq"), _binary("fcmp une", "icmp ne")

    def choose(self, if_true: Any, if_false: Any) -> "Vector":
        example = if_true if isinstance(if_true, Vector) else if_false
        name = self.function.emit(f"select {self}, {example.like(if_true)}, {example.like(if_false)}")
        return Vector(self.function, name, example.kind)

    def intrinsic(self, name: str, *others: Any) -> "Vector":
        arguments = [self.typed, *(self.like(each).typed for each in others)]
        call = self.function.call(f"llvm.{name}.{self.function.suffix(self.kind)}", self.typed[0], *arguments)
        return Vector(self.function, call, self.kind)

    def times_plus(self, factor: Any, term: Any) -> "Vector":
        return self.intrinsic("fmuladd", factor, term)

    def bits_as(self, kind: str) -> "Vector":
        return self._converted("bitcast", kind)

    def to(self, kind: str) -> "Vector":
        is_unsigned, is_narrower = self.kind in ("i1", "u8"), BYTES[kind] < BYTES[self.kind]
        if kind == "i1":
            return self if self.kind == "i1" else self.differs(0)
        if self.function.type_of(kind) == self.typed[0]:
            return Vector(self.function, self.name, kind)
        if self.kind in FLOATS and kind in FLOATS:
            return self._converted("fptrunc" if is_narrower else "fpext", kind)
        if self.kind in FLOATS:  # `freeze` gives NaN some integer, where LLVM would assume there is none
            whole = self._converted("fptosi", "i64")
            return Vector(self.function, self.function.emit(f"freeze {whole}"), "i64").to(kind)
        if kind in FLOATS:
            return self._converted("uitofp" if is_unsigned else "sitofp", kind)
        return self._converted("trunc" if is_narrower else "zext" if is_unsigned else "sext", kind)

    def _converted(self, instruction: str, kind: str) -> "Vector":
        name = self.function.emit(f"{instruction} {self} to {self.function.type_of(kind)}")
        return Vector(self.function, name, kind)


class Variable:
    """A vector that a loop assigns to. LLVM keeps it in a register."""

    def __init__(self, place: str, first: Vector) -> None:
        self._place, self._first = place, first
        self.set(first)

    def set(self, value: Vector) -> None:
        value.function.do(f"store {value}, ptr {self._place}")

    def get(self) -> Vector:
        function = self._first.function
        name = function.emit(f"load {self._first.typed[0]}, ptr {self._place}")
        return Vector(function, name, self._first.kind)
