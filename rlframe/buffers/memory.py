"""How much memory is left for transitions."""

import psutil

from rlframe.config.values import format_bytes
from rlframe.errors import UsageError
from rlframe.runs.machine import usable_memory


def free_memory() -> tuple[int, str]:
    """The bytes left to this process and its workers, and what sets the limit."""
    limit, limiter = usable_memory()
    this = psutil.Process()
    return max(0, limit - sum(process.memory_info().rss for process in [this, *this.children()])), limiter


def refuse_beyond_memory(nbytes: int) -> None:
    free, limiter = free_memory()
    if nbytes > free:
        raise UsageError(
            f"it would unpack to {format_bytes(nbytes)}, and {limiter} leaves {format_bytes(free)} "
            "of memory. Use fewer transitions, or a machine with more memory."
        )
