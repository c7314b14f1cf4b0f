"""Output that cannot end a run: stdout, stderr and train.log all survive a closed pipe or a full disk."""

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
    """Makes failed writes to stdout and stderr harmless, including the user's own prints."""
    before = {name: getattr(sys, name) for name in ("stdout", "stderr")}
    wrappers = {
        name: _SafeStream(stream)
        for name, stream in before.items()
        if type(stream) is not _SafeStream and stream
    }
    for name, wrapper in wrappers.items():
        setattr(sys, name, wrapper)
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            wrapper.discard_if_unwritable()
            if getattr(sys, name) is wrapper:
                setattr(sys, name, before[name])


class _SafeStream:
    """Wraps a text stream, and swallows its write errors."""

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

    def discard_if_unwritable(self) -> None:
        """Redirects a broken stream to /dev/null. Otherwise Python's last flush sets exit code 120."""
        try:
            self._stream.flush()
        except OSError:
            with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Copies everything that rlframe logs to `path`, with secrets concealed."""
    handler = _LogFile(path, encoding="utf-8", delay=True)
    handler.setFormatter(ConcealingFormatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("rlframe")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    # Opens the file now. If the folder is deleted and created again, the path will belong to another run.
    logger.debug("Process %d starts.", os.getpid())
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()


class _LogFile(logging.FileHandler):
    """Ignores write errors. A failing disk is reported by the next write that the run depends on."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        pass
