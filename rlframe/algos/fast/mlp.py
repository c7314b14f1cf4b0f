"""Forward and backward passes of a multilayer perceptron, without autograd.

Arrays are (features, samples): joining inputs, splitting heads and dropping units then move whole rows.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn

from rlframe.algos.fast.kernels import ACTIVATIONS, Array, Scratch, aligned_zeros, matmul, take
from rlframe.algos.fast.weights import FlatWeights

# One layer: several Linear modules on the same input run as one, with their outputs stacked.
Stack = Sequence[nn.Linear]

# Leaving out zeros pays only in layers this wide, on batches this large.
SKIP_MIN_UNITS = 128
SKIP_MIN_SAMPLES = 64
# Subsets are padded to a multiple of this, which suits the matrix kernels and keeps shapes few.
SUBSET_MULTIPLE = 16


def stacks_of(*modules: nn.Module) -> list[Stack]:
    return [[each] for module in modules for each in module.modules() if isinstance(each, nn.Linear)]


def parameters_of(stacks: Iterable[Stack]) -> list[th.Tensor]:
    """The order in which `Mlp` needs its parameters to lie in `FlatWeights`."""
    return [getattr(each, name) for stack in stacks for name in ("weight", "bias") for each in stack]


class Subset(NamedTuple):
    """The non-zero rows or columns of an array, followed by at least one that is all zero."""

    kept: Array
    size: int

    @classmethod
    def without(cls, zero: Array) -> "Subset | None":
        """None where too little would be left out to repay the copying."""
        count = ((len(zero) - int(np.count_nonzero(zero))) // SUBSET_MULTIPLE + 1) * SUBSET_MULTIPLE
        if count > 0.875 * len(zero):
            return None
        return cls(zero.argsort(kind="stable")[:count], len(zero))

    def sources(self) -> Array:
        """Indices that expand a result to full size: whatever was left out reads the trailing zeros."""
        sources = np.full(self.size, len(self.kept) - 1)
        sources[self.kept] = np.arange(len(self.kept))
        return sources


class _Layer(NamedTuple):
    weight: Array
    bias: Array
    weight_gradient: Array
    bias_gradient: Array


class _Trace(NamedTuple):
    """What a layer multiplied in the last forward pass, both cut down to the `active` input units."""

    weight: Array
    inputs: Array
    active: Subset | None


class Mlp:
    """Linear layers with one activation between them and none after the last.

    A ReLU unit that is off for the whole batch adds only zeros to every later product, forward and
    backward. Trained networks have many of them, so wide layers leave them out.
    """

    def __init__(self, stacks: Sequence[Stack], activation: type[nn.Module], weights: FlatWeights) -> None:
        self._layers = [self._view(stack, weights) for stack in stacks]
        self._activation = ACTIVATIONS[activation]
        self._scratch = Scratch()
        self._traces: list[_Trace] = []
        self._ones = aligned_zeros(0)

    @staticmethod
    def _view(stack: Stack, weights: FlatWeights) -> _Layer:
        units = sum(each.out_features for each in stack)
        return _Layer(
            *(
                weights.span(flat, [getattr(each, name) for each in stack]).reshape(units, -1)
                for flat in (weights.values, weights.gradients)
                for name in ("weight", "bias")
            )
        )

    def __call__(self, *parts: Array, for_backward: bool = False) -> Array:
        """The output for the inputs stacked in `parts`. A backward pass refers to the latest call."""
        scratch, samples = self._scratch, parts[0].shape[1]
        values = np.concatenate(parts, out=scratch("input", self._layers[0].weight.shape[1], samples))
        may_skip = self._activation.zero_output_blocks_gradient and samples >= SKIP_MIN_SAMPLES
        last = len(self._layers) - 1
        active = None
        self._traces = []
        for depth, (weight, bias, _, _) in enumerate(self._layers):
            if active is not None:
                weight = self._take(("weight", depth), weight, active.kept, axis=1)
            self._traces.append(_Trace(weight, values, active))
            values = matmul(weight, values, scratch(depth, len(weight), samples))
            if depth == last:
                break
            self._activation.forward(values, bias)
            active = None
            # The output layer is thin, so shrinking its input helps only a backward pass.
            if may_skip and len(values) >= SKIP_MIN_UNITS and (for_backward or depth + 1 < last):
                active = Subset.without(self._sum_samples(values, scratch("sum", len(values), 1))[:, 0] == 0)
                if active is not None:
                    values = self._take(("active", depth), values, active.kept, axis=0)
        return values + bias

    def backward(self, output_gradient: Array) -> None:
        """Overwrite the gradients of this network's weights."""
        gradient = self._aligned(output_gradient)
        outputs = None
        for depth in reversed(range(len(self._layers))):
            layer, (weight, inputs, active) = self._layers[depth], self._traces[depth]
            if outputs is None and active is None:
                matmul(gradient, inputs.T, layer.weight_gradient)
            else:
                product = matmul(gradient, inputs.T, self._scratch("product", len(gradient), len(inputs)))
                self._expand(product, outputs, active, layer.weight_gradient)
            if outputs is None:
                self._sum_samples(gradient, layer.bias_gradient)
            else:
                total = self._sum_samples(gradient, self._scratch("sum", len(gradient), 1))
                self._expand(total, outputs, None, layer.bias_gradient)
            if depth > 0:
                gradient = self._through(depth, weight, outputs, gradient)
                self._activation.backward(gradient, inputs)
                outputs = active

    def input_gradient(self, output_gradient: Array, last_features: int) -> Array:
        """The gradient of the input's last features. Leaves the gradients of the weights alone."""
        samples = None
        if output_gradient.shape[1] >= SKIP_MIN_SAMPLES and len(self._layers[0].weight) >= SKIP_MIN_UNITS:
            # Under a minimum over critics, each sample sends gradient through only one of them.
            samples = Subset.without(~output_gradient.any(axis=0))
        gradient = self._aligned(output_gradient if samples is None else output_gradient[:, samples.kept])
        outputs = None
        for depth in range(len(self._layers) - 1, 0, -1):
            weight, inputs, active = self._traces[depth]
            gradient = self._through(depth, weight, outputs, gradient)
            if samples is not None:
                inputs = self._take("samples", inputs, samples.kept, axis=1)
            self._activation.backward(gradient, inputs)
            outputs = active
        first = self._scratch("first", len(self._layers[0].weight), last_features)
        first[:] = self._layers[0].weight[:, -last_features:]
        gradient = self._through(0, first, outputs, gradient)
        return gradient.copy() if samples is None else gradient[:, samples.sources()]

    def _through(self, depth: int, weight: Array, outputs: Subset | None, gradient: Array) -> Array:
        if outputs is not None:
            weight = self._take("rows", weight, outputs.kept, axis=0)
        out = self._scratch(("gradient", depth % 2), weight.shape[1], gradient.shape[1])
        return matmul(weight.T, gradient, out)

    def _expand(self, product: Array, rows: Subset | None, columns: Subset | None, out: Array) -> None:
        if columns is not None:
            widened = out if rows is None else self._scratch("rows", len(product), columns.size)
            product = take(product, columns.sources(), 1, widened)
        if rows is not None:
            take(product, rows.sources(), 0, out)

    def _take(self, key: object, source: Array, indices: Array, axis: int) -> Array:
        rows, columns = (len(indices), source.shape[1]) if axis == 0 else (len(source), len(indices))
        return take(source, indices, axis, self._scratch(key, rows, columns))

    def _sum_samples(self, values: Array, out: Array) -> Array:
        """A product with ones is several times quicker than `sum`."""
        samples = values.shape[1]
        if len(self._ones) < samples:
            self._ones = aligned_zeros(samples).reshape(samples, 1)
            self._ones[:] = 1
        return matmul(values, self._ones[:samples], out)

    def _aligned(self, gradient: Array) -> Array:
        copy = self._scratch("output gradient", *gradient.shape)
        copy[:] = gradient
        return copy
