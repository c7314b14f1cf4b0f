"""Soft Actor-Critic (Haarnoja et al., 2018), and its actor, which TQC shares.

In the kernels, `s` is the index of a sample in the batch.
"""

import inspect
import math
from abc import ABC, abstractmethod

import numpy as np

from rlframe.algos.fast.batches import ReplayBatch
from rlframe.algos.fast.mlp import Mlp, matrix, require_number
from rlframe.algos.fast.noise import HALF_LOG_TWO_PI, Noise, StateDependentNoise, offsets
from rlframe.algos.fast.off_policy import Critics, FastOffPolicy, squared_errors
from rlframe.algos.fast.optimizers import FlatOptimizer
from rlframe.algos.fast.weights import Stack, parameters_of, stacks_of
from rlframe.engine.compiler import Matrix, Vector, helper, kernel


class FastSAC(FastOffPolicy):
    def set_up(self) -> None:
        model = self.model
        self.actor = StateDependentActor(self) if model.use_sde else GaussianActor(self)
        self.critics = Critics(self)
        self._entropy_optimizer = None
        if model.ent_coef_optimizer is not None:
            self._entropy_optimizer = self.optimise([model.log_ent_coef], model.ent_coef_optimizer)

    def explore(self) -> np.ndarray:
        return self.actor.explore()

    def prepare(self, batch: ReplayBatch) -> None:
        self.actor.prepare(batch)
        self.critics.prepare(batch)
        self._targets = np.zeros(batch.size, np.float32)

    def update(self, gradient_steps: int) -> None:
        model, batch, actor, critics = self.model, self.batch, self.actor, self.critics
        ent_coefs, ent_coef_losses, actor_losses, critic_losses = [], [], [], []
        for step in range(gradient_steps):
            model._n_updates += 1
            batch.sample()
            actor.draw_noise()
            ent_coef = self._ent_coef()
            ent_coefs.append(ent_coef)

            actor.act_on_next()
            critics.evaluate_next()
            critic_losses.append(self.critic_loss(ent_coef))
            critics.step()

            mean_log_prob = actor.act_on_current()
            critics.evaluate_for_actor()
            actor_losses.append(ent_coef * mean_log_prob + self.value_loss())
            critics.backward_to_actions()
            actor.step(critics.action_gradient, log_prob_gradient=ent_coef / batch.size)

            if self._entropy_optimizer is not None:
                log_ent_coef = self._entropy_optimizer.weights
                log_ent_coef.gradients[0] = gradient = -(mean_log_prob + model.target_entropy)
                ent_coef_losses.append(log_ent_coef.values.item() * gradient)
                self._entropy_optimizer.step()
            if model.is_target_update_due(step):
                critics.update_targets(model.tau)
        self.record(
            ent_coef=ent_coefs,
            actor_loss=actor_losses,
            critic_loss=critic_losses,
            ent_coef_loss=ent_coef_losses,
        )

    def critic_loss(self, ent_coef: float) -> float:
        """Call after `critics.evaluate_next`. Returns the loss, and writes `critics.gradient`."""
        batch, critics = self.batch, self.critics
        _soft_targets(
            critics.values, self.actor.log_probs, ent_coef, batch.rewards, batch.bootstrap, self._targets
        )
        critics.evaluate()
        return squared_errors(critics.values, self._targets, 0.5, critics.gradient)

    def value_loss(self) -> float:
        """The critics' part of the actor's loss, with its gradient."""
        return _minus_lowest_value(self.critics.values, self.batch.size, self.critics.gradient)

    def _ent_coef(self) -> float:
        if self._entropy_optimizer is None:
            return self.model.ent_coef_tensor.item()
        return math.exp(self._entropy_optimizer.weights.values[0])


@kernel
def _soft_targets(
    next_values: Matrix,
    next_log_probs: Vector,
    ent_coef: float,
    rewards: Vector,
    bootstrap: Vector,
    out: Vector,
) -> None:
    for s in range(len(out)):
        lowest = next_values[0, s]
        for critic in range(1, len(next_values)):
            lowest = np.minimum(lowest, next_values[critic, s])
        out[s] = rewards[s] + bootstrap[s] * (lowest - ent_coef * next_log_probs[s])


@kernel
def _minus_lowest_value(values: Matrix, samples: int, gradient: Matrix) -> float:
    loss = 0.0
    for s in range(samples):
        lowest = 0
        for critic in range(len(values)):
            gradient[critic, s] = 0
            lowest = critic if values[critic, s] < values[lowest, s] else lowest
        gradient[lowest, s] = -1 / samples
        loss -= values[lowest, s]
    return loss / samples


SQUASH_EPSILON = 1e-6
_LARGEST_ACTION = 1 - 2.0**-23  # to which SB3 clips an action before it undoes the tanh


