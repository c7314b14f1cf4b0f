"""Aborts a call to an env that hangs, after a stop signal or after `env.step_timeout`.

A thread inspects the main thread's stack a few times a second, so the steps themselves cost nothing more. To
abort a call, it sends the main thread a signal whose handler raises an exception inside the env.
"""

import logging
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from rlframe.envs.host import HostedEnv
from rlframe.envs.vector.host import VectorHost
from rlframe.envs.workers import Worker
from rlframe.errors import Interrupted, RunError, UsageError
from rlframe.system.signals import StopRequest

log = logging.getLogger(__name__)

SECONDS_AFTER_A_SIGNAL = 15.0
_SECONDS_TO_UNWIND, _SECONDS_TO_CLOSE = 10.0, 5.0
_SECONDS_BETWEEN_LOOKS, _LONGEST_GAP_SECONDS = 0.2, 0.5
_WAKE_UP = signal.SIGURG  # ignored by default, and unlikely to have another handler
_METHODS_WITH_TIMEOUT = ("step", "reset", "env_method", "set_attr", "close")
# A frame of one of these functions means that an env is being called. Each has a `self.description`.
_CALLS_TO_ENVS = {
    function.__code__
    for function in (
        HostedEnv.__init__,
        HostedEnv.reset,
        HostedEnv.step,
        HostedEnv.set_attr,
        HostedEnv.env_method,
        HostedEnv.close,
        VectorHost._build,
        VectorHost._reset,
        VectorHost._step,
        VectorHost.call_envs,
        VectorHost.close,
        Worker.receive,
    )
}


class StepTimeoutError(RunError):
    """An env took longer than `env.step_timeout`."""


class _Timeout(BaseException):
    """Raised inside the env. It is a BaseException so that the env's own `except Exception` lets it pass."""


def came_from_an_env(error: BaseException) -> bool:
    """Whether `error` was raised during a call to an env, so that a restart might help."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, StepTimeoutError) or any(frame.f_code in _CALLS_TO_ENVS for frame in frames)


@contextmanager
def watching_envs(
    stop: StopRequest, step_timeout: float | None, exit_process: Callable[[Interrupted | RunError], None]
) -> Iterator[None]:
    """Runs the watchdog during the block.

    If the main thread is stuck in native code, no exception can reach it. The watchdog's thread then calls
    `exit_process`.
    """
    if threading.current_thread() is not threading.main_thread():
        if step_timeout:
            raise UsageError("env.step_timeout needs signals. Call rlframe.train from the main thread.")
        yield
        return
    watchdog = _Watchdog(stop, step_timeout, exit_process)
    replaced = signal.signal(_WAKE_UP, watchdog.raise_inside_the_call)
    # While native code runs, Python's handlers wait. The signal's number is written to this socket at once.
    earlier_socket = signal.set_wakeup_fd(watchdog.signals_in.fileno(), warn_on_full_buffer=False)
    watchdog.start()
    try:
        yield
    except _Timeout as timeout:
        raise StepTimeoutError(str(timeout)) from None
    finally:
        signal.set_wakeup_fd(earlier_socket)
        watchdog.is_done.set()
        signal.signal(_WAKE_UP, replaced)


class _Watchdog(threading.Thread):
    def __init__(
        self,
        stop: StopRequest,
        step_timeout: float | None,
        exit_process: Callable[[Interrupted | RunError], None],
    ) -> None:
        super().__init__(daemon=True)
        self._request, self._step_timeout, self._exit_process = stop, step_timeout, exit_process
        self._main = threading.get_ident()
        self._pending_error: tuple[FrameType, BaseException] | None = None
        self._aborted: tuple[FrameType, str] | None = None
        self.is_done = threading.Event()
        self.signals_in, self._signals = socket.socketpair()
        self.signals_in.setblocking(False)
        self._signals.setblocking(False)
        self._interruption: Interrupted | None = None

    def run(self) -> None:
        call, seconds, looked_at = None, 0.0, time.monotonic()
        with self.signals_in, self._signals:
            while not self.is_done.wait(_SECONDS_BETWEEN_LOOKS):
                self._look_for_a_stop()
                # After a longer gap the process was suspended, by Ctrl-Z or by SLURM, and the env with it.
                seconds += min(time.monotonic() - looked_at, _LONGEST_GAP_SECONDS)
                looked_at = time.monotonic()
                if (current := _env_call_on_stack(sys._current_frames().get(self._main))) is not call:
                    call, seconds = current, 0.0
                elif self._aborted and call is self._aborted[0]:
                    if seconds > _SECONDS_TO_UNWIND:
                        self._exit_process(self._interruption or StepTimeoutError(self._aborted[1]))
                elif call and self._is_overdue(call, seconds):
                    self._abort(call, seconds)
                    seconds = 0.0

    def raise_inside_the_call(self, signum: int, frame: FrameType | None) -> None:
        """The handler of the wake-up signal. It raises only if the overdue call is still running."""
        pending, self._pending_error = self._pending_error, None
        if pending and _env_call_on_stack(frame) is pending[0]:
            raise pending[1]

    def _look_for_a_stop(self) -> None:
        self._interruption = self._request.interruption or self._interruption
        with suppress(BlockingIOError):
            for signum in self._signals.recv(4096):
                if signum in self._request.replaced_handlers and not self._interruption:
                    self._interruption = Interrupted(signum)

    def _is_overdue(self, call: FrameType, seconds: float) -> bool:
        method = _describe(call)[1]
        if method == "close" and (self._interruption or self._aborted):
            return seconds > _SECONDS_TO_CLOSE
        if self._step_timeout and method in _METHODS_WITH_TIMEOUT:
            return seconds > self._step_timeout
        return self._interruption is not None and seconds > SECONDS_AFTER_A_SIGNAL

    def _abort(self, call: FrameType, seconds: float) -> None:
        env, method = _describe(call)
        problem = f"{env} gave no reply to {method} in {seconds:.0f} s"
        if method == "close":  # an error in `close` is only logged
            self._pending_error = call, TimeoutError(f"no reply in {seconds:.0f} s")
        elif self._interruption:
            log.warning(f"{problem}, so the run stops without it.")
            self._pending_error = call, self._interruption
        else:
            problem += f", and env.step_timeout is {self._step_timeout:g}."
            self._pending_error = call, _Timeout(problem)
        log.debug(f"{problem}\n" + "".join(traceback.format_stack(sys._current_frames().get(self._main), 8)))
        self._aborted = call, problem
        signal.pthread_kill(self._main, _WAKE_UP)


def _env_call_on_stack(frame: FrameType | None) -> FrameType | None:
    while frame and frame.f_code not in _CALLS_TO_ENVS:
        frame = frame.f_back
    return frame


def _describe(call: FrameType) -> tuple[str, str]:
    """The name of the env that this frame is calling, and the method."""
    owner = call.f_locals["self"]
    if isinstance(owner, Worker):
        return owner.description, str(owner.last_request)
    method = call.f_locals["method"] if call.f_code is VectorHost.call_envs.__code__ else call.f_code.co_name
    return owner.description, "build" if method == "__init__" else method.lstrip("_")
