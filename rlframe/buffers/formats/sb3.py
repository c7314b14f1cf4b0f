"""A table as a .pkl of one of SB3's own buffer classes, which stock `load_replay_buffer` takes."""

from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.save_util import save_to_pkl

from rlframe.buffers.packing import Packing, fill, pack
from rlframe.buffers.sizing import transition_bytes
from rlframe.buffers.table import Table
from rlframe.config.schema import Settings
from rlframe.system.resources import refuse_beyond_memory


def write_sb3_pickle(
    path: Path,
    table: Table,
    settings: Settings,
    env_spaces: tuple[spaces.Space, spaces.Space],
    n_envs: int,
    rows_per_env: int,
) -> Packing:
    assert settings.buffer is not None
    n_steps = settings.algo.n_steps or 1
    buffer_class: type[ReplayBuffer] = (
        DictReplayBuffer if isinstance(env_spaces[0], spaces.Dict) else ReplayBuffer
    )
    arguments: dict[str, Any] = {}
    if settings.buffer.her:
        buffer_class, arguments = HerReplayBuffer, settings.buffer.kwargs | {"env": None}
    elif n_steps > 1:
        buffer_class, arguments = NStepReplayBuffer, {"n_steps": n_steps, "gamma": settings.algo.gamma}
    refuse_beyond_memory(rows_per_env * n_envs * transition_bytes(*env_spaces))
    buffer = buffer_class(rows_per_env * n_envs, *env_spaces, device="cpu", n_envs=n_envs, **arguments)
    packing = pack(table.breaks, n_envs, rows_per_env, whole_episodes=bool(arguments))
    fill(buffer, table, packing)
    with path.open("wb") as file:
        save_to_pkl(file, buffer)
    return packing
