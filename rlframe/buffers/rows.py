"""A replay buffer as rows: the one interface through which it is saved, measured, filled and exported.

A buffer's row arrays are shaped (rows, env.n, ...), and `add` writes one row of each, at `pos`. They are
NumPy arrays or FrameArrays. A user's class names its own in `row_attributes`.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from rlframe.buffers.frames import FRAME_OVERHEAD, FrameArray, FrameCodec
from rlframe.envs.spaces import OBSERVATIONS, as_columns, parts_of
from rlframe.envs.vec_wrappers import vec_wrappers
from rlframe.errors import UsageError

# A subclass may keep more than these do, or rewrite old rows, as prioritised replay does.
STOCK_CLASSES = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, HerReplayBuffer)
SMALLEST_FRAME = 256  # bytes; below that, the references to a frame may take more than they save

_STOCK_ATTRIBUTES = (
    *OBSERVATIONS,
    "actions",
    "rewards",
    "dones",
    "timeouts",
    "ep_start",
    "next_action_masks",
)
_MOST_CHANNELS = 32
_SAMPLED_CELLS = 512
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # sampling at its multiples never aligns with an episode length

Codecs = Mapping[str | None, FrameCodec]
"""The codecs by the key of a Dict observation. Any other observation has the key None."""


def has_rows(buffer_class: type) -> bool:
    """Whether the class is known to add one row at a time, so that it can be saved incrementally."""
    return buffer_class in STOCK_CLASSES or hasattr(buffer_class, "row_attributes")


def row_attributes(buffer: Any) -> list[str]:
    own = getattr(type(buffer), "row_attributes", ())
    return [*_STOCK_ATTRIBUTES, *([own] if isinstance(own, str) else own)]


def row_arrays(buffer: Any) -> dict[str, Any]:
    """The buffer's row arrays, by name. The parts of a Dict observation are named observations/<key>."""
    arrays: dict[str, Any] = {}
    for name in row_attributes(buffer):
        if (value := getattr(buffer, name, None)) is not None:
            arrays |= as_columns(name, value)
    return arrays


def check_row_attributes(buffer: ReplayBuffer) -> None:
    """Refuses a user's buffer whose `row_attributes` are not numeric arrays shaped (rows, env.n, ...)."""
    cells = buffer.buffer_size, buffer.n_envs
    for attribute in row_attributes(buffer) if hasattr(type(buffer), "row_attributes") else ():
        value = getattr(buffer, attribute, None)
        if value is None and attribute in _STOCK_ATTRIBUTES:
            continue
        for name, array in as_columns(attribute, value).items():
            is_numeric = isinstance(array, np.ndarray | FrameArray) and array.dtype.kind in "biuf"
            if not is_numeric or array.shape[:2] != cells:
                raise UsageError(
                    f"{type(buffer).__name__} has row_attributes, so its {name} must be a NumPy array of "
                    f"numbers, shaped (buffer_size, n_envs, ...), here {cells}. What row_attributes "
                    "leaves out is saved whole."
                )


def codecs_in(buffer: Any) -> dict[str | None, FrameCodec]:
    observations = getattr(buffer, "observations", None)
    parts = observations if isinstance(observations, dict) else {None: observations}
    return {key: part.codec for key, part in parts.items() if isinstance(part, FrameArray)}


