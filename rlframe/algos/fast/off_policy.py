"""What the replay-based engines share: batches, critics and action selection."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.noise import ActionNoise

from rlframe.algos.fast.engine import Engine, mean
from rlframe.algos.fast.kernels import Array
from rlframe.algos.fast.mlp import Mlp, parameters_of, stacks_of
from rlframe.algos.fast.sampling import sample_arrays
from rlframe.algos.fast.weights import FlatWeights


class Batch(NamedTuple):
    """Each field is (features, samples). `bootstrap` is the discount, or zero at a terminal state."""

    observations: Array
    actions: Array
    next_observations: Array
    rewards: Array
    bootstrap: Array


class OffPolicyEngine(Engine, ABC):
    shadows = ("train", "_sample_action")
    default_batch_size = 100
    acting_weights: FlatWeights

    @abstractmethod
    def update(self, gradient_steps: int, batch_size: int) -> None:
        """Make the updates, count them and log their losses."""

    @abstractmethod
    def explore(self, observations: Array, action_noise: ActionNoise | None) -> tuple[Array, Array]:
        """The actions for the env, and the same as the replay buffer stores them."""

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        model = self.model
        batch_size = batch_size or self.default_batch_size
        if not self.can_train():
            type(model).train(model, gradient_steps, batch_size)
            return
        model._update_learning_rate([adam.optimizer for _, adam in self._adams])
        self.update(gradient_steps, batch_size)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[Array, Array]:
        model = self.model
        if model.num_timesteps < learning_starts or not self.can_act(self.acting_weights):
            return type(model)._sample_action(model, learning_starts, action_noise, n_envs)
        return self.explore(model._last_obs, action_noise)

    def sample(self, batch_size: int) -> Batch:
        model = self.model
        observations, actions, following, dones, rewards, discounts = sample_arrays(
            model.replay_buffer, batch_size, model._vec_normalize_env
        )
        bootstrap = (1 - dones.T) * (float(model.gamma) if discounts is None else discounts.T)
        return Batch(self.features(observations), actions.T, self.features(following), rewards.T, bootstrap)

    def box_actions(self, squashed: Array, action_noise: ActionNoise | None) -> tuple[Array, Array]:
        """Finish `explore` for an actor whose output lies in [-1, 1]."""
        scaled = np.ascontiguousarray(squashed.T).reshape(-1, *self.model.action_space.shape)
        if action_noise is not None:
            scaled = np.clip(scaled + action_noise(), -1, 1)
        return self.model.policy.unscale_action(scaled), scaled


class Critics:
    """The Q-networks of SAC or TD3, with their targets."""

    def __init__(self, engine: Engine) -> None:
        policy = engine.model.policy
        online, target = policy.critic, policy.critic_target
        self._adam = engine.optimise(parameters_of(stacks_of(*online.q_networks)), "critic.optimizer")
        self._target_weights = engine.flatten(parameters_of(stacks_of(*target.q_networks)))
        activation = policy.activation_fn
        self.networks = [Mlp(stacks_of(q), activation, self._adam.weights) for q in online.q_networks]
        self._targets = [Mlp(stacks_of(q), activation, self._target_weights) for q in target.q_networks]

    def lowest_target_value(self, observations: Array, actions: Array) -> Array:
        return np.minimum.reduce([target(observations, actions) for target in self._targets])

    def fit(self, batch: Batch, next_values: Array, loss_scale: float) -> float:
        """One step on `loss_scale` times the sum of the critics' mean squared errors, which it returns."""
        targets = batch.rewards + batch.bootstrap * next_values
        loss = 0.0
        for network in self.networks:
            errors = network(batch.observations, batch.actions) - targets
            loss += loss_scale * mean(errors * errors)
            network.backward(errors * (2 * loss_scale / errors.size))
        self._adam.step()
        return loss

    def update_targets(self, tau: float) -> None:
        self._target_weights.move_towards(self._adam.weights, tau)
