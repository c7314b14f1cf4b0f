"""Standard output and error that cannot end a run: a pipe's reader may leave, and a disk may fill."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from rlframe.config.secrets import ConcealingFormatter


@contextmanager
def ignoring_output_errors() -> Iterator[None]:
    """For the user's own prints too. train.log has rlframe's messages either way."""
    before = {name: getattr(sys, name) for name in ("stdout", "stderr")}
    guards = {
        name: _Guard(stream) for name, stream in before.items() if type(stream) is not _Guard and stream
    }
    for name, guard in guards.items():
        setattr(sys, name, guard)
    try:
        yield
    finally:
        for name, guard in guards.items():
            guard.give_up_if_stuck()
            if getattr(sys, name) is guard:
                setattr(sys, name, before[name])


class _Guard:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            try:
                self._stream.write(text)
            except UnicodeEncodeError:
                self._stream.write(text.encode("ascii", "backslashreplace").decode())
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def give_up_if_stuck(self) -> None:
        """Python would fail to flush it at exit, and turn the exit code into 120."""
        try:
            self._stream.flush()
        except OSError:
            with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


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
