"""What the engine's algorithms share: keeping their flat arrays tied to the model."""

from typing import Any

import torch as th

from rlframe.algos.fast.optimizers import FlatOptimizer, flat_optimizer
from rlframe.algos.fast.weights import FlatWeights
from rlframe.engine.plans import Job, Plan, Team


class FastAlgorithm:
    """An algorithm's update for one arrangement of layers. The engine makes a new one if the layers change.

    It holds no training state: each array is a view of the model's tensors, or is written before it is read.
    """

    def __init__(self, model: Any, threads: int, earlier: "FastAlgorithm | None") -> None:
        self.model = model
        self._team: Team = earlier._team if earlier else Team(threads)
        self._earlier_weights: list[FlatWeights] = earlier._weights if earlier else []
        self._weights: list[FlatWeights] = []
        self._optimizers: list[FlatOptimizer] = []
        self.set_up()

    def set_up(self) -> None:
        raise NotImplementedError

    def flatten(self, parameters: list[th.Tensor]) -> FlatWeights:
        """Parameters stay where they are if they can, since a callback may hold views of them."""
        earlier = next((each for each in self._earlier_weights if each.fits(parameters)), None)
        if earlier:
            earlier.adopt()
        self._weights.append(earlier or FlatWeights(parameters))
        return self._weights[-1]

    def optimise(self, parameters: list[th.Tensor], optimizer: th.optim.Optimizer) -> FlatOptimizer:
        self._optimizers.append(flat_optimizer(optimizer, self.flatten(parameters)))
        return self._optimizers[-1]

    def plan(self, *stages: list[Job]) -> Plan:
        return Plan(self._team, *stages)

    def begin_training(self) -> None:
        """Catches up with whatever was loaded into the optimisers, and sets the learning rate."""
        for optimizer in self._optimizers:
            optimizer.adopt()
        self.model._update_learning_rate(self.model._scheduled_optimizers())

    def record(self, **series: list[float]) -> None:
        """Logs the mean of each series as `train/<name>`."""
        record = self.model.logger.record
        for name, values in series.items():
            if values:
                record("train/" + name, sum(values) / len(values))
        record("train/n_updates", self.model._n_updates, exclude="tensorboard")
