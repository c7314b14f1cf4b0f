"""A stand-in for a file lock, on file systems that have none, such as Lustre mounted with `noflock`.

Each contender writes a lease file of its own beside the lock file, and then looks for others. Of two that
do so at once, at least one sees the other and withdraws. A holder on this machine is alive if its process
is. A holder on another machine shows that it is alive by touching its lease.
"""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from rlframe.runs import store

RENEWAL_SECONDS = 3.0
EXPIRY_SECONDS = 60.0


class Lease(NamedTuple):
    file: Path
    holder: str
    renewed_at: float
    is_local: bool


@contextmanager
def offered(lock_file: Path, holder: str) -> Iterator[Path]:
    """Writes a lease and keeps it renewed. It confers the lock only if `live_leases` then finds no other."""
    name = f"{lock_file.name}.{secrets.token_hex(8)}.lease"
    process = {"machine": _machine(), "pid": os.getpid(), "started": psutil.Process().create_time()}
    folder = os.open(lock_file.parent, os.O_RDONLY)  # the holder may rename the folder
    is_released = threading.Event()

    def renew() -> None:
        while not is_released.wait(RENEWAL_SECONDS):
            with suppress(OSError):
                os.utime(name, dir_fd=folder)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        store.write_json(lock_file.with_name(name), process | {"holder": holder}, suffix=".draft")
        yield lock_file.with_name(name)
    finally:
        is_released.set()
        renewer.join()
        with suppress(OSError):
            os.unlink(name, dir_fd=folder)
        os.close(folder)


def live_leases(lock_file: Path) -> list[Lease]:
    return [lease for file in _files(lock_file) if (lease := _read_if_live(file))]


def remove_dead(lock_file: Path) -> None:
    for file in _files(lock_file):
        if _read_if_live(file) is None:
            file.unlink(missing_ok=True)


def _files(lock_file: Path) -> list[Path]:
    return store.entries(lock_file.parent, f"{lock_file.name}.*.lease")


def _read_if_live(file: Path) -> Lease | None:
    with suppress(FileNotFoundError, ValueError), file.open() as opened:  # opening refreshes NFS's cache
        facts, renewed_at = json.load(opened), os.fstat(opened.fileno()).st_mtime
        is_local = facts["machine"] == _machine()
        if is_local:
            is_alive = _is_running(facts["pid"], facts["started"])
        else:
            is_alive = time.time() - renewed_at < EXPIRY_SECONDS
        return Lease(file, facts["holder"], renewed_at, is_local) if is_alive else None
    return None


def _is_running(pid: int, started: float) -> bool:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)  # its number may have been given to a later process
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - started) < 2
    return False


def _machine() -> str:
    """Containers may share a host name and still number their processes apart."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}"
