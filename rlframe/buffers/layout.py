"""The arrays of an SB3 replay buffer. Each is shaped (rows, env.n, ...), and a column is one env."""

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

# A subclass may keep more than these do, or rewrite old rows, as prioritised replay does.
STOCK_CLASSES = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, HerReplayBuffer)

_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts", "ep_start")


def row_arrays(buffer: ReplayBuffer) -> dict[str, np.ndarray]:
    """Those that `add` writes one row of. A Dict observation's are named observations/<key>."""
    arrays: dict[str, np.ndarray] = {}
    for name in _ARRAYS:
        value = getattr(buffer, name, None)
        if isinstance(value, dict):
            arrays |= {f"{name}/{key}": part for key, part in value.items()}
        elif value is not None:
            arrays[name] = value
    return arrays
