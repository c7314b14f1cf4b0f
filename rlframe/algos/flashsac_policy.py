"""FlashSAC's networks: residual blocks with batch normalisation, whose weights keep a fixed norm.

One update runs each network both with a batch's statistics and with the running ones. So each call says
which it wants, and the module's training mode has no say in it.
"""

import math
from copy import deepcopy
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, get_actor_critic_arch
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn
from torch.nn import functional as F

from rlframe.algos.policies import make_actor_extractor
from rlframe.errors import UsageError

MAX_VALUE = 5.0
"""The critics' atoms span this far to either side of 0. Rewards are scaled so that returns fit."""


class UnitLinear(nn.Linear):
    """A linear layer in which each output's weights have length 1."""

    def reset_parameters(self) -> None:
        nn.init.orthogonal_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def project(self) -> None:
        self.weight.div_(self.weight.square().sum(dim=1, keepdim=True).sqrt().clamp(min=1e-8))


class UnitBatchNorm(nn.Module):
    running_mean: th.Tensor
    running_var: th.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(th.ones(width)), nn.Parameter(th.zeros(width))
        self.register_buffer("running_mean", th.zeros(width))
        self.register_buffer("running_var", th.ones(width))

    def forward(self, x: th.Tensor, batch_stats: bool) -> th.Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, batch_stats, 0.01)

    def project(self) -> None:
        _project_together(self.weight, self.bias)


class UnitRMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(th.ones(width))

    def forward(self, x: th.Tensor) -> th.Tensor:
        return x * th.rsqrt(x.square().mean(dim=1, keepdim=True) + 1e-6) * self.weight

    def project(self) -> None:
        _project_together(self.weight)


def _project_together(*vectors: th.Tensor) -> None:
    """Scales the vectors by one factor, so that all their squares add up to the number of features."""
    factor = th.sqrt(len(vectors[0]) / (th.cat(vectors).square().sum() + 1e-8))
    for vector in vectors:
        vector.mul_(factor)


def project_weights(network: nn.Module) -> None:
    """Brings the weights back to their fixed norms, as is due after each step of the optimiser."""
    with th.no_grad():
        for layer in network.modules():
            if isinstance(layer, UnitLinear | UnitBatchNorm | UnitRMSNorm):
                layer.project()


class Block(nn.Module):
    def __init__(self, width: int, activation_fn: type[nn.Module]) -> None:
        super().__init__()
        self.up, self.up_norm = UnitLinear(width, 4 * width, bias=False), UnitBatchNorm(4 * width)
        self.down, self.down_norm = UnitLinear(4 * width, width, bias=False), UnitBatchNorm(width)
        self.activation = activation_fn()

    def forward(self, x: th.Tensor, batch_stats: bool) -> th.Tensor:
        hidden = self.activation(self.up_norm(self.up(x), batch_stats))
        return x + self.activation(self.down_norm(self.down(hidden), batch_stats))


class Trunk(nn.Module):
    """Has one block for each entry of `widths`."""

    def __init__(self, inputs: int, widths: list[int], activation_fn: type[nn.Module]) -> None:
        super().__init__()
        if len(set(widths)) != 1:
            raise UsageError(
                f"algo.policy_kwargs.net_arch: FlashSAC has a residual block for each entry of {widths}, and "
                "needs one or more of the same width. Give widths such as {pi:[128,128],qf:[256,256]}."
            )
        self.input_norm, self.embed = UnitBatchNorm(inputs), UnitLinear(inputs, widths[0], bias=False)
        self.blocks = nn.ModuleList(Block(width, activation_fn) for width in widths)
        self.output_norm = UnitRMSNorm(widths[0])

    def forward(self, x: th.Tensor, batch_stats: bool, rows: slice = slice(None)) -> th.Tensor:
        """Returns only `rows`. The others count in the batch's statistics."""
        x = self.embed(self.input_norm(x, batch_stats))
        for block in self.blocks:
            x = block(x, batch_stats)
        return self.output_norm(x[rows])


