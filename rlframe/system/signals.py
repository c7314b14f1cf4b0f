"""Stop signals, and how they reach child processes.

A run can be saved only between rollouts, so a signal just sets a flag, which the trainer checks there.
"""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from rlframe.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)
_ECHO_SECONDS = 0.02  # `timeout` and some launchers deliver one Ctrl-C twice: to the process and its group
_POLL_SECONDS = 0.1
_forking = threading.local()


class TrialPruned(Interrupted):
    """A tuning study has pruned the run. The run stops as it would for a signal, and stays resumable."""

    def __init__(self, reason: str) -> None:
        super().__init__(signal.SIGTERM)
        self.reason = reason


class StopRequest:
    """A context manager in which the stop signals only set a flag. `check` then raises Interrupted.

    Nested blocks share the outermost request, so that a signal at the very end of a run still stops its
    sweep.
    """

    _active: "StopRequest | None" = None

    def __init__(self, *, quiet: bool = False) -> None:
        self.interruption: Interrupted | None = None
        self.on_signal: Callable[[], None] = lambda: None
        """Called inside the handler, and not in forked children."""
        self.replaced_handlers: dict[int, Any] = {}
        self._quiet, self._process = quiet, os.getpid()
        self._first_ctrl_c: float | None = None

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is not threading.main_thread():  # only the main thread may set handlers
            return self
        if StopRequest._active is None:
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            wanted = (each for each in STOP_SIGNALS if not (under_nohup and each == signal.SIGHUP))
            self.replaced_handlers = {signum: signal.signal(signum, self._handle) for signum in wanted}
            StopRequest._active = self
        return StopRequest._active

    def __exit__(self, *exception: object) -> None:
        if StopRequest._active is self:
            StopRequest._active = None
        for signum, handler in self.replaced_handlers.items():
            signal.signal(signum, handler)

    def request(self, interruption: Interrupted) -> None:
        if self.interruption is None:
            self.interruption = interruption

    def check(self) -> None:
        if self.interruption is not None:
            raise self.interruption

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        self.request(Interrupted(signum))
        if os.getpid() == self._process:
            self.on_signal()
        if signum != signal.SIGINT:
            return
        if self._first_ctrl_c is None:
            self._first_ctrl_c = time.monotonic()
            self._print(b"\nStopping at the next safe point. Ctrl-C again leaves at once.\n")
        elif time.monotonic() - self._first_ctrl_c > _ECHO_SECONDS:
            show_cursor = b"\x1b[?25h" if os.isatty(2) else b""
            self._print(show_cursor + b"\nLeft at once. The same command resumes from the last checkpoint.\n")
            os._exit(128 + signal.SIGINT)  # safe, since every save is atomic

    def _print(self, message: bytes) -> None:
        if not self._quiet and os.getpid() == self._process:
            with suppress(OSError):  # the same Ctrl-C may have ended a `tee` that reads stderr
                os.write(2, message)  # not print, which the signal may have interrupted


def disregard(signum: int, frame: FrameType | None) -> None:
    """A handler that does nothing. Unlike SIG_IGN, it is not inherited by child programs."""


@contextmanager
def holding_signals() -> Iterator[None]:
    """Blocks the stop signals. A child started in the block keeps them blocked until it sets its handlers."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def raising_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGUSR2 raise Interrupted, so that a SLURM job is requeued even before it trains."""

    def interrupt(signum: int, frame: FrameType | None) -> None:
        raise Interrupted(signum)

    replaced = {signum: signal.signal(signum, interrupt) for signum in (signal.SIGTERM, signal.SIGUSR2)}
    try:
        yield
    finally:
        for signum, handler in replaced.items():
            signal.signal(signum, handler)


def _hold_sigterm() -> None:
    """Blocks SIGTERM across a fork. The child would lose one that arrived before its handler is reset."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _release_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_sigterm_in_child() -> None:
    """Lets SIGTERM end a forked child. Envs and multiprocessing send it to their children, and then wait."""
    if getattr(signal.getsignal(signal.SIGTERM), "__module__", None) == __name__:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
    _release_sigterm()


os.register_at_fork(
    before=_hold_sigterm, after_in_parent=_release_sigterm, after_in_child=_reset_sigterm_in_child
)


def run_forked(
    work: Callable[[], Any], stop: StopRequest, should_stop: Callable[[], bool] = lambda: False
) -> tuple[Any, int]:
    """Calls `work` in a forked child. Returns its result, or None if it gave none, and its exit code.

    Once `stop` is requested or `should_stop` returns True, the child is sent SIGTERM.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    parent, on_sigterm = os.getpid(), signal.getsignal(signal.SIGTERM)

    def in_child() -> None:
        gc.freeze()  # the parent's garbage may own threads or files, which a child must not release
        signal.signal(signal.SIGTERM, on_sigterm or signal.SIG_DFL)  # the fork hook has reset the handler
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        die_with(parent)
        multiprocessing.set_start_method(None, force=True)  # joblib's would break an env's subprocesses
        sender.send(work())

    child = context.Process(target=in_child)
    with holding_signals():
        child.start()
    # Polls instead of waiting for EOF, since an env's subprocess may outlive the child and hold the pipe.
    with receiver, sender:
        while not receiver.poll(_POLL_SECONDS) and child.is_alive():
            if child.pid and (stop.interruption or should_stop()):
                os.kill(child.pid, signal.SIGTERM)
        result = receiver.recv() if receiver.poll() else None
    child.join()
    return result, child.exitcode or 0


def die_with(parent: int) -> None:
    """Ends this process when `parent` ends. An orphan would keep its cores, and any run's lock."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(128 + signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
