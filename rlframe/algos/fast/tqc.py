"""Truncated Quantile Critics (Kuznetsov et al., 2020): SAC with critics that predict quantiles."""

import numpy as np

from rlframe.algos.fast.qrdqn import quantile_huber_loss
from rlframe.algos.fast.sac import FastSAC


class FastTQC(FastSAC):
    def critic_loss(self, ent_coef: float) -> float:
        model, batch, critics = self.model, self.batch, self.critics
        kept = len(critics.values) - model.top_quantiles_to_drop_per_net * model.critic.n_critics
        by_sample = critics.values[:, : batch.size].T.copy()
        by_sample.sort()
        lowest = by_sample[:, :kept].T.copy()
        targets = batch.rewards + batch.bootstrap * (lowest - np.float32(ent_coef) * self.actor.log_probs)
        critics.evaluate()
        weight = 1 / (len(critics.values) * targets.size)
        return quantile_huber_loss(
            critics.values, model.critic.n_quantiles, targets, batch.size, weight, critics.gradient
        )

    def value_loss(self) -> float:
        values = self.critics.values[:, : self.batch.size]
        self.critics.gradient[:, : self.batch.size] = -1 / values.size
        return -float(values.mean())
