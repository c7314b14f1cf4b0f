"""Proximal Policy Optimization (Schulman et al., 2017)."""

from functools import partial
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from torch.nn import functional as F

from rlframe.algos.on_policy import Evaluated, OnPolicy, standardized
from rlframe.engine.context import unless


class ClippedObjective(OnPolicy):
    """PPO's update, which MaskablePPO and RecurrentPPO share: epochs of minibatches on a clipped loss."""

    batch_size: Any
    n_epochs: int
    clip_range: Any
    clip_range_vf: Any
    normalize_advantage: bool
    target_kl: float | None
    _fixed_clip_ranges: tuple[float, float | None] | None = None
    _log_ratios: list[th.Tensor] | None = None
    """During a minibatch's step, `loss` appends the log of new over old action probabilities."""

    def train_on_rollout(self) -> None:
        self._fixed_clip_ranges = clip_range, clip_range_vf = self._clip_ranges()
        try:
            self._train_epochs()
        finally:
            del self._fixed_clip_ranges
        self.logger.record("train/clip_range", clip_range)
        if clip_range_vf is not None:
            self.logger.record("train/clip_range_vf", clip_range_vf)

    def _train_epochs(self) -> None:
        for epoch in range(self.n_epochs):
            divergences = []
            for batch, is_repeat in self._minibatches(self.batch_size):
                step = self._run_update("_minibatch_step", (batch,), is_repeat)
                divergences.append(step["divergence"])
                if step["has_moved_too_far"]:
                    break
            self._n_updates += 1
            if step["has_moved_too_far"]:
                if self.verbose >= 1:
                    print(f"Stopped at epoch {epoch}: KL {divergences[-1]:.2f} passed target_kl")
                break
        # As in SB3, these are of the last epoch and of the last minibatch.
        self.logger.record("train/approx_kl", np.mean(divergences, dtype=np.float32))
        self.logger.record("train/loss", step["loss"])

    def _minibatch_step(self, batch: RolloutBufferSamples) -> dict[str, Any]:
        loss, divergence = self._loss_and_divergence(batch)
        minimize = partial(self.minimize, loss, self.policy.optimizer, self.max_grad_norm)
        has_moved_too_far: Any = False
        if self.target_kl is None:
            minimize()
        else:
            unless(has_moved_too_far := divergence > 1.5 * self.target_kl, minimize)
        return {"loss": loss.reshape(()), "divergence": divergence, "has_moved_too_far": has_moved_too_far}

    def _example_update(self) -> tuple[Any, ...]:
        return "_minibatch_step", self._example_batch(self.batch_size)

    def loss(self, batch: RolloutBufferSamples) -> th.Tensor:
        batch, (values, log_prob, entropy) = self._without_padding(batch, self.evaluate_batch(batch))
        clip_range, clip_range_vf = self._clip_ranges()
        advantages = batch.advantages
        if self.normalize_advantage and len(advantages) > 1:
            advantages = standardized(advantages)

        log_ratio = log_prob - batch.old_log_prob
        ratio = th.exp(log_ratio)
        policy_loss = -th.min(
            advantages * ratio, advantages * ratio.clamp(1 - clip_range, 1 + clip_range)
        ).mean()
        if clip_range_vf is not None:
            values = batch.old_values + (values - batch.old_values).clamp(-clip_range_vf, clip_range_vf)
        value_loss = self._squared_error(batch.returns, values)
        entropy_loss = -entropy.mean()

        if self._log_ratios is not None:
            self._log_ratios.append(log_ratio.detach())
        self.record_train("clip_fraction", ((ratio - 1).abs() > clip_range).float().mean())
        self.record_train("policy_gradient_loss", policy_loss)
        self.record_train("value_loss", value_loss)
        self.record_train("entropy_loss", entropy_loss)
        return policy_loss + self.ent_coef * entropy_loss + self.vf_coef * value_loss

    def _loss_and_divergence(self, batch: RolloutBufferSamples) -> tuple[th.Tensor, th.Tensor]:
        """Returns the loss, and the approximate KL divergence from the policy of the rollout."""
        log_ratios = self._log_ratios = []
        try:
            loss = self._call_loss("loss", batch, record=False)
        finally:
            del self._log_ratios
        if not log_ratios:  # a user's override of `loss` has not called super()
            with th.no_grad():
                batch, evaluated = self._without_padding(batch, self.evaluate_batch(batch))
                log_ratios.append(evaluated.log_prob - batch.old_log_prob)
        return loss, (th.exp(log_ratios[-1]) - 1 - log_ratios[-1]).mean()

    def _clip_ranges(self) -> tuple[float, float | None]:
        """The clip ranges of the policy and of the values. Their schedules are read once for each rollout."""
        if self._fixed_clip_ranges:
            return self._fixed_clip_ranges
        progress = self._current_progress_remaining
        return self.clip_range(progress), None if self.clip_range_vf is None else self.clip_range_vf(progress)

    def _without_padding(self, batch: Any, evaluated: Evaluated) -> tuple[Any, Evaluated]:
        """A hook for RecurrentPPO, whose batches hold padded sequences."""
        return batch, evaluated

    def _squared_error(self, returns: th.Tensor, values: th.Tensor) -> th.Tensor:
        return F.mse_loss(returns, values)


class PPO(ClippedObjective, sb3.PPO):
    """The clipped objective with SB3's usual policy and rollout buffer."""

    takes_hybrid_actions = True

    def train_on_rollout(self) -> None:
        if not self.is_critic_warming_up():
            return super().train_on_rollout()
        for _ in range(self.n_epochs):
            for batch, is_repeat in self._minibatches(self.batch_size):
                self._run_update("_critic_warmup_step", (batch,), is_repeat)
            self._n_updates += 1
        return None

    def _critic_warmup_step(self, batch: RolloutBufferSamples) -> None:
        """A features extractor that the actor shares gets no gradient."""
        policy: Any = self.policy
        features = policy.extract_features(batch.observations)
        features = features.detach() if policy.share_features_extractor else features[1]
        values = policy.value_net(policy.mlp_extractor.forward_critic(features))
        value_loss = F.mse_loss(batch.returns, values.flatten())
        self.record_train("value_loss", value_loss)
        self.minimize(self.vf_coef * value_loss, policy.optimizer, self.max_grad_norm)
