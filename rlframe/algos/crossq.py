"""CrossQ (Bhatt et al., 2024): SAC with batch normalisation in place of target networks."""

import sb3_contrib
import torch as th
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch.nn import functional as F

from rlframe.algos.off_policy import min_over_critics
from rlframe.algos.replay import is_prioritized
from rlframe.algos.sac import EntropyBonus


class CrossQ(EntropyBonus, sb3_contrib.CrossQ):
    """Each network's batch statistics are updated only in the forward pass that trains that network."""

    def gradient_step(self, batch: ReplayBufferSamples, step: int) -> None:
        if self.use_sde:
            self.actor.reset_noise()
        self.record_train("ent_coef", self.current_ent_coef())
        self.actor.set_bn_training_mode(False)
        self.critic.set_bn_training_mode(True)
        self.minimize(self._call_loss("critic_loss", batch), self.critic.optimizer)
        self.critic.set_bn_training_mode(False)
        if self._n_updates % self.policy_delay == 0:
            self.actor.set_bn_training_mode(True)
            with self._drawing_actions_once(batch):
                self.actor.set_bn_training_mode(False)
                self.minimize(self._call_loss("actor_loss", batch), self.actor.optimizer)
                self._update_ent_coef(batch)

    def critic_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        with th.no_grad():
            next_actions, next_log_prob = self.actor.action_log_prob(batch.next_observations)
        # Current and next observations share one pass, so that the same batch statistics normalise both.
        observations = th.cat([batch.observations, batch.next_observations])
        both = th.cat(self.critic(observations, th.cat([batch.actions, next_actions])), dim=1)
        values, next_values = both.chunk(2)
        with th.no_grad():
            next_values = next_values.min(dim=1, keepdim=True).values
            next_values = next_values - self.current_ent_coef() * next_log_prob.reshape(-1, 1)
            targets = self.td_target(batch, next_values)
        if is_prioritized(batch):
            errors = values - targets
            return self.weighted_mean(batch, 0.5 * errors.square().sum(dim=1), errors)
        return 0.5 * sum(F.mse_loss(each, targets) for each in values.T[..., None])  # type: ignore[return-value]

    def actor_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        actions, log_prob = self._actions_for(batch)
        values = min_over_critics(self.critic(batch.observations, actions))
        return (self.current_ent_coef() * log_prob - values).mean()
