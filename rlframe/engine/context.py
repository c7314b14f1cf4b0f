"""What traced code may call. Outside a trace these are plain Python, and they import no compiler."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from rlframe.engine.trace import Trace

current_trace: "ContextVar[Trace | None]" = ContextVar("current_trace", default=None)


def emit(name: str, value: Any) -> bool:
    """In a trace, adds a result with the key `(name, n)`, where n makes it unique, and returns True."""
    if trace := current_trace.get():
        trace.emitted[name, len(trace.emitted)] = trace.snapshot(value)
    return trace is not None


def unless(condition: Tensor, action: Callable[[], Any]) -> None:
    """The one branch on data that compiles. The action must change only weights and other stored tensors."""
    if trace := current_trace.get():
        with trace.recorder.skipping_if(condition):
            action()
    elif not condition:
        action()


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    """Applies the function to all that is not a tuple, a list or a dict."""
    if isinstance(nested, dict):
        return {key: mapped(function, each) for key, each in nested.items()}
    if isinstance(nested, tuple | list):
        kind = list if isinstance(nested, list) else getattr(type(nested), "_make", tuple)
        return kind([mapped(function, each) for each in nested])
    return function(nested)


def for_python(results: Any) -> Any:
    """As a compiled function returns it, a tensor is an array, or a number if it has no axes."""
    if isinstance(results, Tensor):
        return results.numpy(force=True).copy() if results.dim() else results.item()
    return mapped(for_python, results) if isinstance(results, tuple | list | dict) else results
