"""Trust Region Policy Optimization (Schulman et al., 2015).

At the old policy, the Hessian of the KL divergence is the Fisher matrix. So its product with a direction
is one pass forward along that direction and one pass backward, with no second derivatives.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from rlframe.algos.fast.batches import Features
from rlframe.algos.fast.distributions import Categorical, Gaussian
from rlframe.algos.fast.mlp import Mlp
from rlframe.algos.fast.noise import Noise
from rlframe.algos.fast.on_policy import FastOnPolicy, Minibatch, standardised
from rlframe.algos.fast.weights import parameters_of
from rlframe.engine.compiler import Vector
from rlframe.engine.ops import zeros

_SOLVED = 1e-10  # the squared residual at which sb3-contrib's solver stops


class FastTRPO(FastOnPolicy):
    def flatten_networks(self) -> None:
        """The optimiser moves only the critic. The actor's order is sb3-contrib's, for its random start."""
        self.actor_weights = self.flatten([*self.log_std, *parameters_of(self.actor_stacks)])
        self.optimizer = self.optimise(parameters_of(self.critic_stacks), self.model.policy.optimizer)
        self._actor_for = lru_cache(1)(lambda samples: _Actor(self, samples))
        self._critic_for = lru_cache(4)(lambda samples: _Critic(self, samples))

    def train(self) -> None:
        model, steps = self.model, []
        self.begin_training()
        for whole in self.minibatches(None):
            observations, *fields = whole.part(slice(None, None, model.sub_sampling_factor))
            steps.append(self._improve_actor(Minibatch(observations, *map(np.ascontiguousarray, fields))))
        value_losses = [
            self._critic_for(len(batch.returns)).fit(batch)
            for _ in range(model.n_critic_updates)
            for batch in self.minibatches(model.batch_size)
        ]
        model._n_updates += 1
        objectives, divergences, successes = map(list, zip(*steps, strict=True))
        self.record(
            policy_objective=objectives,
            kl_divergence_loss=divergences,
            is_line_search_success=successes,
            value_loss=value_losses,
        )
        self.record_policy()

    def _improve_actor(self, batch: Minibatch) -> tuple[float, float, bool]:
        """Returns the objective, the KL divergence, and whether the line search found a step."""
        model, weights, actor = self.model, self.actor_weights, self._actor_for(len(batch.actions))
        advantages = standardised(batch.advantages) if model.normalize_advantage else batch.advantages
        actor.features.write(batch.observations)
        gains = advantages * actor.ratios(batch)
        objective, gradient = float(gains.mean()), actor.gradient(batch, gains / len(gains))
        divergence_from_old = actor.remember_distribution()

        def curvature(direction: Vector) -> Vector:
            return actor.fisher_product(direction) + float(model.cg_damping) * direction

        direction = _conjugate_gradient(curvature, gradient, model.cg_max_steps)
        length = math.sqrt(2 * model.target_kl / _dot(direction, curvature(direction)))
        original = weights.values.copy()
        for _ in range(model.line_search_max_iter):
            weights.values[:] = original + length * direction
            new_objective, divergence = (
                float((advantages * actor.ratios(batch)).mean()),
                divergence_from_old(),
            )
            if divergence < model.target_kl and new_objective > objective:
                return new_objective, divergence, True
            length *= float(model.line_search_shrinking_factor)
        weights.values[:] = original
        return objective, 0.0, False


class _Actor:
    """As in sb3-contrib, a Gaussian's divergence is the mean over its dimensions, and not the sum."""

    def __init__(self, algorithm: FastTRPO, samples: int) -> None:
        self._weights, stacks = algorithm.actor_weights, algorithm.actor_stacks
        self.features = Features(algorithm.model.observation_space, samples)
        self._network = network = Mlp(self._weights.layers(stacks), self.features.rows, samples)
        self._distribution, self._direction = (
            algorithm.distribution_over(network),
            zeros(self._weights.values.size),
        )
        self._forward = algorithm.plan(network.forward())
        self._along_direction = algorithm.plan(
            network.derivative_along(self._weights.layers(stacks, self._direction))
        )
        self._backward = algorithm.plan(network.backward(), network.weight_gradients())

    def ratios(self, batch: Minibatch) -> Vector:
        self._forward.run()
        self._distribution.score(batch.actions)
        return np.exp(self._distribution.log_probs - batch.old_log_probs)

    def gradient(self, batch: Minibatch, log_prob_gradient: Vector) -> Vector:
        self._distribution.backward(batch.actions, log_prob_gradient, 0.0)
        self._backward.run()
        return self._weights.gradients.copy()

    def fisher_product(self, direction: Vector) -> Vector:
        network, distribution, samples = self._network, self._distribution, self._network.samples
        self._direction[:] = direction
        self._along_direction.run()
        changes = network.output_gradient[:, :samples]
        network.output_gradient[:, samples:] = 0
        if isinstance(distribution, Categorical):
            parts = (
                np.split(each, distribution.bounds[1:-1])
                for each in (changes, distribution.probs[:, :samples])
            )
            for change, probs in zip(*parts, strict=True):
                change[:] = probs * (change - (probs * change).sum(0)) / samples
        else:
            assert isinstance(distribution, Gaussian)
            changes *= np.exp(-2 * distribution.log_stds[:, :1]) / changes.size
            self._weights.gradients[: len(changes)] = 2 * direction[: len(changes)] / len(changes)
        self._backward.run()
        return self._weights.gradients.copy()

    def remember_distribution(self) -> Callable[[], float]:
        """Returns a function for the mean KL divergence of the latest pass from this one."""
        distribution, samples = self._distribution, self._network.samples
        if isinstance(distribution, Categorical):
            probs, logs = distribution.probs[:, :samples], distribution.logs[:, :samples]
            old_logs = logs.copy()
            return lambda: float((probs * (logs - old_logs)).sum()) / samples
        assert isinstance(distribution, Gaussian)
        means, log_stds = self._network.outputs[:, :samples], distribution.log_stds[:, :1]
        old_means, old_log_stds = means.copy(), log_stds.copy()

        def divergence() -> float:
            shifts, log_ratios = (means - old_means) * np.exp(-old_log_stds), 2 * (log_stds - old_log_stds)
            return 0.5 * float((shifts * shifts + np.expm1(log_ratios) - log_ratios).mean())

        return divergence


