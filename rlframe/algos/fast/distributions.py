"""PPO's action distributions over (features, samples) arrays, with their gradients."""

import numpy as np
import torch as th

from rlframe.algos.fast.engine import HALF_LOG_TWO_PI, mean, one_hot, require_numbers, standard_normal
from rlframe.algos.fast.kernels import Array


class Categorical:
    def __init__(self, logits: Array) -> None:
        require_numbers(logits)
        shifted = logits - logits.max(axis=0)
        self._log_probs = shifted - np.log(np.exp(shifted).sum(axis=0))
        self._probs = np.exp(self._log_probs)

    def sample(self) -> Array:
        return th.multinomial(th.from_numpy(self._probs.T.copy()), 1, replacement=True).numpy().T

    def log_prob(self, actions: Array) -> Array:
        self._taken = one_hot(actions, len(self._probs))
        return (self._log_probs * self._taken).sum(axis=0)

    def mean_entropy(self) -> float:
        self._entropies = -(self._probs * self._log_probs).sum(axis=0)
        return mean(self._entropies)

    def backward(self, log_prob_gradient: Array, entropy_gradient: float) -> Array:
        """The gradient of the logits, given those of the latest `log_prob` and `mean_entropy`."""
        gradient = (self._taken - self._probs) * log_prob_gradient
        if entropy_gradient:
            scale = entropy_gradient / len(self._entropies)
            gradient -= scale * self._probs * (self._log_probs + self._entropies)
        return gradient


class Gaussian:
    def __init__(self, centre: Array, log_std: Array, log_std_gradient: Array) -> None:
        require_numbers(centre)
        self._centre, self._log_std_gradient = centre, log_std_gradient
        self._std = np.exp(log_std)[:, None]
        self._log_normaliser = float(log_std.sum()) + len(log_std) * HALF_LOG_TWO_PI

    def sample(self) -> Array:
        return self._centre + self._std * standard_normal(self._centre)

    def log_prob(self, actions: Array) -> Array:
        self._scores = (actions - self._centre) / self._std
        return -0.5 * (self._scores * self._scores).sum(axis=0) - self._log_normaliser

    def mean_entropy(self) -> float:
        return self._log_normaliser + 0.5 * len(self._std)

    def backward(self, log_prob_gradient: Array, entropy_gradient: float) -> Array:
        """The gradient of the centre, given those of the latest `log_prob` and of `mean_entropy`.

        Also overwrites the gradient of the log standard deviation, which is a parameter.
        """
        weighted = self._scores * log_prob_gradient
        self._log_std_gradient[:] = (weighted * self._scores - log_prob_gradient).sum(
            axis=1
        ) + entropy_gradient
        return weighted / self._std
