"""Adam and RMSprop over flat weights, on the state of the model's own optimiser."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from rlframe.algos.fast.watch import Watch
from rlframe.algos.fast.weights import FlatWeights
from rlframe.engine.compiler import Integers, Vector, helper, kernel
from rlframe.engine.ops import f32, zeros


def flat_optimizer(optimizer: th.optim.Optimizer, weights: FlatWeights) -> "FlatOptimizer":
    kind = FlatAdam if isinstance(optimizer, th.optim.Adam | th.optim.AdamW) else FlatRMSprop
    return kind(optimizer, weights)


class FlatOptimizer(ABC):
    """The optimiser's state entries are views of these arrays, so its `state_dict` is always current."""

    def __init__(self, optimizer: th.optim.Optimizer, weights: FlatWeights) -> None:
        self.optimizer, self.weights = optimizer, weights
        self._published: Watch | None = None

    @abstractmethod
    def _initial_values(self, group: dict[str, Any]) -> dict[str, float]:
        """The arrays in a parameter's state, each with the value that it starts from."""

    @abstractmethod
    def _step(self, group: dict[str, Any]) -> None: ...

    def adopt(self) -> None:
        """Notice state that was loaded, replaced or cleared."""
        if self._published and (self._published.has_changed() or self.weights.parameters[0].grad is None):
            self._published = None

    def step(self) -> None:
        group = self.optimizer.param_groups[0]
        if not self._published:  # as in torch, there is no state before the first step
            self._publish(group)
        self._step(group)

    def _publish(self, group: dict[str, Any]) -> None:
        weights, state, first = self.weights, self.optimizer.state, self._initial_values(group)
        self._steps = zeros(len(weights.parameters))
        self._moments = {name: zeros(weights.values.size) for name in first}
        views = {name: weights.split(flat) for name, flat in self._moments.items()}
        gradients = weights.split(weights.gradients)
        places = {parameter: index for index, parameter in enumerate(weights.parameters)}
        for parameter in filter(places.__contains__, group["params"]):
            index, entry = places[parameter], state[parameter]
            self._steps[index] = float(entry.get("step", 0))
            if type(self.optimizer) is not RMSpropTFLike:  # which counts in Python's integers
                entry["step"] = th.from_numpy(self._steps[index : index + 1].reshape(()))
            entry.setdefault("step", 0)
            for name, value in first.items():
                entry[name] = views[name][index].copy_(th.as_tensor(entry.get(name, value)))
            parameter.grad = gradients[index]
        held = [(entry, key) for entry in state.values() for key in entry if th.is_tensor(entry[key])]
        others = [(vars(self.optimizer), "state"), (group, "amsgrad")]
        self._published = Watch([state], held + others, [entry[key] for entry, key in held])
        vars(self.optimizer)["_opt_called"] = True  # or a scheduler would warn that it has not stepped


class FlatAdam(FlatOptimizer):
    def _initial_values(self, group: dict[str, Any]) -> dict[str, float]:
        return dict.fromkeys(["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * group["amsgrad"], 0.0)

    def _step(self, group: dict[str, Any]) -> None:
        weights, moments, lr, decay = self.weights, self._moments, float(group["lr"]), group["weight_decay"]
        is_decoupled = group.get("decoupled_weight_decay", type(self.optimizer) is th.optim.AdamW)
        _adam(
            weights.values,
            weights.gradients,
            moments["exp_avg"],
            moments["exp_avg_sq"],
            moments.get("max_exp_avg_sq", moments["exp_avg_sq"]),
            self._steps,
            weights.bounds,
            lr,
            float(group["betas"][0]),
            float(group["betas"][1]),
            group["eps"],
            0.0 if is_decoupled else decay,
            1 - lr * decay if is_decoupled else 1.0,
            group["amsgrad"],
            group["maximize"],
        )


class FlatRMSprop(FlatOptimizer):
    """torch's, or SB3's copy of TensorFlow's."""

    def _initial_values(self, group: dict[str, Any]) -> dict[str, float]:
        return {"square_avg": float(type(self.optimizer) is RMSpropTFLike)}

    def _step(self, group: dict[str, Any]) -> None:
        weights, eps = self.weights, group["eps"]
        self._steps += 1
        if is_tf_like := type(self.optimizer) is RMSpropTFLike:
            for entry in self.optimizer.state.values():
                entry["step"] += 1
        _rmsprop(
            weights.values,
            weights.gradients,
            self._moments["square_avg"],
            float(group["lr"]),
            group["alpha"],
            eps if is_tf_like else 0.0,
            0.0 if is_tf_like else eps,
            group["weight_decay"],
        )


@helper
def _flushed(moment: np.float32, negligible: float) -> np.float32:
    """The moments of an idle unit would decay into denormal numbers, with which many processors are slow."""
    return f32(0) if abs(moment) < f32(negligible) else moment


@kernel
def _adam(
    values: Vector, gradients: Vector, means: Vector, squares: Vector, largest_squares: Vector,
    steps: Vector, bounds: Integers, lr: float, beta1: float, beta2: float, eps: float,
    decay: float, shrink: float, amsgrad: bool, maximize: bool,
) -> None:  # fmt: skip
    sign = f32(-1 if maximize else 1)
    for parameter in range(len(steps)):
        steps[parameter] += 1
        step_size = f32(lr / (1 - beta1 ** np.float64(steps[parameter])))
        correction = f32(1 / np.sqrt(1 - beta2 ** np.float64(steps[parameter])))
        for i in range(np.uint64(bounds[parameter]), np.uint64(bounds[parameter + 1])):
            gradient = sign * gradients[i] + f32(decay) * values[i]
            means[i] = mean = _flushed(means[i] + f32(1 - beta1) * (gradient - means[i]), 1e-30)
            squares[i] = square = _flushed(
                f32(beta2) * squares[i] + f32(1 - beta2) * gradient * gradient, 1e-36
            )
            if amsgrad:
                largest_squares[i] = square = max(square, largest_squares[i])
            values[i] = f32(shrink) * values[i] - step_size * mean / (np.sqrt(square) * correction + f32(eps))


@kernel
def _rmsprop(
    values: Vector, gradients: Vector, squares: Vector,
    lr: float, alpha: float, eps_in_root: float, eps: float, decay: float,
) -> None:  # fmt: skip
    for i in range(len(values)):
        gradient = gradients[i] + f32(decay) * values[i]
        squares[i] = square = _flushed(f32(alpha) * squares[i] + f32(1 - alpha) * gradient * gradient, 1e-36)
        values[i] -= f32(lr) * gradient / (np.sqrt(square + f32(eps_in_root)) + f32(eps))
