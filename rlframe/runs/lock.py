"""One writer for each run. The kernel holds the lock, so it ends with its process.

It is two locks on one file. GPFS keeps `flock` to one node and shares `fcntl` locks across the cluster, while
the first release takes only `flock`.
"""

import errno
import fcntl
import logging
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlframe.errors import RunError
from rlframe.runs import store

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 0.5  # `holder` takes the lock for an instant to test it
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_held: set[int] = set()
_names: dict[Path, str] = {}
_has_warned = False


class RunHeldError(RunError):
    """Another live process has the run."""


@store.patient
def holder(path: Path) -> str | None:
    """Who has the lock, if anyone alive does."""
    with suppress(FileNotFoundError), path.open() as file:
        try:
            _lock(file.fileno(), exclusive=False)
        except BlockingIOError:
            return file.read().strip() or "another process"
    return None


@contextmanager
def holding(path: Path) -> Iterator[None]:
    descriptor = _acquire(path)
    _held.add(descriptor)
    try:
        yield
    finally:
        _held.discard(descriptor)
        _names.pop(path, None)
        with suppress(OSError):  # it is closed all the same
            os.close(descriptor)


def check_still_held(path: Path) -> None:
    """A lock on a deleted file excludes no one, so another command may have made the folder anew."""
    with suppress(OSError):  # a folder that is simply gone fails at the next write
        if (name := path.read_text(errors="replace").strip()) and name != _names.get(path, name):
            raise RunHeldError(
                f"{path.parent} has been taken over by {name}, so this process stops. "
                "The folder or its lock was deleted while the run was training, or the disk has no locks."
            )


@store.patient
def _acquire(path: Path) -> int:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if not _lock(descriptor, exclusive=True):
                _warn_of_no_locks(path)
            job = f", SLURM job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
            _names[path] = f"process {os.getpid()} on {socket.gethostname()}{job}"
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"{_names[path]}\n".encode())
            return descriptor
        except OSError as error:
            os.close(descriptor)  # which gives up one lock if the other was refused
            if not isinstance(error, BlockingIOError):
                raise
        if time.monotonic() > deadline:
            raise RunHeldError(
                f"{path.parent} is in use by {holder(path) or 'another process'}. "
                "Wait for it or stop it; name=... starts a second run of the same settings."
            )
        time.sleep(0.02)


def _lock(descriptor: int, exclusive: bool) -> bool:
    """Returns whether the file system supports either lock. Raises BlockingIOError if one is taken."""
    ways: list[Callable[[], object]] = [
        lambda: fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    ]
    if hasattr(fcntl, "F_OFD_SETLK"):  # Linux's, which unlike plain fcntl locks belongs to the open file
        whole_file = struct.pack(
            "hhqqi4x", fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0
        )
        ways.append(lambda: fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole_file))
    is_supported = False
    for take in ways:
        try:
            take()
            is_supported = True
        except PermissionError:  # which POSIX allows for a lock that is taken
            raise BlockingIOError from None
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    return is_supported


def _warn_of_no_locks(path: Path) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        log.warning(
            f"The file system of {path.parent} has no locks, so nothing stops two commands from writing to "
            "one run, and `status` shows a running one as interrupted. On Lustre, ask for the flock option."
        )


def _release_in_forked_child() -> None:
    """A simulator's forked helper would otherwise keep the lock after the run had died."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_release_in_forked_child)