def bytes_in_use(buffer: ReplayBuffer) -> int:
    """The memory that the filled rows take. Compressed frames are estimated from a deterministic sample."""
    size, arrays = buffer.size(), row_arrays(buffer).values()
    images = [array.frames for array in arrays if isinstance(array, FrameArray)]
    plain = [array for array in arrays if isinstance(array, np.ndarray)]
    row_bytes: float = sum(array[:1].nbytes for array in [*plain, *images])
    if images and size > 1:
        turns = np.arange(max(4, _SAMPLED_CELLS // buffer.n_envs)) * _GOLDEN_RATIO % 1
        rows = (buffer.pos - 1 - (turns * (size - 1)).astype(int)) % buffer.buffer_size

        def frames_at(row: int) -> set[bytes]:
            return {frame for frames in images for frame in frames[row].flat}

        new = [frame for row in rows for frame in frames_at(row) - frames_at(row - 1)]
        row_bytes += (sum(map(len, new)) + FRAME_OVERHEAD * len(new)) / len(rows)
    return round(size * row_bytes)


def codecs_for(env: VecEnv, smallest_frame: int) -> dict[str | None, FrameCodec]:
    """A codec for each part of the observations that is a uint8 image, even if VecNormalize scales it."""
    stored = parts_of(env.observation_space)
    raw = parts_of((env.venv if isinstance(env, VecNormalize) else env).observation_space)
    stacker = next((each for each in vec_wrappers(env) if isinstance(each, VecFrameStack)), None)
    codecs = {}
    for key, space in stored.items():
        if isinstance(space, spaces.Box) and raw[key].dtype == np.uint8 and len(space.shape) > 1:
            count, axis = _stacking(space.shape, stacker, key)
            if math.prod(space.shape) // count >= smallest_frame:
                codecs[key] = FrameCodec(space.shape, np.dtype(space.dtype), count, axis)
    return codecs


def _stacking(shape: tuple[int, ...], stacker: VecFrameStack | None, key: str | None) -> tuple[int, int]:
    """How many frames an image has, and along which axis. A wrong guess only costs memory."""
    if stacker and (stacked := parts_of(stacker.observation_space).get(key)) is not None:
        stacking = stacker.stacked_obs.sub_stacked_observations[key] if key else stacker.stacked_obs
        axis = 0 if stacking.channels_first or stacked.shape != shape else len(shape) - 1
        if shape[axis] % stacking.n_stack == 0:
            return stacking.n_stack, axis
    # The env may stack frames itself. If these are colours, taking them apart does little harm.
    has_channels = len(shape) > 2 and shape[0] <= _MOST_CHANNELS and math.prod(shape[1:]) >= SMALLEST_FRAME
    return shape[0] if has_channels else 1, 0


@contextmanager
def storing_frames(codecs: Codecs, is_wanted: Callable[[type], bool]) -> Iterator[None]:
    """Gives FrameArrays to the first replay buffer built in the block, if `is_wanted` accepts its class.

    They cannot be swapped in afterwards, since SB3's constructor would first allocate the plain arrays, which
    may not fit in memory.
    """
    constructors = {cls: vars(cls)["__init__"] for cls in (ReplayBuffer, DictReplayBuffer) if codecs}

    def restore() -> None:
        for cls, constructor in constructors.items():
            cls.__init__ = constructor  # type: ignore[method-assign]

    def with_frames(constructor: Callable[..., None]) -> Callable[..., None]:
        def construct(
            buffer: Any, buffer_size: int, observation_space: Any, *args: Any, **kwargs: Any
        ) -> None:
            restore()
            if not is_wanted(type(buffer)):
                return constructor(buffer, buffer_size, observation_space, *args, **kwargs)
            empty_space = copy.deepcopy(observation_space)
            own = {
                key: replace(codecs[key])
                for key, part in parts_of(empty_space).items()
                if key in codecs and (part.shape, part.dtype) == (codecs[key].shape, codecs[key].dtype)
            }
            for key in own:
                parts_of(empty_space)[key].dtype = np.dtype([])  # arrays of an empty dtype take no memory
            constructor(buffer, buffer_size, empty_space, *args, **kwargs)
            buffer.observation_space = observation_space
            for name in vars(buffer).keys() & OBSERVATIONS:
                for key, codec in own.items():
                    owner, place = (vars(buffer), name) if key is None else (vars(buffer)[name], key)
                    owner[place] = FrameArray.zeros((buffer.buffer_size, buffer.n_envs), codec)
            return None

        return construct

    for cls, constructor in constructors.items():
        cls.__init__ = with_frames(constructor)  # type: ignore[method-assign]
    try:
        yield
    finally:
        restore()
