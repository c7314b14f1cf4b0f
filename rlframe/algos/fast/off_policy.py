"""What the replay-based algorithms share: batches, critics and action selection."""

from typing import Any

import numpy as np
from stable_baselines3.common.noise import ActionNoise

from rlframe.algos.fast.algorithm import FastAlgorithm
from rlframe.algos.fast.batches import Features, ReplayBatch
from rlframe.algos.fast.mlp import Mlp, matrix
from rlframe.algos.fast.weights import parameters_of, stacks_of
from rlframe.engine.compiler import Matrix, Vector, kernel


class FastOffPolicy(FastAlgorithm):
    def __init__(self, model: Any, threads: int, earlier: FastAlgorithm | None) -> None:
        self.last_observations = Features(model.observation_space, model.n_envs)
        self._batch_size = 0
        super().__init__(model, threads, earlier)

    def prepare(self, batch: ReplayBatch) -> None:
        """Makes the memory and the plans for updates on this batch."""
        raise NotImplementedError

    def update(self, gradient_steps: int) -> None:
        """Makes the updates, counts them and logs their losses."""
        raise NotImplementedError

    def explore(self) -> np.ndarray:
        """The actions for `last_observations`, in [-1, 1]."""
        raise NotImplementedError

    def train(self, gradient_steps: int, batch_size: int) -> None:
        if batch_size != self._batch_size:
            self.batch = ReplayBatch(self.model, batch_size)
            self.prepare(self.batch)
            self._batch_size = batch_size
        self.begin_training()
        self.update(gradient_steps)

    def sample_action(self, action_noise: ActionNoise | None) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the env, and the same as the replay buffer stores them."""
        model = self.model
        self.last_observations.write(model._last_obs)
        actions = self.explore().reshape(-1, *model.action_space.shape)
        if action_noise is not None:
            actions = np.clip(actions + action_noise(), -1, 1)
        return model.policy.unscale_action(actions), actions


class Critics:
    """The Q-networks of SAC, TQC or TD3, with their targets. `values` has each one's outputs in turn."""

    def __init__(self, algorithm: FastAlgorithm) -> None:
        self._algorithm, model = algorithm, algorithm.model
        self._online, self._target = (
            [stacks_of(q) for q in each.q_networks] for each in (model.critic, model.critic_target)
        )
        self._optimizer = algorithm.optimise(parameters_of(*self._online), model.critic.optimizer)
        self._target_weights = algorithm.flatten(parameters_of(*self._target))

    def prepare(self, batch: ReplayBatch, for_actor: slice = slice(None)) -> None:
        """`for_actor` says which of the critics enter the actor's loss."""
        count, width = len(self._online), len(self._online[0][-1].linears[0].weight)
        self.values, self.gradient = matrix(count * width, batch.size), matrix(count * width, batch.size)
        self.action_gradient = matrix(len(batch.current.actions), batch.size)
        outputs = zip(np.split(self.values, count), np.split(self.gradient, count), strict=True)
        self._networks = networks = [
            Mlp(self._optimizer.weights.layers(stacks), batch.current.inputs, batch.size, own)
            for stacks, own in zip(self._online, outputs, strict=True)
        ]
        plan, of_actor = self._algorithm.plan, networks[for_actor]
        targets = zip(networks, map(self._target_weights.layers, self._target), strict=True)
        self.evaluate_next = plan(
            [job for q, layers in targets for job in q.forward(batch.next.inputs, layers)]
        ).run
        self.evaluate = plan([job for q in networks for job in q.forward()]).run
        self._backward = plan(
            [job for q in networks for job in q.backward()],
            [job for q in networks for job in q.weight_gradients()],
        )
        self.evaluate_for_actor = plan([job for q in of_actor for job in q.forward()]).run
        # All critics add to the actions' gradient, so each panel of samples is one job, on one thread.
        panels = zip(
            *(q.backward(self.action_gradient, add=q is not of_actor[0]) for q in of_actor), strict=True
        )
        self.backward_to_actions = plan([[op for job in jobs for op in job] for jobs in panels]).run

    def step(self) -> None:
        """Makes an optimiser step on `gradient`, which must belong to the latest `evaluate`."""
        self._backward.run()
        self._optimizer.step()

    def update_targets(self, tau: float) -> None:
        self._target_weights.move_towards(self._optimizer.weights, tau)


@kernel
def squared_errors(values: Matrix, targets: Vector, scale: float, gradient: Matrix) -> float:
    """`scale` times the sum over the critics of their mean squared errors, with its gradient."""
    loss, weight = 0.0, scale / len(targets)
    for critic in range(len(values)):
        for s in range(len(targets)):
            error = values[critic, s] - targets[s]
            loss += weight * error * error
            gradient[critic, s] = 2 * weight * error
    return loss
