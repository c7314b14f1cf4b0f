"""SAC's update."""

import math
from typing import NamedTuple, cast

import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN

from rlframe.algos.fast.engine import HALF_LOG_TWO_PI, mean, require_numbers, standard_normal
from rlframe.algos.fast.kernels import Array, tanh
from rlframe.algos.fast.mlp import Mlp, Stack, parameters_of, stacks_of
from rlframe.algos.fast.off_policy import Batch, Critics, OffPolicyEngine

SQUASH_EPSILON = 1e-6


class SquashedSample(NamedTuple):
    """tanh(mean + std * noise), with what its log-probability and gradient need."""

    actions: Array
    noise: Array
    offset: Array
    log_std: Array
    raw_log_std: Array

    @classmethod
    def of(cls, head: Array, noise: Array) -> "SquashedSample":
        require_numbers(head)
        centre, raw_log_std = head[: len(noise)], head[len(noise) :]
        log_std = np.minimum(np.maximum(raw_log_std, LOG_STD_MIN), LOG_STD_MAX)
        offset = np.exp(log_std) * noise
        return cls(tanh(centre + offset), noise, offset, log_std, raw_log_std)

    def log_prob(self) -> Array:
        squash = np.log(1 - self.actions * self.actions + SQUASH_EPSILON)
        return (-0.5 * self.noise * self.noise - self.log_std - HALF_LOG_TWO_PI - squash).sum(axis=0)

    def head_gradient(self, action_gradient: Array, log_prob_gradient: float) -> Array:
        slope = 1 - self.actions * self.actions
        centre = slope * (action_gradient + 2 * log_prob_gradient * self.actions / (slope + SQUASH_EPSILON))
        log_std = (centre * self.offset - log_prob_gradient) * (self.log_std == self.raw_log_std)
        return np.concatenate((centre, log_std))


class SacEngine(OffPolicyEngine):
    default_batch_size = 64

    def __init__(self, model: SAC) -> None:
        super().__init__(model)
        actor = model.actor
        heads = cast(Stack, [actor.mu, actor.log_std])  # both are Linear without gSDE
        stacks = [*stacks_of(actor.latent_pi), heads]
        self._actor_adam = self.optimise(parameters_of(stacks), "actor.optimizer")
        self.acting_weights = self._actor_adam.weights
        self._actor = Mlp(stacks, actor.activation_fn, self.acting_weights)
        self._critics = Critics(self)
        self._entropy_adam = None
        if model.ent_coef_optimizer is not None and model.log_ent_coef is not None:
            self._entropy_adam = self.optimise([model.log_ent_coef], "ent_coef_optimizer")

    def explore(self, observations: Array, action_noise: ActionNoise | None) -> tuple[Array, Array]:
        head = self._actor(self.features(observations))
        sample = SquashedSample.of(head, standard_normal(head[: len(head) // 2]))
        return self.box_actions(sample.actions, action_noise)

    def update(self, gradient_steps: int, batch_size: int) -> None:
        model = self.model
        ent_coefs, ent_coef_losses, actor_losses, critic_losses = [], [], [], []
        for step in range(gradient_steps):
            batch = self.sample(batch_size)
            # SB3 draws for the current observations first, but their pass must be the actor's latest.
            noise, next_noise = standard_normal(batch.actions), standard_normal(batch.actions)
            following = SquashedSample.of(self._actor(batch.next_observations), next_noise)
            ent_coef = self._ent_coef()
            ent_coefs.append(ent_coef)

            next_values = self._critics.lowest_target_value(batch.next_observations, following.actions)
            next_values -= ent_coef * following.log_prob()
            critic_losses.append(self._critics.fit(batch, next_values, loss_scale=0.5))

            mean_log_prob, mean_value = self._improve_actor(batch, noise, ent_coef)
            actor_losses.append(ent_coef * mean_log_prob - mean_value)

            if self._entropy_adam is not None:
                log_ent_coef = self._entropy_adam.weights
                gradient = -(mean_log_prob + model.target_entropy)
                ent_coef_losses.append(float(log_ent_coef.values[0]) * gradient)
                log_ent_coef.gradients[0] = gradient
                self._entropy_adam.step()
            if step % model.target_update_interval == 0:
                self._critics.update_targets(model.tau)
        model._n_updates += gradient_steps
        self.record_means(
            ent_coef=ent_coefs,
            actor_loss=actor_losses,
            critic_loss=critic_losses,
            ent_coef_loss=ent_coef_losses,
        )

    def _ent_coef(self) -> float:
        if self._entropy_adam is None:
            return self.model.ent_coef_tensor.item()
        return math.exp(self._entropy_adam.weights.values[0])

    def _improve_actor(self, batch: Batch, noise: Array, ent_coef: float) -> tuple[float, float]:
        """One step. Returns the mean log-probability and the mean value of the actions drawn."""
        sample = SquashedSample.of(self._actor(batch.observations), noise)
        critics = self._critics.networks
        values = np.concatenate([q(batch.observations, sample.actions) for q in critics])
        lowest, samples = values.argmin(axis=0)[None], values.shape[1]
        action_gradient = np.zeros_like(sample.actions)
        for index, critic in enumerate(critics):
            value_gradient = (lowest == index) * np.float32(-1 / samples)
            action_gradient += critic.input_gradient(value_gradient, len(noise))
        self._actor.backward(sample.head_gradient(action_gradient, ent_coef / samples))
        self._actor_adam.step()
        return mean(sample.log_prob()), mean(values.min(axis=0))
