"""Algorithms that learn from rollouts, which have the same size for any number of envs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from stable_baselines3.common.utils import explained_variance

from rlframe.algos.batches import example_batch, is_basic_rollout, minibatch_arrays
from rlframe.algos.collecting.choice import has_stock_loop
from rlframe.algos.collecting.on_policy import collect_rollout
from rlframe.algos.patches import never_calls
from rlframe.algos.schedule import UpdateSchedule, steps_per_env
from rlframe.algos.updates import GradientUpdates
from rlframe.config.algo import AlgoSettings


class Evaluated(NamedTuple):
    """The current policy's value, log-probability and entropy for each transition of a batch."""

    values: th.Tensor
    log_prob: th.Tensor
    entropy: th.Tensor

    @classmethod
    def of(cls, values: th.Tensor, log_prob: th.Tensor, entropy: th.Tensor | None) -> "Evaluated":
        """From the outputs of `evaluate_actions`. Without a closed-form entropy, -log_prob estimates it."""
        return cls(values.flatten(), log_prob, -log_prob if entropy is None else entropy)


class OnPolicy(GradientUpdates, OnPolicyAlgorithm):
    """The base of algorithms that learn from rollouts. A subclass writes `train_on_rollout`.

    SB3's `learn` alternates between `collect_rollouts` and `train`.
    """

    on_policy = True
    schedule_keys = ("rollout_size",)

    def train(self) -> None:
        if self._leaves_training_to_sb3():
            return super().train()
        self._begin_training()
        self.train_on_rollout()
        self._end_training()
        buffer = self.rollout_buffer
        variance = explained_variance(buffer.values.flatten(), buffer.returns.flatten())
        self.logger.record("train/explained_variance", variance)
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", th.exp(self.policy.log_std).mean().item())
        return None

    def train_on_rollout(self) -> None:
        """Makes the updates on `rollout_buffer`, and counts them in `_n_updates`."""
        raise NotImplementedError(f"{type(self).__name__} needs a train_on_rollout or a train method.")

    def _minibatches(self, size: int) -> Iterator[tuple[Any, bool]]:
        """One epoch's batches, each with whether only rlframe's code has run since the one before."""
        if self.fast_engine and is_basic_rollout(self.rollout_buffer):
            return ((batch, at > 0) for at, batch in enumerate(minibatch_arrays(self.rollout_buffer, size)))
        return ((batch, False) for batch in self.rollout_buffer.get(size))

    def example_update(self) -> tuple[Any, ...] | str:
        if never_calls(self, "train", "call_compiled") or never_calls(
            self, "train_on_rollout", "call_compiled"
        ):
            return f"{type(self).__name__} makes them itself. Make each step through call_compiled instead"
        return self._example_update()

    def _example_update(self) -> tuple[Any, ...]:
        """Empty where the steps are a user's own, whose arguments are unknown."""
        return ()

    def _example_batch(self, size: int) -> Any:
        return example_batch(RolloutBufferSamples, self, size, (size,))

    def evaluate_batch(self, batch: RolloutBufferSamples) -> Evaluated:
        return Evaluated.of(*self.policy.evaluate_actions(batch.observations, self._actions_of(batch)))

    def _actions_of(self, batch: RolloutBufferSamples) -> th.Tensor:
        """The batch's actions as the policy takes them. The buffer stores discrete actions as floats."""
        is_discrete = isinstance(self.action_space, spaces.Discrete)
        return batch.actions.long().flatten() if is_discrete else batch.actions

    @classmethod
    def plan_schedule(cls, algo: AlgoSettings, n_envs: int) -> UpdateSchedule:
        """Divides `algo.rollout_size` among the envs, unless the user has set SB3's `n_steps`."""
        if algo.n_steps is not None or algo.rollout_size is None:
            return UpdateSchedule({}, algo.n_steps * n_envs if algo.n_steps else None)
        share = steps_per_env(algo.rollout_size, n_envs)
        horizon = min(algo.min_horizon or 1, algo.rollout_size)
        note = None
        if share < horizon:
            note = (
                f"The rollout grew from {algo.rollout_size:,} to {horizon * n_envs:,} transitions, so that "
                f"each of {n_envs} envs has {horizon} steps to estimate returns from (algo.min_horizon)."
            )
        n_steps = max(share, horizon)
        return UpdateSchedule({"n_steps": n_steps}, n_steps * n_envs, note=note)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> bool:
        with self._collecting():
            if not self.fast_engine:
                return super().collect_rollouts(*args, **kwargs)
            if has_stock_loop(self) and collect_rollout(self, *args, **kwargs):
                return True
            return self.fast_engine.collect(super().collect_rollouts, *args, **kwargs)

    def after_collection(self, first_step: int) -> None:
        if self.num_timesteps - first_step >= self.n_steps * self.n_envs:  # unless a callback cut it short
            self._clear_logged_values()

    def write_log_row(self, **options: Any) -> None:
        super().write_log_row(iteration=self.num_timesteps // (self.n_steps * self.n_envs))


def standardized(advantages: th.Tensor) -> th.Tensor:
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8)
