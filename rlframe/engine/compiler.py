"""Compiling a function with numba, once for each kind of processor."""

import hashlib
import inspect
import logging
import os
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

import numba
import numpy as np
from numba.core import event, registry

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable)
Vector: TypeAlias = Annotated[np.ndarray, numba.float32[::1]]
Matrix: TypeAlias = Annotated[np.ndarray, numba.float32[:, ::1]]
Doubles: TypeAlias = Annotated[np.ndarray, numba.float64[::1]]
Integers: TypeAlias = Annotated[np.ndarray, numba.int64[::1]]

_FOLDERS_WITH_KERNELS = ("engine", "algos/fast")
_SCALARS = {float: numba.float64, int: numba.int64, bool: numba.boolean}
_compile: Any = partial(numba.njit, error_model="numpy", no_cfunc_wrapper=True)

TARGET: tuple[str, str, str] = registry.cpu_target.target_context.codegen().magic_tuple()
"""The architecture, processor and features that numba compiles for."""


def kernel(function: Function) -> Function:
    """Marks a function that Python calls, and compiles it now for the types in its annotations."""
    annotations = [each.annotation for each in inspect.signature(function).parameters.values()]
    compiled = _compile(function, nogil=True)
    if folder := cache_folder():
        users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)  # type: ignore[attr-defined]
        try:
            compiled.enable_caching()
        finally:
            numba.config.CACHE_DIR = users_folder  # type: ignore[attr-defined]
    signature = tuple(_SCALARS.get(each) or get_args(each)[1] for each in annotations)
    with event.install_listener("numba:compile", _Announcer()):
        try:
            compiled.compile(signature)
        except Exception:  # a damaged cache or a full disk must not cost a run; our own errors come again
            log.debug("The cache of %s is of no use.", function.__name__, exc_info=True)
            if not compiled.signatures:
                compiled = _compile(signature, nogil=True)(function)
    compiled.disable_compile()
    return compiled


def helper(function: Function) -> Function:
    """Marks a function that only kernels call."""
    return _compile(function, no_cpython_wrapper=True)


def inlined(function: Function) -> Function:
    """Marks a large helper, which would otherwise be compiled once alone and again in its caller."""
    return _compile(function, inline="always")


def summing_helper(function: Function) -> Function:
    """Marks a helper in which the compiler may split a sum over a vector's lanes. The order stays fixed."""
    return _compile(function, no_cpython_wrapper=True, fastmath={"reassoc"})


@cache
def cache_folder() -> Path | None:
    """The folder for compiled kernels, or None if it cannot be written.

    Each processor and each version of the source has its own. In a shared folder, numba would overlook an
    edited helper, and jobs on two kinds of node could write their code under the same name.
    """
    package = Path(__file__).parent.parent
    files = sorted(path for folder in _FOLDERS_WITH_KERNELS for path in (package / folder).glob("*.py"))
    sources = [path.read_bytes() for path in files]
    key = hashlib.sha256(repr((TARGET, numba.__version__, sources)).encode()).hexdigest()[:16]
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(root, "rlframe", f"{TARGET[1]}-{key}")
    try:
        folder = folder.expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):  # the second means that the user has no home
        return None
    return folder


class _Announcer(event.Listener):
    def on_start(self, event: event.Event) -> None:
        _announce()

    def on_end(self, event: event.Event) -> None:
        pass


@cache
def _announce() -> None:
    folder = cache_folder()
    later = (
        f"Later runs load it from {folder}." if folder else "Set NUMBA_CACHE_DIR to a folder to keep it in."
    )
    log.info(f"Compiling the fast engine for this processor, which takes some seconds. {later}")
