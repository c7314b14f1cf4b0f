"""The seeds of the envs, and the global random generators that some envs draw from."""

import ctypes
import random
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

_TWISTER_BYTES = 625 * 4  # the words of a Mersenne Twister, and its position among them


class Stream(IntEnum):
    """What a set of envs is for. Each purpose gets unrelated seeds."""

    TRAIN = 0
    EVAL = 1
    HELD_OUT = 2
    """For scoring a chosen model on start states that had no part in choosing it."""
    RESTART = 3
    """For envs that could not be restored."""


def first_seed(seed: int, stream: Stream, step: int = 0) -> int:
    """The seed of a stream's first env. Env i gets this plus i.

    The run's seed is hashed, because with SB3's `seed + i` the runs with seeds 1 and 2 would share all envs
    but one.
    """
    # 31 bits leave room for i: envs hand their seed to np.random.seed, which takes 32.
    return int(np.random.SeedSequence(seed, spawn_key=(stream, step)).generate_state(1)[0] >> 1)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := _torch():
        torch.default_generator.manual_seed(seed)


def global_states() -> tuple[Any, ...]:
    """The states of Python's, NumPy's and torch's CPU generators, in a form that compares with ==."""
    name, keys, *rest = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes() if (torch := _torch()) else None
    return random.getstate(), (name, np.asarray(keys).tobytes(), *rest), torch_state


def set_global_states(states: tuple[Any, ...]) -> None:
    python, (name, keys, position, has_gauss, gauss), torch_state = states
    random.setstate(python)
    np.random.set_state((name, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))
    if torch_state and (torch := _torch()):
        torch.set_rng_state(torch.frombuffer(bytearray(torch_state), dtype=torch.uint8))


def _torch() -> Any:
    """The torch module if it is imported already, or None. A worker has it only if the env uses it."""
    return sys.modules.get("torch")


@contextmanager
def preserving_globals() -> Iterator[None]:
    """Puts the global generators back as they were before the block."""
    states = global_states()
    try:
        yield
    finally:
        set_global_states(states)


class GeneratorWatch:
    """Records the states of the global generators that a call to an in-process env draws from.

    The learner draws from the same generators between calls, so a replay has to set them before each call.
    This class reads their memory directly, since asking Python and NumPy for their states takes longer than a
    cheap env's step. The generators are numbered 0 for Python, 1 for NumPy and 2 for torch.
    """

    def __init__(self, with_torch: bool) -> None:
        self._python: Any = random.random.__self__  # type: ignore[attr-defined]
        self._twister = np.random.get_bit_generator()  # type: ignore[attr-defined]
        self._torch = _torch().default_generator if with_torch and _torch() else None
        is_twister = isinstance(self._twister, np.random.MT19937)
        self._python_words = _memory(id(self._python) + object.__basicsize__, _TWISTER_BYTES)
        self._numpy_words = _memory(self._twister.ctypes.state_address, _TWISTER_BYTES * is_twister)
        self._numpy_spare = _memory(id(np.random.random.__self__) + _offset_of_spare_normal(), 16)  # type: ignore[attr-defined]
        self._left: list[Any] = [None] * 3
        self.has_seen_draws = False

    def read(self) -> tuple[Any, ...]:
        return (
            (self._python_words.raw, self._python.gauss_next),
            (self._numpy_words.raw, self._numpy_spare.raw),
            self._torch and self._torch.get_state().numpy().tobytes(),
        )

    def needed(self, before: tuple[Any, ...]) -> dict[int, Any] | None:
        """The states that a replay must set before the call that has just ended. `before` is from `read`.

        A generator is left out if the call did not use it, or if nothing else has moved it since the envs
        last did.
        """
        after = self.read()
        if after == before:
            return None
        self.has_seen_draws = True
        drawn = [index for index in range(3) if after[index] != before[index]]
        states = {index: before[index] for index in drawn if before[index] != self._left[index]}
        for index in drawn:
            self._left[index] = after[index]
        return states or None

    def forget(self) -> None:
        """Makes the next calls record their states in full, so that a replay can start from here."""
        self._left = [None] * 3

    def put(self, states: dict[int, Any]) -> None:
        """Sets the states that `needed` returned."""
        if 0 in states:
            self._python_words.raw, self._python.gauss_next = states[0]
        if 1 in states:
            self._numpy_words.raw, self._numpy_spare.raw = states[1]
        if 2 in states:
            _torch().set_rng_state(_torch().frombuffer(bytearray(states[2]), dtype=_torch().uint8))


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


@cache
def _offset_of_spare_normal() -> int:
    """Where a RandomState caches the second of each pair of normal numbers, after an 8-byte flag."""
    probe, spare = np.random.RandomState(), 1234.5678
    probe.set_state((*probe.get_state()[:3], 1, spare))  # type: ignore[arg-type,index]
    return ctypes.string_at(id(probe), type(probe).__basicsize__).index(struct.pack("d", spare)) - 8
