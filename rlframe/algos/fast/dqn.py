"""Deep Q-learning (Mnih et al., 2015). The model's `_on_step` moves the target network."""

import numpy as np
from stable_baselines3.common.noise import ActionNoise

from rlframe.algos.fast.batches import ReplayBatch
from rlframe.algos.fast.mlp import Mlp
from rlframe.algos.fast.off_policy import FastOffPolicy
from rlframe.algos.fast.weights import parameters_of, stacks_of
from rlframe.engine.compiler import Matrix, Vector, kernel


class FastDQN(FastOffPolicy):
    network_name = "q_net"

    def set_up(self) -> None:
        model, name = self.model, self.network_name
        online, target = (stacks_of(getattr(getattr(model, each), name)) for each in (name, f"{name}_target"))
        self._optimizer = self.optimise(parameters_of(online), model.policy.optimizer)
        self.weights = self._optimizer.weights
        self._layers = self.weights.layers(online)
        self._target_layers = self.flatten(parameters_of(target)).layers(target)
        self._explorer = Mlp(self._layers, self.last_observations.rows, model.n_envs)
        self._explore = self.plan(self._explorer.forward())

    def sample_action(self, action_noise: ActionNoise | None) -> tuple[np.ndarray, np.ndarray]:
        model = self.model
        if np.random.rand() < model.exploration_rate:  # SB3 makes one draw for all envs
            actions = np.array([model.action_space.sample() for _ in range(model.n_envs)])
        else:
            self.last_observations.write(model._last_obs)
            self._explore.run()
            actions = self.best_actions(self._explorer)
        return actions, actions

    def best_actions(self, network: Mlp) -> np.ndarray:
        return network.outputs[:, : network.samples].argmax(0)

    def prepare(self, batch: ReplayBatch) -> None:
        self.network = network = Mlp(self._layers, batch.current.rows, batch.size)
        self.target = Mlp(self._target_layers, batch.next.rows, batch.size)
        self._forward = self.plan(network.forward() + self.target.forward())
        self._backward = self.plan(network.backward(), network.weight_gradients())

    def update(self, gradient_steps: int) -> None:
        model, losses = self.model, []
        for _ in range(gradient_steps):
            self.batch.sample()
            self._forward.run()
            losses.append(self.loss())
            self._backward.run()
            if model.max_grad_norm is not None:
                self.weights.clip_gradient_norm(model.max_grad_norm)
            self._optimizer.step()
        model._n_updates += gradient_steps
        self.record(loss=losses)

    def loss(self) -> float:
        """Returns the loss, and writes its gradient to the network's `output_gradient`."""
        batch, network = self.batch, self.network
        return _huber_loss(
            network.outputs,
            batch.current.actions,
            self.target.outputs,
            batch.rewards,
            batch.bootstrap,
            network.output_gradient,
        )


@kernel
def _huber_loss(
    values: Matrix, actions: Matrix, next_values: Matrix, rewards: Vector, bootstrap: Vector, gradient: Matrix
) -> float:
    samples, loss = len(rewards), 0.0
    for s in range(samples):
        best, taken = next_values[0, s], int(actions[0, s])
        if not 0 <= taken < len(values):
            raise IndexError("The replay buffer holds an action that is not in the action space.")
        for action in range(len(values)):
            best = np.maximum(best, next_values[action, s])
            gradient[action, s] = 0
        error = values[taken, s] - (rewards[s] + bootstrap[s] * best)
        slope = np.minimum(np.maximum(error, -1.0), 1.0)
        loss += slope * (error - 0.5 * slope)
        gradient[taken, s] = slope / samples
    return loss / samples
