"""The quantile Huber loss of QR-DQN and TQC (Dabney et al., 2018), with a threshold of 1."""

import numpy as np

from rlframe.engine.compiler import Matrix, kernel
from rlframe.engine.ops import f32


@kernel
def quantile_huber_loss(
    quantiles: Matrix, per_network: int, targets: Matrix, samples: int, weight: float, gradient: Matrix
) -> float:
    """`weight` times the sum over each pair of a quantile and a target, with its gradient."""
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
