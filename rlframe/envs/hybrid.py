"""Hybrid actions: a Dict or a Tuple of Discrete, MultiDiscrete and Box actions, nested to any depth.

Between the model and the env's host, such an action is one row of floats, which SB3's buffers and the journal
can hold. A choice is its index, and a number lies in [-1, 1]. This module needs no torch.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlframe.errors import UsageError

# An attribute of the flat Box, holding the env's own space. It is pickled with the Box, into model.zip.
_HYBRID_SPACE = "hybrid_space"


class Part(NamedTuple):
    """One Discrete, MultiDiscrete or Box of a hybrid space."""

    path: tuple[str | int, ...]
    space: Any
    columns: slice
    """Its place in a flat row."""

    @property
    def choices(self) -> list[int]:
        """The number of choices in each column. It is empty for a Box."""
        if isinstance(self.space, spaces.Box):
            return []
        return np.ravel(self.space.n if isinstance(self.space, spaces.Discrete) else self.space.nvec).tolist()

    def env_actions(self, rows: np.ndarray) -> np.ndarray:
        """This part of a batch of flat rows, in the env's shape, units and dtype."""
        space = self.space
        values = rows[:, self.columns].reshape(len(rows), *space.shape).astype(np.float64)
        if self.choices:
            return (np.rint(values).astype(np.int64) + space.start).astype(space.dtype)
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        values = np.clip(low + (values + 1) / 2 * (high - low), low, high)
        return (values if space.dtype.kind == "f" else np.rint(values)).astype(space.dtype)


def is_hybrid(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def hybrid_space_of(space: spaces.Space) -> spaces.Space | None:
    """The hybrid space that `space` is or stands for, if any."""
    return space if is_hybrid(space) else getattr(space, _HYBRID_SPACE, None)


def hybrid_parts(hybrid: spaces.Space) -> list[Part]:
    parts, first = [], 0
    for path, space in _leaves(hybrid, ()):
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.Box):
            raise UsageError(
                f"The env's actions hold {space}. A Dict or Tuple of actions may hold only Discrete, "
                "MultiDiscrete and Box. Convert that part with a gymnasium.ActionWrapper in env.wrappers."
            )
        parts.append(Part(path, space, slice(first, first := first + math.prod(space.shape or ()))))
    if not first:
        raise UsageError(f"The env's actions are {hybrid}, which holds nothing. Give it an action.")
    return parts


def flat_space(hybrid: spaces.Space) -> spaces.Box:
    bounds = [
        pair
        for part in hybrid_parts(hybrid)
        for pair in [(0, n - 1) for n in part.choices] or [(-1, 1)] * math.prod(part.space.shape)
    ]
    low, high = np.array(bounds, np.float32).T
    flat = spaces.Box(low, high)
    setattr(flat, _HYBRID_SPACE, hybrid)
    return flat


class HybridActions:
    """Turns flat rows into the actions of a hybrid space."""

    def __init__(self, hybrid: spaces.Space) -> None:
        self._space, self.parts = hybrid, hybrid_parts(hybrid)

    def as_batch(self, rows: np.ndarray) -> Any:
        """One dict or tuple of arrays, as Gymnasium's vector envs take."""
        return _nested(self._space, (part.env_actions(rows) for part in self.parts))

    def as_list(self, rows: np.ndarray) -> list[Any]:
        """One action for each row."""
        batches = [(part.env_actions(rows), isinstance(part.space, spaces.Discrete)) for part in self.parts]
        return [  # a Box with no axes takes an array, and not a number
            _nested(self._space, (each[row] if is_number else each[row, ...] for each, is_number in batches))
            for row in range(len(rows))
        ]


def _leaves(space: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    if not is_hybrid(space):
        yield path, space
        return
    for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        yield from _leaves(inner, (*path, key))


def _nested(space: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nested(inner, leaves) for key, inner in space.items()}
    return tuple(_nested(inner, leaves) for inner in space) if is_hybrid(space) else next(leaves)


def leaves_of(action: Any, parts: list[Part]) -> list[Any]:
    """The value of each part in an action, or in a batch of actions."""
    leaves = []
    for part in parts:
        value = action
        for key in part.path:
            value = value[key]
        leaves.append(value)
    return leaves
