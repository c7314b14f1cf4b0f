"""Scaling rewards so that discounted returns have a variance of at most 1, and stay within a bound."""

import math

import numpy as np
import torch as th
from torch import nn


class RewardScale(nn.Module):
    """A module, so that it is saved and loaded with the critics, whose values are in its units.

    It stays on the CPU on any device, since it changes at every step.
    """

    statistics: th.Tensor
    """The count, mean and variance of all the returns so far, and the largest absolute one."""
    divisor: th.Tensor

    def __init__(self, max_return: float) -> None:
        super().__init__()
        self.max_return = max_return
        self.register_buffer("statistics", th.zeros(4, dtype=th.float64))
        self.register_buffer("divisor", th.ones(()))

    def forward(self, rewards: th.Tensor) -> th.Tensor:
        return rewards / self.divisor

    def update(self, returns: np.ndarray) -> None:
        count, mean, variance, largest = self.statistics.tolist()
        share, shift = len(returns) / (count + len(returns)), returns.mean() - mean
        variance += share * (returns.var() - variance) + share * (1 - share) * shift**2
        largest = max(largest, np.abs(returns).max())
        self.statistics.numpy()[:] = count + len(returns), mean + share * shift, variance, largest
        self.divisor.fill_(max(math.sqrt(variance + 1e-8), largest / self.max_return))
