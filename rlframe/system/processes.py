"""Child processes: work in a forked one, and ending with one's parent."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from rlframe.system.signals import STOP_SIGNALS, StopRequest, holding_signals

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
