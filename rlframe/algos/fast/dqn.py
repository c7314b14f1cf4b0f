"""DQN's update. SB3's own `_on_step` still moves the target network."""

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.noise import ActionNoise

from rlframe.algos.fast.engine import mean, one_hot
from rlframe.algos.fast.kernels import Array
from rlframe.algos.fast.mlp import Mlp, parameters_of, stacks_of
from rlframe.algos.fast.off_policy import OffPolicyEngine


class DqnEngine(OffPolicyEngine):
    def __init__(self, model: DQN) -> None:
        super().__init__(model)
        online, target = stacks_of(model.q_net.q_net), stacks_of(model.q_net_target.q_net)
        self._adam = self.optimise(parameters_of(online), "policy.optimizer")
        self.acting_weights = self._adam.weights
        self._network = Mlp(online, model.q_net.activation_fn, self.acting_weights)
        self._target = Mlp(target, model.q_net.activation_fn, self.flatten(parameters_of(target)))

    def explore(self, observations: Array, action_noise: ActionNoise | None) -> tuple[Array, Array]:
        if np.random.rand() < self.model.exploration_rate:  # SB3 makes one draw for all envs
            actions = np.array([self.model.action_space.sample() for _ in range(len(observations))])
        else:
            actions = self._network(self.features(observations)).argmax(axis=0)
        return actions, actions

    def update(self, gradient_steps: int, batch_size: int) -> None:
        losses = []
        for _ in range(gradient_steps):
            batch = self.sample(batch_size)
            targets = batch.rewards + batch.bootstrap * self._target(batch.next_observations).max(axis=0)
            values = self._network(batch.observations)
            taken = one_hot(batch.actions, len(values))
            errors = (values * taken).sum(axis=0) - targets
            huber_slope = np.minimum(np.maximum(errors, -1), 1)
            losses.append(mean(huber_slope * (errors - 0.5 * huber_slope)))
            self._network.backward(taken * (huber_slope / errors.size))
            self.acting_weights.clip_gradient_norm(self.model.max_grad_norm)
            self._adam.step()
        self.model._n_updates += gradient_steps
        self.record_means(loss=losses)
