"""Random numbers from torch's generator, drawn just as SB3 draws them, and gSDE's noise.

In generalised state-dependent exploration (Raffin et al., 2021), the noise on an action is the actor's last
hidden layer times random weights, each with a learned standard deviation.
"""

import math
from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

from rlframe.algos.fast.mlp import Layer, Mlp, matrix
from rlframe.engine.ops import zeros
from rlframe.engine.plans import Plan

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Noise:
    def __init__(self, *shape: int) -> None:
        self.values = np.zeros(shape, np.float32)
        self._tensor = th.from_numpy(self.values)

    def normal(self) -> np.ndarray:
        self._tensor.normal_()
        return self.values

    def exponential(self) -> np.ndarray:
        self._tensor.exponential_()
        return self.values


def offsets(distribution: StateDependentNoiseDistribution, actor: Mlp) -> np.ndarray:
    """As (envs, actions), from the weights that SB3's `reset_noise` drew for collecting."""
    weights = distribution.exploration_matrices
    if actor.samples == 1 or actor.samples != len(weights):
        weights = distribution.exploration_mat
    return np.add.reduce(actor.latent[:, : actor.samples].T[:, :, None] * weights.numpy(force=True), 1)


class StateDependentNoise:
    """The variances of gSDE's noise and, with `draws`, the noise itself. Each is a linear layer."""

    def __init__(
        self,
        distribution: StateDependentNoiseDistribution,
        log_std: np.ndarray,
        log_std_gradient: np.ndarray,
        actor: Mlp,
        plan: Callable[..., Plan],
        draws: bool = False,
    ) -> None:
        self._distribution, self._actor, self._draws = distribution, actor, draws
        self._log_std, self._log_std_gradient = log_std.T, log_std_gradient.T
        size, width = len(actor.outputs), len(actor.latent)
        self._squares, self._squares_gradient = matrix(width, actor.samples), matrix(width, actor.samples)
        self.variances = Mlp([Layer(zeros(size, width), zeros(size, width))], self._squares, actor.samples)
        self.offsets = Mlp([Layer(zeros(size, width), zeros(size, width))], actor.latent, actor.samples)
        self._noise, self._unused_noise = Noise(width, size), Noise(width, size)
        forward, backward = self.variances.forward(), self.variances.weight_gradients()
        if draws:
            forward += self.offsets.forward()
            backward += self.offsets.weight_gradients() + self.offsets.backward(actor.latent_gradient)
            backward += self.variances.backward(self._squares_gradient)
        self._forward, self._backward = plan(forward), plan(backward)

    def refresh(self) -> None:
        """Call after each change of `log_std`."""
        self._std = self._slope = np.exp(self._log_std)
        if self._distribution.use_expln:
            is_positive = self._log_std > 0
            shifted = self._log_std * is_positive + self._distribution.epsilon
            self._std = np.where(is_positive, np.log1p(shifted) + 1, self._std)
            self._slope = np.where(is_positive, 1 / (1 + shifted), self._slope)
        self.variances.layers[0].weight[:] = self._std * self._std
        if self._draws:
            self.offsets.layers[0].weight[:] = self._std * self._noise.normal().T
            self._unused_noise.normal()  # SB3 also draws a batch of one

    def forward(self) -> None:
        np.square(self._actor.latent, out=self._squares)
        self._forward.run()
        self.variances.outputs += self._distribution.epsilon

    def backward(self) -> None:
        """To `log_std` and, if it draws, to the actor's hidden layer."""
        self._backward.run()
        gradient = 2 * self._std * self.variances.layers[0].weight_gradient
        if self._draws:
            gradient += self._noise.values.T * self.offsets.layers[0].weight_gradient
            self._squares_gradient *= self._actor.latent
            self._squares_gradient *= 2
            self._actor.latent_gradient += self._squares_gradient
        else:
            self._actor.latent_gradient[:] = 0
        gradient *= self._slope
        self._log_std_gradient[:] = gradient if self._distribution.full_std else gradient.sum(0)
