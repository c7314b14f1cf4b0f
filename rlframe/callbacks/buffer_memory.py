"""Stopping a run cleanly before its buffer of compressed frames outgrows memory.

How well frames compress is known only once they have been collected, so the size cannot be checked in
advance.
"""

import logging
import math
import shlex
from typing import Any

import psutil

from rlframe.buffers.rows import bytes_in_use
from rlframe.buffers.sizing import round_down
from rlframe.checkpoint.run import Run
from rlframe.config.values import format_bytes
from rlframe.errors import RunError
from rlframe.system.resources import free_memory

log = logging.getLogger(__name__)

_FIRST_ESTIMATE_AT = 1_000  # transitions
_BYTES_BETWEEN_CHECKS = 32 << 20  # of raw frames, which is the most that the buffer can grow by
_RESERVE = 256 << 20  # for the last checkpoint, and whatever else the run allocates meanwhile


class OutOfMemoryError(RunError):
    """Raised at a boundary, so that the run saves a checkpoint before it ends."""


class BufferMemory:
    """Extrapolates the buffer's size, warns if it will not fit, and stops the run when memory is low."""

    def __init__(self, run: Run) -> None:
        assert run.built.buffer is not None
        self._run, self._plan = run, run.built.buffer
        self._checked_at = run.model.num_timesteps
        self._interval = _BYTES_BETWEEN_CHECKS // self._plan.frame_bytes
        self._estimate_at: float = self._checked_at + min(_FIRST_ESTIMATE_AT, self._steps_left() // 2)
        self._has_warned = False
        self._used_when_memory_sufficed = bytes_in_use(self._buffer)

    def at_boundary(self, step: int, is_last: bool) -> None:
        held = self._buffer.size() * self._plan.n_envs
        if step < min(self._estimate_at, self._checked_at + self._interval) or is_last or not held:
            return
        used, (free, limiter) = bytes_in_use(self._buffer), _free_memory()
        at_end = min(self._plan.capacity, held + self._steps_left())
        expected, reserve = used * at_end // held, _RESERVE + used * (step - self._checked_at) // held
        outlook = f"{at_end:,} transitions will take about {format_bytes(expected)}"
        room = max(free - reserve, free // 2)
        fits = max(self._plan.n_envs, round_down(int(0.9 * (used + room)) * held // used))
        shortage = f"{limiter} leaves {format_bytes(free)} of memory"
        if step >= self._estimate_at:
            self._estimate_at = math.inf
            log.info(f"The buffer's frames take {format_bytes(used // held)} a transition, so {outlook}.")
        if expected - used > room and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The buffer is on course to outgrow memory: {outlook}, and {shortage}. The run will stop "
                f"before that. Give it more memory, or set buffer=total buffer.size={fits}."
            )
        if free >= reserve:
            self._used_when_memory_sufficed = used
        elif expected - self._used_when_memory_sufficed > free / 2:  # even a full buffer may grow
            raise OutOfMemoryError(
                f"Stopped at step {step:,}, since the buffer has grown to {format_bytes(used)} and "
                f"{shortage}.\n{self._how_to_continue(fits)}"
            )
        self._checked_at = step

    @property
    def _buffer(self) -> Any:
        return vars(self._run.model)["replay_buffer"]

    def _steps_left(self) -> int:
        return max(0, self._run.settings.total_timesteps - self._run.model.num_timesteps)

    def _how_to_continue(self, fits: int) -> str:
        smaller = f"buffer=total buffer.size={fits}"
        if not self._run.settings.callbacks.checkpoint:
            return f"Give it more memory, or add {smaller}"
        return (
            "It has a checkpoint from that step. Repeat the command with more memory, or add "
            f"{smaller} continue_from={shlex.quote(str(self._run.folder))}"
        )


def _free_memory() -> tuple[int, str]:
    """The free bytes, and what limits them. Other programs count too, such as the other jobs of a sweep."""
    return min(free_memory(), (psutil.virtual_memory().available, "this machine"))
