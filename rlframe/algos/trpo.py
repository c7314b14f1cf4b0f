"""Trust Region Policy Optimization (Schulman et al., 2015)."""

import copy
from collections.abc import Callable
from typing import Any

import sb3_contrib
import torch as th
from stable_baselines3.common.distributions import kl_divergence
from torch.nn import functional as F

from rlframe.algos.collecting.choice import is_stock
from rlframe.algos.on_policy import OnPolicy, standardized


class TRPO(OnPolicy, sb3_contrib.TRPO):
    """sb3-contrib's update, cut into functions that compile. Without the fast engine, its own runs."""

    def train(self) -> None:
        if self.fast_engine and not self._leaves_training_to_sb3():
            return super().train()
        return super(OnPolicy, self).train()  # sb3-contrib's train, past OnPolicy's

    def why_sb3_trains(self) -> str | None:
        is_changed = not is_stock(self, "_compute_actor_grad", "hessian_vector_product")
        return "an overridden part of sb3-contrib's update runs" if is_changed else super().why_sb3_trains()

    def train_on_rollout(self) -> None:
        for batch in self.rollout_buffer.get(batch_size=None):
            if self.sub_sampling_factor > 1:
                batch = type(batch)(*(each[:: self.sub_sampling_factor] for each in batch))
            actor = self._improve_actor(batch)
        for _ in range(self.n_critic_updates):
            for batch, is_repeat in self._minibatches(self.batch_size):
                self._run_update("_critic_step", (batch, actor), is_repeat)
        self._n_updates += 1

    def _improve_actor(self, batch: Any) -> tuple[str, ...]:
        """Returns the names of the actor's parameters."""
        start = self.call_compiled("_natural_gradient", batch)
        actor, objective, step = start["actor"], start["objective"], th.from_numpy(start["step"])
        divergence, has_improved = 0.0, False
        for _ in range(self.line_search_max_iter):
            trial = self.call_compiled("_try_step", batch, actor, step, start["old"])
            if has_improved := trial["divergence"] < self.target_kl and trial["objective"] > objective:
                self._move_actor(actor, step)
                objective, divergence = trial["objective"], trial["divergence"]
                break
            step = step * self.line_search_shrinking_factor
        self.record_train("policy_objective", objective)
        self.record_train("kl_divergence_loss", divergence)
        self.record_train("is_line_search_success", has_improved)
        return actor

    def _objective(self, batch: Any, distribution: Any) -> th.Tensor:
        advantages = standardized(batch.advantages) if self.normalize_advantage else batch.advantages
        return (
            advantages * th.exp(distribution.log_prob(self._actions_of(batch)) - batch.old_log_prob)
        ).mean()

    def _natural_gradient(self, batch: Any) -> dict[str, Any]:
        """The step that would give a divergence of `target_kl`, if the divergence were quadratic."""
        with th.no_grad():
            old = copy.copy(self.policy.get_distribution(batch.observations))
        new, tensors_of_old = self.policy.get_distribution(batch.observations), _tensors_of(old)
        objective, divergence = self._objective(batch, new), kl_divergence(new, old).mean()
        named = {name: each for name, each in self.policy.named_parameters() if "value" not in name}
        slopes = th.autograd.grad(divergence, list(named.values()), create_graph=True, allow_unused=True)
        actor = {
            name: each for (name, each), slope in zip(named.items(), slopes, strict=True) if slope is not None
        }
        slope = _flat(each for each in slopes if each is not None)

        def gradient(of: th.Tensor) -> th.Tensor:
            return _flat(th.autograd.grad(of, list(actor.values()), retain_graph=True))

        def curvature(vector: th.Tensor) -> th.Tensor:
            return gradient((slope * vector).sum()) + self.cg_damping * vector

        direction = _conjugate_gradient(curvature, gradient(objective), self.cg_max_steps)
        length = th.sqrt(2 * self.target_kl / direction.dot(curvature(direction)))
        return {
            "objective": objective,
            "step": length * direction,
            "actor": tuple(actor),
            "old": tensors_of_old,
        }

    @th.no_grad()
    def _try_step(
        self, batch: Any, actor: tuple[str, ...], step: th.Tensor, tensors_of_old: list
    ) -> dict[str, Any]:
        originals = self._move_actor(actor, step)
        new = self.policy.get_distribution(batch.observations)
        old = _with_tensors(new, tensors_of_old)
        results = {"objective": self._objective(batch, new), "divergence": kl_divergence(new, old).mean()}
        for name, original in zip(actor, originals, strict=True):
            self.policy.get_parameter(name).copy_(original)
        return results

    @th.no_grad()
    def _move_actor(self, actor: tuple[str, ...], step: th.Tensor) -> list[th.Tensor]:
        """Returns the parameters' values from before."""
        parameters = list(map(self.policy.get_parameter, actor))
        originals = [each.clone() for each in parameters]
        for each, part in zip(parameters, step.split([each.numel() for each in parameters]), strict=True):
            each.add_(part.view_as(each))
        return originals

    def _critic_step(self, batch: Any, actor: tuple[str, ...]) -> None:
        loss = F.mse_loss(batch.returns, self.policy.predict_values(batch.observations).flatten())
        self.record_train("value_loss", loss)
        self.policy.optimizer.zero_grad()
        loss.backward()
        for name in actor:  # a feature extractor that the two share is the actor's to move
            self.policy.get_parameter(name).grad = None
        self.policy.optimizer.step()

    def _example_update(self) -> tuple[Any, ...]:
        return "_critic_step", self._example_batch(self.batch_size), ()


def _conjugate_gradient(times: Callable[[th.Tensor], th.Tensor], wanted: th.Tensor, steps: int) -> th.Tensor:
    """Comes close to the x for which `times(x) == wanted`. Once it is solved, the steps have length 0."""
    x = 1e-4 * th.randn_like(wanted)
    direction = residual = wanted - times(x)
    error = residual.dot(residual)
    for _ in range(steps):
        product, is_solved = times(direction), error < 1e-10
        length = th.where(is_solved, 0, error / direction.dot(product))
        x, residual = x + length * direction, residual - length * product
        earlier_error, error = error, residual.dot(residual)
        direction = residual + th.where(is_solved, 0, error / earlier_error) * direction
    return x


def _tensors_of(distribution: Any) -> list[dict[str, th.Tensor]]:
    """One of SB3's distributions holds one of torch's, or a list of them for MultiDiscrete actions."""
    parts = (
        distribution.distribution
        if isinstance(distribution.distribution, list)
        else [distribution.distribution]
    )
    return [{name: value for name, value in vars(each).items() if th.is_tensor(value)} for each in parts]


def _with_tensors(distribution: Any, tensors: list[dict[str, th.Tensor]]) -> Any:
    twin, is_list = copy.copy(distribution), isinstance(distribution.distribution, list)
    parts = [copy.copy(each) for each in (twin.distribution if is_list else [twin.distribution])]
    for part, own in zip(parts, tensors, strict=True):
        vars(part).update(own)
    twin.distribution = parts if is_list else parts[0]
    return twin


def _flat(tensors: Any) -> th.Tensor:
    return th.cat([each.reshape(-1) for each in tensors])
