"""Seeds for env streams, and the global generators that some envs draw from."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np


class Stream(IntEnum):
    TRAIN = 0
    EVAL = 1
    HELD_OUT = 2
    """For scoring a chosen model on start states that had no part in choosing it."""
    RESTART = 3
    """For envs that could not be restored."""


def first_seed(seed: int, stream: Stream, step: int = 0) -> int:
    """Env i of the stream takes this plus i. With SB3's `seed + i`, seeds 1 and 2 share all envs but one."""
    # 31 bits leave room for i: envs hand their seed to np.random.seed, which takes 32.
    return int(np.random.SeedSequence(seed, spawn_key=(stream, step)).generate_state(1)[0] >> 1)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := _torch():
        torch.default_generator.manual_seed(seed)


def global_states() -> tuple[Any, ...]:
    """Python's, NumPy's and torch's for the CPU, in a form that compares with ==."""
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
    """A worker has it only if the env has imported it."""
    return sys.modules.get("torch")


@contextmanager
def preserving_globals() -> Iterator[None]:
    states = global_states()
    try:
        yield
    finally:
        set_global_states(states)
