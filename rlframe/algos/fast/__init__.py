"""`engine=fast`: SB3's updates with an explicit backward pass, on SB3's own weights and optimiser state."""

from stable_baselines3 import DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm

from rlframe.algos.fast.coverage import why_not_fast
from rlframe.algos.fast.dqn import DqnEngine
from rlframe.algos.fast.engine import Engine
from rlframe.algos.fast.ppo import PpoEngine
from rlframe.algos.fast.sac import SacEngine
from rlframe.algos.fast.td3 import Td3Engine

__all__ = ["accelerate", "why_not_fast"]

_ENGINES: dict[type, type[Engine]] = {
    SAC: SacEngine,
    TD3: Td3Engine,
    DDPG: Td3Engine,
    DQN: DqnEngine,
    PPO: PpoEngine,
}


def accelerate(model: BaseAlgorithm) -> None:
    """Shadow the model's update and action selection with instance attributes; add nothing else to it."""
    reason = why_not_fast(model)
    if reason is not None:
        raise ValueError(f"The fast engine cannot run this model: {reason}")
    engine = _ENGINES[type(model)](model)
    for name in engine.shadows:
        setattr(model, name, getattr(engine, name))
