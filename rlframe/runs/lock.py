"""One writer for each run. The kernel holds the lock, so it ends with its process."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlframe.errors import RunError

_PATIENCE_SECONDS = 0.5  # `holder` takes the lock for an instant to test it
_held: set[int] = set()


class RunHeldError(RunError):
    """Another live process has the run."""


def holder(path: Path) -> str | None:
    """Who has the lock, if anyone alive does."""
    try:
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read().strip() or "another process"
    except FileNotFoundError:
        pass
    return None


@contextmanager
def holding(path: Path) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _acquire(descriptor, path)
        _held.add(descriptor)
        job = f", SLURM job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}{job}\n".encode())
        yield
    finally:
        _held.discard(descriptor)
        os.close(descriptor)


def _acquire(descriptor: int, path: Path) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise RunHeldError(
                    f"{path.parent} is in use by {holder(path) or 'another process'}. "
                    "Wait for it or stop it; name=... starts a second run of the same settings."
                ) from None
            time.sleep(0.02)


def _release_in_forked_child() -> None:
    """A simulator's forked helper would otherwise keep the lock after the run had died."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_release_in_forked_child)
