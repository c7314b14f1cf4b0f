"""How many transitions a buffer holds under each policy, and whether that fits in memory."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim

from rlframe.buffers.frames import FRAME_OVERHEAD, REFERENCE_BYTES, FrameCodec
from rlframe.config.schema import BUFFER_AMOUNT, BufferSettings
from rlframe.config.values import format_bytes
from rlframe.envs.spaces import parts_of
from rlframe.errors import UsageError
from rlframe.system.resources import free_memory

_REWARD_DONE_TIMEOUT_BYTES = 3 * 4
_HER_BYTES = 2 * 8 + 72  # an episode's start and length, and an empty info dict


@dataclass(frozen=True)
class BufferPlan:
    """The size that a replay buffer is going to have."""

    rows_per_env: int
    n_envs: int
    bytes_per_transition: int
    frame_bytes: int = 0
    """The further bytes that a transition's frames take at worst, when all are new and none compresses."""

    def with_frames(self, codecs: Collection[FrameCodec], copies: int) -> "BufferPlan":
        """This plan with compressed images. `copies` is how many observations a transition holds."""
        saved = sum(codec.count * (codec.frame_bytes - REFERENCE_BYTES) for codec in codecs)
        new = sum(codec.count * (codec.frame_bytes + FRAME_OVERHEAD) for codec in codecs)
        return replace(self, bytes_per_transition=self.bytes_per_transition - copies * saved, frame_bytes=new)

    @property
    def capacity(self) -> int:
        return self.rows_per_env * self.n_envs

    @property
    def nbytes(self) -> int:
        return self.capacity * self.bytes_per_transition


@dataclass(frozen=True)
class StartingPoint:
    """What a run began with. Checkpoints record it, since the sources may be gone by the time it resumes."""

    step: int = 0
    prefilled: int = 0
    """Transitions that no env step of this run, or of those that it continues, collected."""
    held: int = 0
    """Transitions in the buffer at the start."""
    room: int = 0
    """Transitions that buffer=fraction adds to its share of the steps."""


def transition_bytes(
    observation_space: spaces.Space,
    action_space: spaces.Space,
    *,
    stores_next: bool = True,
    her: bool = False,
) -> int:
    observation = sum(
        math.prod(part.shape or ()) * np.dtype(part.dtype).itemsize
        for part in parts_of(observation_space).values()
    )
    action_dtype = np.dtype(np.float32 if action_space.dtype == np.float64 else action_space.dtype)
    action = get_action_dim(action_space) * action_dtype.itemsize
    return observation * (1 + stores_next) + action + _REWARD_DONE_TIMEOUT_BYTES + her * _HER_BYTES


def plan_buffer(
    buffer: BufferSettings, n_envs: int, run_length: int, bytes_per_transition: int, room: int = 0
) -> BufferPlan:
    """`run_length` counts the transitions that the run will add, and `room` is `StartingPoint.room`."""
    amount = getattr(buffer, BUFFER_AMOUNT[buffer.policy])
    match buffer.policy:
        case "total":
            rows = amount // n_envs
        case "per_env":
            rows = amount
        case "fraction":
            rows = math.ceil(Fraction(str(amount)) * run_length / n_envs) + math.ceil(room / n_envs)
        case "memory":
            rows = amount // (bytes_per_transition * n_envs)
    if rows < 1:
        raise UsageError(
            f"buffer.limit={format_bytes(amount)} is less than one transition for each of {n_envs} envs, "
            f"which takes {format_bytes(bytes_per_transition * n_envs)}. Give it a unit, as in 8GB."
        )
    return BufferPlan(rows, n_envs, bytes_per_transition)


def refuse_if_too_large(plan: BufferPlan, buffer: BufferSettings) -> None:
    """NumPy allocates lazily, so without this check the run would be killed hours later."""
    free, limiter = free_memory()
    if plan.nbytes > free:
        fits = round_down(int(0.9 * free) // plan.bytes_per_transition)  # the rest is for training
        raise UsageError(
            f"buffer.{BUFFER_AMOUNT[buffer.policy]}: {plan.capacity:,} transitions need "
            f"{format_bytes(plan.nbytes)}, and {limiter} leaves {format_bytes(free)} of memory.\n"
            f"This would fit: buffer=total buffer.size={fits}"
        )


def round_down(number: int) -> int:
    """Rounds down to two significant digits, for a size in a message."""
    unit = 10 ** max(0, len(str(number)) - 2)
    return number // unit * unit
