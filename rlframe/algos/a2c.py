"""Advantage Actor-Critic (Mnih et al., 2016): one step on each whole rollout."""

from typing import Any

import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from torch.nn import functional as F

from rlframe.algos.on_policy import OnPolicy, standardized


class A2C(OnPolicy, sb3.A2C):
    takes_hybrid_actions = True

    def train_on_rollout(self) -> None:
        for batch in self.rollout_buffer.get(batch_size=None):
            self.call_compiled("_rollout_step", batch)
        self._n_updates += 1

    def _rollout_step(self, batch: RolloutBufferSamples) -> None:
        self.minimize(self._call_loss("loss", batch, record=False), self.policy.optimizer, self.max_grad_norm)

    def _example_update(self) -> tuple[Any, ...]:
        return "_rollout_step", self._example_batch(self.n_steps * self.n_envs)

    def loss(self, batch: RolloutBufferSamples) -> th.Tensor:
        values, log_prob, entropy = self.evaluate_batch(batch)
        advantages = standardized(batch.advantages) if self.normalize_advantage else batch.advantages
        policy_loss = -(advantages * log_prob).mean()
        value_loss = F.mse_loss(batch.returns, values)
        entropy_loss = -entropy.mean()

        self.record_train("policy_loss", policy_loss)
        self.record_train("value_loss", value_loss)
        self.record_train("entropy_loss", entropy_loss)
        return policy_loss + self.ent_coef * entropy_loss + self.vf_coef * value_loss
