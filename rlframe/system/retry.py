"""Trying an action again after an error that may pass, such as a network disk's or a busy scheduler's."""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def retry(action: Callable[[], T], is_temporary: Callable[[Exception], bool], pauses: Iterable[float]) -> T:
    """Waits for each of `pauses` in turn, in seconds, and raises the error that follows the last."""
    for pause in pauses:
        try:
            return action()
        except Exception as error:
            if not is_temporary(error):
                raise
        time.sleep(pause)
    return action()
