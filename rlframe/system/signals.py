"""Turning a signal into a stop at the next boundary."""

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
_ECHO_SECONDS = 0.02  # `timeout` and some launchers send one Ctrl-C both to the process and to its group
_forking = threading.local()


class TrialPruned(Interrupted):
    """A tuning study has no more use for the run. It stops as for a signal, and stays resumable."""

    def __init__(self, reason: str) -> None:
        super().__init__(signal.SIGTERM)
        self.reason = reason


class StopRequest:
    """Within `with`, the stop signals only set a flag, which `check` acts on.

    An inner `with` gives the outer request, so that a signal at the very end of a run still stops its sweep.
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
        if threading.current_thread() is not threading.main_thread():  # no other may set handlers
            return self
        if StopRequest._active is None:
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            wanted = (each for each in STOP_SIGNALS if not (under_nohup and each == signal.SIGHUP))
            self.replaced_handlers = {signum: signal.signal(signum, self._note) for signum in wanted}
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

    def _note(self, signum: int, frame: FrameType | None) -> None:
        self.request(Interrupted(signum))
        if os.getpid() == self._process:
            self.on_signal()
        if signum != signal.SIGINT:
            return
        if self._first_ctrl_c is None:
            self._first_ctrl_c = time.monotonic()
            self._say(b"\nStopping at the next safe point. Ctrl-C again leaves at once.\n")
        elif time.monotonic() - self._first_ctrl_c > _ECHO_SECONDS:
            show_cursor = b"\x1b[?25h" if os.isatty(2) else b""
            self._say(show_cursor + b"\nLeft at once. The same command resumes from the last checkpoint.\n")
            os._exit(128 + signal.SIGINT)  # as safe as any kill

    def _say(self, message: bytes) -> None:
        if not self._quiet and os.getpid() == self._process:
            with suppress(OSError):  # the same Ctrl-C has ended `tee`
                os.write(2, message)  # the signal may have arrived inside a print


def disregard(signum: int, frame: FrameType | None) -> None:
    """Unlike SIG_IGN, this is not inherited by a program that the process starts."""


@contextmanager
def holding_signals() -> Iterator[None]:
    """A child inherits the mask, which shields it until it has set its handlers."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def raising_on_signals() -> Iterator[None]:
    """For the time before a run starts. A job that SLURM's signal simply killed would not be requeued."""

    def interrupt(signum: int, frame: FrameType | None) -> None:
        raise Interrupted(signum)

    replaced = {signum: signal.signal(signum, interrupt) for signum in (signal.SIGTERM, signal.SIGUSR2)}
    try:
        yield
    finally:
        for signum, handler in replaced.items():
            signal.signal(signum, handler)


def _hold_sigterm() -> None:
    """One that reached a new fork before it had dropped our handler would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _release_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _let_sigterm_end_a_fork() -> None:
    """An env ends its forked helper that way, as does multiprocessing at exit, and both then wait for it."""
    if getattr(signal.getsignal(signal.SIGTERM), "__module__", None) == __name__:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
    _release_sigterm()


os.register_at_fork(
    before=_hold_sigterm, after_in_parent=_release_sigterm, after_in_child=_let_sigterm_end_a_fork
)


_POLL_SECONDS = 0.1


def run_forked(
    work: Callable[[], Any], stop: StopRequest, should_stop: Callable[[], bool] = lambda: False
) -> tuple[Any, int]:
    """The result, or None if there was none, and the exit code. A stop is passed on as SIGTERM."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    parent, on_sigterm = os.getpid(), signal.getsignal(signal.SIGTERM)

    def in_child() -> None:
        signal.signal(signal.SIGTERM, on_sigterm or signal.SIG_DFL)  # which the fork has reset
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        die_with(parent)
        multiprocessing.set_start_method(None, force=True)  # joblib's own would break an env's helpers
        sender.send(work())

    child = context.Process(target=in_child)
    with holding_signals():
        child.start()
    # The pipe is polled rather than read to its end: an env's helper may outlive the child and keep it open.
    with receiver, sender:
        while not receiver.poll(_POLL_SECONDS) and child.is_alive():
            if child.pid and (stop.interruption or should_stop()):
                os.kill(child.pid, signal.SIGTERM)
        result = receiver.recv() if receiver.poll() else None
    child.join()
    return result, child.exitcode or 0


def die_with(parent: int) -> None:
    """Ends this process when `parent` does. An orphan would keep its cores, and any run's lock."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(128 + signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
