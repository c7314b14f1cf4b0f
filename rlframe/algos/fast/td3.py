"""TD3's update, which is also DDPG's."""

import numpy as np
import torch as th
from stable_baselines3 import TD3
from stable_baselines3.common.noise import ActionNoise

from rlframe.algos.fast.engine import mean
from rlframe.algos.fast.kernels import Array
from rlframe.algos.fast.mlp import Mlp, parameters_of, stacks_of
from rlframe.algos.fast.off_policy import Batch, Critics, OffPolicyEngine


class Td3Engine(OffPolicyEngine):
    def __init__(self, model: TD3) -> None:
        super().__init__(model)
        online, target = stacks_of(model.actor.mu), stacks_of(model.actor_target.mu)
        self._actor_adam = self.optimise(parameters_of(online), "actor.optimizer")
        self.acting_weights = self._actor_adam.weights
        self._target_weights = self.flatten(parameters_of(target))
        self._actor = Mlp(online, model.actor.activation_fn, self.acting_weights)
        self._target_actor = Mlp(target, model.actor.activation_fn, self._target_weights)
        self._critics = Critics(self)

    def explore(self, observations: Array, action_noise: ActionNoise | None) -> tuple[Array, Array]:
        return self.box_actions(np.tanh(self._actor(self.features(observations))), action_noise)

    def update(self, gradient_steps: int, batch_size: int) -> None:
        model = self.model
        actor_losses, critic_losses = [], []
        for _ in range(gradient_steps):
            model._n_updates += 1
            batch = self.sample(batch_size)
            next_values = self._critics.lowest_target_value(
                batch.next_observations, self._next_actions(batch)
            )
            critic_losses.append(self._critics.fit(batch, next_values, loss_scale=1.0))
            if model._n_updates % model.policy_delay == 0:
                actor_losses.append(self._improve_actor(batch))
                self._critics.update_targets(model.tau)
                self._target_weights.move_towards(self.acting_weights, model.tau)
        self.record_means(actor_loss=actor_losses, critic_loss=critic_losses)

    def _next_actions(self, batch: Batch) -> Array:
        noise = th.empty(batch.actions.shape[::-1]).normal_(0, self.model.target_policy_noise).numpy().T
        limit = float(self.model.target_noise_clip)
        return (np.tanh(self._target_actor(batch.next_observations)) + noise.clip(-limit, limit)).clip(-1, 1)

    def _improve_actor(self, batch: Batch) -> float:
        critic = self._critics.networks[0]
        actions = np.tanh(self._actor(batch.observations))
        values = critic(batch.observations, actions)
        action_gradient = critic.input_gradient(np.full_like(values, -1 / values.size), len(actions))
        self._actor.backward(action_gradient * (1 - actions * actions))
        self._actor_adam.step()
        return -mean(values)
