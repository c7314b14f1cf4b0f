"""A small number for each of the jobs that run at once on one machine, by which they share its GPUs."""

import fcntl
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hydra.core.utils import env_override

SLOT = "RLFRAME_SLOT"

log = logging.getLogger(__name__)


@contextmanager
def holding_a_slot() -> Iterator[None]:
    """The lowest that no job of this user has, in any sweep. The kernel frees that of a killed job."""
    with ExitStack() as stack:
        try:
            slot, descriptor = _take_lowest()
        except OSError as error:
            log.warning(f"This job has no {SLOT}, so it may share a GPU while another is idle: {error}")
        else:
            stack.callback(os.close, descriptor)
            stack.enter_context(env_override({SLOT: str(slot)}))
        yield


def _take_lowest() -> tuple[int, int]:
    # The temporary directory may be one that several machines share.
    folder = Path(tempfile.gettempdir()) / f"rlframe-slots-{os.getuid()}-{os.uname().nodename}"
    folder.mkdir(mode=0o700, exist_ok=True)
    slot = 0
    while True:
        descriptor = os.open(folder / str(slot), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which an env's helper does not inherit
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            slot += 1
        else:
            return slot, descriptor
