"""Turning a signal into a stop at the next boundary."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from rlframe.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
_ECHO_SECONDS = 0.02  # `timeout` and some launchers send one Ctrl-C both to the process and to its group


class StopRequest:
    """Within `with`, the stop signals only set a flag, which `check` acts on."""

    def __init__(self) -> None:
        self._signum: int | None = None
        self._first_ctrl_c: float | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            self._previous = {signum: signal.signal(signum, self._note) for signum in STOP_SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for signum, handler in self._previous.items():
            signal.signal(signum, handler)

    def check(self) -> None:
        if self._signum is not None:
            raise Interrupted(self._signum)

    def _note(self, signum: int, frame: FrameType | None) -> None:
        self._signum = self._signum or signum
        if signum != signal.SIGINT:
            return
        # os.write, since the signal may have arrived inside a print.
        if self._first_ctrl_c is None:
            self._first_ctrl_c = time.monotonic()
            os.write(2, b"\nStopping at the next safe point. Ctrl-C again leaves at once.\n")
        elif time.monotonic() - self._first_ctrl_c > _ECHO_SECONDS:
            show_cursor = b"\x1b[?25h" if os.isatty(2) else b""
            os.write(2, show_cursor + b"\nLeft at once. The same command resumes from the last checkpoint.\n")
            os._exit(128 + signal.SIGINT)  # as safe as any kill
