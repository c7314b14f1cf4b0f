"""A network's parameters and gradients as views of two flat arrays."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn

from rlframe.algos.fast.mlp import Layer
from rlframe.engine.compiler import Vector, kernel, summing_helper
from rlframe.engine.ops import zeros


class Stack(NamedTuple):
    """Linear modules that read the same input, and so run as one layer."""

    linears: list[nn.Linear]
    activation: type[nn.Module] | None = None


def stacks_of(*modules: nn.Module) -> list[Stack]:
    stacks: list[Stack] = []
    for module in modules:
        for part in module if isinstance(module, nn.Sequential) else [module]:
            if isinstance(part, nn.Linear):
                stacks.append(Stack([part]))
            else:
                stacks[-1] = stacks[-1]._replace(activation=type(part))
    return stacks


def parameters_of(*networks: list[Stack]) -> list[th.Tensor]:
    """In an order that keeps each stack's weights together."""
    stacks = (stack for network in networks for stack in network)
    return [getattr(each, name) for stack in stacks for name in ("weight", "bias") for each in stack.linears]


class FlatWeights:
    """Moves parameters into one array, so that a step, clipping and Polyak averaging are one call each."""

    def __init__(self, parameters: Iterable[th.Tensor]) -> None:
        self.parameters = list(parameters)
        self.bounds = np.cumsum([0, *(each.numel() for each in self.parameters)])
        self._offsets = dict(zip(self.parameters, self.bounds, strict=False))
        self.values, self.gradients = zeros(self.bounds[-1]), zeros(self.bounds[-1])
        self._shapes = [each.shape for each in self.parameters]
        self.adopt()

    def fits(self, parameters: list[th.Tensor]) -> bool:
        is_same = list(map(id, parameters)) == list(map(id, self.parameters))
        return is_same and [each.shape for each in parameters] == self._shapes

    def split(self, flat: Vector) -> list[th.Tensor]:
        """One view per parameter. Made through NumPy, each has its own storage and is saved as usual."""
        return [th.from_numpy(self._span(flat, [each]).reshape(each.shape)) for each in self.parameters]

    def arrays(self, parameter: th.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Its values and its gradient."""
        values, gradient = (self._span(flat, [parameter]) for flat in (self.values, self.gradients))
        return values.reshape(parameter.shape), gradient.reshape(parameter.shape)

    def layers(self, stacks: list[Stack], values: Vector | None = None) -> list[Layer]:
        """`values` is another array of the same layout, to be read in place of the weights."""
        layers, flats = [], (self.values if values is None else values, self.gradients)
        for linears, activation in stacks:
            inputs = linears[0].weight.shape[1]
            weights = [
                self._span(flat, [each.weight for each in linears]).reshape(-1, inputs) for flat in flats
            ]
            biases = [self._span(flat, [each.bias for each in linears]) for flat in flats]
            layers.append(Layer(weights[0], weights[1], biases[0], biases[1], activation))
        return layers

    def _span(self, flat: Vector, neighbours: list[th.Tensor]) -> Vector:
        start = self._offsets[neighbours[0]]
        return flat[start : start + sum(each.numel() for each in neighbours)]

    def adopt(self) -> None:
        """Take back any parameter that was pointed at other memory, as `load_from_vector` does."""
        detached = [each.detach().clone() for each in self.parameters]  # two may have changed places
        for parameter, view, values in zip(self.parameters, self.split(self.values), detached, strict=True):
            view.copy_(values)
            parameter.data = view

    def clip_gradient_norm(self, limit: float) -> None:
        _clip_norm(self.gradients, limit)

    def move_towards(self, source: "FlatWeights", tau: float) -> None:
        assert self.values.size == source.values.size
        _polyak(self.values, source.values, tau)


@summing_helper
def _sum_of_squares(values: Vector) -> float:
    total = 0.0
    for index in range(len(values)):
        total += np.float64(values[index]) ** 2
    return total


@kernel
def _clip_norm(gradients: Vector, limit: float) -> None:
    scale = np.float32(limit / (np.sqrt(_sum_of_squares(gradients)) + 1e-6))
    if not scale >= 1:
        for index in range(len(gradients)):
            gradients[index] *= scale


@kernel
def _polyak(targets: Vector, sources: Vector, tau: float) -> None:
    kept, taken = np.float32(1 - tau), np.float32(tau)
    for index in range(len(targets)):
        targets[index] = kept * targets[index] + taken * sources[index]
