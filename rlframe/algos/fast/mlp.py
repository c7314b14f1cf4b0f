"""The forward and backward passes of a multi-layer perceptron, as jobs for the kernels.

A matrix is (features, samples), padded to whole vectors. The gradient of the padding stays zero.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import nn

from rlframe.engine import ops
from rlframe.engine.compiler import Matrix, Vector
from rlframe.engine.plans import Job
from rlframe.engine.simd import LANES, TILE_VECTORS

_PANEL = 64  # samples that go through all layers together, so that they stay in the cache
# Where a tile reads only part of each row, an odd number of cache lines spreads the rows over the cache.
_PANEL_STRIDE = _PANEL if TILE_VECTORS * LANES == _PANEL else _PANEL + 16


class Layer(NamedTuple):
    weight: Matrix
    weight_gradient: Matrix
    bias: Vector | None = None
    bias_gradient: Vector | None = None
    activation: type[nn.Module] | None = None


def matrix(features: int, samples: int) -> Matrix:
    return ops.zeros(features, ops.padded(samples))


class Mlp:
    """The memory for one network's passes over `inputs`. Keep it for as long as its jobs may run."""

    def __init__(
        self,
        layers: list[Layer],
        inputs: Matrix,
        samples: int,
        outputs: tuple[Matrix, Matrix] | None = None,
        with_latent: bool = False,
    ) -> None:
        """`outputs` gives matrices for the outputs and for their gradient, in place of new ones.

        With `with_latent`, the last hidden layer's values and gradient are in `latent` and `latent_gradient`.
        """
        widths = [len(layer.weight) for layer in layers]
        self.layers, self.inputs, self.samples = layers, inputs, samples
        self.outputs, self.output_gradient = outputs or (
            matrix(widths[-1], samples),
            matrix(widths[-1], samples),
        )
        self._panels = [slice(at, min(at + _PANEL, inputs.shape[1])) for at in range(0, samples, _PANEL)]
        # By layer, then by panel: what the layer gives, and the gradient of that.
        self._values = [*map(self._hidden, widths[:-1]), self._split(self.outputs)]
        self._gradients = [*map(self._hidden, widths[:-1]), self._split(self.output_gradient)]
        self._with_latent = with_latent
        if with_latent:
            self.latent, self.latent_gradient = matrix(widths[-2], samples), matrix(widths[-2], samples)
            self._values[-2], self._gradients[-2] = (
                self._split(self.latent),
                self._split(self.latent_gradient),
            )
        self._scratch: list[Matrix] = []

    def _hidden(self, width: int) -> list[Matrix]:
        stride = min(_PANEL_STRIDE, self.inputs.shape[1])
        return [ops.zeros(width, stride)[:, : panel.stop - panel.start] for panel in self._panels]

    def _split(self, whole: Matrix) -> list[Matrix]:
        return [whole[:, panel] for panel in self._panels]

    def forward(self, inputs: Matrix | None = None, layers: list[Layer] | None = None) -> list[Job]:
        """The jobs of a forward pass, one for each panel of samples.

        A pass with other `inputs`, or with a target network's `layers`, overwrites the same outputs.
        """
        jobs = []
        for panel, below in enumerate(self._split(self.inputs if inputs is None else inputs)):
            job = []
            for layer, values in zip(layers or self.layers, self._values, strict=True):
                out = values[panel]
                job += ops.product(
                    out, layer.weight, below, bias=layer.bias, relu=layer.activation is nn.ReLU
                )
                if layer.activation is nn.Tanh:
                    job.append(ops.tanh(out))
                below = out
            jobs.append(job)
        return jobs

    def derivative_along(self, direction: list[Layer]) -> list[Job]:
        """How the latest outputs change as the weights move that way. The result is in `output_gradient`."""
        jobs = []
        for panel, below in enumerate(self._split(self.inputs)):
            job = []
            for index, (layer, change) in enumerate(zip(self.layers, direction, strict=True)):
                out, values = self._gradients[index][panel], self._values[index][panel]
                active = values if layer.activation is nn.ReLU else None
                job += ops.product(out, change.weight, below, bias=change.bias, where_active=active)
                if index:
                    job += ops.product(
                        out, layer.weight, self._gradients[index - 1][panel], add=True, where_active=active
                    )
                if layer.activation is nn.Tanh:
                    job.append(ops.times_tanh_slope(out, values))
                below = values
            jobs.append(job)
        return jobs

    def backward(self, input_gradient: Matrix | None = None, add: bool = False) -> list[Job]:
        """From `output_gradient` down through the layers, adding to `latent_gradient` on the way.

        `input_gradient` is for the last rows of the inputs, which is where a critic has the actions.
        """
        return [list(self._backward(panel, input_gradient, add)) for panel in range(len(self._panels))]

    def _backward(self, panel: int, input_gradient: Matrix | None, add: bool) -> Iterator[ops.Op]:
        top = len(self.layers) - 1
        for index in range(top, -1, -1):
            gradient, values = self._gradients[index][panel], self._values[index][panel]
            activation = self.layers[index].activation
            if index < top:
                yield from ops.product(
                    gradient,
                    self.layers[index + 1].weight.T,
                    self._gradients[index + 1][panel],
                    add=self._with_latent and index == top - 1,
                    where_active=values if activation is nn.ReLU else None,
                )
            if activation is nn.Tanh:
                yield ops.times_tanh_slope(gradient, values)
        if input_gradient is not None:
            weight = self.layers[0].weight[:, -len(input_gradient) :]
            yield from ops.product(input_gradient[:, self._panels[panel]], weight.T, gradient, add=add)

    def weight_gradients(self) -> list[Job]:
        """For the stage after `backward`. A job has some columns of one layer, and all the samples."""
        jobs = []
        inputs = [self._split(self.inputs), *self._values[:-1]]
        for layer, below, gradients in zip(self.layers, inputs, self._gradients, strict=True):
            for at in range(0, layer.weight.shape[1], _PANEL):
                columns = slice(at, at + _PANEL)
                jobs.append(
                    self._outer_products(
                        layer.weight_gradient[:, columns], gradients, [each[columns] for each in below]
                    )
                )
            if (bias := layer.bias_gradient) is not None:
                jobs[-1] += [ops.row_sums(bias, each, add=panel > 0) for panel, each in enumerate(gradients)]
        return jobs

    def _outer_products(self, out: Matrix, gradients: list[Matrix], inputs: list[Matrix]) -> Job:
        self._scratch.append(ops.zeros(_PANEL, _PANEL_STRIDE))
        job = []
        for panel, gradient, below in zip(self._panels, gradients, inputs, strict=True):
            samples = min(panel.stop, self.samples) - panel.start
            transposed = self._scratch[-1][:samples, : out.shape[1]]
            job.append(ops.transpose(transposed, below))
            job += ops.product(out, gradient[:, :samples], transposed, add=panel.start > 0)
        return job


def require_number(value: float | np.floating) -> None:
    """SB3 stops here too, through the argument checks of torch's distributions."""
    if value != value:
        raise ValueError("The policy's output is NaN: training has diverged, or an observation holds NaN")
