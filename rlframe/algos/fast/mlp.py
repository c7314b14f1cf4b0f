"""Forward and backward passes of a multilayer perceptron, without autograd."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn

from rlframe.algos.fast.kernels import ACTIVATIONS, Array, aligned_zeros, matmul, with_tensor
from rlframe.algos.fast.sparse import SparseMatrix
from rlframe.algos.fast.weights import FlatWeights

# One layer: several Linear modules on the same input run as one, with their outputs side by side.
Stack = Sequence[nn.Linear]

# Leaving samples out of a backward pass repays the copying from this many weights on.
SKIP_SAMPLES_MIN_WEIGHTS = 128 * 128


def stacks_of(*modules: nn.Module) -> list[Stack]:
    return [[each] for module in modules for each in module.modules() if isinstance(each, nn.Linear)]


def parameters_of(stacks: Iterable[Stack]) -> list[th.Tensor]:
    """The order in which `Mlp` needs its parameters to lie in `FlatWeights`."""
    return [getattr(each, name) for stack in stacks for name in ("weight", "bias") for each in stack]


class _Layer(NamedTuple):
    weight: Array
    bias: Array
    weight_gradient: Array
    bias_gradient: Array
    transposed: Array

    @classmethod
    def of(cls, stack: Stack, weights: FlatWeights) -> "_Layer":
        units = sum(each.out_features for each in stack)
        views = [
            weights.span(flat, [getattr(each, name) for each in stack]).reshape(shape)
            for flat in (weights.values, weights.gradients)
            for name, shape in (("weight", (units, -1)), ("bias", (1, units)))
        ]
        return cls(*map(with_tensor, [*views, views[0].T]))


class _Workspace:
    """Arrays of (samples, width) for the input and each layer: new ones would cost page faults."""

    def __init__(self, widths: list[int], samples: int) -> None:
        self.values = [aligned_zeros(samples, width) for width in widths]
        self.gradients = [aligned_zeros(samples, width) for width in widths]
        self.ones = aligned_zeros(1, samples)
        self.ones[:] = 1


class Mlp:
    """Linear layers with one activation between them and none after the last.

    Arguments and results are (features, samples), where NumPy is quick to reduce over a few features.
    """

    def __init__(self, stacks: Sequence[Stack], activation: type[nn.Module], weights: FlatWeights) -> None:
        self._layers = [_Layer.of(stack, weights) for stack in stacks]
        self._activation = ACTIVATIONS[activation]
        self._widths = [stacks[0][0].in_features, *(len(layer.weight) for layer in self._layers)]
        self._is_wide = max(layer.weight.size for layer in self._layers) >= SKIP_SAMPLES_MIN_WEIGHTS
        self._workspace_for = lru_cache(maxsize=4)(partial(_Workspace, self._widths))

    def __call__(self, *parts: Array) -> Array:
        """The output for the inputs stacked in `parts`. A backward pass refers to the latest call."""
        self._latest = self._workspace_for(parts[0].shape[1])
        values = self._latest.values
        np.concatenate(parts, out=values[0].T)
        *hidden, last = self._layers
        for depth, layer in enumerate(hidden):
            self._activation.forward(matmul(values[depth], layer.transposed, values[depth + 1]), layer.bias)
        return np.add(matmul(values[-2], last.transposed, values[-1]).T, last.bias.T, order="C")

    def backward(self, output_gradient: Array) -> None:
        """Overwrite the gradients of this network's weights."""
        work = self._latest
        gradient = work.gradients[-1]
        gradient[:] = output_gradient.T
        for depth in reversed(range(len(self._layers))):
            layer, inputs = self._layers[depth], work.values[depth]
            sparse = SparseMatrix.if_quicker(gradient, inputs.shape[1])
            if sparse is None:
                matmul(gradient.T, inputs, layer.weight_gradient)
            else:
                layer.weight_gradient[:] = sparse.transposed_times(inputs)
            matmul(work.ones, gradient, layer.bias_gradient)  # several times quicker than `sum`
            if depth > 0:
                gradient = self._through(depth, gradient, sparse, inputs)

    def input_gradient(self, output_gradient: Array, last_features: int) -> Array:
        """The gradient of the input's last features. Leaves the gradients of the weights alone."""
        work = self._latest
        # Under a minimum over critics, each sample sends gradient through only one of them.
        samples = np.flatnonzero(output_gradient.any(axis=0)) if self._is_wide else slice(None)
        chosen = output_gradient.T[samples]
        gradient = work.gradients[-1][: len(chosen)]
        gradient[:] = chosen
        for depth in range(len(self._layers) - 1, 0, -1):
            sparse = SparseMatrix.if_quicker(gradient, self._widths[depth])
            inputs = work.values[depth][samples] if self._is_wide else work.values[depth]
            gradient = self._through(depth, gradient, sparse, inputs)
        product = work.gradients[0].ravel()[: len(chosen) * last_features].reshape(-1, last_features)
        matmul(gradient, self._layers[0].weight[:, -last_features:], product)
        result = np.zeros((last_features, output_gradient.shape[1]), np.float32)
        result[:, samples] = product.T
        return result

    def _through(self, depth: int, gradient: Array, sparse: SparseMatrix | None, inputs: Array) -> Array:
        """Carry a gradient back through one layer and through the activation that gave it `inputs`."""
        weight = self._layers[depth].weight
        if sparse is None:
            out = self._latest.gradients[depth]
            gradient = matmul(gradient, weight, out if len(out) == len(gradient) else out[: len(gradient)])
        else:
            gradient = sparse.times(weight)
        self._activation.backward(gradient, inputs)
        return gradient
