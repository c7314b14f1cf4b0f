"""The action distributions of on-policy actors, with their gradients. Actions are (samples, size)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from rlframe.algos.fast.mlp import Mlp, matrix, require_number
from rlframe.algos.fast.noise import HALF_LOG_TWO_PI, Noise, StateDependentNoise, offsets
from rlframe.engine.compiler import Integers, Matrix, Vector, kernel
from rlframe.engine.plans import Plan


class Distribution(ABC):
    """Over the outputs of the actor's latest pass."""

    def __init__(self, actor: Mlp) -> None:
        self.actor, self.log_probs = actor, np.zeros(actor.samples, np.float32)

    @abstractmethod
    def sample(self) -> np.ndarray:
        """Also fills `log_probs`."""

    @abstractmethod
    def score(self, actions: Matrix) -> float:
        """Fills `log_probs`, and returns the mean entropy."""

    @abstractmethod
    def backward(self, actions: Matrix, log_prob_gradient: Vector, entropy_gradient: float) -> None:
        """From the gradients of the latest `score` to those of the actor's outputs and of `log_std`."""


class Categorical(Distribution):
    """One for each of `sizes`, with their logits below one another."""

    def __init__(self, actor: Mlp, sizes: list[int]) -> None:
        super().__init__(actor)
        self.bounds = np.cumsum([0, *sizes], dtype=np.int64)
        self.logs, self.probs = matrix(sum(sizes), actor.samples), matrix(sum(sizes), actor.samples)
        self._noises = [Noise(actor.samples, size) for size in sizes]

    def sample(self) -> np.ndarray:
        self._normalise()
        actions = np.empty((self.actor.samples, len(self._noises)), np.float32)
        for part, noise in enumerate(self._noises):
            _draw_choices(self.probs, self.bounds[part], noise.exponential(), part, actions)
        _choice_log_probs(self.logs, self.bounds, actions, self.log_probs)
        return actions.astype(np.int64)

    def score(self, actions: Matrix) -> float:
        entropy = self._normalise()
        _choice_log_probs(self.logs, self.bounds, actions, self.log_probs)
        return entropy

    def backward(self, actions: Matrix, log_prob_gradient: Vector, entropy_gradient: float) -> None:
        _softmax_backward(
            self.logs,
            self.probs,
            self.bounds,
            actions,
            log_prob_gradient,
            entropy_gradient,
            self.actor.output_gradient,
        )

    def _normalise(self) -> float:
        entropy = _softmax(self.actor.outputs, self.bounds, self.actor.samples, self.logs, self.probs)
        require_number(entropy)
        return entropy


@kernel
def _softmax(logits: Matrix, bounds: Integers, samples: int, logs: Matrix, probs: Matrix) -> float:
    entropy = 0.0
    for part in range(len(bounds) - 1):
        first, end = bounds[part], bounds[part + 1]
        for s in range(samples):
            largest, total = logits[first, s], np.float32(0)
            for row in range(first, end):
                largest = np.maximum(largest, logits[row, s])
            for row in range(first, end):
                probs[row, s] = math.exp(logits[row, s] - largest)
                total += probs[row, s]
            log_total = math.log(total)
            for row in range(first, end):
                logs[row, s] = max(logits[row, s] - largest - log_total, np.float32(-3e38))  # 0 log 0 is 0
                probs[row, s] /= total
                entropy -= probs[row, s] * logs[row, s]
    return entropy / samples


@kernel
def _draw_choices(probs: Matrix, first: int, noise: Matrix, part: int, actions: Matrix) -> None:
    """As torch does, takes the choice whose probability divided by exponential noise is highest."""
    for s in range(len(noise)):
        chosen = 0
        for choice in range(noise.shape[1]):
            if probs[first + choice, s] / noise[s, choice] > probs[first + chosen, s] / noise[s, chosen]:
                chosen = choice
        actions[s, part] = chosen


@kernel
def _choice_log_probs(logs: Matrix, bounds: Integers, actions: Matrix, out: Vector) -> None:
    for s in range(len(out)):
        out[s] = 0
        for part in range(len(bounds) - 1):
            row = bounds[part] + int(actions[s, part])
            if not bounds[part] <= row < bounds[part + 1]:
                raise ValueError("The rollout buffer holds an action that is not in the action space.")
            out[s] += logs[row, s]