class _Critic:
    def __init__(self, algorithm: FastTRPO, samples: int) -> None:
        self._optimizer, self._features = (
            algorithm.optimizer,
            Features(algorithm.model.observation_space, samples),
        )
        layers = self._optimizer.weights.layers(algorithm.critic_stacks)
        self._network = network = Mlp(layers, self._features.rows, samples)
        self._forward = algorithm.plan(network.forward())
        self._backward = algorithm.plan(network.backward(), network.weight_gradients())

    def fit(self, batch: Minibatch) -> float:
        """One step on the mean squared error, which it returns."""
        samples = self._network.samples
        self._features.write(batch.observations)
        self._forward.run()
        errors = self._network.outputs[0, :samples] - batch.returns
        self._network.output_gradient[0, :samples] = errors * (2 / samples)
        self._backward.run()
        self._optimizer.step()
        return _dot(errors, errors) / samples


def _conjugate_gradient(times: Callable[[Vector], Vector], wanted: Vector, most_steps: int) -> Vector:
    """Comes close to the x for which `times(x) == wanted`."""
    x = 1e-4 * Noise(len(wanted)).normal()
    residual = wanted - times(x)
    direction, error = residual, _dot(residual, residual)
    for _ in range(most_steps):
        if error < _SOLVED:
            break
        product = times(direction)
        length = error / _dot(direction, product)
        x, residual = x + length * direction, residual - length * product
        earlier_error, error = error, _dot(residual, residual)
        direction = residual + error / earlier_error * direction
    return x


def _dot(first: Vector, second: Vector) -> float:
    """Avoids BLAS, whose result would depend on its number of threads."""
    return float(np.add.reduce(first * second))
