"""Quantile regression DQN (Dabney et al., 2018): DQN with a network that predicts quantiles."""

import numpy as np

from rlframe.algos.fast.dqn import FastDQN
from rlframe.algos.fast.mlp import Mlp
from rlframe.engine.compiler import Matrix, kernel
from rlframe.engine.ops import f32


class FastQRDQN(FastDQN):
    network_name = "quantile_net"

    def best_actions(self, network: Mlp) -> np.ndarray:
        return np.add.reduce(self._by_action(network.outputs))[:, : network.samples].argmax(0)

    def loss(self) -> float:
        batch, network, samples = self.batch, self.network, np.arange(self.batch.size)
        next_quantiles = self._by_action(self.target.outputs)[:, self.best_actions(self.target), samples]
        targets = np.ascontiguousarray(batch.rewards + batch.bootstrap * next_quantiles)
        actions = batch.current.actions[0, : batch.size].astype(np.intp)
        if actions.min() < 0:
            raise IndexError("The replay buffer holds an action that is not in the action space.")
        taken = np.s_[:, actions, samples]
        quantiles = np.ascontiguousarray(self._by_action(network.outputs)[taken])
        gradient = np.empty_like(quantiles)
        loss = quantile_huber_loss(quantiles, len(quantiles), targets, batch.size, 1 / targets.size, gradient)
        network.output_gradient[:] = 0
        self._by_action(network.output_gradient)[taken] = gradient
        return loss

    def _by_action(self, outputs: np.ndarray) -> np.ndarray:
        """As (quantiles, actions, samples)."""
        return outputs.reshape(self.model.n_quantiles, -1, outputs.shape[1])


@kernel
def quantile_huber_loss(
    quantiles: Matrix, per_network: int, targets: Matrix, samples: int, weight: float, gradient: Matrix
) -> float:
    """The quantile Huber loss with a threshold of 1, which TQC uses too. Also writes its gradient.

    The loss is `weight` times the sum over each pair of a quantile and a target.
    """
    losses = np.empty(samples, f32)
    total = 0.0
    for row in range(len(quantiles)):
        level = f32((row % per_network + 0.5) / per_network)
        for s in range(samples):
            gradient[row, s] = losses[s] = 0
        for target in range(len(targets)):
            for s in range(samples):
                error = targets[target, s] - quantiles[row, s]
                slope = f32(1) if error > f32(1) else f32(-1) if error < f32(-1) else error
                pull = slope * (f32(1) - level if error < f32(0) else level)
                losses[s] += pull * (error - f32(0.5) * slope)
                gradient[row, s] -= pull
        for s in range(samples):
            gradient[row, s] *= weight
            total += losses[s]
    return weight * total
