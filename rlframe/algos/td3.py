"""Twin Delayed DDPG (Fujimoto et al., 2018)."""

import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.utils import polyak_update
from torch.nn import functional as F

from rlframe.algos.off_policy import OffPolicy, min_over_critics
from rlframe.algos.replay import is_prioritized


class TD3(OffPolicy, sb3.TD3):
    required_action_space = spaces.Box
    samples_actions = False

    def gradient_step(self, batch: ReplayBufferSamples, step: int) -> None:
        self.minimize(self._call_loss("critic_loss", batch), self.critic.optimizer)
        if self._n_updates % self.policy_delay == 0:
            if not self.is_critic_warming_up():
                self.minimize(self._call_loss("actor_loss", batch), self.actor.optimizer)
            self.update_targets()

    def critic_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        with th.no_grad():
            noise = th.empty_like(batch.actions).normal_(0, self.target_policy_noise)
            noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
            next_actions = (self.actor_target(batch.next_observations) + noise).clamp(-1, 1)
            next_values = min_over_critics(self.critic_target(batch.next_observations, next_actions))
            targets = self.td_target(batch, next_values)
        values = self.critic(batch.observations, batch.actions)
        if is_prioritized(batch):
            errors = th.cat(values, dim=1) - targets
            return self.weighted_mean(batch, errors.square().sum(dim=1), errors)
        return sum(F.mse_loss(each, targets) for each in values)  # type: ignore[return-value]

    def actor_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        return -self.critic.q1_forward(batch.observations, self.actor(batch.observations)).mean()

    def update_targets(self) -> None:
        polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
        polyak_update(self.actor.parameters(), self.actor_target.parameters(), self.tau)
        polyak_update(self.critic_batch_norm_stats, self.critic_batch_norm_stats_target, 1.0)
        polyak_update(self.actor_batch_norm_stats, self.actor_batch_norm_stats_target, 1.0)

    def _scheduled_optimizers(self) -> list[th.optim.Optimizer]:
        return [self.actor.optimizer, self.critic.optimizer]
