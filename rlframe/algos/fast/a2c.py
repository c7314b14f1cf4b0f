"""Advantage Actor-Critic (Mnih et al., 2016): one step on each whole rollout."""

import numpy as np

from rlframe.algos.fast.on_policy import FastOnPolicy, standardised


class FastA2C(FastOnPolicy):
    def train(self) -> None:
        model = self.model
        self.begin_training()
        for batch in self.minibatches(None):
            samples = len(batch.actions)
            policy = self.passes_for(samples)
            entropy_loss = -policy.evaluate_actions(batch)
            advantages = standardised(batch.advantages) if model.normalize_advantage else batch.advantages
            policy_loss = -float(np.add.reduce(advantages * policy.log_probs)) / samples
            policy.log_prob_gradient[:] = -advantages / samples
            errors = policy.values - batch.returns
            value_loss = float(np.add.reduce(errors * errors)) / samples
            policy.value_gradient[:] = errors * (2 * model.vf_coef / samples)
            policy.step(batch)
        model._n_updates += 1
        self.record(entropy_loss=[entropy_loss], policy_loss=[policy_loss], value_loss=[value_loss])
        self.record_policy()
