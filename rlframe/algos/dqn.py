"""Deep Q-learning (Mnih et al., 2015)."""

import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch.nn import functional as F

from rlframe.algos.q_learning import QLearning


class DQN(QLearning, sb3.DQN):
    network_name = "q_net"

    def loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        with th.no_grad():
            next_values = self.q_net_target(batch.next_observations).max(dim=1, keepdim=True).values
            targets = self.td_target(batch, next_values)
        values = self.q_net(batch.observations).gather(1, batch.actions.long())
        return F.smooth_l1_loss(values, targets)
