"""A network's parameters and gradients as views of two flat arrays."""

from collections.abc import Iterable

import torch as th

from rlframe.algos.fast.kernels import Array, aligned_zeros


class FlatWeights:
    """Moves parameters into one array, so that Adam, clipping and Polyak averaging are one call each."""

    def __init__(self, parameters: Iterable[th.Tensor]) -> None:
        self.parameters = list(parameters)
        self._offsets: dict[th.Tensor, int] = {}
        size = 0
        for parameter in self.parameters:
            self._offsets[parameter] = size
            size += parameter.numel()
        self.values, self.gradients = aligned_zeros(size), aligned_zeros(size)
        self.tensor = th.from_numpy(self.values)
        self._views = self.split(self.values)
        self._addresses = [view.data_ptr() for view in self._views]
        self.adopt()

    def split(self, flat: Array) -> list[th.Tensor]:
        """One view per parameter. Made through NumPy, each has its own storage and is saved as usual."""
        return [th.from_numpy(self.span(flat, [each]).reshape(each.shape)) for each in self.parameters]

    def span(self, flat: Array, neighbours: list[th.Tensor]) -> Array:
        """The part of `flat` that belongs to these consecutive parameters."""
        start = self._offsets[neighbours[0]]
        return flat[start : start + sum(each.numel() for each in neighbours)]

    def adopt(self) -> None:
        """Take back any parameter that was pointed at other memory, as `load_from_vector` does."""
        for parameter, view, address in zip(self.parameters, self._views, self._addresses, strict=True):
            if parameter.data_ptr() != address:
                view.copy_(parameter.detach())
                parameter.data = view

    def clip_gradient_norm(self, limit: float) -> None:
        scale = limit / (float(self.gradients.dot(self.gradients)) ** 0.5 + 1e-6)
        if scale < 1:
            self.gradients *= scale

    def move_towards(self, source: "FlatWeights", tau: float) -> None:
        self.tensor.lerp_(source.tensor, tau)