class SquashedActor(ABC):
    """An actor whose action is tanh(mean + std * noise).

    Acting on a batch overwrites `log_probs` and the batch's actions, which the critics then read.
    """

    optimizer: FlatOptimizer
    log_probs: Vector

    @abstractmethod
    def explore(self) -> np.ndarray: ...

    @abstractmethod
    def prepare(self, batch: ReplayBatch) -> None: ...

    @abstractmethod
    def draw_noise(self) -> None:
        """Draws the noise for one update, in SB3's order."""

    @abstractmethod
    def act_on_next(self) -> None: ...

    @abstractmethod
    def act_on_current(self) -> float:
        """Returns the mean log-probability."""

    @abstractmethod
    def step(self, action_gradient: Matrix, log_prob_gradient: float) -> None:
        """Makes an optimiser step on these gradients of the latest `act_on_current`."""


class GaussianActor(SquashedActor):
    """The network gives the means, and below them the log standard deviations."""

    def __init__(self, algorithm: FastOffPolicy) -> None:
        actor, self._plan = algorithm.model.actor, algorithm.plan
        stacks = [
            *stacks_of(actor.latent_pi),
            Stack([stacks_of(each)[0].linears[0] for each in (actor.mu, actor.log_std)]),
        ]
        self.optimizer = algorithm.optimise(parameters_of(stacks), actor.optimizer)
        self._layers = self.optimizer.weights.layers(stacks)

        self._constants = vars(inspect.getmodule(actor))  # where users change the bounds of log_std
        envs, self._size = algorithm.model.n_envs, len(self._layers[-1].weight) // 2
        self._explorer = Mlp(self._layers, algorithm.last_observations.rows, envs)
        self._explorer_forward = self._plan(self._explorer.forward())
        self._explorer_noise = Noise(envs, self._size)
        self._explored = matrix(self._size, envs), np.zeros(envs, np.float32)

    def _sample(self, network: Mlp, noise: Matrix, actions: Matrix, log_probs: Vector) -> float:
        low, high = self._constants["LOG_STD_MIN"], self._constants["LOG_STD_MAX"]
        mean_log_prob = _sample(network.outputs, low, high, noise, actions, log_probs)
        require_number(mean_log_prob)
        return mean_log_prob

    def explore(self) -> np.ndarray:
        self._explorer_forward.run()
        actions, log_probs = self._explored
        self._sample(self._explorer, self._explorer_noise.normal(), actions, log_probs)
        return actions[:, : len(log_probs)].T.copy()

    def prepare(self, batch: ReplayBatch) -> None:
        self._batch, self.log_probs = batch, np.zeros(batch.size, np.float32)
        self._network = network = Mlp(self._layers, batch.current.rows, batch.size)
        self._forward, self._forward_next = (
            self._plan(network.forward()),
            self._plan(network.forward(batch.next.rows)),
        )
        self._backward = self._plan(network.backward(), network.weight_gradients())
        self._noise, self._next_noise = Noise(batch.size, self._size), Noise(batch.size, self._size)

    def draw_noise(self) -> None:
        self._noise.normal()
        self._next_noise.normal()

    def act_on_next(self) -> None:
        self._forward_next.run()
        self._sample(self._network, self._next_noise.values, self._batch.next.actions, self.log_probs)

    def act_on_current(self) -> float:
        self._forward.run()
        return self._sample(self._network, self._noise.values, self._batch.current.actions, self.log_probs)

    def step(self, action_gradient: Matrix, log_prob_gradient: float) -> None:
        _sample_backward(
            self._network.outputs, self._constants["LOG_STD_MIN"], self._constants["LOG_STD_MAX"],
            self._noise.values, self._batch.current.actions, action_gradient, log_prob_gradient,
            self._network.output_gradient,
        )  # fmt: skip
        self._backward.run()
        self.optimizer.step()


@helper
def _tanh(x: float) -> np.float32:
    """Rounds as the C library's does, in half its time. Near 1, each bit shows in the log-probability."""
    return np.float32(1 - 2 / (math.exp(2 * np.float64(x)) + 1))


@kernel
def _sample(
    outputs: Matrix, low: float, high: float, noise: Matrix, actions: Matrix, log_probs: Vector
) -> float:
    samples, size = noise.shape
    total = 0.0
    for s in range(samples):
        log_prob = 0.0
        for a in range(size):
            log_std = np.minimum(np.maximum(outputs[size + a, s], np.float32(low)), np.float32(high))
            actions[a, s] = action = _tanh(outputs[a, s] + math.exp(log_std) * noise[s, a])
            log_prob += -0.5 * noise[s, a] ** 2 - log_std - HALF_LOG_TWO_PI
            log_prob -= math.log(np.float32(1) - action * action + np.float32(SQUASH_EPSILON))
        log_probs[s] = log_prob
        total += log_prob
    return total / samples


@kernel
def _sample_backward(
    outputs: Matrix, low: float, high: float, noise: Matrix, actions: Matrix,
    action_gradient: Matrix, log_prob_gradient: float, out: Matrix,
) -> None:  # fmt: skip
    samples, size = noise.shape
    for a in range(size):
        for s in range(samples):
            action, log_std = actions[a, s], outputs[size + a, s]
            slope = np.float32(1) - action * action
            out[a, s] = slope * (
                action_gradient[a, s] + log_prob_gradient * 2 * action / (slope + SQUASH_EPSILON)
            )
            is_free = low <= log_std <= high
            out[size + a, s] = (
                out[a, s] * math.exp(log_std) * noise[s, a] - log_prob_gradient if is_free else 0
            )


