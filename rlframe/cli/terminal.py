"""The terminal: messages, errors, the progress bar, and argument types that several verbs share."""

import argparse
import logging
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rlframe.config.secrets import conceal
from rlframe.errors import Interrupted, RlframeError, users_traceback
from rlframe.runs.store import is_storage_error
from rlframe.system.output import ignoring_output_errors

if TYPE_CHECKING:
    from rlframe.runs.status import Status


class _Printer(logging.Handler):
    """Looks up stdout and stderr for each message, since the progress bar replaces them while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        message = conceal(record.getMessage())
        if record.levelno >= logging.WARNING:
            print(f"Warning: {message}", file=sys.stderr, flush=True)
        else:
            print(message, flush=True)


@contextmanager
def printing_messages() -> Iterator[logging.Handler]:
    """Prints rlframe's log messages inside the block. Nested blocks share one handler."""
    logger = logging.getLogger("rlframe")
    outer = [handler for handler in logger.handlers if isinstance(handler, _Printer)]
    if outer:
        yield outer[0]
        return
    printer, propagated = _Printer(logging.INFO), logger.propagate
    logger.setLevel(logging.DEBUG)
    logger.addHandler(printer)
    logger.propagate = False
    try:
        yield printer
    finally:
        logger.removeHandler(printer)
        logger.propagate = propagated


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Exits with a message for the errors that need no traceback."""
    try:
        with printing_messages():
            yield
        if sys.stdout:
            sys.stdout.flush()
    except RlframeError as error:
        with ignoring_output_errors():
            print(conceal(f"Error: {error}"), file=sys.stderr)
        sys.exit(error.exit_code)
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except OSError as error:
        if is_storage_error(error):
            print(conceal(f"Error: {error}. Nothing was lost; try again."), file=sys.stderr)
            sys.exit(RlframeError.exit_code)
        if isinstance(error, BrokenPipeError) and _stdout_has_no_reader():  # as in `status | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
            sys.exit(128 + signal.SIGPIPE)
        _exit_with_traceback(error)
        raise
    except Exception as error:
        _exit_with_traceback(error)
        raise


def _exit_with_traceback(error: Exception) -> None:
    """Prints a traceback of the user's code only, without secrets. Returns if Python's own will do."""
    whole = "".join(traceback.format_exception(error))
    users = None if os.environ.get("HYDRA_FULL_ERROR") else users_traceback(error)
    if users or conceal(whole) != whole:
        with ignoring_output_errors():
            print(conceal(users or whole), end="", file=sys.stderr)
        sys.exit(1)


def _stdout_has_no_reader() -> bool:
    """Tells a closed stdout from a broken pipe in the user's simulator, which keeps its traceback."""
    poller = select.poll()
    poller.register(1, select.POLLERR)
    return bool(poller.poll(0))


@contextmanager
def showing_progress() -> Iterator[Callable[["Status"], None]]:
    """Yields a function that updates a progress bar. Without a terminal, the log's lines show progress."""
    with ignoring_output_errors(), printing_messages() as printer:
        if not (sys.stdout and sys.stdout.isatty()):
            yield lambda status: None
            return
        from rich import progress

        bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.description}", markup=False),
            "ETA",
            progress.TimeRemainingColumn(),
            transient=True,
            auto_refresh=False,
        )

        def show(status: "Status") -> None:
            if not bar.tasks:
                bar.start()
                bar.add_task("", total=status.total_timesteps, completed=status.step)
            bar.update(
                bar.task_ids[0], completed=status.step, description=status.progress_line(), refresh=True
            )

        def is_not_progress(record: logging.LogRecord) -> bool:
            return not hasattr(record, "is_progress")

        bar.console.soft_wrap = True  # a wrapped path cannot be copied
        printer.addFilter(is_not_progress)
        try:
            yield show
        finally:
            printer.removeFilter(is_not_progress)
            bar.stop()


def count(text: str, most: int = 10**15) -> int:
    """An argparse type for a positive whole number. It accepts 1e5 and 100_000, as overrides do."""
    with suppress(ValueError):
        if (number := float(text)).is_integer() and 1 <= number <= most:
            return int(number)
    raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {most:,}, not {text}")


def user_path(text: str) -> Path:
    """An argparse type for a path. It expands the ~ in --out=~/results, which a shell leaves alone."""
    return Path(text).expanduser()
