"""Soft Actor-Critic (Haarnoja et al., 2018), in three layers that its relatives share.

`SAC` has the two losses. `TargetCritics` orders the steps of an update, for TQC too. `EntropyBonus` learns
the entropy coefficient, for TQC, CrossQ and FlashSAC too.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.utils import polyak_update
from torch.nn import functional as F

from rlframe.algos.off_policy import OffPolicy, min_over_critics
from rlframe.algos.replay import is_prioritized
from rlframe.algos.signatures import adds_arguments
from rlframe.algos.updates import stock_subclass
from rlframe.errors import UsageError


class EntropyBonus(OffPolicy):
    """An entropy bonus whose coefficient is either fixed or learned."""

    required_action_space = spaces.Box

    actor: Any
    critic: Any
    log_ent_coef: Any
    ent_coef_optimizer: Any
    ent_coef_tensor: th.Tensor
    target_entropy: Any
    _drawn: tuple[Any, th.Tensor, th.Tensor] | None = None
    """Inside `_drawing_actions_once`: the observations, the actions, and their log-probabilities."""

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Differs from `OffPolicy.train` only in the default batch size, which follows SB3's."""
        super().train(gradient_steps=gradient_steps, batch_size=batch_size)

    def current_ent_coef(self) -> th.Tensor:
        if self.ent_coef_optimizer is None:
            return self.ent_coef_tensor
        return th.exp(self.log_ent_coef.detach())

    def ent_coef_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        """Minimising this increases the coefficient while the policy's entropy is below `target_entropy`."""
        _, log_prob = self._actions_for(batch)
        return -(self.log_ent_coef * (log_prob + self.target_entropy).detach()).mean()

    def _update_ent_coef(self, batch: ReplayBufferSamples) -> None:
        if self.ent_coef_optimizer is not None:
            self.minimize(self._call_loss("ent_coef_loss", batch), self.ent_coef_optimizer)

    def _actions_for(self, batch: ReplayBufferSamples) -> tuple[th.Tensor, th.Tensor]:
        """The actor's actions for the batch's observations, and a column of their log-probabilities."""
        if self._drawn and self._drawn[0] is batch.observations:
            return self._drawn[1:]
        actions, log_prob = self._draw_actions(batch)
        return actions, log_prob.reshape(-1, 1)

    def _draw_actions(self, batch: ReplayBufferSamples) -> tuple[th.Tensor, th.Tensor]:
        return self.actor.action_log_prob(batch.observations)

    @contextmanager
    def _drawing_actions_once(self, batch: ReplayBufferSamples) -> Iterator[None]:
        """Samples actions for the batch now, and has `_actions_for` return those inside the block.

        The actor's loss and the coefficient's loss thus share one sample, drawn at the same point as in SB3.
        """
        self._drawn = (batch.observations, *self._actions_for(batch))
        try:
            yield
        finally:
            del self._drawn

    def _scheduled_optimizers(self) -> list[th.optim.Optimizer]:
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        return [optimizer for optimizer in optimizers if optimizer is not None]


class TargetCritics(EntropyBonus):
    """The update of SAC and TQC, whose critics learn from slowly moving target copies of themselves."""

    critic_target: Any
    target_update_interval: int
    batch_norm_stats: list[th.Tensor]
    batch_norm_stats_target: list[th.Tensor]
    policy_delay = 1
    """The critics' updates for each one of the actor and the entropy coefficient."""

    def __init__(self, *args: Any, policy_delay: int = 1, **kwargs: Any) -> None:
        if policy_delay != 1:  # a model without a delay saves the same attributes as SB3's
            if stock := stock_subclass(type(self)):
                raise UsageError(
                    f"algo.policy_delay is rlframe's own, and {stock.__name__} derives from SB3's class. "
                    "Derive it from the class of the same name in rlframe.algos."
                )
            self.policy_delay = policy_delay
        super().__init__(*args, **kwargs)

    def why_sb3_trains(self) -> str | None:
        reason = super().why_sb3_trains()
        if reason and self.policy_delay != 1 and not stock_subclass(type(self)):
            raise UsageError(
                f"algo.policy_delay would be ignored: {reason}, and SB3 has no such delay. "
                "Set algo.policy_delay=null, or make your change in an override of gradient_step."
            )
        return reason

    def gradient_step(self, batch: ReplayBufferSamples, step: int) -> None:
        """SB3 steps the entropy coefficient first but uses its old value, which equals stepping it last."""
        if self.use_sde:
            self.actor.reset_noise()
        self.record_train("ent_coef", self.current_ent_coef())
        updates_actor = self.policy_delay == 1 or self._n_updates % self.policy_delay == 0
        with self._drawing_actions_once(batch) if updates_actor else nullcontext():
            self.minimize(self._call_loss("critic_loss", batch), self.critic.optimizer)
            if updates_actor and not self.is_critic_warming_up():
                self.minimize(self._call_loss("actor_loss", batch), self.actor.optimizer)
                self._update_ent_coef(batch)
        if self.is_target_update_due(step):
            self.update_targets()

    def is_target_update_due(self, step: int) -> bool:
        """In a run, counts all updates so far.

        SB3 counts from 0 in each call of `train`, which would make the interval depend on `env.n`.
        """
        counts_all_updates = self.update_schedule and self.update_schedule.ratio
        return (self._n_updates - 1 if counts_all_updates else step) % self.target_update_interval == 0

    def update_targets(self) -> None:
        polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
        polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)


@adds_arguments
class SAC(TargetCritics, sb3.SAC):
    def critic_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        with th.no_grad():
            next_actions, next_log_prob = self.actor.action_log_prob(batch.next_observations)
            next_values = min_over_critics(self.critic_target(batch.next_observations, next_actions))
            next_values = next_values - self.current_ent_coef() * next_log_prob.reshape(-1, 1)
            targets = self.td_target(batch, next_values)
        values = self.critic(batch.observations, batch.actions)
        if is_prioritized(batch):
            errors = th.cat(values, dim=1) - targets
            return self.weighted_mean(batch, 0.5 * errors.square().sum(dim=1), errors)
        return 0.5 * sum(F.mse_loss(each, targets) for each in values)  # type: ignore[return-value]

    def actor_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        actions, log_prob = self._actions_for(batch)
        values = min_over_critics(self.critic(batch.observations, actions))
        return (self.current_ent_coef() * log_prob - values).mean()
