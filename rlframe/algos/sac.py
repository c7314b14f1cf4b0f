"""Soft Actor-Critic (Haarnoja et al., 2018)."""

from typing import Any

import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.utils import polyak_update
from torch.nn import functional as F

from rlframe.algos.entropy import EntropyBonus
from rlframe.algos.off_policy import lowest


class TargetCritics(EntropyBonus):
    """Critics that learn from slowly moving copies of themselves. TQC shares this update with SAC."""

    update_methods = (*EntropyBonus.update_methods, "update_targets")

    critic_target: Any
    target_update_interval: int
    batch_norm_stats: list[th.Tensor]
    batch_norm_stats_target: list[th.Tensor]

    def gradient_step(self, batch: ReplayBufferSamples, step: int) -> None:
        if self.use_sde:
            self.actor.reset_noise()
        self.record_train("ent_coef", self.current_ent_coef())
        with self._drawing_actions_once(batch):
            self.minimize(self._compute("critic_loss", batch), self.critic.optimizer)
            self.minimize(self._compute("actor_loss", batch), self.actor.optimizer)
            self._update_ent_coef(batch)
        if self.is_target_update_due(step):
            self.update_targets()

    def is_target_update_due(self, step: int) -> bool:
        """SB3 counts from 0 in each call of `train`, which would make the interval depend on `env.n`."""
        counts_all_updates = self.update_schedule and self.update_schedule.ratio
        return (self._n_updates - 1 if counts_all_updates else step) % self.target_update_interval == 0

    def update_targets(self) -> None:
        polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
        polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)


class SAC(TargetCritics, sb3.SAC):
    def critic_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        with th.no_grad():
            next_actions, next_log_prob = self.actor.action_log_prob(batch.next_observations)
            next_values = lowest(self.critic_target(batch.next_observations, next_actions))
            next_values = next_values - self.current_ent_coef() * next_log_prob.reshape(-1, 1)
            targets = self.td_target(batch, next_values)
        values = self.critic(batch.observations, batch.actions)
        return 0.5 * sum(F.mse_loss(each, targets) for each in values)  # type: ignore[return-value]

    def actor_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        actions, log_prob = self._actions_for(batch)
        values = lowest(self.critic(batch.observations, actions))
        return (self.current_ent_coef() * log_prob - values).mean()
