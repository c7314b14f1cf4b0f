"""Twin Delayed DDPG (Fujimoto et al., 2018). DDPG is the same with one critic, no delay and no smoothing."""

import numpy as np

from rlframe.algos.fast.batches import ReplayBatch
from rlframe.algos.fast.mlp import Mlp
from rlframe.algos.fast.noise import Noise
from rlframe.algos.fast.off_policy import Critics, FastOffPolicy, squared_errors
from rlframe.algos.fast.weights import parameters_of, stacks_of


class FastTD3(FastOffPolicy):
    def set_up(self) -> None:
        model = self.model
        online, target = stacks_of(model.actor.mu), stacks_of(model.actor_target.mu)
        self._optimizer = self.optimise(parameters_of(online), model.actor.optimizer)
        self.weights, self._target_weights = (
            self._optimizer.weights,
            self.flatten(parameters_of(target)),
        )
        self._layers, self._target_layers = (
            self.weights.layers(online),
            self._target_weights.layers(target),
        )
        self._critics = Critics(self)
        self._explorer = Mlp(self._layers, self.last_observations.rows, model.n_envs)
        self._explore = self.plan(self._explorer.forward())

    def explore(self) -> np.ndarray:
        self._explore.run()
        return self._explorer.outputs[:, : self._explorer.samples].T.copy()

    def prepare(self, batch: ReplayBatch) -> None:
        self._critics.prepare(batch, for_actor=slice(1))
        outputs = batch.current.actions, self._critics.action_gradient
        self._actor = actor = Mlp(self._layers, batch.current.rows, batch.size, outputs)
        self._target_actor = Mlp(self._target_layers, batch.next.rows, batch.size)
        self._act, self._act_on_next = self.plan(actor.forward()), self.plan(self._target_actor.forward())
        self._backward = self.plan(actor.backward(), actor.weight_gradients())
        self._noise = Noise(batch.size, len(batch.current.actions))

    def update(self, gradient_steps: int) -> None:
        model, actor_losses, critic_losses = self.model, [], []
        for _ in range(gradient_steps):
            model._n_updates += 1
            self.batch.sample()
            critic_losses.append(self._improve_critics())
            if model._n_updates % model.policy_delay == 0:
                actor_losses.append(self._improve_actor())
                self._critics.update_targets(model.tau)
                self._target_weights.move_towards(self.weights, model.tau)
        self.record(actor_loss=actor_losses, critic_loss=critic_losses)

    def _improve_critics(self) -> float:
        model, batch, critics, size = self.model, self.batch, self._critics, self.batch.size
        noise = _clip(self._noise.normal() * float(model.target_policy_noise), float(model.target_noise_clip))
        self._act_on_next.run()
        batch.next.actions[:, :size] = _clip(self._target_actor.outputs[:, :size] + noise.T, 1)
        critics.evaluate_next()
        targets = batch.rewards + batch.bootstrap * np.minimum.reduce(critics.values[:, :size])
        critics.evaluate()
        loss = squared_errors(critics.values, targets, 1.0, critics.gradient)
        critics.step()
        return loss

    def _improve_actor(self) -> float:
        critics, size = self._critics, self.batch.size
        self._act.run()
        critics.evaluate_for_actor()
        critics.gradient[0, :size] = -1 / size
        critics.backward_to_actions()
        self._backward.run()
        self._optimizer.step()
        return -float(np.add.reduce(critics.values[0, :size])) / size


def _clip(values: np.ndarray, limit: float) -> np.ndarray:
    return np.minimum(np.maximum(values, -limit), limit)