class StateDependentActor(SquashedActor):
    """With gSDE. The network gives the means, which are clipped."""

    def __init__(self, algorithm: FastOffPolicy) -> None:
        self._actor, self._plan = algorithm.model.actor, algorithm.plan
        *hidden, head = stacks_of(self._actor.latent_pi, self._actor.mu)
        clip = self._actor.mu[-1] if head.activation else None
        self._high: float = clip.max_val if clip else math.inf
        self._low: float = clip.min_val if clip else -math.inf
        stacks = [*hidden, Stack(head.linears)]
        self.optimizer = algorithm.optimise(
            [*parameters_of(stacks), self._actor.log_std], self._actor.optimizer
        )
        self._layers = self.optimizer.weights.layers(stacks)
        self._explorer = Mlp(
            self._layers, algorithm.last_observations.rows, algorithm.model.n_envs, with_latent=True
        )
        self._explorer_forward = self._plan(self._explorer.forward())

    def explore(self) -> np.ndarray:
        explorer = self._explorer
        self._explorer_forward.run()
        means = explorer.outputs[:, : explorer.samples].T.clip(self._low, self._high)
        actions = np.tanh(offsets(self._actor.action_dist, explorer) + means)
        require_number(actions.sum())
        return actions

    def prepare(self, batch: ReplayBatch) -> None:
        self._batch, self.log_probs = batch, np.zeros(batch.size, np.float32)
        self._network = network = Mlp(self._layers, batch.current.rows, batch.size, with_latent=True)
        self._forward, self._forward_next = (
            self._plan(network.forward()),
            self._plan(network.forward(batch.next.rows)),
        )
        self._backward = self._plan(network.backward(), network.weight_gradients())
        log_std = self.optimizer.weights.arrays(self._actor.log_std)
        self._noise = StateDependentNoise(self._actor.action_dist, *log_std, network, self._plan, draws=True)

    def draw_noise(self) -> None:
        self._noise.refresh()

    def act_on_next(self) -> None:
        self._forward_next.run()
        self._act(self._batch.next.actions)

    def act_on_current(self) -> float:
        self._forward.run()
        return self._act(self._batch.current.actions)

    def _act(self, actions: Matrix) -> float:
        noise = self._noise
        noise.forward()
        mean = _sample_with_sde(
            self._network.outputs,
            self._low,
            self._high,
            noise.offsets.outputs,
            noise.variances.outputs,
            actions,
            self.log_probs,
        )
        require_number(mean)
        return mean

    def step(self, action_gradient: Matrix, log_prob_gradient: float) -> None:
        network, noise = self._network, self._noise
        _sample_with_sde_backward(
            network.outputs, self._low, self._high, noise.variances.outputs, self._batch.current.actions,
            network.samples, action_gradient, log_prob_gradient,
            network.output_gradient, noise.offsets.output_gradient, noise.variances.output_gradient,
        )  # fmt: skip
        noise.backward()
        self._backward.run()
        self.optimizer.step()


@kernel
def _sample_with_sde(
    means: Matrix,
    low: float,
    high: float,
    offsets: Matrix,
    variances: Matrix,
    actions: Matrix,
    log_probs: Vector,
) -> float:
    total = 0.0
    for s in range(len(log_probs)):
        log_prob = 0.0
        for a in range(len(actions)):
            mean = np.minimum(np.maximum(means[a, s], np.float32(low)), np.float32(high))
            actions[a, s] = _tanh(mean + offsets[a, s])
            clipped = np.minimum(np.maximum(actions[a, s], -_LARGEST_ACTION), _LARGEST_ACTION)
            log_prob -= 0.5 * (math.atanh(clipped) - mean) ** 2 / variances[a, s] + HALF_LOG_TWO_PI
            log_prob -= 0.5 * math.log(variances[a, s]) + math.log(1 - clipped * clipped + SQUASH_EPSILON)
        log_probs[s] = log_prob
        total += log_prob
    return total / len(log_probs)


@kernel
def _sample_with_sde_backward(
    means: Matrix, low: float, high: float, variances: Matrix, actions: Matrix,
    samples: int, action_gradient: Matrix, log_prob_gradient: float,
    mean_gradient: Matrix, offset_gradient: Matrix, variance_gradient: Matrix,
) -> None:  # fmt: skip
    for a in range(len(actions)):
        for s in range(samples):
            action, variance = np.float64(actions[a, s]), variances[a, s]
            clipped, slope = min(max(action, -_LARGEST_ACTION), _LARGEST_ACTION), 1 - action * action
            pull = (math.atanh(clipped) - min(max(means[a, s], low), high)) / variance
            gradient = action_gradient[a, s] * slope
            if clipped == action:
                gradient += log_prob_gradient * (2 * action * slope / (slope + SQUASH_EPSILON) - pull)
            offset_gradient[a, s] = gradient
            mean_gradient[a, s] = gradient + log_prob_gradient * pull if low < means[a, s] < high else 0
            variance_gradient[a, s] = log_prob_gradient * 0.5 * (pull * pull - 1 / variance)