class Actor(BaseModel):
    def __init__(self, widths: list[int], activation_fn: type[nn.Module], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.trunk = Trunk(kwargs["features_extractor"].features_dim, widths, activation_fn)
        self.mu = UnitLinear(widths[0], get_action_dim(self.action_space))
        self.log_std = UnitLinear(widths[0], get_action_dim(self.action_space))

    def mean_and_log_std(
        self, obs: PyTorchObs, batch_stats: bool = False, rows: slice = slice(None)
    ) -> tuple[th.Tensor, th.Tensor]:
        """The Gaussian before tanh. Its log standard deviation lies between -10 and 2."""
        latent = self.trunk(self.extract_features(obs, self.features_extractor), batch_stats, rows)  # type: ignore[arg-type]
        return self.mu(latent), 6 * th.tanh(self.log_std(latent)) - 4

    def forward(
        self, obs: PyTorchObs, deterministic: bool = False, noise: th.Tensor | None = None
    ) -> th.Tensor:
        mean, log_std = self.mean_and_log_std(obs)
        if deterministic:
            return th.tanh(mean)
        if noise is None or noise.shape != mean.shape:  # an override of `predict` may bring its own batch
            noise = th.randn_like(mean)
        return th.tanh(mean + log_std.exp() * noise)

    def action_log_prob(
        self, obs: PyTorchObs, batch_stats: bool = False, rows: slice = slice(None)
    ) -> tuple[th.Tensor, th.Tensor]:
        mean, log_std = self.mean_and_log_std(obs, batch_stats, rows)
        noise = th.randn_like(mean)
        unsquashed = mean + log_std.exp() * noise
        log_density = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))  # of tanh
        return th.tanh(unsquashed), (log_density - log_slope).sum(dim=1)


class Critic(BaseModel):
    """Several critics, each of which predicts a distribution of returns over `atoms`."""

    atoms: th.Tensor

    def __init__(
        self, widths: list[int], activation_fn: type[nn.Module], n_critics: int, n_atoms: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if n_critics < 1 or n_atoms < 2:
            raise UsageError("algo.policy_kwargs: FlashSAC needs n_critics from 1 up, and n_atoms from 2 up.")
        inputs = kwargs["features_extractor"].features_dim + get_action_dim(self.action_space)
        self.trunks = nn.ModuleList(Trunk(inputs, widths, activation_fn) for _ in range(n_critics))
        self.heads = nn.ModuleList(UnitLinear(widths[0], n_atoms) for _ in range(n_critics))
        self.register_buffer("atoms", th.linspace(-MAX_VALUE, MAX_VALUE, n_atoms))

    def logits(
        self, obs: PyTorchObs, actions: th.Tensor, batch_stats: bool = False, rows: slice = slice(None)
    ) -> list[th.Tensor]:
        x = th.cat([self.extract_features(obs, self.features_extractor), actions], dim=1)  # type: ignore[arg-type]
        return [
            head(trunk(x, batch_stats, rows)) for trunk, head in zip(self.trunks, self.heads, strict=True)
        ]

    def expected_value(self, probabilities: th.Tensor) -> th.Tensor:
        return (probabilities * self.atoms).sum(dim=1, keepdim=True)

    def forward(self, obs: PyTorchObs, actions: th.Tensor) -> tuple[th.Tensor, ...]:
        """A column of Q-values for each critic, as SB3's critics give, in units of scaled rewards."""
        return tuple(self.expected_value(each.softmax(dim=1)) for each in self.logits(obs, actions))


class FlashSACPolicy(BasePolicy):
    held_noise: th.Tensor | None = None
    """While the model chooses its actions in training, the noise to use in place of a new draw."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        n_critics: int = 2,
        n_atoms: int = 101,
        actor_keys: list[str] | None = None,
        features_extractor_class: Any = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: Any = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
    ) -> None:
        is_dict = isinstance(observation_space, spaces.Dict)
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class or (CombinedExtractor if is_dict else FlattenExtractor),
            features_extractor_kwargs,
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=True,
        )
        self.net_arch = {"pi": [64], "qf": [128]} if net_arch is None else net_arch
        self.activation_fn, self.actor_keys = activation_fn, actor_keys
        self.n_critics, self.n_atoms = n_critics, n_atoms
        pi, qf = get_actor_critic_arch(self.net_arch)
        shared = super()._get_constructor_parameters() | {"activation_fn": activation_fn}
        self.actor = Actor(pi, features_extractor=make_actor_extractor(self, actor_keys), **shared)
        extractor = self.make_features_extractor()
        self.critic = Critic(qf, n_critics=n_critics, n_atoms=n_atoms, features_extractor=extractor, **shared)
        project_weights(self)
        self.critic_target = deepcopy(self.critic)
        for network in (self.actor, self.critic):
            network.optimizer = optimizer_class(
                network.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs
            )

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        return self._predict(obs, deterministic)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        return self.actor(observation, deterministic, self.held_noise)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ["net_arch", "activation_fn", "n_critics", "n_atoms", "actor_keys"]
        names += ["features_extractor_class", "features_extractor_kwargs"]
        names += ["optimizer_class", "optimizer_kwargs"]
        own = {name: getattr(self, name) for name in names}
        return super()._get_constructor_parameters() | own | {"lr_schedule": self._dummy_schedule}
