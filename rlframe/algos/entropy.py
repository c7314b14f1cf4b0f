"""An entropy bonus whose coefficient may be learned, as in SAC, TQC and CrossQ."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from rlframe.algos.off_policy import OffPolicy


class EntropyBonus(OffPolicy):
    required_action_space = spaces.Box
    update_methods: ClassVar[tuple[str, ...]] = (
        "critic_loss",
        "actor_loss",
        "ent_coef_loss",
        "current_ent_coef",
        "td_target",
        "_actions_for",
    )

    actor: Any
    critic: Any
    log_ent_coef: Any
    ent_coef_optimizer: Any
    ent_coef_tensor: th.Tensor
    target_entropy: Any
    _drawn: tuple[Any, th.Tensor, th.Tensor] | None = None

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """SB3's default batch size is smaller for these algorithms."""
        super().train(gradient_steps=gradient_steps, batch_size=batch_size)

    def current_ent_coef(self) -> th.Tensor:
        if self.ent_coef_optimizer is None:
            return self.ent_coef_tensor
        return th.exp(self.log_ent_coef.detach())

    def ent_coef_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        """Raises the coefficient while the policy's entropy is below `target_entropy`."""
        _, log_prob = self._actions_for(batch)
        return -(self.log_ent_coef * (log_prob + self.target_entropy).detach()).mean()

    def _update_ent_coef(self, batch: ReplayBufferSamples) -> None:
        if self.ent_coef_optimizer is not None:
            self.minimize(self._compute("ent_coef_loss", batch), self.ent_coef_optimizer)

    def _actions_for(self, batch: ReplayBufferSamples) -> tuple[th.Tensor, th.Tensor]:
        """The actor's actions for the batch's observations, and a column of their log-probabilities."""
        if self._drawn and self._drawn[0] is batch.observations:
            return self._drawn[1:]
        actions, log_prob = self.actor.action_log_prob(batch.observations)
        return actions, log_prob.reshape(-1, 1)

    @contextmanager
    def _drawing_actions_once(self, batch: ReplayBufferSamples) -> Iterator[None]:
        """Draws them now, and gives the same ones to each loss meanwhile. SB3 draws in this order too."""
        self._drawn = (batch.observations, *self._actions_for(batch))
        try:
            yield
        finally:
            del self._drawn

    def _scheduled_optimizers(self) -> list[th.optim.Optimizer]:
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        return [optimizer for optimizer in optimizers if optimizer is not None]
