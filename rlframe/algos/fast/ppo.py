"""PPO's update, and its policy's forward pass during rollouts."""

import math
from collections import defaultdict
from types import MethodType
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from stable_baselines3.common.utils import explained_variance

from rlframe.algos.fast.distributions import Categorical, Gaussian
from rlframe.algos.fast.engine import Engine, mean
from rlframe.algos.fast.kernels import Array
from rlframe.algos.fast.mlp import Mlp, parameters_of, stacks_of


class PpoEngine(Engine):
    shadows = ("train", "collect_rollouts")

    def __init__(self, model: PPO) -> None:
        super().__init__(model)
        policy = model.policy
        actor = stacks_of(policy.mlp_extractor.policy_net, policy.action_net)
        critic = stacks_of(policy.mlp_extractor.value_net, policy.value_net)
        log_std: list[th.Tensor] = [policy.log_std] if hasattr(policy, "log_std") else []
        self._adam = self.optimise([*parameters_of(actor + critic), *log_std], "policy.optimizer")
        weights = self._adam.weights
        self._actor = Mlp(actor, policy.activation_fn, weights)
        self._critic = Mlp(critic, policy.activation_fn, weights)
        self._log_std = None
        if log_std:
            self._log_std = weights.span(weights.values, log_std), weights.span(weights.gradients, log_std)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> bool:
        """SB3's own loop, so callbacks see its locals, with the policy's `forward` shadowed meanwhile."""

        def forward(policy: ActorCriticPolicy, obs: th.Tensor, deterministic: bool = False) -> Any:
            # A callback may want gradients, or may have copied the policy along with this method.
            is_rollout_call = policy is self._policy and not deterministic and not th.is_grad_enabled()
            if is_rollout_call and self.can_act(self._adam.weights):
                return self._act(obs.detach().numpy())
            return type(policy).forward(policy, obs, deterministic)

        self._policy.forward = MethodType(forward, self._policy)
        try:
            return PPO.collect_rollouts(self.model, *args, **kwargs)
        finally:
            del self._policy.forward

    def _act(self, observations: Array) -> tuple[th.Tensor, ...]:
        features = self.features(observations)
        distribution = self._distribution(self._actor(features))
        actions = distribution.sample()
        results = (
            np.ascontiguousarray(actions.T).reshape(-1, *self.model.action_space.shape),
            self._critic(features).reshape(-1, 1),
            distribution.log_prob(actions),
        )
        return tuple(map(th.from_numpy, results))

    def _distribution(self, head: Array) -> Categorical | Gaussian:
        return Categorical(head) if self._log_std is None else Gaussian(head, *self._log_std)

    def train(self) -> None:
        model = self.model
        if not self.can_train():
            PPO.train(model)
            return
        model._update_learning_rate(self._adam.optimizer)
        clips = {"clip_range": float(model.clip_range(model._current_progress_remaining))}
        if model.clip_range_vf is not None:
            clips["clip_range_vf"] = float(model.clip_range_vf(model._current_progress_remaining))

        series: dict[str, list[float]] = defaultdict(list)
        for epoch in range(model.n_epochs):
            series["approx_kl"].clear()  # SB3 logs this one for the last epoch only
            batches = model.rollout_buffer.get(model.batch_size)
            completed = all(self._step(batch, series, **clips) for batch in batches)
            model._n_updates += 1
            if not completed:
                if model.verbose >= 1:
                    print(f"Stopped at epoch {epoch}: KL {series['approx_kl'][-1]:.2f} passed target_kl")
                break

        self.record_means(**series)
        buffer = model.rollout_buffer
        scalars = {"explained_variance": explained_variance(buffer.values.ravel(), buffer.returns.ravel())}
        if self._log_std is not None:
            scalars["std"] = mean(np.exp(self._log_std[0]))
        for name, value in (scalars | clips).items():
            model.logger.record(f"train/{name}", value)

    def _step(
        self,
        batch: RolloutBufferSamples,
        series: dict[str, list[float]],
        clip_range: float,
        clip_range_vf: float | None = None,
    ) -> bool:
        """Add one minibatch's losses to `series` and step on them, unless `target_kl` says to stop."""
        model = self.model
        features = self.features(batch.observations.numpy())
        samples = features.shape[1]

        distribution = self._distribution(self._actor(features))
        log_ratio = distribution.log_prob(batch.actions.numpy().T) - batch.old_log_prob.numpy()
        ratio = np.exp(log_ratio)
        advantages = self._advantages(batch.advantages.numpy())
        gain = advantages * ratio
        pessimistic_gain = np.minimum(gain, advantages * _clip(ratio, 1 - clip_range, 1 + clip_range))

        values = self._critic(features)[0]
        errors, live_errors = _value_errors(values, batch, clip_range_vf)

        policy_loss, value_loss = -mean(pessimistic_gain), mean(errors * errors)
        entropy_loss = -distribution.mean_entropy()
        approx_kl = mean(ratio - 1 - log_ratio)
        series["policy_gradient_loss"].append(policy_loss)
        series["value_loss"].append(value_loss)
        series["entropy_loss"].append(entropy_loss)
        series["approx_kl"].append(approx_kl)
        series["clip_fraction"].append(int(np.count_nonzero(np.abs(ratio - 1) > clip_range)) / samples)
        series["loss"] = [policy_loss + model.ent_coef * entropy_loss + model.vf_coef * value_loss]
        if model.target_kl is not None and approx_kl > 1.5 * model.target_kl:
            return False

        log_prob_gradient = gain * (gain == pessimistic_gain) * (-1 / samples)
        self._actor.backward(distribution.backward(log_prob_gradient, -model.ent_coef))
        self._critic.backward(live_errors[None] * (2 * model.vf_coef / samples))
        self._adam.weights.clip_gradient_norm(model.max_grad_norm)
        self._adam.step()
        return True

    def _advantages(self, raw: Array) -> Array:
        if not self.model.normalize_advantage or len(raw) == 1:
            return raw
        centred = raw - mean(raw)
        return centred / (math.sqrt(mean(centred * centred) * len(raw) / (len(raw) - 1)) + 1e-8)


def _clip(values: Array, low: float, high: float) -> Array:
    return np.minimum(np.maximum(values, low), high)


def _value_errors(values: Array, batch: RolloutBufferSamples, limit: float | None) -> tuple[Array, Array]:
    """The errors of the predictions, and the same with zeros where clipping stops the gradient."""
    returns = batch.returns.numpy()
    if limit is None:
        errors = values - returns
        return errors, errors
    old_values = batch.old_values.numpy()
    change = values - old_values
    clipped_change = _clip(change, -limit, limit)
    errors = old_values + clipped_change - returns
    return errors, errors * (change == clipped_change)
