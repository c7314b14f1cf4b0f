"""Soft Actor-Critic (Haarnoja et al., 2018), with a learned entropy coefficient. `s` counts samples."""

import math

import numpy as np

from rlframe.algos.fast.batches import ReplayBatch
from rlframe.algos.fast.off_policy import Critics, FastOffPolicy, squared_errors
from rlframe.algos.fast.squashed import GaussianActor, StateDependentActor
from rlframe.engine.compiler import Matrix, Vector, kernel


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
        """Starts from the target critics' values, and leaves the gradient of the critics' own."""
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
