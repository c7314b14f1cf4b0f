"""The ways a run ends early that need a message rather than a traceback."""

import difflib
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class RlframeError(Exception):
    """The message names the cause and the fix."""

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
        """The folder of the run that it stopped, if one had begun."""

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
    """Starts the message of a UsageError from inside with the key or the file that it is about."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{subject}: {error}") from None
