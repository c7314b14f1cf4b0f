"""PPO's and A2C's policies for hybrid actions, which they give as the flat rows of `envs/hybrid.py`."""

from typing import Any, Self

import torch as th
from stable_baselines3.common import policies
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.type_aliases import Schedule
from torch import nn
from torch.distributions import Categorical, Normal

from rlframe.envs.hybrid import hybrid_parts, hybrid_space_of


class HybridDistribution(DiagGaussianDistribution):
    """Independent factors: a categorical for each choice, and a Gaussian for each Box.

    It derives from the Gaussian because SB3's policy then builds `action_net` and `log_std` through it.
    """

    distribution: Any

    def __init__(self, action_space: Any) -> None:
        super().__init__(action_space.shape[0])
        # For each factor: whether it is a choice, its outputs of `action_net`, and its columns of an action.
        self.is_choice: list[bool] = []
        self.output_sizes: list[int] = []
        self.action_sizes: list[int] = []
        for part in hybrid_parts(hybrid_space_of(action_space) or action_space):
            width = part.columns.stop - part.columns.start
            self.is_choice += [True] * len(part.choices) or [False]
            self.output_sizes += part.choices or [width]
            self.action_sizes += [1] * len(part.choices) or [width]

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, Any]:
        numbers = sum(self.action_sizes) - sum(self.is_choice)
        log_std = nn.Parameter(th.full((numbers,), float(log_std_init))) if numbers else None
        return nn.Linear(latent_dim, sum(self.output_sizes)), log_std

    def proba_distribution(self, mean_actions: th.Tensor, log_std: Any) -> Self:
        factors: list[Any] = []
        first = 0
        for is_choice, outputs in zip(self.is_choice, mean_actions.split(self.output_sizes, 1), strict=True):
            if is_choice:
                factors.append(Categorical(logits=outputs))
            else:
                last = first + self.output_sizes[len(factors)]
                factors.append(Normal(outputs, th.ones_like(outputs) * log_std[first:last].exp()))
                first = last
        self.distribution = factors
        return self

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        pairs = zip(self.distribution, actions.split(self.action_sizes, 1), strict=True)
        return self._summed(
            [each.log_prob(part[:, 0].long() if type(each) is Categorical else part) for each, part in pairs]
        )

    def entropy(self) -> th.Tensor:
        return self._summed([each.entropy() for each in self.distribution])

    def sample(self) -> th.Tensor:
        return self._joined([each.sample() for each in self.distribution])

    def mode(self) -> th.Tensor:
        return self._joined(
            [each.logits.argmax(1) if type(each) is Categorical else each.mean for each in self.distribution]
        )

    def _joined(self, factors: list[th.Tensor]) -> th.Tensor:
        return th.cat([each.float() if each.ndim == 2 else each.float()[:, None] for each in factors], dim=1)

    def _summed(self, factors: list[th.Tensor]) -> th.Tensor:
        return self._joined(factors).sum(dim=1)


class HybridPolicy(policies.ActorCriticPolicy):
    """The base of a user's policy for hybrid actions."""

    def _build(self, lr_schedule: Schedule) -> None:
        self.action_dist = HybridDistribution(self.action_space)
        super()._build(lr_schedule)
        if self.log_std is None:  # all actions are choices, and the algorithms log any `log_std`
            del self.log_std

    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> HybridDistribution:
        distribution: Any = self.action_dist
        return distribution.proba_distribution(self.action_net(latent_pi), getattr(self, "log_std", None))


class HybridCnnPolicy(HybridPolicy, policies.ActorCriticCnnPolicy):
    pass


class HybridMultiInputPolicy(HybridPolicy, policies.MultiInputActorCriticPolicy):
    pass


HYBRID_POLICIES: dict[Any, type[HybridPolicy]] = {
    policies.ActorCriticPolicy: HybridPolicy,
    policies.ActorCriticCnnPolicy: HybridCnnPolicy,
    policies.MultiInputActorCriticPolicy: HybridMultiInputPolicy,
}
"""The counterpart of each of SB3's policies."""
