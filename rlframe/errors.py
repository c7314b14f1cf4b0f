"""The errors that end in a message instead of a traceback, and helpers to word, retry and trace errors."""

import difflib
import signal
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

WORKER_NOTE = "In the env worker:\n"
_FRAMEWORK_PACKAGES = (
    "hydra",
    "omegaconf",
    "stable_baselines3",
    "sb3_contrib",
    "gymnasium",
    "torch",
    "numpy",
    "hydra_plugins",
)


T = TypeVar("T")


class RlframeError(Exception):
    """The base of rlframe's errors. Each message names the cause and the fix."""

    exit_code = 1


class UsageError(RlframeError):
    """The settings or the input cannot work."""

    exit_code = 2


class RunError(RlframeError):
    """A run with valid settings cannot go on."""


class Interrupted(BaseException):
    """A signal stopped the run. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signal = signal.Signals(signum)
        self.exit_code = 128 + signum
        self.run: Path | None = None
        """The folder of the interrupted run, if one had begun."""

    def __str__(self) -> str:
        return f"interrupted by {self.signal.name}"


def unwritable_output_dir(error: OSError) -> UsageError:
    return UsageError(
        f"output_dir: cannot write to {error.filename}: {error.strerror}. Choose another output_dir."
    )


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no choice is close."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[close[0]]}?" if close else ""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Prefixes any UsageError raised in the block with `subject`, such as a key or a file."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{subject}: {error}") from None


def retry(action: Callable[[], T], is_temporary: Callable[[Exception], bool], pauses: Iterable[float]) -> T:
    """Calls `action` again after each temporary error, waiting for each of `pauses` (seconds) in turn."""
    for pause in pauses:
        try:
            return action()
        except Exception as error:
            if not is_temporary(error):
                raise
        time.sleep(pause)
    return action()


def users_traceback(error: BaseException) -> str | None:
    """The traceback from the user's first frame on, without rlframe's frames. None if no frame is theirs."""
    for note in getattr(error, "__notes__", ()):
        if note.startswith(WORKER_NOTE):
            return f"{note}\n"
    report: traceback.TracebackException | None = traceback.TracebackException.from_exception(error)
    outermost, has_users_code = report, False
    while report:
        frames = [frame for frame in report.stack if not _is_in(frame, Path(__file__).parent)]
        first = next(
            (index for index, frame in enumerate(frames) if not _is_in_a_library(frame)), len(frames)
        )
        has_users_code |= first < len(frames)
        report.stack[:] = frames[first:]
        report = report.__cause__ or report.__context__
    return "".join(outermost.format()) if outermost and has_users_code else None


def _is_in_a_library(frame: traceback.FrameSummary) -> bool:
    _, is_installed, inside = frame.filename.rpartition("-packages/")
    if is_installed:
        return inside.partition("/")[0] in _FRAMEWORK_PACKAGES
    return frame.filename.startswith("<frozen") or _is_in(frame, Path(sysconfig.get_path("stdlib")))


def _is_in(frame: traceback.FrameSummary, folder: Path) -> bool:
    return Path(frame.filename).is_relative_to(folder)
