"""What every algorithm's engine shares: keeping its flat arrays tied to the model."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces

from rlframe.algos.fast.adam import FlatAdam
from rlframe.algos.fast.kernels import Array
from rlframe.algos.fast.weights import FlatWeights

HALF_LOG_TWO_PI = 0.5 * float(np.log(2 * np.pi))


class Engine:
    """Holds no training state of its own: its arrays are the model's tensors, or are rewritten before use."""

    shadows: ClassVar[tuple[str, ...]]

    def __init__(self, model: Any) -> None:
        self.model = model
        self._policy = model.policy
        self._weights: list[FlatWeights] = []
        self._adams: list[tuple[attrgetter, FlatAdam]] = []
        space = model.observation_space
        self._one_hot_size = int(space.n) if isinstance(space, spaces.Discrete) else None

    def flatten(self, parameters: Iterable[th.Tensor]) -> FlatWeights:
        self._weights.append(FlatWeights(parameters))
        return self._weights[-1]

    def optimise(self, parameters: Iterable[th.Tensor], optimizer_path: str) -> FlatAdam:
        optimizer_of = attrgetter(optimizer_path)
        adam = FlatAdam(optimizer_of(self.model), self.flatten(parameters))
        self._adams.append((optimizer_of, adam))
        return adam

    def can_act(self, weights: FlatWeights) -> bool:
        """Catch up with outside changes to these weights. False if SB3's own method has to run instead."""
        weights.adopt()
        return self.model.policy is self._policy

    def can_train(self) -> bool:
        """The same for all weights and optimisers: a callback may have frozen a layer or swapped a part."""
        return all(self.can_act(weights) for weights in self._weights) and all(
            optimizer_of(self.model) is adam.optimizer and adam.adopt() for optimizer_of, adam in self._adams
        )

    def features(self, observations: Array) -> Array:
        """SB3's preprocessing and flattening, as (features, samples)."""
        if self._one_hot_size is not None:
            return one_hot(observations, self._one_hot_size)
        return observations.reshape(len(observations), -1).T

    def record_means(self, **series: list[float]) -> None:
        for name, values in series.items():
            if values:
                self.model.logger.record(f"train/{name}", sum(values) / len(values))
        self.model.logger.record("train/n_updates", self.model._n_updates, exclude="tensorboard")


def one_hot(indices: Array, size: int) -> Array:
    indices = indices.ravel().astype(np.intp)
    encoded = np.zeros((size, len(indices)), np.float32)
    encoded[indices, np.arange(len(indices))] = 1
    return encoded


def mean(values: Array) -> float:
    """`np.mean` without its overhead, which is several times the work on a batch."""
    return float(np.add.reduce(values, axis=None)) / values.size


def standard_normal(like: Array) -> Array:
    """Noise for (features, samples), drawn as torch draws it for (samples, features)."""
    return th.randn(like.shape[::-1]).numpy().T


def require_numbers(policy_output: Array) -> None:
    """SB3 stops here too, through the argument checks of torch's distributions."""
    if np.isnan(policy_output).any():
        raise ValueError("The policy's output is NaN: training has diverged, or an observation holds NaN")
