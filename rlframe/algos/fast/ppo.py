"""Proximal Policy Optimization (Schulman et al., 2017), with a clipped objective. `s` counts samples."""

import math
from collections import defaultdict

import numpy as np

from rlframe.algos.fast.on_policy import FastOnPolicy, Minibatch, standardised
from rlframe.engine.compiler import Vector, kernel


class FastPPO(FastOnPolicy):
    def train(self) -> None:
        model = self.model
        self.begin_training()
        clips = {"clip_range": float(model.clip_range(model._current_progress_remaining))}
        if model.clip_range_vf is not None:
            clips["clip_range_vf"] = float(model.clip_range_vf(model._current_progress_remaining))

        series: dict[str, list[float]] = defaultdict(list)
        for epoch in range(model.n_epochs):
            series["approx_kl"].clear()  # SB3 logs this one for the last epoch only
            completed = all(
                self._step(batch, series, **clips) for batch in self.minibatches(model.batch_size)
            )
            model._n_updates += 1
            if not completed:
                if model.verbose >= 1:
                    print(f"Stopped at epoch {epoch}: KL {series['approx_kl'][-1]:.2f} passed target_kl")
                break
        self.record(**series, **{name: [value] for name, value in clips.items()})
        self.record_policy()

    def _step(
        self,
        batch: Minibatch,
        series: dict[str, list[float]],
        clip_range: float,
        clip_range_vf: float = math.inf,
    ) -> bool:
        """Adds one minibatch's losses to `series` and steps on them, unless `target_kl` says to stop."""
        model, advantages = self.model, batch.advantages
        policy = self.passes_for(len(advantages))
        entropy_loss = -policy.evaluate_actions(batch)
        if model.normalize_advantage and len(advantages) > 1:
            advantages = standardised(advantages)
        policy_loss, approx_kl, clip_fraction = _clipped_objective(
            policy.log_probs, batch.old_log_probs, advantages, clip_range, policy.log_prob_gradient
        )
        value_loss = _value_loss(
            policy.values,
            batch.old_values,
            batch.returns,
            clip_range_vf,
            model.vf_coef,
            policy.value_gradient,
        )
        series["policy_gradient_loss"].append(policy_loss)
        series["value_loss"].append(value_loss)
        series["entropy_loss"].append(entropy_loss)
        series["approx_kl"].append(approx_kl)
        series["clip_fraction"].append(clip_fraction)
        series["loss"] = [policy_loss + model.ent_coef * entropy_loss + model.vf_coef * value_loss]
        if model.target_kl is not None and approx_kl > 1.5 * model.target_kl:
            return False
        policy.step(batch)
        return True


@kernel
def _clipped_objective(
    log_probs: Vector, old_log_probs: Vector, advantages: Vector, clip_range: float, gradient: Vector
) -> tuple[float, float, float]:
    """The loss, an estimate of the KL divergence, and the share of ratios that are clipped."""
    samples = len(log_probs)
    loss = kl = clipped = 0.0
    for s in range(samples):
        log_ratio = np.float64(log_probs[s] - old_log_probs[s])
        ratio = math.exp(log_ratio)
        gain = advantages[s] * ratio
        clipped_gain = advantages[s] * min(max(ratio, 1 - clip_range), 1 + clip_range)
        loss -= min(gain, clipped_gain)
        gradient[s] = 0 if clipped_gain < gain else -gain / samples
        kl += ratio - 1 - log_ratio
        clipped += abs(ratio - 1) > clip_range
    return loss / samples, kl / samples, clipped / samples


@kernel
def _value_loss(
    values: Vector,
    old_values: Vector,
    returns: Vector,
    clip_range: float,
    coefficient: float,
    gradient: Vector,
) -> float:
    """The mean squared error, of values that stay within `clip_range` of the old ones."""
    samples, loss = len(values), 0.0
    for s in range(samples):
        change = values[s] - old_values[s]
        is_clipped = abs(change) > clip_range
        error = (old_values[s] + math.copysign(clip_range, change) if is_clipped else values[s]) - returns[s]
        loss += error * error
        gradient[s] = 0 if is_clipped else coefficient * 2 * error / samples
    return loss / samples
