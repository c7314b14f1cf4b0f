"""Truncated Quantile Critics (Kuznetsov et al., 2020): SAC with critics that predict quantiles."""

import sb3_contrib
import torch as th
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from rlframe.algos.qrdqn import quantile_losses
from rlframe.algos.replay import is_prioritized
from rlframe.algos.sac import TargetCritics
from rlframe.algos.signatures import adds_arguments


@adds_arguments
class TQC(TargetCritics, sb3_contrib.TQC):
    """The critic's outputs have the shape (batch, critics, quantiles)."""

    def critic_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        with th.no_grad():
            next_actions, next_log_prob = self.actor.action_log_prob(batch.next_observations)
            pooled = self.critic_target(batch.next_observations, next_actions).flatten(1)
            n_kept = self.critic.quantiles_total - self.top_quantiles_to_drop_per_net * self.critic.n_critics
            next_quantiles = pooled.sort().values[:, :n_kept]
            next_quantiles = next_quantiles - self.current_ent_coef() * next_log_prob.reshape(-1, 1)
            targets = self.td_target(batch, next_quantiles).unsqueeze(1)
        quantiles = self.critic(batch.observations, batch.actions)
        if is_prioritized(batch):
            return self.weighted_mean(batch, quantile_losses(quantiles, targets))
        return quantile_huber_loss(quantiles, targets, sum_over_quantiles=False)

    def actor_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        actions, log_prob = self._actions_for(batch)
        values = self.critic(batch.observations, actions).mean(dim=2).mean(dim=1, keepdim=True)
        return (self.current_ent_coef() * log_prob - values).mean()
