"""Quantile regression DQN (Dabney et al., 2018): DQN with a network that predicts quantiles."""

from typing import Any

import sb3_contrib
import torch as th
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from rlframe.algos.dqn import QLearning
from rlframe.algos.replay import is_prioritized


class QRDQN(QLearning, sb3_contrib.QRDQN):
    """The network's outputs have the shape (batch, quantiles, actions)."""

    _network_attribute = "quantile_net"

    def loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        with th.no_grad():
            next_quantiles = self.quantile_net_target(batch.next_observations)
            best_actions = self.legal_values(batch, next_quantiles.mean(dim=1)).argmax(dim=1, keepdim=True)
            targets = self.td_target(batch, _quantiles_of_actions(next_quantiles, best_actions))
        quantiles = _quantiles_of_actions(self.quantile_net(batch.observations), batch.actions.long())
        if is_prioritized(batch):
            return self.weighted_mean(batch, quantile_losses(quantiles, targets).sum(dim=1))
        return quantile_huber_loss(quantiles, targets, sum_over_quantiles=True)

    def _action_values(self, observations: Any, deterministic: bool) -> th.Tensor:
        return self.quantile_net(observations).mean(dim=1)


def quantile_losses(quantiles: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """The terms that `quantile_huber_loss` averages: one for each quantile, against all its targets."""
    count = quantiles.shape[-1]
    levels = (th.arange(count, device=quantiles.device, dtype=th.float32) + 0.5) / count
    errors = targets.unsqueeze(-2) - quantiles.unsqueeze(-1)
    huber = th.where(errors.abs() > 1, errors.abs() - 0.5, 0.5 * errors.square())
    return ((levels[:, None] - (errors.detach() < 0).float()).abs() * huber).mean(dim=-1)


def _quantiles_of_actions(quantiles: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """Selects each transition's quantiles for its action. `actions` has the shape (batch, 1)."""
    return quantiles.gather(2, actions[..., None].expand(-1, quantiles.shape[1], 1)).squeeze(2)
