"""Keeping Python's garbage collector away from the many objects that importing torch makes."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_is_own_process = False


def note_own_process() -> None:
    """Says that rlframe's command line has started this process, rather than a user's script or notebook."""
    global _is_own_process
    _is_own_process = True


@contextmanager
def importing_torch() -> Iterator[None]:
    """Turns the collector off during the block, since it would scan the new objects again and again.

    In rlframe's own process they then stay hidden from it, which saves more scans in training and at exit.
    A user's process may hold objects of its own, which must remain collectable.
    """
    is_worth_it = gc.isenabled() and not gc.get_freeze_count() and "torch" not in sys.modules
    if is_worth_it:
        gc.disable()
    try:
        yield
    finally:
        if is_worth_it:
            gc.freeze()
            if not _is_own_process:
                gc.unfreeze()  # this moves the new objects to the oldest generation
            gc.enable()