@kernel
def _softmax_backward(
    logs: Matrix, probs: Matrix, bounds: Integers, actions: Matrix,
    log_prob_gradient: Vector, entropy_gradient: float, out: Matrix,
) -> None:  # fmt: skip
    samples = len(log_prob_gradient)
    for part in range(len(bounds) - 1):
        first, end = bounds[part], bounds[part + 1]
        for s in range(samples):
            entropy = 0.0
            for row in range(first, end):
                entropy -= probs[row, s] * logs[row, s]
            for row in range(first, end):
                gradient = log_prob_gradient[s] * ((row == first + actions[s, part]) - probs[row, s])
                gradient -= entropy_gradient / samples * probs[row, s] * (logs[row, s] + entropy)
                out[row, s] = 0 if abs(gradient) < 1e-30 else gradient  # denormal numbers are slow


class Gaussian(Distribution):
    """The actor gives the means, and `log_std` is a parameter."""

    def __init__(self, actor: Mlp, log_std: np.ndarray, log_std_gradient: np.ndarray) -> None:
        super().__init__(actor)
        self._log_std, self._log_std_gradient = log_std, log_std_gradient
        size = len(actor.outputs)
        self.log_stds, self.log_stds_gradient = matrix(size, actor.samples), matrix(size, actor.samples)
        self._noise = Noise(actor.samples, size)

    def sample(self) -> np.ndarray:
        actions = self.actor.outputs[:, : self.actor.samples].T.copy()
        actions += self.draw_offsets()
        self.score(actions)
        return actions

    def score(self, actions: Matrix) -> float:
        self.fill_log_stds()
        entropy = _normal_log_probs(self.actor.outputs, self.log_stds, actions, self.log_probs)
        require_number(entropy)
        return entropy

    def backward(self, actions: Matrix, log_prob_gradient: Vector, entropy_gradient: float) -> None:
        means, mean_gradient = self.actor.outputs, self.actor.output_gradient
        _normal_backward(
            means,
            self.log_stds,
            actions,
            log_prob_gradient,
            entropy_gradient,
            mean_gradient,
            self.log_stds_gradient,
        )
        self.backward_log_stds()

    def draw_offsets(self) -> np.ndarray:
        return self._noise.normal() * np.exp(self._log_std)

    def fill_log_stds(self) -> None:
        self.log_stds[:] = self._log_std[:, None]

    def backward_log_stds(self) -> None:
        np.add.reduce(self.log_stds_gradient, 1, out=self._log_std_gradient)


@kernel
def _normal_log_probs(means: Matrix, log_stds: Matrix, actions: Matrix, out: Vector) -> float:
    samples, size = actions.shape
    entropy = 0.0
    for s in range(samples):
        log_prob = 0.0
        for a in range(size):
            score = (actions[s, a] - means[a, s]) * math.exp(-log_stds[a, s])
            log_prob -= 0.5 * score * score + log_stds[a, s] + HALF_LOG_TWO_PI
            entropy += 0.5 + log_stds[a, s] + HALF_LOG_TWO_PI
        out[s] = log_prob
        if math.isnan(log_prob):
            return log_prob
    return entropy / samples


@kernel
def _normal_backward(
    means: Matrix, log_stds: Matrix, actions: Matrix, log_prob_gradient: Vector, entropy_gradient: float,
    mean_gradient: Matrix, log_std_gradient: Matrix,
) -> None:  # fmt: skip
    samples, size = actions.shape
    for a in range(size):
        for s in range(samples):
            precision = math.exp(-log_stds[a, s])
            score = (actions[s, a] - means[a, s]) * precision
            mean_gradient[a, s] = log_prob_gradient[s] * score * precision
            log_std_gradient[a, s] = log_prob_gradient[s] * (score * score - 1) + entropy_gradient / samples


class StateDependentGaussian(Gaussian):
    """With gSDE."""

    def __init__(
        self,
        actor: Mlp,
        log_std: np.ndarray,
        log_std_gradient: np.ndarray,
        stock: Any,
        plan: Callable[..., Plan],
    ) -> None:
        super().__init__(actor, log_std, log_std_gradient)
        self._stock, self._sde = stock, StateDependentNoise(stock, log_std, log_std_gradient, actor, plan)

    def draw_offsets(self) -> np.ndarray:
        return offsets(self._stock, self.actor)

    def fill_log_stds(self) -> None:
        self._sde.refresh()
        self._sde.forward()
        self.log_stds[:] = 0.5 * np.log(self._sde.variances.outputs)

    def backward_log_stds(self) -> None:
        variances = self._sde.variances
        variances.output_gradient[:] = 0.5 * self.log_stds_gradient / variances.outputs
        self._sde.backward()
