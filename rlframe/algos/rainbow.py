"""Rainbow (Hessel et al., 2018): DQN with six extensions, each of which can be switched off.

Two of them are the buffer's: n-step returns and prioritised replay. The networks are in rainbow_policy.py.
"""

from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import ReplayBufferSamples, Schedule
from torch.nn import functional as F

from rlframe.algos import rainbow_policy
from rlframe.algos.dqn import DQN
from rlframe.algos.off_policy import onto_atoms


class Rainbow(DQN):
    """Takes the arguments of DQN, and a switch for each part. With `noisy`, epsilon is 0."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": rainbow_policy.RainbowPolicy,
        "CnnPolicy": rainbow_policy.CnnPolicy,
        "MultiInputPolicy": rainbow_policy.MultiInputPolicy,
    }
    q_net: rainbow_policy.RainbowNetwork  # type: ignore[assignment]
    q_net_target: rainbow_policy.RainbowNetwork  # type: ignore[assignment]

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: float | Schedule = 5e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 1_000,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 3,
        target_update_interval: int = 1_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        double: bool = True,
        dueling: bool = True,
        noisy: bool = True,
        categorical: bool = True,
    ) -> None:
        self.double, self.dueling, self.noisy, self.categorical = double, dueling, noisy, categorical
        for name in ("double", "dueling", "noisy", "categorical"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"{name} must be true or false, not {getattr(self, name)!r}.")
        if noisy:
            exploration_initial_eps = exploration_final_eps = 0.0
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            target_update_interval=target_update_interval,
            exploration_fraction=exploration_fraction,
            exploration_initial_eps=exploration_initial_eps,
            exploration_final_eps=exploration_final_eps,
            max_grad_norm=max_grad_norm,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
        )

    def _setup_model(self) -> None:
        switches = {"dueling": self.dueling, "noisy": self.noisy, "categorical": self.categorical}
        for name, is_on in switches.items():
            if self.policy_kwargs.get(name, is_on) != is_on:
                raise ValueError(f"{name} is an argument of the algorithm. Take it out of policy_kwargs.")
        self.policy_kwargs = self.policy_kwargs | switches
        super()._setup_model()

    def loss(self, batch: ReplayBufferSamples) -> th.Tensor:
        """Each pass through a network draws its own noise."""
        with th.no_grad():
            following = self.q_net_target.outputs(batch.next_observations)
            judged = self.q_net.outputs(batch.next_observations) if self.double else following
            best = self.legal_values(batch, self.q_net.expected(judged)).argmax(dim=1, keepdim=True)
            following = _of_actions(following, best)
        outputs = _of_actions(self.q_net.outputs(batch.observations), batch.actions.long())
        if not self.categorical:
            targets = self.td_target(batch, following)
            losses = F.smooth_l1_loss(outputs, targets, reduction="none")
            return self.weighted_mean(batch, losses, errors=outputs - targets)
        atoms = self.q_net.atoms
        labels = onto_atoms(following.softmax(dim=1), self.td_target(batch, atoms), atoms)
        return self.weighted_mean(batch, -(labels * outputs.log_softmax(dim=1)).sum(dim=1))

    def why_sb3_trains(self) -> None:
        """SB3's `train` cannot stand in even if it is patched, since it has DQN's loss."""

    def _action_values(self, observations: Any, deterministic: bool) -> th.Tensor:
        return self.q_net.values_for_acting(observations, deterministic)


def _of_actions(outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """Selects each transition's outputs for its action. `actions` has the shape (batch, 1)."""
    return outputs.gather(1, actions[..., None].expand(-1, 1, outputs.shape[2])).squeeze(1)
