"""train.log, which gets all that rlframe logs while a run trains."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlframe.config.secrets import ConcealingFormatter


class _LogFile(logging.FileHandler):
    """A disk that fails is reported once, by whatever the run cannot do without."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        pass


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    handler = _LogFile(path, encoding="utf-8", delay=True)
    handler.setFormatter(ConcealingFormatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("rlframe")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    # This opens the file. Later the path may belong to another run, if the folder is deleted and made anew.
    logger.debug("Process %d starts.", os.getpid())
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()
