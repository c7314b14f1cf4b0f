"""A host in a process of its own, which does not import torch.

It is started as `python -m` rather than through multiprocessing, which would import the user's main
script again, and does not work inside joblib's workers.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from rlframe.envs.host import Host
from rlframe.errors import RlframeError, RunError

# Terminals and SLURM send these to every process of a job. The trainer alone acts on them.
_TRAINER_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_SECONDS_TO_CLOSE = 5


class InProcess:
    """A host in this process, with the interface of `Worker`."""

    def __init__(self) -> None:
        self._host = Host()

    def send(self, method: str, *args: Any) -> None:
        self._request = getattr(self._host, method), args

    def receive(self) -> Any:
        method, args = self._request
        return method(*args)

    def close(self) -> None:
        self._host.close()


class Worker:
    def __init__(self, description: str) -> None:
        self._description = description
        self._connection, theirs = Pipe()
        # The child inherits the mask, which shields it until it has set its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TRAINER_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_ONE_THREAD | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def send(self, method: str, *args: Any) -> None:
        dumps = pickle.dumps if method == "step" else cloudpickle.dumps
        with suppress(OSError):  # `receive` reports the death
            self._connection.send_bytes(dumps((method, args)))

    def receive(self) -> Any:
        try:
            result, error = self._connection.recv()
        except (EOFError, OSError):
            code = self._wait()
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            raise RunError(
                f"The worker that hosts {self._description} {cause}. To debug the env, set env.workers=0."
            ) from None
        if error:
            raise error
        return result

    def close(self) -> None:
        self._connection.close()
        self._wait()

    def _wait(self) -> int:
        try:
            return self._process.wait(_SECONDS_TO_CLOSE)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()


def _serve(connection: Connection) -> None:
    host = Host()
    with suppress(EOFError, OSError):  # the trainer has closed its end
        while True:
            request = connection.recv_bytes()
            try:
                method, args = pickle.loads(request)
                reply = pickle.dumps((getattr(host, method)(*args), None))
            except Exception as error:
                reply = pickle.dumps((None, _portable(error)))
            connection.send_bytes(reply)
    host.close()


def _portable(error: Exception) -> Exception:
    """The same exception where it survives pickling, carrying this process's traceback as a note."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    if not isinstance(error, RlframeError):
        copy.add_note("In the env worker:\n" + "".join(traceback.format_exception(error)).rstrip())
    return copy


def _exit_with(parent: int) -> None:
    """A closed connection is not enough: the env may be stuck in a step."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _main(descriptor: int, parent: int) -> None:
    for signum in _TRAINER_SIGNALS:
        signal.signal(signum, lambda *_: None)  # unlike SIG_IGN, not inherited by a simulator's process
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _TRAINER_SIGNALS)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    connection = Connection(descriptor)
    # A child of the env that kept this end open would hide the worker's death from the trainer.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=connection.close)
    _serve(connection)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
