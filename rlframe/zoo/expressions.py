"""The Python that RL Zoo passes to `eval`, read as data. Nothing here runs it."""

import ast
import operator
import warnings
from dataclasses import dataclass
from typing import Any

from rlframe.errors import UsageError

_MAX_LENGTH, _MAX_REPEATED = 5_000, 100
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
# What these names are bound to where Zoo evaluates them.
_MODULES = {"nn": "torch.nn", "th": "torch", "np": "numpy", "gym": "gymnasium"}


@dataclass(frozen=True)
class ClassName:
    path: str


def read_expression(text: str, key: str) -> Any:
    """Literals, dict(...), plain arithmetic and the names of classes."""
    if len(text) > _MAX_LENGTH:
        raise UsageError(f"{key} is over {_MAX_LENGTH:,} characters long. Write it as a YAML mapping.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval")
        return _value(tree.body, key)
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
        raise UsageError(f"{key}: cannot read {text!r:.80}. Write it as dict(name=value, ...).") from None


def _value(node: ast.expr, key: str) -> Any:
    match node:
        case ast.Constant(value=None | int() | float() | str()):
            return node.value
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item, key) for item in items]
        case ast.Dict(keys=names, values=values) if all(isinstance(name, ast.Constant) for name in names):
            return {_value(n, key): _value(v, key) for n, v in zip(names, values, strict=True) if n}
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=pairs) if all(pair.arg for pair in pairs):
            return {pair.arg: _value(pair.value, key) for pair in pairs}
        case ast.UnaryOp(op=ast.USub(), operand=operand) if _is_number(number := _value(operand, key)):
            return -number
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _ARITHMETIC:
            first, second = _value(left, key), _value(right, key)
            repeats = isinstance(sign, ast.Mult) and _is_short_repetition(first, second)
            if repeats or (_is_number(first) and _is_number(second)):
                return _ARITHMETIC[type(sign)](first, second)
        case ast.Name() | ast.Attribute():
            module, *rest = parts = ast.unparse(node).split(".")
            if all(part.isidentifier() and not part.startswith("__") for part in parts):
                path = ".".join([_MODULES.get(module, module), *rest])
                return float("inf") if path == "numpy.inf" else ClassName(path)
    raise UsageError(f"{key}: {ast.unparse(node):.80} is code, which is never run here. Write out its value.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _is_short_repetition(items: Any, times: Any) -> bool:
    """[256] * 3"""
    is_numbers = isinstance(items, list) and all(map(_is_number, items))
    return is_numbers and isinstance(times, int) and len(items) * times <= _MAX_REPEATED
