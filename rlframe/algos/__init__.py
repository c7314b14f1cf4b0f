"""SB3's algorithms as subclasses whose losses you can override. Importing this package imports torch."""

from rlframe.algos.a2c import A2C
from rlframe.algos.ars import ARS
from rlframe.algos.bc import BC
from rlframe.algos.crossq import CrossQ
from rlframe.algos.ddpg import DDPG
from rlframe.algos.dqn import DQN
from rlframe.algos.flashsac import FlashSAC
from rlframe.algos.maskable_ppo import MaskablePPO
from rlframe.algos.off_policy import OffPolicy
from rlframe.algos.on_policy import OnPolicy
from rlframe.algos.ppo import PPO
from rlframe.algos.qrdqn import QRDQN
from rlframe.algos.rainbow import Rainbow
from rlframe.algos.recurrent_ppo import RecurrentPPO
from rlframe.algos.sac import SAC
from rlframe.algos.td3 import TD3
from rlframe.algos.tqc import TQC
from rlframe.algos.trpo import TRPO

__all__ = [
    "A2C",
    "ARS",
    "BC",
    "DDPG",
    "DQN",
    "PPO",
    "QRDQN",
    "SAC",
    "TD3",
    "TQC",
    "TRPO",
    "CrossQ",
    "FlashSAC",
    "MaskablePPO",
    "OffPolicy",
    "OnPolicy",
    "Rainbow",
    "RecurrentPPO",
]
