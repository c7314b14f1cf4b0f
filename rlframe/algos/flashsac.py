"""FlashSAC (Holiday-Robot/FlashSAC): SAC with normalised networks, categorical critics and held noise."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import ReplayBufferSamples, Schedule
from stable_baselines3.common.utils import polyak_update, update_learning_rate

from rlframe.algos.flashsac_policy import MAX_VALUE, FlashSACPolicy, project_weights
from rlframe.algos.off_policy import min_over_critics, onto_atoms
from rlframe.algos.reward_scale import RewardScale
from rlframe.algos.sac import EntropyBonus
from rlframe.errors import UsageError

_FIRST_ENT_COEF = 0.01  # at SAC's 1, the entropy bonus alone would exceed the critics' range
_TARGET_STD = 0.15  # `target_entropy=auto` is the entropy of a Gaussian this wide


class FlashSAC(EntropyBonus):
    """Besides SAC's arguments, it takes these.

    `policy_delay`: the critics' updates for each one of the actor and the entropy coefficient.
    `max_noise_steps`: the most steps for which an env's exploration noise is held.
    `final_learning_rate`: if given, the rate falls from `learning_rate` toward it along a cosine.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": FlashSACPolicy,
        "MultiInputPolicy": FlashSACPolicy,
    }

    _running_returns: np.ndarray
    """Each env's discounted sum of rewards so far, from which the reward scale is estimated."""
    _held_noise: th.Tensor
    _held_noise_steps: int
    """The steps that are left until all envs draw new noise."""

    def __init__(
        self,
        policy: str | type[FlashSACPolicy],
        env: Any,
        learning_rate: float | Schedule = 3e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 5_000,
        batch_size: int = 256,
        tau: float = 0.01,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: Any = None,
        replay_buffer_class: Any = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: str | float = "auto",
        target_entropy: str | float = "auto",
        policy_delay: int = 2,
        max_noise_steps: int = 16,
        final_learning_rate: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate,
            buffer_size,
            learning_starts,
            batch_size,
            tau,
            gamma,
            train_freq,
            gradient_steps,
            action_noise,
            replay_buffer_class,
            replay_buffer_kwargs,
            optimize_memory_usage,
            n_steps,
            policy_kwargs,
            stats_window_size,
            tensorboard_log,
            verbose,
            device,
            seed=seed,
            support_multi_env=True,
            sde_support=False,
            supported_action_spaces=(spaces.Box,),
        )
        self.ent_coef, self.target_entropy, self.policy_delay = ent_coef, target_entropy, policy_delay
        self.max_noise_steps, self.final_learning_rate = max_noise_steps, final_learning_rate
        if _init_setup_model:
            self._setup_model()

    # The update

    def gradient_step(self, batch: ReplayBufferSamples, step: int) -> None:
        if (self._n_updates - 1) % self.policy_delay == 0:
            with self._drawing_actions_once(batch):
                self.minimize(self._call_loss("actor_loss", batch), self.actor.optimizer)
                project_weights(self.actor)
                self._update_ent_coef(batch)
        self.record_train("ent_coef", self.current_ent_coef())
        self.record_train("reward_scale", self.reward_scale.divisor)
        self.minimize(self._call_loss("critic_loss", batch), self.critic.optimizer)
        project_weights(self.critic)
        self.update_targets()

    def actor_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        actions, log_prob = self._actions_for(batch)
        values = min_over_critics(self.critic(batch.observations, actions))
        return (self.current_ent_coef() * log_prob - values).mean()

    def ent_coef_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        """Unlike SAC's, this is proportional to the coefficient itself, and not to its logarithm."""
        _, log_prob = self._actions_for(batch)
        return -(self.log_ent_coef.exp() * (log_prob + self.target_entropy).detach()).mean()

    def critic_loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        return self.weighted_mean(batch, self.critic_losses(batch))

    def critic_losses(self, batch: ReplayBufferSamples) -> th.Tensor:
        """Each transition's cross-entropy, averaged over the critics, as a column."""
        current, following = slice(len(batch.actions)), slice(len(batch.actions), None)
        with th.no_grad():
            next_actions, next_log_prob = self.actor.action_log_prob(batch.next_observations)
            # Current and next rows share each pass, so that the same batch statistics normalise both.
            both = _both_observations(batch), th.cat([batch.actions, next_actions])
            next_logits = self.critic_target.logits(*both, batch_stats=True, rows=following)
            next_atoms = self.critic.atoms - self.current_ent_coef() * next_log_prob.reshape(-1, 1)
            labels = onto_atoms(
                self._lowest(next_logits), self.td_target(batch, next_atoms), self.critic.atoms
            )
        logits = self.critic.logits(*both, batch_stats=True, rows=current)
        losses = [-(labels * each.log_softmax(dim=1)).sum(dim=1, keepdim=True) for each in logits]
        return th.cat(losses, dim=1).mean(dim=1, keepdim=True)

    def td_target(self, batch: ReplayBufferSamples, next_values: th.Tensor) -> th.Tensor:
        """In the critics' units. The buffer holds raw rewards, since the scale keeps changing."""
        return super().td_target(batch._replace(rewards=self.reward_scale(batch.rewards)), next_values)

    def update_targets(self) -> None:
        """The targets normalise by each batch's own statistics, so the running ones are not copied."""
        polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)

    def _draw_actions(self, batch: ReplayBufferSamples) -> tuple[th.Tensor, th.Tensor]:
        current = slice(len(batch.actions))
        return self.actor.action_log_prob(_both_observations(batch), batch_stats=True, rows=current)

    def _lowest(self, logits: list[th.Tensor]) -> th.Tensor:
        """For each row, the whole distribution of the critic that expects the least."""
        lowest, *others = (each.softmax(dim=1) for each in logits)
        for other in others:
            is_lower = self.critic.expected_value(other) < self.critic.expected_value(lowest)
            lowest = th.where(is_lower, other, lowest)
        return lowest

    def _update_learning_rate(self, optimizers: Any) -> None:
        """Each optimiser follows the cosine by its own steps, so the delayed ones get only part way."""
        if (final := self.final_learning_rate) is None:
            return super()._update_learning_rate(optimizers)
        progress = max(0, self.num_timesteps - self.learning_starts) / max(1, self._total_timesteps)
        for optimizer in optimizers:
            is_critic = optimizer is self.critic.optimizer
            angle = math.pi * min(1, progress) / (1 if is_critic else self.policy_delay)
            rate = final + (self.lr_schedule(1) - final) * (1 + math.cos(angle)) / 2
            update_learning_rate(optimizer, rate)
            if is_critic:
                self.logger.record("train/learning_rate", rate)
        return None

    # Collecting

    def _sample_action(self, learning_starts: int, action_noise: Any = None, n_envs: int = 1) -> Any:
        """Holds the actor's noise for L steps, with a probability proportional to 1 / L**2."""
        if self.num_timesteps >= learning_starts:
            if not self._held_noise_steps:
                lengths = th.arange(1.0, self.max_noise_steps + 1)
                self._held_noise_steps = 1 + int(th.multinomial(lengths**-2, 1))
                self._held_noise.normal_()
            self._held_noise_steps -= 1
        vars(self.policy)["held_noise"] = self._held_noise
        try:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        finally:
            del vars(self.policy)["held_noise"]

    def _on_step(self) -> None:
        """Adds the newest transitions to the reward scale. The buffer's `dones` include time limits."""
        buffer: Any = self.replay_buffer
        rewards, ends = buffer.rewards[buffer.pos - 1], buffer.dones[buffer.pos - 1]
        self._running_returns = np.where(ends, 0, self.gamma * self._running_returns) + rewards
        self.reward_scale.update(self._running_returns)

    def after_loading_transitions(self, rewards: np.ndarray, ends: np.ndarray) -> None:
        returns, running = np.empty(len(rewards)), 0.0
        for row, (reward, is_end) in enumerate(zip(rewards, ends, strict=True)):
            returns[row] = running = float(reward) + (0 if is_end else self.gamma * running)
        self.reward_scale.update(returns)

    # Building and saving

    def _setup_model(self) -> None:
        self._refuse_conflicts()
        super()._setup_model()
        self.actor, self.critic = self.policy.actor, self.policy.critic
        self.critic_target: Any = self.policy.critic_target
        self.reward_scale = RewardScale(MAX_VALUE)
        action_dim = get_action_dim(self.action_space)
        self._running_returns = np.zeros(self.n_envs)
        self._held_noise, self._held_noise_steps = th.zeros(self.n_envs, action_dim, device=self.device), 0
        if self.target_entropy == "auto":
            self.target_entropy = 0.5 * action_dim * math.log(2 * math.pi * math.e * _TARGET_STD**2)
        self.log_ent_coef = self.ent_coef_optimizer = None
        if isinstance(self.ent_coef, str) and self.ent_coef.startswith("auto"):
            first = float(self.ent_coef.partition("_")[2] or _FIRST_ENT_COEF)
            if first <= 0:
                raise UsageError(f"algo.ent_coef={self.ent_coef} must start above 0, as auto_0.01 does.")
            self.log_ent_coef = th.tensor([math.log(first)], device=self.device, requires_grad=True)
            self.ent_coef_optimizer = th.optim.Adam([self.log_ent_coef], lr=self.lr_schedule(1))
        else:
            self.ent_coef_tensor = th.tensor(float(self.ent_coef), device=self.device)

    def _refuse_conflicts(self) -> None:
        if self._vec_normalize_env is not None and self._vec_normalize_env.norm_reward:
            raise UsageError(
                "FlashSAC scales rewards itself, and env.normalize would scale them again. Set "
                "env.normalize=false, since it normalises observations too, or env.norm_reward=false."
            )
        if self.replay_buffer_class and issubclass(self.replay_buffer_class, HerReplayBuffer):
            raise UsageError(
                "FlashSAC fits its critics' range to the rewards that it has collected, and HER's new goals "
                "give other rewards. Set buffer.her=false, or use algo=sac or algo=tqc."
            )
        if self.final_learning_rate is not None and callable(self.learning_rate):
            raise UsageError(
                "algo.final_learning_rate and the schedule in algo.learning_rate both change the rate. "
                "Give algo.learning_rate a number, or set algo.final_learning_rate=null."
            )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "actor", "critic", "critic_target", "_held_noise"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        parts = ["policy", "reward_scale", "actor.optimizer", "critic.optimizer"]
        if self.ent_coef_optimizer is None:
            return parts, ["ent_coef_tensor"]
        return [*parts, "ent_coef_optimizer"], ["log_ent_coef"]


def _both_observations(batch: Any) -> Any:
    """The batch's observations, followed by its next ones."""
    first, second = batch.observations, batch.next_observations
    if isinstance(first, dict):
        return {key: th.cat([first[key], second[key]]) for key in first}
    return th.cat([first, second])
