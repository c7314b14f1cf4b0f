"""What PPO, A2C and TRPO share: the policy's passes, during rollouts and over minibatches."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.utils import explained_variance

from rlframe.algos.fast.algorithm import FastAlgorithm
from rlframe.algos.fast.batches import Features, as_arrays
from rlframe.algos.fast.coverage import is_stock
from rlframe.algos.fast.distributions import Categorical, Distribution, Gaussian, StateDependentGaussian
from rlframe.algos.fast.mlp import Mlp
from rlframe.algos.fast.weights import parameters_of, stacks_of
from rlframe.engine.compiler import Matrix, Vector, kernel


class Minibatch(NamedTuple):
    observations: Any
    actions: Matrix
    old_values: Vector
    old_log_probs: Vector
    advantages: Vector
    returns: Vector

    @classmethod
    def of(cls, samples: Any) -> "Minibatch":
        fields = (
            samples.actions,
            samples.old_values,
            samples.old_log_prob,
            samples.advantages,
            samples.returns,
        )
        actions, *numbers = (np.ascontiguousarray(as_arrays(each), np.float32) for each in fields)
        numbers = [each.reshape(len(actions)) for each in numbers]
        return cls(as_arrays(samples.observations), actions.reshape(len(actions), -1), *numbers)

    def part(self, rows: slice) -> "Minibatch":
        whole = self.observations
        observations = {key: whole[key][rows] for key in whole} if isinstance(whole, dict) else whole[rows]
        return Minibatch(observations, *[each[rows] for each in self[1:]])


class FastOnPolicy(FastAlgorithm):
    def set_up(self) -> None:
        policy = self.model.policy
        self.actor_stacks = stacks_of(policy.mlp_extractor.policy_net, policy.action_net)
        self.critic_stacks = stacks_of(policy.mlp_extractor.value_net, policy.value_net)
        self.log_std = [policy.log_std] if isinstance(self.model.action_space, spaces.Box) else []
        self.flatten_networks()
        self.passes_for = lru_cache(4)(lambda samples: ActorCritic(self, samples))
        self._collector = ActorCritic(self, self.model.n_envs)

    def flatten_networks(self) -> None:
        parameters = parameters_of(self.actor_stacks, self.critic_stacks) + self.log_std
        self.optimizer = self.optimise(parameters, self.model.policy.optimizer)
        self.actor_weights = self.optimizer.weights

    def distribution_over(self, actor: Mlp) -> Distribution:
        space, policy = self.model.action_space, self.model.policy
        if not isinstance(space, spaces.Box):
            return Categorical(
                actor, np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
            )
        log_std = self.actor_weights.arrays(policy.log_std)
        if self.model.use_sde:
            return StateDependentGaussian(actor, *log_std, policy.action_dist, self.plan)
        return Gaussian(actor, *log_std)

    def has_a_row_for_each_env(self, observations: Any) -> bool:
        first = next(iter(observations.values())) if isinstance(observations, dict) else observations
        return len(first) == self.model.n_envs

    def forward(self, observations: Any) -> tuple[np.ndarray, ...]:
        """Replaces the policy's `forward` during a rollout."""
        values, distribution = self.predict_values(observations), self._collector.distribution
        actions = distribution.sample().reshape(-1, *self.model.action_space.shape)
        return actions, values, distribution.log_probs.copy()

    def predict_values(self, observations: Any) -> np.ndarray:
        self._collector.forward(observations)
        return self._collector.values[:, None].copy()

    def minibatches(self, size: int | None) -> Iterator[Minibatch]:
        buffer = self.model.rollout_buffer
        if size is None or not is_stock(buffer, "get", "_get_samples"):
            yield from map(Minibatch.of, buffer.get(size))
        else:  # the same shuffle, with one trip through torch
            (whole,) = map(Minibatch.of, buffer.get(None))
            yield from (whole.part(slice(at, at + size)) for at in range(0, len(whole.actions), size))

    def record_policy(self) -> None:
        buffer, record = self.model.rollout_buffer, self.model.logger.record
        record("train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel()))
        for log_std in self.log_std:
            record("train/std", float(np.exp(self.actor_weights.arrays(log_std)[0]).mean()))


class ActorCritic:
    """The policy's passes over a fixed number of samples. A loss fills the two gradients."""

    def __init__(self, algorithm: FastOnPolicy, samples: int) -> None:
        self._model, self._optimizer = model, optimizer = algorithm.model, algorithm.optimizer
        self._features = Features(model.observation_space, samples)
        self._action_size = get_action_dim(model.action_space)
        inputs, actor_layers = self._features.rows, algorithm.actor_weights.layers(algorithm.actor_stacks)
        self._actor = actor = Mlp(actor_layers, inputs, samples, with_latent=model.use_sde)
        self._critic = critic = Mlp(optimizer.weights.layers(algorithm.critic_stacks), inputs, samples)
        self._forward = algorithm.plan(actor.forward() + critic.forward())
        self._backward = algorithm.plan(
            actor.backward() + critic.backward(), actor.weight_gradients() + critic.weight_gradients()
        )
        self.distribution = algorithm.distribution_over(actor)
        self.values, self.log_probs = critic.outputs[0, :samples], self.distribution.log_probs
        self.value_gradient, self.log_prob_gradient = (
            critic.output_gradient[0, :samples],
            np.zeros(samples, np.float32),
        )

    def forward(self, observations: Any) -> None:
        self._features.write(observations)
        self._forward.run()

    def evaluate_actions(self, batch: Minibatch) -> float:
        """Fills `values` and `log_probs`, and returns the mean entropy."""
        if batch.actions.shape[1] != self._action_size:
            raise ValueError(f"The rollout buffer's actions do not fit {self._model.action_space}.")
        self.forward(batch.observations)
        return self.distribution.score(batch.actions)

    def step(self, batch: Minibatch) -> None:
        """Makes an optimiser step on `value_gradient` and `log_prob_gradient`, with the entropy bonus."""
        self.distribution.backward(batch.actions, self.log_prob_gradient, -self._model.ent_coef)
        self._backward.run()
        self._optimizer.weights.clip_gradient_norm(self._model.max_grad_norm)
        self._optimizer.step()


def standardised(advantages: Vector) -> Vector:
    out = np.empty_like(advantages)
    _standardise(advantages, out)
    return out


@kernel
def _standardise(values: Vector, out: Vector) -> None:
    mean = variance = 0.0
    for value in values:
        mean += value / len(values)
    for value in values:
        variance += (value - mean) ** 2 / (len(values) - 1)
    for index in range(len(values)):
        out[index] = (values[index] - mean) / (math.sqrt(variance) + 1e-8)
