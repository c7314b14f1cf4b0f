"""Telling the user which of their lines keeps a function from being compiled."""

import dis
import inspect
import os
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any

_LIBRARIES = {
    "rlframe",
    "stable_baselines3",
    "sb3_contrib",
    "torch",
    "numpy",
    "gymnasium",
    "omegaconf",
    "einops",
}


class Refusal(BaseException):
    """Ends a trace. It is no Exception, so that the traced code does not catch it."""


@cache
def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _LIBRARIES or (package in sys.stdlib_module_names and package != "unittest")


def is_users(namespace: dict) -> bool:
    """Whether these are the globals of a user's code. Generated code, such as a namedtuple's, has no file."""
    name = namespace.get("__name__", "")
    return not _is_library(name) and ("__spec__" in namespace or "__file__" in namespace)


def is_library_function(function: Any) -> bool:
    """Whether a library defines the function, and all that it wraps."""
    namespace = getattr(function, "__globals__", None)
    if namespace is None or is_users(namespace):
        return False
    return not hasattr(function, "__wrapped__") or is_library_function(function.__wrapped__)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From `frame` outwards, as far as the traced code goes."""
    while frame and frame.f_globals.get("__name__") != "rlframe.engine.compiled":
        yield frame
        frame = frame.f_back


def users_line(frame: FrameType | None) -> str | None:
    return next(
        (_place(each.f_code, each.f_lineno) for each in _frames(frame) if is_users(each.f_globals)), None
    )


def current_line(frame: FrameType | None = None) -> str:
    """The innermost line of the user's in the traced code, or else the innermost outside torch."""
    frame = frame or inspect.currentframe()
    others = (
        f
        for f in _frames(frame)
        if not f.f_globals.get("__name__", "").startswith(("torch", "rlframe.engine"))
    )
    return users_line(frame) or next(
        (_place(each.f_code, each.f_lineno) for each in others), "the traced code"
    )


def line_naming(code: CodeType, name: object) -> str:
    """The line of `code` that assigns to `name`, or else the first that mentions it."""
    mentions = [each for each in dis.get_instructions(code) if each.argval == name and each.positions]
    first = min(mentions, key=lambda each: "STORE" not in each.opname, default=None)
    line = first.positions.lineno if first and first.positions else code.co_firstlineno
    return _place(code, line)


def _place(code: CodeType, line: int | None) -> str:
    """This runs inside traces, where pathlib's calls would count as the traced code's."""
    return f"{code.co_filename.rpartition(os.sep)[2]}:{line}"
